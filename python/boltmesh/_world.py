"""Joins the job, together with MLX."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import TYPE_CHECKING

from ._group import Group
from ._library import Error, library_path, load

if TYPE_CHECKING:
    from concurrent.futures import Future

_lock = threading.Lock()
_world: Future[Group] | None = None


def init() -> Group:
    """Join the job that the environment describes, and return the group of all its ranks.

    It is the world that `mx.distributed.init()` gives in this process, whichever comes first.
    Every call returns the same group, or raises the same `Error`.
    """
    from concurrent.futures import Future  # Slow to import, and the command has no use for it.

    global _world
    with _lock:
        if _world is None:
            point_mlx_here()
            _world = Future()
            # Waiting for the other ranks cannot be interrupted, but waiting for a thread can.
            threading.Thread(target=_join, args=[_world], name="boltmesh-join", daemon=True).start()
    return _world.result()


def _join(outcome: Future[Group]) -> None:
    try:
        handle = ctypes.c_void_p()
        load().call("init", ctypes.byref(handle))
        load().functions["python_joined"]()
        outcome.set_result(Group(handle))
    except BaseException as error:
        outcome.set_exception(error)


def point_mlx_here() -> None:
    """Do for this process what `boltmesh run` does for its ranks, as soon as it is one."""
    from ._hook import sitecustomize as hook

    if hook.is_rank():
        _name_library()
    hook.install(_name_library)


def _name_library() -> None:
    from ._hook.sitecustomize import is_loaded

    path = library_path()
    if os.environ.get("MLX_MPI_LIBNAME") != path:
        os.environ["MLX_MPI_LIBNAME"] = path
        mx = sys.modules.get("mlx.core")
        # MLX reads the variable once, when it first looks for a back end.
        if mx is not None and not (mx.distributed.is_available("mpi") and is_loaded(path)):
            load()  # If it cannot be loaded at all, that is the better explanation.
            raise Error(
                "MLX chose its back end before boltmesh was set up\n"
                "  next: put `import boltmesh.auto` before the first use of mx.distributed, "
                "or set MLX_MPI_LIBNAME to what `boltmesh lib-path` prints"
            )
