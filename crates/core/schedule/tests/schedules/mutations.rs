use boltmesh_schedule::{Place, Problem, Source, Step};

use crate::*;

fn problem(graph: &Graph, shape: Shape, mutate: impl FnOnce(&mut [Program])) -> Option<Problem> {
    let mut programs = programs(graph, shape);
    mutate(&mut programs);
    // Keep `rounds` true, so that a mutation is caught for what it does.
    for program in &mut programs {
        program.rounds = program
            .steps
            .iter()
            .map(|step| step.lag + step.segments())
            .fold(0, u64::max);
    }
    check(graph, shape, &programs)
        .err()
        .map(|fault| fault.problem)
}

#[test]
fn each_kind_of_fault_is_named() {
    const INPUT: Source = Source::Local(Place::Input(0));
    type Mutation = fn(&mut [Program]);
    // Every rank's steps are a send to all and a sum.
    let cases: [(Problem, Mutation); 12] = [
        (Problem::Malformed, |p| p[0].steps[0].sends.push(1)),
        (Problem::NoCable, |p| p[0].steps[0].sends.push(0)),
        (Problem::OutOfBounds, |p| {
            p[1].steps[1].store = Some(Place::Output(2))
        }),
        (Problem::Unwritten, |p| {
            p[1].steps[1].sources[1] = Source::Local(Place::Output(0))
        }),
        (Problem::Overwritten, |p| p[1].steps.swap(0, 1)),
        (Problem::WrongLength, |p| p[2].steps[0].bytes -= 2),
        (Problem::CountedTwice, |p| p[0].steps[1].sources.push(INPUT)),
        (Problem::Deadlock, |p| {
            p[..2].iter_mut().for_each(|p| p.steps.swap(0, 1))
        }),
        (Problem::Unconsumed, |p| p[0].steps[1].sources.truncate(2)),
        (Problem::WrongResult, |p| p[2].steps[1].sources.truncate(2)),
        (Problem::WrongResult, |p| p[2].steps[1].store = None),
        (Problem::WrongOrder, |p| {
            p.iter_mut().for_each(|p| p.steps[1].sources.reverse())
        }),
    ];
    for (expected, mutate) in cases {
        assert_eq!(
            problem(
                &Graph::mesh(3, 1),
                shape(Collective::AllReduce, 16 * KIB),
                mutate
            ),
            Some(expected)
        );
    }
}

#[test]
fn a_mesh_program_does_not_fit_a_ring() {
    let shape = shape(Collective::AllGather, KIB);
    let fault = check(
        &Graph::ring(4, 1),
        shape,
        &programs(&Graph::mesh(4, 1), shape),
    );
    assert_eq!(fault.unwrap_err().problem, Problem::NoCable);
}

#[test]
fn too_long_a_lag_overfills_the_window() {
    let lagging = |rounds| {
        problem(
            &Graph::mesh(2, 1),
            shape(Collective::AllGather, 16 * MIB),
            |programs| {
                for step in programs.iter_mut().flat_map(|program| &mut program.steps) {
                    step.segment_bytes = 256 << 10;
                    step.lag = if step.sends.is_empty() { rounds } else { 0 };
                }
            },
        )
    };
    assert_eq!((lagging(6), lagging(7)), (None, Some(Problem::Deadlock)));
}

#[test]
fn ranks_may_not_add_in_different_orders() {
    // The one-shot programs of a small sum, stretched to where any common order would do.
    let graph = Graph::line(3, 1);
    let mut programs = programs(&graph, shape(Collective::AllReduce, 32 * KIB));
    let stretch = |place: &mut Place| {
        if let Place::Scratch { offset, .. } = place {
            *offset *= 2;
        }
    };
    for program in &mut programs {
        program.scratch_bytes *= 2;
        for step in &mut program.steps {
            (step.bytes, step.segment_bytes) = (64 * KIB, 64 << 10);
            step.store.iter_mut().for_each(stretch);
            for source in &mut step.sources {
                if let Source::Local(place) = source {
                    stretch(place);
                }
            }
        }
    }
    let outcomes = [0, 1, 2].map(|rank| {
        programs[rank].steps.last_mut().unwrap().sources.reverse();
        let outcome = check(&graph, shape(Collective::AllReduce, 64 * KIB), &programs);
        outcome.err().map(|fault| fault.problem)
    });
    assert_eq!(
        outcomes,
        [Some(Problem::WrongOrder), Some(Problem::WrongOrder), None]
    );
}

#[test]
fn a_barrier_must_wait_for_everyone() {
    let found = problem(
        &Graph::mesh(3, 1),
        shape(Collective::Barrier, 0),
        |programs| {
            programs[2].steps[0].sends.retain(|&to| to != 0);
            programs[0].steps[1].sources.pop();
        },
    );
    assert_eq!(found, Some(Problem::Unsynchronised));
}

#[test]
fn scratch_may_not_be_reused_too_soon() {
    // Inputs that come round the thin cable of a lopsided mesh wait for each other.
    let graph = Graph::from_fn(3, |i, _| if i == 0 { 4 } else { 1 });
    let found = problem(
        &graph,
        shape(Collective::ReduceScatter, 16 * MIB),
        |programs| {
            for step in programs.iter_mut().flat_map(|program| &mut program.steps) {
                let sources = step.sources.iter_mut().filter_map(|source| match source {
                    Source::Local(place) => Some(place),
                    Source::Peer(_) => None,
                });
                for place in sources.chain(&mut step.store) {
                    if let Place::Scratch { slots, .. } = place {
                        *slots = 1;
                    }
                }
            }
        },
    );
    assert_eq!(found, Some(Problem::MixedElements));
}

/// Makes one change that no correct program survives, if the step allows it.
fn damage(steps: &mut Vec<Step>, rng: &mut Rng) -> Option<()> {
    let index = rng.usize(..steps.len());
    let step = &mut steps[index];
    match rng.u32(..8) {
        0 => step.sends.pop().map(drop),
        1 => step.sources.pop().map(drop),
        2 => step.store.take().map(drop),
        3 => step.bytes.checked_sub(2).map(|bytes| step.bytes = bytes),
        4 => step
            .sources
            .first()
            .copied()
            .map(|source| step.sources.push(source)),
        5 => match &mut step.store {
            Some(Place::Output(offset)) => offset.checked_add(2).map(|moved| *offset = moved),
            _ => None,
        },
        6 => step.sources.iter_mut().find_map(|source| match source {
            Source::Local(Place::Input(offset)) => {
                offset.checked_add(2).map(|moved| *offset = moved)
            }
            _ => None,
        }),
        _ => (steps.len() > 1).then(|| drop(steps.remove(index))),
    }
}

#[test]
fn random_damage_is_always_rejected() {
    let mut rejected = 0;
    for seed in 0..4000 {
        let rng = &mut Rng::with_seed(seed);
        let ranks = rng.usize(2..=6);
        let graph = random_graph(rng, ranks);
        let collective = collectives(rng.usize(..ranks))[rng.usize(..9)];
        if collective == Collective::Barrier {
            continue;
        }
        let mut damaged = false;
        let found = problem(
            &graph,
            shape(collective, [KIB, MIB][rng.usize(..2)]),
            |programs| {
                damaged = damage(&mut programs[rng.usize(..ranks)].steps, rng).is_some();
            },
        );
        assert_eq!(found.is_some(), damaged, "seed {seed}");
        rejected += usize::from(damaged);
    }
    assert!(rejected > 2000);
}
