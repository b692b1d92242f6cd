"""`boltmesh enable`: programs that name JACCL run on boltmesh, under any launcher."""

import sys
import sysconfig
import venv

import pytest
from jobs import (
    COMMAND,
    PROGRAMS,
    TIMEOUT_S,
    Outcome,
    execute,
    free_port,
    outcomes,
    run,
    started,
    watched,
)

AS_OMLX = """
import os, mlx.core as mx
def factory(rank, size):
    raise AssertionError("boltmesh has its own bootstrap")
group = mx.distributed.init(backend="jaccl", strict=True, all_gather_factory=factory)
total = mx.distributed.all_sum(mx.array(group.rank() + 1), group=group).item()
print(total, mx.config.get("MLX_METAL_FAST_SYNCH", 0), "_enabled" in os.environ["MLX_MPI_LIBNAME"])
"""


def listing(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.glob("lib/**/*")}


def environment(folder):
    """A new environment that sees this one's MLX, and has no boltmesh. Returns its Python."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "mlx.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


def switch(verb, python):
    done = execute([COMMAND, verb, "--python", python])
    assert (done.status, done.err) == (0, ""), done.err
    return done.out


@pytest.fixture(scope="module")
def enabled(tmp_path_factory):
    python = environment(tmp_path_factory.mktemp("it's enabled"))
    switch("enable", python)
    return python


def test_a_script_in_exos_order_splits_a_model_and_learns_of_a_death(enabled, model, tmp_path):
    (tmp_path / "devices.json").write_text("[[null, null], [null, null]]")
    words = [free_port(), tmp_path / "devices.json", model]
    first, second = ([enabled, PROGRAMS / "exo_order.py", rank, *words] for rank in range(2))
    with started(first) as waiting, started(second) as dying:
        out, err = waiting.communicate(timeout=TIMEOUT_S)
        assert (waiting.returncode, out) == (1, "3\n"), err
        assert dying.communicate(timeout=TIMEOUT_S)[0] == "3\n"
    assert "by tensor over 2 ranks" in err and "error: rank 1 died" in err


def test_a_script_launched_as_omlx_does_runs_on_boltmesh(enabled, tmp_path):
    program = ["env", "-u", "MLX_MPI_LIBNAME", "BOLTMESH_FAST_SYNC=on", enabled]
    program = watched(tmp_path, [*program, "-c", AS_OMLX])
    launch = [sys.executable, PROGRAMS / "mlx_launch.py", tmp_path / "hosts.json", free_port()]
    run(2, [*launch, *program])
    assert outcomes(tmp_path, 2) == [Outcome(0, "3 1 True\n", "")] * 2


@pytest.mark.parametrize("env", [{}, {"MLX_RANK": "0"}])
def test_other_programs_notice_nothing(enabled, env):
    script = """
import os, sys
assert "mlx" not in sys.modules
before = dict(os.environ)
import mlx.core as mx
print(mx.distributed.is_available("jaccl"), mx.distributed.init().size(), os.environ == before)
"""
    stock, ours = (execute([python, "-c", script], env) for python in (sys.executable, enabled))
    assert ours == stock and ours.out.endswith(" 1 True\n")


def test_a_program_that_has_used_mlx_alone_first_is_told_why_it_cannot_join(enabled):
    script = """
import os, mlx.core as mx
mx.distributed.init()
os.environ.update(MLX_RANK="0", MLX_IBV_DEVICES="devices.json")
mx.distributed.init(backend="jaccl")
"""
    done = execute([enabled, "-c", script])
    assert done.status == 1 and "before the program set JACCL's variables" in done.err


def test_run_uses_its_own_hook_and_library_in_an_enabled_environment(enabled):
    script = "import os, mlx.core as mx; print(mx.distributed.init.__module__, "
    script += "'_enabled' in os.environ['MLX_MPI_LIBNAME'], mx.distributed.init().size())"
    assert run(2, [enabled, "-c", script]) == ["sitecustomize False 2"] * 2


def test_enable_mends_its_files_and_disable_leaves_no_trace(tmp_path):
    python = environment(tmp_path)
    before = listing(tmp_path)
    assert "is now enabled" in switch("enable", python)
    assert "was already enabled" in switch("enable", python)
    (library,) = tmp_path.glob("lib/**/libboltmesh_mpi.*")
    library.write_text("damaged")
    assert "is now enabled" in switch("enable", python)
    assert library.stat().st_size > 1000
    assert "is now disabled" in switch("disable", python)
    assert listing(tmp_path) == before
    assert "was not enabled" in switch("disable", python)


def test_an_environment_that_cannot_be_changed_is_an_error(tmp_path):
    python = environment(tmp_path)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    (site / "_boltmesh_enabled.new").touch()  # Permissions would not stop root.
    before = listing(tmp_path)
    done = execute([COMMAND, "enable", "--python", python])
    assert (done.status, done.out) == (1, "") and f"error: cannot change {site}: " in done.err
    assert listing(tmp_path) == before
