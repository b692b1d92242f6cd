//! The diagnoses of one machine.

use boltmesh_driver_probe::{Probe, Request};
use serde_json::Value;

use crate::harness::{Site, fabric, fields, json};

const DIAGNOSIS: &str = "advertised measured end counts scope cause";

fn measure(ports: usize, settings: &str, code: i32) -> Value {
    let names = &["rdma_en2", "rdma_en3"][..ports];
    json(
        &mut Site::new().limits_on(&fabric(names, names, settings), ""),
        code,
    )
}

#[test]
fn each_scope_is_told_apart_whether_the_driver_refuses_or_crashes() {
    for (setting, scope) in [
        ("device", "device"),
        ("process", "process"),
        ("pd", "protection-domain"),
    ] {
        for (driver, end) in [("at_mr_cap=refuse", "refused"), ("harsh", "crashed")] {
            for ports in [1, 2] {
                let settings = format!("{driver},mr_scope={setting}");
                let report = measure(ports, &settings, 0);
                let diagnosis = fields(&report["machines"][0]["regions"], DIAGNOSIS);
                assert_eq!(
                    diagnosis,
                    format!("100 100 {end} regions {scope} driver"),
                    "{settings} on {ports}"
                );
            }
        }
    }
}

#[test]
fn a_cap_below_the_advertised_one_is_blamed_only_as_far_as_is_known() {
    for (ports, settings, expected) in [
        (
            1,
            "mr_cap=40,mr_scope=process",
            "100 40 refused regions process driver",
        ),
        (
            2,
            "mr_cap=40",
            "100 40 refused regions device likely-driver",
        ),
        (
            2,
            "mr_cap=40,at_mr_cap=crash",
            "100 40 crashed regions device likely-driver",
        ),
        (1, "mr_cap=40", "100 40 refused regions device unknown"),
    ] {
        let report = measure(ports, settings, 0);
        assert_eq!(
            fields(&report["machines"][0]["regions"], DIAGNOSIS),
            expected
        );
    }
}

#[test]
fn needs_are_set_against_the_measured_cap() {
    for (cap, fits) in [
        (128, [true; 4]),
        (127, [true, true, true, false]),
        (63, [true, true, false, false]),
    ] {
        let report = measure(1, &format!("mr_cap={cap}"), 0);
        let needs = report["needs"].as_array().unwrap().iter();
        let needs: Vec<_> = needs.map(|need| fields(need, "regions fits")).collect();
        let expected: Vec<_> = [2, 32, 64, 128]
            .iter()
            .zip(fits)
            .map(|(need, fits)| format!("{need} {fits}"))
            .collect();
        assert_eq!(needs, expected);
    }
    assert_eq!(measure(1, "mr_cap=1", 1)["findings"][0]["code"], "regions");
}

#[test]
fn queue_pairs_are_counted() {
    for (settings, expected) in [
        ("max_qp=10", "10 10 device driver"),
        ("harsh", "3 3 device driver"),
        ("macos27", "3 2 device likely-driver"),
    ] {
        let report = measure(1, settings, 0);
        assert_eq!(
            fields(
                &report["machines"][0]["queue_pairs"],
                "advertised measured scope cause"
            ),
            expected
        );
    }
}

#[test]
fn regions_that_another_program_holds_are_not_blamed_on_the_driver() {
    for (near, far, queue_pairs, expected) in [
        (
            &["rdma_en2", "rdma_en3"][..],
            &["rdma_en4", "rdma_en5"][..],
            0,
            "100 36 held",
        ),
        (&["rdma_en6"], &["rdma_en7"], 1, "36 36 likely-held"),
    ] {
        let fabric = fabric(near, far, "max_mr=100");
        let mut holder = Probe::new(Some(fabric.attach().unwrap()));
        let device = || near[0].to_owned();
        for request in [
            Request::Regions {
                device: device(),
                second_domain: false,
                bytes: 4096,
                access: 7,
                most: 64,
            },
            Request::QueuePairs {
                device: device(),
                depth_frames: 16,
                most: queue_pairs,
            },
        ] {
            holder.serve(request, &mut drop);
        }
        let report = json(&mut Site::new().limits_on(&fabric, ""), 0);
        assert_eq!(
            fields(&report["machines"][0]["regions"], "measured fewest cause"),
            expected
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn another_library_may_print_count_bytes_or_hang() {
    needs_verbs_header!();
    let (site, fabric) = (
        Site::new(),
        fabric(&["rdma_en2"], &["rdma_en2"], "max_mr=4096"),
    );
    let library = site.compile(
        include_str!("odd_driver.c"),
        &["-shared", "-fPIC", "-Wl,--no-as-needed"],
    );
    let report = json(
        site.limits_on(&fabric, "")
            .env("BOLTMESH_VERBS_LIB", &library),
        0,
    );
    assert_eq!(
        fields(
            &report["machines"][0]["regions"],
            "measured counts scope cause"
        ),
        "40 bytes process locked-memory"
    );
    assert!(report["needs"][2]["fits"].is_null());

    let mut hanging = site.limits_on(&fabric, "--timeout 4 --env HANG=1");
    let report = json(hanging.env("BOLTMESH_VERBS_LIB", &library), 1);
    assert_eq!(
        fields(&report["machines"][0]["regions"], "measured end"),
        "40 hung"
    );
    assert_eq!(report["findings"][0]["code"], "hung");
}
