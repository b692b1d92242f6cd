"""Lists what a program can rely on in a build: one flag, variable, symbol or JSON key a line.

    python tests/release/surface.py CHECKOUT > tests/release/surfaces/COMMIT.txt

CHECKOUT holds the release's source, and BOLTMESH_BUILD names its build.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    tests = Path(__file__).resolve().parents[1]
    sys.path += [str(tests / name) for name in ("macs", "mlx", "serve")]

from jobs import BUILD, COMMAND, LIBRARY, execute, run_command, started, wait_for
from mocks import Macs
from servers import kill, serving

C_LIBRARY = BUILD / f"libboltmesh{LIBRARY.suffix}"
PYTHON_API = """
import inspect, boltmesh
def show(name, thing):
    print("python", name)
    if inspect.isfunction(thing):
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            place = "keyword" if each.kind == each.KEYWORD_ONLY else place
            default = "" if each.default is each.empty else f"={each.default!r}"
            print("python", name, place, each.name + default)
for name in boltmesh.__all__:
    show(name, thing := getattr(boltmesh, name))
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        if not member.startswith("_"):
            show(f"{name}.{member}", value)
"""
SUMS = """
import sys, mlx.core as mx
for _ in range(3):
    mx.eval(mx.distributed.all_sum(mx.ones(8)))
if sys.argv[1:] and mx.distributed.init().rank() == 0:
    sys.stdin.read()
mx.eval(mx.distributed.all_sum(1))
"""


def output(*words, env=None):
    done = execute(words, env)
    assert done.status == 0, done.err
    return done.out


def flags(_checkout):
    for command in re.findall(r"^  ([a-z][a-z-]+)  ", output(COMMAND, "--help"), re.M):
        yield f"command {command}"
        shown = "" if command == "help" else output(COMMAND, command, "-h")
        options = re.findall(r"^ +(?:(-\w),? ?)?(--[\w-]+)?(.*(?:\n {10}.*)*)", shown, re.M)
        for short, long, text in options:
            yield from (f"flag {command} {flag}" for flag in (short, long) if flag)
            # `reports` uses each strategy, since the help need not list them.
            if (
                long
                and long != "--strategies"
                and (values := re.search(r"\[possible values: ([^]]*)", text))
            ):
                yield from (f"flag {command} {long} {value}" for value in values[1].split(", "))


def variables(checkout):
    """Those that the manual names and the build reads."""
    manual = "".join(page.read_text() for page in checkout.glob("docs/**/*.md"))
    built = b"".join(
        path.read_bytes() for path in (COMMAND, *BUILD.glob(f"libbolt*{LIBRARY.suffix}"))
    )
    header = (checkout / "crates/boltmesh-c/include/boltmesh.h").read_text()
    for name in set(re.findall(r"\b(?:BOLTMESH|MLX|JACCL)_[A-Z_]*[A-Z]\b", manual)):
        if name.encode() in built and f"#define {name}" not in header:
            yield f"variable {name}"


def symbols(_checkout):
    exported = ["-gU"] if sys.platform == "darwin" else ["-D", "--defined-only"]
    for library in (C_LIBRARY, LIBRARY):
        for line in output("nm", *exported, library).splitlines():
            yield f"symbol {library.stem} {line.split()[-1].removeprefix('_')}"


def header(checkout):
    text = re.sub("//.*", "", (checkout / "crates/boltmesh-c/include/boltmesh.h").read_text())
    yield from (f"c {line}" for line in re.findall(r"^#define \w+ .+", text, re.M))
    for declaration in re.findall(r"^\w[^;{#]*boltmesh_[^;]*;", text, re.M):
        yield f"c {' '.join(declaration.split())}"


def python(checkout):
    env = {"PYTHONPATH": str(checkout / "python")}
    return output(sys.executable, "-c", PYTHON_API, env=env).splitlines()


def paths(value, path=""):
    """Each key, and the type of each value that is not null."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from paths(inner, f"{path}[]")
    elif value is not None:
        yield f"{path} {({str: 'string', bool: 'boolean'}).get(type(value), 'number')}"


def reports(folder):
    """The JSON of every command that prints some, from jobs that fill in its lists."""
    import tiny_model

    def report(*words):
        done = execute([COMMAND, *words, "--json"])
        assert done.out, done.err
        return words[0], json.loads(done.out)

    model, virtual = folder / "model", ["-n2", "--link=virtual"]
    model.mkdir()
    tiny_model.write(model)
    yield report("bench", *virtual, "--sizes=1K")
    yield report("bench", "-n2", "--decode", "--hidden=64", "--layers=1", "--tokens=2")
    yield report("bench", "--simulate", "-n4", "--topology=ring", "--sizes=16K")
    yield report("cabling", "--nodes=3", "--ports=2")
    yield report("copy", "-n2", model, folder / "copy-{rank}")
    yield report("copy", "-n2", folder / "missing", folder / "copy-{rank}")
    yield report("limits", *virtual, "--device-settings=max_message=32768")
    plan = ["plan", "--model", model / "config.json", "-n2", "--chip=m3-ultra", "--memory=96"]
    yield report(*plan)
    yield report(*plan, "--context=1000000")  # Longer than the model's, which gets a note.
    sweep = ["--model", model, "--output", folder / "sweep", "--python", sys.executable]
    sweep.append("--strategies=single,tensor,pipeline")
    yield report("compare", "-n2", *sweep, "--prompt-tokens=9", "--tokens=3", "--repeats=1")

    recording = [f"--trace={folder}/trace", f"--device-report={folder}/device.json"]
    output(*run_command(2, [sys.executable, "-c", SUMS], options=recording))
    yield report("trace", folder / "trace")
    yield "device-report", json.loads((folder / "device.json").read_text())

    def waiting():
        jobs = (found := report("status"))[1]["jobs"]
        jobs[:] = [each for each in jobs if each["pid"] == job.pid]
        ranks = [rank for each in jobs for rank in each["ranks"]]
        return any(rank["waiting"] and rank["recent"] for rank in ranks) and found

    held = run_command(2, [sys.executable, "-c", SUMS, "hold"])
    with started(held, stdin=subprocess.PIPE) as job:
        yield wait_for(waiting, job)

    (folder / "server").mkdir()
    with serving(folder / "server", model, *virtual, "--timeout=120") as server:
        kill(server.pids()[1])
        server.ready(restarts=1)
        yield "health", server.health_when(lambda it: it["cables"][0]["working"])
        shown = execute([COMMAND, "status", "--json"], {"HOME": str(server.folder)})
        yield "status", json.loads(shown.out)

    (folder / "macs").mkdir()
    with Macs(folder / "macs", ["a", "b", "c"]) as macs:
        macs.plug("a", "b")
        macs.plug("b", "c")
        yield "discover", macs.report("discover")
        yield "discover", macs.report("discover", "--auto-setup", "--output-hostfile=hosts.json")
        with macs.edit("b") as state:
            state["sleep"] = 10
        yield "doctor", macs.report("doctor", "--hostfile", "hosts.json")
        yield report("check", macs.folder / "hosts.json")
    (folder / "broken.json").write_text("[[null,")
    yield report("check", folder / "broken.json")


def keys(_checkout):
    with tempfile.TemporaryDirectory() as folder:
        for command, report in reports(Path(folder)):
            yield from (f"json {command} {path}" for path in paths(report))


PARTS = (flags, variables, symbols, header, python, keys)


def surface(checkout):
    return {line for part in PARTS for line in part(checkout)}


if __name__ == "__main__":
    print(*sorted(surface(Path(sys.argv[1]).resolve())), sep="\n")
