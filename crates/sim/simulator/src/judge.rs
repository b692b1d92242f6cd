//! Judges how a job ended: the right error on the right ranks in time, and nothing left behind.

use boltmesh_engine::limits::CLOSE;
use boltmesh_engine::{FailureKind, WorldRank};

use crate::net::Outage;
use crate::rank::Life;
use crate::script::{Action, Ending, Fault, Script, device};
use crate::world::History;
use crate::{MS, NEVER, Ns, SECOND};

/// How soon a failure must be reported, beyond any time-out.
const PROMPTLY: Ns = 2 * SECOND;

/// The fault that a job may be unable to survive.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FatalFault {
    None,
    Death(usize),
    Freeze(usize),
    Abort(usize),
    Exit(usize),
    /// This rank loses the network, and this much later its cables.
    CutOff(usize, Ns),
    /// These ranks each wait for the next.
    Cycle(Vec<usize>),
    /// This rank's send does not match its receive.
    WrongSend(usize),
    /// `rank` makes the first of `calls` where the others make the second. `None`: all differ.
    OutOfStep {
        rank: Option<usize>,
        group: usize,
        calls: [usize; 2],
    },
}

impl FatalFault {
    pub fn changes_calls(&self) -> bool {
        matches!(self, Self::WrongSend(_) | Self::OutOfStep { .. })
    }
}

/// What failing ranks must say.
#[derive(Debug)]
struct Expected {
    kinds: Vec<FailureKind>,
    suspects: Vec<usize>,
    /// When the failure could first be seen, and how long after that it must be reported.
    since: Ns,
    within: Ns,
    /// Whether ranks that have not ended by then must all have failed.
    stops_all: bool,
    /// Whether some rank must fail.
    is_certain: bool,
}

fn expect(script: &Script, history: &History, fatal_fault: &FatalFault) -> Option<Expected> {
    use FailureKind::{Aborted, Deadlock, Died, Left, OutOfStep, Silent};
    let lives = &history.lives;
    let once_still = |kind, suspects: &[usize], is_certain| Expected {
        kinds: vec![kind],
        suspects: suspects.to_vec(),
        since: history.still_since.unwrap_or(0),
        within: PROMPTLY,
        stops_all: history.still_since.is_some(),
        is_certain,
    };
    let struck = |kind, rank: usize| {
        let (at, mut expected) = (lives[rank].struck_at?, once_still(kind, &[rank], false));
        if lives[rank].ended_at.is_some_and(|ended| ended <= at) {
            // It had said goodbye, and is missed only if its last messages are.
            expected.kinds.push(Left);
            expected.since = expected.since.max(at);
        } else {
            (expected.since, expected.stops_all) = (at, true);
        }
        Some(expected)
    };
    let after_timeout = |expected| Expected {
        within: script.timeout + PROMPTLY,
        ..expected
    };
    let outage_at = history.net.lock().outages.first().map(|outage| outage.0);
    match *fatal_fault {
        FatalFault::None => None,
        FatalFault::CutOff(rank, after) => {
            // Where all that a rank hears comes through one other, it cannot tell which has gone.
            let is_plain = lives.len() > 2 && (!script.relayed || script.graph.is_mesh());
            let suspects = if is_plain {
                &vec![rank]
            } else {
                &script.groups[0].members
            };
            Some(after_timeout(Expected {
                since: outage_at? + after,
                ..once_still(Silent, suspects, history.pauses.is_empty())
            }))
        }
        // Only the network shows that a process has ended.
        FatalFault::Death(rank) if outage_at.is_some() => struck(Died, rank).map(|mut expected| {
            expected.kinds.push(Silent);
            after_timeout(expected)
        }),
        FatalFault::Death(rank) => struck(Died, rank),
        FatalFault::Abort(rank) => struck(Aborted, rank),
        FatalFault::Freeze(rank) => struck(Silent, rank).map(after_timeout),
        FatalFault::Exit(rank)
            if outage_at.is_some() && script.programs[rank].ending == Ending::Vanish =>
        {
            let mut expected = once_still(Left, &[rank], false);
            expected.kinds.push(Silent);
            Some(after_timeout(expected))
        }
        FatalFault::Exit(rank) => Some(once_still(Left, &[rank], false)),
        FatalFault::WrongSend(rank) => Some(once_still(OutOfStep, &[rank], true)),
        FatalFault::Cycle(ref ranks) => {
            // Other threads can close another cycle through these ranks.
            let is_threaded = script.programs[0].threads.len() > 1;
            let suspects = if is_threaded {
                &script.groups[0].members
            } else {
                ranks
            };
            Some(after_timeout(once_still(Deadlock, suspects, true)))
        }
        FatalFault::OutOfStep { rank, group, calls } => {
            let members = &script.groups[group].members;
            let start = |member: usize| {
                let id = calls[usize::from(Some(member) != rank)];
                let mut starts = lives[member].starts.iter();
                starts
                    .find(|start| start.0 == id)
                    .map_or(NEVER, |start| start.1)
            };
            let others = members.iter().filter(|&&member| Some(member) != rank);
            let mut others: Vec<_> = others.map(|&member| start(member)).collect();
            others.sort_unstable();
            let mut expected = once_still(OutOfStep, members, true);
            expected.since = rank.map_or_else(|| others[1], start).max(others[0]);
            // One against one is a tie; it takes two that are heard in time to outvote a rank.
            let failures = lives.iter().filter_map(|life| life.failure.as_ref());
            let first = failures.map(|(at, _)| *at).min().unwrap_or(0);
            let is_heard = |at: &Ns| *at <= expected.since || *at < first.saturating_sub(300 * MS);
            let is_outvoted = others.get(1).is_some_and(is_heard) && outage_at.is_none();
            if let Some(rank) = rank.filter(|_| is_outvoted) {
                expected.suspects = vec![rank];
            }
            Some(expected)
        }
    }
}

pub(crate) fn judge(
    script: &Script,
    history: &History,
    fatal_fault: &FatalFault,
) -> Result<(), String> {
    let expected = expect(script, history, fatal_fault);
    let paused: Ns = history.pauses.iter().map(|pause| pause.1).sum();
    let delay = paused + outage_delay(script, history);
    let by = (expected.as_ref()).map_or(NEVER, |it| it.since.saturating_add(it.within + delay));
    for (rank, life) in history.lives.iter().enumerate() {
        if let Some((at, failure)) = &life.failure {
            let named = |rank| failure.headline().contains(&format!("rank {rank} "));
            let is_right = expected.as_ref().is_some_and(|it| {
                let is_suspect = |WorldRank(rank)| it.suspects.contains(&rank) && named(rank);
                it.kinds.contains(&failure.kind) && failure.rank.is_some_and(is_suspect)
            });
            if !is_right || *at > by {
                let how = if is_right { "late" } else { "wrongly" };
                let cause = failure.headline();
                return Err(format!(
                    "rank {rank} failed {how} at {at} ns: {cause}; expected {expected:?}"
                ));
            }
        } else if life.struck_at.is_none()
            && expected.as_ref().is_some_and(|it| it.stops_all)
            && life.ended_at.is_none_or(|at| at > by)
        {
            return Err(format!("rank {rank} was never told; expected {expected:?}"));
        }
        let lingers = 4 * SECOND + paused;
        let limit = leaves_at(life).saturating_add(CLOSE.as_nanos() as Ns + SECOND + lingers);
        if life.closed_at.is_some_and(|at| at > limit) {
            return Err(format!("rank {rank} took too long to close"));
        }
    }
    if expected.is_some_and(|it| it.is_certain) && history.still_since.is_none() {
        return Err(format!("nobody noticed {fatal_fault:?}"));
    }
    judge_cables(history)?;
    judge_paths(script, history)?;
    judge_warnings(script, history, fatal_fault)
}

/// How much later an outage may make a diagnosis: it must be noticed, or with no cables waited out.
fn outage_delay(script: &Script, history: &History) -> Ns {
    let net = history.net.lock();
    let delay = |(_, outage): &(Ns, Outage)| match outage.lasts <= script.timeout / 4 {
        true => SECOND + outage.lasts * 5 / 4,
        false => SECOND,
    };
    net.outages.first().map_or(0, delay)
}

/// When a rank began to go.
fn leaves_at(life: &Life) -> Ns {
    let failed_at = life.failure.as_ref().map(|failure| failure.0);
    failed_at
        .into_iter()
        .chain(life.ended_at)
        .fold(NEVER, Ns::min)
}

/// No receive may be left posted on a cable that was healthy when both its ranks closed. Losses can
/// swallow all of a cable's credit, and only the network can then restore it.
fn judge_cables(history: &History) -> Result<(), String> {
    let (net, lives) = (history.net.lock(), &history.lives);
    let (wires, has_outage) = (&net.wires, !net.outages.is_empty());
    for (index, wire) in wires.iter().enumerate() {
        let ends = [&lives[wire.from], &lives[wire.to]];
        let harmed_at = wire.harmed_at.max(wires[index ^ 1].harmed_at);
        let harmed_at = harmed_at.map(|at| if has_outage { NEVER } else { at });
        let was_lost = |life: &&Life| {
            let names = [index, index ^ 1].map(|wire| format!("cable on {} ", device(wire)));
            let mut warnings = life.warnings.iter();
            warnings.any(|warning| names.iter().any(|name| warning.contains(name)))
        };
        let is_healthy = |life: &&Life| {
            life.closed_at.is_some() && harmed_at < Some(leaves_at(life)) && !was_lost(life)
        };
        if wire.posted() > 0 && ends.iter().all(is_healthy) {
            let (posted, device) = (wire.posted(), device(index ^ 1));
            return Err(format!("{posted} receives are left posted on {device}"));
        }
    }
    Ok(())
}

/// Where cables connect all ranks, no payload goes over TCP until one is harmed or a rank goes.
fn judge_paths(script: &Script, history: &History) -> Result<(), String> {
    let net = history.net.lock();
    let is_whole = script.graph.is_connected() && net.wires.iter().all(|it| it.harmed_at.is_none());
    match net.left_cables_at {
        Some(at) if is_whole && at < first_departure(history) => {
            Err(format!("a payload went over TCP at {at} ns"))
        }
        _ => Ok(()),
    }
}

fn first_departure(history: &History) -> Ns {
    let goes_at = |life: &Life| leaves_at(life).min(life.struck_at.unwrap_or(NEVER));
    history.lives.iter().map(goes_at).fold(NEVER, Ns::min)
}

/// A warning needs a cause: a fallback, a slow rank, an outage, or harm to the very cable that it names.
fn judge_warnings(
    script: &Script,
    history: &History,
    fatal_fault: &FatalFault,
) -> Result<(), String> {
    let net = history.net.lock();
    let (wires, has_outage) = (&net.wires, !net.outages.is_empty());
    let is_harmed = |wire: usize| {
        wires[wire]
            .harmed_at
            .or(wires[wire ^ 1].harmed_at)
            .is_some()
    };
    let may_be_slow = *fatal_fault != FatalFault::None
        || script.actions().any(|action| match action {
            Action::Compute(time) => *time > SECOND / 2,
            Action::Arm(_, fault) => !matches!(fault, Fault::Pause(_)),
            other => matches!(other, Action::Mute(_)),
        });
    for warning in history.lives.iter().flat_map(|life| &life.warnings) {
        let mut words = warning.split([' ', ',']);
        let is_due = match words.find_map(|word| word.strip_prefix("rdma_en")?.parse().ok()) {
            Some(wire) => is_harmed(wire),
            None if warning.contains("cannot reach") => script.relayed,
            None if warning.contains("the wait goes on") => may_be_slow,
            None if warning.contains("has been silent") => may_be_slow,
            None if warning.contains("goes on over its cables") => has_outage,
            None if warning.contains("their path was lost") && has_outage => true,
            None => {
                let is_fallback = ["has no cable to", "their path was lost"];
                is_fallback.iter().any(|words| warning.contains(words)) && !script.graph.is_mesh()
            }
        };
        if !is_due {
            return Err(format!("a warning had no cause: {warning}"));
        }
    }
    Ok(())
}
