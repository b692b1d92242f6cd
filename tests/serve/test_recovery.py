"""What clients see when the ranks fail, and faults that end the server."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from jobs import COMMAND, TIMEOUT_S, execute
from servers import NEVER_ENDS, is_alive, kill, launched, saboteur, serving

KEY = "a-key-for-tests"


def test_a_dead_thread_cuts_its_requests_and_later_ones_wait(model, greedy, tmp_path):
    options = ["-n", 2, "--timeout=120", "--context=100000"]
    with serving(tmp_path, model, *options, env=saboteur(tmp_path), key=KEY) as server:
        for headers in ({}, {"Authorization": "Bearer other"}):
            for path in ("/v1/models", "/metrics"):
                assert server.http(path, None, headers)[0] == 401
            assert server.http("/v1/completions", {"prompt": "Hello"}, headers)[0] == 401
            status, text = server.http("/health", None, headers)
            assert "ready" in text and "localhost" not in text and status == 200
        first = server.pids()
        with server.endless_stream() as stream:
            # By default the client tries again, and this request would kill each new job in turn.
            with pytest.raises(openai.InternalServerError):
                server.ask("Hello", stop=["die", "1"], retries=2)
            with pytest.raises(openai.APIError, match=r"cut short: rank 1"):
                list(stream)
        assert "rank 1" in server.health()["cause"]
        assert server.answer("Hello") == greedy("Hello")
        health = server.ready()
        (failure,) = health["failures"]
        assert failure["cause"] == "rank 1: the generation thread died: RuntimeError: as ordered"
        assert health["restarts"] == 1 and failure["next"]
        last = server.pids()
        with server.endless_stream() as stream:
            server.process.terminate()
            with pytest.raises(openai.APIError, match="the server is stopping"):
                list(stream)
        server.process.wait(TIMEOUT_S)
    assert not any(map(is_alive, first + last)) and KEY not in server.log()


def test_no_progress_is_a_failure_and_a_long_prefill_is_not(model, greedy, tmp_path):
    options = ["-n", 1, "--stall-timeout=4", "--wait=0.1", "--context=300"]
    options += ["--", "--prefill-step-size=100"]
    with serving(tmp_path, model, *options, env=saboteur(tmp_path)) as server:
        # After its client has gone, this prompt is read for longer than the time-out.
        server.ask("y" * 298, stop=["slow", "1.5"], seed=1, stream=True).close()
        with pytest.raises(openai.InternalServerError, match=r"500.*as ordered"):
            server.ask("x", stop=["die", "0"], seed=1)
        server.until(lambda: "a request failed: RuntimeError: as ordered" in server.log())
        long = server.ask("x" * 298, stop=["sleep", "5"], **NEVER_ENDS)
        assert (long.usage.total_tokens, long.choices[0].finish_reason) == (300, "length")
        with pytest.raises(openai.InternalServerError, match="no progress"):
            server.ask("x", stop=["sleep", "1000"])
        with pytest.raises(openai.InternalServerError, match=r"503.*no answer within 0.1 s"):
            server.ask("Hello")
        assert "--stall-timeout" in server.ready(restarts=1)["failures"][0]["next"]
        assert server.answer("Hello") == greedy("Hello")


def test_a_request_waits_behind_a_batch_and_for_a_disk_that_is_away(model, greedy, tmp_path):
    disk = tmp_path / "disk"
    disk.symlink_to(model)
    options = ["-n", 1, "--context=100000", "--mac-timeout=600"]
    with serving(tmp_path, disk, *options) as server, ThreadPoolExecutor() as clients:
        with server.endless_stream() as stream:
            answer = clients.submit(server.answer, "Hello", seed=1)
            server.health_when(lambda it: it["requests"]["waiting"] == 1)
            tokens = server.health()["tokens"]
            server.health_when(lambda it: it["tokens"] > tokens + 100)
            disk.unlink()
            kill(server.pids()[0])
            with pytest.raises(openai.APIError):
                list(stream)
        server.health_when(lambda it: len(it["failures"]) > 1)
        disk.symlink_to(model)
        assert answer.result() == greedy("Hello")


@pytest.mark.heavy
def test_health_names_a_frozen_rank_and_a_request_sent_meanwhile_is_answered(
    model, greedy, tmp_path
):
    with (
        serving(tmp_path, model, "-n", 2, "--timeout=120") as server,
        ThreadPoolExecutor() as clients,
    ):
        frozen = server.pids()[1]
        kill(frozen, signal.SIGSTOP)
        stalled = server.health_when(lambda it: "rank 1 has been silent" in (it["cause"] or ""))
        assert stalled["state"] == "stalled"
        answer = clients.submit(server.answer, "Hello", stream=True)
        server.health_when(lambda it: it["requests"]["waiting"] == 1)
        kill(frozen)
        assert answer.result() == greedy("Hello")
        assert server.ready()["failures"][0]["cause"].startswith("rank 1 was killed by SIGKILL")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("./missing", ["-n", 2], "no Mac has a folder of that name"),
        pytest.param(
            None, ["-n", 1, "--", "--no-such"], "does not take the flags", marks=pytest.mark.heavy
        ),
        (None, ["-n", 2, "--env=PYTHONPATH=."], "cannot run mlx-lm"),
    ],
)
def test_a_fault_that_will_recur_stops_the_server_with_its_cause(
    model, tmp_path, name, options, cause
):
    (tmp_path / "mlx_lm.py").write_text("raise ImportError('not here')")
    with launched(tmp_path, name or model, *options) as server:
        assert server.process.wait(TIMEOUT_S) == 1
    error = server.log().rpartition("\nerror: ")[2]
    assert cause in error and "\n  next: " in error and "restarting" not in server.log()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        # The address of no machine, so nothing could listen even without the check.
        (["--host=192.0.2.1"], "needs an API key"),
        (["--api-key-file=/dev/null"], "does not hold an API key"),
        (["--", "--port=1"], "--port is a flag of boltmesh serve"),
        (["--dry-run"], "--install"),
        (["--api-key-file=key.txt", "--install", "--port=0"], "needs a fixed port"),
    ],
)
def test_wrong_usage_is_refused_before_anything_starts(options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key.txt").write_text("a-key\r\n", encoding="utf-8-sig")
    ended = execute([COMMAND, "serve", "-n", 1, "--model=none", *options], {"BOLTMESH_API_KEY": ""})
    assert ended.status == 2 and cause in ended.err
