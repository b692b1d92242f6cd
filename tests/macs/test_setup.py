"""--auto-setup, --persist and --undo."""

import ipaddress
import os
import pty
import select
import shlex
import subprocess

import pytest
from mocks import BOLTMESH, REPOSITORY, TIMEOUT_S, problems, script


@pytest.fixture
def macs(make_macs):
    macs = make_macs("a", "b")
    macs.mesh()
    return macs


def network_state(macs):
    return [(state["ports"], state["bridge"]) for state in map(macs.state, macs.names)]


def address(macs, name, port="en3"):
    [(host, mask)] = macs.state(name)["ports"][port]["addresses"]
    return ipaddress.ip_interface(f"{host}/{mask}")


def test_the_printed_commands_are_the_whole_set_up(macs):
    for host in macs.report("discover")["setup"]:
        macs.run("ssh", host["ssh"], " && ".join(host["to_do"]), check=True)
    assert problems(macs.report("doctor")) == []
    before = macs.changes()
    macs.set_up()
    assert macs.changes() == before


def test_the_readmes_set_up_outlives_a_restart(make_macs):
    macs = make_macs("studio-a", "studio-b")
    macs.mesh()
    lines = (REPOSITORY / "README.md").read_text().splitlines()
    for verb in ("discover", "doctor"):
        [line] = [line for line in lines if line.startswith(f"boltmesh {verb} ")]
        result = macs.boltmesh(*shlex.split(line)[1:])
        assert result.returncode == 0, result.stdout
        for name in macs.names:
            macs.reboot(name)


def test_a_second_run_changes_nothing_and_a_reboot_renumbers_nothing(macs):
    macs.set_up()
    state, changes = network_state(macs), macs.changes()
    macs.set_up()
    assert macs.changes() == changes
    macs.reboot("a")
    assert problems(macs.report("discover", "--auto-setup")) == []
    assert network_state(macs) == state
    assert macs.changes()[1] == changes[1]


def test_overlapping_addresses_are_replaced_and_undo_restores_all(macs):
    for name, host in (("a", 1), ("b", 2)):
        with macs.edit(name) as state:
            state["ports"]["en3"]["addresses"] = [
                [f"192.0.2.{host}", "255.255.255.252"],
                [f"10.{host}.0.1", "255.255.0.0"],
            ]
            state["vpn_routes"] = ["10"]
    with macs.edit("b") as state:
        state["lan"].append(["172.29.0.9", "255.255.255.0"])
    before = network_state(macs)
    assert problems(macs.report("discover", "--auto-setup", "--persist")) == ["renumbered a b"]
    assert [str(address(macs, name)) for name in "ab"] == ["172.29.1.1/30", "172.29.1.2/30"]
    assert macs.report("discover", "--undo")["ok"]
    assert network_state(macs) == before
    assert not list(macs.folder.glob("mac*/Library/LaunchDaemons/*"))
    changes = macs.changes()
    assert macs.report("discover", "--undo")["ok"]
    assert macs.changes() == changes


def test_the_daemon_follows_a_moved_cable(macs):
    macs.set_up("--persist")
    changes = macs.changes()
    macs.set_up("--persist")
    assert macs.changes() == changes
    macs.unplug("a", "en3")
    macs.plug("a", "b", ("en5", "en3"))
    macs.set_up()
    macs.reboot("a")
    macs.reboot("b")
    assert problems(macs.report("doctor", "--hostfile", "hosts.json")) == []


def test_setting_up_some_of_the_macs_leaves_the_daemon_its_other_ports(make_macs):
    macs = make_macs("a", "b", "c")
    macs.mesh()
    macs.set_up("--persist")
    changes = macs.changes()
    for hosts in ("a,b", "c,b,a"):
        assert macs.boltmesh("discover", "--hosts", hosts, "--auto-setup").returncode == 0
        assert macs.changes() == changes
    macs.reboot("a")
    assert problems(macs.report("doctor")) == []


def test_nothing_is_changed_when_ssh_runs_over_the_bridge(macs):
    with macs.edit("b") as state:
        state["bridge"]["addresses"] = [["169.254.1.2", "255.255.0.0"]]
    (macs.root("b") / "ssh-address").write_text("169.254.1.2\n")
    assert problems(macs.report("discover", "--auto-setup")) == ["ssh-interface b"]
    assert macs.changes() == [[], []]


def test_a_cable_that_carries_ssh_is_left_and_the_rest_set_up(macs):
    macs.plug("a", "b")
    with macs.edit("b") as state:
        state["ports"]["en3"]["addresses"] = [["169.254.1.2", "255.255.0.0"]]
    (macs.root("b") / "ssh-address").write_text("169.254.1.2\n")
    assert problems(macs.report("discover", "--auto-setup")) == ["ssh-interface b"]
    assert all("en4" in command for commands in macs.changes() for command in commands)
    assert address(macs, "a", "en4").network == address(macs, "b", "en4").network


@pytest.mark.parametrize("then", ["--auto-setup", "--undo"])
def test_a_failure_halfway_is_named_and_can_be_finished_or_undone(macs, then):
    before = network_state(macs)
    with macs.edit("b") as state:
        state["failing"] = "netmask"
    report = macs.report("discover", "--auto-setup")
    assert problems(report) == ["setup-failed b"]
    assert "Input/output error" in report["findings"][0]["cause"]
    assert [len(host["to_do"]) for host in report["setup"]] == [0, 1]
    with macs.edit("b") as state:
        state["failing"] = None
    assert macs.report("discover", then)["ok"]
    if then == "--undo":
        assert network_state(macs) == before
    else:
        assert problems(macs.report("doctor")) == []


def test_undo_serves_the_other_macs_and_tries_an_unreachable_one_once(macs):
    before = network_state(macs)
    macs.set_up()
    tries = macs.folder / "tries"
    script(macs.root("b") / "login", f"#!/bin/sh\necho tried >>{tries}\nexit 255\n")
    assert problems(macs.report("discover", "--undo")) == ["unreachable b"]
    assert network_state(macs)[0] == before[0]
    assert tries.read_text() == "tried\n"


def test_a_service_that_will_not_turn_off_is_only_a_warning(macs):
    with macs.edit("a") as state:
        state["failing"] = "networksetup"
    assert problems(macs.report("discover", "--auto-setup")) == ["setup-step a"]
    assert problems(macs.report("doctor")) == []


def test_a_record_of_format_1_is_undone(macs):
    before = network_state(macs)
    macs.set_up()
    (macs.root("b") / "home/.boltmesh/before-setup.json").write_text(
        '{"version": 1, "ports": {"en3": {"addresses": [], "bridge": "bridge0", "up": true}},'
        ' "services": ["Thunderbolt Bridge"]}'
    )
    assert macs.report("discover", "--undo")["ok"]
    assert network_state(macs) == before


def test_a_damaged_record_stops_set_up(macs):
    record = macs.root("b") / "home/.boltmesh/before-setup.json"
    record.parent.mkdir()
    record.write_text('{"version": 2, "ports": {}, "services": []}')
    assert problems(macs.report("discover", "--auto-setup")) == ["record b"]
    assert macs.changes() == [[], []]


def test_without_a_terminal_a_sudo_password_stops_set_up_on_all(macs):
    (macs.root("b") / "password").write_text("secret")
    report = macs.report("discover", "--auto-setup")
    assert problems(report) == ["sudo b"]
    assert all(host["to_do"] for host in report["setup"])
    assert macs.changes() == [[], []]


def test_sudo_passwords_are_asked_for_and_never_shown(macs):
    passwords = {"a": "it's $a \\n secret", "b": "other secret"}
    for name, password in passwords.items():
        (macs.root(name) / "password").write_text(password)
    keyboard, terminal = pty.openpty()
    command = macs.command(BOLTMESH, "discover", "--hosts", macs.hosts, "--auto-setup", "--persist")
    screen = b""
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=terminal) as run:
        try:
            for hosts, answer in [
                ("a and b", passwords["a"]),
                ("b", "typo"),
                ("b", passwords["b"]),
            ]:
                prompt = b""
                while not prompt.endswith(f"sudo on {hosts}: ".encode()):
                    assert select.select([keyboard], [], [], TIMEOUT_S)[0], prompt
                    prompt += os.read(keyboard, 4096)
                os.write(keyboard, f"{answer}\n".encode())
                screen += prompt
            screen += run.communicate(timeout=TIMEOUT_S)[0]
        finally:
            run.kill()
            os.close(keyboard)
            os.close(terminal)
    assert run.returncode == 0, screen
    assert b"secret" not in screen
    assert problems(macs.report("doctor")) == []
