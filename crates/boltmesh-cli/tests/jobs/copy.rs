//! `boltmesh copy`, with every rank on this machine.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::harness::*;

const MIB: u64 = 1 << 20;
const BLOCK: u64 = 4 * MIB;
const ODD: &str = "a b'\"$HOME\n*";

/// Writes a file in which no two pages are alike.
fn fill(path: &Path, bytes: u64) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let mut file = File::create(path).unwrap();
    let mut chunk: Vec<_> = (0..MIB).map(|index| (index % 251) as u8).collect();
    for start in (0..bytes).step_by(chunk.len()) {
        for (page, at) in chunk.chunks_mut(4096).zip(start..) {
            page[..8].copy_from_slice(&(at ^ bytes << 32).to_le_bytes());
        }
        file.write_all(&chunk[..(bytes - start).min(MIB) as usize])
            .unwrap();
    }
}

/// Every entry below `root`, with what it is and holds.
fn tree(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut entries, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten() {
            let path = entry.unwrap().path();
            let item = path.symlink_metadata().unwrap();
            let what = if item.is_symlink() {
                format!("link to {:?}", path.read_link().unwrap())
            } else if item.is_dir() {
                folders.push(path.clone());
                "folder".into()
            } else {
                format!("{:o} {:x}", item.mode(), xxh3_64(&fs::read(&path).unwrap()))
            };
            entries.insert(path.strip_prefix(root).unwrap().into(), what);
        }
    }
    entries
}

/// A site whose `work/model` has every kind of entry, and files round the size of a block.
fn site() -> Site {
    let site = Site::new();
    let path = |name: &str| site.path("work/model").join(name);
    for (name, bytes) in [
        ("big", 2 * BLOCK + 1),
        ("deep/er/block", BLOCK),
        ("empty", 0),
        (ODD, 9),
    ] {
        fill(&path(name), bytes);
    }
    fs::set_permissions(path("big"), Permissions::from_mode(0o444)).unwrap();
    fs::create_dir(path("hollow")).unwrap();
    symlink("../big", path("deep/link")).unwrap();
    symlink("deep", path("folder-link")).unwrap();
    site
}

/// Copies, and returns each rank's counts of files copied and skipped, and of bytes written.
#[track_caller]
fn copy(site: &Site, words: &str) -> Vec<[u64; 3]> {
    let report = site.json(&format!("copy {words}"));
    let counts = |rank: &Value| {
        ["copied", "skipped", "written_bytes"].map(|key| rank[key].as_u64().unwrap())
    };
    report["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(counts)
        .collect()
}

#[track_caller]
fn assert_copies(site: &Site, ranks: usize) {
    let source = tree(&site.path("work/model"));
    for rank in 0..ranks {
        assert_eq!(
            tree(&site.path(&format!("work/to{rank}"))),
            source,
            "rank {rank}"
        );
    }
}

fn spoil(path: &Path, offset: u64) {
    fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(b"spoilt", offset).unwrap();
}

#[test]
fn a_folder_arrives_over_every_cable_and_is_not_sent_twice() {
    for cabling in ["-n 3 --cables 2", "-n 3 --topology line"] {
        let site = site();
        let words =
            format!("{cabling} --link virtual --device-report device.json model to{{rank}}");
        let cable_bytes = || {
            let report = fs::read(site.path("work/device.json")).unwrap();
            let report: Value = serde_json::from_slice(&report).unwrap();
            let bytes = |cable: &Value| {
                [0, 1]
                    .map(|end| cable["ends"][end]["sent_bytes"].as_u64().unwrap())
                    .iter()
                    .sum()
            };
            report["cables"]
                .as_array()
                .unwrap()
                .iter()
                .map(bytes)
                .collect::<Vec<u64>>()
        };
        assert_eq!(copy(&site, &words), [[6, 0, 3 * BLOCK + 10]; 3]);
        assert_copies(&site, 3);
        let modified = |path| site.path(path).metadata().unwrap().modified().unwrap();
        assert_eq!(modified("work/to2/big"), modified("work/model/big"));
        let first = cable_bytes();
        assert_eq!(copy(&site, &words), [[0, 6, 0]; 3]);
        // What remains is the cables' test of themselves.
        let second = cable_bytes();
        assert!(
            first
                .iter()
                .zip(&second)
                .all(|(first, second)| *first > second + MIB),
            "{first:?} {second:?}"
        );
    }
}

#[test]
fn what_differs_stays_until_it_is_to_be_replaced_and_nothing_is_deleted() {
    let site = site();
    copy(&site, "-n 2 model to{rank}");
    let path = |name: &str| site.path("work/to1").join(name);
    spoil(&path("big"), BLOCK);
    fs::write(path("empty"), "no longer").unwrap();
    fs::remove_file(path("deep/link")).unwrap();
    symlink("elsewhere", path("deep/link")).unwrap();
    fs::write(path("own"), "the user's").unwrap();
    let before = tree(&path(""));
    fs::remove_file(path(ODD)).unwrap();

    let refused = site.command("copy -n 2 --json model to{rank}").finish();
    let refused = refused.expect(
        1,
        "on rank 1: big, deep/link and empty differ from the source",
    );
    let report: Value = serde_json::from_str(&refused.stdout).unwrap();
    assert_eq!(
        report["ranks"][1]["differing"],
        json!(["big", "deep/link", "empty"])
    );
    assert_eq!(tree(&path("")), before);

    assert_eq!(
        copy(&site, "-n 2 --replace model to{rank}"),
        [[0, 6, 0], [3, 3, BLOCK]]
    );
    fs::remove_file(path("own")).unwrap();
    assert_copies(&site, 2);

    fs::remove_file(path("big")).unwrap();
    fill(&path("big/precious"), 1);
    site.command("copy -n 2 --replace model to{rank}")
        .finish()
        .expect(1, "big differs");
    assert!(path("big/precious").exists());
}

#[test]
fn links_in_the_destination_lead_no_write_out_of_it() {
    let site = site();
    let outside = site.path("work/outside");
    fill(&outside.join("er/block"), 7);
    fill(&outside.join("big"), 2 * BLOCK + 1);
    spoil(&outside.join("big"), 0);
    let before = tree(&outside);
    fs::create_dir(site.path("work/to0")).unwrap();
    for (link, target) in [("deep", ""), ("big", "big"), ("empty", "new")] {
        symlink(outside.join(target), site.path("work/to0").join(link)).unwrap();
    }
    site.command("copy -n 1 model to0")
        .finish()
        .expect(1, "big, deep and empty differ");
    copy(&site, "-n 1 --replace model to0");
    assert_copies(&site, 1);
    symlink(&outside, site.path("work/to0/.boltmesh-copy")).unwrap();
    site.command("copy -n 1 model to0")
        .finish()
        .expect(1, "is a link");
    assert_eq!(tree(&outside), before);
}

#[test]
fn a_cached_model_keeps_its_links_and_brings_what_they_lead_to() {
    let site = Site::new();
    let hub = site.path("home/hf/hub");
    let model = hub.join("models--org--tiny");
    fill(&model.join("blobs/aa"), 100);
    fill(&hub.join("blobs/shared"), 200);
    fill(&model.join("refs/main"), 3);
    fs::create_dir_all(model.join("snapshots/abc")).unwrap();
    symlink("../../blobs/shared", model.join("blobs/bb")).unwrap();
    for (name, blob) in [("config.json", "aa"), ("weights", "bb")] {
        symlink(
            format!("../../blobs/{blob}"),
            model.join("snapshots/abc").join(name),
        )
        .unwrap();
    }
    fill(&model.join("blobs/cc.incomplete"), 5);
    let mut by_name = site.command("copy -n 2 org/tiny ~/hub{rank}");
    by_name
        .env_remove("HF_HUB_CACHE")
        .env("HF_HOME", site.path("home/hf"));
    by_name.finish().expect(0, "cc.incomplete is left out");
    let snapshot = site.path("home/hub1/models--org--tiny/snapshots/abc");
    assert_eq!(
        snapshot.join("weights").read_link().unwrap(),
        Path::new("../../blobs/bb")
    );

    copy(
        &site,
        "-n 2 ../home/hf/hub/models--org--tiny/snapshots/abc plain{rank}",
    );
    assert!(!site.path("work/plain1/weights").is_symlink());
    for folder in [snapshot, site.path("work/plain1")] {
        for name in ["config.json", "weights"] {
            let original = fs::read(model.join("snapshots/abc").join(name)).unwrap();
            assert_eq!(fs::read(folder.join(name)).unwrap(), original);
        }
    }
}

#[test]
fn ranks_that_see_one_folder_fill_it_once_and_a_file_can_be_the_source() {
    let site = site();
    let mut counts = copy(&site, "-n 3 --link tcp model to0");
    counts.sort_unstable();
    assert_eq!(counts, [[0; 3], [0; 3], [6, 0, 3 * BLOCK + 10]]);
    assert_copies(&site, 1);
    assert!(
        site.command("copy -n 2 model")
            .finish()
            .output()
            .contains("Nothing to copy")
    );
    assert_eq!(
        copy(&site, "-n 2 model/deep/link one{rank}"),
        [[1, 0, 2 * BLOCK + 1]; 2]
    );
    let file = |folder, name| tree(&site.path(folder))[Path::new(name)].clone();
    assert_eq!(file("work/one1", "link"), file("work/model", "big"));
}

#[test]
fn what_cannot_be_copied_is_refused_and_changes_nothing() {
    let site = site();
    fs::create_dir_all(site.path("work/busy/.boltmesh-copy")).unwrap();
    let lock = File::create(site.path("work/busy/.boltmesh-copy/lock")).unwrap();
    lock.lock().unwrap();
    let before = tree(&site.path("work"));
    for (words, code, complaint) in [
        ("./nowhere to", 1, "cannot find"),
        ("org/none to", 1, "no model of that name"),
        ("/dev/null to", 1, "neither a file nor a folder"),
        ("model model/in{rank}", 1, "one inside the other"),
        ("model .", 1, "one inside the other"),
        ("model/deep model/big", 1, "is not a folder"),
        ("model busy", 1, "on rank 0 and rank 1: another copy"),
        ("model to --from 2", 2, "from 0 to 1"),
    ] {
        site.command(&format!("copy -n 2 {words}"))
            .finish()
            .expect(code, complaint);
    }
    assert_eq!(tree(&site.path("work")), before);
}

#[test]
fn a_source_larger_than_the_disk_is_refused_before_any_byte_is_written() {
    let site = site();
    let sparse = File::create(site.path("work/model/huge")).unwrap();
    sparse.set_len(8 << 40).unwrap();
    let refused = site.command("copy -n 2 model to{rank}").finish();
    refused.expect(1, "of free space, and the copy needs 16 TiB");
    assert!(site.files_in("work/to1").is_empty());
}

#[test]
fn a_draft_of_what_the_source_no_longer_has_is_removed_and_named() {
    let site = Site::new();
    let drafts = site.path("work/to0/.boltmesh-copy");
    fill(&site.path("work/model/renamed"), 100);
    fill(&site.path("work/model/now-a-folder/file"), 100);
    for name in ["weights", "now-a-folder"] {
        let draft = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(name.as_bytes()));
        fill(&drafts.join(draft), MIB);
    }
    let copy = site.command("copy -n 2 --json model to{rank}").finish();
    let report: Value = serde_json::from_str(&copy.stdout).unwrap();
    copy.expect(0, "on rank 0: removed 2 partial files (2 MiB)");
    assert_eq!(report["ranks"][0]["discarded_bytes"], 2 * MIB);
    assert_copies(&site, 2);
}

#[test]
fn a_write_that_fails_leaves_a_draft_of_which_only_the_good_blocks_are_kept() {
    let site = site();
    fs::remove_file(site.path("work/model/big")).unwrap();
    fill(&site.path("work/model/big"), 10 * BLOCK);
    let limited = site.command("copy -n 2 --link tcp model to{rank}");
    // In blocks of 512 or of 1024 bytes, as the shell may count.
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        "trap '' XFSZ; ulimit -f 20000; exec \"$@\" 2>&1",
        "sh",
    ]);
    shell.arg(limited.get_program()).args(limited.get_args());
    let output = shell
        .current_dir(site.path("work"))
        .env("HOME", site.path("home"))
        .output()
        .unwrap();
    let complaint = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.code() == Some(1) && complaint.contains("to1/big: File too large"),
        "{complaint}"
    );
    assert!(!site.path("work/to1/big").exists());

    let [draft] = &site.files_in("work/to1/.boltmesh-copy")[..] else {
        panic!("one draft")
    };
    let kept = draft.metadata().unwrap().len() / BLOCK;
    spoil(draft, 0);
    let counts = copy(&site, "-n 2 model to{rank}");
    assert_eq!(
        [counts[0][2], counts[1][2]],
        [(11 - kept) * BLOCK, (12 - kept) * BLOCK]
    );
    assert_copies(&site, 2);
}

/// Kills the launcher or a rank `kills` times, each at a random point of the bytes still to come.
fn survives_kills(bytes: u64, kills: u64) {
    let site = Site::new();
    for part in 0..8 {
        fill(&site.path(&format!("work/model/{part}")), bytes / 8 + part);
    }
    let source = tree(&site.path("work/model"));
    let arrived = || {
        let files = [
            site.files_in("work/to2"),
            site.files_in("work/to2/.boltmesh-copy"),
        ]
        .concat();
        files
            .iter()
            .filter_map(|path| Some(path.metadata().ok()?.len()))
            .sum::<u64>()
    };
    let mut most_kib = 0;
    for round in 0..kills {
        let random = getrandom::u64().unwrap();
        let before = arrived().min(bytes);
        let point = before + random % (2 * (bytes - before) / (kills + 1 - round) + 1);
        let mut job = site
            .command("copy -n 3 --link virtual model to{rank}")
            .start();
        while arrived() < point && job.child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Until it is waited for, a launcher that has ended keeps its process id.
        if job.child.try_wait().unwrap().is_some() {
            continue;
        }
        let family = descendants(job.pid());
        most_kib = most_kib.max(family.iter().map(|(_, kib)| kib).sum());
        // SAFETY: takes only numbers. The process may have ended by now.
        unsafe {
            libc::kill(
                family[(random >> 40) as usize % family.len()].0,
                libc::SIGKILL,
            )
        };
        job.finish();
        eventually("the ranks' end", || {
            !family.iter().any(|&(pid, _)| is_alive(pid))
        });
        for rank in 0..3 {
            let mut visible = tree(&site.path(&format!("work/to{rank}")));
            visible.retain(|path, _| !path.starts_with(".boltmesh-copy"));
            assert!(
                visible.iter().all(|(path, what)| source[path] == *what),
                "at byte {point}"
            );
        }
    }
    let written = copy(&site, "-n 3 --link virtual model to{rank}")[2][2];
    assert_copies(&site, 3);
    println!("the last run wrote {written} bytes; all processes together held {most_kib} KiB");
    assert!(most_kib < 256 << 10, "{most_kib} KiB");
}

/// A process and all below it, each with its resident memory in KiB.
fn descendants(pid: i32) -> Vec<(i32, u64)> {
    let table = Command::new("ps")
        .args(["-axo", "pid=,ppid=,rss="])
        .output()
        .unwrap()
        .stdout;
    let table = String::from_utf8(table).unwrap();
    let numbers: Vec<i32> = table
        .split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect();
    let rows = numbers.as_chunks().0.iter();
    let mut family = vec![(pid, 0)];
    let mut next = 0;
    while let Some(&(parent, _)) = family.get(next) {
        for &[pid, ppid, kib] in rows.clone() {
            if pid == parent {
                family[next].1 = kib as u64;
            } else if ppid == parent {
                family.push((pid, 0));
            }
        }
        next += 1;
    }
    family
}

#[test]
fn a_killed_copy_shows_only_whole_files_and_carries_on() {
    survives_kills(96 * MIB, 3);
}

#[test]
#[ignore = "writes 8 GiB"]
fn heavy_a_copy_of_2_gib_survives_kills_in_bounded_memory() {
    survives_kills(2048 * MIB, 6);
}
