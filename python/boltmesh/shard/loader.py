"""Loads a model split over a group of ranks: what mlx-lm's `sharded_load` does in a job."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from . import checkpoint, fence, machines, options, transfer
from .decision import Decision
from .grid import Grid
from .messages import SplitError
from .modules import Module, intercept, parameters, put
from .placement import Contents
from .survey import Survey
from .wire import Group


def _arrange(asked: options.Options, pipeline: Group | None, tensor: Group | None) -> Grid:
    world = mx.distributed.init()
    group = tensor or pipeline or world
    count = tensor.size() * pipeline.size() if tensor and pipeline else group.size()
    width = tensor.size() if tensor else 1 if pipeline else count
    wanted = {None: width, "tensor": count, "pipeline": 1}.get(asked.split)
    if asked.grid and asked.grid[0] * asked.grid[1] == count:
        wanted = asked.grid[0]
    if tensor and pipeline:
        if wanted == width:
            return Grid(tensor, pipeline)
        group = world
    if wanted is None or group.size() != count:
        raise SplitError(
            f"--split {asked.split} does not fit the {count} ranks that the program uses",
            advice="leave out --split",
        ).once(world.rank())
    return Grid.of(group, wanted)


def _outline(model: Module) -> bytes:
    shapes = sorted((path, a.shape, str(a.dtype)) for path, a in parameters(model).items())
    return hashlib.sha256(repr(shapes).encode()).digest()


@dataclass
class _Built:
    """A model whose weights are still in the files of the ranks that are its `readers`."""

    model: Module
    tokenizer: Any
    config: dict[str, Any]
    readers: list[int]


def _build(name: str, grid: Grid, tokenizer_config: dict[str, Any], trust: bool) -> _Built:
    with checkpoint.locate(name, grid) as (folder, readers):

        def build() -> _Built:
            model, config = checkpoint.build(folder, trust)
            tokenizer = utils.load_tokenizer(folder, tokenizer_config, config.get("eos_token_id"))
            return _Built(model, tokenizer, config, readers)

        advice = "check that this mlx-lm runs the model on one Mac"
        if grid.rank not in readers:
            advice += "; if it does, give every Mac the files with `boltmesh copy`"
        built = grid.attempt(f"cannot load {name}", build, advice)
    outlines = grid.all_gather(_outline(built.model))
    if odd := [grid.names[rank] for rank, each in enumerate(outlines) if each != outlines[0]]:
        raise SplitError(
            f"{odd[0]} and {grid.names[0]} build different models from {name}",
            advice="install the same mlx-lm on every Mac",
        ).once(grid.rank)
    return built


def _survey(name: str, grid: Grid, model: Module, context: int) -> Contents:
    return grid.attempt(
        f"cannot split {name}, which fails in a trial run",
        lambda: Contents(Survey(model), context),
        "check that this mlx-lm runs the model on one Mac; if it does, use --split stock",
    )


def _choose_fence(grid: Grid, config: dict[str, Any]) -> fence.Choice:
    """Switching can change the order of evaluations, so all ranks do it or none."""
    choices = grid.all_gather(fence.choose(config, grid.depth == 1 and grid.is_cabled()))
    return next((choice for choice in choices if not choice.switches), choices[0])


def _stock_notice(name: str, reason: str) -> str:
    return f"using mlx-lm's own pipeline for {name}, as {reason}; each Mac reads its own files"


def load(
    repo: Any,
    pipeline_group: Group | None,
    tensor_group: Group | None,
    tokenizer_config: dict[str, Any] | None,
    trust_remote_code: bool,
) -> tuple[Module, Any, dict[str, Any]] | str:
    """The model, its tokenizer and its config; or what to say if only mlx-lm's pipeline will do."""
    name = str(repo)
    asked = options.read(mx.distributed.init().size())
    grid = _arrange(asked, pipeline_group, tensor_group)
    stock_may_do = grid.width == 1 and not asked.shares
    if stock_may_do and checkpoint.is_spread(name, grid):
        return _stock_notice(name, "no Mac has all its files")
    built = _build(name, grid, tokenizer_config or {"trust_remote_code": True}, trust_remote_code)
    model = built.model
    if grid.size == 1:
        mx.eval(model.parameters())
        return model, built.tokenizer, built.config

    contents = _survey(name, grid, model, asked.context)
    decision = Decision(name, contents, grid, machines.measure(grid), asked)
    if obstacle := decision.obstacle(grid.width):
        has_own = hasattr(getattr(model, "model", None), "pipeline")
        if not (stock_may_do and has_own) or grid.depth > len(contents.survey.layers):
            raise decision.refusal(obstacle)
        return _stock_notice(name, obstacle)
    placement = decision.place()
    choice = _choose_fence(grid, built.config)
    decision.announce(placement, choice)
    transfer.load_shares(model, name, grid, built.readers, placement, decision.revise)
    decision.name_whole_blocks()
    fence.attach(model, choice.switches)
    return model, built.tokenizer, built.config


def _as_rank_0(call: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> mx.array:
    is_first = mx.distributed.init().rank() == 0
    return mx.distributed.all_sum(mx.where(is_first, call(model, *args, **kwargs), 0))


def load_draft(name: str) -> tuple[Module, Any]:
    """A small model, whole on every rank. All get rank 0's logits: chips may round differently."""
    grid = Grid(mx.distributed.init(), None)
    built = _build(name, grid, {}, False)
    arrays = parameters(built.model)
    read = arrays if grid.rank in built.readers else {}
    grid.agree(f"cannot read {name}", lambda: mx.eval(read), "check that Mac's copy", once=False)
    for rank in sorted(set(range(grid.size)) - set(built.readers)):
        for path in sorted(arrays):
            array = grid.move(arrays[path], built.readers[0], rank)
            if rank == grid.rank:
                put(built.model, path, array)
    grid.all_gather(None)  # No rank's GPU starts to wait for one that is still loading.
    intercept(built.model, _as_rank_0)
    fence.attach(built.model, fence.is_switched())
    return built.model, built.tokenizer
