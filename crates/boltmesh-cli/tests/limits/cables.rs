//! Cables, and the questions that need one.

use serde_json::Value;

use crate::harness::{Site, answer, fields, json};

/// The report, and the device's own list of violations.
fn survey(options: &str, code: i32) -> (Value, Vec<String>) {
    let site = Site::new();
    let report = json(
        &mut site.limits(&format!(
            "--link virtual --device-report device.json {options}"
        )),
        code,
    );
    let device: Value = serde_json::from_str(&site.read("device.json")).unwrap();
    (
        report,
        serde_json::from_value(device["breaches"].clone()).unwrap(),
    )
}

#[track_caller]
fn assert_answers(report: &Value, expected: &str) {
    for (id, wanted) in expected
        .split(' ')
        .map(|pair| pair.split_once('=').unwrap())
    {
        assert_eq!(
            answer(report, id),
            wanted,
            "{id}: {:#}",
            report["questions"]
        );
    }
}

#[track_caller]
fn assert_nothing_wedges(violations: &[String]) {
    assert!(
        violations
            .iter()
            .any(|violation| violation.contains("region-cap"))
    );
    for rule in [
        "with-receives",
        "overfill",
        "reset-or-err",
        "release-",
        "bad-",
        "crosses-4gib",
    ] {
        assert!(
            !violations.iter().any(|violation| violation.contains(rule)),
            "{violations:?}"
        );
    }
}

#[test]
fn a_lenient_device_answers_one_way() {
    let (report, violations) = survey("-n 3 --device-settings late_mr=works", 0);
    assert_answers(
        &report,
        "region-scope=device access-flags=both early-send=waits early-receive=accepted short-send=works \
         late-region=works queue-pairs=all region-size=not-a-cap first-send=arrives chains=work \
         long-receive=works long-send=untried large-messages=work idle=untried overfill=untried domain-leak=untried",
    );
    let cables = report["cables"].as_array().unwrap();
    assert!(cables.len() == 3 && cables.iter().all(|cable| cable["failure"].is_null()));
    assert_eq!(report["messages"]["largest_bytes"], 16_773_120);
    assert_nothing_wedges(&violations);
}

#[test]
fn a_harsh_device_answers_the_other_and_is_not_wedged() {
    let (report, violations) = survey("-n 2 --device-settings harsh,max_message=16384", 0);
    assert_answers(
        &report,
        "access-flags=only-7 early-send=does-not-wait early-receive=rejected short-send=fails \
         late-region=fails large-messages=fail overfill=untried domain-leak=untried",
    );
    assert_eq!(
        fields(&report["messages"], "largest_bytes failed_bytes"),
        "16384 32768"
    );
    assert_nothing_wedges(&violations);
}

#[test]
fn each_reading_of_macos_27_is_measured_and_wedges_nothing() {
    let (report, violations) = survey("-n 2 --device-settings macos27", 0);
    assert_answers(
        &report,
        "queue-pairs=fewer region-size=a-cap first-send=lost chains=work long-receive=fails \
         long-send=fills-them large-messages=work early-receive=accepted short-send=works",
    );
    assert_eq!(
        report["machines"][0]["regions"]["largest_bytes"],
        16_384_000
    );
    assert_nothing_wedges(&violations);
    for (settings, answers) in [
        (
            "max_chain=1,long_recv=reject",
            "chains=fail long-receive=fails long-send=fills-them",
        ),
        (
            "max_chain=8,long_chain=reject,mr_size_cap=9000000,max_message=8192",
            "chains=short region-size=a-lower-cap",
        ),
    ] {
        let (report, violations) = survey(&format!("-n 2 --device-settings {settings}"), 0);
        assert_answers(&report, answers);
        assert_nothing_wedges(&violations);
    }
}

#[test]
fn flags_allow_the_trials_that_can_wedge() {
    let (report, _) = survey(
        "-n 2 --risky --idle 0.2 --device-settings access=1,min_depth=0",
        0,
    );
    assert_answers(
        &report,
        "access-flags=only-1 long-send=fails overfill=refused domain-leak=no-leak idle=survives",
    );
    let (report, _) = survey("-n 2 --risky --device-settings harsh", 1);
    assert_answers(
        &report,
        "early-send=lost-and-dead overfill=accepted domain-leak=leak",
    );
    let (report, _) = survey("-n 2 --idle 3 --device-settings idle_ms=2500", 1);
    assert_answers(&report, "idle=dies");
}

#[test]
fn a_bad_cable_is_named_and_the_others_still_serve() {
    for (settings, why) in [
        ("down=0:rdma_en2", "is down"),
        ("no_gid=1:rdma_en2", "on rank 1, the port has no IPv4"),
    ] {
        let (report, _) = survey(
            &format!("-n 2 --cables 2 --device-settings max_message=8192,{settings}"),
            1,
        );
        let cause = report["findings"][0]["cause"].as_str().unwrap();
        assert!(
            cause.contains("rank 0 rdma_en2 - rank 1 rdma_en2") && cause.contains(why),
            "{cause}"
        );
        assert!(report["cables"][1]["failure"].is_null());
        assert_answers(&report, "short-send=works");
    }
}

#[test]
fn crosswise_cables_fail_and_settle_nothing() {
    let (report, _) = survey("-n 2 --cables 2 --device-settings crosswise=true", 1);
    assert!(
        report["cables"]
            .as_array()
            .unwrap()
            .iter()
            .all(|cable| cable["failure"].is_string())
    );
    assert_answers(&report, "short-send=untried");
}

#[test]
fn a_dead_queue_pair_is_not_taken_for_a_dead_cable() {
    let site = Site::new();
    // Counting takes the device's first 32, and the cable test the next.
    let mut command =
        site.limits("-n 2 --link virtual --json --device-settings max_message=8192,dead_qps=33");
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    assert_eq!(
        fields(&report["cables"][0], "failure dead_queue_pairs"),
        "null 1"
    );
}

/// Run it with `scripts/softroce-vm.sh` as Cargo's runner.
#[test]
#[ignore = "needs Soft-RoCE devices"]
fn softroce_is_measured_through_a_hostfile() {
    let site = Site::new();
    let hosts = r#"[{"ssh": "localhost", "ips": ["127.0.0.1"], "rdma": [null, "rxe01"]},
                    {"ssh": "localhost", "ips": [], "rdma": ["rxe10", null]}]"#;
    std::fs::write(site.path("hosts.json"), hosts).unwrap();
    let report = json(&mut site.limits("--hostfile hosts.json --timeout 60"), 0);
    println!("{}", site.read("boltmesh-limits.md"));
    for machine in report["machines"].as_array().unwrap() {
        assert_eq!(machine["source"], "system");
        assert_eq!(fields(&machine["regions"], "measured end"), "1024 stopped");
    }
    assert!(report["cables"][0]["failure"].is_null());
    assert_answers(
        &report,
        "early-send=does-not-wait short-send=works late-region=works large-messages=work",
    );
}
