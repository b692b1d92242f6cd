//! From a seed to a job, its faults, and a check of how it ended.

mod faults;
#[cfg(test)]
mod forwarding;
#[cfg(test)]
mod outages;
mod partitions;
mod program;
mod setting;
#[cfg(test)]
mod waiting;

use std::panic::{AssertUnwindSafe, catch_unwind};

use boltmesh_engine::FailureKind;
use boltmesh_schedule::Graph;
use fastrand::Rng;

use crate::buffers::may_round;
use crate::judge::{FatalFault, judge};
use crate::script::Script;
use crate::{mix, world};

/// How a job ended, rightly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// No fault was injected, and all results were right.
    Clean,
    /// Faults were injected, and all results were right.
    Survived,
    /// The job failed as it had to.
    Failed(FailureKind),
}

/// A job that ended in the right bits or the right error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trial {
    /// How it ended.
    pub outcome: Outcome,
    /// The frames and segments that were lost, damaged or held up.
    pub harmed_units: u64,
    /// All ranks' warnings.
    pub warnings: Vec<String>,
    /// A hash of every event and its time.
    pub trace: u64,
}

/// Runs the random job that a seed stands for. The error says how it went wrong.
pub fn run_seed(seed: u64) -> Result<Trial, String> {
    trial(seed, None, None)
}

/// Runs exactly what [`run_seed`] does, and describes each event to `log`.
pub fn replay_seed(seed: u64, log: &mut dyn FnMut(&str)) -> Result<Trial, String> {
    trial(seed, None, Some(log))
}

/// Runs every collective once on a graph, without faults, with sizes and types from the seed.
pub fn run_on(graph: &Graph, seed: u64) -> Result<Trial, String> {
    trial(seed, Some(graph.clone()), None)
}

fn trial(
    seed: u64,
    graph: Option<Graph>,
    mut log: Option<&mut dyn FnMut(&str)>,
) -> Result<Trial, String> {
    let rng = &mut Rng::with_seed(mix(1, seed));
    let is_given = graph.is_some();
    let graph = graph.unwrap_or_else(|| setting::graph(rng));
    let mut clean = setting::script(graph, rng);
    program::write(&mut clean, is_given, rng);
    let mut script = clean.clone();
    let (faulty, fatal_fault) = match is_given || rng.u8(..8) == 0 {
        true => (false, FatalFault::None),
        false => {
            let fatal_fault = faults::inject(&mut script, rng);
            (true, partitions::inject(&mut script, fatal_fault, rng))
        }
    };
    if let Some(log) = &mut log {
        let wires = crate::script::wires(&script.graph);
        let settings = Script {
            programs: Vec::new(),
            ..script.clone()
        };
        log(&format!(
            "{settings:?}\nwires: {wires:?}\nfatal fault: {fatal_fault:?}"
        ));
    }
    let run = AssertUnwindSafe(|| {
        let history = world::run(&script, log.map(|log| log as _))?;
        judge(&script, &history, &fatal_fault)?;
        if faulty
            && !fatal_fault.changes_calls()
            && clean.calls().any(|call| may_round(&clean, call))
        {
            let usual = world::run(&clean, None)?.rounded;
            if (history.rounded.iter()).any(|(call, hash)| usual.get(call) != Some(hash)) {
                return Err("a sum has other bits than without the faults".into());
            }
        }
        let (lives, net) = (history.lives, history.net.lock());
        let failure = lives.iter().find_map(|life| life.failure.as_ref());
        Ok(Trial {
            outcome: match failure {
                Some((_, failure)) => Outcome::Failed(failure.kind),
                None if faulty => Outcome::Survived,
                None => Outcome::Clean,
            },
            harmed_units: net.wires.iter().map(|wire| wire.harmed_units).sum(),
            warnings: lives.into_iter().flat_map(|life| life.warnings).collect(),
            trace: net.time.trace,
        })
    });
    catch_unwind(run).unwrap_or_else(|_| Err("it panicked".into()))
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A number up to `most`, of which every magnitude is as likely.
fn spread(rng: &mut Rng, most: u64) -> u64 {
    let limit = most >> rng.u32(..=most.max(1).ilog2());
    rng.u64(limit / 2..=limit)
}
