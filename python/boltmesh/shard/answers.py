"""Rank 0 of `boltmesh serve`: gives the front's requests to mlx-lm's own handler."""

from __future__ import annotations

import copy
import functools
import importlib
import io
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import checks
from .channel import Channel
from .intake import HungUp, Intake, Refusal, watch_lone_requests
from .messages import describe

# Without its types, since parts of it are replaced.
server: Any = importlib.import_module("mlx_lm.server")

_WARM_UP = b'{"prompt": "Hi", "max_tokens": 2}'


class _Answer(server.APIHandler):  # type: ignore[misc]
    """One request. To mlx-lm's handler it is also the socket, and the generator."""

    def __init__(self, desk: Desk, path: str, send: Callable[[str, Any], None]) -> None:
        self.desk, self.path, self.send = desk, path, send
        self.created, self.system_fingerprint = int(time.time()), desk.fingerprint
        self.response_generator = self.wfile = self
        self.cli_args = desk.generator.cli_args
        self.status, self.text, self.stream = 500, "", False
        self.is_taken = self.has_hung_up = self.has_failed = False
        self.prompt_tokens = desk.context
        """At most. It is exact for a prompt without images, once that has been read."""

    def respond(self, raw: bytes) -> None:
        try:
            body = json.loads(raw) | {"model": self.desk.model, "adapters": None}
            body = {name: value for name, value in body.items() if value is not None}
            body.pop("draft_model", None)
            checks.check_form(body, is_chat="chat" in self.path)
            if isinstance(options := body.pop("stream_options", None), dict):
                body["stream_options"] = {"include_usage": bool(options.get("include_usage"))}
            raw = json.dumps(body).encode()
            self.headers, self.rfile = {"Content-Length": len(raw)}, io.BytesIO(raw)
            self.do_POST()
        except Exception as error:
            is_refusal = isinstance(error, ValueError) and not self.is_taken
            message = str(error) if is_refusal else describe(error)
            self.send("error", [500 if self.is_taken else 400, message])
            return
        if self.status == 200:
            self.send("done", self.text)
        else:
            # mlx-lm answers 404 to a prompt that it cannot read.
            status = 500 if self.has_failed else 400
            status = status if self.desk.generator.generation_available() else 502
            self.send("error", [status, json.loads(self.text)["error"]])

    def generate(self, request: Any, args: Any, progress_callback: Callable[..., None]) -> Any:
        generator = self.desk.generator
        tokenizer = generator.model_provider.tokenizer
        checks.check_sampling(args, self.desk.vocabulary)
        if args.seed is not None:
            args.seed %= 2**64
        # Tokenising megabytes of text would take long.
        fewest_tokens = checks.characters(request, args) // self.desk.longest_token
        checks.check_length(fewest_tokens, self.desk.context, is_exact=False)
        if not any(server._image_parts(request.messages)):
            # Here too, so that a prompt that is too long need not wait for its turn.
            prompt, *_ = generator._tokenize(tokenizer, copy.deepcopy(request), args)
            self.prompt_tokens = len(prompt)

        def on_progress(*counts: int) -> None:
            self._check_client()
            progress_callback(*counts)

        def counted(responses: Iterator[Any]) -> Iterator[Any]:
            for response in responses:
                self.desk.tokens += 1
                self._check_client()
                yield response

        self.request = request
        try:
            context, responses = generator.generate(request, args, on_progress)
        except Exception as error:
            self.has_failed = not isinstance(error, Refusal)
            raise
        return context, counted(responses)

    def _check_client(self) -> None:
        if self.has_hung_up:
            raise HungUp

    def send_response(self, code: int) -> None:
        self.status = code

    def write(self, data: bytes) -> None:
        if self.stream and self.status == 200:
            self.send("event", data.decode())
        else:
            self.text += data.decode()

    def _do_nothing(self, *_args: object) -> None:
        """The front writes the headers."""

    send_header = end_headers = flush = _set_cors_headers = _do_nothing


class Desk:
    """The requests that are being answered."""

    def __init__(self, channel: Channel, model: str, context: int) -> None:
        self.channel, self.model, self.context = channel, model, context
        self.answers: dict[int, _Answer] = {}
        self.tokens = 0
        self.intake = Intake(self._find)
        self.fingerprint = server.get_system_fingerprint()
        tokenize = server.ResponseGenerator._tokenize

        def within_context(generator: Any, tokenizer: Any, request: Any, args: Any) -> Any:
            try:
                prompt, *_ = result = tokenize(generator, tokenizer, request, args)
                checks.check_length(len(prompt), context)
            except Exception as error:
                raise Refusal(str(error)) from None
            if not prompt:
                raise Refusal("the prompt is empty")
            args.max_tokens = min(args.max_tokens, context - len(prompt))
            return result

        server.ResponseGenerator._tokenize = within_context
        server._inline_image_urls = checks.check_images
        watch_lone_requests()

    def open(self, generator: Any) -> str | None:
        """Warm the model up, and begin to take requests. Returns why it made no token."""
        self.generator = generator
        self.intake.attach(generator)
        tokens = generator.model_provider.tokenizer.get_vocab()
        self.vocabulary, self.longest_token = len(tokens), max(map(len, tokens))
        last: dict[str, Any] = {}
        self.answers[0] = _Answer(self, "/v1/completions", last.__setitem__)
        self._respond(0, _WARM_UP)
        self.tokens = 0
        threading.Thread(target=self._take_orders, daemon=True).start()
        return last["error"][1] if "error" in last else None

    def counts(self) -> dict[str, int]:
        steps, prefill = self.intake.steps, self.intake.prefill_tokens
        return {"steps": steps, "tokens": self.tokens, "prefill_tokens": prefill}

    def _find(self, request: Any) -> tuple[int, Callable[[], None]]:
        """A request's length in tokens, and what tells the front that work on it begins."""
        answers = list(self.answers.items())
        number, answer = next(it for it in answers if vars(it[1]).get("request") is request)
        answer._check_client()

        def take() -> None:
            answer.is_taken = True
            self.channel.report("taken", id=number)

        return answer.prompt_tokens, take

    def _take_orders(self) -> None:
        for order, body in self.channel.orders():
            number = order.get("id", 0)
            if "socket" in order:
                self.channel.answer_at(order["socket"])
            elif "path" in order:
                send = functools.partial(self.channel.answer, number)
                self.answers[number] = _Answer(self, order["path"], send)
                threading.Thread(target=self._respond, args=(number, body), daemon=True).start()
            elif answer := self.answers.get(number):
                answer.has_hung_up = True

    def _respond(self, number: int, body: bytes) -> None:
        try:
            self.answers[number].respond(body)
        finally:
            del self.answers[number]
