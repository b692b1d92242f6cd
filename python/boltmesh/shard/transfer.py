"""Reads each unit of a model on one rank, its owner, and passes the other ranks their shares."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Sequence

import mlx.core as mx
from tqdm import tqdm

from .cuts import Rule
from .grid import Grid
from .modules import Module
from .placement import Placement
from .runtime import Runtime
from .survey import Block, Survey
from .units import Arrays, Unit, units_of

Round = dict[int, Unit]
"""The unit that each owner reads, while the others read theirs."""

_ADVICE = "check that Mac's disk, and its copy of the model"


def _rounds(units: Sequence[Unit], readers: Sequence[int], width: int) -> list[Round]:
    queues: dict[int, list[Unit]] = {rank: [] for rank in readers}
    loads = dict.fromkeys(readers, 0)
    for unit in units:
        near = [rank for rank in readers if rank // width == unit.stage]
        owner = min(near or readers, key=loads.__getitem__)
        queues[owner].append(unit)
        loads[owner] += unit.nbytes
    return [
        {owner: unit for owner, unit in zip(queues, each) if unit is not None}
        for each in itertools.zip_longest(*queues.values())
    ]


def _read_and_prove(current: Round, survey: Survey, grid: Grid, name: str) -> bool:
    """Return whether a proof has overturned a guess."""
    holders: dict[int, list[tuple[int, Block]]] = {}
    for owner, unit in current.items():
        for block in unit.blocks:
            if block.kind not in survey.proved:
                holders.setdefault(block.kind, []).append((owner, block))
    # The owners take turns, so that they prove side by side.
    provers = {kind: each[turn % len(each)] for turn, (kind, each) in enumerate(holders.items())}

    def work() -> dict[int, list[Rule]]:
        if grid.rank not in current:
            return {}
        current[grid.rank].read()
        model = current[grid.rank].model
        mine = [block for owner, block in provers.values() if owner == grid.rank]
        return {block.kind: survey.prove(block, model) for block in mine}

    for proofs in grid.agree(f"cannot read {name}", work, _ADVICE, once=False):
        survey.proved.update(proofs)
    return any(survey.proved[kind] != survey.guess(block) for kind, (_, block) in provers.items())


def _exchange(current: Round, placement: Placement, runtime: Runtime) -> None:
    grid = runtime.grid
    # All ranks follow one order, so none waits in a circle. In it, disjoint pairs are neighbours.
    pairs = sorted(
        itertools.product(current, range(grid.size)),
        key=lambda pair: (sum(pair) % grid.size, min(pair), pair),
    )
    mine: dict[int, Arrays] = {}
    for owner, rank in pairs:
        if grid.involves(owner, rank):
            arrays = current[owner].share(placement, rank)
            for path in list(arrays):
                array = grid.move(arrays.pop(path), owner, rank)
                if rank == grid.rank:
                    # A slice shares the buffer of the whole; `contiguous` lets MLX free that.
                    mine.setdefault(owner, {})[path] = mx.contiguous(array)
                    mx.eval(mine[owner][path])
    for owner, unit in current.items():
        unit.keep(mine.get(owner, {}), placement, runtime)


def _read_alone(layers: Sequence[Unit], stage: int, advance: Callable[[int], object]) -> None:
    """Read a stage's layers. Progress is reported as if the other stages kept pace."""
    mine = [unit for unit in layers if unit.stage == stage]
    for unit in mine:
        unit.read()
        if unit is mine[-1] or mx.get_cache_memory() > unit.nbytes:
            mx.clear_cache()
        advance(sum(each.nbytes for each in layers) // len(mine))


def load_shares(
    model: Module,
    name: str,
    grid: Grid,
    readers: Sequence[int],
    placement: Placement,
    revise: Callable[[Placement], Placement],
) -> None:
    """Change `model` into this rank's share. `revise` answers a proof that overturns a guess."""
    runtime = Runtime(model, grid, placement.bounds)
    units = units_of(model, placement)
    shown = grid.rank == 0 and (os.environ.get("BOLTMESH_PROGRESS") == "1" or sys.stderr.isatty())
    total = sum(unit.nbytes for unit in units)
    with tqdm(desc="loading", total=total, unit="B", unit_scale=True, disable=not shown) as bar:
        # A stage of one rank that has the files reads its layers without waiting for the others.
        local = [unit for unit in units if grid.width == 1 and unit.stage in readers]
        rounds = _rounds([unit for unit in units if unit not in local], readers, grid.width)
        sizes = [[unit.nbytes for unit in each.values()] for each in rounds]
        for current, size, next_size in zip(rounds, sizes, [*sizes[1:], None]):
            if _read_and_prove(current, placement.contents.survey, grid, name):
                placement = revise(placement)
            _exchange(current, placement, runtime)
            # A round of the same sizes uses the same buffers, which saves faulting in new ones.
            if next_size != size or mx.get_cache_memory() > 2 * max(size):
                mx.clear_cache()
            bar.update(sum(size))
        read = functools.partial(_read_alone, local, grid.rank, bar.update)
        # This is also a barrier: no rank's GPU starts to wait for one that is still loading.
        grid.agree(f"cannot read {name}", read, _ADVICE, once=False)
        bar.update(total - bar.n)
    for unit in local:
        unit.keep({}, placement, runtime)
