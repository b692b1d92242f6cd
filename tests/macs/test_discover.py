"""Finding cables, drawing them, and the hostfile."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from mocks import problems, script


@pytest.mark.root
def test_fresh_macs_go_to_a_healthy_cluster_over_real_ssh(make_macs):
    macs = make_macs("a", "b", "c")
    macs.mesh()
    macs.plug("a", "b")
    assert problems(macs.report("doctor")) == ["bridge-loop a b c", "no-address a b c"]
    macs.set_up("--persist", "--copy")
    assert macs.boltmesh("check", "hosts.json").returncode == 0
    assert problems(macs.report("doctor", "--hostfile", "hosts.json")) == []
    for name in macs.names:
        macs.reboot(name)
    assert problems(macs.report("doctor", "--hostfile", "hosts.json")) == []


@pytest.mark.root
def test_a_mac_that_is_off_the_network_is_named_over_real_ssh(make_macs):
    macs = make_macs("a", "b")
    macs.mesh()
    macs.run("ip", "link", "set", "mac1", "down", check=True)
    report = macs.report("discover", "--auto-setup", "--output-hostfile", "hosts.json")
    assert problems(report) == ["unreachable b"]
    assert macs.changes() == [[], []]
    assert not (macs.folder / "hosts.json").exists()


def test_cables_are_found_among_disks_and_behind_docks(make_macs):
    macs = make_macs("a", "b")
    macs.plug("a", "b", ("en3", "en6"))
    macs.plug("a", "b", ("en5", "en4"), gbps=40)
    with macs.edit("a") as state:
        state["ports"]["en4"]["accessory"] = "Disk"
    with macs.edit("b") as state:
        state["ports"]["en4"]["accessory"] = "Dock"
    report = macs.report("discover", "--output-hostfile", "hosts.json")
    assert problems(report) == ["dock a b", "bridge-loop a b"]
    assert json.loads((macs.folder / "hosts.json").read_text())["hosts"] == [
        {"ssh": "a", "ips": ["192.0.2.10"], "rdma": [None, ["rdma_en3", "rdma_en5"]]},
        {"ssh": "b", "ips": ["192.0.2.11"], "rdma": [["rdma_en6", "rdma_en4"], None]},
    ]
    assert macs.changes() == [[], []]
    assert not any((macs.root("a") / "home").iterdir())


def test_it_says_what_stock_jaccl_would_lack(make_macs):
    macs = make_macs("a", "b", "c", "d")
    macs.ring()
    assert macs.report("discover")["hostfile"]["backend"] == "jaccl-ring"
    said = macs.boltmesh("discover", "--hosts", "a,c,b,d").stdout
    assert "with --hosts a,b,c,d: a full mesh lacks 2 cables (a to c and b to d)" in said
    macs.unplug("a", "en3")
    assert "stock JACCL cannot" in macs.boltmesh("discover", "--hosts", macs.hosts).stdout
    macs.unplug("c", "en4")
    assert problems(macs.report("discover")) == ["disconnected b c"]


def test_rewriting_a_hostfile_keeps_its_envs(make_macs):
    macs = make_macs("a", "b")
    macs.mesh()
    path = macs.folder / "hosts.json"
    path.write_text('{"envs": ["A=1"], "hosts": [{"ssh": "b"}]}')
    macs.report("discover", "--output-hostfile", path)
    assert json.loads(path.read_text())["envs"] == ["A=1"]


def test_odd_characters_stay_data(make_macs):
    names = ["a $(touch ran) `touch ran`", "b\"; <i>&'\\"]
    macs = make_macs(*names)
    macs.mesh()
    service = "Pont d'Éclair $(touch ran)"
    with macs.edit(names[0]) as state:
        state["bridge"]["service"] = service
    path = macs.folder / 'it\'s "$(touch ran)" *.json'
    # The Macs share a file system, so each keeps a copy of what it moves into place.
    keep = '/bin/mv "$@" || exit; for last; do :; done; exec cp "$last" "$HOME"'
    script(macs.folder / "mac-bin/mv", f"#!/bin/sh\n{keep}\n")
    options = ["--auto-setup", "--dot", "--svg", "c.svg", "--output-hostfile", path, "--copy"]
    result = macs.boltmesh("discover", "--hosts", macs.hosts, *options)
    assert result.returncode == 0, result.stderr

    written = path.read_text()
    assert [host["ssh"] for host in json.loads(written)["hosts"]] == names
    for name in names:
        assert (macs.root(name) / "home" / path.name).read_text() == written
    assert not macs.state(names[0])["bridge"]["enabled"]
    labels = re.findall(r'^  rank\d \[label=("(?:[^"\\]|\\.)*")\];$', result.stdout, re.MULTILINE)
    assert [json.loads(label).replace("&amp;", "&") for label in labels] == names
    assert set(names) <= {
        text.strip() for text in ElementTree.parse(macs.folder / "c.svg").getroot().itertext()
    }
    assert macs.report("discover", "--undo")["ok"]
    assert macs.state(names[0])["bridge"]["enabled"]
    assert not list(macs.folder.rglob("ran"))


def test_all_sixteen_macs_are_asked_at_once(make_macs):
    macs = make_macs(*(f"m{rank}" for rank in range(16)))
    macs.ring()
    # No login gets past this until all sixteen have begun.
    ssh, waiting = macs.folder / "client-bin/ssh", macs.folder / "waiting"
    waiting.mkdir()
    gate = f'touch {waiting}/$$; while [ "$(ls {waiting} | wc -l)" -lt 16 ]; do sleep 0.2; done\n'
    script(ssh, ssh.read_text().replace("\n", f"\n{gate}", 1))
    report = macs.report("discover", "--timeout", "120")
    assert report["ok"]
    assert len(report["cables"]) == 16


def test_optional_programs_may_be_missing(make_macs):
    macs = make_macs("a", "b")
    macs.mesh()
    for name in ("netstat", "ipconfig", "rdma_ctl", "pmset", "sysctl", "ps", "python3", "sw_vers"):
        (macs.root("a") / f"missing-{name}").touch()
    macs.set_up()
    assert problems(macs.report("doctor")) == []
    (macs.root("a") / "missing-system_profiler").touch()
    assert problems(macs.report("doctor")) == ["unreadable a"]


def test_plain_forms_serve_when_options_are_refused(make_macs):
    macs = make_macs("a", "b")
    macs.mesh()
    macs.set_up()
    with macs.edit("b") as state:
        state["ports"]["en3"]["wedged"] = True
    answers = macs.root("b") / "answers"
    for command in ("ifconfig -a", "ibv_devinfo -v"):
        (answers / command).rename(answers / command.split()[0])
    assert problems(macs.report("doctor")) == ["port-down a b"]


@pytest.mark.parametrize("shape", ["mesh", "ring"])
def test_stock_mlx_launch_accepts_our_hostfile(make_macs, shape):
    pytest.importorskip("mlx")
    macs = make_macs("a", "b", "c", "d")
    getattr(macs, shape)()
    macs.report("discover", "--output-hostfile", "hosts.json")
    rank = 'cat "$MLX_IBV_DEVICES" >matrix-$MLX_RANK.json'
    launch = Path(sys.executable).with_name("mlx.launch")
    result = macs.run(
        launch, "--hostfile", "hosts.json", "--cwd", macs.folder, "--", "/bin/sh", "-c", rank
    )
    assert result.returncode == 0, result.stderr
    library = "jaccl" if shape == "mesh" else "jaccl-ring"
    assert macs.boltmesh("check", "matrix-3.json", "--for", library).returncode == 0


def test_we_accept_what_mlx_distributed_config_leaves(make_macs):
    pytest.importorskip("mlx")
    macs = make_macs("a", "b", "c")
    macs.mesh()
    tool = Path(sys.executable).with_name("mlx.distributed_config")
    options = ["--backend", "jaccl", "--auto-setup", "--output-hostfile", "theirs.json"]
    macs.run(tool, "--hosts", macs.hosts, *options, check=True)
    assert macs.boltmesh("check", "theirs.json", "--for", "jaccl").returncode == 0
    assert problems(macs.report("doctor", "--hostfile", "theirs.json")) == []
    assert macs.report("discover")["hostfile"] == json.loads(
        (macs.folder / "theirs.json").read_text()
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--backend jaccl-ring", []),
        # These list no devices, and the first gives rank 0 only the address of a cable.
        ("--backend ring", ["coordinator a", "cable-unlisted"]),
        ("--over ethernet", ["bridge-loop a b c d", "no-address a b c d", "cable-unlisted"]),
    ],
)
def test_we_read_mlx_distributed_configs_other_hostfiles(make_macs, options, expected):
    pytest.importorskip("mlx")
    macs = make_macs("a", "b", "c", "d")
    macs.ring()
    macs.ring()
    tool = Path(sys.executable).with_name("mlx.distributed_config")
    words = [*options.split(), "--auto-setup", "--output-hostfile", "theirs.json"]
    macs.run(tool, "--hosts", macs.hosts, *words, check=True)
    assert macs.boltmesh("check", "theirs.json").returncode == 0
    assert problems(macs.report("doctor", "--hostfile", "theirs.json")) == expected
