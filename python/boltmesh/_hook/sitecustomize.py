"""Points MLX scripts at boltmesh, without changing them.

`boltmesh run` puts this file first on PYTHONPATH, so every Python in the job imports it at
start-up. It must therefore stay one file, import little, and run on any Python 3.
`boltmesh enable` copies it into an environment, as the package `_boltmesh_enabled`, which a `.pth`
file imports at start-up.

MLX reaches boltmesh through its MPI back end. That leaves three gaps, which are closed here
when `mlx.core` is imported: `backend="jaccl"` would go past boltmesh, the MPI back end has no
`sum_scatter`, and a back end that cannot start silently gives each rank a group of one.

mlx-lm's modules are handed, as they are imported, to the package that splits models.

A program may become a rank after it has imported MLX, by setting the variables itself. So the
functions are always replaced, and each is MLX's own for as long as the process is no rank.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow down the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PROGRAMS = ("mlx_lm.generate", "mlx_lm.server")
_PATCHED = ("mlx.core", "mlx_lm.utils", *_PROGRAMS)
_LOADER = "_boltmesh_shard"
_IS_ENABLED = __name__ == "_boltmesh_enabled"


def is_rank() -> bool:
    """Whether this process is a rank of a job that boltmesh can run."""
    env = os.environ
    has_rank = bool(env.get("MLX_RANK") or env.get("JACCL_RANK"))
    has_matrix = bool(env.get("MLX_IBV_DEVICES") or env.get("JACCL_IBV_DEVICES"))
    if _IS_ENABLED:  # Nobody has asked for boltmesh in this program, so only JACCL's jobs count.
        return has_rank and has_matrix
    launched_for_ring = "MLX_HOSTFILE" in env and not has_matrix
    return has_rank and not launched_for_ring


def _named_library() -> str | None:
    """The library that MLX is told to load, if it is boltmesh's."""
    path = os.environ.get("MLX_MPI_LIBNAME", "")
    return path if os.path.basename(path).startswith("libboltmesh_mpi") else None


def is_loaded(path: str) -> bool:
    import ctypes

    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _load_error() -> RuntimeError:
    """Explain why MLX did not load the library, which MLX itself keeps quiet about."""
    import ctypes

    library = os.environ.get("MLX_MPI_LIBNAME", "")
    try:
        ctypes.CDLL(library)
    except OSError as error:
        cause = str(error)
        advice = "set MLX_MPI_LIBNAME to what `boltmesh lib-path` prints on this machine"
        if _IS_ENABLED:
            advice = "run `boltmesh enable` again on this machine"
    else:
        cause = "the library loads, but this build of MLX does not accept it"
        advice = "pip install --upgrade mlx"
        if _IS_ENABLED:
            cause += ", or chose its back ends before the program set JACCL's variables"
            advice = f"start the program with MLX_MPI_LIBNAME={library}, or run `boltmesh disable`"
    return RuntimeError(
        f"boltmesh: MLX cannot use {library}, so each rank would run alone\n"
        f"  {cause}\n"
        f"  next: {advice}"
    )


def _tell_launcher_of_import() -> None:
    """`boltmesh run` keeps a file of events beside the matrix. See events.rs."""
    matrix = os.environ.get("MLX_IBV_DEVICES")
    if not matrix:
        return
    try:
        file = os.open(
            f"{matrix}.events", os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        )
        try:
            if os.fstat(file).st_uid == os.geteuid():
                os.write(file, b'{"version":1,"event":"imported"}\n')
        finally:
            os.close(file)
    except OSError:
        pass  # Under another launcher there is no such file.


def _fix_fence(mx: ModuleType) -> None:
    """Obey `--fast-sync on` or `off` where another launcher has passed only its variable."""
    asked = os.environ.get("BOLTMESH_FAST_SYNC") or "decode"
    if asked not in ("decode", "on", "off"):
        raise RuntimeError(
            f"boltmesh: BOLTMESH_FAST_SYNC is {asked!r}\n"
            "  next: set it to decode, on or off, or unset it"
        )
    if asked != "decode" and not os.environ.get("MLX_METAL_FAST_SYNCH"):
        os.environ["MLX_METAL_FAST_SYNCH"] = str(int(asked == "on"))
        if hasattr(getattr(mx, "config", None), "update"):  # MLX may have read the variable.
            mx.config.update("MLX_METAL_FAST_SYNCH", int(asked == "on"))


def _patch_mlx(mx: ModuleType, name_library: Callable[[], None] | None) -> None:
    """Replace `init`, `is_available` and `sum_scatter` in `mx.distributed`."""
    distributed = mx.distributed
    mlx_init, mlx_is_available = distributed.init, distributed.is_available
    mlx_sum_scatter = distributed.sum_scatter
    if hasattr(mlx_init, "_boltmesh"):
        return
    is_ready = False

    def in_job() -> bool:
        """Whether this process is a rank. The first time that it is, get ready for the job."""
        nonlocal is_ready
        if not is_ready and is_rank():
            if name_library:
                name_library()
            # An Open MPI that MLX has found earlier is available too.
            if not mlx_is_available("mpi") or not is_loaded(os.environ.get("MLX_MPI_LIBNAME", "")):
                raise _load_error()
            _fix_fence(mx)
            is_ready = True
            _patch_imported(_PATCHED[1:], None)
        return is_ready

    def init(strict: bool = False, backend: str = "any", *, all_gather_factory: Any = None) -> Any:
        # The factory is JACCL's side channel, for which boltmesh has no use. MLX gets it only to
        # refuse it in its own words, and likewise a `strict` of the wrong type.
        factory = {} if all_gather_factory is None else {"all_gather_factory": all_gather_factory}
        is_misplaced = factory and not (backend == "jaccl" and callable(all_gather_factory))
        if is_misplaced or not isinstance(strict, bool) or not in_job():
            return mlx_init(strict, backend, **factory)
        # Never strict, which would refuse a job of one rank. Nothing else gives a group of one: the
        # library has loaded, and exits if it cannot join.
        if backend in ("any", "jaccl", "mpi"):
            return mlx_init(strict=False, backend="mpi")
        try:
            return mlx_init(strict=True, backend=backend)
        except RuntimeError as error:
            raise RuntimeError(
                f"boltmesh: the script asks for MLX's {backend!r} back end, which this job lacks\n"
                '  next: call init() with no back end, or with "jaccl" or "mpi"'
            ) from error

    def is_available(backend: str = "any") -> bool:
        if in_job():
            return bool(mlx_is_available("mpi" if backend == "jaccl" else backend))
        # MLX looks for an MPI library only once, which must not be before ours is named.
        return bool((backend == "any" and mlx_is_available("ring")) or mlx_is_available(backend))

    def sum_scatter(x: Any, *, group: Any = None, stream: Any = None) -> Any:
        if not in_job():
            return mlx_sum_scatter(x, group=group, stream=stream)
        group = init() if group is None else group
        # MLX checks the arguments now, and would throw only when this is evaluated.
        alone = mlx_sum_scatter(x, group=group, stream=stream)
        rank, size = group.rank(), group.size()
        if size == 1:
            return alone
        total = distributed.all_sum(x, group=group, stream=stream)
        # A part shares the buffer of the whole sum; `contiguous` lets MLX free that.
        return mx.contiguous(mx.split(total, size, stream=stream)[rank], stream=stream)

    for replacement in (init, is_available, sum_scatter):
        replacement.__doc__ = getattr(distributed, replacement.__name__, replacement).__doc__
        vars(replacement)["_boltmesh"] = True
        setattr(distributed, replacement.__name__, replacement)
    _tell_launcher_of_import()
    # Not left to `init`: a collective with no group starts MLX's back end from C++.
    in_job()


def _patch(module: ModuleType, name_library: Callable[[], None] | None) -> None:
    if module.__name__ == "mlx.core":
        if hasattr(module, "distributed"):
            _patch_mlx(module, name_library)
        return
    if not is_rank():
        return
    from importlib import import_module

    # `run` and `enable` put the package beside this file, since boltmesh need not be installed.
    loader = "boltmesh.shard"
    if os.path.isdir(os.path.join(os.path.dirname(__file__), _LOADER)):
        loader = f"{__name__}.{_LOADER}" if _IS_ENABLED else _LOADER
    import_module(f"{loader}.patches").patch(module)


def _patch_imported(names: Sequence[str], name_library: Callable[[], None] | None) -> None:
    for name in names:
        module = sys.modules.get(name)
        # One that is still loading is patched when it has finished.
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            _patch(module, name_library)


class _MlxFinder:
    """Finds MLX's modules as the finders after it would, and patches each once it has loaded."""

    def __init__(self, name_library: Callable[[], None] | None) -> None:
        self._name_library = name_library

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._patch_after_loading(name, spec.loader)
                return spec
        return None

    def _patch_after_loading(self, name: str, loader: Any) -> None:
        if not hasattr(loader, "exec_module"):
            return
        load = loader.exec_module

        # `python -m` asks for a module's code, and would run that without importing the module.
        def redirect() -> None:
            if name in _PROGRAMS and is_rank():
                import warnings

                # It warns of a second copy of the module, which this prevents.
                warnings.filterwarnings("ignore", f"'{name}' found in sys.modules", RuntimeWarning)
                source = f"from {name} import main; main()"
                loader.get_code = lambda _: compile(source, name, "exec")

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("get_code", None)
            load(module)
            redirect()
            if module.__name__ == name:
                _patch(module, self._name_library)

        loader.exec_module = exec_module
        redirect()


def _run_shadowed() -> None:
    """Import the `sitecustomize` that Python would have found without this one."""
    from importlib.machinery import PathFinder

    here = os.path.realpath(os.path.dirname(__file__))
    entries = [os.path.realpath(entry) for entry in sys.path]
    # Only later entries count, so that two copies of this file never load each other in a circle.
    later = entries[entries.index(here) :] if here in entries else entries
    earlier = set(entries[: len(entries) - len(later)]) | {here}
    spec = PathFinder.find_spec(__name__, [entry for entry in later if entry not in earlier])
    if spec is None or spec.loader is None:
        return
    from importlib.util import module_from_spec

    module = sys.modules[__name__] = module_from_spec(spec)
    spec.loader.exec_module(module)


def install(name_library: Callable[[], None] | None = None) -> None:
    """Patch MLX now or when it is imported, if it is to load boltmesh's library.

    It is if `MLX_MPI_LIBNAME` says so, or with `name_library`, which sets that variable and is
    called once the process is a rank.
    """
    if not (name_library or _named_library()):
        return
    _patch_imported(_PATCHED, name_library)
    if not any(type(finder).__name__ == "_MlxFinder" for finder in sys.meta_path):
        sys.meta_path.insert(0, _MlxFinder(name_library))


def _name_enabled_library() -> None:
    name = "libboltmesh_mpi" + (".dylib" if sys.platform == "darwin" else ".so")
    own = os.path.join(os.path.dirname(__file__), name)
    os.environ["MLX_MPI_LIBNAME"] = _named_library() or own


def _is_under_run() -> bool:
    """Whether boltmesh's launcher has brought its own hook. It may even want the real JACCL."""
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return any(os.path.isdir(os.path.join(folder, _LOADER)) for folder in folders)


def _input_as_given(prompt: object = "", /) -> str:
    """`input` without `readline`, which could make the line differ from the other ranks'."""
    # These two characters mark a prompt's colours for `readline`.
    print(str(prompt).replace("\x01", "").replace("\x02", ""), end="", flush=True)
    line = sys.stdin.readline()
    if not line:
        raise EOFError("EOF when reading a line")
    return str(line).rstrip("\n")


if __name__ == "sitecustomize":
    if os.environ.get("BOLTMESH_TERMINAL"):  # The launcher edits each line, for all ranks.
        vars(sys.modules["builtins"])["input"] = _input_as_given
    install()
    _run_shadowed()
elif _IS_ENABLED and not _is_under_run():
    install(_name_enabled_library)
