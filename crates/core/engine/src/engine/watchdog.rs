//! Decides when waiting is hopeless, and who is to blame.

use std::time::Duration;

use super::{Call, Engine, RankView};
use crate::failure::{Failure, FailureKind, rank_list};
use crate::limits::{DEATH_GRACE, FINISHING_GRACE, LAST_WORDS, SILENCE_WARNING, STATUS_ENTRIES};
use crate::rank::{PerRank, WorldRank};

impl Engine {
    pub(super) fn run_watchdog(&mut self) {
        let diagnosis = self
            .corruption()
            .or_else(|| self.death())
            .or_else(|| self.departure())
            .or_else(|| self.silence())
            .or_else(|| self.deadlock())
            .or_else(|| self.overdue());
        match diagnosis {
            Some(failure) => self.fail(failure),
            None => {
                self.mention_silent_rank();
                self.mention_slow_rank();
            }
        }
    }

    /// Whether a rank has ended in good order, and all that it sent is here.
    pub(super) fn has_left(&self, rank: WorldRank) -> bool {
        let peer = &self.peers[rank];
        let quietly = peer.gone_at.is_some_and(|at| self.now - at >= LAST_WORDS);
        peer.parted_at.is_some() || quietly && peer.has_said_goodbye()
    }

    fn blame(&self, kind: FailureKind, rank: WorldRank, what: &str, next: &str) -> Failure {
        let cause = format!("{} {what}, {}", self.name(rank), self.whereabouts(rank));
        let mut failure = Failure::new(kind, Some(rank), cause, next);
        let view: PerRank<_> = self.view();
        let waits = |&other: &WorldRank| other != rank && chain(&view, other).contains(&rank);
        let waiting: Vec<_> = view.ranks().filter(waits).collect();
        if !waiting.is_empty() {
            let verb = if waiting.len() == 1 { "is" } else { "are" };
            failure.add_detail(format!("{} {verb} waiting for it", rank_list(&waiting)));
        }
        failure
    }

    fn corruption(&self) -> Option<Failure> {
        let (rank, how) = self.machine.outbox.corruption?;
        Some(self.blame(
            FailureKind::Corrupt,
            rank,
            &format!("sent rank {} a message that {how}", self.settings.rank),
            "run the job again; if this recurs, suspect the memory or the network of those two Macs",
        ))
    }

    fn death(&self) -> Option<Failure> {
        let died_at = |rank: WorldRank| {
            let peer = &self.peers[rank];
            peer.gone_at.filter(|_| !peer.has_said_goodbye())
        };
        let death = |rank| Some((died_at(rank)?, rank));
        let (at, first) = self.others().filter_map(death).min()?;
        let mut awaited = (self.calls.iter()).filter_map(|call| died_at(call.blocked_on?));
        let needed = awaited.any(|at| self.now - at >= LAST_WORDS);
        (needed || !self.finishing && self.now - at >= DEATH_GRACE).then(|| {
            self.blame(
                FailureKind::Died,
                first,
                "died or lost its connection",
                "look at that rank's own output for a crash, and at its Mac for lack of memory or a restart",
            )
        })
    }

    fn departure(&self) -> Option<Failure> {
        let rank = self
            .calls
            .iter()
            .find_map(|call| self.departed_and_needed(call))?;
        Some(self.blame(
            FailureKind::Left,
            rank,
            "exited while others still needed it",
            "look at that rank's own output for an exception or an early return",
        ))
    }

    /// A rank that has ended, and without which the call cannot finish.
    fn departed_and_needed(&self, call: &Call) -> Option<WorldRank> {
        let lingers = |rank: WorldRank| {
            let status = &self.peers[rank].status;
            let idle = Duration::from_millis(status.still_ms).min(self.still());
            status.finishing
                && status.waits.is_empty()
                && !status.unacked
                && idle >= FINISHING_GRACE
        };
        if let Some(rank) = call.blocked_on
            && (lingers(rank) || self.has_left(rank))
        {
            return Some(rank);
        }
        // A collective may be waiting for a slow rank, when another has left without making it.
        let group = self.groups[call.group]
            .as_ref()
            .filter(|_| call.lane.is_none())?;
        let mut members = group.members.iter().map(|member| member.rank);
        members.find(|&rank| {
            let peer = &self.peers[rank];
            let marks = &peer.status.groups;
            (peer.leaving.is_some() || lingers(rank))
                && (marks.iter())
                    .any(|mark| mark.group == group.identity && mark.calls < call.record.number)
        })
    }

    /// Whether a rank should be heard from. Without the network, no word comes of a rank's `_exit`,
    /// or from beyond a rank that has left; then only a call that needs it minds its silence.
    fn is_expected(&self, rank: WorldRank) -> bool {
        let peer = &self.peers[rank];
        let is_excused = peer.contact.is_cables_only()
            && (peer.status.finishing || self.machine.router.has_lost_path(rank))
            && self.calls.iter().all(|call| call.blocked_on != Some(rank));
        peer.gone_at.is_none() && !self.has_left(rank) && !is_excused
    }

    fn silence(&self) -> Option<Failure> {
        let (own, timeout) = (self.settings.rank, self.settings.timeout);
        let expected = || self.others().filter(|&rank| self.is_expected(rank));
        let longest = expected().map(|rank| self.silent_for(rank)).max()?;
        if longest < timeout {
            return None;
        }
        let is_silent = |rank: &WorldRank| self.silent_for(*rank) + timeout / 4 >= longest;
        let (silent, mut heard): (Vec<_>, Vec<_>) = expected().partition(is_silent);
        let is_cabled = |WorldRank(i), WorldRank(j)| self.settings.cabling.cables(i, j) > 0;
        // Those that this rank heard first hand, over a cable or a network that worked for others.
        let is_source = |&rank: &WorldRank| {
            let is_online = self.peers[rank].status.cables_only & !own.bit() == 0;
            is_cabled(own, rank) || is_online && self.machine.channels[rank].has_connection()
        };
        let hears_nobody = expected().all(|rank| self.silent_for(rank) >= timeout / 2);
        if hears_nobody && expected().filter(is_source).count() > 1 {
            return Some(self.blame(
                FailureKind::Silent,
                own,
                &format!(
                    "is cut off: it has heard no other rank for {}",
                    seconds(timeout)
                ),
                "check that Mac's cables and its network: boltmesh doctor --hostfile FILE",
            ));
        }
        let is_in_doubt = hears_nobody && !self.settings.hosts.is_empty();
        heard.push(own);
        // Ranks that are heard through another fall silent with it, so the nearest is blamed.
        let is_near = |rank| heard.iter().any(|&other| is_cabled(other, rank));
        let rank = *(silent.iter()).min_by_key(|&&rank| {
            let is_late = self.silent_for(rank) + timeout / 8 < longest;
            (!is_near(rank), is_late)
        })?;
        let mut failure = self.blame(
            FailureKind::Silent,
            rank,
            &format!("stopped answering {} ago", seconds(timeout)),
            "see whether that Mac is asleep, frozen or cut off: boltmesh doctor --hostfile FILE",
        );
        if is_in_doubt {
            failure.add_detail("this rank hears no other, so it may be the one that is cut off");
        }
        Some(failure)
    }

    fn deadlock(&self) -> Option<Failure> {
        let timeout = self.settings.timeout;
        if !self.is_waiting() || self.still() < timeout {
            return None;
        }
        // The largest set of ranks whose every call has long waited for a rank of the set.
        let view: PerRank<_> = self.view();
        let has_stood = |view: &RankView| {
            Duration::from_millis(view.status.still_ms) >= timeout
                && (1..STATUS_ENTRIES).contains(&view.status.waits.len())
        };
        let mut stuck: PerRank<bool> = view.iter().map(has_stood).collect();
        while let Some(free) = view.ranks().find(|&rank| {
            let mut waits = view[rank].status.waits.iter();
            stuck[rank] && waits.any(|wait| wait.on.is_none_or(|on| !stuck[on]))
        }) {
            stuck[free] = false;
        }
        if !stuck[self.settings.rank] {
            return None;
        }
        let path = chain(&view, self.settings.rank);
        let mut cycle = chain(&view, *path.last()?);
        let lowest = (0..cycle.len()).min_by_key(|&at| cycle[at])?;
        cycle.rotate_left(lowest);
        let (first, waited) = (cycle[0], seconds(timeout));
        let call = view[first].status.waits[0].call;
        let whom = match cycle.len() {
            1 => "itself",
            _ => "ranks that wait for it",
        };
        let mut failure = Failure::new(
            FailureKind::Deadlock,
            Some(first),
            format!(
                "{} has waited {waited} for {whom}, in {call}",
                self.name(first)
            ),
            "make one of these ranks send first; a send of over 2 MiB also waits for its receive",
        );
        for (at, &rank) in cycle.iter().enumerate() {
            let on = cycle[(at + 1) % cycle.len()];
            let call = view[rank].status.waits[0].call;
            failure.add_detail(format!("rank {rank} waits for rank {on}, in {call}"));
        }
        Some(failure)
    }

    fn overdue(&self) -> Option<Failure> {
        let deadline = self.settings.deadline?;
        let mut calls = self.calls.iter();
        calls.find(|call| call.awaited && call.waited > deadline)?;
        let rank = *chain(&self.view(), self.settings.rank).last()?;
        Some(self.blame(
            FailureKind::Deadline,
            rank,
            &format!("held a call up past its deadline of {}", seconds(deadline)),
            "find out what that rank is doing, or raise --deadline (BOLTMESH_DEADLINE)",
        ))
    }

    /// Metal may end this rank before the time-out does, and the cause should be on record by then.
    fn mention_silent_rank(&mut self) {
        let is_due = |&rank: &WorldRank| {
            !self.peers[rank].said_silent
                && self.silent_for(rank) >= SILENCE_WARNING
                && self.is_expected(rank)
        };
        if !self.is_waiting() || !self.others().any(|rank| is_due(&rank)) {
            return;
        }
        let own = self.settings.rank;
        let mut awaited = chain(&self.view(), own).into_iter().skip(1);
        let silent = awaited.find(|&rank| self.silent_for(rank) >= SILENCE_WARNING);
        if let Some(rank) = silent.filter(is_due) {
            self.peers[rank].said_silent = true;
            self.warn(format!(
                "{} has been silent for {}, and rank {own} is waiting for it, {}",
                self.name(rank),
                seconds(SILENCE_WARNING),
                self.whereabouts(rank),
            ));
        }
    }

    fn mention_slow_rank(&mut self) {
        let limit = 2 * self.settings.timeout;
        // As a wait ends, a rank that is already through can look like a second slow one.
        if !self.is_waiting() || self.still() < limit || self.slow_at == Some(self.work) {
            return;
        }
        let (own, view) = (self.settings.rank, self.view());
        let slow = *chain(&view, own).last().expect("a chain holds its start");
        if view[slow].status.waits.is_empty() {
            let text = format!(
                "rank {own} has waited {} for {}, {}; it is alive, so the wait goes on (if a GPU is stuck, try --fast-sync off)",
                seconds(limit),
                self.name(slow),
                self.whereabouts(slow),
            );
            self.slow_at = Some(self.work);
            let said = &mut self.peers[slow].said_slow;
            self.machine.outbox.warn_once(said, || text);
        }
    }
}

/// `rank`, the rank that it waits for, and so on, until one waits for nobody new.
fn chain(view: &PerRank<RankView>, mut rank: WorldRank) -> Vec<WorldRank> {
    let mut chain = vec![rank];
    while let Some(next) = view[rank].status.waits.iter().find_map(|wait| wait.on)
        && !chain.contains(&next)
    {
        chain.push(next);
        rank = next;
    }
    chain
}

fn seconds(time: Duration) -> String {
    format!("{} s", time.as_secs_f32())
}
