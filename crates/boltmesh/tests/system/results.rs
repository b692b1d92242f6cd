//! Results against the scalar oracle, on every link.

use std::thread;

use boltmesh::{DType, ErrorKind, Group, Op, Operation, Result};
use fastrand::Rng;

use crate::harness::cabling::{mesh, pair};
use crate::harness::case::{Case, collectives, pass_on};
use crate::harness::{Job, KIB, MIB, Setup};

tests![
    a_bool_that_arrives_is_0_or_1,
    a_plain_sum_on_every_link,
    shared_memory,
    tcp,
    virtual_device,
    harsh_device,
    depth_1,
    depth_64,
    workers_and_checksums,
    from_1_to_16_ranks_on_shared_memory,
    from_1_to_16_ranks_on_tcp,
    from_2_to_16_ranks_on_the_virtual_device,
    typed_calls_and_their_misuse,
    sends_within_the_window_need_no_receiver,
    overlapping_collectives_run_in_order_with_one_warning,
];

fn a_plain_sum_on_every_link() {
    for setup in [Setup::shm(2), Setup::tcp(2), Setup::cabled(pair(1))] {
        let mut job = setup.join();
        let sums = job.run((), |world, ()| {
            let mut value = [world.rank() as f32 + 1.0];
            world.all_reduce_in_place(&mut value, Op::Sum)?;
            Ok(value[0])
        });
        assert_eq!(sums, [3.0, 3.0]);
        job.end_quietly();
    }
}

fn shared_memory() {
    everything(Setup::shm(2), "shm").end_quietly();
    everything(Setup::shm(3), "shm").end_quietly();
}

fn tcp() {
    everything(Setup::tcp(3), "tcp").end_quietly();
}

fn virtual_device() {
    everything(Setup::cabled(pair(2)), "rdma_").end_quietly();
    everything(Setup::cabled(mesh(3)), "rdma_").end_quietly();
}

fn harsh_device() {
    let warnings = everything(Setup::cabled(mesh(3)).device("harsh"), "rdma_").end();
    assert_eq!(
        warnings.matches("sends single frames on rdma_en").count(),
        6
    );
    assert_eq!(warnings.lines().count(), 6, "{warnings}");
    let short_bulk = Setup::cabled(pair(1)).device("harsh,max_message=16384");
    everything(short_bulk, "rdma_").end_quietly();
}

fn depth_1() {
    let setup = Setup::cabled(mesh(3)).env("BOLTMESH_DEPTH", "1");
    everything(setup.clone(), "rdma_").end_quietly();
    everything(setup.device("harsh"), "rdma_").end();
}

fn depth_64() {
    let setup = |matrix| Setup::cabled(matrix).env("BOLTMESH_DEPTH", "64");
    everything(setup(mesh(3)), "rdma_").end_quietly();
    everything(setup(pair(1)).device("harsh"), "rdma_").end();
}

fn workers_and_checksums() {
    let workers = |setup: Setup| setup.env("BOLTMESH_WORKERS", "2");
    everything(workers(Setup::shm(2)), "shm").end_quietly();
    let checked = workers(Setup::cabled(mesh(3))).env("BOLTMESH_CHECKSUM", "1");
    everything(checked, "rdma_").end_quietly();
}

fn from_1_to_16_ranks_on_shared_memory() {
    (1..=16).for_each(|ranks| briefly(Setup::shm(ranks)));
}

fn from_1_to_16_ranks_on_tcp() {
    [1, 2, 5, 16].into_iter().map(Setup::tcp).for_each(briefly);
}

fn from_2_to_16_ranks_on_the_virtual_device() {
    for ranks in [2, 4, 5, 8, 16] {
        // Closing fills every receive, and at 16 ranks one machine does that for 120 cables.
        let depth = if ranks < 16 { "" } else { "1" };
        let setup = Setup::cabled(mesh(ranks)).env("BOLTMESH_DEPTH", depth);
        briefly(setup.device("wire_kib=512"));
    }
}

fn briefly(setup: Setup) {
    let mut job = setup.join();
    job.run((), |world, ()| {
        each_collective(world, &[0, 3, 14 * KIB, 70_001], false)?;
        Case::sum(MIB + 2, 1).check(world)?;
        unequal_parts(world, 9_000)?;
        (0..2).try_for_each(|step| pass_on(world, step, 300_001, 2))
    });
    job.end_quietly();
}

/// Runs all the cases in one job, whose paths must all start with `path`.
fn everything(setup: Setup, path: &str) -> Job {
    let mut job = setup.join();
    job.run((), |world, ()| types_and_ops(world, false));
    job.run((), |world, ()| boundaries(world));
    job.run((), |world, ()| {
        unequal_parts(world, 5).and(unequal_parts(world, 200_000))
    });
    job.run((), |world, ()| splits(world, false));
    job.run((), |world, ()| threads(world, false));
    assert_paths(&mut job, path);
    job
}

/// Every path that a rank has used must have a name with this start.
pub fn assert_paths(job: &mut Job, start: &str) {
    for stats in job.run((), |world, ()| Ok(world.stats())) {
        let traffic = stats["traffic"].as_array().unwrap();
        let by_it = |entry: &serde_json::Value| entry["path"].as_str().unwrap().starts_with(start);
        assert!(traffic.iter().all(by_it), "{stats}");
        assert!(traffic.iter().any(|entry| entry["bytes"] != 0), "{stats}");
    }
}

pub fn types_and_ops(world: &Group, sparse: bool) -> Result<()> {
    let mut random = Rng::with_seed(1);
    for &dtype in DType::ALL {
        for op in [Op::Sum, Op::Max, Op::Min] {
            let operations = collectives(op, random.usize(..world.size()));
            // Only the first three depend on the op.
            for &operation in &operations[..if op == Op::Sum { 8 } else { 3 }] {
                for bytes in [0, 1, 1_001 + random.usize(..9_000), 150_001] {
                    Case::new(operation, dtype, bytes, random.u64(..))
                        .sparse(sparse)
                        .check(world)?;
                }
            }
        }
    }
    Ok(())
}

/// Sizes round frames, bulk requests, segments and windows, with and without room for a header
/// and a trailer, and where a rank's share of an all-reduce meets them.
fn boundaries(world: &Group) -> Result<()> {
    let mut random = Rng::with_seed(2);
    let mut sum_and_send = |bytes, dtype| {
        Case::new(Operation::AllReduce(Op::Sum), dtype, bytes, random.u64(..)).check(world)?;
        pass_on(world, 1, bytes, random.u64(..))
    };
    for bytes in (0..=130).chain(4 * KIB - 130..=4 * KIB + 8) {
        sum_and_send(bytes, DType::U8)?;
    }
    let frames = (2..=17).chain([31, 32, 33, 63, 64, 65, 128, 256]);
    for edge in frames.map(|frames| frames * 4 * KIB) {
        for bytes in [edge - 64, edge - 8, edge - 1, edge, edge + 1] {
            sum_and_send(bytes, DType::U8)?;
        }
        sum_and_send(edge * world.size() + 4, DType::F32)?;
    }
    for bytes in [2 * MIB - 1, 2 * MIB + 1, 4 * MIB, 9 * MIB + 2] {
        sum_and_send(bytes, DType::F16)?;
    }
    let edges = [4, 16, 32, 64, 256, 1024].map(|edge| [edge * KIB - 8, edge * KIB, edge * KIB + 1]);
    each_collective(world, edges.as_flattened(), false)?;
    [0, 1, 256 * KIB + 1, 5 * MIB]
        .into_iter()
        .try_for_each(|bytes| pass_on(world, 0, bytes, 3))
}

/// Every collective at each size, with types, ops and roots at random.
pub fn each_collective(group: &Group, sizes: &[usize], sparse: bool) -> Result<()> {
    let mut random = Rng::with_seed(sizes.iter().sum::<usize>() as u64);
    for &bytes in sizes {
        let op = random.choice([Op::Sum, Op::Sum, Op::Max, Op::Min]).unwrap();
        for operation in collectives(op, random.usize(..group.size())) {
            let dtype = *random.choice(DType::ALL).unwrap();
            Case::new(operation, dtype, bytes, random.u64(..))
                .sparse(sparse)
                .check(group)?;
        }
        Case::sum(bytes, random.u64(..))
            .sparse(sparse)
            .check(group)?;
        group.barrier()?;
    }
    Ok(())
}

pub fn unequal_parts(group: &Group, scale: usize) -> Result<()> {
    let (own, ranks) = (group.rank(), 0..group.size());
    let part = |from: usize, to: usize| -> Vec<u32> {
        let count = (3 * from + 5 * to + scale) % 4 * scale / 3;
        (0..count)
            .map(|at| (from << 27 | to << 22 | at) as u32)
            .collect()
    };
    let sent: Vec<_> = ranks.clone().map(|to| part(own, to)).collect();
    let awaited: Vec<_> = ranks.map(|from| part(from, own)).collect();
    let counts = |parts: &[Vec<u32>]| parts.iter().map(Vec::len).collect::<Vec<_>>();
    let mut output = vec![u32::MAX; awaited.concat().len()];
    group.all_to_all_v(
        &sent.concat(),
        &counts(&sent),
        &mut output,
        &counts(&awaited),
    )?;
    assert!(
        output == awaited.concat(),
        "all_to_all_v at scale {scale} on {group:?}"
    );
    Ok(())
}

pub fn splits(world: &Group, sparse: bool) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let members = |group: &Group| {
        let mut members = vec![0; group.size()];
        group
            .all_gather(&[rank as u64], &mut members)
            .map(|()| members)
    };
    let backwards = world.split(Some(7), -(rank as i32))?.unwrap();
    assert_eq!(members(&backwards)?, Vec::from_iter((0..size as u64).rev()));
    let alternate = world.split(Some(rank as u32 % 2), 0)?.unwrap();
    assert_eq!(
        members(&alternate)?,
        Vec::from_iter((rank as u64 % 2..size as u64).step_by(2))
    );
    let nested = backwards.split((rank != 0).then_some(u32::MAX), 0)?;
    assert_eq!(
        nested.as_ref().map(Group::size),
        (rank != 0).then_some(size - 1)
    );
    for group in [backwards, alternate].iter().chain(&nested) {
        each_collective(group, &[5_000, 300_000], sparse)?;
        pass_on(group, 1, 10_000, 4)?;
    }
    world.barrier()
}

/// Threads with a group each, and sends on the first group beside its collectives.
pub fn threads(world: &Group, sparse: bool) -> Result<()> {
    let groups = [
        world.split(Some(0), 0)?.unwrap(),
        world.split(Some(0), 0)?.unwrap(),
        world.clone(),
    ];
    let sizes = [
        [100, 700_000, 14 * KIB],
        [MIB, 8, 40_000],
        [16 * KIB, 4_000, 400_000],
    ];
    thread::scope(|scope| {
        let threads = groups.iter().zip(&sizes);
        let threads: Vec<_> = threads
            .map(|(group, sizes)| scope.spawn(move || each_collective(group, sizes, sparse)))
            .collect();
        (0..8).try_for_each(|round| pass_on(&groups[0], 1, 17 << (2 * round), round))?;
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

fn typed_calls_and_their_misuse() {
    let mut job = Setup::shm(2).join();
    job.run((), |world, ()| {
        let (mut one, mut two) = ([0_i16], [0_i16; 2]);
        let (byte, null) = (one.as_mut_ptr().cast::<u8>(), std::ptr::null_mut());
        // SAFETY: each of these is refused before a buffer is touched.
        let untyped = |count, input, output| unsafe {
            world.call(Operation::AllGather, DType::F32, count, input, output)
        };
        let misuses = [
            untyped(usize::MAX / 2, byte, byte),
            untyped(1, null, byte),
            untyped(1, byte, null),
            world.all_reduce(&[1, 2], &mut one, Op::Sum),
            world.all_gather(&[1], &mut one),
            world.reduce_scatter(&[1, 2, 3], &mut one, Op::Sum),
            world.all_to_all(&[1, 2, 3], &mut [0; 3]),
            world.all_to_all_v(&[1], &[1], &mut one, &[1, 0]),
            world.all_to_all_v(&[1], &[usize::MAX, 2], &mut one, &[1, 0]),
            world.broadcast(&mut one, 2),
            world.send(&one, 2),
            world.recv(&mut one, usize::MAX),
        ];
        for (index, misuse) in misuses.into_iter().enumerate() {
            assert_eq!(
                misuse.unwrap_err().kind(),
                ErrorKind::Usage,
                "misuse {index}"
            );
        }

        let rank = world.rank();
        let own = [[1, 20], [300, -4]][rank];
        world.all_reduce(&own, &mut two, Op::Max)?;
        assert_eq!(two, [300, 20]);
        world.all_gather(&own[..1], &mut two)?;
        assert_eq!(two, [1, 300]);
        world.reduce_scatter(&own, &mut one, Op::Sum)?;
        assert_eq!(one, [[301], [16]][rank]);
        world.all_to_all(&own, &mut two)?;
        assert_eq!(two, [[1, 300], [20, -4]][rank]);
        world.reduce(&own, &mut two[..2 * rank], Op::Min, 1)?;
        assert_eq!(two, [[1, 300], [1, -4]][rank]);
        world.gather(&own[1..], &mut two[2 * rank..], 0)?;
        assert_eq!(two, [[20, -4], [1, -4]][rank]);
        world.scatter(&own[..2 * rank], &mut one, 1)?;
        assert_eq!(one, [[300], [-4]][rank]);
        world.broadcast(&mut two, 0)?;
        assert_eq!(two, [20, -4]);
        world.send(&own, rank)?;
        boltmesh::init()?.recv(&mut two, rank)?;
        assert_eq!(two, own);
        Ok(())
    });
    job.end_quietly();
}

fn sends_within_the_window_need_no_receiver() {
    let shallow = Setup::cabled(pair(1)).env("BOLTMESH_DEPTH", "1");
    for setup in [
        Setup::shm(2),
        Setup::tcp(2),
        Setup::cabled(pair(1)),
        shallow,
    ] {
        let mut job = setup.join();
        for (messages, bytes) in [(1, 2 * MIB - 256), (512, 4 * KIB - 256), (4096, 256)] {
            job.start(&[0], (messages, bytes), |world, (messages, bytes)| {
                let send = |seed| Case::new(Operation::Send { to: 1 }, DType::U8, bytes, seed);
                (0..messages).try_for_each(|seed| send(seed).check(world))
            });
            job.results(&[0]);
            job.run((), |world, ()| Case::sum(MIB, 0).check(world));
            job.start(&[1], (messages, bytes), |world, (messages, bytes)| {
                let recv = |seed| Case::new(Operation::Recv { from: 0 }, DType::U8, bytes, seed);
                (0..messages).try_for_each(|seed| recv(seed).check(world))
            });
            job.results(&[1]);
        }
        job.end_quietly();
    }
}

fn overlapping_collectives_run_in_order_with_one_warning() {
    let mut job = Setup::shm(2).join();
    job.start(&[0], (), |world, ()| {
        thread::scope(|scope| {
            for call in 0..3 {
                scope.spawn(move || Case::sum(100 << call, call).check(world).unwrap());
                while world.stats().calls <= call {
                    thread::yield_now();
                }
            }
            eprintln!("all have begun");
        });
        Ok(())
    });
    job.until("three calls were under way", |job| {
        job.log(0).contains("all have begun")
    });
    job.start(&[1], (), |world, ()| {
        (0..3).try_for_each(|call| Case::sum(100 << call, call).check(world))
    });
    job.results(&[0, 1]);
    assert_eq!(job.end().matches("was under way").count(), 1);
}

fn a_bool_that_arrives_is_0_or_1() {
    use boltmesh::{DType, Operation};
    let mut job = Setup::shm(2).join();
    job.start(&[0], (), |world, ()| {
        let (two, mut out) = ([2_u8; 2], [0_u8; 4]);
        let (two, out, root) = (two.as_ptr(), out.as_mut_ptr(), 0);
        // SAFETY: the buffers are long enough for each call.
        unsafe {
            world.call(Operation::Broadcast { root }, DType::Bool, 1, two, out)?;
            world.call(Operation::Scatter { root }, DType::Bool, 1, two, out)?;
            world.call_all_to_all_v(DType::Bool, (two, &[0, 1]), (out, &[0, 0]))?;
            world.call(Operation::Broadcast { root }, DType::Bool, 1, two, out)?;
            world.call_all_to_all_v(DType::Bool, (two, &[0, 1]), (out, &[0, 0]))
        }
    });
    job.start(&[1], (), |world, ()| {
        let mut got = vec![false; 3];
        world.broadcast(&mut got[..1], 0)?;
        world.scatter(&[], &mut got[1..2], 0)?;
        world.all_to_all_v(&[], &[0, 0], &mut got[2..], &[1, 0])?;
        let broadcast = world.start(Operation::Broadcast { root: 0 }, vec![], vec![false])?;
        got.extend(broadcast.wait()?.1);
        let unequal = world.start_all_to_all_v(vec![], &[0, 0], vec![false], &[1, 0])?;
        got.extend(unequal.wait()?.1);
        // SAFETY: a `bool` is a byte, and a volatile read assumes nothing of it.
        let byte = |at: usize| unsafe { got.as_ptr().add(at).cast::<u8>().read_volatile() };
        Ok(Vec::from_iter((0..got.len()).map(byte)))
    });
    assert_eq!(job.results(&[0, 1])[1], serde_json::json!([1, 1, 1, 1, 1]));
    job.end_quietly();
}
