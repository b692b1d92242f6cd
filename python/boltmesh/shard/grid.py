"""The ranks that hold one model: a pipeline of stages, each a tensor group."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import mlx.core as mx

from .messages import SplitError, describe, listed
from .wire import Group, all_gather_value, receive_array, receive_value, send_array, send_value

T = TypeVar("T")

_INTEGERS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_MOST_SEARCH_STEPS = 100_000
_splits: dict[tuple[Group, int], tuple[Group, Group]] = {}


def cable_order(cabled: Callable[[int, int], bool], count: int) -> list[int]:
    """An order in which neighbours share a cable, or the given order if none is found."""
    paths = [[first] for first in reversed(range(count))]
    for _ in range(_MOST_SEARCH_STEPS):
        if not paths:
            break
        path = paths.pop()
        if len(path) == count:
            return path
        onward = [rank for rank in range(count) if rank not in path and cabled(path[-1], rank)]
        paths += [[*path, rank] for rank in reversed(onward)]
    return list(range(count))


def _matrix() -> list[list[object]] | None:
    """The job's device matrix, unless the program has removed its file since it joined."""
    file = Path(os.environ.get("MLX_IBV_DEVICES") or os.environ.get("JACCL_IBV_DEVICES") or "")
    return json.loads(file.read_bytes()) if file.is_file() else None


def _along_cables(group: Group) -> list[int]:
    world = mx.distributed.init()
    ranks = all_gather_value(world.rank(), group)
    order = None
    if group.rank() == 0 and (matrix := _matrix()):
        order = cable_order(lambda a, b: bool(matrix[ranks[a]][ranks[b]]), len(ranks))
    return all_gather_value(order, group)[0] or list(range(len(ranks)))


class Grid:
    """Its ranks are numbered stage by stage."""

    def __init__(
        self, tensor: Group | None, pipeline: Group | None, stage_ranks: Sequence[int] = ()
    ) -> None:
        self.tensor, self.pipeline = tensor, pipeline
        self.width = tensor.size() if tensor else 1
        self.depth = pipeline.size() if pipeline else 1
        self.size = self.width * self.depth
        self.stage_ranks = list(stage_ranks or range(self.depth))
        """Each stage's rank in the pipeline group."""
        self.stage = self.stage_ranks.index(pipeline.rank() if pipeline else 0)
        self.rank = self.stage * self.width + (tensor.rank() if tensor else 0)
        own = mx.distributed.init().rank(), os.environ.get("BOLTMESH_HOST")
        everyone = self.all_gather(own)
        self.world_ranks = [rank for rank, _ in everyone]
        self.names = [
            f"{host} (rank {rank})" if host else f"rank {rank}" for rank, host in everyone
        ]

    @classmethod
    def of(cls, group: Group, width: int) -> Grid:
        """Arrange a group in stages of `width` ranks, which follow the cables."""
        if width == group.size():
            return cls(group, None)
        order = _along_cables(group)
        if width == 1:
            return cls(None, group, order)
        if (group, width) not in _splits:
            stage, place = divmod(order.index(group.rank()), width)
            _splits[group, width] = group.split(stage, place), group.split(place, stage)
        return cls(*_splits[group, width])

    def is_cabled(self) -> bool:
        """Whether cables lead from each of its ranks to the others, if need be through the rest."""
        if not (matrix := _matrix()):
            return False
        reached = self.world_ranks[:1]
        for rank in reached:
            reached += [far for far, end in enumerate(matrix[rank]) if end and far not in reached]
        return set(self.world_ranks) <= set(reached)

    def all_gather(self, value: T) -> list[T]:
        stages = all_gather_value(all_gather_value(value, self.tensor), self.pipeline)
        return [item for rank in self.stage_ranks for item in stages[rank]]

    def agree(self, what: str, work: Callable[[], T], advice: str, once: bool = True) -> list[T]:
        """Every rank's result of `work`. If that fails on any rank, it fails on all."""
        result, failure, cause = None, None, None
        try:
            result = work()
        except SplitError as error:
            failure = error.what, error.advice
        except Exception as error:
            failure, cause = (describe(error), advice), error
        outcomes = self.all_gather((result, failure))
        failures: dict[tuple[str, str], list[str]] = {}
        for name, (_, failure) in zip(self.names, outcomes):
            if failure is not None:
                failures.setdefault(failure, []).append(name)
        if not failures:
            return [result for result, _ in outcomes]  # type: ignore[misc]
        causes = [
            text if len(names) == self.size else f"on {listed(names)}: {text}"
            for (text, _), names in failures.items()
        ]
        refusal = SplitError(what, *causes, advice=next(iter(failures))[1])
        raise (refusal.once(self.rank) if once else refusal) from cause

    def attempt(self, what: str, work: Callable[[], T], advice: str) -> T:
        """As `agree`, for a result that stays on its rank."""
        results: list[T] = []
        self.agree(what, lambda: results.append(work()), advice)
        return results[0]

    def _hops(self, source: int, destination: int) -> list[tuple[int, int]]:
        """Only ranks of one group can talk, so go along the pipeline, then across the stage."""
        turn = destination // self.width * self.width + source % self.width
        return [hop for hop in ((source, turn), (turn, destination)) if hop[0] != hop[1]]

    def _address(self, rank: int) -> tuple[int, Group]:
        stage, place = divmod(rank, self.width)
        group = self.tensor if stage == self.stage else self.pipeline
        assert group is not None
        return (place if stage == self.stage else self.stage_ranks[stage]), group

    def involves(self, source: int, destination: int) -> bool:
        return self.rank in {source, *itertools.chain(*self._hops(source, destination))}

    def move(self, array: mx.array, source: int, destination: int) -> mx.array:
        """Pass an array on. The ranks that it reaches give one of the same shape and type."""
        # As integers, since `boltmesh trace` takes every message of floats for a model's own.
        bits = _INTEGERS[array.itemsize]
        for sender, receiver in self._hops(source, destination):
            if self.rank == sender:
                send_array(array.view(bits), *self._address(receiver))
            elif self.rank == receiver:
                array = receive_array(array.shape, bits, *self._address(sender)).view(array.dtype)
        return array

    def move_value(self, value: T, source: int, destination: int) -> T:
        for sender, receiver in self._hops(source, destination):
            if self.rank == sender:
                send_value(value, *self._address(receiver))
            elif self.rank == receiver:
                value = receive_value(*self._address(sender))
        return value
