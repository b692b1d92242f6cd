//! Exit codes, signals, and what is left afterwards.

use std::process::Command;
use std::time::Duration;

use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGTSTP};

use crate::harness::*;

/// Each rank starts a child in its own group and one in another, and writes down all three.
const FAMILY: &str = "sleep 90 & echo $! > child$MLX_RANK
    perl -e '$| = 1; setpgrp; print qq($$\\n); sleep 90' > stray$MLX_RANK &
    echo $PPID > agent$MLX_RANK; echo $$ > rank$MLX_RANK";

fn family(site: &Site) -> Vec<i32> {
    ["rank0", "child0", "stray0", "rank1", "child1", "stray1"]
        .map(|name| site.pid_in(name))
        .into()
}

#[test]
fn the_first_failure_gives_the_exit_code() {
    let site = Site::new();
    let script = |end| format!("[ $MLX_RANK = 1 ] && {end}; exec sleep 90");
    site.shell("-n 3", &script("exit 7"))
        .finish()
        .expect(7, "error: rank 1 exited with code 7");
    site.shell("-n 3", &script("kill -KILL $$"))
        .finish()
        .expect(137, "rank 1 was killed by SIGKILL");
    let after_success = "[ $MLX_RANK = 0 ] && exit; sleep 3; exit 5";
    site.shell("-n 2", after_success)
        .finish()
        .expect(5, "rank 1 exited");
}

#[test]
fn a_peer_that_exits_first_is_not_taken_for_the_cause() {
    let blame = emit(r#"{"failed":{"kind":"Left","rank":1}}"#);
    let script = format!(
        "if [ $MLX_RANK = 0 ]; then {blame}; touch told; exit 1; fi
        until [ -e told ]; do sleep 0.1; done; sleep 0.6; exit 9"
    );
    Site::new()
        .shell("-n 2", &script)
        .finish()
        .expect(9, "rank 1 exited with code 9");
}

#[test]
fn a_programs_own_words_accuse_no_rank() {
    let script = "[ $MLX_RANK = 0 ] || exit 0; echo 'ValueError: rank 3 is too low' >&2; exit 1";
    let finished = Site::new().shell("-n 2", script).finish();
    finished.expect(1, "error: rank 0 exited with code 1\n  the job ended at 20");
}

#[test]
fn a_traceback_that_ranks_share_is_printed_once() {
    let raise = |error: &str| {
        let script = format!(
            r#"touch $MLX_RANK; until [ -e 0 -a -e 1 -a -e 2 ]; do sleep 0.1; done
            printf 'Traceback (most recent call last):\n  File "%s"\n' "$PYTHONPATH" >&2
            echo "KeyError: {error}" >&2; exit 1"#
        );
        Site::new().shell("-n 3", &script).finish()
    };
    let said = raise("all")
        .expect(1, "error: every rank raised the exception above")
        .stderr;
    assert_eq!(said.matches("Traceback").count(), 1, "{said}");
    let said = raise("$MLX_RANK").expect(1, "exited with code 1").stderr;
    assert_eq!(said.matches("\"\nKeyError: ").count(), 3, "{said}");
}

#[test]
fn ranks_that_imported_mlx_and_never_joined_are_called_copies() {
    let (site, imported) = (Site::new(), emit(r#""imported""#));
    let copies = site.shell("-n 2", &imported).finish();
    copies.expect(0, "ran as 2 separate copies");
    site.shell("-n 1", &imported).finish().output();
    let joined = format!("{imported}; {}", emit(r#""joined""#));
    site.shell("-n 2", &joined).finish().output();
}

#[test]
fn a_rank_that_freezes_after_its_last_call_is_named() {
    let script = format!(
        "{}; [ $MLX_RANK != 1 ] || kill -STOP $$",
        emit(r#""joined""#)
    );
    let job = Site::new();
    let job = job.shell("-n 3 --timeout 2", &script).start();
    eventually("the warning", || {
        job.stderr().contains("still waiting for rank 1, 2 s after")
    });
    signal(job.pid(), SIGTERM);
    job.finish().expect(128 + SIGTERM, "");
}

#[test]
fn a_frozen_rank_is_no_violation_of_the_devices_rules() {
    let site = Site::new();
    let words = "bench -n 3 --link virtual --timeout 3 --sizes 1K --iterations 10000000";
    let job = site.command(words).start();
    eventually("the job's calls", || {
        site.command("status").finish().stdout.contains("busy\n")
    });
    eventually("the cables", || {
        site.command("status --calls")
            .finish()
            .stdout
            .contains("all_reduce #")
    });
    let child_of = |parent: i32| {
        let all = Command::new("ps")
            .args(["-ax", "-o", "pid=,ppid="])
            .output()
            .unwrap();
        let all = String::from_utf8(all.stdout).unwrap();
        let mut rows = all.lines().filter_map(|row| row.trim().split_once(' '));
        rows.find(|row| row.1.trim() == parent.to_string())
            .unwrap()
            .0
            .parse::<i32>()
            .unwrap()
    };
    signal(child_of(child_of(job.pid())), SIGSTOP);
    let said = job.finish().expect(1, "could not be emptied").stderr;
    assert!(
        said.contains("stopped answering") && !said.contains("please report"),
        "{said}"
    );
}

#[test]
fn survivors_get_a_moment_then_sigterm_then_sigkill() {
    let script = "case $MLX_RANK in
        0) until [ -e 1 -a -e 2 -a -e 3 ]; do sleep 0.1; done; touch failed; exit 3;;
        1) touch 1; until [ -e failed ]; do sleep 0.1; done; sleep 0.3; echo 'the cause'; exit 1;;
        2) trap 'sleep 0.3; echo closed; exit 4' TERM; touch 2; sleep 90 & wait;;
        3) trap '' TERM; touch 3; sleep 90;;
    esac";
    let finished = Site::new().shell("-n 4 --grace 3", script).finish();
    assert_eq!(
        finished.expect(3, "rank 3 did not end on SIGTERM").stdout,
        "the cause\nclosed\n"
    );
}

#[test]
fn known_deaths_are_explained() {
    let site = Site::new();
    for (script, code, explanation) in [
        (
            "echo '(00000002:kIOGPUCommandBufferCallbackErrorTimeout)' >&2; kill -ABRT $$",
            134,
            "--prefill-step-size",
        ),
        ("echo 'GPU Timeout Error' >&2; exit 1", 1, "--fast-sync off"),
        ("echo 'GPU Hang Error' >&2; exit 1", 1, "--fast-sync off"),
        (
            "echo 'No route to host (os error 65)' >&2; exit 1",
            1,
            "Local Network",
        ),
        (
            "[ $PYTHONFAULTHANDLER ] && kill -SEGV $$",
            139,
            "the program crashed",
        ),
    ] {
        site.shell("-n 1", &format!("ulimit -c 0; {script}"))
            .finish()
            .expect(code, explanation);
    }
}

#[test]
fn no_signal_to_the_launcher_leaves_a_process_or_a_file() {
    for sent in [SIGINT, SIGTERM, SIGHUP, SIGKILL] {
        let site = Site::new();
        // Like a rank that is blocked in a call, this takes no notice of Ctrl-C.
        let job = site
            .shell("-n 2", &format!("trap '' INT; {FAMILY}; wait"))
            .start();
        let pids = family(&site);
        signal(-job.pid(), sent);
        let finished = job.finish();
        assert_eq!(finished.code, (sent != SIGKILL).then_some(128 + sent));
        assert_eq!(finished.stderr, "");
        if sent == SIGKILL {
            for name in ["agent0", "agent1"] {
                eventually(name, || !is_alive(site.pid_in(name)));
            }
        }
        assert!(!pids.into_iter().any(is_alive), "signal {sent}");
        assert!(site.files_in("tmp").is_empty());
    }
}

#[test]
fn a_killed_launcher_still_gives_sigterm_and_then_sigkill() {
    let site = Site::new();
    let script =
        "trap 'seq 200000; echo yes > closed' TERM; echo $$ > rank; while :; do sleep 0.1; done";
    let job = site.shell("-n 1 --grace 5", script).start();
    let rank = site.pid_in("rank");
    signal(job.pid(), SIGKILL);
    assert_eq!(site.line_in("closed"), "yes");
    eventually("SIGKILL", || !is_alive(rank));
}

#[test]
fn ctrl_c_reaches_the_ranks_and_more_of_it_cuts_the_grace_short() {
    let site = Site::new();
    let script = "trap 'echo yes > int' INT; trap 'echo yes > term' TERM; echo $$ > rank; while :; do sleep 0.1; done";
    let job = site.shell("-n 1 --grace 900", script).start();
    for sign in ["rank", "int", "term"] {
        site.line_in(sign);
        signal(-job.pid(), SIGINT);
    }
    job.finish().expect(130, "");
    assert!(!is_alive(site.pid_in("rank")));
}

#[test]
fn what_a_successful_rank_leaves_running_is_ended() {
    let site = Site::new();
    let script = format!("{FAMILY}; until [ -s stray$MLX_RANK ]; do sleep 0.1; done");
    site.shell("-n 2", &script).finish().output();
    // Without a parent, a process in a group of its own can be traced only on Linux.
    let traced = |(index, _): &(usize, i32)| cfg!(target_os = "linux") || index % 3 != 2;
    assert!(
        !family(&site)
            .into_iter()
            .enumerate()
            .filter(traced)
            .any(|(_, pid)| is_alive(pid))
    );
}

#[test]
fn a_killed_agent_fails_the_job_and_its_rank_goes_too() {
    let site = Site::new();
    let script = "sleep 90 & echo $! > child$MLX_RANK; echo $PPID > agent$MLX_RANK; echo up; wait";
    let job = site.shell("-n 2", script).start();
    eventually("both ranks", || job.stdout() == "up\nup\n");
    signal(site.pid_in("agent1"), SIGKILL);
    job.finish().expect(1, "the agent of rank 1");
    assert!(!is_alive(site.pid_in("child0")) && !is_alive(site.pid_in("child1")));
    assert!(site.files_in("tmp").is_empty());
}

#[test]
fn ctrl_z_pauses_the_whole_job_and_it_carries_on() {
    let site = Site::new();
    let script = format!("{FAMILY}; until [ -e go ]; do sleep 0.1; done; echo done");
    let job = site.shell("-n 2", &script).start();
    let mut pids = family(&site);
    // A shell that is stopped while it starts a child may not show as stopped.
    pids.retain(|&pid| pid != site.pid_in("rank0") && pid != site.pid_in("rank1"));
    pids.push(job.pid());
    signal(-job.pid(), SIGTSTP);
    eventually("all to stop", || {
        pids.iter().all(|&pid| ps(pid, "stat").starts_with('T'))
    });
    std::fs::write(site.path("work/go"), "").unwrap();
    std::thread::sleep(Duration::from_millis(500));
    assert!(is_alive(site.pid_in("rank0")) && is_alive(site.pid_in("rank1")));
    signal(-job.pid(), SIGCONT);
    assert_eq!(job.finish().output(), "done\ndone\n");
}
