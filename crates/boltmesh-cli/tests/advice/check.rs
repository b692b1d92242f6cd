//! `check`, and the usage of `discover` and `doctor`. Tests against mock Macs are in `tests/macs`
//! at the root of the repository.

use serde_json::Value;

use crate::Desk;

const LINE: &str = "[[null, \"rdma_en2\", null],\n [\"rdma_en2\", null, \"rdma_en3\"],\n [null, \"rdma_en2\", null]]";

/// A desk with a file `f.json`, and with no ssh to be found.
fn beside(file: &str) -> Desk {
    let mut desk = Desk::new();
    desk.write("f.json", file);
    desk.variables.push(("PATH", "/nowhere".into()));
    desk
}

#[test]
fn check_points_at_the_character() {
    let expected = "  at f.json:2:21\n  |  [\"rdma_en2\", null, \"en3\"],\n  |                     ^\n  next: that is the network interface";
    beside(&LINE.replace("rdma_en3", "en3")).expect("check f.json", 1, expected);
}

#[test]
fn check_fails_on_errors_only_and_reports_as_json() {
    for (library, status, severity) in [("boltmesh", 0, "note"), ("jaccl", 1, "error")] {
        let (actual, text) = beside(LINE).run(&format!("check f.json --json --for {library}"));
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
        beside("\x1b[2J").expect(&format!("check {path}"), 1, expected);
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
        beside("").expect(line, 2, "");
    }
}

#[test]
fn a_missing_ssh_and_a_bad_hostfile_are_named() {
    let desk = beside("[{\"ssh\": \"a\"},]");
    desk.expect("doctor --hosts a", 1, "ssh could not be run");
    desk.expect("discover --hostfile f.json", 1, "trailing comma (line 1)");
}
