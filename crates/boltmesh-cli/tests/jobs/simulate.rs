//! `boltmesh bench --simulate`.

use std::fs;

use crate::harness::*;

/// A line of three, with rank 2 in the middle and two cables to rank 0.
const HOSTFILE: &str = r#"{"backend": "jaccl", "hosts": [
  {"ssh": "localhost", "ips": ["127.0.0.1"], "rdma": [null, null, ["rdma_en2", "rdma_en3"]]},
  {"ssh": "localhost", "ips": [], "rdma": [null, null, "rdma_en2"]},
  {"ssh": "localhost", "ips": [], "rdma": [["rdma_en2", "rdma_en3"], "rdma_en4", null]}]}"#;

fn simulate(site: &Site, options: &str) -> Finished {
    site.command(&format!("bench --simulate {options}"))
        .finish()
}

#[test]
fn every_figure_is_marked_and_stands_beside_its_bound() {
    let collectives = "all-reduce,all-gather,reduce-scatter,broadcast,reduce,gather,scatter,all-to-all,barrier,send-recv";
    let options =
        format!("bench --simulate -n 5 --topology ring --collective {collectives} --sizes 1,1M");
    let site = Site::new();
    let first = site.json(&options);
    let rows = first["results"].as_array().unwrap();
    assert_eq!(rows.len(), 9 * 2 + 1);
    for row in rows {
        let [bound, time] = ["lower_bound_us", "median_us"].map(|key| row[key].as_f64().unwrap());
        assert!(0.0 < bound && bound <= time, "{row}");
        assert_eq!(row["source"], "simulated");
    }
    // Two hops of 3.9 us; and one hop, with 0.8 MiB at 8.9 GB/s.
    assert_eq!(rows[0]["lower_bound_us"], 7.8);
    assert_eq!(rows[1]["lower_bound_us"], 98.153);
    assert_eq!(site.json(&options), first);
}

#[test]
fn a_hostfile_gives_its_cables_to_the_table_and_the_plot() {
    let site = Site::new();
    fs::write(site.path("work/hosts.json"), HOSTFILE).unwrap();
    let table = simulate(&site, "--hostfile hosts.json --sizes 1K..16K --svg b.svg").output();
    assert!(
        table.starts_with("all-reduce bf16 sum, 3 ranks and 3 cables\n")
            && table.contains("bound us"),
        "{table}"
    );
    assert_eq!(table.matches(" 0  simulated\n").count(), 3, "{table}");
    let plot = fs::read_to_string(site.path("work/b.svg")).unwrap();
    assert!(plot.contains("Source: simulated") && plot.contains("lower bound dashed"));
    let as_topology = simulate(&site, "--topology hosts.json --sizes 1K..16K").output();
    assert_eq!(as_topology, table);
}

#[test]
fn what_cannot_be_simulated_is_refused() {
    let site = Site::new();
    fs::write(site.path("work/hosts.json"), HOSTFILE).unwrap();
    fs::write(site.path("work/bare.json"), "[[null,null],[null,null]]").unwrap();
    for (options, code, complaint) in [
        ("-n 1", 2, "two ranks"),
        ("-n 2 --link tcp", 2, "only cables"),
        ("-n 2 --checksum", 2, "--checksum"),
        ("-n 2 --op max", 2, "--op"),
        ("-n 2 --sizes 100G", 1, "smaller --sizes"),
        ("-n 64 --cables 8 --sizes 1K", 1, "fewer ranks or cables"),
        ("--topology bare.json", 1, "no cables"),
        (
            "--hostfile hosts.json --collective send-recv",
            1,
            "share no cable",
        ),
    ] {
        assert_eq!(simulate(&site, options).expect(code, complaint).stdout, "");
    }
}
