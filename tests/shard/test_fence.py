"""MLX's fence is fast for decode steps, and slow for all else that a real program evaluates."""

import base64
import json
import shutil
import sys
from pathlib import Path

import pytest
from jobs import execute, free_port, run_command, started, wait_for
from PIL import Image
from test_server import ask, post

SPY = Path(__file__).with_name("programs") / "fence_spy"
DECODE = "the fast fence is on for decode steps only"


@pytest.fixture
def model(checkpoint):
    return checkpoint("llama", num_hidden_layers=2)


@pytest.fixture
def spied(tmp_path):
    """The command that runs a Python program on two ranks, with the spy."""
    spy = [f"--env=PYTHONPATH={SPY}:{Path(__file__).parent}", f"--env=FENCE_LOGS={tmp_path}"]
    return lambda *words, options=(): run_command(
        2, [sys.executable, *words], options=[*spy, *options]
    )


def evaluations(folder):
    """Each rank's list of the fence and what was evaluated: `loading`, `image` or BATCHxTOKENS."""
    ranks = [(folder / str(rank)).read_text().splitlines() for rank in range(2)]
    return [[(int(line[0]), line[2:]) for line in lines] for lines in ranks]


def test_generate_is_fast_for_steps_of_up_to_eight_tokens(model, spied, tmp_path):
    prompt = ["--prompt", "x" * 27, "--ignore-chat-template", "--prefill-step-size", 9]
    job = execute(spied("-m", "mlx_lm.generate", "--model", model, "--max-tokens", 3, *prompt))
    assert job.status == 0 and job.err.splitlines()[0].endswith(DECODE), job.err
    for rank in evaluations(tmp_path):
        loading = rank.count((0, "loading"))
        assert loading > 0
        assert rank[loading:] == [(0, "1x9"), (0, "1x9"), (1, "1x8"), *[(1, "1x1")] * 4]


@pytest.mark.heavy
def test_a_draft_is_fast_and_its_long_check_is_slow(model, spied, tmp_path):
    draft = ["--draft-model", model, "--num-draft-tokens", 8, "--max-tokens", 18]
    job = execute(spied("-m", "mlx_lm.generate", "--model", model, "--prompt", "Hello", *draft))
    assert job.status == 0, job.err
    for rank in evaluations(tmp_path):
        assert {(0, "loading"), (1, "1x1"), (0, "1x9")} <= set(rank)
        assert {what for fence, what in rank if fence} == {"1x1", "1x2"}


def test_a_prompt_that_is_still_lazy_is_not_evaluated_with_the_next_token(model, spied, tmp_path):
    script = """
import sys, mlx.core as mx, mlx_lm
from mlx_lm.models.cache import make_prompt_cache
model, _ = mlx_lm.utils.sharded_load(sys.argv[1])
cache, tokens = make_prompt_cache(model), mx.arange(20)[None]
for _ in range(3):
    tokens = model(tokens, cache=cache)[:, -1:].argmax(-1)
mx.eval(tokens)
"""
    job = execute(spied("-c", script, model))
    assert job.status == 0, job.err
    for rank in evaluations(tmp_path):
        assert set(rank) == {(0, "loading"), (0, "1x20"), (1, "1x1")}


def with_vision(checkpoint, folder):
    """A model that takes images, with a tokenizer and a template that know of them."""
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    outer = dict(vision_config=vision, image_token_id=257, out_hidden_size=128)
    outer |= dict(projector_hidden_size=32, audio_config=dict(out_hidden_size="=hidden_size"))
    shutil.copytree(checkpoint("muse_spark", num_hidden_layers=2, _outer=outer), folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, (end,) = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    vocabulary["<|patch|>"] = vocabulary.pop("<257>")
    tokenizer["added_tokens"].append(end | {"id": 257, "content": "<|patch|>"})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("<|patch|>")
    return folder


def test_the_server_is_slow_for_prompts_models_and_images_that_come_between_tokens(
    model, checkpoint, spied, tmp_path
):
    port, other = free_port(), with_vision(checkpoint, tmp_path / "vision")
    Image.new("RGB", (28, 28)).save(tmp_path / "image.png")
    url = (
        "data:image/png;base64," + base64.b64encode((tmp_path / "image.png").read_bytes()).decode()
    )
    server = ["-m", "mlx_lm.server", "--model", model, "--port", port, "--prefill-step-size", 12]
    with started(spied(*server, "--log-level", "ERROR")) as job:
        wait_for(lambda: ask(port, "Hi"), job)
        endless = {"max_tokens": 10**8, "logit_bias": {64: 100.0}, "stream": True}
        with post(port, "Go", **endless) as stream:
            while not stream.readline().startswith(b"data: "):
                pass
            assert "choices" in ask(port, "y" * 25)
        assert "choices" in ask(port, "Hi", model=str(other))
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
        path = "/v1/chat/completions"
        assert "choices" in ask(port, "", path=path, model=str(other), messages=messages)
    for rank in evaluations(tmp_path):
        for fence, what in rank:
            assert fence == ("x" in what and int(what.partition("x")[2]) <= 8), (fence, what)
        steps = [what for _, what in rank]
        # The first request went on decoding between the two steps of the second's prompt.
        at = steps.index("1x12")
        assert steps[at - 1 : at + 3] == ["1x1", "1x12", "1x1", "1x12"]
        assert "2x1" in steps[at:] and "loading" in steps[at:]
        assert steps[steps.index("image") - 1] == steps[-1] == "1x1"


# Loads a model under each condition, in one job, and prints the fence after a decode step.
CONDITIONS = """
import json, os, sys, mlx.core as mx, mlx_lm
world, version = mx.distributed.init(), mx.__version__
for folder, kind, asked, old_rank in json.loads(sys.argv[1]):
    os.environ["BOLTMESH_FAST_SYNC"] = asked or os.environ.get("BOLTMESH_FAST_SYNC", "")
    os.environ["BOLTMESH_SPLIT"] = kind
    mx.__version__ = "0.32.4" if world.rank() == old_rank else version
    model, _ = mlx_lm.utils.sharded_load(folder)
    mx.eval(model(mx.array([[1]])))
    if world.rank() == 1:
        print(mx.config.get("MLX_METAL_FAST_SYNCH", 0))
"""


def fences(conditions, link="virtual", options=()):
    """For each condition, the fence of a decode step and what the job says of it. Also stderr."""
    program = [sys.executable, "-c", CONDITIONS, json.dumps(conditions, default=str)]
    job = execute(run_command(2, program, link, options))
    assert job.status == 0, job.err
    lines = [line for line in job.err.splitlines() if "; the fast fence is " in line]
    said = [line.rpartition("; the fast fence is ")[2] for line in lines]
    return list(zip(map(int, job.out.split()), said, strict=True)), job.err


def test_decode_is_the_default_only_for_a_tensor_split_of_a_model_not_known_to_hang(
    model, checkpoint
):
    gpt_oss, nemotron = checkpoint("gpt_oss", num_hidden_layers=2), checkpoint("nemotron_h")
    decode = (1, "on for decode steps only")
    cases = [
        ((model, "tensor", "", 1), (0, "off")),
        ((model, "tensor", "", None), decode),
        ((gpt_oss, "tensor", "", None), (0, "off, as gpt_oss is reported to hang with it")),
        ((nemotron, "tensor", "", None), (0, "off, as nemotron_h is reported to hang with it")),
        ((model, "pipeline", "", None), (0, "off")),
        ((model, "stock", "", None), (0, "off")),
        ((gpt_oss, "tensor", "decode", None), decode),
        ((model, "pipeline", "decode", None), decode),
        ((model, "stock", "decode", None), decode),
    ]
    found, err = fences([condition for condition, _ in cases])
    assert found == [expected for _, expected in cases]
    assert err.count("MLX before 0.32.5") == err.count("20 tokens a second instead of 35") == 1


@pytest.mark.parametrize(
    ("link", "options", "expected"),
    [
        ("shm", [], (0, "off")),
        pytest.param("shm", ["--fast-sync=on"], (1, "always on"), marks=pytest.mark.heavy),
        pytest.param("virtual", ["--fast-sync=off"], (0, "off"), marks=pytest.mark.heavy),
        ("virtual", ["--env=MLX_METAL_FAST_SYNCH=0"], (0, "off, as MLX_METAL_FAST_SYNCH says")),
    ],
)
def test_the_link_the_flag_and_the_users_variable_decide(model, link, options, expected):
    assert fences([(model, "tensor", "", None)], link, options)[0] == [expected]
