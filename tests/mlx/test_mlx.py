"""Scripts that use stock MLX, over the virtual device."""

import json
import sys

import pytest
from jobs import (
    LIBRARY,
    ROOT,
    Outcome,
    assert_reported,
    execute,
    python,
    run,
    run_command,
    run_watched,
)

HOOK = ROOT / "python/boltmesh/_hook"


@pytest.mark.parametrize(
    "case", ["every_type", "nan", "groups", "jaccl", "sum_scatter", "mlx_errors", "ends_mid_call"]
)
def test_script(case):
    assert run(3, python("script.py", case, 3)) == ["0 ok", "1 ok", "2 ok"]


def test_a_job_of_one_rank():
    script = "import mlx.core as mx; print(mx.distributed.init(strict=True).size())"
    assert run(1, [sys.executable, "-c", script], "shm") == ["1"]


def test_a_script_may_become_a_rank_after_importing_mlx():
    script = """if True:
        import os, mlx.core as mx, mlx_lm.utils
        assert "_boltmesh" not in vars(mlx_lm.utils)
        os.environ["MLX_RANK"] = os.environ["LATER"]
        size = mx.distributed.init(backend="jaccl", strict=True).size()
        print(size, "_boltmesh" in vars(mlx_lm.utils))"""
    hide = ["sh", "-c", 'export LATER=$MLX_RANK; unset MLX_RANK; exec "$@"', "sh"]
    assert run(2, [*hide, sys.executable, "-c", script]) == ["2 True"] * 2


@pytest.mark.parametrize("path", ["", HOOK], ids=["bare", "hooked"])
def test_a_program_in_no_job_runs_alone(path):
    script = """if True:
        import mlx.core as mx
        print(mx.distributed.init().size(), mx.distributed.sum_scatter(mx.array([7])).item())
        try:
            mx.distributed.init(strict=True, backend="jaccl")
        except RuntimeError as error:
            print("boltmesh" in str(error))"""
    env = {"MLX_MPI_LIBNAME": str(LIBRARY), "PYTHONPATH": str(path)}
    assert execute([sys.executable, "-c", script], env) == Outcome(0, "1 7\nFalse\n", "")


@pytest.mark.parametrize(
    ("then", "last"),
    [
        ("pass", []),
        ("mx.distributed.init()", ["joined"]),
        ("os.environ['BOLTMESH_DEPTH'] = 'x'; mx.distributed.init()", ["failed"]),
    ],
)
def test_the_launcher_is_told_of_events(tmp_path, then, last):
    matrix, events = tmp_path / "devices.json", tmp_path / "devices.json.events"
    matrix.write_text("[[null]]")
    events.touch()
    env = {"MLX_MPI_LIBNAME": LIBRARY, "PYTHONPATH": HOOK, "MLX_IBV_DEVICES": matrix}
    env |= {"MLX_RANK": 0, "MLX_JACCL_COORDINATOR": "127.0.0.1:0"}
    script = f"import os, mlx.core as mx; {then}"
    execute([sys.executable, "-c", script], {name: str(value) for name, value in env.items()})
    told = [json.loads(line)["event"] for line in events.read_text().splitlines()]
    failed = {"failed": {"kind": "Setup", "rank": 0}}
    assert told == ["imported", *(failed if event == "failed" else event for event in last)]


def test_a_rank_that_raises_ends_the_rest(tmp_path):
    first, failed, last = run_watched(tmp_path, 3, python("script.py", "one_raises", 3))
    assert failed.status == 1
    assert "a bug in the script" in failed.err and "boltmesh:" not in failed.err
    for rank in (first, last):
        assert_reported(rank, "error: rank 1")
        assert rank.out == ""


def test_a_library_that_does_not_load_is_an_error(tmp_path):
    missing = tmp_path / LIBRARY.name
    program = ["env", f"MLX_MPI_LIBNAME={missing}", *python("script.py", "jaccl", 2)]
    job = execute(run_command(2, program))
    assert job.status == 1
    assert f"MLX cannot use {missing}" in job.err


def test_another_back_end_is_an_error():
    job = execute(run_command(2, python("script.py", "ring", 2)))
    assert job.status == 1
    assert "asks for MLX's 'ring' back end" in job.err


@pytest.mark.parametrize(
    ("env", "patched"),
    [
        ({}, False),
        ({"MLX_RANK": "0"}, False),
        ({"MLX_MPI_LIBNAME": str(LIBRARY)}, True),
        ({"MLX_MPI_LIBNAME": "libmpi.so.40", "MLX_RANK": "0"}, False),
        ({"MLX_MPI_LIBNAME": str(LIBRARY), "JACCL_RANK": "0"}, True),
    ],
)
def test_the_hook_needs_our_library_and_hides_no_sitecustomize(tmp_path, env, patched):
    (tmp_path / "sitecustomize.py").write_text("print('ran'); owner = 'user'")
    script = """if True:
        import sys, sitecustomize
        print(sitecustomize.owner, "mlx.core" in sys.modules)
        from mlx.core.distributed import init
        print(hasattr(init, "_boltmesh"))"""
    alone = execute([sys.executable, "-c", script], {"PYTHONPATH": f"{HOOK}:{tmp_path}", **env})
    assert (alone.out, alone.err) == (f"ran\nuser False\n{patched}\n", "")


def test_the_hook_leaves_a_job_on_the_ring_back_end_alone(tmp_path):
    script = "import mlx.core as mx; mx.distributed.init(backend='any')"
    env = {"MLX_MPI_LIBNAME": str(LIBRARY), "PYTHONPATH": str(HOOK), "MLX_RANK": "0"}
    (tmp_path / "ring.json").write_text("not JSON")
    alone = execute([sys.executable, "-c", script], env | {"MLX_HOSTFILE": f"{tmp_path}/ring.json"})
    assert "parse error" in alone.err and "boltmesh:" not in alone.err
