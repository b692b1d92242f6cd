"""Every order in which an MLX program can end, played by a C client."""

import signal

import pytest
from jobs import Outcome, assert_reported, run_watched

pytestmark = pytest.mark.parametrize("link", ["shm", "virtual"])


@pytest.mark.parametrize(
    ("case", "sums"),
    [
        ("plain", 1),
        ("no_finalize", 1),
        ("twice", 1),
        ("resumed", 2),
        ("unloaded", 2),
        ("trailing", 3),
        ("slow_trailing", 3),
        ("finalize_before_exit", 3),
        ("unanswered", 1),
        ("freed", 3),
        ("fork", 2),
        ("one_lingers", 1),
    ],
)
def test_an_ordinary_end_is_silent(exits, tmp_path, link, case, sums):
    assert run_watched(tmp_path, 3, [exits, case], link) == [Outcome(0, "sum\n" * sums, "")] * 3


def test_ranks_may_all_skip_exit_handlers(exits, tmp_path, link):
    ranks = run_watched(tmp_path, 3, [exits, "quick_exit"], link, closes=False)
    assert ranks == [Outcome(0, "sum\n", "")] * 3


def test_a_blocked_daemon_thread_leaves_the_status_alone(exits, tmp_path, link):
    assert run_watched(tmp_path, 3, [exits, "daemon"], link) == [Outcome(5, "sum\n", "")] * 3


def test_a_call_in_a_forked_child_ends_only_the_child(exits, tmp_path, link):
    for rank in run_watched(tmp_path, 2, [exits, "sum_in_child"], link):
        assert (rank.status, rank.out) == (0, "sum\n" * 2)
        assert "forked child" in rank.err


@pytest.mark.parametrize(
    ("case", "status", "closes"),
    [
        ("one_exits", 3, True),
        ("one_finalizes", 0, True),
        ("sigterm", 128 + signal.SIGTERM, True),
        ("killed", 128 + signal.SIGKILL, False),
        ("killed_between_calls", 128 + signal.SIGKILL, False),
    ],
)
def test_the_rest_name_a_rank_that_goes(exits, tmp_path, link, case, status, closes):
    first, failed, last = run_watched(tmp_path, 3, [exits, case], link, closes=closes)
    assert failed == Outcome(status, "sum\n", "")
    for rank in (first, last):
        assert_reported(rank, "error: rank 1")
