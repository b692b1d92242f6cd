"""`run` and `bench` over ssh."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from mocks import BOLTMESH, BUILD, REPOSITORY, TIMEOUT_S, eventually, problems, script

ODD = """a b'c"d$HOME`touch pwned`;*\\!"""
# Each rank leaves the process ids of itself and of a child, and a note when it gets SIGTERM.
WAITER = (
    "trap 'echo >term; exit' TERM; cd; sleep 600 & echo $$ $! >pids.new; mv pids.new pids; wait"
)

both_kinds_of_ssh = pytest.mark.parametrize(
    "ssh", ["stand-in", pytest.param("sshd", marks=pytest.mark.root)]
)


def ps(*words):
    return subprocess.run(["ps", *words], capture_output=True, text=True).stdout


def is_alive(pid):
    return ps("-o", "stat=", "-p", str(pid)).strip()[:1] not in ("", "Z")


def ssh_of(launcher, host):
    """The launcher's child that leads to this host."""
    rows = (line.split() for line in ps("-axww", "-o", "pid=,ppid=,command=").splitlines())
    [pid] = [row[0] for row in rows if row[1] == str(launcher.pid) and row[-3] == host]
    return int(pid)


@contextmanager
def waiting_job(macs, *options):
    """Yields the launcher of a job that would wait for ever, and then sees that all of it ends."""
    words = macs.command(BOLTMESH, "run", "--hosts", macs.hosts, *options, "sh", "-c", WAITER)
    homes = [macs.root(name) / "home" for name in macs.names]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as launcher:
        try:
            eventually("the ranks", lambda: all((home / "pids").exists() for home in homes))
            yield launcher
        finally:
            launcher.kill()
    pids = [pid for home in homes for pid in (home / "pids").read_text().split()]
    eventually("the ranks' end", lambda: not any(map(is_alive, pids)))
    assert all((home / "term").exists() for home in homes)


def launcher_alone(macs):
    """Returns a function that runs a copy of boltmesh which the Macs cannot run where it lies."""
    folder = macs.folder / ODD
    folder.mkdir()
    library = macs.boltmesh("lib-path").stdout.strip()
    command = Path(shutil.copy(BOLTMESH, folder))
    shutil.copy(library, folder)
    ssh = macs.folder / "client-bin/ssh"
    script(ssh, ssh.read_text().replace("\n", f"\nchmod -x {shlex.quote(str(command))}\n", 1))

    def run(*words):
        command.chmod(0o755)
        return macs.run(command, "run", "--hosts", macs.hosts, *words)

    return run


@pytest.mark.root
def test_fresh_macs_go_through_discover_doctor_and_run_to_mlx_lm(make_macs, monkeypatch):
    pytest.importorskip("mlx_lm")
    monkeypatch.syspath_prepend(REPOSITORY / "tests/mlx")
    import tiny_model

    macs = make_macs("a", "b", "c")
    macs.mesh()
    macs.set_up()
    assert problems(macs.report("doctor", "--hostfile", "hosts.json")) == []
    (macs.folder / "model").mkdir()
    tiny_model.write(macs.folder / "model")
    generate = [sys.executable, REPOSITORY / "examples/generate.py", "--model=model"]
    generate.append("--max-tokens=16")
    alone = macs.run(*generate, check=True).stdout
    with macs.virtual_cables() as device:
        split = macs.boltmesh("run", "--hostfile=hosts.json", "--timeout=60", "--", *generate)
    assert split.returncode == 0, split.stderr
    assert split.stdout == alone.replace("on 1 ranks", "on 3 ranks") != alone
    assert device["breaches"] == []
    ends = [end for cable in device["cables"] for end in cable["ends"]]
    assert len(ends) == 6 and all(end["sent_bytes"] > 0 for end in ends)


@pytest.mark.root
def test_stock_mlx_launch_reaches_boltmesh_with_our_hostfile(make_macs):
    pytest.importorskip("mlx")
    macs = make_macs("a", "b", "c")
    macs.mesh()
    macs.set_up()
    library = macs.boltmesh("lib-path").stdout.strip()
    program = "import mlx.core as mx; d = mx.distributed; rank = d.init().rank()\n"
    program += "open(f'sum{rank}', 'w').write(str(d.all_sum(rank + 1).item()))"
    launch = [Path(sys.executable).with_name("mlx.launch"), "--hostfile", "hosts.json"]
    launch += ["--env", f"MLX_MPI_LIBNAME={library}", "--", sys.executable, "-c", program]
    with macs.virtual_cables() as device:
        macs.run(*launch, check=True)
    assert [path.read_text() for path in macs.folder.glob("sum?")] == ["6"] * 3
    assert device["breaches"] == []


@both_kinds_of_ssh
def test_bench_runs_over_the_cables_and_over_tcp(make_macs, ssh):
    macs = make_macs("a", "b", "c")
    macs.plug("a", "b")
    macs.plug("b", "c")
    macs.report("discover", "--output-hostfile", "hosts.json")
    if ssh == "stand-in":  # Its Macs are all at one address.
        path = macs.folder / "hosts.json"
        path.write_text(path.read_text().replace(macs.address("a"), "127.0.0.1"))
        (macs.root("a") / "ssh-address").write_text("127.0.0.1")

    def figure(*options):
        result = macs.boltmesh("bench", "--json", "--sizes=64K", "--iterations=3", *options)
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout)
        return report["ranks"], report["results"][0]["source"], report["results"][0]["wrong"]

    with macs.virtual_cables():
        assert figure("--hostfile=hosts.json") == (3, "virtual", 0)
    assert figure("--hostfile=hosts.json", "--link=tcp") == (3, "tcp", 0)
    if ssh == "sshd":
        assert figure("--hosts=a,b,c") == (3, "tcp", 0)
        assert figure("--hosts=localhost,b") == (2, "tcp", 0)


@both_kinds_of_ssh
def test_ranks_get_the_same_arguments_variables_directory_and_input(make_macs, ssh):
    macs = make_macs("a", ODD if ssh == "stand-in" else "b")
    # A login shell that chatters, and that would give one rank a setting of its own.
    profile = "printf welcome; echo moan >&2; export MLX_METAL_FAST_SYNCH=1"
    (macs.root("a") / "home/.zshenv").write_text(profile)
    (macs.folder / ODD).mkdir()
    hosts = {"envs": [f"FILE={ODD}"], "hosts": [{"ssh": name} for name in macs.names]}
    (macs.folder / ODD / "hosts.json").write_text(json.dumps(hosts))
    show = macs.folder / ODD / ODD
    values = '"$MLX_RANK" "$PWD" "$@" "$FLAG" "$FILE" "$MLX_OWN" "$MLX_METAL_FAST_SYNCH" "$(cat)"'
    script(show, f"#!/bin/sh\nprintf '%s|' {values}; echo")
    result = macs.boltmesh(
        *["run", "--hostfile=hosts.json", "--link=tcp", f"--env=FLAG={ODD}"],
        *["--", show, ODD, "", "-n"],
        cwd=show.parent,
        env={**os.environ, "MLX_OWN": ODD},
        stdin=None,
        input=ODD,
    )
    assert (result.returncode, result.stderr) == (0, "")
    rest = f"{show.parent}|{ODD}||-n|{ODD}|{ODD}|{ODD}||{ODD}|"
    assert sorted(result.stdout.splitlines()) == [f"0|{rest}", f"1|{rest}"]
    assert not [*macs.folder.rglob("pwned"), *macs.folder.glob("mac*/home/.cache")]


@pytest.mark.parametrize("shell", ["bash", "dash", pytest.param("zsh", marks=pytest.mark.programs)])
def test_boltmesh_is_put_on_a_mac_once_and_mended(make_macs, shell):
    if not shutil.which(shell):
        assert not os.environ.get("CI"), f"CI needs {shell}"
        pytest.skip(f"needs {shell}")
    macs = make_macs("a", "b")
    (macs.folder / "mac-bin/sh").unlink()
    (macs.folder / "mac-bin/sh").symlink_to(shutil.which(shell))
    macs.hosts = "a,b,a"
    run = launcher_alone(macs)

    def libraries():
        result = run("printenv", "MLX_MPI_LIBNAME")
        assert (result.returncode, result.stderr) == (0, "")
        paths = sorted(set(map(Path, result.stdout.splitlines())))
        for name, path in zip(macs.names, paths, strict=True):
            assert path.is_relative_to(macs.root(name) / "home/.cache/boltmesh")
            assert path.read_bytes() == (BUILD / path.name).read_bytes()
            assert sorted(os.listdir(path.parent)) == ["boltmesh", path.name]
        return [(path, path.parent.stat().st_mtime_ns) for path in paths]

    first = libraries()
    assert libraries() == first
    first[1][0].write_text("damaged")
    assert libraries()[0] == first[0]
    assert not [*macs.folder.rglob("pwned")]


def test_a_mac_that_cannot_keep_or_run_boltmesh_says_so(make_macs):
    macs = make_macs("a", "b")
    run = launcher_alone(macs)
    (macs.root("a") / "home/.cache").touch()
    (macs.root("b") / "home/.zshenv").write_text("PATH=$HOME:$PATH")
    script(macs.root("b") / "home/chmod", "#!/bin/sh\n")
    result = run("true")
    assert result.returncode == 1
    assert "on a: cannot put boltmesh in ~/.cache/boltmesh: mkdir" in result.stderr
    assert "on b: boltmesh 0" in result.stderr and "does not run there" in result.stderr
    assert not [*macs.root("b").glob("home/.cache/boltmesh/builds/*")]


def test_no_rank_starts_unless_all_can_and_each_reason_is_given_once(make_macs):
    macs = make_macs("a", "b", "c", "d")
    (macs.root("a") / "home/.zshenv").write_text("PATH=$HOME:$PATH")
    script(macs.root("a") / "home/only-on-a", "#!/bin/sh\ntouch started")
    result = macs.boltmesh("run", "--hosts=a,b,c", "only-on-a")
    assert result.returncode == 127
    assert result.stderr.startswith('error: on b and c: cannot run "only-on-a"')

    (macs.root("d") / "asleep").touch()
    result = macs.boltmesh("run", "--hosts=a,d,nowhere", "--timeout=2", "only-on-a")
    assert result.returncode == 1
    assert "on d: no answer over ssh within 6 s" in result.stderr
    assert "on nowhere: ssh failed: ssh: Could not resolve" in result.stderr
    assert not (macs.folder / "started").exists()


def test_sixteen_macs_are_asked_at_once(make_macs):
    macs = make_macs(*(f"m{number}" for number in range(16)))
    ssh, waiting = macs.folder / "client-bin/ssh", macs.folder / "waiting"
    waiting.mkdir()
    gate = f"read -r line; touch {waiting}/$$\n"
    gate += f"until [ $(ls {waiting} | wc -l) = 16 ]; do sleep 1; done"
    ssh.rename(ssh.with_name("plain-ssh"))
    script(ssh, f'#!/bin/bash\n{gate}\nexec plain-ssh "$@" < <(echo "$line"; exec cat)')
    result = macs.boltmesh("run", "--hosts", macs.hosts, "--timeout=60", "printenv", "MLX_RANK")
    assert sorted(map(int, result.stdout.split())) == list(range(16)), result.stderr


def test_only_starts_the_named_macs_and_each_gets_the_loader_and_its_settings(make_macs):
    macs = make_macs("a", "b", "c")
    (macs.root("b") / "asleep").touch()
    profile = "export BOLTMESH_SPLIT=stock BOLTMESH_GENERATE=1"
    (macs.root("a") / "home/.zshenv").write_text(profile)
    (macs.folder / "hosts.json").write_text(json.dumps([{"ssh": name} for name in macs.names]))
    show = "import os, _boltmesh_shard\n"
    show += "names = 'HOST', 'SHARES', 'SPLIT', 'GENERATE'\n"
    show += "print(os.environ['MLX_RANK'], *(os.getenv('BOLTMESH_' + name) for name in names))"
    options = ["--hostfile=hosts.json", "--link=tcp", "--only=c,a", "--shares=3,1"]
    result = macs.boltmesh("run", *options, sys.executable, "-c", show)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == ["0 c 3,1 None None", "1 a 3,1 None None"]


def test_a_remote_failure_gives_its_code_and_names_its_mac(make_macs):
    macs = make_macs("a", "b")
    result = macs.boltmesh("run", "--hosts=a, b", "sh", "-c", "exit $((MLX_RANK * 255))")
    assert result.returncode == 255
    assert result.stderr.startswith("error: rank 1 (b) exited with code 255\n  the job ended at 20")


@pytest.mark.root
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGHUP])
def test_killing_the_launcher_leaves_no_rank(make_macs, how):
    with waiting_job(make_macs("a", "b")) as launcher:
        launcher.send_signal(how)
        launcher.wait(TIMEOUT_S)


@pytest.mark.root
def test_killing_one_ssh_leaves_no_rank(make_macs):
    with waiting_job(make_macs("a", "b", "c")) as launcher:
        os.kill(ssh_of(launcher, "b"), signal.SIGKILL)
        assert launcher.wait(TIMEOUT_S) == 1
        assert b"lost the connection to rank 1 (b)" in launcher.stderr.read()


@pytest.mark.root
def test_a_mac_that_drops_off_the_network_ends_its_own_rank_and_the_job(make_macs):
    macs = make_macs("a", "b")
    with waiting_job(macs, "--timeout=2") as launcher:
        macs.run("ip", "link", "set", "mac1", "down", check=True)
        assert launcher.wait(TIMEOUT_S) == 1
        assert b"lost the connection to rank 1 (b)" in launcher.stderr.read()
    macs.run("ip", "link", "set", "mac1", "up", check=True)


@pytest.mark.root
def test_ranks_that_meet_over_a_vpn_are_told_so(make_macs):
    macs = make_macs("a", "b")
    hosts = [{"ssh": "localhost", "ips": ["203.0.113.1"]}, {"ssh": "b", "ips": []}]
    (macs.folder / "hosts.json").write_text(json.dumps(hosts))
    for command in ("link add utun4 type bridge", "addr add 203.0.113.1/32 dev utun4"):
        macs.run("ip", *command.split(), check=True)
    macs.run("ip", "link", "set", "utun4", "up", check=True)
    result = macs.boltmesh("run", "--hostfile=hosts.json", "--link=tcp", "true")
    assert result.returncode == 0 and "203.0.113.1, which is on utun4, a VPN" in result.stderr
