//! The planner on configs whose figures can be worked out by hand. `tests/plan` at the root of the
//! repository holds it to mlx-lm's own classes.

mod cabling;
mod checkpoints;
mod choices;
mod sizes;

use boltmesh_sizing::{
    Chip, Choice, Cluster, Diagnostic, FastSync, GIB, Job, Mac, Model, Plan, Precision, Strategy,
};
use serde_json::{Value, json};

const JOB: Job = Job {
    context: 1024,
    batch: 1,
    prefill_step_size: 2048,
    fast_sync: None,
};

fn with(mut config: Value, changes: Value) -> Value {
    let changes = changes.as_object().unwrap().clone();
    config.as_object_mut().unwrap().extend(changes);
    config
}

/// The dimensions of Llama 3.1 8B.
fn small() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 128256, "tie_word_embeddings": false, "max_position_embeddings": 131072,
    })
}

/// Those of Llama 3.1 405B, in an architecture that has both splits.
fn large() -> Value {
    let changes = json!({
        "model_type": "qwen2", "hidden_size": 16384, "num_hidden_layers": 126,
        "intermediate_size": 53248, "num_attention_heads": 128,
    });
    with(small(), changes)
}

fn read(config: &Value, bits: Option<u64>) -> Result<Model, Diagnostic> {
    let precision = bits.map(|bits| Precision { bits, group: None });
    Model::read(config.to_string().as_bytes(), precision)
}

fn ultras(memories_gib: &[u64]) -> Cluster {
    let mac = |gib: &u64| Mac::new(Chip::named("m3-ultra").unwrap(), gib * GIB);
    Cluster::mesh(memories_gib.iter().map(mac).collect())
}

fn plan(config: &Value, memories_gib: &[u64], job: Job) -> Plan {
    let model = read(config, Some(4)).unwrap();
    Plan::new(&model, &ultras(memories_gib), &job, None).unwrap()
}

fn option(plan: &Plan, strategy: Strategy, nodes: usize) -> &Choice {
    let wanted = |option: &&Choice| (option.strategy, option.nodes) == (strategy, nodes);
    plan.options.iter().find(wanted).unwrap()
}
