"""How to build the client, and to start each peer at each of its settings. All is on loopback."""

import json
import os
import platform
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("BOLTMESH_BUILD", HERE.parent / "target/release")).resolve()
CACHE = HERE.parent / ".cache/bench"
CLIENT = CACHE / "client"
MACOS = sys.platform == "darwin"
LOOPBACK = "lo0" if MACOS else "lo"

BOLTMESH = BUILD / ("libboltmesh_mpi.dylib" if MACOS else "libboltmesh_mpi.so")
OPEN_MPI = CACHE / "openmpi/lib" / ("libmpi.40.dylib" if MACOS else "libmpi.so.40")
MPICH = CACHE / "mpich/lib" / ("libmpi_abi.1.dylib" if MACOS else "libmpi_abi.so.1")
GLOO = Path("/usr/include/gloo/allreduce.h")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

LINKS = ["shm", "tcp", "virtual"]
# "checksum" is boltmesh with checksums on.
NAMES = ["boltmesh", "checksum", "bare", "openmpi", "mpich", "gloo", "ring"]
# What a peer needs, and how to get it.
NEEDS = {
    "boltmesh": (BOLTMESH, "cargo build --release"),
    "checksum": (BOLTMESH, "cargo build --release"),
    "openmpi": (OPEN_MPI, "make bench"),
    "mpich": (MPICH, "make bench"),
    "gloo": (GLOO, "apt-get install libgloo-dev"),
}

# The first of each is the peer's default. The best for each size and type is what counts.
_ALGORITHM = "coll_tuned_use_dynamic_rules=1 coll_tuned_allreduce_algorithm"
_SM, _TCP = "pml=ob1 btl=self,sm", f"pml=ob1 btl=self,tcp btl_tcp_if_include={LOOPBACK}"
OPEN_MPI_SETTINGS = {
    "shm": {
        "default": _SM,
        "eager": f"{_SM} btl_sm_eager_limit=65536 btl_sm_max_send_size=65536 {_ALGORITHM}=3",
        "copy-ring": f"{_SM} smsc=^cma {_ALGORITHM}=4",
        "segmented-ring": f"{_SM} {_ALGORITHM}=5",
    },
    "tcp": {
        "default": _TCP,
        "eager": f"{_TCP} btl_tcp_eager_limit=524288 btl_tcp_max_send_size=524288 {_ALGORITHM}=3",
        "segmented-ring": f"{_TCP} {_ALGORITHM}=5",
    },
}
_OFI = f"MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE={LOOPBACK}"
_UCX = f"MPIR_CVAR_CH4_NETMOD=ucx UCX_NET_DEVICES={LOOPBACK}"
MPICH_SETTINGS = {
    "shm": {"default": _OFI, "ucx": f"{_UCX} MPIR_CVAR_NOLOCAL=1 UCX_TLS=self,sm"},
    # Not UCX: over loopback TCP, the one in MPICH's wheel misreads the other rank's address.
    "tcp": {"default": f"{_OFI} MPIR_CVAR_NOLOCAL=1"},
}
BARE_CHUNKS_KIB = {"shm": [32, 8, 256], "tcp": [256, 64], "virtual": [64, 8, 16, 32, 256]}


@dataclass(frozen=True)
class Entrant:
    """A peer at one setting."""

    peer: str
    setting: str
    # Given an empty directory, the commands to run side by side. The test's words follow each.
    commands: Callable[[Path], list[list[str]]]


def build_client() -> None:
    sources = [*HERE.glob("*.[ch]"), HERE / "gloo.cc", Path(__file__)]
    with_gloo = CACHE / "gloo.o"
    fresh = CLIENT.exists() and all(s.stat().st_mtime < CLIENT.stat().st_mtime for s in sources)
    if fresh and with_gloo.exists() == GLOO.exists():
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-O3", native, "-Wall", "-Wextra"]
    extra = []
    with_gloo.unlink(missing_ok=True)
    if GLOO.exists():
        subprocess.run(["c++", "-O2", "-c", HERE / "gloo.cc", "-o", with_gloo], check=True)
        extra = ["-DWITH_GLOO", str(with_gloo), "-lgloo", "-lstdc++", "-pthread"]
    files = sorted(HERE.glob("*.c"))
    subprocess.run(["cc", *flags, *files, *extra, "-o", CLIENT, "-ldl", "-lm"], check=True)


def boltmesh_run(link: str, ranks: int, *options: str) -> list[str]:
    return [str(BUILD / "boltmesh"), "run", "-n", str(ranks), "--link", link, *options, "--"]


def entrants(client: str, link: str, ranks: int) -> Iterator[Entrant]:
    """Every peer that `client` ("c" or "python") can drive over `link`, at every setting."""
    oversubscribed = ranks > CORES
    chain = [sys.executable, str(HERE / "chain.py")]

    def launched(peer: str, setting: str, launcher: list[str], library: Path) -> Entrant:
        program = ["env", f"MLX_MPI_LIBNAME={library}", *chain, "mpi"]
        if client == "c":
            program = [str(CLIENT), "mpi", str(library)]
        return Entrant(peer, setting, _fixed([*launcher, *program]))

    yield launched("boltmesh", "default", boltmesh_run(link, ranks), BOLTMESH)
    yield launched("checksum", "default", boltmesh_run(link, ranks, "--checksum"), BOLTMESH)

    for setting, words in OPEN_MPI_SETTINGS.get(link, {}).items():
        words += f" mpi_yield_when_idle={int(oversubscribed)}"
        run = ["env", *(f"OMPI_MCA_{word}" for word in words.split())]
        run += [str(CACHE / "openmpi/bin/mpirun"), "--allow-run-as-root", "--oversubscribe"]
        # MLX has threads of its own, which one core would hold back.
        bind = "none" if oversubscribed or MACOS or client == "python" else "hwthread"
        run += ["--bind-to", bind, "-n", str(ranks)]
        yield launched("openmpi", setting, run, OPEN_MPI)

    if client == "python":
        if link == "tcp":
            yield Entrant("ring", "default", lambda scratch: _ring(scratch, chain))
        return

    for setting, words in MPICH_SETTINGS.get(link, {}).items():
        run = ["env", *words.split(), str(CACHE / "mpich/bin/mpiexec"), "-launcher", "fork"]
        run += [
            "-iface",
            LOOPBACK,
            "-bind-to",
            "none" if oversubscribed else "hwthread",
            "-n",
            str(ranks),
        ]
        if not (MACOS and setting == "ucx"):
            yield launched("mpich", setting, run, MPICH)
    if link == "tcp":
        yield Entrant("gloo", "default", lambda scratch: _gloo(scratch, ranks))
    for kib in BARE_CHUNKS_KIB.get(link, []) if ranks == 2 else []:
        command = [str(CLIENT), f"bare-{link}", str(kib << 10)]
        commands = partial(_on_virtual_device, command) if link == "virtual" else _fixed(command)
        yield Entrant("bare", f"{kib} KiB chunks", commands)


def _fixed(command: list[str]) -> Callable[[Path], list[list[str]]]:
    return lambda _: [command]


def _on_virtual_device(command: list[str], scratch: Path) -> list[list[str]]:
    # The harshest reading of the rules, but for the size of a send. A violation fails the turn.
    device = ["--device-settings", "harsh,max_message=16773120"]
    return [[*boltmesh_run("virtual", 2, *device), "env", f"MEET={scratch}", *command]]


def _gloo(scratch: Path, ranks: int) -> list[list[str]]:
    program = [str(CLIENT), "gloo", str(scratch)]
    return [["env", f"RANK={rank}", f"SIZE={ranks}", *program] for rank in range(ranks)]


def _ring(scratch: Path, chain: list[str]) -> list[list[str]]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        hosts = [[f"127.0.0.1:{probe.getsockname()[1]}"] for probe in probes]
    hostfile = scratch / "ring.json"
    hostfile.write_text(json.dumps(hosts))
    return [["env", f"MLX_HOSTFILE={hostfile}", f"MLX_RANK={r}", *chain, "ring"] for r in range(2)]
