"""Jobs on healthy cables while the other network is down."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from mocks import BOLTMESH, TIMEOUT_S, eventually, script

pytestmark = pytest.mark.root

# Every rank prints more than a pipe holds while the network is down, and leaves files as signs.
PROGRAM = """
import os, sys, time
from pathlib import Path
import mlx.core as mx

world = mx.distributed.init()
rank, size = world.rank(), world.size()

def total(value):
    return mx.distributed.all_sum(mx.full([4096], value, mx.int32)).max().item()

assert total(1) == size
Path(f"joined{rank}").write_text(str(os.getpid()))
while not os.path.exists("down"):
    time.sleep(0.05)
print(("x" * 99 + "\\n") * 5000, end="")
if sys.argv[1] == "idle":
    while not os.path.exists("end"):
        time.sleep(0.05)
while not total(os.path.exists("end")):
    assert total(rank) == size * (size - 1) // 2
    time.sleep(0.01)
Path(f"done{rank}").touch()
"""


def all_have(macs, sign):
    eventually(sign, lambda: len(list(macs.folder.glob(f"{sign}?"))) == len(macs.names))


def ranks_left(macs):
    pids = [path.read_text() for path in macs.folder.glob("joined?")]
    return any(os.path.exists(f"/proc/{pid}") for pid in pids)


def set_network(macs, rank, state):
    macs.run("ip", "link", "set", f"mac{rank}", state, check=True)


@contextmanager
def job_without_network(macs, rank, habit, timeout_s):
    """Yields the launcher of a job in which one Mac's Ethernet has just gone down."""
    script(macs.folder / "program.py", PROGRAM)
    options = ["--hostfile=hosts.json", f"--timeout={timeout_s}"]
    words = macs.command(BOLTMESH, "run", *options, sys.executable, "program.py", habit)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=macs.folder, text=True, **streams) as launcher:
        try:
            all_have(macs, "joined")
            set_network(macs, rank, "down")
            (macs.folder / "down").touch()
            yield launcher
        finally:
            launcher.kill()
            set_network(macs, rank, "up")


def line_of_macs(make_macs):
    macs = make_macs("a", "b", "c")
    macs.plug("a", "b")
    macs.plug("b", "c")
    macs.report("discover", "--output-hostfile", "hosts.json")
    return macs


@pytest.mark.parametrize(("habit", "rank"), [("busy", 2), ("idle", 0)])
@pytest.mark.parametrize(
    ("outage_s", "timeout_s"), [(9, 6), pytest.param(120, 10, marks=pytest.mark.heavy)]
)
def test_a_job_outlives_an_outage_and_closes_over_its_cables(
    make_macs, habit, rank, outage_s, timeout_s
):
    macs = line_of_macs(make_macs)
    with (
        macs.virtual_cables() as device,
        job_without_network(macs, rank, habit, timeout_s) as launcher,
    ):
        time.sleep(outage_s)
        (macs.folder / "end").touch()
        all_have(macs, "done")
        eventually("the ranks' exit", lambda: not ranks_left(macs))
        set_network(macs, rank, "up")
        said = launcher.communicate(timeout=TIMEOUT_S)[1]
        assert launcher.returncode == 0, said
    lost = rf"boltmesh: warning: rank {rank} (\(.*\) )?has lost the network; the job goes on .*"
    warnings = [line for line in said.splitlines() if "still waiting" not in line]
    assert len(warnings) == 1 and re.fullmatch(lost, warnings[0]), said
    assert device["breaches"] == []


def test_a_job_outlives_connections_that_time_out_as_on_macos(make_macs):
    macs = line_of_macs(make_macs)
    impatient = "echo 4 >/proc/sys/net/ipv4/tcp_retries2"  # About 6 s.
    macs.run("sh", "-c", impatient, check=True)
    for name in macs.names:
        macs.run("ssh", name, impatient, check=True)
    with macs.virtual_cables() as device, job_without_network(macs, 2, "busy", 6) as launcher:
        said = ""
        while "its output is lost" not in said:
            line = launcher.stderr.readline()
            assert line, said
            said += line
        time.sleep(3)
        set_network(macs, 2, "up")
        time.sleep(3)
        (macs.folder / "end").touch()
        all_have(macs, "done")
        assert launcher.wait(TIMEOUT_S) == 0, launcher.stderr.read()
        eventually("the ranks' exit", lambda: not ranks_left(macs))
    assert device["breaches"] == []


@pytest.mark.parametrize("rank", [0, 2])
def test_every_message_names_the_mac_that_lost_its_cables_too(make_macs, rank):
    macs = line_of_macs(make_macs)
    row = json.loads((macs.folder / "hosts.json").read_text())["hosts"][rank]["rdma"]
    [device] = filter(None, row)
    with (
        macs.virtual_cables(f"--device-settings=pull={rank}:{device},pull_ms=8000"),
        job_without_network(macs, rank, "busy", 6) as launcher,
    ):
        eventually("the ranks' exit", lambda: not ranks_left(macs))
        set_network(macs, rank, "up")
        said = launcher.communicate(timeout=TIMEOUT_S)[1]
        assert launcher.returncode == 1, said
    errors = [line for line in said.splitlines() if "error: " in line]
    assert len(errors) >= 3 and all(f"rank {rank} " in line for line in errors), said
