//! Tests of jobs whose network fails, and of what their ranks say.

use boltmesh_engine::{FailureKind, WorldRank};
use boltmesh_schedule::Graph;

use super::forwarding::{add_sum, run};
use crate::judge::FatalFault;
use crate::net::Outage;
use crate::script::{Action, Fault, LinkFault, Script, wires};
use crate::{Ns, SECOND};

fn graphs() -> [Graph; 4] {
    [
        Graph::mesh(3, 1),
        Graph::ring(5, 2),
        Graph::line(4, 1),
        Graph::star(4, 1),
    ]
}

/// Rank 0 brings the outage about. All ranks then make a sum after each of the pauses.
fn job(graph: Graph, side: Option<u64>, lasts: Ns, pauses: &[Ns]) -> Script {
    let mut script = Script::new(0, graph);
    let outage = Outage {
        side,
        lasts,
        resets: false,
    };
    script.programs[0].threads[0].push(Action::Arm(0, Fault::Outage(outage)));
    for &pause in pauses {
        script.push_all(&[Action::Compute(pause)]);
        add_sum(&mut script, 14 << 10, true);
    }
    script
}

#[test]
fn a_job_outlives_an_outage_and_closes_over_its_cables() {
    for (graph, side) in graphs().into_iter().zip([Some(1), Some(4), None, Some(1)]) {
        let script = job(graph, side, Outage::FOR_GOOD, &[SECOND, 12 * SECOND]);
        let history = run(&script, &FatalFault::None, 0);
        let culprit = side.map(|side| format!("rank {} has lost the network", side.ilog2()));
        let culprit = culprit.unwrap_or("the network between the ranks is down".into());
        for life in &history.lives {
            assert_eq!(
                life.warnings,
                [format!("{culprit}; the job goes on over its cables")]
            );
            assert!(life.closed_at.unwrap() < life.ended_at.unwrap() + SECOND);
        }
        assert!(
            history
                .net
                .lock()
                .wires
                .iter()
                .all(|wire| wire.posted() == 0)
        );
    }
}

#[test]
fn the_network_stands_in_for_the_cables_again_once_it_is_back() {
    let mut script = job(Graph::mesh(2, 1), None, 4 * SECOND, &[SECOND, 12 * SECOND]);
    let pull = |wire| Action::Arm(8 * SECOND, Fault::Wire(wire, LinkFault::Vanish));
    script.programs[0].threads[0].splice(..0, [pull(0), pull(1)]);
    assert!(
        run(&script, &FatalFault::None, 0)
            .net
            .lock()
            .left_cables_at
            .is_some()
    );
}

#[test]
fn what_an_outage_has_held_back_is_no_sign_of_life() {
    let mut script = job(Graph::mesh(2, 1), None, 8 * SECOND, &[3 * SECOND]);
    script.programs[0].threads[0].insert(0, Action::Arm(2 * SECOND, Fault::Freeze(0)));
    let history = run(&script, &FatalFault::Freeze(0), 0);
    let (at, failure) = history.lives[1].failure.as_ref().unwrap();
    assert_eq!(failure.kind, FailureKind::Silent);
    assert!(*at < script.timeout + 3 * SECOND, "{at}");
}

#[test]
fn every_rank_names_the_one_that_is_cut_off() {
    for graph in graphs() {
        for (rank, after) in [(0, 0), (0, 3 * SECOND), (1, 0), (2, 3 * SECOND)] {
            let mut script = job(
                graph.clone(),
                Some(1 << rank),
                Outage::FOR_GOOD,
                &[4 * SECOND],
            );
            for (wire, (from, to)) in wires(&graph).into_iter().enumerate() {
                if from == rank || to == rank {
                    let pull = Action::Arm(after, Fault::Wire(wire, LinkFault::Vanish));
                    script.programs[0].threads[0].insert(0, pull);
                }
            }
            for life in run(&script, &FatalFault::CutOff(rank, after), 0).lives {
                let (_, failure) = life.failure.unwrap();
                assert_eq!(failure.kind, FailureKind::Silent);
                assert_eq!(failure.rank, Some(WorldRank(rank)));
            }
        }
    }
}
