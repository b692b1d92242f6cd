//! `check`, and the usage of `discover` and `doctor`. Tests against mock Macs are in `tests/macs`
//! at the root of the repository.

use std::process::Command;

use serde_json::Value;

const LINE: &str = "[[null, \"rdma_en2\", null],\n [\"rdma_en2\", null, \"rdma_en3\"],\n [null, \"rdma_en2\", null]]";

/// Runs the command beside a file `f.json`, with no ssh to be found; gives its status and all its output.
fn boltmesh(file: &str, arguments: &[&str]) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("f.json"), file).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_boltmesh"));
    let output = command
        .args(arguments)
        .current_dir(&folder)
        .env("PATH", folder.path())
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn check_points_at_the_character() {
    let (status, text) = boltmesh(&LINE.replace("rdma_en3", "en3"), &["check", "f.json"]);
    assert_eq!(status, 1);
    let expected = "  at f.json:2:21\n  |  [\"rdma_en2\", null, \"en3\"],\n  |                     ^\n  next: that is the network interface";
    assert!(text.contains(expected), "{text}");
}

#[test]
fn check_fails_on_errors_only_and_reports_as_json() {
    for (library, status, severity) in [("boltmesh", 0, "note"), ("jaccl", 1, "error")] {
        let (actual, text) = boltmesh(LINE, &["check", "f.json", "--json", "--for", library]);
        let report: Value = serde_json::from_str(&text).unwrap();
        assert_eq!((actual, &report["ok"]), (status, &Value::from(status == 0)));
        assert_eq!(report["findings"][0]["severity"], severity);
        assert_eq!(report["findings"][0]["line"], 1);
        assert_eq!(report["jaccl"]["missing"], serde_json::json!([[0, 2]]));
    }
}

#[test]
fn a_file_that_is_missing_endless_or_full_of_escapes_gets_a_plain_error() {
    for (path, expected) in [
        ("absent.json", "cannot read absent.json"),
        ("/dev/zero", "larger than 1 MiB"),
        ("f.json", "\\u{1b}[2J"),
    ] {
        let (status, text) = boltmesh("\x1b[2J", &["check", path]);
        assert!(
            status == 1 && text.contains(expected) && !text.contains('\x1b'),
            "{text}"
        );
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    for line in [
        "check",
        "doctor",
        "discover",
        "doctor --hosts a,,b",
        "doctor --hosts a,a",
        "doctor --hosts a --hostfile f.json",
        "discover --hosts=a,-V",
        "discover --hosts a --persist",
        "discover --hosts a --copy",
        "discover --hosts a --undo --auto-setup",
        "discover --hosts a --dot --json",
    ] {
        let (status, text) = boltmesh("", &line.split(' ').collect::<Vec<_>>());
        assert_eq!(status, 2, "{line}: {text}");
    }
}

#[test]
fn a_missing_ssh_and_a_bad_hostfile_are_named() {
    let (status, text) = boltmesh("", &["doctor", "--hosts", "a"]);
    assert!(
        status == 1 && text.contains("ssh could not be run"),
        "{text}"
    );
    let (status, text) = boltmesh("[{\"ssh\": \"a\"},]", &["discover", "--hostfile", "f.json"]);
    assert!(
        status == 1 && text.contains("trailing comma (line 1)"),
        "{text}"
    );
}
