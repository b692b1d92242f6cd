"""Changes mlx-lm's modules as a rank imports them. It imports the loader only when that is used."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .messages import SplitError, report_uncaught_errors, say

KNOWN_VERSIONS = {"mlx_lm": "0.32.", "mlx.core": "0.32."}
_FLAGS = ("BOLTMESH_SPLIT", "BOLTMESH_SHARES", "BOLTMESH_CONTEXT")
_untrimmable: list[weakref.ref[Any]] = []
"""The models for whose sake no cache is trimmed."""


def unknown_version() -> str | None:
    for name, known in KNOWN_VERSIONS.items():
        version = str(getattr(sys.modules[name], "__version__", "of no version"))
        if not version.startswith(known):
            package = name.partition(".")[0].replace("_", "-")
            return f"boltmesh splits models with {package} {known}x, and this is {version}"
    return None


def why_stock(rank: int) -> str | None:
    """Why mlx-lm's own loader has to be used, if it has."""
    if os.environ.get("BOLTMESH_SPLIT") == "stock":
        return "--split stock asks for that"
    reason = unknown_version()
    if reason and any(map(os.environ.get, _FLAGS)):
        advice = "install that version, or leave out --split, --shares and --context"
        raise SplitError(reason, advice=advice).once(rank)
    return reason


def _trim_together(model: Any, group: Any) -> None:
    """In mlx-lm's own pipeline a stage sees only its own caches. If some stages could trim theirs
    and others could not, they would fall out of step, so none may."""
    from mlx_lm.models import cache

    from .wire import all_gather_value

    can_trim = cache.can_trim_prompt_cache(cache.make_prompt_cache(model))
    if len(set(all_gather_value(can_trim, group))) > 1:
        _untrimmable.append(weakref.ref(model))
        stock = cache.can_trim_prompt_cache
        vars(cache)["can_trim_prompt_cache"] = lambda caches: not _untrimmable and stock(caches)


def _forget_dropped_models() -> None:
    """Done only as a model loads, so that all ranks begin to trim again at the same point."""
    if _untrimmable:
        gc.collect()
        _untrimmable[:] = [model for model in _untrimmable if model() is not None]


def _sharded_load(stock: Callable[..., Any]) -> Callable[..., Any]:
    import mlx.core as mx

    def theirs(notice: str, is_first: bool, *args: Any, **kwargs: Any) -> Any:
        from . import fence

        choice = fence.choose({}, is_tensor_over_cables=False)
        if is_first:
            say(f"{notice}; {choice.summary}")
            choice.warn()
        result = stock(*args, **kwargs)
        if choice.switches or fence.is_switched():
            fence.attach(result[0], choice.switches)
        return result

    def ours(
        repo: Any,
        pipeline_group: Any = None,
        tensor_group: Any = None,
        return_config: bool = False,
        *,
        tokenizer_config: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> Any:
        from .loader import load

        _forget_dropped_models()
        loaded = load(repo, pipeline_group, tensor_group, tokenizer_config, trust_remote_code)
        if not isinstance(loaded, str):
            return loaded if return_config else loaded[:2]
        group = pipeline_group or tensor_group or mx.distributed.init()
        extra = {"tokenizer_config": tokenizer_config, "trust_remote_code": trust_remote_code}
        result = theirs(loaded, group.rank() == 0, repo, group, None, return_config, **extra)
        _trim_together(result[0], group)
        return result

    @functools.wraps(stock)
    def sharded_load(*args: Any, **kwargs: Any) -> Any:
        from . import fence

        fence.slow_down()
        rank = mx.distributed.init().rank()
        if (reason := why_stock(rank)) is None:
            return ours(*args, **kwargs)
        return theirs(f"using mlx-lm's own loader, because {reason}", rank == 0, *args, **kwargs)

    return sharded_load


def patch(module: ModuleType) -> None:
    """Change `mlx_lm.utils`, `mlx_lm.generate` or `mlx_lm.server`."""
    if "_boltmesh" in vars(module):
        return
    vars(module)["_boltmesh"] = True
    name = module.__name__.rpartition(".")[2]
    if name != "utils":
        importlib.import_module(f".{name}", __package__).patch(module)
    elif hasattr(module, "sharded_load"):
        vars(module)["sharded_load"] = _sharded_load(module.sharded_load)
        report_uncaught_errors()
