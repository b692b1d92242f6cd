//! Ranks that die, leave, freeze or fall out of step: every other rank blames the first cause.

use std::time::Duration;

use boltmesh::ErrorKind::{Deadlock, Died, Left, OutOfStep, Silent};
use boltmesh::Op::{Max, Sum};
use boltmesh::Operation::{AllGather, AllReduce, Barrier, Broadcast, Gather, Recv, Reduce, Send};
use boltmesh::{DType, Group, Operation, Result};
use rustix::process::Signal;

use crate::harness::cabling::{line, mesh, pair};
use crate::harness::case::Case;
use crate::harness::{Job, KIB, MIB, Setup};

tests![
    a_killed_rank,
    a_killed_rank_that_nobody_waits_for,
    a_rank_that_exits_early,
    a_frozen_rank,
    a_frozen_rank_at_the_default_time_out,
    mismatches_on_a_mesh,
    mismatches_on_a_line,
    a_mismatch_in_which_nobody_receives,
    a_mismatch_in_a_sub_group_fails_the_whole_job,
    a_receive_that_does_not_match_its_send,
    unequal_parts_that_do_not_match,
    ranks_that_wait_for_each_other,
];

/// Well beyond what a busy machine needs, and well short of the time-out of 30 s.
const PROMPT: Duration = Duration::from_secs(15);

/// On each, the rank that is to be blamed.
fn every_link() -> [(Setup, usize); 5] {
    [
        (Setup::cabled(mesh(4)), 2),
        (Setup::cabled(line(4)), 3),
        (Setup::cabled(line(4)), 0),
        (Setup::shm(3), 0),
        (Setup::tcp(3), 1),
    ]
}

fn a_killed_rank() {
    for (setup, victim) in every_link() {
        let mut job = setup.join();
        job.keep_busy();
        job.kill(victim);
        let others = job.all_but(victim);
        assert!(job.fails(&others, Died, victim, &["died", "all_reduce #"]) < PROMPT);
        stays_failed(job, &others, victim);
    }
}

fn stays_failed(mut job: Job, ranks: &[usize], blamed: usize) {
    job.start(ranks, blamed, |world, blamed| {
        let calls = [
            world.barrier(),
            world.send(&[1], world.rank()),
            world.close(),
        ];
        assert_eq!(
            calls.map(|call| call.unwrap_err().rank()),
            [Some(blamed); 3]
        );
        Ok(())
    });
    job.results(ranks);
    job.end();
}

fn a_killed_rank_that_nobody_waits_for() {
    let mut job = Setup::cabled(mesh(3)).join();
    job.start(&[0, 2], (), |world, ()| {
        let (sender, failure) = std::sync::mpsc::channel();
        world.on_failure(move |error| sender.send(error).unwrap());
        Err::<(), _>(failure.recv().unwrap())
    });
    job.kill(1);
    assert!(job.fails(&[0, 2], Died, 1, &["before the first call"]) < PROMPT);
    job.end();
}

fn a_rank_that_exits_early() {
    for (setup, departed) in every_link() {
        let mut job = setup.join();
        let others = job.all_but(departed);
        job.run((), |world, ()| Case::sum(14 * KIB, 0).check(world));
        job.start(&others, (), |world, ()| Case::sum(14 * KIB, 1).check(world));
        job.await_calls(&others);
        job.dismiss(departed);
        let words = [
            "exited",
            "in all_reduce #2 (14 KiB bf16 sum)",
            "waiting for it",
        ];
        assert!(job.fails(&others, Left, departed, &words) < PROMPT);
        assert!(job.await_exit(departed).success());
        stays_failed(job, &others, departed);
    }
}

fn a_frozen_rank() {
    let jobs = every_link().map(|(setup, victim)| (freeze(setup.timeout(4), victim), victim));
    for (mut job, victim) in jobs {
        let others = job.all_but(victim);
        job.fails(
            &others,
            Silent,
            victim,
            &["stopped answering 4 s ago", "all_reduce #"],
        );
        // When it thaws it learns what happened.
        job.signal(victim, Signal::CONT);
        job.fails(&[victim], Silent, victim, &[]);
        stays_failed(job, &others, victim);
    }
}

fn freeze(setup: Setup, victim: usize) -> Job {
    let mut job = setup.join();
    job.keep_busy();
    job.excuse(victim);
    job.signal(victim, Signal::STOP);
    job
}

fn a_frozen_rank_at_the_default_time_out() {
    let mut job = freeze(Setup::cabled(mesh(4)).env("BOLTMESH_TIMEOUT", ""), 2);
    let words = [
        "stopped answering 10 s ago",
        "ranks 0, 1 and 3 are waiting for it",
    ];
    let time = job.fails(&[0, 1, 3], Silent, 2, &words);
    assert!((5..40).contains(&time.as_secs()), "{time:?}");
    for rank in [0, 1, 3] {
        job.dismiss(rank);
        assert!(job.await_exit(rank).success());
    }
    job.kill(2);
    job.end();
}

type Call = (Operation, DType, usize);

const USUAL: Call = (AllReduce(Sum), DType::BF16, 14 * KIB);
const fn bytes(operation: Operation, bytes: usize) -> Call {
    (operation, DType::U8, bytes)
}

/// What most ranks call, what one calls, and how the latter reads.
const MISMATCHES: [(Call, Call, &str); 11] = [
    (
        USUAL,
        (AllReduce(Sum), DType::BF16, 16 * KIB),
        "all_reduce #2 (16 KiB bf16 sum)",
    ),
    (USUAL, (AllReduce(Sum), DType::BF16, 0), "(0 B bf16 sum)"),
    (
        USUAL,
        (AllReduce(Sum), DType::BF16, 8 * MIB),
        "(8 MiB bf16 sum)",
    ),
    (
        bytes(AllReduce(Sum), 8 * MIB),
        bytes(AllReduce(Sum), 8),
        "(8 B u8 sum)",
    ),
    (
        USUAL,
        (AllReduce(Sum), DType::F16, 14 * KIB),
        "(14 KiB f16 sum)",
    ),
    (
        USUAL,
        (AllReduce(Max), DType::BF16, 14 * KIB),
        "(14 KiB bf16 max)",
    ),
    (USUAL, (AllGather, DType::BF16, 14 * KIB), "all_gather #2"),
    (USUAL, bytes(Barrier, 0), "barrier #2"),
    (
        bytes(Broadcast { root: 0 }, 64),
        bytes(Broadcast { root: 1 }, 64),
        "root 1",
    ),
    (
        bytes(Gather { root: 1 }, MIB),
        bytes(Gather { root: 3 }, MIB),
        "root 3",
    ),
    (
        bytes(Broadcast { root: 1 }, 64),
        bytes(Reduce { op: Sum, root: 1 }, 64),
        "reduce #2",
    ),
];

/// A call that returns must have the right result.
fn make(group: &Group, (operation, dtype, bytes): Call) -> Result<()> {
    Case::new(operation, dtype, bytes, 0)
        .sparse(true)
        .check(group)
}

fn mismatches_on_a_mesh() {
    mismatches(&Setup::cabled(mesh(4)));
}

fn mismatches_on_a_line() {
    mismatches(&Setup::cabled(line(4)));
}

fn mismatches(setup: &Setup) {
    for (index, (_, _, words)) in MISMATCHES.into_iter().enumerate() {
        let (mut job, odd) = (setup.clone().join(), index % 4);
        job.run((), |world, ()| make(world, USUAL));
        job.start(&job.all(), (index, odd), |world, (index, odd)| {
            let (usual, other, _) = MISMATCHES[index];
            // The odd rank makes the same two calls, in the other order.
            let calls = if world.rank() == odd {
                [other, usual]
            } else {
                [usual, other]
            };
            calls.into_iter().try_for_each(|call| make(world, call))?;
            world.barrier()
        });
        let all = job.all();
        assert!(job.fails(&all, OutOfStep, odd, &["out of step", words]) < PROMPT);
        stays_failed(job, &all, odd);
    }
}

fn a_mismatch_in_which_nobody_receives() {
    for closes in [false, true] {
        let mut job = Setup::cabled(mesh(3)).join();
        job.start(&job.all(), closes, |world, closes| {
            // Every rank only sends, or has nothing to do, and then makes no further call.
            let root = if world.rank() == 2 { 2 } else { 0 };
            match world.rank() {
                1 => world.broadcast(&mut [0_u8; 8], 0)?,
                _ => world.broadcast(&mut [1_u8; 8], root)?,
            }
            if closes && world.rank() != 1 {
                return world.close();
            }
            let (sender, failure) = std::sync::mpsc::channel();
            world.on_failure(move |error| sender.send(error).unwrap());
            Err(failure.recv().unwrap())
        });
        let told = if closes { vec![1] } else { job.all() };
        assert!(job.fails(&told, OutOfStep, 2, &["broadcast #1 (8 B u8, root 2)"]) < PROMPT);
        job.end();
    }
}

fn a_mismatch_in_a_sub_group_fails_the_whole_job() {
    let mut job = Setup::cabled(mesh(4)).join();
    job.start(&job.all(), (), |world, ()| {
        if let Some(group) = world.split((world.rank() > 0).then_some(0), 0)? {
            make(&group, bytes(AllGather, 8 << (world.rank() / 3)))?;
        }
        world.barrier()
    });
    job.fails(
        &job.all(),
        OutOfStep,
        3,
        &["all_gather #1 (16 B u8) of sub-group"],
    );
    job.end();
}

fn a_receive_that_does_not_match_its_send() {
    for (count, words) in [(2, "(8 B f32 from 1)"), (4, "(16 B f32 from 1)")] {
        let mut job = Setup::cabled(mesh(3)).join();
        job.start(&job.all(), count, |world, count| {
            match world.rank() {
                0 => world.recv(&mut vec![0_f32; count], 1)?,
                1 => world.send(&[0_i32; 4], 0)?,
                _ => {}
            }
            world.barrier()
        });
        job.fails(&job.all(), OutOfStep, 1, &["sent 16 B i32", words]);
        job.end();
    }
}

fn unequal_parts_that_do_not_match() {
    let mut job = Setup::cabled(pair(1)).join();
    job.start(&job.all(), (), |world, ()| {
        let counts = [[1, 1], [2, 0]][world.rank()];
        world.all_to_all_v(&[0_u8; 2], &counts, &mut [0; 2], &[1, 1])
    });
    job.fails(
        &job.all(),
        OutOfStep,
        1,
        &["sends 2 elements to rank 0, which expects 1"],
    );
    job.end();
}

fn ranks_that_wait_for_each_other() {
    let cycles = [
        "in recv #1",
        "in send #1",
        "in barrier #1",
        "waited 4 s for itself",
    ];
    let jobs = [0, 1, 2, 3].map(|cycle| {
        let mut job = Setup::cabled(mesh(3)).timeout(4).join();
        job.start(&job.all(), cycle, |world, cycle| {
            let (rank, next) = (world.rank(), (world.rank() + 1) % 3);
            let call = match (cycle, rank) {
                (0, _) | (2, 0) => bytes(Recv { from: next }, 8),
                (1, _) => bytes(Send { to: next }, 8 * MIB),
                (3, 0) => bytes(Recv { from: 0 }, 8),
                _ => bytes(Barrier, 0),
            };
            make(world, call)
        });
        job
    });
    for (mut job, words) in jobs.into_iter().zip(cycles) {
        let time = job.fails(&job.all(), Deadlock, 0, &[words, "rank 0 waits for rank"]);
        assert!(time >= Duration::from_secs(3), "{time:?}");
        job.end();
    }
}
