use std::fs;
use std::io::{BufWriter, Write};
use std::process::Stdio;

use boltmesh_trace::format::{COUNT_AT, Call, Header, Shape, file_name};
use serde_json::{Value, json};

use crate::harness::{Launch, Site, eventually, signal};

/// A rank that makes this many all-reduces of 4 KiB, and a tenth as many to warm up.
fn all_reduces(site: &Site, calls: usize) -> String {
    let case = json!({"collective": "all-reduce", "ranks": 2, "dtype": "f32", "op": "sum", "count": 1024, "in_place": true});
    let command = site.path("bin/boltmesh");
    format!(
        "echo '{}' >$MLX_RANK.in; echo $$ >$MLX_RANK.pid; exec {command:?} __bench <$MLX_RANK.in",
        json!([[case], {"Calls": calls}])
    )
}

fn report(site: &Site, options: &str) -> Value {
    site.json(&format!("trace {options}"))
}

#[test]
fn every_call_is_reported_in_every_form() {
    let site = Site::new();
    site.shell("-n 2 --link virtual --trace <i>t", &all_reduces(&site, 100))
        .finish()
        .output();
    let found = report(&site, "<i>t --html page.html --perfetto events.json");
    let rows = found["operations"].as_array().unwrap();
    let row = rows.iter().find(|row| row["bytes"] == 4096).unwrap();
    assert_eq!(
        (&row["operation"], &row["dtype"], &row["count"]),
        (&json!("all_reduce"), &json!("f32"), &json!(112))
    );
    assert_eq!(
        (&found["source"], &found["clock"]["method"]),
        (&json!("virtual"), &json!("shared"))
    );
    assert!(
        site.path("work/<i>t/rank-1.trace")
            .metadata()
            .unwrap()
            .len()
            < 16 << 10
    );

    let read = |name: &str| fs::read_to_string(site.path("work").join(name)).unwrap();
    assert!(read("page.html").contains("&lt;i&gt;t") && !read("page.html").contains("<i>"));
    let events: Value = serde_json::from_str(&read("events.json")).unwrap();
    let events = events["traceEvents"].as_array().unwrap();
    assert_eq!(
        events
            .iter()
            .filter(|event| event["args"]["bytes"] == 4096)
            .count(),
        224
    );
    let text = site.command("trace <i>t").finish().output();
    assert!(
        text.contains("4 KiB f32") && text.contains("hand-off"),
        "{text}"
    );
}

#[test]
fn a_killed_job_leaves_its_last_calls() {
    let site = Site::new();
    let job = site
        .shell(
            "-n 2 --trace t --trace-calls 100",
            &all_reduces(&site, 10_000_000),
        )
        .start();
    eventually("the ring to go round", || {
        let live = site.command("trace --json t").finish().stdout;
        serde_json::from_str::<Value>(&live)
            .is_ok_and(|live| live["overwritten_calls"].as_u64() > Some(0))
    });
    signal(site.pid_in("1.pid"), libc::SIGKILL);
    job.finish().expect(137, "rank 1");
    let found = report(&site, "t");
    assert!(
        (96..100).contains(&found["calls"].as_u64().unwrap()),
        "{found:#}"
    );
    assert_eq!(found["unfinished"][0]["rank"], 0);
    assert_eq!(
        site.path("work/t/rank-1.trace").metadata().unwrap().len(),
        4096 + 100 * 32
    );
}

#[test]
fn faulty_directories_are_explained() {
    let site = Site::new();
    let trace = |name: &str| site.command(&format!("trace {name}")).finish();
    trace("a").expect(1, "cannot read the directory a: it does not exist");
    for name in ["a", "b"] {
        site.shell(&format!("-n 2 --trace {name}"), &all_reduces(&site, 10))
            .finish()
            .output();
    }
    fs::rename(
        site.path("work/b/rank-1.trace"),
        site.path("work/a/rank-1.trace"),
    )
    .unwrap();
    trace("a").expect(1, "is not rank 1 of the job");
    assert!(trace("b").output().contains("Rank 1's file is missing"));
    fs::write(site.path("work/b/rank-0.trace"), "words").unwrap();
    trace("b").expect(1, "is not a boltmesh trace");

    fs::write(site.path("work/a/mine.txt"), "kept").unwrap();
    trace("a/mine.txt").expect(1, "it is a file");
    site.shell("-n 2 --trace a", "true")
        .finish()
        .expect(0, "never joined");
    assert_eq!(site.files_in("work/a"), [site.path("work/a/mine.txt")]);
    trace("a").expect(1, "holds no trace");
    site.shell("-n 2 --trace a/mine.txt", "true")
        .finish()
        .expect(1, "cannot write a trace");
}

#[test]
fn a_page_says_where_its_trace_came_from_and_what_it_shows() {
    let site = Site::new();
    let options = "-n 2 --trace t --env HF_TOKEN=hush";
    let mut job = site.shell(options, &all_reduces(&site, 10));
    job.args(["--model", "some/<model>"]).finish().output();
    let found = report(&site, "t --html page.html");
    let page = fs::read_to_string(site.path("work/page.html")).unwrap();
    for words in [
        "command: boltmesh run -n 2 --trace t --env HF_TOKEN=... ",
        "<h1>boltmesh trace: some/&lt;model&gt;",
        &format!(
            "recorded on {} at ",
            &found["recorded"].as_str().unwrap()[..10]
        ),
        concat!("UTC by boltmesh ", env!("CARGO_PKG_VERSION")),
        found["job"]["machines"][0]["system"].as_str().unwrap(),
        "<h2>Conclusion</h2>\n<ul>\n<li>Transfer takes",
    ] {
        assert!(page.contains(words), "{words}: {page}");
    }

    // A job that never starts leaves the trace its label, and no other job's trace takes it over.
    site.command("run -n 2 --trace t absent")
        .finish()
        .expect(127, "absent");
    assert_eq!(report(&site, "t")["job"], found["job"]);
    site.shell("-n 2 --trace u", &all_reduces(&site, 10))
        .finish()
        .output();
    let label = |folder| site.path("work").join(folder).join("boltmesh-job.json");
    fs::copy(label("t"), label("u")).unwrap();
    assert_eq!(report(&site, "u")["job"], Value::Null);
    fs::write(label("t"), "{").unwrap();
    assert_eq!(report(&site, "t")["job"], Value::Null);
}

#[test]
fn a_long_trace_needs_about_as_much_memory_as_its_files() {
    const CALLS: u64 = 500_000;
    let site = Site::new();
    // The most memory that `trace` holds for two machines' files of so many calls, and their size.
    let measure = |calls: u64| {
        fs::create_dir_all(site.path("work/t")).unwrap();
        let mut file_bytes = 0;
        for rank in 0..2 {
            let header = Header {
                rank,
                ranks: 2,
                host: rank.to_string(),
                slots: 1 << 20,
                ticks_per_us: 1.0,
                ..Header::default()
            };
            let mut page = header.encode();
            page[COUNT_AT..][..8].copy_from_slice(&calls.to_le_bytes());
            let file = fs::File::create(site.path("work/t").join(file_name(rank))).unwrap();
            let mut file = BufWriter::new(file);
            file.write_all(&page).unwrap();
            for number in 1..=calls {
                // Tokens of 20 sums.
                let start = 100 * number + 500 * (number / 20) + rank as u64;
                let call = Call {
                    start,
                    end: start + 10,
                    group: 0,
                    number: number as u32,
                    shape: Shape {
                        operation: 1,
                        dtype: 10,
                        bytes: 8192,
                    },
                    peer: 0,
                };
                file.write_all(call.encode().map(u64::to_le_bytes).as_flattened())
                    .unwrap();
            }
            file.flush().unwrap();
            file_bytes += header.used_bytes(calls);
        }
        let mut trace = site.command("trace t --html page.html");
        let pid = trace.stdout(Stdio::null()).spawn().unwrap().id();
        // SAFETY: all zeros is a valid `rusage`, and `wait4` writes only to what it is given.
        let (status, usage) = unsafe {
            let (mut status, mut usage) = (-1, std::mem::zeroed::<libc::rusage>());
            libc::wait4(pid as i32, &mut status, 0, &mut usage);
            (status, usage)
        };
        assert_eq!(status, 0);
        let unit = if cfg!(target_os = "macos") { 1 } else { 1024 };
        (usage.ru_maxrss as u64 * unit, file_bytes)
    };
    let ((least, _), (held, file_bytes)) = (measure(100), measure(CALLS));
    assert!(
        held < least + file_bytes * 3 / 2,
        "{held} bytes for {file_bytes}, beside {least}"
    );
}
