use boltmesh_schedule::check_all_to_all;

use crate::*;

fn verify(planner: &mut Planner, graph: &Graph, shape: Shape) {
    let programs = planner.every_program(shape);
    if let Err(fault) = check(graph, shape, &programs) {
        panic!("{fault}: {shape:?} on {graph:?}");
    }
    assert!(
        programs
            .iter()
            .all(|program| program.scratch_bytes <= 4 << 20)
    );
}

/// Evenly spread over the powers of two up to `2^most_bits`.
fn random_bytes(rng: &mut Rng, most_bits: u32) -> u64 {
    let bits = rng.u32(..=most_bits);
    rng.u64(..1 << bits)
}

#[test]
fn random_graphs() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let most_ranks = if seed % 8 == 0 { 16 } else { 8 };
        let ranks = rng.usize(1..=most_ranks);
        let graph = random_graph(rng, ranks);
        let costs = [
            Costs::CABLE,
            Costs::CABLE,
            Costs::SHARED_MEMORY,
            Costs::TCP,
            Costs::LOOPBACK,
        ][rng.usize(..5)];
        let mut planner = Planner::new(graph.clone(), 0, costs);
        for collective in collectives(rng.usize(..ranks)) {
            let element_bytes = 1 << rng.u32(..4);
            let bytes = if rng.bool() {
                random_bytes(rng, 18)
            } else {
                rng.u64(..2 * MIB)
            };
            let count = bytes / element_bytes as u64;
            verify(
                &mut planner,
                &graph,
                Shape {
                    collective,
                    count,
                    element_bytes,
                },
            );
        }
    }
}

#[test]
fn named_graphs_at_the_boundaries() {
    for graph in named_graphs() {
        let mut planner = Planner::new(graph.clone(), 0, Costs::CABLE);
        for collective in collectives(graph.ranks() / 2) {
            for bytes in [
                0,
                2,
                32 * KIB,
                32 * KIB + 2,
                256 * KIB,
                256 * KIB + 2,
                9 * MIB - 2,
            ] {
                verify(&mut planner, &graph, shape(collective, bytes));
            }
        }
    }
}

#[test]
fn sixty_four_ranks() {
    for graph in graphs_of_64() {
        let mut planner = Planner::new(graph.clone(), 0, Costs::CABLE);
        for collective in collectives(63) {
            for bytes in [32 * KIB, 100 * KIB] {
                verify(&mut planner, &graph, shape(collective, bytes));
            }
        }
        verify(&mut planner, &graph, shape(Collective::AllReduce, 64 * MIB));
    }
}

#[test]
fn large_random_graphs() {
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let ranks = rng.usize(17..=64);
        let graph = random_graph(rng, ranks);
        let mut planner = Planner::new(graph.clone(), 0, Costs::CABLE);
        for collective in collectives(rng.usize(..ranks)) {
            verify(&mut planner, &graph, shape(collective, rng.u64(..MIB)));
        }
    }
}

#[test]
fn very_unequal_cable_counts() {
    for seed in 0..30 {
        let rng = &mut Rng::with_seed(seed);
        let graph = Graph::from_fn(5, |i, j| {
            [1, 2, 7, 100, 0][rng.usize(..4 + usize::from(j > i + 1))]
        });
        let mut planner = Planner::new(graph.clone(), 0, Costs::CABLE);
        for collective in collectives(2) {
            for bytes in [33 * KIB, 9 * MIB] {
                verify(&mut planner, &graph, shape(collective, bytes));
            }
        }
    }
}

#[test]
fn beyond_four_gibibytes() {
    for graph in [Graph::mesh(3, 2), Graph::ring(4, 1)] {
        let mut planner = Planner::new(graph.clone(), 0, Costs::CABLE);
        for collective in collectives(1) {
            verify(&mut planner, &graph, shape(collective, 4097 * MIB + 2));
        }
    }
}

#[test]
fn unequal_all_to_all() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let ranks = rng.usize(1..=9);
        let graph = random_graph(rng, ranks);
        let most_bits = rng.u32(..=23);
        let bytes: Vec<_> = (0..ranks * ranks)
            .map(|_| random_bytes(rng, most_bits))
            .collect();
        let programs =
            Planner::new(graph.clone(), 0, Costs::CABLE).every_all_to_all_program(&bytes);
        assert_eq!(
            check_all_to_all(&graph, &bytes, &programs).err(),
            None,
            "seed {seed}"
        );
        let mut last = Planner::new(graph, ranks - 1, Costs::CABLE);
        assert_eq!(*last.all_to_all_program(&bytes), programs[ranks - 1]);
    }
}
