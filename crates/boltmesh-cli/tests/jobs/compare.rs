//! `compare` with a script in Python's place, so that figures and failures are known.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::{Launch, Site};

/// Tensor decodes twice as fast as single, is killed by a prompt of 99, and gives another third
/// token on rank 1 for one of 500. Pipeline never loads.
const PYTHON: &str = r#"#!/bin/sh
say() { echo "boltmesh-report {\"rank\": $MLX_RANK, \"$1\": {$2}}"; }
seconds=2
case $3 in
*'"pipeline"'*) say failed '"impossible": true, "reason": "<b>no|way"'; exit ;;
*'"tensor"'*) seconds=1 ;;
esac
[ "$MLX_RANK" = 0 ] && echo $seconds >>order
backend=$(echo "$3" | grep -o '"backend":"[a-z]*' | cut -c12-)
[ "$MLX_RANK" = 0 ] && say said "\"text\": \"$(echo $BOLTMESH_SPLIT $BOLTMESH_SHARES $backend ${MLX_MPI_LIBNAME:+ours} $MLX_JACCL_RING)\""
noise=0$(($(grep -c . order) % 7))
say loaded '"seconds": 1, "weights_bytes": 10, "peak_bytes": 20'
for length in $(echo "$3" | grep -o '"prompt_tokens":[0-9]*' | cut -d: -f2); do
    [ $seconds$length$MLX_RANK = 1991 ] && kill -9 $$
    third=7
    [ $seconds$length$MLX_RANK = 15001 ] && third=8
    say timed "\"prefill_s\": 1.$noise, \"first_token_s\": 1.$noise, \"decode_s\": $seconds.$noise, \"peak_bytes\": 30, \"token_digests\": [5, 6, $third]"
done
"#;

pub fn site() -> Site {
    let site = Site::new();
    fs::create_dir(site.path("work/model")).unwrap();
    fs::write(site.path("work/python"), PYTHON).unwrap();
    fs::set_permissions(site.path("work/python"), PermissionsExt::from_mode(0o755)).unwrap();
    site
}

pub const COMPARE: &str = "compare -n 2 --model model --python ./python --tokens 101";

#[test]
fn differences_are_found_and_failures_do_not_stop_the_sweep() {
    let site = site();
    let options = "--prompt-tokens 9,99,500 --strategies single,tensor,pipeline,single --repeats 4";
    let markdown = site
        .command(&format!("{COMPARE} {options}"))
        .finish()
        .expect(1, "SIGKILL")
        .stdout;
    assert!(
        markdown.contains(r"pipeline on 2 is impossible: \<b\>no\|way"),
        "{markdown}"
    );
    assert!(
        markdown.contains("tensor on 2 failed: rank 1 was killed by SIGKILL"),
        "{markdown}"
    );

    let report: Value =
        serde_json::from_slice(&fs::read(site.path("work/boltmesh-compare/report.json")).unwrap())
            .unwrap();
    let cells = report["cells"].as_array().unwrap();
    let repeats: Vec<_> = cells
        .iter()
        .map(|cell| cell["repeats"].as_u64().unwrap())
        .collect();
    assert_eq!(repeats, [4, 4, 4, 0, 4, 4, 0, 0, 4, 4, 4, 0]);
    assert!((48.0..=50.0).contains(&cells[0]["decode_tok_s"]["mean"].as_f64().unwrap()));
    for comparison in report["comparisons"].as_array().unwrap() {
        let differs = comparison["measure"] == "decode" && comparison["of"]["strategy"] == "tensor";
        let end = |name: &str| comparison["speed_ratio"][name].as_f64().unwrap();
        let conclusion = match end("high").max(1.0 / end("low")) {
            _ if differs => "faster",
            ..1.1 => "no_measurable_difference",
            _ => "too_noisy",
        };
        assert_eq!(comparison["verdict"], json!(conclusion), "{comparison}");
    }
    for words in [
        "## Summary\n\n- The tokens differ: tensor on 2 departs from single at token 3 (prompt 500, batch 1). ",
        "For prompt 9, batch 1, tensor on 2 decoded fastest, at 9",
        "Its lead over single is real.",
        "Figures are missing for tensor on 2 and pipeline on 2",
    ] {
        assert!(markdown.contains(words), "{words}: {markdown}");
    }
}

#[test]
fn a_wide_interval_is_called_noise_and_the_repeats_that_it_needs_are_given() {
    let site = site();
    let options = "--strategies single,single --prompt-tokens 9 --repeats 2";
    let markdown = site
        .command(&format!("{COMPARE} {options}"))
        .finish()
        .output();
    for words in [
        "| too noisy; about ",
        "with --repeats ",
        "may be noise",
        "give the same tokens, in the 3 steps",
    ] {
        assert!(markdown.contains(words), "{words}: {markdown}");
    }
}

#[test]
fn rounds_rotate_and_more_can_be_added() {
    let site = site();
    let sweep = |repeats| {
        site.command(&format!(
            "{COMPARE} --strategies single,tensor --repeats {repeats}"
        ))
        .finish()
    };
    let order = || {
        fs::read_to_string(site.path("work/order"))
            .unwrap()
            .replace('\n', "")
    };
    sweep(1).output();
    assert_eq!(order(), "2112");
    sweep(2).output();
    assert_eq!(order(), "211221");
    fs::write(site.path("work/boltmesh-compare/sweep.json"), "{").unwrap();
    sweep(2).expect(1, "is damaged");
    site.command(&format!("{COMPARE} --nodes 3"))
        .finish()
        .expect(2, "the cluster has 2 ranks");
}

#[test]
fn each_strategy_gets_its_loader_its_back_end_and_its_shares() {
    let site = site();
    let rows = [
        json!([null, "a", null, "b"]),
        json!(["a", null, "b", null]),
        json!([null, "a", null, "b"]),
        json!(["a", null, "b", null]),
    ];
    let ring = rows.map(|row| json!({"ssh": "localhost", "rdma": row}));
    fs::write(site.path("work/ring.json"), json!(ring).to_string()).unwrap();
    let command = COMPARE.replace("-n 2", "--hostfile ring.json");
    let options = "--nodes 2,3,4 --shares 4,3,2,1 --repeats 1 \
        --strategies tensor,2x2,stock-tensor,jaccl-tensor";
    let report = site.json(&format!("{command} {options}"));
    let said = |strategy: &str, nodes: usize| {
        let mut loads = report["loading"].as_array().unwrap().iter();
        let load = loads.find(|load| load["strategy"] == strategy && load["nodes"] == nodes);
        load.map(|load| load["messages"][0].as_str().unwrap())
    };
    assert_eq!(said("tensor", 3), Some("4,3,2 any ours"));
    assert_eq!(said("2x2", 4), Some("2x2 4,3,2,1 any ours"));
    assert_eq!(said("stock-tensor", 2), Some("stock any ours"));
    assert_eq!(said("jaccl-tensor", 2), Some("stock jaccl"));
    assert_eq!(said("jaccl-tensor", 4), Some("stock jaccl 1"));
    assert_eq!(said("jaccl-tensor", 3), None);
    let markdown = fs::read_to_string(site.path("work/boltmesh-compare/report.md")).unwrap();
    assert!(markdown.contains("jaccl-tensor on 3 is impossible: JACCL needs a full mesh"));
    assert!(markdown.contains("- 2x2 on 4: 2x2 4,3,2,1"), "{markdown}");
}

#[test]
fn strategies_that_the_cluster_cannot_run_are_refused() {
    let site = site();
    for (options, complaint) in [
        ("--strategies 2x2", "2x2 needs 4 ranks"),
        ("--strategies jaccl-tensor", "only on Thunderbolt cables"),
        ("--strategies stock", "stock-tensor, stock-pipeline"),
        ("--shares 1,1,1", "the job has 2 ranks"),
    ] {
        site.command(&format!("{COMPARE} {options}"))
            .finish()
            .expect(2, complaint);
    }
}
