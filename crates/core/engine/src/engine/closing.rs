//! The end of a job, by failure or in good order. Either way no receive is left posted.
//!
//! A closing rank tells each peer how many messages it has sent. The peer acknowledges the close once it has
//! them all, whatever its program is doing, and the two then fill each other's receives.

use std::time::Duration;

use super::Engine;
use crate::control::Control;
use crate::failure::{Failure, FailureKind};
use crate::limits::{CLOSE, DEATH_GRACE, DISTANT_CLOSE_ACKS, FORWARDING_GRACE};
use crate::rank::WorldRank;

pub(super) enum Phase {
    Running,
    Closing {
        since: Duration,
        /// Whether all other ranks have been told.
        announced: bool,
        /// Whether what this rank has forwarded has been taken for lost.
        stranded: bool,
    },
    Closed,
}

impl Engine {
    /// Fails the job on every rank, and closes. Only the first failure counts.
    pub fn fail(&mut self, failure: Failure) {
        if self.failure().is_none() && !self.is_closed() {
            self.tell_all(&Control::Abort(failure.clone()));
            self.end_with(failure);
        }
    }

    /// Fails the job, blaming this rank. `what` follows its name, as in `was stopped by SIGTERM`.
    pub fn abort(&mut self, what: &str, next: &str) {
        let own = self.settings.rank;
        let cause = format!("{} {what}, {}", self.name(own), self.whereabouts(own));
        if self.ending.is_none() {
            // The others' flight recorders then end where this rank did.
            self.heartbeat();
        }
        self.fail(Failure::new(FailureKind::Aborted, Some(own), cause, next));
    }

    /// Takes on another rank's diagnosis, and passes it on ahead of our own leaving, which a third rank
    /// might otherwise take for the cause.
    pub(super) fn adopt(&mut self, failure: Failure) {
        // A rank that has done all its work has no reason to fail with the others.
        if matches!(self.phase, Phase::Running) || failure.kind == FailureKind::OutOfStep {
            self.fail(failure);
        }
    }

    fn end_with(&mut self, mut failure: Failure) {
        for line in self.recorder_lines() {
            failure.add_detail(line);
        }
        self.desync_check = None;
        self.ending = Some(failure);
        self.close();
    }

    /// Why the job failed, if it has.
    pub fn failure(&self) -> Option<&Failure> {
        let ending = self.ending.as_ref();
        ending.filter(|ending| ending.kind != FailureKind::Closed)
    }

    /// What calls fail with, once the job has failed or this rank has begun to close.
    pub fn ending(&self) -> Option<&Failure> {
        self.ending.as_ref()
    }

    /// Tells the other ranks whether this one's program is ending. Calls still work.
    pub fn set_finishing(&mut self, finishing: bool) {
        self.finishing = finishing;
        self.heartbeat();
    }

    /// Whether all that this rank has sent would arrive if its process ended now.
    pub fn is_settled(&self) -> bool {
        let gone = |rank: WorldRank| self.peers[rank].gone_at.is_some();
        let settled = |rank: WorldRank| {
            gone(rank) || self.machine.channels[rank].is_settled() && self.is_control_settled(rank)
        };
        self.others().all(settled) && !self.has_forwarded_under_way()
    }

    /// Begins to close. Calls under way fail, and ticks do the rest, within [`Self::close_limit`].
    pub fn close(&mut self) {
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        self.phase = Phase::Closing {
            since: self.now,
            announced: false,
            stranded: false,
        };
        self.ending.get_or_insert_with(|| {
            let cause = format!("rank {} has closed the job", self.settings.rank);
            let next = "make no call after closing";
            Failure::new(FailureKind::Closed, None, cause, next)
        });
        self.announce_leaving();
    }

    /// Neighbours empty their cables on hearing this. So forwarded messages get time to arrive, and
    /// distant ranks are told first: without the network they could not be told afterwards.
    fn announce_leaving(&mut self) {
        let Phase::Closing {
            since,
            announced: false,
            stranded,
        } = self.phase
        else {
            return;
        };
        let is_patient = self.failure().is_none() && self.now - since < FORWARDING_GRACE;
        if is_patient && self.has_forwarded_under_way() {
            return;
        }
        let is_neighbour = |rank: &WorldRank| self.machine.channels[*rank].has_cables_open();
        let (neighbours, distant): (Vec<_>, Vec<_>) = self.others().partition(is_neighbour);
        self.say_leaving(&distant);
        let needs_cables = |&rank: &WorldRank| self.has_cable_path(rank) && self.may_answer(rank);
        if self.now - since >= DISTANT_CLOSE_ACKS || !distant.iter().any(needs_cables) {
            self.phase = Phase::Closing {
                since,
                announced: true,
                stranded,
            };
            self.say_leaving(&neighbours);
        }
        self.part_with_departed_ranks();
    }

    fn say_leaving(&mut self, ranks: &[WorldRank]) {
        let mut history = None;
        for &rank in ranks {
            let peer = &mut self.peers[rank];
            if peer.parted_at.is_some() || std::mem::replace(&mut peer.told_leaving, true) {
                continue;
            }
            let groups = || (self.latest_groups()).flat_map(|group| group.history.call_runs());
            let history = history.get_or_insert_with(|| Control::CallHistory(groups().collect()));
            let (messages, status) = (self.machine.channels[rank].sent_messages, self.status());
            self.machine.outbox.tell(rank, history.clone());
            (self.machine.outbox).tell(rank, Control::Leaving { messages, status });
        }
    }

    /// Whether a rank's close ack is still worth waiting for.
    fn may_answer(&self, rank: WorldRank) -> bool {
        let peer = &self.peers[rank];
        let is_mute = self.failure().is_some() && self.silent_for(rank) >= self.close_limit() / 5;
        // The network may be back in time for messages that it still lacks.
        let channel = &self.machine.channels[rank];
        let is_owed = self.failure().is_none() && (channel.has_unacked() || !channel.is_settled());
        let is_out_of_reach =
            peer.contact.is_cables_only() && !self.has_cable_path(rank) && !is_owed;
        peer.parted_at.is_none() && peer.gone_at.is_none() && !is_mute && !is_out_of_reach
    }

    /// The longest that closing takes. Who raises the time-out has ranks that stall, and to give up
    /// on one leaves receives posted.
    pub fn close_limit(&self) -> Duration {
        (self.settings.timeout / 2).clamp(CLOSE, 4 * CLOSE)
    }

    /// Whether closing is over.
    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed)
    }

    /// Whether somebody's closing waits on this engine, which should then tick as often as it can.
    pub fn is_draining(&self) -> bool {
        let parting = |rank: WorldRank| {
            let peer = &self.peers[rank];
            match peer.parted_at {
                Some(_) => self.machine.channels[rank].has_cables_open(),
                None => peer.leaving.is_some() && peer.gone_at.is_none(),
            }
        };
        matches!(self.phase, Phase::Closing { .. }) || self.others().any(parting)
    }

    pub(super) fn part_with_departed_ranks(&mut self) {
        for rank in self.others() {
            let (peer, channel) = (&self.peers[rank], &self.machine.channels[rank]);
            let complete = |messages| channel.received_messages >= messages;
            let wanted = |messages| self.ending.is_none() && !complete(messages);
            if peer.parted_at.is_none() && peer.leaving.is_some_and(|messages| !wanted(messages)) {
                let close_ack = Control::CloseAck(self.status());
                self.machine.outbox.tell(rank, close_ack);
                self.part(rank);
            }
        }
    }

    pub(super) fn part(&mut self, rank: WorldRank) {
        // The close ack may need the very cables that are about to be emptied.
        self.transmit();
        let peer = &mut self.peers[rank];
        peer.parted_at.get_or_insert(self.now);
        let cables_only = peer.contact.is_cables_only();
        self.machine.channels[rank].drain(cables_only, &mut self.machine.outbox);
    }

    pub(super) fn drain(&mut self) {
        self.announce_leaving();
        // A rank on the way may have frozen with our last messages.
        if let Phase::Closing {
            since, stranded, ..
        } = &mut self.phase
            && self.now - *since >= DISTANT_CLOSE_ACKS
            && !std::mem::replace(stranded, true)
        {
            self.strand_all();
        }
        for rank in self.others() {
            // A close ack that was lost on a cable cannot be sent again, but the cable shows it.
            let is_awaited = self.peers[rank].told_leaving && self.peers[rank].parted_at.is_none();
            if is_awaited && self.is_deaf_to(rank) && self.machine.channels[rank].is_peer_closing()
            {
                self.part(rank);
            }
        }
        let long = |at: Option<Duration>, time| at.is_some_and(|at| self.now - at >= time);
        let limit = self.close_limit();
        let mut done = self.desync_check.is_none();
        for rank in self.others() {
            let may_answer = self.may_answer(rank);
            let (peer, channel) = (&self.peers[rank], &mut self.machine.channels[rank]);
            if peer.parted_at.is_none() {
                done &= !may_answer;
            } else if long(peer.parted_at, limit) || long(peer.gone_at, DEATH_GRACE / 2) {
                channel.abandon();
            } else {
                channel.drain(peer.contact.is_cables_only(), &mut self.machine.outbox);
                done &= !channel.has_cables_open();
            }
        }
        if let Phase::Closing { since, .. } = self.phase
            && (done || long(Some(since), limit))
        {
            self.phase = Phase::Closed;
            self.machine.workers = None;
            for channel in self.machine.channels.iter_mut() {
                channel.abandon();
            }
        }
    }
}
