//! Ranks that share no cable: their traffic stays on the cables, whatever the ranks between them do.

use std::time::Duration;
use std::{fs, thread};

use boltmesh::{DType, ErrorKind, Group, Operation, Result};
use serde_json::Value;

use crate::graphs::sent_bytes;
use crate::harness::cabling::{Matrix, line, ring};
use crate::harness::case::{Case, pass_on};
use crate::harness::{Job, KIB, MIB, Setup};
use crate::resources::peak_resident_bytes;
use crate::results::{assert_paths, each_collective};

tests![
    no_payload_leaves_the_cables_of_a_ring_of_five,
    idle_ranks_of_a_line_forward_and_count_it,
    ranks_forward_both_ways_from_inside_their_own_collectives,
    lost_and_damaged_frames_are_recovered_on_each_hop,
    a_lost_cable_is_routed_round,
    a_rank_that_has_left_is_routed_round,
    with_no_way_left_traffic_takes_a_fallback_and_says_so_once,
    a_rank_that_dies_on_the_way_is_named,
    linux_a_late_receiver_costs_the_rank_between_little_memory,
    linux_only_a_rank_that_forwards_starts_a_thread_for_it,
    heavy_a_forwarded_stream_passes_4_gib,
];

/// Without shared memory, as between machines, whatever leaves the cables goes over TCP.
fn setup(matrix: Matrix) -> Setup {
    Setup::cabled(matrix).env("BOLTMESH_LINK", "tcp")
}

fn send_or_receive(world: &Group, (from, to, bytes): (usize, usize, usize)) -> Result<()> {
    let operation = match world.rank() == from {
        true => Operation::Send { to },
        false => Operation::Recv { from },
    };
    Case::new(operation, DType::U8, bytes, 7).check(world)
}

/// The other ranks make no call meanwhile.
fn transfer(job: &mut Job, from: usize, to: usize, bytes: usize) {
    job.start(&[from, to], (from, to, bytes), send_or_receive);
    job.results(&[from, to]);
}

fn stats(job: &mut Job, rank: usize) -> Value {
    job.start(&[rank], (), |world, ()| Ok(world.stats()));
    job.results(&[rank]).remove(0)
}

/// What a rank has forwarded on its cable to the next hop.
fn forwarded_bytes(job: &mut Job, rank: usize, hop: usize) -> usize {
    let stats = stats(job, rank);
    let mut traffic = stats["traffic"].as_array().unwrap().iter();
    let cable = traffic.find(|entry| entry["peer"] == hop).unwrap();
    assert!(cable["path"].as_str().unwrap().starts_with("rdma_"));
    cable["forwarded_bytes"].as_u64().unwrap() as usize
}

fn no_payload_leaves_the_cables_of_a_ring_of_five() {
    let mut job = setup(ring(5)).join();
    job.run((), |world, ()| {
        for step in 1..5 {
            pass_on(world, step, 0, 0)?;
            pass_on(world, step, 5 * MIB + 1, 1)?;
        }
        // No cables connect either group, so sums of any size are in rank order.
        let group = world.split(Some(world.rank() as u32 % 2), 0)?.unwrap();
        each_collective(&group, &[0, 14 * KIB, MIB + 1], false)?;
        world.barrier()
    });
    assert_paths(&mut job, "rdma_");
    job.assert_devices(|device| device.peak_queue_pairs <= 2);
    job.end_quietly();
}

fn idle_ranks_of_a_line_forward_and_count_it() {
    let mut job = setup(line(4)).env("BOLTMESH_STATS", "1").join();
    transfer(&mut job, 0, 3, 24 * MIB);
    transfer(&mut job, 3, 0, 1000);
    transfer(&mut job, 1, 2, 50);
    for rank in 0..3 {
        assert_eq!(forwarded_bytes(&mut job, rank, rank + 1), 24 * MIB);
        assert_eq!(forwarded_bytes(&mut job, rank + 1, rank), 1000);
    }
    assert_paths(&mut job, "rdma_");
    let printed = job.end();
    let line = "to rank 2 on rdma_en3: 25165874 bytes, 2 memory regions; 25165824 of the bytes were forwarded";
    assert!(printed.contains(line), "{printed}");
    assert!(!printed.contains("warning"), "{printed}");
}

fn ranks_forward_both_ways_from_inside_their_own_collectives() {
    for matrix in [line(4), ring(5)] {
        let mut job = setup(matrix).env("BOLTMESH_DEPTH", "1").join();
        job.run((), |world, ()| {
            thread::scope(|scope| {
                let pass = |step| scope.spawn(move || pass_on(world, step, 12 * MIB, 0));
                let threads = [2, 3].map(pass);
                for seed in 0..10 {
                    Case::sum(14 * KIB, seed).check(world)?;
                    Case::sum(MIB, seed).sparse(true).check(world)?;
                }
                threads.into_iter().try_for_each(|it| it.join().unwrap())
            })
        });
        assert_paths(&mut job, "rdma_");
        job.end_quietly();
    }
}

fn lost_and_damaged_frames_are_recovered_on_each_hop() {
    let mut job = setup(line(4)).env("BOLTMESH_CHECKSUM", "1").join();
    job.wire(0, 1, 0).drop_nth(9);
    job.wire(1, 2, 0).corrupt_nth(3, 3000);
    job.wire(2, 3, 0).drop_nth(9);
    transfer(&mut job, 0, 3, 6 * MIB);
    job.await_warning(0, "from rank 0 to rank 1 were lost");
    job.await_warning(2, "from rank 1 to rank 2 failed its checksum");
    job.await_warning(2, "from rank 2 to rank 3 were lost");
    job.end();
}

fn a_lost_cable_is_routed_round() {
    let mut job = setup(ring(5)).join();
    transfer(&mut job, 0, 2, MIB);
    job.wire(1, 2, 0).cut();
    transfer(&mut job, 0, 2, 6 * MIB);
    job.await_warning(1, "lost the cable");
    while forwarded_bytes(&mut job, 3, 2) == 0 {
        transfer(&mut job, 0, 2, 1);
    }
    let before = forwarded_bytes(&mut job, 3, 2);
    transfer(&mut job, 0, 2, 6 * MIB);
    assert_eq!(forwarded_bytes(&mut job, 3, 2) - before, 6 * MIB);
    job.end();
}

fn a_rank_that_has_left_is_routed_round() {
    let mut job = setup(ring(5)).join();
    transfer(&mut job, 0, 2, MIB);
    job.dismiss(1);
    assert!(job.await_exit(1).success());
    transfer(&mut job, 0, 2, 6 * MIB);
    for (rank, hop) in [(0, 4), (4, 3), (3, 2)] {
        assert_eq!(forwarded_bytes(&mut job, rank, hop), 6 * MIB);
    }
    job.end_quietly();
}

fn with_no_way_left_traffic_takes_a_fallback_and_says_so_once() {
    for (link, path, way) in [
        ("", "shm", "through shared memory"),
        ("tcp", "tcp", "over TCP"),
    ] {
        let mut job = Setup::cabled(line(3)).env("BOLTMESH_LINK", link).join();
        // The sender is part-way through, with its window full, when the rank between them leaves.
        job.start(&[0], (0, 2, 12 * MIB), send_or_receive);
        job.await_calls(&[0]);
        job.dismiss(1);
        assert!(job.await_exit(1).success());
        job.start(&[2], (0, 2, 12 * MIB), send_or_receive);
        job.results(&[0, 2]);
        assert!(sent_bytes(&stats(&mut job, 0), path) >= 8 * MIB as u64);
        let warnings = job.end();
        let warning = format!("rank 0 has no cable to rank 2, so their own traffic goes {way}");
        assert_eq!(warnings.matches(&warning).count(), 1, "{warnings}");
    }
}

fn a_rank_that_dies_on_the_way_is_named() {
    let mut job = setup(line(3)).join();
    job.start(&[0, 2], (), |world, ()| -> Result<()> {
        loop {
            send_or_receive(world, (0, 2, 8 * MIB))?;
        }
    });
    while forwarded_bytes(&mut job, 1, 2) == 0 {
        thread::sleep(Duration::from_millis(10));
    }
    job.kill(1);
    job.fails(&[0, 2], ErrorKind::Died, 1, &["died"]);
    job.end();
}

fn linux_a_late_receiver_costs_the_rank_between_little_memory() {
    const BYTES: usize = 128 * MIB;
    let mut job = setup(line(3)).device("wire_kib=512").join();
    job.start(&[0], (), |world, ()| world.send(&vec![1_u8; BYTES], 2));
    job.await_calls(&[0]);
    job.start(&[2], (), |world, ()| world.recv(&mut vec![0_u8; BYTES], 0));
    job.results(&[0, 2]);
    for (rank, buffer) in [(0, BYTES), (1, 0)] {
        let own = peak_resident_bytes(job.pid(rank)) - buffer;
        assert!(own < 48 * MIB, "{own} bytes on rank {rank}");
    }
    job.end_quietly();
}

/// Without that thread forwarding still works, a tick at a time, so no result would show its loss.
fn linux_only_a_rank_that_forwards_starts_a_thread_for_it() {
    let has_thread = |job: &Job, rank| {
        let mut threads = fs::read_dir(format!("/proc/{}/task", job.pid(rank))).unwrap();
        threads.any(|thread| {
            let name = fs::read_to_string(thread.unwrap().path().join("comm"));
            name.is_ok_and(|name| name.starts_with("boltmesh-progr"))
        })
    };
    let mut job = setup(ring(5)).join();
    transfer(&mut job, 0, 2, 1000);
    job.until("rank 1 had the thread", |job| has_thread(job, 1));
    assert!(job.all_but(1).iter().all(|&rank| !has_thread(&job, rank)));
    job.end_quietly();
}

/// A stream counts its bytes in 32 bits.
fn heavy_a_forwarded_stream_passes_4_gib() {
    let mut job = setup(line(3)).join();
    for _ in 0..17 {
        transfer(&mut job, 0, 2, 256 * MIB);
    }
    assert_eq!(forwarded_bytes(&mut job, 1, 2), 17 * 256 * MIB);
    job.end_quietly();
}
