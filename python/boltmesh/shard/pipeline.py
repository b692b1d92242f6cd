"""Runs one stage of a pipeline: passes on what its layers return, and receives the others'.

Metal ends a program whose GPU waits for about five seconds. So a stage evaluates what it receives,
on the CPU, before it gives the GPU any work that needs it.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx

from . import standins
from .fence import LONGEST_DECODE_STEP
from .flow import Layer, Slot
from .modules import Module, arrays_in, intercept, map_arrays
from .tensor import Collectives
from .trace import by_key, slots
from .wire import Group, receive_array, receive_value, send_array, send_value

longest_decode_step = LONGEST_DECODE_STEP
"""Longer calls with a cache read a prompt. Their logits are seldom used, so no stage waits for the
last one unless they are, and the stages work on different parts of the prompt at once."""


@dataclass(frozen=True)
class _Shape:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class _Route:
    slot: Slot
    source: int
    destinations: tuple[int, ...]
    to_all: bool


@mx.custom_function
def _without_gradient(x: mx.array, _stage_output: mx.array) -> mx.array:
    """`x`, tied to this stage's output, so that a gradient is refused and not silently zero."""
    return x


@_without_gradient.vjp
def _refuse_gradient(*_: object) -> None:
    raise ValueError(
        "boltmesh: gradients do not pass between the stages of a pipeline\n"
        "  next: train with --split tensor"
    )


class Stage:
    def __init__(
        self, sums: Collectives, group: Group, stage_ranks: Sequence[int], bounds: Sequence[int]
    ) -> None:
        self._sums, self._group = sums, group
        self._stage_ranks, self._bounds = stage_ranks, bounds
        self._rank = self._group.rank()
        self._incoming: mx.array | None = None
        self._caches: list[Any] = []
        self._own: mx.array | None = None
        self._prefill = False

    def begin(self, inputs: object, cache: object) -> None:
        """Start a call of the model."""
        tokens = inputs.shape[-1] if isinstance(inputs, mx.array) and inputs.ndim else 0
        self._prefill = cache is not None and tokens > longest_decode_step

    def end(self) -> None:
        self._incoming, self._own, self._caches, self._prefill = None, None, [], False

    def _rank_of(self, layer: int) -> int:
        return self._stage_ranks[bisect.bisect_right(self._bounds, layer) - 1]

    def attach(self, module: Module, number: int, layer: Layer) -> None:
        source, end = self._rank_of(number), self._bounds[-1]
        routes = []
        for slot in layer.slots:
            ranks = {self._rank_of(reader) for reader in slot.readers - {end}} - {source}
            to_all = end in slot.readers
            routes.append(_Route(slot, source, () if to_all else tuple(sorted(ranks)), to_all))
        if source != self._rank:
            intercept(module, functools.partial(self._stand_in, layer, routes))
        elif any(route.destinations or route.to_all for route in routes):
            intercept(module, functools.partial(self._pass_on, layer, routes))

    def _wait(self) -> None:
        """Finish receiving. That is put off until now so that Python builds this stage's graph
        while the stage before it computes."""
        if self._caches:  # Nothing else evaluates a stand-in's caches, whose graphs would grow.
            mx.async_eval([cache.state for cache in self._caches])
            self._caches = []
        if self._incoming is not None:
            mx.eval(self._incoming)
            self._incoming = None

    def _pass_on(
        self,
        layer: Layer,
        routes: list[_Route],
        call: Callable[..., Any],
        module: Module,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        values, hidden = slots(call(module, *args, **kwargs)), by_key(args, kwargs)[layer.hidden]
        self._own = next(arrays_in(values))
        self._wait()
        for index, route in enumerate(routes):
            value = values[index]
            if route.slot.plain and (route.destinations or route.to_all):
                value = value.astype(standins.placeholder(route.slot, hidden).dtype)
            for destination in route.destinations:
                if not route.slot.plain:
                    shapes = map_arrays(lambda x: _Shape(x.shape, str(x.dtype)), value)
                    send_value(shapes, destination, self._group)
                for array in arrays_in(value):
                    send_array(array, destination, self._group)
            if route.to_all:
                values[index] = self._broadcast(value, route)
        return tuple(values) if layer.returns_tuple else values[0]

    def _stand_in(
        self,
        layer: Layer,
        routes: list[_Route],
        _call: Callable[..., Any],
        _module: Module,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        arguments = by_key(args, kwargs)
        self._caches += standins.advance(layer, arguments)
        values = [self._obtain(route, arguments[layer.hidden]) for route in routes]
        return tuple(values) if layer.returns_tuple else values[0]

    def _obtain(self, route: _Route, hidden: mx.array) -> Any:
        value = standins.placeholder(route.slot, hidden)
        if route.to_all:
            self._wait()
            return self._broadcast(mx.zeros_like(value), route)
        if self._rank not in route.destinations:
            return value
        if self._incoming is not None or not route.slot.plain:
            self._wait()
        if not route.slot.plain:
            return self._receive(receive_value(route.source, self._group), route.source)
        self._incoming = mx.distributed.recv_like(value, route.source, group=self._group)
        return self._incoming

    def _receive(self, shapes: Any, source: int) -> Any:
        if type(shapes) is tuple:
            return tuple(self._receive(item, source) for item in shapes)
        if not isinstance(shapes, _Shape):
            return shapes
        name = shapes.dtype.rpartition(".")[2]
        dtype = mx.bool_ if name == "bool" else getattr(mx, name)
        return receive_array(shapes.shape, dtype, source, self._group)

    def _broadcast(self, value: mx.array, route: _Route) -> mx.array:
        """The output head runs on every rank. The stages that lack `value` add zeros."""
        now = not self._prefill or len(route.slot.readers) > 1
        if now:
            mx.eval(value)
        total = self._sums.sum(value, self._group)
        if now:
            mx.eval(total)
        return total if self._own is None else cast(mx.array, _without_gradient(total, self._own))
