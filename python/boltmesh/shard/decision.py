"""Decides whether a model can be split as asked, and tells the user."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from . import shares, standins
from .fence import Choice
from .flow import Uncuttable
from .grid import Grid
from .machines import Machine
from .messages import SplitError, listed, say, size
from .options import Options
from .placement import Contents, Placement


def _flag(width: int, depth: int) -> str:
    return "tensor" if depth == 1 else "pipeline" if width == 1 else f"{width}x{depth}"


def _manner(width: int, depth: int) -> str:
    if depth == 1:
        return f"by tensor over {width} ranks"
    return f"as a pipeline of {depth} stages" + (f" of {width} ranks" if width > 1 else "")


@dataclass
class Decision:
    name: str
    contents: Contents
    grid: Grid
    machines: Sequence[Machine]
    options: Options

    def obstacle(self, width: int) -> str | None:
        """Why the model cannot be split in stages of `width` ranks, whatever their memory."""
        survey, depth = self.contents.survey, self.grid.size // width
        if width > 1 and not any(map(survey.rules, range(len(survey.layers)))):
            return "no rule fits any block of its layers"
        if depth > len(survey.layers):
            return f"it has only {len(survey.layers)} layers"
        if depth > 1:
            try:
                flow = self.contents.flow
                standins.check(survey, flow.layers)
            except Uncuttable as reason:
                return str(reason)
            if depth > len(flow.cuts) + 1:
                return f"its layers share state, which allows at most {len(flow.cuts) + 1} stages"
        return None

    def _alternative(self) -> str | None:
        """A flag with which the model can be split, and fits."""
        count = self.grid.size
        for width in range(count, 0, -1):
            asked = width == self.grid.width
            if count % width or (asked and not self.options.shares) or self.obstacle(width):
                continue
            placement = shares.choose(self.contents, self.machines, width, None)
            if not shares.excess(placement, self.machines):
                split = f"use --split {_flag(width, count // width)}"
                return "leave out --shares" if asked else split
        return None

    def _refusal(self, what: str, causes: list[str], advice: list[str | None]) -> SplitError:
        text = "; or ".join(filter(None, advice))
        return SplitError(what, *causes, advice=text).once(self.grid.rank)

    def check_fit(self, placement: Placement) -> Placement:
        over = [
            f"{name} needs {size(need.total)} and may use {size(machine.memory)}: "
            f"{size(need.weights)} of weights, and {size(need.spare)} for "
            + ("loading" if need.spare == 2 * self.contents.largest else "the KV cache")
            for name, need, machine in zip(self.grid.names, placement.needs(), self.machines)
            if need.total > machine.memory
        ]
        if not over or self.options.ignore_memory:
            return placement
        shorter = any("KV cache" in line for line in over)
        advice = [
            self._alternative(),
            f"use a --context below {self.options.context}" if shorter else None,
            "raise iogpu.wired_limit_mb, add a Mac or take a smaller quantisation",
            "try anyway with --ignore-memory",
        ]
        manner = _manner(self.grid.width, self.grid.depth)
        raise self._refusal(f"{self.name} does not fit in memory {manner}", over, advice)

    def refusal(self, obstacle: str) -> SplitError:
        what = f"cannot split {self.name} {_manner(self.grid.width, self.grid.depth)}"
        return self._refusal(what, [obstacle], [self._alternative() or "run it on one Mac"])

    def place(self) -> Placement:
        given = self.options.shares and [self.options.shares[r] for r in self.grid.world_ranks]
        placement = shares.choose(self.contents, self.machines, self.grid.width, given or None)
        return self.check_fit(placement)

    def revise(self, placement: Placement) -> Placement:
        return self.check_fit(Placement(self.contents, placement.bounds, placement.shares))

    def announce(self, placement: Placement, fence: Choice) -> None:
        if self.grid.rank != 0:
            return
        grid, bounds = self.grid, placement.bounds
        by_world_rank = sorted(zip(grid.world_ranks, placement.needs()))
        held = listed([size(need.weights) for _, need in by_world_rank])
        text = f"splitting {self.name} ({size(self.contents.total)}) "
        text += _manner(grid.width, grid.depth)
        if grid.depth > 1:
            text += f" with {listed([str(b - a) for a, b in zip(bounds, bounds[1:])])} layers"
        say(f"{text}; the ranks hold {held}; {fence.summary}")
        fence.warn()

    def name_whole_blocks(self) -> None:
        if self.grid.rank != 0 or self.grid.width == 1:
            return
        survey = self.contents.survey
        for name, count in survey.whole_blocks().items():
            say(
                f"warning: {name} stays whole on every rank in {count} of {len(survey.layers)} "
                "layers, as no way to split it gave the same result"
            )
