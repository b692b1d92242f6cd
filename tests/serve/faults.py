"""A `sitecustomize` that makes mlx-lm's generation thread fail or dawdle when a request asks.

A stop word is the order, since the thread handles those outside any `try`.
"""

import importlib
import os
import queue
import time

if "MLX_RANK" in os.environ:
    import sys

    class OnceLoaded:
        def find_spec(self, name, *_):
            if name == "_boltmesh_shard.answers":
                patch(importlib.import_module("mlx_lm.server").ResponseGenerator)

    sys.meta_path.insert(0, OnceLoaded())


def patch(generator):
    make, pauses = generator._make_state_machine, []
    put = queue.Queue.put

    def put_slowly(self, item, *more):
        put(self, item, *more)
        if pauses and isinstance(item, tuple) and isinstance(item[0], int):
            done, total = item
            time.sleep(pauses[0] if done < total else pauses.pop())

    queue.Queue.put = put_slowly

    def obey(self, key, tokenizer, stop_words):
        match stop_words:
            case ["die", rank] if rank == os.environ["MLX_RANK"]:
                raise RuntimeError("as ordered")
            case ["sleep", seconds]:
                time.sleep(float(seconds))
            case ["slow", seconds]:
                pauses[:] = [float(seconds)]
        return make(self, key, tokenizer, stop_words)

    generator._make_state_machine = obey
