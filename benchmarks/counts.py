#!/usr/bin/env python3
"""Counts what one 16 KiB bf16 sum costs a rank on a mesh of 4. Unlike times, counts carry over.

The virtual device counts requests. qemu counts instructions, on the rank that arrives last.

example: scripts/cross.sh counts
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import peers
import report

RANKS = 4
CALLS = 1000
TRACED_CALLS = 80
# Any later, and the control thread would take the messages in, uncounted.
LATE_US = 2000
QEMU = {
    "x86_64": "qemu-x86_64 -cpu max,erms=off",  # Or memcpy is logged a byte at a time.
    "aarch64": "qemu-aarch64 -cpu max,sve=off,pauth=off -L /usr/aarch64-linux-gnu",
}
# Rank 0 runs under qemu, which lists each block of instructions and logs each run of it.
ON_RANK_0 = """
qemu=$1 client=$2 build=$3 log=$4; shift 4
[ "$MLX_RANK" = 0 ] || exec "$@"
shift 3
export BOLTMESH_VERBS_LIB=$build/libboltmesh_virtual.so
exec $qemu -d in_asm,exec,nochain -D "$log" "$client" mpi "$build/libboltmesh_mpi.so" "$@"
"""
# A long instruction's bytes go on in a line that has no mnemonic.
INSTRUCTION = re.compile(r"0x([0-9a-f]+):  (?:[0-9a-f]+ )+ +[a-z.]")


def client(calls: int, late_us: int) -> list[str]:
    return [str(peers.CLIENT), "mpi", str(peers.BOLTMESH), "last", str(calls), str(late_us)]


def requests(scratch: Path) -> dict[str, float]:
    """Rank 0's share of each call: the difference between a short job and a longer one."""
    totals: Counter[str] = Counter()
    for sign, calls in ((-1, CALLS), (1, 2 * CALLS)):
        path = scratch / "device.json"
        run = peers.boltmesh_run("virtual", RANKS, "--device-report", str(path))
        subprocess.run([*run, *client(calls, 0)], check=True, stdout=subprocess.DEVNULL)
        for cable in json.loads(path.read_text())["cables"]:
            for end in (end for end in cable["ends"] if end["rank"] == 0):
                for key in ("send_requests", "send_calls", "recv_requests", "recv_calls"):
                    totals[key] += sign * end[key]
    return {key: total / CALLS for key, total in totals.items()}


def kernel_ranges(library: Path) -> list[range]:
    symbols = subprocess.check_output(["nm", "--print-size", library], text=True).splitlines()
    words = (line.split() for line in symbols if "boltmesh_reduce" in line)
    return [range(int(w[0], 16), int(w[0], 16) + int(w[1], 16)) for w in words if len(w) == 4]


def blocks(log: Path) -> Iterator[tuple[int, int]]:
    """The address and the length in instructions of each block that the main thread ran."""
    lengths: dict[int, int] = {}
    start = None
    with log.open(errors="replace") as lines:
        for line in lines:
            if line.startswith("Trace 0:"):
                address = int(line.split("/")[1], 16)
                yield address, lengths[address]
            elif line.startswith("IN:"):
                start = None
            elif found := INSTRUCTION.match(line):
                if start is None:
                    start = int(found[1], 16)
                    lengths[start] = 0
                lengths[start] += 1


def instructions(scratch: Path, machine: str, build: Path) -> dict[str, int]:
    """The mean call's instructions, by whose they are."""
    program, log = scratch / machine, scratch / "log"
    sources = sorted(peers.HERE.glob("*.c"))
    compiler = f"{machine}-linux-gnu-gcc"
    subprocess.run([compiler, "-O2", "-DNO_VERBS", *sources, "-o", program, "-lm"], check=True)
    script = ["sh", "-c", ON_RANK_0, "sh", QEMU[machine], program, build, log]
    run = peers.boltmesh_run("virtual", RANKS, "--timeout", "600")
    command = [*run, *map(str, script), *client(TRACED_CALLS, LATE_US)]
    maps = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]

    def mapped(name: str) -> range:
        edges = [int(edge, 16) for m in maps if m[-1].endswith(name) for edge in m[1].split("-")]
        return range(min(edges), max(edges))

    own, device, caller = mapped("_mpi.so"), mapped("_virtual.so"), mapped(program.name)
    kernels = kernel_ranges(build / "libboltmesh_mpi.so")
    calls: list[Counter[int]] = [Counter()]
    for address, length in blocks(log):
        if address not in caller:
            calls[-1][address] += length
        elif calls[-1]:
            calls.append(Counter())

    def split(call: Counter[int]) -> dict[str, int]:
        ours = {address - own.start: n for address, n in call.items() if address in own}
        adding = sum(n for offset, n in ours.items() if any(offset in k for k in kernels))
        return {"adding": adding, "protocol": sum(ours.values()) - adding}

    sums = [split(call) for call in calls if any(address in device for address in call)]
    sums = [counts for counts in sums if counts["adding"]][-TRACED_CALLS // 2 :]
    # One poll often takes in two calls' messages, so a median would be far off.
    return {key: sum(counts[key] for counts in sums) // len(sums) for key in sums[0]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--arm", type=Path, help="a directory of the libraries for Arm Linux")
    args = parser.parse_args()
    peers.build_client()
    builds = {"x86_64": peers.BUILD} | ({"aarch64": args.arm.resolve()} if args.arm else {})
    with tempfile.TemporaryDirectory() as name:
        rows = [[key, f"{count:.1f}"] for key, count in requests(Path(name)).items()]
        for machine, build in builds.items():
            counts = instructions(Path(name), machine, build)
            rows += [[f"{machine} instructions, {key}", f"{n:,}"] for key, n in counts.items()]
    print("\n".join(report.aligned(rows)))


if __name__ == "__main__":
    main()
