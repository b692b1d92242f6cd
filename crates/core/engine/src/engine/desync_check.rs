//! Finds ranks that are out of step, and asks all ranks what they called, so as to blame the few.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Engine;
use crate::call::{Label, Record};
use crate::control::{Control, GroupMark};
use crate::failure::{Failure, FailureKind, partitions, rank_list};
use crate::group::Group;
use crate::history::CallRun;
use crate::limits::DESYNC_CHECK;
use crate::rank::WorldRank;

const NEXT: &str = "make every rank of a group call the same collectives, with the same sizes and types, in the same order";

pub(super) struct DesyncCheck {
    group: u64,
    members: Vec<WorldRank>,
    /// The rank that was first seen to differ from us.
    accused: WorldRank,
    opened_at: Duration,
    ask_at: Duration,
    /// What each rank called: call runs that do not overlap, by their first numbers.
    calls: BTreeMap<WorldRank, BTreeMap<u64, CallRun>>,
}

impl DesyncCheck {
    fn note(&mut self, rank: WorldRank, call_runs: impl IntoIterator<Item = impl Into<CallRun>>) {
        let known = self.calls.entry(rank).or_default();
        for call_run in call_runs.into_iter().map(Into::into) {
            let CallRun { first, last } = call_run;
            let is_news = covering(known, first.number).is_none_or(|old| old.last < last);
            if first.group == self.group && !first.signature.is_point_to_point() && is_news {
                while let Some((&inside, _)) = known.range(first.number..).next()
                    && inside <= last
                {
                    known.remove(&inside);
                }
                known.insert(first.number, call_run);
            }
        }
    }

    /// The first call on which ranks differ, and its versions, the most common first.
    fn dispute(&self) -> Option<Vec<(Record, Vec<WorldRank>)>> {
        // It begins one of the call runs that differ.
        let starts: BTreeSet<_> = self.calls.values().flat_map(BTreeMap::keys).collect();
        starts.into_iter().find_map(|&number| {
            let mut versions = partitions(self.calls.iter().filter_map(|(&rank, known)| {
                let first = covering(known, number)?.first;
                Some((rank, Record { number, ..first }))
            }));
            versions.sort_by_key(|(_, ranks)| Reverse(ranks.len()));
            (versions.len() > 1).then_some(versions)
        })
    }
}

/// The call run that holds the call of this number.
fn covering(known: &BTreeMap<u64, CallRun>, number: u64) -> Option<&CallRun> {
    let (_, call_run) = known.range(..=number).next_back()?;
    (number <= call_run.last).then_some(call_run)
}

/// The number nearest to `near` that has these low bits.
fn widen(low: u32, near: u64) -> u64 {
    near.wrapping_add_signed(low.wrapping_sub(near as u32).cast_signed().into())
}

impl Engine {
    fn group_named(&self, identity: u64) -> Option<&Group> {
        let mut groups = self.groups.iter().flatten();
        groups.find(|group| group.identity == identity)
    }

    /// Our call `ours` has met a message from `peer` that belongs to another.
    #[cold]
    pub(super) fn on_mismatch(&mut self, ours: Record, peer: WorldRank, label: Label) {
        let (call, theirs) = label;
        if ours.signature.is_point_to_point() {
            let (name, own) = (self.name(peer), self.settings.rank);
            let sent = theirs.amount();
            return self.fail(Failure::new(
                FailureKind::OutOfStep,
                Some(peer),
                format!("{name} is out of step with rank {own}: it sent {sent} to {ours}"),
                "give each receive the size and type of its send",
            ));
        }
        let evidence = Record {
            number: widen(call, ours.number),
            signature: theirs,
            ..ours
        };
        self.open_desync_check(ours.group, peer, Some(evidence));
    }

    /// Compares a rank's running hashes with ours. This sees calls in which nobody receives.
    pub(super) fn compare_marks(&mut self, rank: WorldRank) {
        let mut marks = self.peers[rank].status.groups.iter();
        let disputed = marks.find(|mark| {
            let group = self.group_named(mark.group);
            group.is_some_and(|group| group.history.contradicts(mark))
        });
        if let Some(mark) = disputed {
            self.open_desync_check(mark.group, rank, None);
        }
    }

    /// A rank that has left sends no more heartbeats, and we may since have made a call that
    /// differs from one of its own.
    pub(super) fn inspect_departed_ranks(&mut self) {
        for rank in self.others() {
            if self.peers[rank].leaving.is_some() || self.peers[rank].gone_at.is_some() {
                self.compare_marks(rank);
            }
        }
        // Had it finished the same collective, we would need nothing more of it.
        let bypassed = self.calls.iter().find_map(|call| {
            let rank = call.blocked_on.filter(|_| call.lane.is_none())?;
            let (peer, ours) = (&self.peers[rank], call.record);
            let is_done = peer.parted_at.is_some() && peer.status.waits.is_empty();
            let is_past = |mark: &GroupMark| mark.group == ours.group && mark.calls >= ours.number;
            (is_done && peer.status.groups.iter().any(is_past)).then_some((ours.group, rank))
        });
        if let Some((group, rank)) = bypassed.filter(|_| self.ending.is_none()) {
            self.open_desync_check(group, rank, None);
        }
    }

    /// Looks for a message that belongs to a collective which we have finished without it.
    pub(super) fn inspect_inboxes(&mut self) {
        let stray = self.groups.iter().enumerate().find_map(|(index, group)| {
            let group = group.as_ref()?;
            let mut calls = self.calls.iter();
            let unfinished = calls.find(|call| call.group == index && call.lane.is_none());
            let next = unfinished.map_or(group.history.calls() + 1, |call| call.record.number);
            group.members.iter().find_map(|member| {
                let channel = &self.machine.channels[member.rank];
                let (call, signature) = channel.front(member.streams[0])?.label;
                let record = Record {
                    group: group.identity,
                    number: widen(call, next),
                    signature,
                };
                (record.number < next).then_some((member.rank, record))
            })
        });
        if let Some((rank, record)) = stray {
            self.open_desync_check(record.group, rank, Some(record));
        }
    }

    fn open_desync_check(&mut self, identity: u64, accused: WorldRank, evidence: Option<Record>) {
        if self.desync_check.is_some() || self.failure().is_some() {
            return;
        }
        let group = self.group_named(identity).expect("the evidence is from it");
        let mut desync_check = DesyncCheck {
            group: identity,
            members: group.members.iter().map(|member| member.rank).collect(),
            accused,
            opened_at: self.now,
            ask_at: self.now,
            calls: BTreeMap::new(),
        };
        desync_check.note(self.settings.rank, group.history.call_runs());
        desync_check.note(accused, evidence);
        self.desync_check = Some(desync_check);
        // The failure shows every rank's last calls, which should include the disputed one.
        self.heartbeat();
        self.pursue_desync_check();
    }

    pub(super) fn send_call_history(&mut self, to: WorldRank, group: u64) {
        let groups = self.group_named(group).into_iter();
        let history = Control::CallHistory(groups.flat_map(|it| it.history.call_runs()).collect());
        let status = Control::Heartbeat(self.status());
        self.machine.outbox.tell(to, status);
        self.machine.outbox.tell(to, history);
    }

    pub(super) fn on_call_history(&mut self, from: WorldRank, call_runs: Vec<CallRun>) {
        if let Some(desync_check) = &mut self.desync_check {
            desync_check.note(from, call_runs.iter().copied());
            self.pursue_desync_check();
        }
        if self.peers[from].leaving.is_none() {
            self.peers[from].call_history = call_runs;
        }
    }

    /// Fails the job once every member has made the disputed call, or time is up.
    pub(super) fn pursue_desync_check(&mut self) {
        let Some(mut desync_check) = self.desync_check.take() else {
            return;
        };
        for (rank, peer) in self.peers.ranks().zip(&*self.peers) {
            desync_check.note(rank, peer.status.recent.iter().copied());
            desync_check.note(rank, peer.call_history.iter().copied());
        }
        let versions = desync_check.dispute().unwrap_or_default();
        let heard: usize = versions.iter().map(|(_, ranks)| ranks.len()).sum();
        if heard >= desync_check.members.len() || self.now - desync_check.opened_at >= DESYNC_CHECK
        {
            return self.fail(self.diagnosis(desync_check.accused, &versions));
        }
        if self.now >= desync_check.ask_at {
            desync_check.ask_at = self.now + DESYNC_CHECK / 6;
            let group = desync_check.group;
            let is_member = |rank: &WorldRank| desync_check.members.contains(rank);
            for rank in self.others().filter(is_member) {
                (self.machine.outbox).tell(rank, Control::DesyncCheck { group });
            }
        }
        self.desync_check = Some(desync_check);
    }

    fn diagnosis(&self, accused: WorldRank, versions: &[(Record, Vec<WorldRank>)]) -> Failure {
        let (blamed, what) = match versions {
            [(common, most), .., (odd, few)] => {
                let (call, most) = (format!("it called {odd}"), rank_list(most));
                (few[0], format!("{call}, but {most} called {common}"))
            }
            _ => {
                let (own, here) = (self.settings.rank, self.whereabouts(accused));
                let what = format!("its calls differ from those of rank {own}, seen {here}");
                (accused, what)
            }
        };
        let cause = format!("{} is out of step: {what}", self.name(blamed));
        let mut failure = Failure::new(FailureKind::OutOfStep, Some(blamed), cause, NEXT);
        // The first line tells the whole story only when one rank stands against the rest.
        if versions.len() > 2 || versions.get(1).is_some_and(|(_, few)| few.len() > 1) {
            for (call, ranks) in versions {
                failure.add_detail(format_args!("{} called {call}", rank_list(ranks)));
            }
        }
        failure
    }
}
