//! A job that cannot start says why, on every rank that can be told.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::time::Instant;

use boltmesh::ErrorKind::Setup as CannotStart;
use fastrand::Rng;

use crate::harness::cabling::{graph, line, mesh, pair};
use crate::harness::case::Case;
use crate::harness::{Job, Setup, show};

tests![
    eight_ranks_join_in_any_order,
    jaccl_names_work_and_must_not_disagree,
    a_process_outside_a_job_is_told_so,
    faulty_matrices_are_refused,
    one_rank_with_a_faulty_setting_tells_the_others,
    a_rank_out_of_range_or_claimed_twice,
    ranks_with_different_matrices,
    faulty_devices,
    a_dead_first_queue_pair_is_replaced,
    a_rank_that_never_arrives,
    a_wrong_secret_keeps_only_that_process_out,
    stray_connections_disturb_nothing,
];

fn works(job: &mut Job) {
    job.run((), |world, ()| Case::sum(100_000, 0).check(world));
}

/// Starts a job, all of whose ranks must refuse.
#[track_caller]
fn refused(
    mut job: Job,
    adjust: impl Fn(usize, &mut Command),
    blamed: impl Into<Option<usize>>,
    words: &[&str],
) {
    job.spawn_all(adjust);
    job.fails(&job.all(), CannotStart, blamed, words);
    job.end();
}

fn await_missing(job: &Job, ranks: &str) {
    job.until("the first ranks arrived", |job| {
        job.status()
            .is_err_and(|error| error.to_string().contains(&format!("for {ranks}")))
    });
}

fn eight_ranks_join_in_any_order() {
    for (name, setup) in [("shm", Setup::shm(8)), ("virtual", Setup::cabled(mesh(8)))] {
        let (mut job, start) = (Job::new(setup), Instant::now());
        job.all()
            .into_iter()
            .rev()
            .for_each(|rank| job.spawn(rank, |_| {}));
        job.await_joining();
        show(&format!(
            "8 ranks joined on {name} in {:.2?}",
            start.elapsed()
        ));
        let ranks = job.run((), |world, ()| Ok(world.rank()));
        assert_eq!(ranks, [7, 6, 5, 4, 3, 2, 1, 0]);
        job.end_quietly();
    }
}

fn jaccl_names_work_and_must_not_disagree() {
    let mut job = Job::new(Setup::cabled(pair(1)));
    let (matrix, coordinator) = (job.path("matrix"), job.coordinator.clone());
    job.spawn_all(|rank, command| {
        command
            .env_remove("MLX_RANK")
            .env("JACCL_RANK", rank.to_string());
        command
            .env_remove("MLX_IBV_DEVICES")
            .env("JACCL_IBV_DEVICES", &matrix);
        command
            .env_remove("MLX_JACCL_COORDINATOR")
            .env("JACCL_COORDINATOR", &coordinator);
    });
    job.await_joining();
    works(&mut job);
    job.end_quietly();
    let job = Job::new(Setup::shm(1).env("JACCL_RANK", "1"));
    refused(
        job,
        |_, _| {},
        None,
        &["MLX_RANK", "JACCL_RANK", "unset one"],
    );
}

fn a_process_outside_a_job_is_told_so() {
    let outside = Setup::shm(1)
        .env("MLX_RANK", "")
        .env("MLX_JACCL_COORDINATOR", "");
    refused(
        Job::new(outside),
        |_, _| {},
        None,
        &["MLX_RANK is not set", "boltmesh run"],
    );
}

fn faulty_matrices_are_refused() {
    let matrices = [
        ("[[null, ", "is faulty"),
        ("[]", "1 to 64"),
        ("[[null, 7], [7, null]]", "a number"),
        ("[[null, null], [null]]", "square"),
        (
            r#"[[null, "a"], [null, null]]"#,
            "to rank 1, but rank 1 lists",
        ),
        (
            r#"[[null, "a", null], ["a", null, null], [null, null, null]]"#,
            "from rank 0 to rank 2",
        ),
    ];
    // Each rank sees the fault for itself, and so names itself.
    let jobs = matrices.map(|(text, words)| {
        let mut job = Job::new(Setup::shm(2));
        job.file("matrix", text);
        job.spawn_all(|_, _| {});
        (job, words)
    });
    for (mut job, words) in jobs {
        job.fails(&[0], CannotStart, 0, &[words]);
        job.fails(&[1], CannotStart, 1, &[words]);
        job.end_quietly();
    }
}

/// A rank that cannot start tries to say so for 2 s, so the others are started first.
fn one_rank_with_a_faulty_setting_tells_the_others() {
    let settings = [
        (
            "MLX_IBV_DEVICES",
            "/no/such/matrix",
            Some(2),
            "cannot be read",
        ),
        ("MLX_RANK", "two", None, "not a rank"),
        ("BOLTMESH_DEPTH", "0", Some(2), "BOLTMESH_DEPTH"),
        ("BOLTMESH_TIMEOUT", "nan", Some(2), "BOLTMESH_TIMEOUT"),
        (
            "BOLTMESH_TIMEOUT",
            "31",
            Some(2),
            "different BOLTMESH_TIMEOUT",
        ),
        ("BOLTMESH_CHECKSUM", "yes", Some(2), "BOLTMESH_CHECKSUM"),
        ("BOLTMESH_WORKERS", "1000", Some(2), "BOLTMESH_WORKERS"),
    ];
    let jobs = settings.map(|(name, value, blamed, words)| {
        let mut job = first_two_of_three();
        job.spawn(2, |command| _ = command.env(name, value));
        (job, blamed, words)
    });
    for (mut job, blamed, words) in jobs {
        job.fails(&[0, 1, 2], CannotStart, blamed, &[words]);
        job.end_quietly();
    }
}

fn first_two_of_three() -> Job {
    let mut job = Job::new(Setup::shm(3));
    (0..2).for_each(|rank| job.spawn(rank, |_| {}));
    await_missing(&job, "rank 2");
    job
}

fn a_rank_out_of_range_or_claimed_twice() {
    let claims = [
        (3, "out of range"),
        (1, "claimed twice"),
        (0, "claimed twice"),
    ];
    let jobs = claims.map(|(rank, words)| {
        let mut job = first_two_of_three();
        job.spawn(rank, |_| {});
        (job, rank, words)
    });
    for (mut job, rank, words) in jobs {
        job.fails(&[0, 1, 2], CannotStart, rank, &[words]);
        job.end_quietly();
    }
}

fn ranks_with_different_matrices() {
    for odd in [0, 2] {
        let job = Job::new(Setup::cabled(mesh(3)));
        let other = job.file("other", &serde_json::to_string(&line(3)).unwrap());
        let adjust = |rank, command: &mut Command| {
            if rank == odd {
                command.env("MLX_IBV_DEVICES", &other);
            }
        };
        refused(job, adjust, odd, &["different device matrix"]);
    }
}

fn faulty_devices() {
    let job = |settings| Job::new(Setup::cabled(line(3)).device(settings));
    let (renamed, mut matrix) = (job(""), line(3));
    matrix[2][1] = vec!["rdma_en9".into()];
    renamed.file("matrix", &serde_json::to_string(&matrix).unwrap());
    refused(
        renamed,
        |_, _| {},
        2,
        &["no RDMA device rdma_en9", "it has rdma_en2"],
    );
    refused(
        job("no_gid=1:rdma_en3"),
        |_, _| {},
        1,
        &["rdma_en3", "no IPv4"],
    );
    let no_library = |rank, command: &mut Command| {
        if rank == 1 {
            command.env("BOLTMESH_VERBS_LIB", "/no/such/library");
        }
    };
    refused(job(""), no_library, 1, &["cannot load the verbs library"]);

    // Both ends of a cable see these, and either may be heard first.
    let crosswise = Setup::cabled(graph(3, |i, j| (j - i) % 2 * j)).device("crosswise=true");
    for (mut job, words) in [
        (job("down=2:rdma_en2"), "is down"),
        (Job::new(crosswise), "crosswise"),
    ] {
        job.spawn_all(|_, _| {});
        for rank in job.all() {
            let fault = job.reply(rank).unwrap_err();
            show(&fault.text);
            assert!(
                fault.kind == CannotStart && fault.text.contains(words),
                "{fault:?}"
            );
            assert!(matches!(fault.blamed, Some(1 | 2)), "{fault:?}");
        }
        job.end();
    }
}

fn a_dead_first_queue_pair_is_replaced() {
    let mut job = Setup::cabled(mesh(3)).device("dead_qps=1").join();
    works(&mut job);
    job.end_quietly();
}

fn a_rank_that_never_arrives() {
    let jobs = [(2, [0, 1]), (0, [1, 2])].map(|(absent, present)| {
        let mut job = Job::new(Setup::shm(3).timeout(1));
        present.into_iter().for_each(|rank| job.spawn(rank, |_| {}));
        (job, absent)
    });
    for (mut job, absent) in jobs {
        job.fails(&[0, 1], CannotStart, absent, &["did not arrive"]);
        job.end_quietly();
    }
}

fn a_wrong_secret_keeps_only_that_process_out() {
    let mut job = first_two_of_three();
    for (process, secret) in [(2, "another"), (3, "")] {
        job.spawn(2, |command| _ = command.env("BOLTMESH_SECRET", secret));
        job.fails(&[process], CannotStart, 2, &["secret"]);
        job.await_exit(process);
    }
    job.spawn(2, |_| {});
    assert_eq!(job.results(&[0, 1, 4]), [3, 3, 3]);
    for secret in [None, Some(&b"another"[..])] {
        let error = boltmesh::status(&job.coordinator, secret).unwrap_err();
        assert!(error.to_string().contains("secret"), "{error}");
    }
    job.end_quietly();
}

fn stray_connections_disturb_nothing() {
    let mut job = Setup::cabled(mesh(3)).join();
    job.keep_busy();
    let mut random = Rng::with_seed(0);
    let mut strays = Vec::new();
    for bytes in [0, 1, 7, 64, 5000].repeat(30) {
        let mut stray = TcpStream::connect(&job.coordinator).unwrap();
        // Rank 0 may have hung up already.
        let _ = stray.write_all(&Vec::from_iter((0..bytes).map(|_| random.u8(..))));
        strays.extend((random.usize(..3) > 0).then_some(stray));
    }
    // A rank of a second job, started by mistake with the same settings.
    job.spawn(1, |_| {});
    assert_eq!(job.reply(3).unwrap_err().kind, CannotStart);
    assert_eq!(job.status().unwrap().len(), 3);
    job.stop_being_busy();
    job.end_quietly();
}
