"""Watches the queues of mlx-lm's generation thread: what it takes, and whether it gets on.

That is judged here and not in the handlers, since the thread may go on reading a prompt long after
its client has gone.
"""

from __future__ import annotations

import importlib
import queue
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .messages import describe

server: Any = importlib.import_module("mlx_lm.server")


class HungUp(Exception):
    """The client has gone."""


class Refusal(ValueError):
    """The prompt is at fault. The message may quote it, and so is never logged."""


class Intake(queue.Queue[Any]):
    """Rank 0's queue of requests."""

    def __init__(self, find: Callable[[Any], tuple[int, Callable[[], None]]]) -> None:
        super().__init__()
        self._find = find
        # mlx-lm drops a cancelled request without a word.
        self._reading: weakref.WeakKeyDictionary[_Responses, int] = weakref.WeakKeyDictionary()
        self.steps = 0
        """Goes up for as long as the generation thread works, or waits for work."""
        self.prefill_tokens = 0
        """The most tokens of prompts that it may read before its next step."""

    def attach(self, generator: Any) -> None:
        self._generator, generator.requests = generator, self

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        # The thread blocks only when it has no work.
        if block:
            self._reading.clear()
        self.step()
        responses, request, args = super().get(block, timeout)
        try:
            tokens, take = self._find(request)
        except HungUp as error:
            responses.put(error)
            raise queue.Empty from None
        watched = _Responses(self, responses, take)
        self._reading[watched] = min(tokens, self._generator.cli_args.prefill_step_size)
        self.step()
        # Any other request still waits, for the batch to end.
        if self._generator._is_batchable(args) and not any(server._image_parts(request.messages)):
            take()
        return watched, request, args

    def step(self, has_read: _Responses | None = None) -> None:
        if has_read:
            self._reading.pop(has_read, None)
        at_once = self._generator.cli_args.prompt_concurrency
        self.prefill_tokens = sum(sorted(self._reading.values())[-at_once:])
        self.steps += 1


class _Responses:
    """Where the generation thread puts what it has for one request."""

    def __init__(self, intake: Intake, responses: Any, take: Callable[[], None]) -> None:
        self._intake, self._responses, self.take = intake, responses, take

    def put(self, item: object) -> None:
        self._responses.put(item)
        has_read = item is None or isinstance(item, (server.Response, Exception))
        self._intake.step(self if has_read else None)


class _Logged:
    """mlx-lm hands a lone request's exception to its queue, which only rank 0 reads."""

    def __init__(self, responses: Any) -> None:
        self._responses = responses

    def put(self, item: object) -> None:
        if isinstance(item, Exception) and not isinstance(item, Refusal):
            print(f"a request failed: {describe(item)}", file=sys.stderr, flush=True)
        self._responses.put(item)


def watch_lone_requests() -> None:
    """Those with a seed or an image, which mlx-lm does not batch."""
    serve = server.ResponseGenerator._serve_single

    def serve_single(generator: Any, item: Any, stream: Any) -> None:
        responses, request, args = item
        if isinstance(responses, _Responses):
            responses.take()
        serve(generator, (_Logged(responses), request, args), stream)

    server.ResponseGenerator._serve_single = serve_single
