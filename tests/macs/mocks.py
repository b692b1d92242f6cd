"""Mock Macs that keep state, for tests of anything that reaches Macs over ssh.

    with Macs(tmp_path, ["a", "b", "c"], sshd=True) as macs:
        macs.mesh()
        macs.boltmesh("discover", "--hosts", macs.hosts, "--auto-setup")

With `sshd=True` (root only) each Mac is a real sshd in a network namespace of its own, and commands
start in one more namespace, on the same Ethernet. Otherwise a stand-in `ssh` runs the command here.
Either way the login shell is zsh, `sh` is bash, each Mac has its own home and /Library, the rest
of the file system is shared, and macOS's programs are those of mock_macos.py. Where there is no
zsh, bash takes its place and reads ~/.zshenv as zsh would.
"""

import ctypes
import itertools
import json
import os
import plistlib
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mock_macos
from mock_macos import State

REPOSITORY = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BOLTMESH_BUILD", REPOSITORY / "target/release")).resolve()
BOLTMESH = str(BUILD / "boltmesh")
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
CLIENT_ADDRESS = "192.0.2.1"
PORTS = [f"en{number}" for number in range(2, 8)]
TIMEOUT_S = 240

# Files in a Mac's folder switch faults on: `hang-PROGRAM`, `missing-PROGRAM`, `asleep`, `password`
# (which sudo then wants) and `ssh-address` (where the stand-in ssh claims to have arrived).
STUB = """#!/bin/sh
name=${0##*/}
while [ -e "$MOCK_MAC/hang-$name" ]; do sleep 1; done
[ -e "$MOCK_MAC/missing-$name" ] && exit 127
answer="$MOCK_MAC/answers/$name${1+ }$*"
[ -f "$answer" ] && exec /bin/cat "$answer"
case $name in
  socketfilterfw) [ "$1" = --getappblocked ] && exec /bin/cat "$MOCK_MAC/answers/$name $1" ;;
  ps) exec /bin/ps "$@" ;;
  python3) case "$*" in *importlib.metadata*) exit 1 ;; esac; exec PYTHON "$@" ;;
esac
exec PYTHON -IS MACOS "$name" "$@"
"""
CAT = """#!/bin/sh
case ${1-} in /Library/*) exec /bin/cat "$MOCK_MAC$1" ;; esac
exec /bin/cat "$@"
"""
SUDO = """#!/bin/sh
while :; do case $1 in -n) shift ;; -S) reads=1; shift ;; -p) shift 2 ;; *) break ;; esac; done
if [ -e "$MOCK_MAC/password" ]; then
  [ "${reads-}" ] || { echo 'sudo: a password is required' >&2; exit 1; }
  IFS= read -r given
  [ "$given" = "$(/bin/cat "$MOCK_MAC/password")" ] || { echo 'Sorry, try again.' >&2; exit 1; }
fi
for word; do
  shift
  case $word in /Library/*) word=$MOCK_MAC$word ;; esac
  case $word in /usr/libexec/*) word=${word##*/} ;; esac
  set -- "$@" "$word"
done
MOCK_SUDO=1 exec "$@"
"""
PROGRAMS = (
    "system_profiler networksetup ifconfig ipconfig netstat route sw_vers rdma_ctl ibv_devices "
    "ibv_devinfo pmset sysctl ps python3 launchctl socketfilterfw vm_stat ioreg"
)


def script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


def eventually(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not holds():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)


def problems(report: dict[str, Any]) -> list[str]:
    """The errors and warnings of a JSON report, each as its code followed by its hosts."""
    serious = [finding for finding in report["findings"] if finding["severity"] != "note"]
    return [" ".join([finding["code"], *finding.get("hosts", [])]) for finding in serious]


def fresh_state(name: str, address: str) -> State:
    """A Mac Studio with RDMA enabled, just started."""
    port = {"up": True, "addresses": [], "peer": None, "accessory": None, "gbps": 80}
    port |= {"wedged": False, "no_gid": False}
    return {
        "model": "Mac Studio",
        "macos": ["26.4", "25E246"],
        "mlx": "0.32.5",
        "mlx-lm": "0.32.0",
        # Its state is 0 (off), 1 (on) or 2 (blocks all). The rule is the one for Python.
        "firewall": {"state": 0, "rule": "not part of the firewall"},
        "chip": "Apple M3 Ultra",
        "gpu": 80,
        "memory_gib": 512,
        "wired_limit_mb": 0,
        "wired_gib": 3,
        "gpu_percent": 2,
        "sleep": 0,
        "rdma": True,
        "ceiling": 120,
        "lan": [[address, "255.255.255.0"]],
        "vpn_routes": [],
        "ports": {
            interface: {
                **port,
                "number": number,
                "uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, name + interface)).upper(),
            }
            for number, interface in enumerate(PORTS, 1)
        },
        "bridge": {
            "members": PORTS,
            "up": True,
            "addresses": [],
            "enabled": True,
            "service": "Thunderbolt Bridge",
        },
        "processes": [],  # [pid, command, environment]
        "failing": None,  # commands that contain this text fail
        "changes": [],  # every command that changed something
    }


class Macs:
    """Macs with no cables yet."""

    def __init__(self, folder: Path, names: Sequence[str], sshd: bool = False) -> None:
        self.folder, self.names, self.sshd = folder, list(names), sshd
        self.hosts = ",".join(names)
        self._prefix: list[str] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> "Macs":
        for name in ("mac-bin", "client-bin"):
            (self.folder / name).mkdir()
        programs = self.folder / "mac-bin"
        stub = STUB.replace("PYTHON", shlex.quote(sys.executable))
        for name in PROGRAMS.split():
            script(programs / name, stub.replace("MACOS", shlex.quote(mock_macos.__file__)))
        script(programs / "cat", CAT)
        script(programs / "sudo", SUDO)
        # The Python of the Mac that commands start on is at the same path on all.
        (self.folder / "client-bin/python3").symlink_to(programs / "python3")
        (programs / "sh").symlink_to("/bin/bash")
        for name in self.names:
            self._make_mac(name)
        with ExitStack() as self._cleanup:
            self._cleanup.callback(self._wake_all)
            self._start_sshd() if self.sshd else self._install_stand_in()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def root(self, name: str) -> Path:
        """The folder that holds a Mac's `home`, `Library` and fault switches."""
        return self.folder / f"mac{self.names.index(name)}"

    def address(self, name: str) -> str:
        return f"192.0.2.{10 + self.names.index(name)}"

    def state(self, name: str) -> State:
        return mock_macos.load(str(self.root(name)))

    @contextmanager
    def edit(self, name: str) -> Iterator[State]:
        """Yields a Mac's state to change; its neighbours then see whether it has RDMA."""
        state = self.state(name)
        had_rdma = state["rdma"]
        yield state
        mock_macos.save(str(self.root(name)), state)
        for peer in [port["peer"] for port in state["ports"].values()]:
            if peer and state["rdma"] != had_rdma:
                with self.edit(peer["name"]) as far:
                    far["ports"][peer["port"]]["peer"]["rdma"] = state["rdma"]

    def plug(self, a: str, b: str, ports: Sequence[str] | None = None, gbps: int = 80) -> None:
        """Cables two Macs, by default at the first free port of each other than en2."""

        def free(name: str) -> str:
            own = self.state(name)["ports"]
            return next(
                p for p in [*PORTS[1:], PORTS[0]] if not own[p]["peer"] and not own[p]["accessory"]
            )

        ends = list(zip((a, b), ports or (free(a), free(b)), strict=True))
        for (name, port), (far_name, far_port) in itertools.permutations(ends):
            far = self.state(far_name)
            peer = {"name": far_name, "port": far_port, "model": far["model"], "rdma": far["rdma"]}
            with self.edit(name) as state:
                state["ports"][port].update(
                    peer={**peer, "uuid": far["ports"][far_port]["uuid"]}, gbps=gbps
                )

    def unplug(self, name: str, port: str) -> None:
        peer = self.state(name)["ports"][port]["peer"]
        for end, end_port in ((name, port), (peer["name"], peer["port"])):
            with self.edit(end) as state:
                state["ports"][end_port]["peer"] = None

    def mesh(self) -> None:
        for a, b in itertools.combinations(self.names, 2):
            self.plug(a, b)

    def ring(self) -> None:
        for a, b in zip(self.names, [*self.names[1:], self.names[0]], strict=True):
            self.plug(a, b)

    def reboot(self, name: str) -> None:
        """Forgets what ifconfig and sysctl set, then runs the launch daemons."""
        with self.edit(name) as state:
            state.update(wired_limit_mb=0, wired_gib=3, gpu_percent=2, processes=[])
            state["bridge"].update(members=PORTS, up=True)
            for port in state["ports"].values():
                port.update(up=True, addresses=[])
        for path in (self.root(name) / "Library/LaunchDaemons").iterdir():
            job = plistlib.loads(path.read_bytes())
            if job.get("RunAtLoad"):
                command = "sudo " + shlex.join(job["ProgramArguments"])
                subprocess.run([self.root(name) / "login", command], check=True, timeout=TIMEOUT_S)

    def command(self, *words: str | Path) -> list[str]:
        """A command line that runs where the Macs can be reached; for `subprocess.Popen`."""
        path = f"PATH={self.folder / 'client-bin'}:{os.environ['PATH']}"
        return [*self._prefix, "env", path, *map(str, words)]

    @contextmanager
    def among_them(self) -> Iterator[None]:
        """Puts this thread, and what it starts, where commands start. For Macs behind sshd."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{self._prefix[-1]}") as new:
            assert setns(new.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), 0) == 0

    def run(self, *words: str | Path, **options: Any) -> "subprocess.CompletedProcess[str]":
        defaults: dict[str, Any] = {
            "stdin": subprocess.DEVNULL,
            "cwd": self.folder,
            "timeout": TIMEOUT_S,
        }
        return subprocess.run(
            self.command(*words), capture_output=True, text=True, **(defaults | options)
        )

    def boltmesh(self, *words: str | Path, **options: Any) -> "subprocess.CompletedProcess[str]":
        return self.run(BOLTMESH, *words, **options)

    def report(self, *words: str | Path) -> dict[str, Any]:
        """Runs a command on all the Macs, or on those of a hostfile, and returns its JSON."""
        hosts = [] if "--hostfile" in words else [f"--hosts={self.hosts}"]
        result = self.boltmesh(*words, *hosts, "--json")
        report: dict[str, Any] = json.loads(result.stdout)
        assert result.returncode == (0 if report["ok"] else 1), result.stderr
        return report

    def set_up(self, *options: str) -> None:
        """Sets the ports up and writes hosts.json in the folder where commands start."""
        report = self.report("discover", "--auto-setup", "--output-hostfile=hosts.json", *options)
        assert report["ok"], report["findings"]

    @contextmanager
    def virtual_cables(self, *more: str) -> Iterator[dict[str, Any]]:
        """Gives each Mac its devices of hosts.json. The dictionary gets their report at the end."""
        report: dict[str, Any] = {}
        file = self.folder / "device.json"
        options = ["--link=virtual", "--topology=hosts.json", f"--device-report={file}"]
        keep = "env | grep ^BOLTMESH_V >$MLX_RANK.new; mv $MLX_RANK.new $MLX_RANK.env; cat"
        words = [BOLTMESH, "run", *options, *more, "sh", "-c", keep]
        with subprocess.Popen(words, stdin=subprocess.PIPE, cwd=self.folder):
            for rank, name in enumerate(self.names):
                variables = self.folder / f"{rank}.env"
                eventually("the virtual device", variables.exists)
                exports = shlex.join(["export", *variables.read_text().splitlines()])
                (self.root(name) / "home/.zshenv").write_text(exports)
            yield report
        report.update(json.loads(file.read_text()))

    def changes(self) -> list[list[str]]:
        """The commands that have changed each Mac so far."""
        return [self.state(name)["changes"] for name in self.names]

    def _make_mac(self, name: str) -> None:
        root = self.root(name)
        for part in ("answers", "home", "Library/LaunchDaemons"):
            (root / part).mkdir(parents=True)
        mock_macos.save(str(root), fresh_state(name, self.address(name)))
        zsh = shutil.which("zsh")
        shell = f"{zsh} -c " if zsh else "bash -c '[ ! -f .zshenv ] || . ./.zshenv; '"
        script(
            root / "login",
            f"""#!/bin/sh
export MOCK_MAC={shlex.quote(str(root))}
export HOME="$MOCK_MAC/home" PATH="$MOCK_MAC/../mac-bin:{SYSTEM_PATH}"
while [ -e "$MOCK_MAC/asleep" ]; do sleep 1; done
cd && exec {shell}"${{1-$SSH_ORIGINAL_COMMAND}}"
""",
        )

    def _wake_all(self) -> None:
        for pattern in ("mac*/asleep", "mac*/hang-*"):
            for switch in self.folder.glob(pattern):
                switch.unlink()

    def _install_stand_in(self) -> None:
        cases = "".join(
            f"  {shlex.quote(name)}) mac={shlex.quote(str(self.root(name)))} "
            f"address={self.address(name)} ;;\n"
            for name in self.names
        )
        script(
            self.folder / "client-bin/ssh",
            f"""#!/bin/sh
while :; do case $1 in -[oiFlp]) shift 2 ;; --) shift; break ;; -*) shift ;; *) break ;; esac; done
case $1 in
{cases}  *) echo "ssh: Could not resolve hostname $1" >&2; exit 255 ;;
esac
shift
[ -e "$mac/ssh-address" ] && read -r address <"$mac/ssh-address"
SSH_CONNECTION="{CLIENT_ADDRESS} 50000 $address 22" exec "$mac/login" "$*"
""",
        )

    def _namespace(self, suffix: str) -> str:
        name = f"boltmesh-{uuid.uuid4().hex[:8]}-{suffix}"
        subprocess.run(["ip", "netns", "add", name], check=True)
        self._cleanup.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        return name

    def _start_sshd(self) -> None:
        def ip(namespace: str, *commands: str) -> None:
            batch = "\n".join(["link set lo up", *commands])
            subprocess.run(
                ["ip", "-n", namespace, "-batch", "-"], input=batch, text=True, check=True
            )

        key = self.folder / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        os.makedirs("/run/sshd", exist_ok=True)
        client = self._namespace("client")
        self._prefix = ["ip", "netns", "exec", client]
        ip(
            client,
            "link add lan type bridge",
            f"addr add {CLIENT_ADDRESS}/24 dev lan",
            "link set lan up",
        )
        config = ""
        for index, name in enumerate(self.names):
            root, namespace = self.root(name), self._namespace(str(index))
            veth = f"link add mac{index} type veth peer name en0 netns {namespace}"
            ip(client, veth, f"link set mac{index} master lan up")
            ip(namespace, f"addr add {self.address(name)}/24 dev en0", "link set en0 up")
            (root / "sshd_config").write_text(
                f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nPidFile {root}/sshd.pid\n"
                f"ForceCommand exec {root}/login\nSetEnv HOME={root}/home\n"
                "StrictModes no\nUsePAM no\nUseDNS no\nMaxStartups 100\n"
            )
            sshd = ["/usr/sbin/sshd", "-D", "-f", f"{root}/sshd_config", "-E", f"{root}/sshd.log"]
            server = self._cleanup.enter_context(
                subprocess.Popen(["ip", "netns", "exec", namespace, *sshd])
            )
            self._cleanup.callback(server.terminate)
            config += f"Host {name}\n  HostName {self.address(name)}\n"
        (self.folder / "ssh_config").write_text(
            f"{config}Host *\n  IdentityFile {key}\n  IdentitiesOnly yes\n  LogLevel ERROR\n"
            "  StrictHostKeyChecking no\n  UserKnownHostsFile /dev/null\n"
            "  KexAlgorithms curve25519-sha256\n"
        )
        script(
            self.folder / "client-bin/ssh",
            f'#!/bin/sh\nexec /usr/bin/ssh -F {self.folder}/ssh_config "$@"\n',
        )
        deadline = time.monotonic() + TIMEOUT_S
        while not all((self.root(name) / "sshd.pid").exists() for name in self.names):
            if time.monotonic() > deadline:
                raise TimeoutError(f"sshd did not start; see {self.folder}/mac*/sshd.log")
            time.sleep(0.02)
