"""Each planted fault is named, on the right Mac, and nothing else is."""

import copy
import json
import os
import sys

import pytest
from mocks import BOLTMESH, PORTS, SYSTEM_PATH, problems, script
from test_plan import CONFIG


@pytest.fixture
def macs(make_macs):
    """A healthy triangle: b's en3 leads to a, and its en4 to c."""
    macs = make_macs("a", "b", "c")
    macs.mesh()
    macs.set_up()
    return macs


def doctor(macs, *options):
    changes = macs.changes()
    report = macs.report("doctor", "--hostfile", "hosts.json", *options)
    assert macs.changes() == changes
    return report


def said(report):
    return " ".join(f"{finding['cause']} {finding['next']}" for finding in report["findings"])


# What changes on b and on its port en3; the one problem; words of its cause or its fix.
FAULTS = [
    ({"macos": ["15.6", "24G84"], "rdma": False}, {}, "macos-old b", "needs 26.2"),
    ({"ceiling": 40}, {"gbps": 40}, "thunderbolt-4 b", "needs Thunderbolt 5"),
    ({"rdma": False}, {}, "rdma-off b", "rdma_ctl enable"),
    ({}, {"wedged": True}, "port-down a b", "rdma_en3 on b is PORT_DOWN"),
    ({}, {"up": False}, "port-down b", "sudo ifconfig en3 up"),
    ({}, {"addresses": []}, "no-address b", "--auto-setup"),
    ({}, {"no_gid": True}, "no-gid b", "::ffff:10.213.0.2"),
    ({}, {"addresses": [["10.9.0.2", "255.255.255.252"]]}, "subnet-mismatch a b", "10.9.0.2/30"),
    ({"vpn_routes": ["10.213/30"]}, {}, "subnet-overlap a b", "b utun4"),
    ({}, {"gbps": 40}, "slow-link a b", "40 Gb/s"),
    ({"processes": [[77, "/opt/venv/bin/python /opt/venv/bin/exo", ""]]}, {}, "exo b", "kill 77"),
    ({"processes": [[78, "python job.py", "MLX_RANK=1"]]}, {}, "leftover-ranks b", "kill 78"),
    ({"sleep": 10}, {}, "sleep b", "sudo pmset -a sleep 0"),
    ({"wired_limit_mb": 523000}, {}, "wired-limit b", "panic"),
    ({"wired_limit_mb": 8000}, {}, "wired-limit b", "iogpu.wired_limit_mb=458752"),
    ({"macos": ["26.5", "25F71"]}, {}, "versions-differ b", "26.5 (25F71) on b"),
    ({"mlx": "0.31.0"}, {}, "versions-differ b", "mlx==0.32.5"),
    ({"mlx-lm": "0.31.3"}, {}, "mlx-lm-old b", "mlx-lm==0.32.0"),
]


def plant_each_fault(macs):
    healthy = macs.state("b")
    for settings, port, problem, words in FAULTS:
        with macs.edit("b") as state:
            state.update(copy.deepcopy(healthy), **settings)
            state["ports"]["en3"].update(port)
            state["ports"]["en4"]["gbps"] = min(80, state["ceiling"])
        report = doctor(macs)
        assert problems(report) == [problem]
        assert words in said(report)


def test_each_fault_of_a_mac_or_port_is_named_alone(macs):
    plant_each_fault(macs)


@pytest.mark.root
def test_each_fault_is_named_alone_over_real_ssh(macs):
    plant_each_fault(macs)


def test_a_bridge_loop_is_one_problem(macs):
    for name in macs.names:
        with macs.edit(name) as state:
            state["bridge"]["members"] = PORTS
    assert problems(doctor(macs)) == ["bridge-loop a b c"]


def test_a_cable_that_moved_or_is_gone_is_named_and_its_fix_works(macs):
    macs.unplug("b", "en3")
    assert problems(doctor(macs)) == ["cable-missing a b"]
    macs.plug("a", "b", ("en3", "en6"))
    report = doctor(macs)
    assert problems(report) == ["cable-moved a b"]
    assert "now runs from a rdma_en3 to b rdma_en6" in said(report)
    fix = report["findings"][0]["next"].split("or: boltmesh ")[1]
    assert macs.boltmesh(*fix.split()).returncode == 0
    assert problems(doctor(macs)) == []


def test_a_stale_coordinator_address_is_named(macs):
    path = macs.folder / "hosts.json"
    path.write_text(path.read_text().replace(macs.address("a"), "192.0.2.99"))
    assert problems(doctor(macs)) == ["coordinator a"]


def test_a_coordinator_address_on_a_cable_needs_a_route_from_the_other_macs(macs):
    path = macs.folder / "hosts.json"
    path.write_text(path.read_text().replace(macs.address("a"), "10.213.0.1"))
    report = doctor(macs)
    assert problems(report) == ["coordinator a"]
    assert "where c cannot reach it" in said(report)
    with macs.edit("c") as state:
        state["vpn_routes"] = ["10.213/30"]
    assert "coordinator a" not in problems(doctor(macs))


def test_a_fault_of_the_hostfile_is_not_blamed_on_the_cables(macs):
    path = macs.folder / "hosts.json"
    path.write_text(path.read_text().replace("rdma_en4", "en4"))
    assert problems(doctor(macs)) == ["device-name"]
    path.write_text('[[null, "rdma_en3"], ["rdma_en3", null]]')
    assert "is a device matrix" in said(doctor(macs))


def test_the_command_that_raises_the_wired_limit_works(macs):
    with macs.edit("b") as state:
        state["memory_gib"] = 128
    [note] = doctor(macs)["findings"]
    _, *commands = note["next"].splitlines()
    assert len(commands) == 2
    macs.run("sh", "-c", "\n".join(commands), check=True)
    assert [macs.state(name)["wired_limit_mb"] >> 10 for name in "abc"] == [448, 112, 448]
    assert doctor(macs)["findings"] == []


def test_a_mac_without_mlx_is_named(macs):
    [answer] = (macs.root("b") / "answers").glob('*"mlx"*')
    answer.unlink()
    report = doctor(macs)
    assert problems(report) == ["versions-differ b"]
    assert "pip install 'mlx==0.32.5'" in said(report)


def test_a_silent_mac_and_a_hung_driver_cost_one_bounded_wait(macs):
    (macs.root("b") / "asleep").touch()
    (macs.root("c") / "hang-ibv_devinfo").touch()
    report = doctor(macs, "--timeout", "10")
    assert problems(report) == ["unreachable b", "hung c"]
    assert "ibv_devinfo" in said(report)
    assert len(report["cables"]) == 1


def test_macos_27_enables_rdma_in_system_settings(macs):
    for name in macs.names:
        with macs.edit(name) as state:
            state.update(macos=["27.0", "26A1"], rdma=name != "b")
    report = doctor(macs)
    assert problems(report) == ["rdma-off b"]
    assert "Privacy & Security" in said(report) and "Recovery" not in said(report)


def test_an_old_mlx_lm_is_named_where_all_agree_and_no_mac_is_told_to_match_it(macs):
    for names, words in (("ab", "mlx-lm==0.32.0"), ("abc", "--upgrade mlx-lm")):
        for name in names:
            with macs.edit(name) as state:
                state["mlx-lm"] = "0.31.3"
        report = doctor(macs)
        assert problems(report) == [f"mlx-lm-old {' '.join(names)}"]
        assert words in said(report)


def test_the_python_that_run_would_start_is_asked(macs):
    # An active environment at one path, which holds another MLX on each Mac.
    python = macs.folder / "client-bin/python3"
    python.unlink()
    script(python, '#!/bin/sh\ncase $2 in *\\"mlx\\"*) exec cat ~/mlx ;; esac; exit 1')
    report = doctor(macs)
    assert problems(report) == ["no-mlx a b c"]
    assert str(python) in said(report)
    for name, version in zip(macs.names, ["0.32.5", "0.32.1", "0.32.5"], strict=True):
        (macs.root(name) / "home/mlx").write_text(version)
    assert problems(doctor(macs)) == ["versions-differ b"]
    assert problems(doctor(macs, "--python=client-bin/python3")) == ["versions-differ b"]
    assert problems(doctor(macs, "--python=/no/such/python")) == ["no-mlx a b c"]

    # A hostfile's PATH comes before the launcher's.
    path = macs.folder / "hosts.json"
    envs = [f"PATH=/no/such:{macs.folder}/mac-bin"]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"envs": envs}))
    assert problems(doctor(macs)) == []


@pytest.mark.parametrize(
    ("level", "rule", "words"),
    [
        (1, "blocked", "blocks connections to"),
        (1, "not part of the firewall", "has no rule"),
        (2, "permitted", "blocks all"),
    ],
)
def test_a_firewall_in_the_way_is_named_and_its_fix_works(macs, level, rule, words):
    with macs.edit("b") as state:
        state["firewall"] = {"state": level, "rule": rule}
    report = doctor(macs)
    assert problems(report) == ["firewall b"]
    assert words in said(report)
    assert (
        level == 2 or sys.platform == "darwin" or os.path.realpath(sys.executable) in said(report)
    )
    macs.run("sh", "-c", report["findings"][0]["next"], check=True)
    assert problems(doctor(macs)) == []


@pytest.mark.parametrize("old", ["abc", "c"])
def test_thunderbolt_4_macs_are_offered_tcp_and_get_no_rdma_devices(make_macs, old):
    macs = make_macs("a", "b", "c")
    for name in old:
        with macs.edit(name) as state:
            state.update(model="Mac mini", ceiling=40, rdma=False)
    macs.plug("a", "b", gbps=40 if "a" in old else 80)
    macs.plug("b", "c", gbps=40)
    report = macs.report("doctor")
    assert problems(report)[0] == f"thunderbolt-4 {' '.join(old)}"
    assert "boltmesh run --hosts a,b,c --link tcp" in said(report)
    assert ("leave out" in said(report)) == (old == "c") and "Recovery" not in said(report)

    found = macs.boltmesh("discover", "--hosts=a,b,c", "--output-hostfile=hosts.json").stdout
    assert "JACCL cannot" in found and "sudo" not in found
    assert "rdma_en" not in (macs.folder / "hosts.json").read_text()
    assert macs.report("discover")["cables"][1]["ends"][1]["device"] is None
    assert macs.boltmesh("check", "hosts.json").returncode == 0
    assert problems(doctor(macs)) == []


def test_a_mac_whose_ports_are_all_busy_and_slow_is_offered_tcp_too(macs):
    for enabled, problem in ((False, "rdma-off b"), (True, "thunderbolt-4 b")):
        with macs.edit("b") as state:
            state.update(ceiling=40, rdma=enabled)
            for port in state["ports"].values():
                port.update(gbps=40, accessory=None if port["peer"] else "Disk")
        report = doctor(macs)
        assert problems(report)[0] == problem and "--link tcp" in said(report)


def test_localhost_is_asked_and_set_up_without_ssh(make_macs):
    macs = make_macs("localhost", "b")
    macs.mesh()
    with macs.edit("localhost") as state:
        state["sleep"] = 10
    here = macs.root("localhost")
    script(here / "login", "#!/bin/sh\nexit 255\n")
    path = f"{macs.folder}/client-bin:{macs.folder}/mac-bin:{SYSTEM_PATH}"
    variables = [f"MOCK_MAC={here}", f"HOME={here}/home", f"PATH={path}"]

    def on_this_mac(*words):
        result = macs.run("env", *variables, BOLTMESH, *words, "--json")
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout)

    on_this_mac("discover", "--hosts=localhost,b", "--auto-setup", "--output-hostfile=hosts.json")
    report = on_this_mac("doctor", "--hostfile=hosts.json")
    assert problems(report) == ["sleep localhost"]
    assert report["findings"][0]["next"] == "sudo pmset -a sleep 0"
    assert "localhost" not in " ".join(finding["next"] for finding in report["findings"])
    (macs.folder / "model.json").write_text(json.dumps(CONFIG))
    plan = on_this_mac("plan", "--model=model.json", "--hostfile=hosts.json")
    assert [mac["chip"] for mac in plan["macs"]] == ["m3-ultra"] * 2
