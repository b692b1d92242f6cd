//! Any cabling: the right bits, by the cables alone, with the load spread over them.

use boltmesh::{DType, Op, Operation};
use serde_json::Value;

use crate::harness::cabling::{Matrix, cube, graph, line, mesh, pair, ring, star, torus};
use crate::harness::case::{Case, fingerprint, pass_on};
use crate::harness::{Job, KIB, MIB, Setup, show};
use crate::results::{
    assert_paths, each_collective, splits, threads, types_and_ops, unequal_parts,
};

tests![
    rings,
    lines_and_stars,
    cube_and_torus,
    lopsided_meshes,
    sparse_graph_on_the_harsh_device,
    cabled_sub_groups_use_only_their_own_cables,
    sends_are_striped,
    busiest_cable_of_pairs_and_meshes,
    busiest_cable_of_rings_and_the_cube,
];

fn rings() {
    [4, 5, 8].map(ring).into_iter().for_each(sparse);
}

fn lines_and_stars() {
    [line(3), line(8), star(4, 0), star(7, 3)]
        .into_iter()
        .for_each(sparse);
}

fn cube_and_torus() {
    [cube(), torus(3), torus(4)].into_iter().for_each(sparse);
}

fn lopsided_meshes() {
    sparse(graph(5, |i, j| ((i, j) != (0, 3)).into()));
    sparse(graph(5, |i, j| (i + 2 * j) % 3));
    exercise(Setup::cabled(graph(4, |i, j| 1 + (i + j) % 3)), false).end_quietly();
}

fn sparse_graph_on_the_harsh_device() {
    let mut job = exercise(
        Setup::cabled(line(4))
            .device("harsh")
            .env("BOLTMESH_DEPTH", "1"),
        true,
    );
    job.run((), |world, ()| types_and_ops(world, true));
    job.run((), |world, ()| splits(world, true));
    job.run((), |world, ()| threads(world, true));
    job.end();
}

fn sparse(matrix: Matrix) {
    exercise(Setup::cabled(matrix), true).end_quietly();
}

fn exercise(setup: Setup, sparse: bool) -> Job {
    let mut job = setup.join();
    let prints = job.run(sparse, |world, sparse| {
        each_collective(
            world,
            &[0, 5, 16 * KIB, 32 * KIB, 32 * KIB + 1, 270_001],
            sparse,
        )?;
        for operation in [
            Operation::AllReduce(Op::Sum),
            Operation::Broadcast { root: 1 },
        ] {
            Case::new(operation, DType::F32, 5 * MIB + 4, 1)
                .sparse(sparse)
                .check(world)?;
        }
        unequal_parts(world, 70_000)?;
        // Partial sums may be rounded, but alike for every rank and every time.
        let print = fingerprint(world, MIB + 2)?;
        assert_eq!(fingerprint(world, MIB + 2)?, print);
        Ok(print)
    });
    assert!(prints.iter().all(|print| *print == prints[0]), "{prints:?}");
    assert_paths(&mut job, "rdma_");
    job
}

/// What a rank says that it has sent by a path.
pub fn sent_bytes(stats: &Value, path: &str) -> u64 {
    let traffic = stats["traffic"].as_array().unwrap().iter();
    let by_path = traffic.filter(|entry| entry["path"] == path);
    by_path.map(|entry| entry["bytes"].as_u64().unwrap()).sum()
}

fn cabled_sub_groups_use_only_their_own_cables() {
    let mut job = Setup::cabled(ring(6)).join();
    job.run((), |world, ()| {
        let half = world.split(Some(world.rank() as u32 / 3), 0)?.unwrap();
        each_collective(&half, &[7, 2 * MIB], true)
    });
    assert_paths(&mut job, "rdma_");
    for cable in job.report().cables {
        let within = cable.ends[0].rank / 3 == cable.ends[1].rank / 3;
        assert_eq!(cable.bytes() > 2 * MIB as u64, within, "{cable:?}");
    }
    job.assert_devices(|device| device.peak_queue_pairs <= 2);
    job.end_quietly();
}

/// The bytes that the device counts on each direction of each cable while `act` runs.
fn loads(job: &mut Job, act: impl FnOnce(&mut Job)) -> Vec<u64> {
    let counts = |job: &Job| -> Vec<u64> {
        let ends = job.report().cables.into_iter().flat_map(|cable| cable.ends);
        ends.map(|end| end.sent_bytes).collect()
    };
    let before = counts(job);
    act(job);
    counts(job)
        .into_iter()
        .zip(before)
        .map(|(after, before)| after - before)
        .collect()
}

fn sends_are_striped() {
    let mut job = Setup::cabled(pair(3)).join();
    let loads = loads(&mut job, |job| {
        drop(job.run((), |world, ()| pass_on(world, 1, 24 * MIB, 0)))
    });
    let even = 7 * MIB as u64..10 * MIB as u64;
    assert!(loads.iter().all(|load| even.contains(load)), "{loads:?}");
    job.end_quietly();
}

fn busiest_cable_of_pairs_and_meshes() {
    busiest_cable("pair with 3 cables", pair(3));
    for ranks in [2, 3, 4, 5, 8] {
        busiest_cable(&format!("mesh of {ranks}"), mesh(ranks));
    }
}

fn busiest_cable_of_rings_and_the_cube() {
    (3..=8).for_each(|ranks| busiest_cable(&format!("ring of {ranks}"), ring(ranks)));
    busiest_cable("cube", cube());
}

/// Any all-reduce moves the message 2(n - 1) times, and at best evenly over both ways of all cables.
fn busiest_cable(name: &str, matrix: Matrix) {
    const BYTES: usize = 16 * MIB;
    let mut job = Setup::cabled(matrix).join();
    let mut measure = || {
        let loads = loads(&mut job, |job| {
            job.run((), |world, ()| {
                Case::sum(BYTES, 0).sparse(true).check(world)
            });
        });
        let least = (2 * (job.size() - 1) * BYTES) as f64 / loads.len() as f64;
        let ratio = *loads.iter().max().unwrap() as f64 / least;
        show(&format!(
            "{name}: the busiest cable has {ratio:.4} times the least possible"
        ));
        ratio
    };
    // The device also counts the keep-alive of an idle cable, which may fall into one measurement.
    let ratio = Some(measure())
        .filter(|&ratio| ratio <= 1.05)
        .unwrap_or_else(measure);
    assert!((1.0..=1.05).contains(&ratio), "{name}: {ratio}");
    job.end_quietly();
}
