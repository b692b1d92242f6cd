"""A rank of `boltmesh enable` or `disable`: changes the environment of the Python that runs it.

The launcher has brought the import hook, the loader and the library. They are copied, so that the
environment needs neither boltmesh nor the launcher's files later.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

PACKAGE = "_boltmesh_enabled"
FORMAT = 1
SITE = Path(sysconfig.get_path("purelib"))
SWITCH, FILES, DRAFT = SITE / "boltmesh-enable.pth", SITE / PACKAGE, SITE / f"{PACKAGE}.new"


def sources() -> dict[str, bytes]:
    """The contents of the package's files, by their paths in it."""
    carried = Path(os.environ["MLX_IBV_DEVICES"]).parent
    library = Path(os.environ["MLX_MPI_LIBNAME"])
    paths = {"__init__.py": carried / "sitecustomize.py", library.name: library}
    paths.update({str(path.relative_to(carried)): path for path in carried.glob("*/*.py")})
    return {name: paths[name].read_bytes() for name in sorted(paths)}


def remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def disable() -> bool:
    existed = any(path.exists() for path in (SWITCH, FILES, DRAFT))
    if SWITCH.exists():  # First, since every Python would complain of it without the package.
        SWITCH.unlink()
    remove(FILES)
    remove(DRAFT)
    return existed


def enable(version: str) -> bool:
    files = sources()
    build = f"{version}+{hashlib.sha256(b''.join(files.values())).hexdigest()[:12]}"
    # `boltmesh doctor` reads the build from the end of the first line.
    switch = f"# Remove with boltmesh disable. Format {FORMAT}, build {build}\nimport {PACKAGE}\n"
    wanted = {SWITCH: switch.encode(), **{FILES / name: data for name, data in files.items()}}
    if all(path.is_file() and path.read_bytes() == data for path, data in wanted.items()):
        return False
    remove(DRAFT)
    try:
        for name, data in {**files, SWITCH.name: switch.encode()}.items():
            (DRAFT / name).parent.mkdir(parents=True, exist_ok=True)
            (DRAFT / name).write_bytes(data)
        SWITCH.unlink(missing_ok=True)
        remove(FILES)
        DRAFT.rename(FILES)
        (FILES / SWITCH.name).rename(SWITCH)
    finally:
        remove(DRAFT)
    return True


def main() -> None:
    request = json.loads(sys.argv[1])
    report = {"rank": int(os.environ["MLX_RANK"]), "folder": str(SITE), "changed": False}
    report["has_mlx"] = find_spec("mlx") is not None
    try:
        if request["enable"] or SITE.exists():
            # Several ranks may share the environment. The lock ends with the process.
            fcntl.flock(os.open(SITE, os.O_RDONLY), fcntl.LOCK_EX)
            report["changed"] = enable(request["version"]) if request["enable"] else disable()
    except OSError as error:
        report["error"] = error.strerror or str(error)
    print("boltmesh-report", json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
