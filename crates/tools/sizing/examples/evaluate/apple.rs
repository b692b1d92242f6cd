//! The speeds that Apple measured with the fast fence, after a prompt of 8192 tokens: Table 3 of
//! <https://machinelearning.apple.com/research/mlx-distributed-inference>, which we have second-hand.

use serde_json::{Value, json};

use super::*;

const QWEN: &str = "Qwen3.8-27B";
const MUSE: &str = "Muse Spark Open 816B";
/// The model, the chip, the split, the Macs, and tokens a second.
const SPEEDS: [(&str, &str, &str, usize, f64); 8] = [
    (QWEN, "m3-ultra", "single", 1, 12.46),
    (QWEN, "m5-ultra", "single", 1, 19.69),
    (QWEN, "m5-ultra", "pipeline", 2, 19.44),
    (QWEN, "m5-ultra", "tensor", 2, 33.27),
    (QWEN, "m5-ultra", "tensor", 4, 50.89),
    (MUSE, "m5-ultra", "pipeline", 2, 15.74),
    (MUSE, "m5-ultra", "tensor", 2, 24.99),
    (MUSE, "m5-ultra", "tensor", 4, 36.73),
];

/// In 16 bits.
fn qwen() -> Value {
    json!({
        "model_type": "qwen3_5", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408,
        "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "full_attention_interval": 4,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4,
        "linear_num_value_heads": 48, "linear_value_head_dim": 128,
        "vocab_size": 248320, "tie_word_embeddings": false,
    })
}

/// In NVFP4, which has only the experts quantised, and not those of the first or the last layer.
fn muse() -> Value {
    let kind = |layer| {
        if layer % 4 == 1 {
            "full_attention"
        } else {
            "sliding_attention"
        }
    };
    let plain = [
        "lm_head",
        "*self_attn*",
        "*mlp.gate",
        "*latent_proj",
        "model.layers.0.*",
        "model.layers.61.*",
    ];
    json!({
        "model_type": "muse_spark", "num_hidden_layers": 62, "hidden_size": 8192, "vocab_size": 202048,
        "num_attention_heads": 128, "num_key_value_heads": 16, "head_dim": 64,
        "sliding_window": 2048, "layer_types": Vec::from_iter((0..62).map(kind)),
        "num_local_experts": 256, "num_experts_per_tok": 8,
        "moe_hidden_size": 4096, "moe_intermediate_size": 4096,
        "quantization_config": {"quant_algo": "NVFP4", "ignore": plain},
    })
}

fn cases() -> [Case; 8] {
    SPEEDS.map(|(model, chip, strategy, macs, decode_tok_s)| {
        let row = json!({
            "model": model, "config": "", "chips": vec![chip; macs], "strategy": strategy,
            "context": 8192, "fence": "fast", "decode_tok_s": decode_tok_s,
        });
        let config = if model == QWEN { qwen() } else { muse() }.to_string();
        Case::new(Row::deserialize(row).unwrap(), config.as_bytes()).unwrap()
    })
}

#[test]
fn the_configs_have_the_published_sizes() {
    let read = |config: Value| Model::read(config.to_string().as_bytes(), None).unwrap();
    assert_eq!((read(qwen()).parameters() as f64 / 1e9).round(), 27.0);
    let gib = read(muse()).weights_bytes() as f64 / GIB as f64;
    assert!((gib / 493.0 - 1.0).abs() < 0.01, "{gib}");
}

/// The constants of the first step were fitted to none of Apple's speeds.
#[test]
fn each_of_apples_models_is_predicted_within_15_percent_without_its_own_speeds() {
    let cases = cases();
    for model in [QWEN, MUSE] {
        let (own, others): (Vec<_>, Vec<_>) =
            cases.iter().partition(|case| case.row.model == model);
        let constants = fit_fast(&others, Constants::FITTED);
        let error = |case: &&Case| case.predict(&constants).mid / case.row.decode_tok_s - 1.0;
        let errors: Vec<_> = own.iter().map(error).collect();
        println!("{model}: errors {errors:+.3?} with {constants:.3?}");
        assert!(errors.iter().all(|error| error.abs() <= 0.15));
    }
}

#[test]
fn the_constants_that_ship_are_the_fit_to_both_models() {
    let cases = cases();
    let fitted = fit_fast(&cases.each_ref(), Constants::FITTED);
    for case in &cases {
        let ratio = case.predict(&Constants::FITTED).mid / case.predict(&fitted).mid;
        assert!((ratio - 1.0).abs() < 0.005, "{fitted:.3?}");
    }
}
