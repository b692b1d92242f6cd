"""A rank's line to the front of `boltmesh serve`: its standard input and output.

No port is open, so nothing else can reach the engine. `crates/tools/serve/src/protocol.rs` is the
other end.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, TextIO

MARK = "boltmesh-report "


def _open(descriptor: int) -> TextIO:
    """An error may quote half of a client's surrogate pair, which is not text to the front."""
    return os.fdopen(descriptor, "w", encoding="utf-8", errors="replace")


class Channel:
    def __init__(self) -> None:
        """Take both streams, so that whatever else prints goes to the log."""
        self._input, self._output = os.dup(0), _open(os.dup(1))
        self._answers = self._output
        self._lock = threading.Lock()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    def report(self, kind: str, **fields: object) -> None:
        self._write(self._output, {kind: fields})

    def answer(self, number: int, kind: str, content: object) -> None:
        self._write(self._answers, {"answer": {"id": number, "piece": {kind: content}}})

    def answer_at(self, path: str) -> None:
        """A front on this Mac offers a socket, which is quicker. Another user cannot open it."""
        with socket.socket(socket.AF_UNIX) as front, contextlib.suppress(OSError):
            front.connect(path)
            self._answers = _open(front.detach())

    def _write(self, stream: TextIO, report: object) -> None:
        with self._lock:
            stream.write(f"{MARK}{json.dumps(report, ensure_ascii=False)}\n")
            stream.flush()

    def orders(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Each is a line of JSON, and as many bytes as that names."""
        with os.fdopen(self._input, "rb") as stream:
            for line in stream:
                order = json.loads(line)
                yield order, stream.read(order.get("bytes", 0))

    def refuse_orders(self) -> None:
        """The launcher then sends this rank none."""
        os.close(self._input)
