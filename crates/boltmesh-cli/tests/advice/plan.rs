use serde_json::{Value, json};

use crate::Desk;

const ULTRA: &str = "--chip m3-ultra --memory 512";

/// 70 B parameters.
fn config() -> Value {
    json!({
        "model_type": "qwen2", "hidden_size": 8192, "num_hidden_layers": 80, "intermediate_size": 28672,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": false,
    })
}

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("config.json", config());
    desk
}

#[test]
fn the_fixed_form_gives_the_fixed_keys() {
    let report = desk().json(
        "plan --model config.json --bits 4 --nodes 2 --chip m3-ultra --memory 512 --context 1024",
    );
    assert_eq!(report["weights_bytes"].as_u64().unwrap() / 100_000_000, 396);
    let options = report["options"].as_array().unwrap();
    assert_eq!(options.len(), 3);
    for (option, (strategy, nodes)) in
        options
            .iter()
            .zip([("single", 1), ("tensor", 2), ("pipeline", 2)])
    {
        assert!(option["strategy"] == strategy && option["nodes"] == nodes);
        assert!(option["valid"] == true && option["fits"] == true);
        let [low, mid, high] =
            ["low", "mid", "high"].map(|key| option["decode_tok_s"][key].as_f64().unwrap());
        assert!(low < mid && mid < high);
    }
}

#[test]
fn the_commands_prepare_what_the_choice_needs() {
    let desk = desk();
    desk.write("it's/config.json", config());
    let advice =
        &desk.json("plan --model it's --bits 4 --chip m4-pro --memory 48")["recommendation"];
    let prepare = json!([
        "sudo sysctl iogpu.wired_limit_mb=40960  # on Mac 0",
        r#"mlx_lm.convert --hf-path "it's" --mlx-path "it's-4bit" -q --q-bits 4"#,
    ]);
    assert_eq!(advice["prepare"], prepare);
    assert_eq!(advice["command"], r#"mlx_lm.server --model "it's-4bit""#);

    let mut quantised = config();
    quantised["quantization"] = json!({"bits": 8, "group_size": 64});
    desk.write("q/config.json", quantised);
    desk.expect(
        &format!("plan --model q --bits 4 {ULTRA}"),
        0,
        "--hf-path ORIGINAL --mlx-path q-4bit",
    );
    desk.expect(
        &format!("plan --model q --bits 8 {ULTRA}"),
        0,
        "\n\n  mlx_lm.server --model q\n",
    );
    desk.write("q/model.safetensors", "cut short");
    desk.expect(
        &format!("plan --model q {ULTRA}"),
        0,
        "note: model.safetensors is not measured: it is not a safetensors file",
    );
}

#[test]
fn the_command_has_only_the_options_that_it_needs() {
    let desk = desk();
    let host = |name, row| json!({"ssh": name, "rdma": row});
    let mesh = json!([
        host("a", json!([null, "x", "y"])),
        host("b", json!(["x", null, "y"])),
        host("it's", json!(["x", "y", null])),
    ]);
    desk.write("macs.json", mesh);
    for (flags, options) in [
        ("--chip m3-ultra --memory 96", ""),
        (
            "--chip m3-ultra --memory 96 --context 64k",
            " --context 65536",
        ),
        ("--chip m5-ultra --memory 96 --fast-sync decode", ""),
        (
            "--chip m3-ultra --memory 96 --fast-sync on",
            " --fast-sync on",
        ),
        (
            "--chip m4-pro,m3-ultra,m3-ultra --memory 24,96,96",
            r#" --only b,"it's""#,
        ),
        (
            "--chip custom:200:9,custom:200:9,custom:400:9 --memory 128",
            " --shares 1,1,2",
        ),
        (
            "--chip m2-ultra --memory 96,96,24",
            " --only a,b --split pipeline",
        ),
    ] {
        let report = desk.json(&format!(
            "plan --model config.json --hostfile macs.json {flags}"
        ));
        let (advice, launcher) = (
            &report["recommendation"],
            "boltmesh run --hostfile macs.json",
        );
        assert_eq!(advice["prepare"], json!([]));
        assert_eq!(
            [&advice["command"], &advice["generate_command"]],
            [
                &format!("{launcher}{options} -- mlx_lm.server --model MODEL"),
                &format!("{launcher}{options} -- mlx_lm.generate --model MODEL --prompt Hello"),
            ]
        );
    }
}

#[test]
fn grids_are_listed_apart_from_the_fixed_strategies() {
    let line = format!("plan --model config.json -n 4 {ULTRA}");
    let report = desk().json(&line);
    assert_eq!(report["options"].as_array().unwrap().len(), 7);
    let grid = &report["grids"][0];
    assert_eq!(
        json!([
            grid["strategy"],
            grid["split"],
            grid["nodes"],
            grid["shares"][3]["stage"]
        ]),
        json!(["grid", "2x2", 4, 1])
    );
    desk().expect(&line, 0, "4     2x2 ");
}

#[test]
fn when_nothing_fits_it_says_what_would() {
    let report = desk().json("plan --model config.json --chip m4-pro --memory 64");
    assert_eq!(report["recommendation"], Value::Null);
    assert_eq!(report["remedies"], json!(["--bits 6", "3 Macs of 64 GiB"]));
}

#[test]
fn what_bench_prints_is_taken_with_a_caveat() {
    let desk = desk();
    desk.write(
        "bench.json",
        desk.json("bench -n 2 --sizes 16K --iterations 20"),
    );
    desk.expect(
        &format!("plan --model config.json -n 2 {ULTRA} --measured bench.json"),
        0,
        "made over \"shm\"",
    );
}

#[test]
fn a_ring_of_cables_is_rdma_though_some_pairs_have_only_tcp() {
    let desk = desk();
    let decode = json!({"all_reduce_us": 20, "collectives_per_token": 160, "token_us": 4e4});
    desk.write(
        "trace.json",
        json!({"ranks": 4, "source": "rdma+tcp", "decode": decode}),
    );
    let report = desk.json(&format!(
        "plan --model config.json -n 4 {ULTRA} --measured trace.json"
    ));
    assert_eq!(report["notes"], json!([]));
}

#[test]
fn bad_input_is_named() {
    let desk = desk();
    desk.write("odd.json", json!({"model_type": "\u{1b}[2J"}));
    desk.write("curly.json", "{\n“model_type”: “llama”}");
    for (flags, status, part) in [
        ("--model curly.json", 1, "curly quotes on line 2"),
        (
            "--model absent.json",
            1,
            "no file or folder \"absent.json\"",
        ),
        ("--model /dev/zero", 1, "larger than 32 MiB"),
        ("--model /dev/null", 1, "not JSON"),
        ("--model odd.json", 1, "not one that plan understands"),
        ("--model owner/name", 1, "HF_HUB_OFFLINE is set"),
        (
            "--model config.json --measured config.json",
            1,
            "boltmesh bench --json",
        ),
        ("--model config.json --bits 7", 2, "2, 3, 4, 5, 6, 8"),
        (
            "--model config.json --bits 16 --group-size 32",
            2,
            "8 bits or fewer",
        ),
        ("--model config.json --fast-sync 1", 2, "decode, on, off"),
        ("--model config.json --nodes 0", 2, "1..=64"),
        ("--model config.json --chip m9", 2, "custom:GB_S:TFLOPS"),
        (
            "--model config.json --nodes 3 --memory 64",
            2,
            "--memory has 2 values",
        ),
        (
            "--model config.json --wired-limit 600",
            2,
            "more than the memory",
        ),
        ("--model config.json --memory nan", 2, "give a number"),
    ] {
        desk.expect(&format!("plan {ULTRA} {flags}"), status, part);
    }
}

#[test]
fn the_macs_that_would_do_are_the_fewest() {
    let report = desk().json("plan --model config.json --chip m4-max --memory 96,16");
    assert_eq!(report["remedies"][1], "2 Macs of 96 GiB");
}

#[test]
fn a_checkpoint_that_is_not_mlxs_is_shown_at_the_usual_bits() {
    let (desk, macs) = (desk(), "--chip m3-ultra --memory 64");
    let line = format!("plan --model config.json {macs}");
    let conversions = desk.json(&line)["conversions"].take();
    assert_eq!([0, 1, 2].map(|row| &conversions[row]["bits"]), [4, 6, 8]);
    let asked = desk.json(&format!("{line} --bits 4"));
    assert_eq!(conversions[0]["weights_bytes"], asked["weights_bytes"]);
    assert_eq!(conversions[0]["recommendation"]["nodes"], 1);
    assert_eq!(asked["conversions"], json!([]));
    desk.expect(&line, 0, "69.8 GiB  needs 2 Macs of 64 GiB");

    let mut quantised = config();
    quantised["quantization"] = json!({"bits": 8, "group_size": 64});
    desk.write("config.json", quantised);
    assert_eq!(desk.json(&line)["conversions"], json!([]));
}

#[test]
fn the_answer_names_its_macs_and_their_cables() {
    let line = "plan --model config.json --bits 8 --chip m3-ultra --memory 8,64,8,64,8";
    let advice = desk().json(line)["recommendation"].take();
    assert_eq!(
        json!([advice["macs"], advice["cables"]]),
        json!([[1, 3], 1])
    );
    for part in ["only Mac 1 and Mac 3", "cabling --nodes 2 --ports 1"] {
        desk().expect(line, 0, part);
    }
    desk().expect(
        "cabling --nodes 2 --ports 1",
        0,
        "Buy 1 Thunderbolt 5 cable ",
    );
}

#[test]
fn advice_that_depends_on_the_cost_of_a_collective_gives_the_break_even() {
    let (desk, line) = (
        desk(),
        format!("plan --model config.json --bits 4 -n 2 {ULTRA} --fast-sync off"),
    );
    let advice = desk.json(&line)["recommendation"].take();
    let us = &advice["break_even"][0]["collective_us"];
    let cheaper = desk.json(&format!("{line} --collective-us {us}"));
    assert_eq!(
        [&advice["nodes"], &cheaper["recommendation"]["nodes"]],
        [1, 2]
    );
    desk.expect(
        &line,
        0,
        &format!("at {us} us or less, use tensor parallelism on 2"),
    );
}

#[test]
fn an_architecture_that_is_reported_to_hang_gets_the_fast_fence_only_if_asked() {
    let (desk, mut config) = (desk(), config());
    config["model_type"] = json!("gpt_oss");
    config["sliding_window"] = json!(128);
    desk.write("config.json", config);
    let line = "plan --model config.json -n 2 --chip m5-ultra --memory 512";
    assert_eq!(desk.json(line)["fast_sync"], "off");
    desk.expect(line, 0, "gpt_oss is reported to hang");
    let asked = format!("{line} --fast-sync decode");
    assert_eq!(desk.json(&asked)["fast_sync"], "decode");
    desk.expect(&asked, 0, "hosts.json --fast-sync decode -- mlx_lm.server");
}

#[test]
fn localhost_is_this_mac_and_needs_no_ssh() {
    use std::os::unix::fs::PermissionsExt;

    let mut desk = desk();
    desk.write("macs.json", json!([{"ssh": "localhost", "rdma": [null]}]));
    for (name, script) in [
        ("ssh", "exit 255"),
        (
            "sysctl",
            "case $* in *brand*) echo Apple M4 Pro;; *memsize*) echo 51539607552;; esac",
        ),
        ("system_profiler", ""),
        ("ioreg", ""),
    ] {
        desk.write(name, format!("#!/bin/sh\n{script}\n"));
        let path = desk.folder.path().join(name);
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:/usr/bin:/bin", desk.folder.path().display());
    desk.variables.push(("PATH", path));
    let report = desk.json("plan --model config.json --bits 4 --hostfile macs.json");
    assert_eq!(report["macs"][0]["chip"], "m4-pro");
    assert_eq!(
        report["recommendation"]["prepare"][0],
        "sudo sysctl iogpu.wired_limit_mb=40960  # on localhost"
    );
}
