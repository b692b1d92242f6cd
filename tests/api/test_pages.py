"""The docs. Every command in a code block is run, outside the checkout, unless it is listed here.

scripts/run_page.py says how examples are written. A page that names Macs runs on mock ones, in
network namespaces; any other has an `ssh` that reaches nothing.
"""

import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
from jobs import BUILD, COMMAND, ROOT, execute, free_port
from mocks import Macs, eventually
from run_page import Command, Page, shell

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The section that scripts/check-wheel.sh runs, since it needs the wheel.
INSTALLING = "Other ways to install"
INSTALL_COMMANDS = Page(PAGES["get-started.md"], INSTALLING).commands

# Commands that something else runs: the file, and its text that does so.
RUN_ELSEWHERE = {
    "pip install .": ("tests/api/conftest.py", '"--target", directory, ROOT'),
    "make test": (".ci/run", "make test"),
    "make demo": ("scripts/check-wheel.sh", "-m mlx_lm.generate"),
    "cargo test -p boltmesh-simulator": ("Makefile", "cargo test --workspace"),
    "cargo test -p boltmesh-simulator -- --ignored heavy_": (
        ".ci/run",
        "ignored --tests -- heavy_",
    ),
    "pytest tests/plan": ("Makefile", "-m pytest"),
    # With fewer jobs than the page's twelve.
    "boltmesh compare -n 2 ": ("tests/mlx/test_compare.py", '"compare", "--model"'),
}
# How the developers' commands begin that take minutes, or need files that are not in the project.
# Only the names in them are checked.
NOT_RUN = (
    "make bench ",
    "benchmarks/front.py ",
    "cargo build --release && scripts/cross.sh counts",
    "cargo run --release -p boltmesh-reduce --example kernels",
    "cargo run --release -p boltmesh-simulator --example seeds",
    "cargo install cargo-fuzz",
    "for target in $(cargo fuzz list)",
    "cargo build --release --bins --lib --example soak",
    "nice target/release/boltmesh run -n 2 -- target/release/examples/soak",
    "export RUSTC_BOOTSTRAP=1 RUSTFLAGS='-Zsanitizer=address",
    "cargo test --target x86_64-unknown-linux-gnu",
    "export BOLTMESH_SAMPLES=",
    "python tests/plan/published.py",
    "cargo run -p boltmesh-sizing --example evaluate",
)
# Patterns in commands, and what is run in their place.
CHANGES = {
    # Cargo would compile every dependency again. `make lint` checks the manifest.
    r"^cargo build --manifest-path examples/rust/Cargo.toml$": (
        "mkdir -p examples/rust/target/debug && rustc --edition 2024 examples/rust/src/main.rs "
        '--extern boltmesh="$BOLTMESH_BUILD/libboltmesh.rlib" -L "$BOLTMESH_BUILD/deps" '
        "-o examples/rust/target/debug/collectives"
    ),
    r"^boltmesh limits$": 'ssh studio-a "$BOLTMESH_BUILD/boltmesh" limits',
    r"--sizes 1K\.\.256M": "--sizes 1K..4K",
    r"examples/generate\.py$": r"\g<0> --max-tokens 8",
    r"mlx_lm\.chat .*": r"\g<0> <<<q",
}
# Commands whose output depends on the machine or the model. Only the form of its first line counts.
VARYING = r"boltmesh (bench -n|copy --hostfile|plan|status|trace|run .* --trace)"
# What mlx-lm's server and ours print last as they start.
IS_READY = r"Starting httpd|\npage: .*\n"
# Programs that tests build and run, from which a page may quote.
QUOTABLE = ("examples/rust/src/main.rs", "crates/sim/virtual-fabric/src/lib.rs")

MODELS = ("mlx-community/Qwen3-32B-4bit", "HuggingFaceTB/SmolLM2-135M-Instruct")
# The text model alone, so the page's sizes are a little larger.
KIMI = """{"model_type": "kimi_k25", "text_config": {"model_type": "kimi_k2", "vocab_size": 163840,
    "hidden_size": 7168, "num_hidden_layers": 61, "intermediate_size": 18432,
    "moe_intermediate_size": 2048, "n_routed_experts": 384, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "first_k_dense_replace": 1, "num_attention_heads": 64,
    "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128}}"""
SCRIPT = """import mlx.core as mx
size = mx.distributed.init(backend="jaccl", strict=True).size()
assert size > 1 and mx.distributed.sum_scatter(mx.ones(size)).tolist() == [size]
open("script-ran", "w").close()
"""
SLOW_RANK = """import time, mlx.core as mx
if mx.distributed.init().rank() == 2:
    time.sleep(600)
mx.eval(mx.distributed.all_sum(1))
"""


def is_run(command):
    is_excepted = command.text.startswith((*RUN_ELSEWHERE, *NOT_RUN))
    return not is_excepted and command not in INSTALL_COMMANDS


def pages_to_run():
    for name, path in PAGES.items():
        texts = [command.text for command in Page(path).commands if is_run(command)]
        if texts:
            names_macs = re.search(r"hosts\.json|studio-", "\n".join(texts))
            yield pytest.param(name, marks=[pytest.mark.root] if names_macs else [])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model that splits over 2, 3 or 4 ranks."""
    import tiny_model

    directory = tmp_path_factory.mktemp("model")
    tiny_model.write(directory, heads=12)
    return directory


def cache_models(model, home):
    for name in MODELS:
        folder = home / ".cache/huggingface/hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(model, folder / "snapshots" / ("0" * 40))
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text("0" * 40)


@contextmanager
def cluster(folder, page, model):
    """The page's Macs in a mesh, with the models in their caches, and hosts.json."""
    if os.geteuid() != 0 or not shutil.which("ip") or not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("needs root, iproute2 and sshd")
    names = [f"studio-{letter}" for letter in ("abcd" if page == "get-started.md" else "ab")]
    with Macs(folder, names, sshd=True) as macs:
        macs.mesh()
        macs.report("discover", "--output-hostfile=hosts.json")
        # That page shows how a model gets to the other Macs.
        for name in names[:1] if page == "run.md" else names:
            cache_models(model, macs.root(name) / "home")
        with macs.virtual_cables() as device:
            if page in ("README.md", "get-started.md"):
                (folder / "hosts.json").unlink()
            for name in names:
                with (macs.root(name) / "home/.zshenv").open("a") as profile:
                    profile.write("\nexport HF_HUB_OFFLINE=1\n")
            yield macs
        assert page == "troubleshooting.md" or device["breaches"] == []


@contextmanager
def scene(command, macs, bash):
    """What the page's words say is so while a command runs."""
    folder = macs.folder
    if command.text == "boltmesh check edited.json":
        good = (folder / "hosts.json").read_text()
        (folder / "edited.json").write_text(good.replace('3",null,"rdma_en4', '3",null,"rdma_en3'))
    if command.text == "boltmesh status" and not command.shown[0].startswith("server"):
        bash.run(f"boltmesh run -n 3 -- python -c {shlex.quote(SLOW_RANK)} >/dev/null 2>&1 &")
        eventually("the job", lambda: bash.run("boltmesh status")[0] == 0)
    if any("with no IPv4 address" in line for line in command.shown):
        macs.set_up()
        macs.reboot("studio-b")
    is_faulty = "error: RDMA is disabled on studio-c" in command.shown
    if is_faulty:
        with macs.edit("studio-b") as state:
            state["sleep"] = 10
        with macs.edit("studio-c") as state:
            state["rdma"] = False
    yield
    if is_faulty:
        with macs.edit("studio-c") as state:
            state["rdma"] = True
    if "script.py" in command.text:
        # mlx.launch ends with 0 whatever its ranks did.
        (folder / "script-ran").unlink()


def serve(text, bash, log):
    """Leaves a server running, and returns what it printed until it was ready or had ended."""

    def has_ended():
        return bash.run("kill -0 $!")[0]

    log.touch()
    bash.run(f"{text} >{log.name} 2>&1 &")
    eventually("the server", lambda: re.search(IS_READY, log.read_text()) or has_ended())
    return has_ended(), log.read_text()


def form(text):
    """The first line, without its figures."""
    return re.sub(r"\d[\d.]*( [KMG]i?B| B)?", "#", text.partition("\n")[0])


def run(command, macs, bash):
    text = command.text
    for pattern, replacement in CHANGES.items():
        text = re.sub(pattern, replacement, text)
    with scene(command, macs, bash):
        is_server = re.search(r"mlx_lm\.server|^boltmesh serve (?!.*--dry-run)", text)
        status, output = serve(text, bash, macs.folder / "log") if is_server else bash.run(text)
        if status == 0 and command.shown and re.match(VARYING, text):
            command, output = Command(text, [form(command.shown[0])]), form(output)
        command.check(status, output)


@pytest.mark.parametrize("name", list(pages_to_run()))
def test_the_examples_run_as_shown(name, tiny, tmp_path, request, monkeypatch):
    page = Page(PAGES[name])
    for directory in (os.path.dirname(sys.executable), BUILD):
        monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    if name in ("apis.md", "run.md"):
        request.getfixturevalue("installed")
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=lambda *_: ["target"])
    for folder in ("scripts", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "script.py").write_text(SCRIPT)
    shutil.copytree(tiny, tmp_path / "my-model")
    (tmp_path / "Kimi-K2.5").mkdir()
    (tmp_path / "Kimi-K2.5/config.json").write_text(KIMI)
    page.write_files(tmp_path)
    with ExitStack() as stack:
        if request.node.get_closest_marker("root"):
            macs = stack.enter_context(cluster(tmp_path, name, tiny))
            home = macs.root("studio-a") / "home"
        else:
            macs, home = stack.enter_context(Macs(tmp_path, [])), tmp_path / "home"
            cache_models(tiny, home)
        monkeypatch.setenv("RUSTUP_HOME", os.getenv("RUSTUP_HOME", os.path.expanduser("~/.rustup")))
        for variable in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
            monkeypatch.delenv(variable, raising=False)
        variables = {"HOME": home, "BOLTMESH_BUILD": BUILD, "PORT": free_port()}
        words = [f"{key}={value}" for key, value in (variables | {"HF_HUB_OFFLINE": 1}).items()]
        bash = stack.enter_context(shell(tmp_path, macs.command(*words, "bash")))
        stack.callback(bash.run, "kill $(jobs -p); wait")
        for command in filter(is_run, page.commands):
            run(command, macs, bash)


def test_the_exceptions_are_current():
    texts = [command.text for path in PAGES.values() for command in Page(path).commands]
    for start in (*RUN_ELSEWHERE, *NOT_RUN):
        assert any(text.startswith(start) for text in texts), f"no page has `{start}`"
    for pattern in CHANGES:
        assert any(re.search(pattern, text) for text in texts), f"no page has `{pattern}`"
    install = ("scripts/check-wheel.sh", f'/docs/get-started.md" \\\n    "{INSTALLING}"')
    for file, text in (*RUN_ELSEWHERE.values(), install):
        assert text in (ROOT / file).read_text(), f"{file} has lost `{text}`"


@cache
def rust_source():
    return "\n".join(path.read_text() for path in ROOT.glob("crates/**/*.rs"))


@cache
def phrases():
    """The fixed parts of the source's strings that are long enough to identify a message."""
    joined = re.sub(r"\\\n *", "", rust_source())
    return {part for part in re.split(r'\{[^{}\n]*\}|\\n|["\n]', joined) if len(part) >= 15}


@pytest.mark.parametrize("name", PAGES)
def test_other_blocks_quote_the_source(name):
    programs = "".join((ROOT / file).read_text().replace("//! ", "") for file in QUOTABLE)
    for language, body in Page(PAGES[name]).quotations:
        if language != "text":
            assert body in programs, f"nothing runs this block:\n{body}"
            continue
        for line in re.findall(r"^\S.*|(?<=^  next: ).*", body, re.M):
            assert any(phrase in line for phrase in phrases()), f"no message is like {line!r}"


@cache
def help_of(command):
    shown = execute([COMMAND, command, "--help"])
    assert shown.status == 0, shown.err
    return shown.out


def missing_names(text):
    """The flags, packages, targets, tests and files that a command names, and the project lacks."""
    if found := re.match(r"boltmesh ([a-z][a-z-]+)(.*?)( -- |$)", text):
        flags = re.findall(r" (--?[a-z][a-z-]*)", found[2])
        yield from (flag for flag in flags if not re.search(f" {flag}\\b", help_of(found[1])))
    if found := re.match(r"make (\w+)", text):
        yield from [] if f"\n{found[1]}:" in (ROOT / "Makefile").read_text() else [found[1]]
    if text.startswith("cargo "):
        manifests = [*ROOT.glob("crates/*/Cargo.toml"), *ROOT.glob("crates/*/*/Cargo.toml")]
        for name in re.findall(r" -p (\S+)", text):
            is_known = any(f'name = "{name}"' in path.read_text() for path in manifests)
            yield from [] if is_known else [name]
        places = {"--test": "tests/{}*", "--example": "examples/{}*"}
        for flag, name in re.findall(r" (--test|--example) (\S+)", text):
            yield from [] if any(ROOT.glob(f"crates/**/{places[flag].format(name)}")) else [name]
        tests = re.findall(r"--ignored (\w+)", text)
        yield from (name for name in tests if f"fn {name}" not in rust_source())
    paths = re.findall(r"(?<!\S)(?:\.ci|\.github|benchmarks|crates|scripts|tests)/[\w./-]+", text)
    yield from (path for path in paths if not (ROOT / path).exists())


@pytest.mark.parametrize("name", PAGES)
def test_commands_that_are_not_run_name_what_exists(name):
    page = Page(PAGES[name])
    texts = [command.text for command in page.commands if not is_run(command)]
    texts += [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", page.prose)]
    assert [(text, missing) for text in texts for missing in missing_names(text)] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", Page(path).prose, re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    for path in (*PAGES.values(), ROOT / "ARCHITECTURE.md"):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", Page(path).prose):
            target = path.parent / file if file else path
            assert target.exists(), f"{path.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{path.name} links to {file}#{anchor}"
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if name != "README.md" and f"(docs/{name}" not in readme] == []
