"""`plan` against a few published sizes and speeds. test_published.py checks all of them."""

import pytest
from planner import ULTRAS, option, plan
from published import CONFIGS, GLM_4_7, config_path, dense

MODELS = CONFIGS | {
    "GLM-4.7": GLM_4_7,
    "Llama-3.1-70B": dense("llama", 8192, 80, 28672, 64, 8, 128256),
    "Mixtral-8x7B": dense("mixtral", 4096, 32, 14336, 32, 8, 32000)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "Qwen2.5-32B": dense("qwen2", 5120, 64, 27648, 40, 8, 152064),
}

# Of mlx-community's GLM-4.7 and Llama-3.1-Nemotron-70B-Instruct-HF builds, as exo's model cards
# have them: exo-explore/exo at b5375f8c, resources/inference_model_cards.
SIZES = [
    ("GLM-4.7", ["--bits", 4], 198_556_925_568),
    ("GLM-4.7", ["--bits", 6], 286_737_579_648),
    ("GLM-4.7", ["--bits", 8, "--group-size", 32], 396_963_397_248),
    ("Llama-3.1-70B", ["--bits", 4], 39_688_355_840),
    ("Llama-3.1-70B", ["--bits", 8], 74_964_549_632),
    ("Llama-3.1-70B", [], 141_107_412_992),
]

# Tokens a second on M3 Ultras after a prompt of 1024, measured by guruswami-ai: mlx-benchmarks at
# 2e44a7c, results/*/benchmark-results.csv. The constants were fitted to these, among others, and
# take them for the slow fence's.
SPEEDS = [
    ("Meta-Llama-3.1-8B", 4, "single", 1, 119.14),
    ("Meta-Llama-3.1-8B", 8, "single", 1, 73.85),
    ("Mixtral-8x7B", 4, "single", 1, 69.09),
    ("Mixtral-8x7B", 4, "tensor", 2, 43.81),
    ("Mixtral-8x7B", 4, "pipeline", 4, 53.7),
    ("Qwen2.5-32B", 4, "single", 1, 31.43),
    ("Qwen2.5-32B", 4, "tensor", 2, 21.63),
    ("Qwen2.5-32B", 4, "pipeline", 2, 30.16),
    ("Qwen2.5-32B", 8, "tensor", 2, 17.04),
]


@pytest.mark.parametrize(("name", "flags", "published"), SIZES)
def test_size(name, flags, published, tmp_path):
    report = plan(config_path(MODELS[name], name, tmp_path), *ULTRAS, *flags)
    assert report["weights_bytes"] == pytest.approx(published, rel=0.001)


@pytest.mark.parametrize(("name", "bits", "split", "nodes", "published"), SPEEDS)
def test_speed(name, bits, split, nodes, published, tmp_path):
    flags = [*ULTRAS, "--nodes", nodes, "--bits", bits, "--context", 1024, "--fast-sync", "off"]
    report = plan(config_path(MODELS[name], name, tmp_path), *flags)
    rate = option(report, split, nodes)["decode_tok_s"]
    assert rate["low"] <= published <= rate["high"]
