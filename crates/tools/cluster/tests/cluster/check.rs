//! `check`: each fault is named, at its line.

use boltmesh_cluster::check::{Target, check};
use boltmesh_cluster::{Hostfile, Matrix, Severity};

const GOOD: &str = r#"{"backend": "jaccl", "envs": ["A=1"], "hosts": [
  {"ssh": "a.local", "ips": ["192.0.2.1"], "rdma": [null, "rdma_en3", "rdma_en4"]},
  {"ssh": "me@b", "ips": [], "rdma": ["rdma_en5", null, "rdma_en6"]},
  {"ssh": "fe80::1%en0", "rdma": ["rdma_en7", "rdma_en8", null]}
]}"#;

fn found(bytes: &[u8], target: Target) -> Vec<(Severity, &'static str, usize)> {
    let findings = check(bytes, target).findings.into_iter();
    findings
        .map(|finding| {
            (
                finding.severity,
                finding.code,
                finding.place.map_or(0, |place| place.line),
            )
        })
        .collect()
}

fn edited(from: &str, to: &str) -> String {
    assert!(GOOD.contains(from), "{from}");
    GOOD.replacen(from, to, 1)
}

#[test]
fn one_mistake_gives_one_error_at_its_line() {
    assert_eq!(found(GOOD.as_bytes(), Target::Jaccl), []);
    for (from, to, code, line) in [
        (r#", "rdma_en6""#, "", "shape", 3),
        (r#""ssh": "me@b", "#, "", "shape", 3),
        (
            r#", "rdma": ["rdma_en7", "rdma_en8", null]"#,
            "",
            "shape",
            4,
        ),
        (r#""ips": []"#, r#""ips": "192.0.2.2""#, "shape", 3),
        (
            r#""rdma_en8", null"#,
            r#""rdma_en8", "rdma_en9""#,
            "diagonal",
            4,
        ),
        (r#""rdma_en5""#, "null", "one-ended", 2),
        ("rdma_en6", "rdma_en5", "device-twice", 3),
        ("rdma_en6", "en6", "device-name", 3),
        ("rdma_en6", "rdma_enX", "placeholder", 3),
        (r#""192.0.2.1""#, "", "coordinator", 2),
        ("192.0.2.1", "127.0.0.1", "coordinator", 2),
        ("192.0.2.1", "192.0.2.300", "address", 2),
        ("192.0.2.1", "192.168.x.x", "placeholder", 2),
        ("me@b", "<user>@b", "placeholder", 3),
        ("me@b", "b; reboot", "host-name", 3),
        ("me@b", "b:22", "host-name", 3),
        ("me@b", "-F", "host-name", 3),
        ("me@b", "me@A.local", "host-twice", 3),
        ("jaccl", "jacl", "backend", 1),
        ("A=1", "A 1", "env", 1),
    ] {
        assert_eq!(
            found(edited(from, to).as_bytes(), Target::Boltmesh),
            [(Severity::Error, code, line)],
            "{to}"
        );
    }
}

#[test]
fn what_only_jaccl_minds_is_a_note_unless_the_file_is_for_it() {
    let line = edited(r#""rdma_en4""#, "null").replace(r#""rdma_en7""#, "null");
    let unequal = edited(r#""rdma_en3""#, r#"["rdma_en3", "rdma_en2"]"#)
        .replace(r#""rdma_en5""#, r#"["rdma_en5", "rdma_en2"]"#);
    for (text, code) in [(line, "not-a-mesh"), (unequal, "unequal-cables")] {
        assert_eq!(
            found(text.as_bytes(), Target::Boltmesh),
            [(Severity::Note, code, 2)]
        );
        assert_eq!(
            found(text.as_bytes(), Target::Jaccl),
            [(Severity::Error, code, 2)]
        );
    }
}

#[test]
fn an_empty_list_on_the_diagonal_stops_only_mlx_launch() {
    let text = edited("[null,", "[[],");
    for (target, severity) in [
        (Target::Boltmesh, Severity::Warning),
        (Target::Jaccl, Severity::Error),
    ] {
        assert_eq!(found(text.as_bytes(), target), [(severity, "diagonal", 2)]);
    }
}

#[test]
fn a_ring_suits_jaccl_only_in_rank_order() {
    let ring = |order: [usize; 5]| {
        let mut rows = Matrix::uncabled(5).rows().to_vec();
        for step in 0..5 {
            let (i, j) = (order[step], order[(step + 1) % 5]);
            rows[i][j].push("rdma_en2".to_owned());
            rows[j][i].push("rdma_en3".to_owned());
        }
        Matrix::new(rows).unwrap().to_json()
    };
    assert_eq!(
        found(ring([0, 1, 2, 3, 4]).as_bytes(), Target::JacclRing),
        []
    );
    let report = check(ring([0, 2, 1, 4, 3]).as_bytes(), Target::JacclRing);
    assert_eq!(report.findings[0].code, "not-a-ring");
    assert_eq!(report.jaccl.unwrap().ring_order, Some(vec![0, 2, 1, 4, 3]));
}

#[test]
fn other_encodings_are_read_and_named() {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()
    };
    let marked = format!("\u{feff}{GOOD}");
    let expected = Hostfile::parse(GOOD.as_bytes()).unwrap();
    for bytes in [
        marked.clone().into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(GOOD, u16::to_le_bytes),
    ] {
        assert_eq!(Hostfile::parse(&bytes).as_ref(), Ok(&expected));
        assert_eq!(
            found(&bytes, Target::Boltmesh),
            [(Severity::Warning, "encoding", 0)]
        );
    }
    let crlf = edited("rdma_en6", "en6").replace('\n', "\r\n");
    assert_eq!(
        found(crlf.as_bytes(), Target::Boltmesh),
        [(Severity::Error, "device-name", 3)]
    );
    assert_eq!(Hostfile::parse(expected.to_json().as_bytes()), Ok(expected));
}

#[test]
fn the_habit_behind_a_syntax_error_is_named() {
    for (text, cause, line) in [
        (edited("null]}\n", "null]},\n"), "trailing comma", 4),
        (edited("\n]}", "\n],}"), "trailing comma", 5),
        (edited("]},\n", "]}, // first\n"), "comments", 2),
        (format!("{GOOD}\n# end"), "comments", 6),
        (
            edited("\"me@b\"", "\u{201c}me@b\u{201d}"),
            "curly quotes",
            3,
        ),
        (edited("me@b\"", "me@b\u{201d}"), "curly quotes", 3),
        (edited("\"me@b\"", "'me@b'"), "single quotes", 3),
        (edited(" \"me@b", "\u{a0}\"me@b"), "U+00A0", 3),
        (edited("null", "None"), "null", 2),
        (edited("\n]}", ""), "ends before", 4),
        (format!("```json\n{GOOD}\n```"), "code fence", 1),
        ("[".repeat(500_000), "nested", 1),
        ("[".repeat(200_000) + &"]".repeat(200_000), "nested", 1),
        (
            "{\"a\":".repeat(100_000) + "1" + &"}".repeat(100_000),
            "nested",
            1,
        ),
    ] {
        let findings = check(text.as_bytes(), Target::Boltmesh).findings;
        assert!(
            findings[0].diagnostic.cause.contains(cause),
            "{cause}: {findings:?}"
        );
        assert_eq!(findings[0].place.as_ref().unwrap().line, line, "{cause}");
    }
    assert_eq!(
        found(&vec![b' '; 2 << 20], Target::Boltmesh),
        [(Severity::Error, "too-large", 0)]
    );
}

#[test]
fn check_passes_no_damaged_file_that_the_parsers_refuse() {
    let mut random = fastrand::Rng::with_seed(5);
    let pieces = [
        "\"", ",", "[", "]", "{}", "null", "7", "\u{201c}", "\n", "\\", "\\ud800", "\0", "", "[]",
    ];
    let mut passed = 0;
    for _ in 0..20_000 {
        let mut bytes = GOOD.as_bytes().to_vec();
        let start = random.usize(..bytes.len());
        let end = bytes.len().min(start + random.usize(..14));
        bytes.splice(start..end, random.choice(pieces).unwrap().bytes());
        let ok = found(&bytes, Target::Boltmesh)
            .iter()
            .all(|finding| finding.0 != Severity::Error);
        let readable = Hostfile::parse(&bytes).is_ok() | Matrix::parse(&bytes).is_ok();
        assert!(readable || !ok, "{}", String::from_utf8_lossy(&bytes));
        passed += usize::from(ok);
    }
    assert!((100..10_000).contains(&passed), "{passed}");
}

#[test]
fn a_fault_of_a_rank_names_its_host_too() {
    for (from, to, expected) in [
        (r#", "rdma_en6""#, "", "the row of rank 1 (me@b) has 2"),
        (
            r#""rdma_en5""#,
            "null",
            "rank 0 (a.local) lists 1 device to rank 1 (me@b), but",
        ),
        (
            r#""rdma_en5""#,
            "5",
            "of rank 1 (me@b) for rank 0 (a.local) is",
        ),
        ("rdma_en6", "rdma_en5", "rank 1 (me@b) uses"),
        ("rdma_en6", "en6", "a device of rank 1 (me@b)"),
        (r#""ips": []"#, r#""ips": 7"#, "of rank 1 (me@b) is"),
        (
            r#""ips": []"#,
            r#""ips": ["b"]"#,
            "an address of rank 1 (me@b)",
        ),
        ("192.0.2.1", "127.0.0.1", "reach rank 0 (a.local)"),
    ] {
        let findings = check(edited(from, to).as_bytes(), Target::Boltmesh).findings;
        assert!(
            findings[0].diagnostic.cause.contains(expected),
            "{findings:?}"
        );
    }
}
