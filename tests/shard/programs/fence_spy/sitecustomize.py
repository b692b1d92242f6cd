"""Records the fence under which MLX evaluates each sum and image, and each step of loading.

It asks MLX's graph what has been evaluated, after every `eval` and before the setting changes, so
it does not depend on when anything was built. Each rank writes `FENCE WHAT` lines to its own file.
"""

import io
import os
import traceback
from pathlib import Path

import cpu_kernels
import mlx.core as mx
from mlx_lm.models import muse_spark

LOG = Path(os.environ["FENCE_LOGS"], os.environ["MLX_RANK"])
lazy = []


def is_loading():
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return bool({"sharded_load", "load_draft"} & set(names))


def is_evaluated(array):
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" not in graph.getvalue()


def record(*more):
    fence = mx.config.get("MLX_METAL_FAST_SYNCH", 0)
    done = [entry for entry in lazy if is_evaluated(entry[1])]
    lazy[:] = [entry for entry in lazy if not any(entry is other for other in done)]
    with LOG.open("a") as log:
        log.writelines(f"{fence} {what}\n" for what in {*more, *(what for what, _ in done)})


def watch(module, name, describe):
    build = getattr(module, name)

    def watched(*args, **kwargs):
        array = build(*args, **kwargs)
        if not is_loading() and (what := describe(array)):
            lazy.append((what, array))
        return array

    setattr(module, name, watched)


def recording(evaluate):
    def evaluate_and_record(*args):
        evaluate(*args)
        record(*["loading"] * is_loading())

    return evaluate_and_record


def update(name, value, stock=mx.config.update):
    record()
    stock(name, value)


cpu_kernels.install()
watch(mx.distributed, "all_sum", lambda x: x.ndim == 3 and f"{x.shape[0]}x{x.shape[1]}")
watch(muse_spark, "_splice_vision_embeddings", lambda _: "image")
mx.eval, mx.async_eval, mx.config.update = recording(mx.eval), recording(mx.async_eval), update
