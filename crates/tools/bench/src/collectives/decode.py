"""A rank of `boltmesh bench --decode --mlx`: times a token's all-reduces through stock MLX."""

import json
import os
import signal
import socket
import statistics
import sys
import tempfile
import time
from typing import Any

JOIN_TIMEOUT_S = 60
DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}


def leave_boltmesh() -> None:
    """Start again without the variable that points MLX, and our import hook, at boltmesh."""
    if "libboltmesh_mpi" in os.environ.get("MLX_MPI_LIBNAME", ""):
        if not hasattr(sys, "orig_argv"):  # The python3 that comes with macOS is 3.9.
            sys.exit(f"{sys.executable} is too old for MLX; give --python")
        del os.environ["MLX_MPI_LIBNAME"]
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def free_address(host: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return f"{host}:{probe.getsockname()[1]}"


def ring_addresses(ranks: int) -> list[list[str]]:
    """Agree, at the coordinator's address, on where each rank of MLX's ring will listen."""
    rank = int(os.environ["MLX_RANK"])
    host, port = os.environ["MLX_JACCL_COORDINATOR"].rsplit(":", 1)
    coordinator = (host.strip("[]"), int(port))
    socket.setdefaulttimeout(JOIN_TIMEOUT_S)
    if rank == 0:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server(coordinator, family=family) as server:
            peers = [server.accept()[0].makefile("rw") for _ in range(1, ranks)]
            found = dict(json.loads(peer.readline()) for peer in peers)
            found[0] = free_address(server.getsockname()[0])
        addresses = [[found[rank]] for rank in range(ranks)]
        for peer in peers:
            print(json.dumps(addresses), file=peer, flush=True)
        return addresses
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    while True:
        try:
            connection = socket.create_connection(coordinator)
            break
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
    with connection, connection.makefile("rw") as lines:
        print(json.dumps([rank, free_address(connection.getsockname()[0])]), file=lines, flush=True)
        answer: list[list[str]] = json.loads(lines.readline())
        return answer


def join(mx: Any, backend: str, ranks: int) -> Any:
    name = {"boltmesh": "mpi", "jaccl-ring": "jaccl"}.get(backend, backend)
    if not mx.distributed.is_available(name):
        hint = "; set MLX_MPI_LIBNAME to the path of Open MPI's library" if backend == "mpi" else ""
        sys.exit(f"this MLX cannot use its {name} back end on this machine{hint}")
    if backend == "jaccl-ring":
        os.environ["MLX_JACCL_RING"] = "1"
    if backend != "ring":
        return mx.distributed.init(strict=True, backend=name)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as hostfile:
        print(json.dumps(ring_addresses(ranks)), file=hostfile, flush=True)
        os.environ["MLX_HOSTFILE"] = hostfile.name
        return mx.distributed.init(strict=True, backend=name)


def is_fence_fast(mx: Any) -> bool:
    if hasattr(getattr(mx, "config", None), "get"):
        return bool(mx.config.get("MLX_METAL_FAST_SYNCH", 0))
    return (os.environ.get("MLX_METAL_FAST_SYNCH") or "0") != "0"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    request = json.loads(sys.argv[1])
    backend, ranks, tokens = request["backend"], request["ranks"], request["tokens"]
    if backend != "boltmesh":
        leave_boltmesh()
    try:
        import mlx.core as mx
    except ImportError as error:
        sys.exit(f"{sys.executable}: {error}; pip install mlx, or give --python")

    group = join(mx, backend, ranks)
    if group.size() != ranks:
        sys.exit(f"MLX made a group of {group.size()} ranks and not {ranks}")
    ones = mx.ones((request["elements"],), getattr(mx, DTYPES[request["dtype"]]))
    mx.eval(ones)

    def token_us(with_sums: bool) -> float:
        # As in a model, each sum needs a kernel on the default device, and the next needs it.
        x = ones
        for _ in range(request["all_reduces"]):
            x = mx.minimum(x, ones)
            if with_sums:
                x = mx.distributed.all_sum(x, group=group)
        # mlx-lm builds a token's graph while the one before runs, so that is not timed.
        mx.eval(mx.distributed.all_sum(mx.array(0), group=group, stream=mx.cpu))
        start = time.perf_counter()
        mx.eval(x)
        elapsed = time.perf_counter() - start
        if not mx.all(x == (ranks if with_sums else 1)).item():
            sys.exit(f"rank {group.rank()} got a wrong sum from {backend}")
        return elapsed * 1e6

    warm_up = tokens // 10 + 1
    own = mx.array([[[token_us(True), token_us(False)] for _ in range(warm_up + tokens)]])
    slowest: Any = mx.distributed.all_gather(own, group=group).max(axis=0)[warm_up:].T.tolist()
    if group.rank() == 0:
        report = {
            "token_us": statistics.median_low(slowest[0]),
            "token_p99_us": sorted(slowest[0])[-(-99 * tokens // 100) - 1],
            "kernels_us": statistics.median_low(slowest[1]),
            "device": mx.default_device().type.name,
            "fence": "fast" if is_fence_fast(mx) else "slow",
            "mlx": getattr(mx, "__version__", "unknown"),
        }
        print("boltmesh-report", json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
