"""`limits` over ssh, on Macs whose RDMA device is the virtual one."""

import subprocess

import pytest
from mocks import BOLTMESH, problems

# Each rank of this job notes how it finds its devices, which last as long as the job.
HOLDER = (
    'env | sed -nE "s,^BOLTMESH_(VIRTUAL|VERBS),export &,p" >$MLX_RANK.env; echo; exec sleep 600'
)


@pytest.mark.parametrize("ssh", ["stand-in", pytest.param("sshd", marks=pytest.mark.root)])
def test_every_mac_and_cable_of_a_hostfile_is_measured(make_macs, ssh):
    macs = make_macs("studio-a", "studio-b")
    macs.mesh()
    macs.set_up()
    device = ["--link=virtual", "--topology=hosts.json"]
    device += ["--device-settings=mr_cap=70,mr_scope=pd,max_message=32768,quiet=true"]
    with subprocess.Popen(
        [BOLTMESH, "run", *device, "sh", "-c", HOLDER],
        cwd=macs.folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as holder:
        try:
            assert all(holder.stdout.readline() for _ in macs.names)
            for rank, name in enumerate(macs.names):
                login, settings = macs.root(name) / "login", macs.folder / f"{rank}.env"
                login.write_text(login.read_text().replace("\n", f"\n. {settings}\n", 1))
            report = macs.report("limits", "--hostfile", "hosts.json", "--timeout=60")
        finally:
            holder.terminate()
    assert problems(report) == []
    diagnoses = [machine["regions"] for machine in report["machines"]]
    assert [(each["measured"], each["scope"]) for each in diagnoses] == [
        (70, "protection-domain")
    ] * 2
    assert [cable["failure"] for cable in report["cables"]] == [None]
    assert report["messages"]["largest_bytes"] == 32768
    written = (macs.folder / "boltmesh-limits.md").read_text()
    assert "studio" not in written and "192.0.2" not in written
