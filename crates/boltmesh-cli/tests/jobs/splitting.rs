//! What `run` tells the loader that splits models.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::ptr::null_mut;

use serde_json::json;

use crate::harness::*;

const SHOW: &str = "echo $MLX_RANK $BOLTMESH_SPLIT $BOLTMESH_SHARES $BOLTMESH_CONTEXT \
    $BOLTMESH_IGNORE_MEMORY $BOLTMESH_HOST $BOLTMESH_PROGRESS $BOLTMESH_GENERATE";

/// Four hosts in a line. The one that is not this machine is never started.
fn site_with_a_line() -> Site {
    let site = Site::new();
    let hosts = json!([
        {"ssh": "localhost", "rdma": [null, "a", null, null]},
        {"ssh": "127.0.0.1", "rdma": ["b", null, "c", null]},
        {"ssh": "me@between", "rdma": [null, "d", null, "e"]},
        {"ssh": "localhost", "rdma": [null, null, "f", null]},
    ]);
    fs::write(site.path("work/hosts.json"), hosts.to_string()).unwrap();
    site
}

#[test]
fn every_rank_gets_the_options() {
    let options = "-n 2 --split 2X1 --shares 3,0.5 --context 32k --ignore-memory";
    let output = Site::new().shell(options, SHOW).finish().output();
    assert_eq!(
        sorted_lines(&output),
        ["0 2x1 3,0.5 32768 1", "1 2x1 3,0.5 32768 1"]
    );
}

#[test]
fn settings_are_inherited_and_facts_about_another_job_are_not() {
    let site = Site::new();
    let mut command = site.shell("-n 1 --context 9", SHOW);
    command.envs([("BOLTMESH_SPLIT", "pipeline"), ("BOLTMESH_CONTEXT", "5")]);
    for fact in ["BOLTMESH_GENERATE", "BOLTMESH_HOST", "BOLTMESH_PROGRESS"] {
        command.env(fact, "1");
    }
    assert_eq!(command.finish().output(), "0 pipeline 9\n");
}

#[test]
fn fast_sync_sets_mlxs_variable_unless_the_user_has() {
    let site = Site::new();
    let run = |options: &str, env: &[(&str, &str)]| {
        let script = "echo $BOLTMESH_FAST_SYNC/$MLX_METAL_FAST_SYNCH";
        let mut command = site.shell(&format!("-n 1 {options}"), script);
        command.envs(env.iter().copied()).finish()
    };
    assert_eq!(run("", &[]).output(), "/\n");
    assert_eq!(run("--fast-sync decode", &[]).output(), "decode/\n");
    let (on, empty) = (("BOLTMESH_FAST_SYNC", "on"), ("MLX_METAL_FAST_SYNCH", ""));
    assert_eq!(run("", &[on, empty]).output(), "on/1\n");
    assert_eq!(run("--fast-sync off", &[on]).output(), "off/0\n");
    let overridden = run("--fast-sync off --env MLX_METAL_FAST_SYNCH=1", &[]);
    let overridden = overridden.expect(0, "which overrides --fast-sync off");
    assert_eq!(overridden.stdout, "off/1\n");
    run("", &[("BOLTMESH_FAST_SYNC", "1")]).expect(2, "set it to decode, on or off");
}

#[test]
fn only_keeps_its_hosts_in_its_order_with_the_cables_among_them() {
    let site = site_with_a_line();
    let script = r#"echo $MLX_RANK $BOLTMESH_HOST $BOLTMESH_SHARES $(cat "$MLX_IBV_DEVICES")"#;
    let run = |options| {
        let options = format!("--hostfile hosts.json --shares 3,1 {options}");
        sorted_lines(&site.shell(&options, script).finish().output()).join("\n")
    };
    assert_eq!(
        run("--only 127.0.0.1,localhost"),
        r#"0 127.0.0.1 3,1 [[null,"b"],["a",null]]
1 localhost 3,1 [[null,"b"],["a",null]]"#
    );
    assert_eq!(
        run("--only localhost,localhost --link tcp"),
        "0 localhost 3,1 [[null,null],[null,null]]\n1 localhost 3,1 [[null,null],[null,null]]"
    );
}

#[test]
fn bad_values_are_refused_before_any_rank_starts() {
    let site = site_with_a_line();
    for (options, complaint) in [
        ("-n 2 --split both", "tensor, pipeline, stock, or TxP"),
        ("-n 2 --split 0x2", "such as 2x3"),
        ("-n 6 --split 2x2", "needs 4 ranks, but the job has 6"),
        ("-n 6 --split 2x2", "tensor, pipeline, 2x3 and 3x2"),
        ("-n 3 --shares 3,1", "2 numbers, but the job has 3 ranks"),
        ("-n 2 --shares 1,0", "use --only"),
        ("-n 2 --shares 1,-1", "a positive number"),
        ("-n 2 --shares 1,nan", "a positive number"),
        ("-n 2 --shares inf,1", "a positive number"),
        ("-n 2 --shares 3,1 --split stock", "the same share"),
        ("-n 2 --context 0", "at least 1"),
        ("-n 2 --context 1.5k", "8000 or 32k"),
        ("-n 2 --context 99999999999999999m", "8000 or 32k"),
        ("--only localhost", "--hostfile"),
        ("-n 2 --only localhost", "cannot be used with"),
        ("--hostfile hosts.json --only x", "choose from localhost, "),
        ("--hostfile hosts.json --only between,between", "too often"),
        (
            "--hostfile hosts.json --only localhost,localhost",
            "do not connect",
        ),
        (
            "--hostfile hosts.json --only localhost --shares 1,1,1,1",
            "the job has 1 rank",
        ),
    ] {
        site.shell(options, "touch started")
            .finish()
            .expect(2, complaint);
    }
    assert!(!site.path("work/started").exists());
}

#[test]
fn generate_is_marked_only_as_the_launchers_own_program() {
    let site = Site::new();
    fs::write(
        site.path("work/source"),
        "#!/bin/sh\necho $BOLTMESH_GENERATE \"$@\"",
    )
    .unwrap();
    fs::set_permissions(site.path("work/source"), PermissionsExt::from_mode(0o755)).unwrap();
    // Copied by another process, as a file that a forked test still holds open cannot be run.
    let copy = "cp source python3; cp source mlx_lm.generate";
    site.shell("-n 1", copy).finish().output();
    for (program, expected) in [
        ("./mlx_lm.generate -m 5", "1 -m 5\n"),
        ("./python3 -m mlx_lm.generate", "1 -m mlx_lm.generate\n"),
        ("./python3 -m mlx_lm.chat", "-m mlx_lm.chat\n"),
        ("sh -c ./mlx_lm.generate", "\n"),
    ] {
        let output = site.command(&format!("run -n 1 -- {program}")).finish();
        assert_eq!(output.output(), expected);
    }
    site.command("run -n 1 -- ./python3 -I -m mlx_lm generate")
        .finish()
        .expect(0, "-I skips the import hook");
}

#[test]
fn the_loader_lies_beside_the_hook() {
    let site = Site::new();
    let script = r#"cp -R "${PYTHONPATH%%:*}/_boltmesh_shard" ."#;
    site.shell("-n 1", script).finish().output();
    let modules = |folder: &Path| {
        let paths = fs::read_dir(folder)
            .unwrap()
            .map(|file| file.unwrap().path());
        let mut modules: Vec<_> = paths
            .filter(|path| path.extension().is_some_and(|ending| ending == "py"))
            .map(|path| {
                (
                    path.file_name().unwrap().to_owned(),
                    fs::read(path).unwrap(),
                )
            })
            .collect();
        modules.sort();
        modules
    };
    let carried = modules(&site.path("work/_boltmesh_shard"));
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../python/boltmesh/shard");
    assert!(carried.iter().any(|(name, _)| name == "__init__.py"));
    assert!(carried == modules(&source));
}

#[test]
fn a_progress_bar_reaches_a_terminal_before_its_line_ends() {
    let (mut near, mut far) = (0, 0);
    // SAFETY: the two pointers are to integers, and each descriptor gets one owner.
    let (mut screen, terminal) = unsafe {
        let opened = libc::openpty(&mut near, &mut far, null_mut(), null_mut(), null_mut());
        assert_eq!(opened, 0);
        (File::from_raw_fd(near), File::from_raw_fd(far))
    };
    let site = Site::new();
    let script = r#"for step in a b; do printf "\r$BOLTMESH_PROGRESS$step" >&2; read go; done"#;
    let mut job = (site.shell("-n 1", script).stdin(Stdio::piped()))
        .stderr(terminal)
        .start();
    for expected in [b"\r1a", b"\r1b"] {
        let mut drawn = [0; 3];
        screen.read_exact(&mut drawn).unwrap();
        assert_eq!(&drawn, expected);
        job.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }
    job.child.stdin.take();
    job.finish().output();
}
