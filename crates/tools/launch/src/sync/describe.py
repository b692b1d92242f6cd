"""Prints the version of this Python, and then its packages as requirements, one on each line.

A package that came from a file or a folder, which other Macs cannot fetch, is only a comment.
"""

import sys

sys.path[:] = filter(None, sys.path)  # With `-c`, the working directory would count.

import json  # noqa: E402
import re  # noqa: E402
from importlib.metadata import Distribution, distributions  # noqa: E402

NOT_NEEDED = ("boltmesh", "pip", "uv")


def requirement(name: str, package: Distribution) -> str:
    origin = json.loads(package.read_text("direct_url.json") or "null")
    # conda records the folder in which a package was built.
    if origin is None or (package.read_text("INSTALLER") or "").strip() == "conda":
        return f"{name}=={package.version}"
    url, vcs = origin["url"], origin.get("vcs_info")
    if url.startswith("file:"):
        return f"# {name}"
    if vcs:
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return f"{name} @ {url}"


def main() -> None:
    lines: dict[str, str] = {}
    for package in distributions():
        name = re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()
        if name and name not in NOT_NEEDED:
            lines.setdefault(name, requirement(name, package))  # The first is the one imported.
    print("{}.{}".format(*sys.version_info), *sorted(lines.values()), sep="\n")


main()
