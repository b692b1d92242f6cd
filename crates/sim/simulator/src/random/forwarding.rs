//! Tests on jobs whose traffic is nearly all forwarded, which few of the random ones are.

use boltmesh_engine::Kind;
use boltmesh_engine::limits::{TICK, WINDOW_BYTES};
use boltmesh_schedule::{Costs, Graph};
use fastrand::Rng;

use super::{faults, pick, setting, spread};
use crate::judge::{FatalFault, judge};
use crate::script::{Action, Call, Ending, Script};
use crate::world::{self, History};
use crate::{MS, Ns, US};

const SEEDS: u64 = 100;

/// Has every rank make a sum and, with `stay`, keep out of other calls until all have finished it.
pub(super) fn add_sum(script: &mut Script, bytes: usize, stay: bool) {
    let sum = Call::new(script.next_id(), Kind::AllReduce, 0, bytes);
    script.push_all(&[Action::Call(sum)]);
    if stay {
        stay_for(script, sum.id);
    }
}

/// Adds a send and its receive to one thread of each rank, and returns their id.
fn transfer(script: &mut Script, thread: usize, (from, to): (usize, usize), bytes: usize) -> usize {
    let id = script.next_id();
    for (kind, own, peer) in [(Kind::Send, from, to), (Kind::Recv, to, from)] {
        let threads = &mut script.programs[own].threads;
        threads.resize(threads.len().max(thread + 1), Vec::new());
        threads[thread].push(Action::Call(Call::new(id, kind, peer, bytes)));
    }
    id
}

/// Keeps every rank in the job, and outside any call, until this one has ended.
fn stay_for(script: &mut Script, id: usize) {
    script.push_all(&[Action::ComputeUntilDone(id)]);
}

pub(super) fn run(script: &Script, fatal_fault: &FatalFault, seed: u64) -> History {
    let history = world::run(script, None);
    let judged = history.and_then(|history| judge(script, &history, fatal_fault).map(|()| history));
    judged.unwrap_or_else(|why| panic!("seed {seed}: {why}"))
}

fn warnings(history: &History) -> impl Iterator<Item = &String> {
    history.lives.iter().flat_map(|life| &life.warnings)
}

/// In virtual time, so this counts ticks waited for and says nothing of any machine.
#[test]
fn a_rank_that_computes_waits_for_a_tick_only_before_its_first_message() {
    for (bytes, round_trips) in [(16 << 20, 1), (100, 100)] {
        let mut script = Script::new(0, Graph::line(4, 1));
        let pairs = [(0, 3), (3, 0)].repeat(round_trips).into_iter();
        let ids = pairs.map(|pair| transfer(&mut script, 0, pair, bytes));
        let last = ids.fold(0, usize::max);
        stay_for(&mut script, last);
        let history = run(&script, &FatalFault::None, 0);
        let each = 2 * bytes as Ns * 1000 / Costs::CABLE.bandwidth_bytes_per_us + 50 * US;
        let limit = 2 * TICK.as_nanos() as Ns + 2 * round_trips as Ns * each;
        let ended_at = history.lives[0].ended_at.unwrap();
        assert!(ended_at < limit, "{bytes} bytes: {ended_at} ns");
        assert_eq!(history.net.lock().left_cables_at, None);
        assert_eq!(warnings(&history).next(), None);
    }
}

#[test]
fn a_sender_may_end_in_any_way_straight_after_its_send() {
    for ending in [Ending::Close, Ending::Finish(US), Ending::Vanish] {
        let mut script = Script::new(0, Graph::line(4, 1));
        script.programs[3].threads[0].push(Action::Compute(100 * MS));
        let id = transfer(&mut script, 0, (0, 3), 2 << 20);
        stay_for(&mut script, id);
        script.programs[0].threads[0].pop();
        script.programs[0].ending = ending;
        let history = run(&script, &FatalFault::None, 0);
        let left_at = history.lives[0].closed_at.or(history.lives[0].struck_at);
        assert!(left_at < history.lives[3].ended_at, "{ending:?}");
        assert_eq!(history.net.lock().left_cables_at, None, "{ending:?}");
    }
}

fn sparse_script(rng: &mut Rng) -> Script {
    let (ranks, cables) = (rng.usize(4..=6), pick(rng, &[1, 1, 2]));
    let shape = pick(rng, &[Graph::ring, Graph::ring, Graph::line, Graph::star]);
    setting::script(shape(ranks, cables), rng)
}

#[test]
fn ranks_on_the_way_may_leave_at_any_time() {
    let mut resent = 0;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut script = sparse_script(rng);
        let bytes = WINDOW_BYTES + rng.usize(..WINDOW_BYTES);
        transfer(&mut script, 0, (1, 3), bytes);
        transfer(&mut script, 1, (3, 1), spread(rng, bytes as u64) as usize);
        for (rank, program) in script.programs.iter_mut().enumerate() {
            if rank != 1 && rank != 3 {
                program.threads[0].push(Action::Compute(rng.u64(..15 * MS)));
                program.ending = pick(rng, &[Ending::Close, Ending::Vanish]);
            }
        }
        let history = run(&script, &FatalFault::None, seed);
        resent += u64::from(warnings(&history).any(|it| it.contains("their path was lost")));
    }
    assert!(resent > SEEDS / 10, "only {resent} lost a message");
}

/// Every rank sends to the one two further on and back, while all are in an all-reduce.
#[test]
fn crossing_transfers_and_collectives_end_rightly_under_faults() {
    let mut on_cables = 0;
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut script = sparse_script(rng);
        let ranks = script.graph.ranks();
        add_sum(&mut script, spread(rng, 1 << 20) as usize, false);
        for from in 0..ranks {
            let (to, bytes) = ((from + 2) % ranks, spread(rng, 2 * WINDOW_BYTES as u64));
            // In a ring of four the opposite rank's thread has these two lanes already.
            if ranks > 4 || from < to {
                transfer(&mut script, 1 + 2 * from, (from, to), bytes as usize);
                transfer(&mut script, 2 + 2 * from, (to, from), bytes as usize);
            }
        }
        let fatal_fault = match seed % 4 {
            0 => {
                let ids: Vec<_> = script.calls().map(|call| call.id).collect();
                ids.into_iter().for_each(|id| stay_for(&mut script, id));
                FatalFault::None
            }
            _ => faults::inject(&mut script, rng),
        };
        // The calls of a cycle would match those of the other threads.
        if matches!(fatal_fault, FatalFault::Cycle(_)) {
            continue;
        }
        let history = run(&script, &fatal_fault, seed);
        on_cables += u64::from(seed % 4 == 0 && history.net.lock().left_cables_at.is_none());
    }
    assert_eq!(on_cables, SEEDS / 4);
}
