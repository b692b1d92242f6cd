"""`plan` against other people's configs, sizes and speeds. published.py says where they go."""

import re
import statistics

import pytest
from planner import ULTRAS, option, plan
from published import GLM_4_7, SAMPLES, config_path, sizes, speeds

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="BOLTMESH_SAMPLES names no folder")

# The config of each build whose name says how all of it is stored.
BUILDS = {
    r"DeepSeek-V3\.1-": "deepseek-ai--DeepSeek-V3",
    r"DeepSeek-V3\.2-4bit": "deepseek-ai--DeepSeek-V3.2",
    r"GLM-4\.5-Air": "zai-org--GLM-4.5-Air",
    r"GLM-4\.7-\d": GLM_4_7,
    r"GLM-5(\.1|-8bit.*)?$": "zai-org--GLM-5",
    r"Kimi-K2-Instruct": "moonshotai--Kimi-K2-Instruct",
    r"Kimi-K2(\.5|-Thinking)": "moonshotai--Kimi-K2.5",
    r"(?i).*llama": "meta-llama--Meta-Llama-3.1-70B",
    r"MiniMax(?!.*mxfp4)": "MiniMaxAI--MiniMax-M2.5",
    r"Qwen3-235B": "Qwen--Qwen3-235B-A22B",
    r"Qwen3-30B": "mlx-community--Qwen3-30B-A3B-4bit",
    r"Qwen3-Coder-480B.*4bit": "Qwen--Qwen3-Coder-480B-A35B-Instruct",
    r"Qwen3\.[56]-35B": "mlx-community--Qwen3.6-35B-A3B-4bit",
    r"Qwen3\.6-27B": "mlx-community--Qwen3.6-27B-4bit",
    r"gemma-4-26b": "mlx-community--gemma-4-26b-a4b-it-4bit",
    r"gemma-4-31b": "mlx-community--gemma-4-31b-it-4bit",
}


def test_every_config_is_read():
    configs = list((SAMPLES / "model_configs").glob("*.json"))
    assert configs
    for config in configs:
        assert plan(config, *ULTRAS, "--nodes", 4, "--bits", 4)["recommendation"], config


def test_sizes(tmp_path):
    checked = 0
    for name, listed in sizes().items():
        config = next((config for key, config in BUILDS.items() if re.match(key, name)), None)
        if not config:
            continue
        bits = re.search(r"(\d)bit|f(?:p)?(16)", name)
        flags = ["--bits", bits[1] or bits[2]] if bits else []
        flags += ["--group-size", 32] if "gs32" in name else []
        ours = plan(config_path(config, name, tmp_path), *ULTRAS, *flags)["weights_bytes"]
        if listed % 2**20:
            assert ours == pytest.approx(listed, rel=0.001), name
        else:
            # exo's source has these as from_gb(378) and the like, which multiplies by 1024**3, or
            # as thousands of KiB taken for MiB.
            readings = [listed, listed / 1.024, listed / 1.024**3]
            assert any(ours == pytest.approx(size, rel=0.01) for size in readings), name
        checked += 1
    assert checked >= 40


def test_speeds(tmp_path):
    """With the constants that ship, which were fitted to these figures."""
    errors, inside = [], 0
    for row in speeds(tmp_path):
        macs = ["--chip", ",".join(row["chips"]), "--memory", 512]
        if row["layers"]:
            macs[-1] = ",".join(["256", "64", "48"][: len(row["chips"])])
        job = [
            "--context",
            row["context"],
            "--fast-sync",
            "on" if row["fence"] == "fast" else "off",
        ]
        job += ["--bits", row["bits"]] if row["bits"] else []
        report = plan(row["config"], *macs, *job)
        rate = option(report, row["strategy"], len(row["chips"]))["decode_tok_s"]
        assert rate["high"] <= 2 * rate["low"]
        errors.append(abs(rate["mid"] / row["decode_tok_s"] - 1))
        inside += rate["low"] <= row["decode_tok_s"] <= rate["high"]
    assert statistics.median(errors) < 0.2
    assert inside >= 0.8 * len(errors)
