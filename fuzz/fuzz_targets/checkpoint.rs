//! A checkpoint's config, headers and index, through to a plan.
#![no_main]

use boltmesh_sizing::{
    Chip, Cluster, Files, GIB, Headers, Index, Job, Mac, Model, Plan, Precision, Weights,
};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Value, json};

/// Random bytes would seldom be JSON, and never a model, so the input also picks from these.
const TYPES: &str = "llama qwen3_moe gemma4 deepseek_v3 deepseek_v41 minimax_m3_vl kimi_k3 \
    bailing_hybrid longcat_flash_ngram unheard_of";
const KEYS: &str = "hidden_size num_hidden_layers num_layers intermediate_size vocab_size \
    num_attention_heads num_key_value_heads head_dim v_head_dim kv_lora_rank qk_nope_head_dim \
    qk_rope_head_dim num_experts num_experts_per_tok sliding_window layer_group_size o_groups \
    emb_neighbor_num ffn_hidden_size index_block_size index_n_heads index_head_dim state_size";
const MODULES: &str = "self_attn.q_proj self_attn.k_proj self_attn.qkv_proj self_attn.o_proj \
    self_attn.kv_a_proj self_attn.kv_b_proj self_attn.0.o_proj mixer.conv1d mixer.out_proj \
    mlp.up_proj mlp.down_proj mlp.experts.0.up_proj mlp.experts.1.up_proj mlp.switch_mlp.up_proj \
    mlp.switch_mlp.down_proj ffn.key ffn.value norm";
const ROLES: &str = "weight scales weight_packed weight_scale qweight qzeros blocks bias";
const DTYPES: &str = "BF16 F32 U32 I32 U8 I8 F8_E4M3";
const SIZES: [u64; 9] = [1, 2, 3, 8, 64, 96, 512, 1 << 20, 1 << 26];

fn word<'a>(input: &mut Unstructured, words: &'a str) -> Result<&'a str> {
    input.choose_iter(Vec::from_iter(words.split(' ')))
}

fn config(input: &mut Unstructured) -> Result<Value> {
    let mut config = json!({
        "model_type": word(input, TYPES)?, "hidden_size": 512, "num_hidden_layers": 2,
        "intermediate_size": 512, "num_attention_heads": 8, "vocab_size": 512,
    });
    for _ in 0..input.int_in_range(0..=12)? {
        config[word(input, KEYS)?] = json!(input.choose(&SIZES)?);
    }
    config["quantization_config"] = match input.int_in_range(0..=3)? {
        0 => Value::Null,
        1 => json!({"bits": 4, "group_size": input.choose(&SIZES)?}),
        2 => json!({"quant_method": "mxfp8"}),
        _ => json!({"quant_algo": "NVFP4", "ignore": [input.arbitrary::<&str>()?]}),
    };
    Ok(config)
}

fn header(input: &mut Unstructured) -> Result<Value> {
    let table = json!({"dtype": "BF16", "shape": [512, 512], "data_offsets": [0, 1 << 19]});
    let mut header = json!({"model.embed_tokens.weight": table});
    while !input.is_empty() {
        let path = match input.int_in_range(0..=7)? {
            0 => "model.embed_tokens".into(),
            1 => "lm_head".into(),
            2 => input.arbitrary()?,
            layer => format!("model.layers.{}.{}", layer % 3, word(input, MODULES)?),
        };
        for role in ["weight", word(input, ROLES)?] {
            let shape = (0..input.int_in_range(0..=4)?).map(|_| input.choose(&SIZES).copied());
            let shape = shape.collect::<Result<Vec<_>>>()?;
            let bytes = shape.iter().copied().fold(1, u64::saturating_mul);
            if bytes < 1 << 42 {
                header[format!("{path}.{role}")] = json!({"dtype": word(input, DTYPES)?, "shape": shape, "data_offsets": [0, bytes]});
            }
        }
    }
    Ok(header)
}

/// A model is refused, or all its rates are numbers.
fn plan(files: &Files) {
    let mac = Mac::new(Chip::named("m3-ultra").unwrap(), 512 * GIB);
    let job = Job {
        context: 4096,
        batch: 1,
        prefill_step_size: 2048,
        fast_sync: None,
    };
    let converted = Precision {
        bits: 3,
        group: None,
    };
    for model in [None, Some(converted)].map(|precision| Model::measure(files, precision)) {
        let Ok(model) = model else { continue };
        let plan = Plan::new(&model, &Cluster::mesh(vec![mac.clone(); 3]), &job, None).unwrap();
        let mut rates = plan.options.iter().map(|option| option.decode_tok_s);
        assert!(rates.all(|rate| rate.low > 0.0 && rate.high.is_finite()));
    }
}

fn from_parts(input: &mut Unstructured) -> Result<()> {
    let (config, header) = (config(input)?.to_string(), header(input)?);
    let names = header.as_object().unwrap().keys();
    let map: Value = names.map(|name| (name, "model.safetensors")).collect();
    let index = json!({"metadata": {"total_size": 1 << 30}, "weight_map": map});
    let index = Index::read(index.to_string().as_bytes()).ok();
    let (mut headers, header) = (Headers::default(), header.to_string());
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let headers = headers.add(&file).ok().map(|_| Weights::Headers(headers));
    for weights in [None, index.map(Weights::Index), headers] {
        plan(&Files {
            config: config.clone().into(),
            quant_config: None,
            weights,
        });
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Headers::default().add(bytes);
    let _ = Index::read(bytes);
    plan(&Files {
        config: bytes.into(),
        quant_config: Some(bytes.into()),
        weights: None,
    });
    let _ = from_parts(&mut Unstructured::new(bytes));
});
