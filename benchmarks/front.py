#!/usr/bin/env python3
"""Measures how much later a token reaches a client through `boltmesh serve` than without it.

Rank 0 stamps each token with the time at which mlx-lm's handler encodes it, and the client reads
the same clock when the token arrives. The two servers answer in turns, so both see the same load.

example: benchmarks/front.py --rounds 20
"""

import argparse
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import peers

START_S = 600
# A `sitecustomize` for the ranks of both servers.
STAMP = """
import json, queue, time
def dumps(value, dumps=json.dumps, **options):
    if isinstance(value, dict) and "choices" in value:
        value = value | {"made_ns": time.clock_gettime_ns(time.CLOCK_MONOTONIC)}
    return dumps(value, **options)
def put(self, item, *more, put=queue.Queue.put, **options):
    put(self, item, *more, **options)
    if PAUSE_S and type(item).__name__ == "Response":
        time.sleep(PAUSE_S)
json.dumps, queue.Queue.put = dumps, put
"""


def delays_us(port: int, tokens: int) -> list[float]:
    """For each token of one streamed answer, the time from its stamp to its arrival."""
    # The bias keeps the answer from ending early.
    body = {"prompt": "Hi", "max_tokens": tokens, "stream": True, "logit_bias": {"64": 100}}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=START_S)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        lines = [(time.clock_gettime_ns(time.CLOCK_MONOTONIC), line) for line in response]
    if not any(line.startswith(b"data: [DONE]") for _, line in lines):
        sys.exit(f"error: the server gave no whole answer: {lines[-2:]}")
    events = [(at, json.loads(line[6:])) for at, line in lines if line.startswith(b"data: {")]
    return [(at - event["made_ns"]) / 1e3 for at, event in events]


@contextmanager
def server(command: list[str], folder: str) -> Iterator[int]:
    """Starts a server, and gives its port once it has answered."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words, log = [*command, "--port", str(port)], Path(folder, f"{port}.log")
    env, deadline = os.environ | {"PYTHONPATH": folder}, time.monotonic() + START_S
    with (
        log.open("w") as file,
        subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file) as job,
    ):
        try:
            while True:
                try:
                    delays_us(port, 2)
                    break
                except OSError:
                    if job.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"error: the server failed:\n{log.read_text()}")
                    time.sleep(0.5)
            yield port
        finally:
            job.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=3, help="(default: 3)")
    parser.add_argument("--link", choices=peers.LINKS, default="virtual")
    parser.add_argument("--rounds", type=int, default=20, help="answers from each (default: 20)")
    parser.add_argument("--tokens", type=int, default=50, help="in each answer (default: 50)")
    parser.add_argument(
        "--pause-ms",
        type=float,
        default=0,
        help="for which ranks sleep after each token, as they would wait for a GPU (default: 0)",
    )
    args = parser.parse_args()
    boltmesh, _, *ranks, _ = run = peers.boltmesh_run(args.link, args.ranks, "--timeout=120")
    commands = {
        "mlx_lm.server": [*run, sys.executable, "-m", "mlx_lm", "server"],
        "boltmesh serve": [boltmesh, "serve", *ranks, "--python", sys.executable],
    }
    delays: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "sitecustomize.py").write_text(f"PAUSE_S = {args.pause_ms / 1e3}{STAMP}")
        ports = {
            name: stack.enter_context(server([*command, "--model", args.model], folder))
            for name, command in commands.items()
        }
        for _ in range(args.rounds):
            for name, port in ports.items():
                delays[name] += delays_us(port, args.tokens)

    print(f"From rank 0 to the client, with {args.ranks} ranks over {args.link}:")
    for name, each in delays.items():
        median, p90 = statistics.median(each), statistics.quantiles(each, n=10)[-1]
        print(f"{name:15} {len(each)} tokens, median {median:.0f} µs, 90th percentile {p90:.0f} µs")
    direct, through = map(statistics.median, delays.values())
    print(f"The front adds {through - direct:.0f} µs to the median.")


if __name__ == "__main__":
    main()
