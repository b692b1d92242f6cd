"""Traces of ranks on other Macs."""

import json
import shlex
import subprocess
from pathlib import Path

from mocks import BOLTMESH
from test_run import eventually

CASE = {"collective": "all-reduce", "ranks": 2, "dtype": "f32", "op": "sum", "count": 1024}
REQUEST = json.dumps([[CASE | {"in_place": True}], {"Calls": 5000}])
RANK = f"echo {shlex.quote(REQUEST)} | {shlex.quote(str(BOLTMESH))} __bench"
LEAVE_PLACE = 'echo "$BOLTMESH_TRACE" >~/new; mv ~/new ~/place'


def two_macs(make_macs):
    macs = make_macs("a", "b")
    # These Macs are all at one address.
    hosts = [{"ssh": name, "ips": ["127.0.0.1"]} for name in macs.names]
    (macs.folder / "hosts.json").write_text(json.dumps(hosts))
    return macs, [macs.root(name) / "home/place" for name in macs.names]


def test_they_are_collected_even_from_a_failed_job(make_macs):
    macs, places = two_macs(make_macs)
    program = ["sh", "-c", f"{LEAVE_PLACE}; {RANK}; exit 3"]
    job = macs.boltmesh("run", "--hostfile=hosts.json", "--trace=t", *program)
    assert job.returncode == 3, job.stderr
    names = {path.name for path in (macs.folder / "t").iterdir()}
    assert names == {"rank-0.trace", "rank-1.trace", "boltmesh-job.json"}
    report = json.loads(macs.boltmesh("trace", "t", "--json").stdout)
    assert report["calls"] > 5500
    found = [(each["host"], each["chip"], each["system"]) for each in report["job"]["machines"]]
    assert found == [(name, "Apple M3 Ultra", "macOS 26.4 (25E246)") for name in macs.names]
    assert not any(Path(place.read_text().strip()).exists() for place in places)


def test_they_outlive_a_killed_launcher(make_macs):
    macs, places = two_macs(make_macs)
    program = ["sh", "-c", f"{RANK}; {LEAVE_PLACE}; sleep 600"]
    words = macs.command(BOLTMESH, "run", "--hostfile=hosts.json", "--trace=t", *program)
    notes = [macs.folder / f"t/rank-{rank}.trace.remote" for rank in range(2)]
    with subprocess.Popen(
        words, cwd=macs.folder, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as launcher:
        try:
            eventually("the ranks", lambda: all(path.exists() for path in places + notes))
        finally:
            launcher.kill()
    advice = macs.boltmesh("trace", "t").stderr
    for rank, place in enumerate(places):
        left = Path(place.read_text().strip()) / f"rank-{rank}.trace"
        assert "scp" in advice and str(left) in advice
        left.rename(macs.folder / "t" / left.name)
        left.parent.rmdir()
    assert json.loads(macs.boltmesh("trace", "t", "--json").stdout)["calls"] > 5500
