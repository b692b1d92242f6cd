//! Partitions: of the network under working cables, of the cables under a working network, or both.

use boltmesh_engine::limits::DEFAULT_TIMEOUT;
use boltmesh_schedule::Graph;
use fastrand::Rng;

use super::pick;
use crate::judge::FatalFault;
use crate::net::Outage;
use crate::script::{Action, Ending, Fault, LinkFault, Script, wires};
use crate::{MS, Ns, SECOND, US};

/// Adds a partition to one job in three, and returns the fatal fault that it then has.
pub(super) fn inject(script: &mut Script, fatal_fault: FatalFault, rng: &mut Rng) -> FatalFault {
    let ranks = script.graph.ranks();
    if !(2..=16).contains(&ranks) || !script.graph.is_connected() || rng.u8(..3) > 0 {
        return fatal_fault;
    }
    let vanishes = (script.programs.iter()).any(|program| program.ending == Ending::Vanish);
    let side = match rng.u8(..3) {
        0 => rng.u64(1..(1 << ranks) - 1),
        _ => 1 << rng.usize(..ranks),
    };
    match rng.u8(..6) {
        // A rank that ends without closing cannot send anything again.
        0 if !vanishes => arm(script, &cut_cables(script, side, 0), rng),
        1 if fatal_fault == FatalFault::None
            && !vanishes
            && spared_cables(script) == script.graph =>
        {
            return cut_off(script, rng);
        }
        _ => cut_network(script, &fatal_fault, side, rng),
    }
    fatal_fault
}

fn cut_cables(script: &Script, side: u64, after: Ns) -> Vec<(Ns, Fault)> {
    let wires = wires(&script.graph).into_iter().enumerate();
    let crossing = wires.filter(|(_, (from, to))| side >> from & 1 != side >> to & 1);
    (crossing.map(|(wire, _)| (after, Fault::Wire(wire, LinkFault::Vanish)))).collect()
}

/// Has faults strike, counting from some point of some rank's program.
fn arm(script: &mut Script, faults: &[(Ns, Fault)], rng: &mut Rng) {
    let thread = &mut script.programs[rng.usize(..script.graph.ranks())].threads[0];
    let most = pick(rng, &[1, 200 * US, 3 * MS]);
    let (at, delay) = (rng.usize(..=thread.len()), rng.u64(..most));
    let arms = (faults.iter()).map(|&(after, fault)| Action::Arm(delay + after, fault));
    thread.splice(at..at, arms);
}

/// The graph less the cables that are harmed.
fn spared_cables(script: &Script) -> Graph {
    let (ends, mut harmed) = (wires(&script.graph), Vec::new());
    for action in script.actions() {
        match action {
            Action::Arm(_, Fault::Wire(wire, _)) => harmed.push(wire / 2),
            Action::Mute(_) => return Graph::mesh(script.graph.ranks(), 0),
            _ => {}
        }
    }
    Graph::from_fn(script.graph.ranks(), |i, j| {
        let joins = |wire: &usize| ends[*wire] == (i, j) && !harmed.contains(&(wire / 2));
        (0..ends.len()).filter(joins).count()
    })
}

/// Keeps every rank in the job until all calls have ended, and then for `longer`.
fn stay(script: &mut Script, longer: Ns) {
    let mut ids: Vec<_> = script.calls().map(|call| call.id).collect();
    ids.sort_unstable();
    ids.dedup();
    let waits = ids.into_iter().map(Action::ComputeUntilDone);
    script.push_all(&Vec::from_iter(waits.chain([Action::Compute(longer)])));
}

fn cut_network(script: &mut Script, fatal_fault: &FatalFault, side: u64, rng: &mut Rng) {
    let spared = spared_cables(script);
    if spared != script.graph {
        // A cable is then judged by answers that take a way round.
        script.timeout = DEFAULT_TIMEOUT.as_nanos() as Ns;
    }
    // A rank that goes takes its cables with it, and the others may have no further path.
    let goes = matches!(
        fatal_fault,
        FatalFault::Exit(_) | FatalFault::Death(_) | FatalFault::Freeze(_)
    );
    let is_bridged = spared.is_connected() && (!goes || spared.is_mesh());
    let lasts = match is_bridged {
        true => pick(
            rng,
            &[SECOND, 3 * SECOND, Outage::FOR_GOOD, Outage::FOR_GOOD],
        ),
        false => rng.u64(..script.timeout / 4),
    };
    let outage = Outage {
        side: (rng.u8(..3) > 0).then_some(side),
        lasts,
        resets: lasts == Outage::FOR_GOOD && *fatal_fault == FatalFault::None && rng.bool(),
    };
    if is_bridged && !goes {
        stay(script, pick(rng, &[0, 0, 0, 3 * SECOND]));
    }
    arm(script, &[(0, Fault::Outage(outage))], rng);
    if is_bridged && rng.bool() {
        // So that what follows meets ranks that know of the outage.
        for program in &mut script.programs {
            let thread = &mut program.threads[0];
            let begin = [
                Action::Arm(0, Fault::Outage(outage)),
                Action::Compute(1500 * MS),
            ];
            thread.splice(..0, begin);
        }
    }
}

fn cut_off(script: &mut Script, rng: &mut Rng) -> FatalFault {
    let rank = rng.usize(..script.graph.ranks());
    let outage = Outage {
        side: Some(1 << rank),
        lasts: Outage::FOR_GOOD,
        resets: false,
    };
    let after = pick(rng, &[0, 0, 800 * MS, 2 * SECOND]);
    let mut faults = cut_cables(script, 1 << rank, after);
    faults.push((0, Fault::Outage(outage)));
    arm(script, &faults, rng);
    stay(script, 4 * script.timeout);
    FatalFault::CutOff(rank, after)
}
