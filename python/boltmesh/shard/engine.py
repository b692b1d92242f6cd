"""A rank of `boltmesh serve`: `mlx_lm.server`, which also says how it is getting on."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import threading
import time
import traceback
from typing import Any

from .channel import Channel
from .messages import SplitError, describe, size

BEAT_SECONDS = 0.5
_ROOM_FOR_CACHES = 1.05


class Engine:
    def __init__(self, channel: Channel, model: str) -> None:
        from .answers import Desk, server
        from .options import read
        from .patches import unknown_version

        if reason := unknown_version():
            raise SplitError(reason, advice="install that version on every Mac")
        self.server, self.channel, self.model = server, channel, model
        self.options = read(server.mx.distributed.init().size())
        self.desk = Desk(channel, model, self.options.context)
        self.loaded = threading.Event()
        self.is_ready = False
        self.progress: dict[str, object] | None = None

    def run(self, flags: list[str]) -> None:
        """Returns when the generation thread has ended."""
        self._keep_requests_out_of_the_log()
        self._report_progress_bars()
        self._load_only_the_model()
        self._check_fit_on_one_mac()
        self._report_thread_death()
        if self.server.mx.distributed.init().rank() != 0:
            self.channel.refuse_orders()
        threading.Thread(target=self._beat, daemon=True).start()
        self.server._run_http_server = lambda _host, _port, it: self._answer(it)
        sys.argv = ["mlx_lm.server", "--log-level=WARNING", *flags, f"--model={self.model}"]
        self.server.main()

    def fail(self, error: BaseException) -> None:
        fail(self.channel, error, will_recur=not self.is_ready)

    def _answer(self, generator: Any) -> None:
        while generator.generation_available() and not self.loaded.wait(BEAT_SECONDS):
            pass
        if self.loaded.is_set():
            if complaint := self.desk.open(generator):
                advice = "check that this mlx-lm runs the model on one Mac"
                self.fail(SplitError(f"{self.model} gives no answer: {complaint}", advice=advice))
            else:
                self.is_ready = True
                self.channel.report("ready", context=self.options.context)
        generator.join()

    def _beat(self) -> None:
        while True:
            self.channel.report(
                "beat",
                memory_bytes=self.server.mx.get_active_memory(),
                progress=None if self.loaded.is_set() else self.progress,
                **self.desk.counts(),
            )
            time.sleep(BEAT_SECONDS)

    def _keep_requests_out_of_the_log(self) -> None:
        def without_answers(record: logging.LogRecord) -> bool:
            if record.getMessage().startswith("Failed to parse tool call"):
                record.msg, record.args = "the model wrote a tool call that cannot be read", ()
            return True

        logging.disable(logging.DEBUG)
        logging.getLogger().addFilter(without_answers)

    def _report_progress_bars(self) -> None:
        """Both the hub's download and the loader draw theirs with tqdm."""
        from tqdm import tqdm

        def display(bar: Any, *_args: Any, **_kwargs: Any) -> bool:
            if bar.unit == "B" and bar.total:
                task = "loading" if bar.desc == "loading" else "downloading"
                self.progress = {"task": task, "bytes": int(bar.n), "total_bytes": int(bar.total)}
            return False

        tqdm.display = display

    def _load_only_the_model(self) -> None:
        from . import files
        from .modules import parameters

        load = self.server.ModelProvider.load

        def load_default(provider: Any, *_asked: object) -> Any:
            model, tokenizer = load(provider, "default_model", None, "default_model")
            if not self.loaded.is_set():
                has_files = False
                with contextlib.suppress(SplitError, OSError):
                    has_files = files.find(self.model) is not None
                weights = sum(array.nbytes for array in parameters(model).values())
                self.channel.report("loaded", weights_bytes=weights, has_files=has_files)
                self.loaded.set()
            return model, tokenizer

        self.server.ModelProvider.load = load_default

    def _check_fit_on_one_mac(self) -> None:
        """A job of one rank does not go through the loader, which checks this for the others."""
        from .grid import Grid
        from .machines import measure
        from .modules import parameters

        load, mx = self.server.load, self.server.mx

        def load_if_it_fits(name: str, **options: Any) -> Any:
            loaded = load(name, lazy=True, **options)
            arrays = parameters(loaded[0])
            need = _ROOM_FOR_CACHES * sum(array.nbytes for array in arrays.values())
            (machine,) = measure(Grid(None, None))
            if need > machine.memory and not self.options.ignore_memory:
                raise SplitError(
                    f"{name} does not fit in memory on one Mac",
                    f"{machine.host} needs {size(need)} and may use {size(machine.memory)}",
                    advice="raise iogpu.wired_limit_mb, add a Mac or take a smaller quantisation; "
                    "or try anyway with --ignore-memory",
                )
            mx.eval(arrays)
            return loaded

        self.server.load = load_if_it_fits

    def _report_thread_death(self) -> None:
        def run_generate(generator: Any) -> None:
            try:
                generator._generate()
            except Exception as error:
                # Only rank 0 warms up, so the others count a model that has loaded as good.
                self.is_ready |= self.loaded.is_set() and generator._rank != 0
                self.fail(error)
                self.server.mx.clear_streams()

        self.server.ResponseGenerator._run_generate = run_generate


def fail(channel: Channel, error: BaseException, will_recur: bool) -> None:
    if isinstance(error, SplitError):
        cause = str(error)
    elif isinstance(error, ImportError):
        advice = "install mlx-lm there, or name a Python that has it with --python"
        cause = str(SplitError(f"{sys.executable} cannot run mlx-lm: {error}", advice=advice))
    elif isinstance(error, SystemExit):
        what = "mlx_lm.server does not take the flags after --"
        cause = str(SplitError(what, advice="mlx_lm.server --help lists those that it takes"))
    else:
        sys.stderr.writelines(traceback.format_tb(error.__traceback__))
        if will_recur:
            what, advice = "cannot load the model", "check its name, and that mlx-lm runs it"
        else:
            what, advice = "the generation thread died", "if it happens again, report the log"
        cause = str(SplitError(f"{what}: {describe(error)}", advice=advice))
    channel.report("failed", cause=cause, will_recur=will_recur)


def main() -> None:
    channel, request = Channel(), json.loads(sys.argv[1])
    try:
        Engine(channel, request["model"]).run(request["flags"])
    except (Exception, SystemExit) as error:
        fail(channel, error, will_recur=True)
    sys.exit(1)
