"""How much memory each rank's Mac can give the model, and how fast it reads it."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
from collections import Counter
from dataclasses import dataclass, replace

import mlx.core as mx

from .grid import Grid

# Apple's figures, in GB/s. Where a chip comes in two sizes, the larger one's.
BANDWIDTH = {
    **{"M1": 68, "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800},
    **{"M2": 100, "M2 Pro": 200, "M2 Max": 400, "M2 Ultra": 800},
    **{"M3": 100, "M3 Pro": 150, "M3 Max": 400, "M3 Ultra": 819},
    **{"M4": 120, "M4 Pro": 273, "M4 Max": 546},
    **{"M5": 153, "M5 Pro": 307, "M5 Max": 614, "M5 Ultra": 1200},
}


@dataclass(frozen=True)
class Machine:
    host: str
    memory: int
    """What the GPU may keep in memory, divided among the ranks on this host."""
    bandwidth: float


def _sysctl(name: str) -> str:
    if not shutil.which("sysctl"):
        return ""
    return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def _this_machine() -> Machine:
    host = os.environ.get("BOLTMESH_HOST") or socket.gethostname()
    device = mx.device_info()
    chip = str(device.get("device_name"))
    if "max_recommended_working_set_size" in device:
        memory = int(device["max_recommended_working_set_size"])
    elif installed := _sysctl("hw.memsize"):  # A Mac on which MLX has no GPU.
        chip = _sysctl("machdep.cpu.brand_string")
        memory = int(_sysctl("iogpu.wired_limit_mb") or 0) << 20 or int(installed) // 4 * 3
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Machine(host, memory, BANDWIDTH.get(chip.removeprefix("Apple "), 0))


def measure(grid: Grid) -> list[Machine]:
    """Each rank's machine. If any chip is unknown, all count as equally fast."""
    advice = "use --split stock, which does not"
    machines = grid.agree("cannot measure the Macs' memory", _this_machine, advice)
    ranks = Counter(machine.host for machine in machines)
    known = all(machine.bandwidth for machine in machines)
    return [
        replace(
            each, memory=each.memory // ranks[each.host], bandwidth=each.bandwidth if known else 1
        )
        for each in machines
    ]
