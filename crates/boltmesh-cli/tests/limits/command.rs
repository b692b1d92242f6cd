//! What the command prints and writes, and how it fails.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::harness::{Site, exits, fabric, text};

#[test]
fn the_report_names_nobody_and_its_program_shows_the_same_cap() {
    let site = Site::new();
    let fabric = fabric(
        &["rdma_en2", "roce0a1b2cfffe3d"],
        &["rdma_en2", "rdma_en3"],
        "mr_cap=70,access=1",
    );
    let printed = text(&exits(&mut site.limits_on(&fabric, "-o report.md"), 0).stdout);
    let report = site.read("report.md");
    for shown in [&printed, &report] {
        assert!(
            shown.contains("70, lower than the 100 advertised"),
            "{shown}"
        );
    }
    assert!(report.contains("do not file them as Apple's"));
    assert!(printed.contains("roce0a1b2cfffe3d") && !report.contains("0a1b2c"));
    let (prose, program) = report.split_once("```c\n").unwrap();
    let host = text(&Command::new("uname").arg("-n").output().unwrap().stdout);
    for word in prose.split_whitespace() {
        let word = word.trim_matches(['`', ',', '(', ')']);
        assert!(
            !word.starts_with('/') && word.parse::<std::net::IpAddr>().is_err(),
            "{word}"
        );
    }
    // A short name could be an ordinary word.
    assert!(host.trim().len() < 12 || !report.contains(host.trim()));

    needs_verbs_header!();
    let program = site.compile(program.trim_end().trim_end_matches('`'), &[]);
    let said = text(&exits(Command::new(program).envs(fabric.env(0)), 0).stdout);
    assert!(
        said.contains("max_mr is 100") && said.contains("region 71 was refused"),
        "{said}"
    );
}

#[test]
fn bad_input_is_explained_and_leaves_no_report() {
    let site = Site::new();
    let down = fabric(&["rdma_en2"], &["rdma_en2"], "down=0:rdma_en2");
    for (mut command, code, cause) in [
        (site.limits("-n 2"), 2, "--link virtual"),
        (site.limits("--link virtual"), 2, "-n 2 or more"),
        (site.limits("--idle 0"), 2, "more than 0"),
        (
            site.limits("--hostfile missing.json"),
            1,
            "cannot read missing.json",
        ),
        (
            site.limits("-o missing/report.md"),
            1,
            "cannot write missing/report.md",
        ),
        (
            site.limits("--env BOLTMESH_VERBS_LIB=/missing.so"),
            1,
            "cannot load the verbs library",
        ),
        (site.limits_on(&down, ""), 1, "rdma_en2 is down"),
    ] {
        let said = text(&exits(&mut command, code).stderr);
        assert!(said.contains(cause), "{said}");
        assert!(!site.path("boltmesh-limits.md").exists());
    }
}

#[test]
fn an_interrupted_survey_leaves_the_device_clean() {
    interrupt("-INT", 130);
    interrupt("-QUIT", 131);
}

fn interrupt(signal: &str, code: i32) {
    let (site, fabric) = (
        Site::new(),
        fabric(&["rdma_en2"], &["rdma_en3"], "max_mr=100"),
    );
    let hosts = r#"[{"ssh": "localhost", "ips": ["127.0.0.1"], "rdma": [null, "rdma_en2"]},
                    {"ssh": "localhost", "ips": [], "rdma": ["rdma_en3", null]}]"#;
    std::fs::write(site.path("hosts.json"), hosts).unwrap();
    let mut command = site.limits_on(&fabric, "--hostfile hosts.json --idle 600");
    let mut child = command
        .envs(fabric.env_all().unwrap())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let start = Instant::now();
    while fabric.report().cables[0].bytes() == 0 && start.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(10));
    }
    exits(
        Command::new("kill").args([signal, &child.id().to_string()]),
        0,
    );
    assert_eq!(child.wait().unwrap().code(), Some(code));
    let report = fabric.report();
    assert!(report.cables[0].bytes() > 0);
    assert!(
        !report
            .breaches
            .iter()
            .any(|violation| violation.contains("with-receives")),
        "{:?}",
        report.breaches
    );
    assert!(!site.path("boltmesh-limits.md").exists());
}
