//! `boltmesh bench`, on every link.

use std::fs;

use serde_json::Value;

use crate::harness::*;

const COLLECTIVES: &str = "all-reduce,all-gather,reduce-scatter,broadcast,reduce,gather,scatter,all-to-all,barrier,send-recv";

/// The rows of a sweep, none of which has a wrong element.
fn results(options: &str) -> Vec<Value> {
    let report = Site::new().json(&format!("bench --iterations 3 {options}"));
    assert_eq!(report["version"], 1);
    let rows = report["results"].as_array().unwrap().clone();
    assert!(rows.iter().all(|row| row["wrong"] == 0), "{report:#}");
    rows
}

#[test]
fn every_collective_is_right_on_every_link_and_says_which() {
    for link in ["shm", "tcp", "virtual"] {
        let rows = results(&format!(
            "-n 3 --link {link} --collective {COLLECTIVES} --sizes 1,300K"
        ));
        assert_eq!(rows.len(), 9 * 2 + 1);
        for row in rows.iter().filter(|row| row["bytes"] != 0) {
            assert_eq!(row["source"], link, "{row}");
        }
    }
}

#[test]
fn every_type_and_reduction_is_right() {
    let types = "bool,i8,i16,i32,i64,u8,u16,u32,u64,f16,bf16,f32,f64,complex64";
    let rows = results(&format!(
        "-n 3 --in-place --dtype {types} --op sum,max,min --sizes 5000"
    ));
    assert_eq!(rows.len(), 14 * 3);
}

#[test]
fn bandwidths_follow_nccl_tests() {
    let collectives = "all-reduce,all-gather,reduce-scatter,all-to-all,broadcast";
    let rows = results(&format!("-n 4 --collective {collectives} --sizes 4K"));
    assert_eq!(rows.len(), 5);
    for (row, factor) in rows.iter().zip([1.5, 0.75, 0.75, 0.75, 1.0]) {
        let number = |key: &str| row[key].as_f64().unwrap();
        let algorithm = 4096.0 / (number("median_us") * 1e-6) / 1e9;
        assert!(
            (number("algbw_gb_s") / algorithm - 1.0).abs() < 1e-9,
            "{row}"
        );
        assert!(
            (number("busbw_gb_s") / algorithm - factor).abs() < 1e-9,
            "{row}"
        );
        assert!(number("p99_us") >= number("median_us"));
    }
}

#[test]
fn the_table_and_the_plot_name_their_source() {
    let site = Site::new();
    let words =
        "bench -n 3 --link virtual --topology line --sizes 1K..16K --seconds 0.01 --svg b.svg";
    let table = site.command(words).finish().output();
    assert!(
        table.starts_with("all-reduce bf16 sum, 3 ranks and 2 cables\n"),
        "{table}"
    );
    assert_eq!(table.matches(" 0  virtual\n").count(), 3, "{table}");
    let plot = fs::read_to_string(site.path("work/b.svg")).unwrap();
    assert!(plot.contains("Source: virtual") && !plot.contains("NaN"));
    assert_eq!(plot.matches("<circle").count(), 3 * 3);
}

#[test]
fn what_cannot_be_measured_is_refused() {
    let site = Site::new();
    for (options, code, complaint) in [
        ("-n 2 --sizes 2K..1K", 2, "smaller size"),
        ("-n 2 --dtype f8", 2, "f8"),
        ("-n 1 --collective send-recv", 2, "two ranks"),
        ("-n 2 --collective gather --in-place", 2, "all-reduce alone"),
        ("-n 2 --collective barrier --svg b.svg", 2, "no size"),
        ("-n 2 --svg nowhere/b.svg", 1, "cannot write"),
    ] {
        let finished = site.command(&format!("bench {options}")).finish();
        assert_eq!(finished.expect(code, complaint).stdout, "");
    }
}

#[test]
fn the_decode_loop_replays_a_token() {
    let site = Site::new();
    let decode = |options: &str| site.command(&format!("bench -n 2 {options}")).finish();
    let output = decode("--decode --hidden 512 --layers 3 --batch 2 --tokens 10 --stats --json");
    // 11 tokens of 6, 2 calls that are checked, and 5 of the benchmark's own.
    let output = output.expect(0, "rank 0 made 73 collective calls").stdout;
    let report: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(
        (
            report["bytes"].as_u64(),
            report["loops"][0]["source"].as_str()
        ),
        (Some(2048), Some("shm"))
    );
    decode("--decode").expect(2, "--hidden and --layers");
    decode("--hidden 8 --layers 2").expect(2, "--decode");
    decode("--python python3").expect(2, "--mlx");
    decode("--decode --hidden 8 --layers 2 --mlx --backend jaccl").expect(2, "Thunderbolt");
}
