"""Starts jobs with `boltmesh run`, from the build in BOLTMESH_BUILD."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).resolve().parent / "ranks"
BUILD = Path(os.environ.get("BOLTMESH_BUILD", ROOT / "target/release")).resolve()
COMMAND = BUILD / "boltmesh"
LIBRARY = BUILD / f"libboltmesh_mpi.{'dylib' if sys.platform == 'darwin' else 'so'}"
TIMEOUT_S = 300


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def python(program, *arguments):
    return [sys.executable, PROGRAMS / program, *arguments]


def run_command(size, program, link="virtual", options=()):
    return [COMMAND, "run", "-n", size, "--link", link, *options, "--", *program]


@contextlib.contextmanager
def started(command, env=None, stdin=subprocess.DEVNULL):
    """Start `command`, and leave nothing of it running afterwards."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | (env or {}),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()


def execute(command, env=None):
    with started(command, env) as process:
        out, err = process.communicate(timeout=TIMEOUT_S)
    return Outcome(process.returncode, out, err)


def unexpected(err):
    """What a job wrote to stderr, but for the one line that says how it split its model."""
    err = re.sub(r".*has been silent for 2 s.*\n", "", err)  # A crowded machine can do that.
    return re.sub(r"\Aboltmesh: (splitting|using mlx-lm's own loader).*\n", "", err)


def run(size, program, link="virtual", options=(), env=None):
    """Run a job that must end with 0 and no message. Return the lines that it printed, sorted."""
    job = execute(run_command(size, program, link, options), env)
    assert (job.status, unexpected(job.err)) == (0, ""), job.err
    return sorted(job.out.splitlines())


def watched(directory, program):
    """Wrap `program` so that its status and output go to files in `directory`.

    The launcher then sees no failure and signals nobody: each rank has to end by itself.
    """
    script = 'to=$1/$MLX_RANK; shift; (exec "$@" >"$to.out" 2>"$to.err"); echo $? >"$to.status"'
    return ["sh", "-c", f"exec 2>/dev/null; {script}", "sh", directory, *program]


def outcomes(directory, size):
    """What `watched` recorded. A rank that died of signal N has the status 128 + N."""

    def read(rank, suffix):
        return (directory / f"{rank}.{suffix}").read_text()

    return [Outcome(int(read(r, "status")), read(r, "out"), read(r, "err")) for r in range(size)]


def run_watched(directory, size, program, link="virtual", env=None, closes=True):
    """Run a job, and return how each rank ended.

    The launcher reports any violation of the virtual device's rules. There must be none, unless a
    rank is given no chance to close.
    """
    job = execute(run_command(size, watched(directory, program), link), env)
    if closes:
        assert (job.status, job.err) == (0, ""), job.err
    return outcomes(directory, size)


def assert_reported(rank, *phrases):
    """Check that a rank exited with 1, after one error that holds every phrase."""
    assert rank.status == 1, rank
    assert rank.err.count("boltmesh: error: ") == 1, rank.err
    for phrase in phrases:
        assert phrase in rank.err, rank.err


def wait_for(condition, process):
    """Poll until `condition` gives something, for as long as `process` lives."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
