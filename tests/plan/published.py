"""Published sizes and speeds, matched with configs.

The figures are other people's, and only a few are in this repository: test_cited.py's, and Apple's
in boltmesh-sizing's `evaluate` example. BOLTMESH_SAMPLES names a folder with `measurements.csv`,
and with `model_configs/` holding hub configs and `exo-model-sizes.csv`.

    python tests/plan/published.py FOLDER > FOLDER/rows.json

writes the input of boltmesh-sizing's `evaluate` example, and puts some configs in FOLDER.
"""

import csv
import json
import os
import re
import sys
from pathlib import Path

SAMPLES = Path(os.environ.get("BOLTMESH_SAMPLES", "samples"))
STRATEGIES = {"single": "single", "TP": "tensor", "PP": "pipeline"}
# For a speed published without its prompt's length.
USUAL_CONTEXT = 512


def dense(model_type, hidden, layers, inner, heads, kv_heads, vocabulary, **others):
    return others | {
        "model_type": model_type,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
    }


GLM_EXPERTS = {"n_routed_experts": 160, "n_shared_experts": 1, "num_experts_per_tok": 8}
GLM_EXPERTS |= {"moe_intermediate_size": 1536, "first_k_dense_replace": 3}
GLM_4_7 = dense("glm4_moe", 5120, 92, 12288, 96, 8, 151552, head_dim=128, **GLM_EXPERTS)

# By the start of a model's name: a config's file, or its dimensions. Models that share an entry
# share their dimensions, and are left out of a fit together. The dimensions agree with MaxText
# (Gemma, Llama), LitGPT (Mistral, Qwen), tt-metal (Devstral) and printed modules (DeepSeek-Coder).
CONFIGS = {
    "DeepSeek-Coder-6.7B": dense("llama", 4096, 32, 11008, 32, 32, 32256),
    "Devstral2-123B": dense("ministral3", 12288, 88, 28672, 96, 8, 131072),
    "GLM-4.7-358B": GLM_4_7,
    "GLM-5": "zai-org--GLM-5",
    "Gemma-2-9B": dense("gemma2", 3584, 42, 14336, 16, 8, 256000, head_dim=256),
    "Kimi-K2": "moonshotai--Kimi-K2.5",
    "Meta-Llama-3.1-8B": dense("llama", 4096, 32, 14336, 32, 8, 128256),
    "Mistral-7B": dense("mistral", 4096, 32, 14336, 32, 8, 32768),
    "Mixtral-8x7B": "mistralai--Mixtral-8x7B-v0.1",
    "Qwen2.5-14B": dense("qwen2", 5120, 48, 13824, 40, 8, 152064),
    "Qwen2.5-32B": "Qwen--Qwen2.5-32B-Instruct",
    "Qwen3-235B": "Qwen--Qwen3-235B-A22B",
    "Qwen3-Coder-480B": "Qwen--Qwen3-Coder-480B-A35B-Instruct",
    "Qwen3.6-27B": "mlx-community--Qwen3.6-27B-4bit",
    "Qwen3.8-27B": "Qwen--Qwen3.8-27B",
    "Muse-Spark": "meta-models--Muse-Spark-Open-816B-A42B.handmade",
}
# In Muse Spark's NVFP4 build only the experts are quantised, and not the first or last layer's.
PLAIN = ["lm_head", "*self_attn*", "*mlp.gate", "*latent_proj", "*layers.0.*", "*layers.61.*"]
NVFP4 = {"quantization_config": {"quant_algo": "NVFP4", "ignore": PLAIN}}
# Every other source's speeds count as the slow fence's.
FAST_SOURCE = "machinelearning.apple.com"


def config_path(config, name, folder):
    if isinstance(config, str):
        return SAMPLES / "model_configs" / f"{config}.json"
    path = folder / f"{name}.json"
    path.write_text(json.dumps(config))
    return path


def chip(text):
    if text.startswith(("Mac Studio 512GB", "Mac15,14")):
        return "m3-ultra"
    if text == "M4 Max 36GB":
        return "m4-max-32"
    found = re.match(r"M\d \w+", text)
    return found and found[0]


def speeds(folder):
    """Every speed whose model, bits and chips are stated."""
    with (SAMPLES / "measurements.csv").open() as file:
        for row in csv.DictReader(file):
            name = next((name for name in CONFIGS if row["model"].startswith(name)), None)
            bits = re.search(r"\d+", row["quant"])
            chips = [chip(text) for text in row["chip"].split(" + ")]
            if not (name and bits and all(chips)):
                continue
            layers = re.search(r"layers ([\d/]+)", row["source"])
            config, bits = config_path(CONFIGS[name], name, folder), int(bits[0])
            if row["quant"] == "NVFP4":
                config, bits = (
                    config_path(json.loads(config.read_text()) | NVFP4, name, folder),
                    None,
                )
            yield {
                "model": name,
                "config": str(config),
                "bits": bits,
                "fence": "fast" if FAST_SOURCE in row["source"] else "slow",
                "chips": chips if len(chips) > 1 else chips * int(row["nodes"]),
                "strategy": STRATEGIES[row["strategy"]],
                "layers": layers and [int(count) for count in layers[1].split("/")],
                "context": int(row["prompt_tokens"] or USUAL_CONTEXT),
                "decode_tok_s": float(row["decode_tok_s"]),
            }


def sizes():
    """Bytes on disk, by the model's name without its owner."""
    with (SAMPLES / "model_configs/exo-model-sizes.csv").open() as file:
        rows = csv.DictReader(file)
        return {row["model_id"].split("/")[1]: int(row["storage_bytes"]) for row in rows}


if __name__ == "__main__":
    json.dump(list(speeds(Path(sys.argv[1]).resolve())), sys.stdout)
