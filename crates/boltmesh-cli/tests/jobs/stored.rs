//! What released versions stored still opens. `stored/N` holds files of format N: never rewrite them.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::compare::{COMPARE, site};
use crate::harness::Site;

/// Puts a stored file into a folder of the user's.
fn restore(site: &Site, name: &str, folder: &str) {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs/stored/1");
    let folder = site.path("work").join(folder);
    fs::create_dir_all(&folder).unwrap();
    fs::copy(stored.join(name), folder.join(name)).unwrap();
}

#[test]
fn a_trace_is_read_whole() {
    let site = Site::new();
    restore(&site, "rank-0.trace", "t");
    restore(&site, "rank-1.trace", "t");
    let found = site.json("trace t");
    let row = &found["operations"][0];
    assert_eq!(
        json!([found["calls"], found["source"], found["hosts"]]),
        json!([13, "virtual", ["studio", "studio"]])
    );
    assert_eq!(
        json!([row["operation"], row["dtype"], row["bytes"], row["count"]]),
        json!(["all_reduce", "f32", 4096, 12])
    );
    assert_eq!(row["time"]["p50_us"].as_f64().unwrap().round(), 4919.0);
}

#[test]
fn a_sweep_is_resumed() {
    let site = site();
    restore(&site, "sweep.json", "boltmesh-compare");
    let options = "--strategies single,tensor --repeats 3";
    let found = site.json(&format!("{COMPARE} {options}"));
    assert_eq!(found["cells"][1]["repeats"], 3);
    assert_eq!(found["loader"], "stock");
    let record = fs::read(site.path("work/boltmesh-compare/sweep.json")).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    for load in record["loads"].as_array().unwrap() {
        let is_new = load["round"] == 3;
        assert_eq!(is_new, load["messages"] == json!(["stock any ours"]));
    }
    let jobs = fs::read_to_string(site.path("work/order")).unwrap();
    assert_eq!(jobs.lines().count(), 2, "only the third round is run");
}

#[test]
fn a_benchmark_informs_a_plan() {
    let site = Site::new();
    restore(&site, "bench.json", ".");
    let config = json!({
        "model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "vocab_size": 32000,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
    });
    fs::write(site.path("work/config.json"), config.to_string()).unwrap();
    let plan = "plan --model config.json --bits 4 --nodes 2 --chip m3-ultra --memory 512";
    let measured = site.json(&format!("{plan} --measured bench.json"));
    assert_ne!(measured["options"], site.json(plan)["options"]);
}

#[test]
fn a_half_finished_copy_is_taken_up() {
    let (site, block_bytes) = (Site::new(), 4 << 20);
    let drafts = site.path("work/to/.boltmesh-copy");
    let weights = vec![7_u8; block_bytes + 100];
    fs::create_dir_all(&drafts).unwrap();
    fs::create_dir(site.path("work/model")).unwrap();
    fs::write(site.path("work/model/weights"), &weights).unwrap();
    let draft = drafts.join("bdbda1eb6e05adc4800d98e5524fefbc");
    fs::write(draft, &weights[..block_bytes]).unwrap();
    let found = site.json("copy -n 1 model to");
    assert_eq!(found["ranks"][0]["written_bytes"], 100);
    assert!(fs::read(site.path("work/to/weights")).unwrap() == weights);
}
