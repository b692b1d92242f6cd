"""`plan` against the loader: what real ranks hold, and what the loader chooses for large Macs."""

import json
import sys
from pathlib import Path

import pytest
from jobs import execute, run_command
from planner import REPOSITORY, ULTRAS, option, plan

mx = pytest.importorskip("mlx.core")
pytest.importorskip("mlx_lm")
sys.path.append(str(REPOSITORY / "python"))

import architectures  # noqa: E402
import checkpoints  # noqa: E402
from mlx_lm import utils  # noqa: E402
from published import GLM_4_7, dense  # noqa: E402
from test_against_mlx_lm import FAMILIES, build  # noqa: E402

from boltmesh.shard import fence, machines, shares  # noqa: E402
from boltmesh.shard.placement import Contents  # noqa: E402
from boltmesh.shard.survey import Survey  # noqa: E402

# Biases and small norms, which `plan` leaves out or keeps whole, are about 1% of a tiny model.
TOLERANCE = 0.02
FOUR_BITS = {"bits": 4, "group_size": 32}
# Over the size at which an embedding or a head is split.
LARGE_VOCABULARY = 44_000
MODELS = {
    "grouped": ("llama", {}),
    "large-head": ("qwen3", {"vocab_size": LARGE_VOCABULARY, "tie_word_embeddings": False}),
    "large-tied": ("qwen3", {"vocab_size": LARGE_VOCABULARY, "tie_word_embeddings": True}),
    "latent": ("deepseek_v3", {}),
    "linear": ("qwen3_next", {}),
    "quantised": ("qwen3_moe", {"quantize": FOUR_BITS}),
}
# The loader leaves the first two to mlx-lm's own pipeline, and refuses the third.
NOT_OUR_PIPELINE = {"deepseek_v41", "kimi_k3", "iquestloopcoder"}
RANK = [sys.executable, Path(__file__).with_name("held.py")]


def weights(choice):
    return [share["weights_bytes"] for share in choice["shares"]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for label, (name, settings) in MODELS.items():
        file = checkpoints.write(root / label, name, **settings) / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": "float32"}))
    return [root / label for label in MODELS]


@pytest.mark.parametrize(
    ("split", "bandwidths"),
    [("tensor", [1, 1, 1]), ("tensor", [3, 1]), ("pipeline", [1, 1, 1]), ("2x2", [1, 1, 1, 1])],
)
def test_real_ranks_hold_the_planned_bytes(folders, split, bandwidths):
    size = len(bandwidths)
    macs = ["--memory", 512, "--chip", ",".join(f"custom:{100 * b}:9" for b in bandwidths)]
    choices = {str(folder): option(plan(folder, *macs), split, size) for folder in folders}
    [given] = {",".join(map(str, choice["run_shares"] or [])) for choice in choices.values()}
    options = ["--split", split, *(["--shares", given] if given else [])]
    job = execute(run_command(size, [*RANK, *folders], "shm", options), {"HF_HUB_OFFLINE": "1"})
    assert job.status == 0, job.err
    lines = sorted(map(json.loads, job.out.splitlines()))
    for folder, choice in choices.items():
        held = [count for name, _, count in lines if name == folder]
        assert weights(choice) == pytest.approx(held, rel=TOLERANCE), folder


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() & set(architectures.NAMES)))
def test_each_architecture_is_cut_as_the_loader_cuts_it(name, tmp_path):
    # Gemma 3's classes make a head even if it is tied, and drop it when they load a checkpoint.
    untied = {"tie_word_embeddings": False} if name.startswith("gemma3") else {}
    config = architectures.config(name, dtype="float32", **untied)
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = plan(tmp_path, *ULTRAS, "--nodes", 3)
    switches = fence.choose(config, is_tensor_over_cables=True).switches
    assert option(report, "tensor", 3)["fast_sync"] == ("decode" if switches else "off")
    contents = Contents(Survey(build(config)), 4096)
    macs = [machines.Machine("mac", 384 << 30, 819)] * 3
    for split, width in ("tensor", 3), ("pipeline", 1):
        if split == "pipeline" and name in NOT_OUR_PIPELINE:
            assert option(report, split, 3)["valid"] == (name != "iquestloopcoder")
            continue
        held = [need.weights for need in shares.choose(contents, macs, width, None).needs()]
        planned = weights(option(report, split, 3))
        assert sorted(planned) == pytest.approx(sorted(held), rel=TOLERANCE), split


@pytest.mark.parametrize(
    ("config", "chips", "memories"),
    [
        (
            dense("qwen2", 8192, 80, 28672, 64, 8, 152064, head_dim=128),
            ["M4 Max", "M4 Pro"],
            [48, 24],
        ),
        (GLM_4_7, ["M3 Ultra", "M4 Pro", "M4 Max", "M5 Ultra"], [96, 64, 128, 96]),
    ],
)
def test_unequal_macs_need_what_the_loader_finds(config, chips, memories, tmp_path):
    """No array of these models is ever evaluated."""
    config = architectures.config(config["model_type"], **config)
    model = build(config)
    model.set_dtype(mx.bfloat16)
    model, config = utils.quantize_model(model, config, 64, 4)
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = plan(tmp_path, "--chip", ",".join(chips), "--memory", ",".join(map(str, memories)))
    macs = [
        machines.Machine("mac", mac["wired_limit_bytes"], machines.BANDWIDTH[chip])
        for chip, mac in zip(chips, report["macs"], strict=True)
    ]
    survey = Survey(model)
    choices = [o for o in report["options"] + report["grids"] if o["nodes"] == len(macs)]
    for choice in choices:
        contents = Contents(survey, choice["run_context"] or 4096)
        width = choice["nodes"] // choice["stages"]
        placement = shares.choose(contents, macs, width, choice["run_shares"])
        assert choice["fits"] and choice["uneven"] and shares.excess(placement, macs) == 0
        for share, need in zip(choice["shares"], placement.needs(), strict=True):
            spare = max(share["kv_cache_bytes"], share["loading_bytes"])
            planned = (share["weights_bytes"], spare)
            assert planned == pytest.approx((need.weights, need.spare), rel=0.005), choice["split"]
