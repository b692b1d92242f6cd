"""Switches MLX's fast fence on for a model's decode steps, and off for everything else.

Each collective crosses a fence from the GPU to the CPU and back. The fast one spins on both sides,
which saves most of a small collective's time, but has left GPUs stuck in long waits. MLX reads the
setting when an evaluation starts, so a call of the model leaves it as that step needs it. Work that
is already queued keeps the fence that it was given.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from .messages import say
from .modules import Module, intercept

VARIABLE = "MLX_METAL_FAST_SYNCH"
LONGEST_DECODE_STEP = 8
"""In tokens of one sequence."""
_REPORTED_TO_HANG = ("gpt_oss", "nemotron_h")
_FIRST_SWITCHABLE_MLX = (0, 32, 5)
_IMAGE_METHODS = ("embed_inputs", "encode_image")

_is_fast: bool | None = None
"""What was last set here, or None while the setting has been left alone."""


@dataclass(frozen=True)
class Choice:
    summary: str
    switches: bool = False
    warning: str | None = None

    def warn(self) -> None:
        if self.warning:
            say(f"warning: {self.warning}")


def _config() -> Any:
    """MLX's settings, if its fence can be switched."""
    version = tuple(map(int, re.findall(r"\d+", str(getattr(mx, "__version__", "")))[:3]))
    config = getattr(mx, "config", None)
    return config if version >= _FIRST_SWITCHABLE_MLX and hasattr(config, "update") else None


def choose(config: dict[str, Any], is_tensor_over_cables: bool) -> Choice:
    """The fence for a model of this config. `on` and `off` have become the variable by now."""
    asked, given = os.environ.get("BOLTMESH_FAST_SYNC"), os.environ.get(VARIABLE)
    if given:
        state = "always on" if re.match(r"\s*[-+]?0*[1-9]", given) else "off"  # As C's `atoi`.
        is_flags = (asked, given) in (("on", "1"), ("off", "0"))
        return Choice(f"the fast fence is {state}" + ("" if is_flags else f", as {VARIABLE} says"))
    if _is_fast is None and _config() and _config().get(VARIABLE, 0):
        return Choice("the fast fence is always on, as the program has set it")
    if asked != "decode":
        if not is_tensor_over_cables:
            return Choice("the fast fence is off")
        for part in (config, config.get("text_config") or {}):
            if (name := part.get("model_type")) in _REPORTED_TO_HANG:
                return Choice(f"the fast fence is off, as {name} is reported to hang with it")
    if _config() is None:
        needed = ".".join(map(str, _FIRST_SWITCHABLE_MLX))
        return Choice(
            "the fast fence is off",
            warning=f"MLX before {needed} cannot use the fast fence for decode steps alone; "
            "without it, a published tensor split made 20 tokens a second instead of 35\n"
            f"  next: install MLX {needed} or later on every Mac; --fast-sync off silences this",
        )
    return Choice("the fast fence is on for decode steps only", switches=True)


def _set(is_fast: bool) -> None:
    global _is_fast
    _is_fast = is_fast
    _config().update(VARIABLE, int(is_fast))


def slow_down() -> None:
    """End what a decode step, of any model, has switched on."""
    if _is_fast:
        _set(False)


def _slowly(call: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    slow_down()
    return call(model, *args, **kwargs)


def _by_length(call: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    inputs = args[0] if args else kwargs.get("inputs")
    cache = args[1] if len(args) > 1 else kwargs.get("cache")
    embeddings = args[2] if len(args) > 2 else kwargs.get("input_embeddings")
    lengths = [
        array.shape[-axis]
        for array, axis in ((inputs, 1), (embeddings, 2))
        if isinstance(array, mx.array) and array.ndim >= axis
    ]
    is_decode = bool(lengths) and max(lengths) <= LONGEST_DECODE_STEP
    if is_decode and not _is_fast and isinstance(cache, (list, tuple)):
        # A longer step or an image that is still lazy would be evaluated with this step.
        mx.eval(inputs, embeddings, [getattr(each, "state", None) for each in cache])
    _set(is_decode)
    return call(model, *args, **kwargs)


def attach(model: Module, switches: bool) -> None:
    """Have a loaded model set the fence. One that does not switch never gets another's fast one."""
    intercept(model, _by_length if switches else _slowly)
    for method in _IMAGE_METHODS:
        if hasattr(type(model), method):
            intercept(model, _slowly, method)
    if switches:
        _set(False)


def is_switched() -> bool:
    """Whether any model in this process switches the fence."""
    return _is_fast is not None
