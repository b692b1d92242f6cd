//! The control plane's events: messages from other ranks, their going, and the passing of time.

use std::collections::VecDeque;
use std::time::Duration;

use super::network::Contact;
use super::{Engine, Phase};
use crate::control::{Control, Status};
use crate::history::CallRun;
use crate::limits::HEARTBEAT;
use crate::rank::WorldRank;

#[derive(Default)]
pub(super) struct Peer {
    pub contact: Contact,
    /// When anything last came from it, by any way.
    pub heard_at: Duration,
    /// The messages that its channel had received at the last tick.
    messages_seen: u64,
    pub status: Status,
    /// When its connection ended.
    pub gone_at: Option<Duration>,
    /// It is leaving, and has sent us this many messages.
    pub leaving: Option<u64>,
    /// When either of us acknowledged a close: from then on neither takes messages from the other.
    pub parted_at: Option<Duration>,
    /// Whether it has been told that this rank is leaving.
    pub told_leaving: bool,
    pub said_slow: bool,
    pub said_silent: bool,
    /// The last that it gave before leaving.
    pub call_history: Vec<CallRun>,
    notes: VecDeque<Vec<u8>>,
}

impl Peer {
    pub fn has_said_goodbye(&self) -> bool {
        self.status.finishing || self.leaving.is_some()
    }
}

/// More set-up notes than any link has unread at once.
const MAX_NOTES: usize = 256;

impl Engine {
    pub(super) fn others(&self) -> impl Iterator<Item = WorldRank> + use<> {
        let own = self.settings.rank;
        self.peers.ranks().filter(move |&rank| rank != own)
    }

    /// Whether a number from the wire is that of another rank.
    pub(super) fn is_other(&self, rank: WorldRank) -> bool {
        rank != self.settings.rank && rank.0 < self.peers.len()
    }

    /// Tells every rank that still listens.
    pub(super) fn tell_all(&mut self, control: &Control) {
        for rank in self.others() {
            if self.peers[rank].gone_at.is_none() {
                self.machine.outbox.tell(rank, control.clone());
            }
        }
    }

    pub(super) fn silent_for(&self, rank: WorldRank) -> Duration {
        self.now - self.peers[rank].heard_at
    }

    pub(super) fn heartbeat_interval(&self) -> Duration {
        HEARTBEAT.min(self.settings.timeout / 8)
    }

    /// Says what time it is, about every [`crate::limits::TICK`], and does all that is due.
    pub fn tick(&mut self, clock: Duration) {
        // A long gap means that this process was paused, most likely with all the others.
        let passed = clock.saturating_sub(std::mem::replace(&mut self.clock, clock));
        let passed = passed.min(2 * self.heartbeat_interval());
        self.now += passed;
        if self.is_closed() {
            return;
        }
        for call in self.calls.iter_mut().filter(|call| call.awaited) {
            call.waited += passed;
        }
        let idle = self.calls.is_empty() || self.ending.is_some();
        for (channel, peer) in self.machine.channels.iter_mut().zip(&mut *self.peers) {
            if idle {
                channel.acknowledge(&mut self.machine.outbox);
            }
            channel.tick(self.now, &mut self.machine.outbox);
            let messages = channel.received_messages;
            if std::mem::replace(&mut peer.messages_seen, messages) != messages {
                peer.heard_at = self.now;
            }
        }
        self.take_datagrams();
        self.watch_network();
        self.machine.forward(false);
        self.machine.router.tick(self.now);
        self.part_with_departed_ranks();
        self.follow_routes();
        self.step();
        if self.work_seen.0 != self.work {
            self.work_seen = (self.work, self.now);
        }
        self.note_activity();
        if self.now >= self.next_heartbeat {
            self.heartbeat();
            self.inspect_inboxes();
        } else if self.finishing || self.ending.is_some() {
            self.ask_after_forwarded();
        }
        self.inspect_departed_ranks();
        self.pursue_desync_check();
        if matches!(self.phase, Phase::Running) && self.desync_check.is_none() {
            self.run_watchdog();
        }
        self.drain();
    }

    pub(super) fn heartbeat(&mut self) {
        self.next_heartbeat = self.now + self.heartbeat_interval();
        let heartbeat = Control::Heartbeat(self.status());
        for rank in self.others() {
            // They would pile up for a rank that can no longer be reached.
            if self.peers[rank].gone_at.is_none() && self.silent_for(rank) <= self.settings.timeout
            {
                self.machine.outbox.tell(rank, heartbeat.clone());
            }
        }
        self.probe_network();
        self.ask_after_forwarded();
    }

    /// Takes a message from another rank. Whatever it holds, it cannot cause a panic.
    pub fn on_control(&mut self, from: WorldRank, control: Control) {
        if !self.is_other(from) || self.is_closed() {
            return;
        }
        let (channel, outbox) = (&mut self.machine.channels[from], &mut self.machine.outbox);
        match control {
            Control::Heartbeat(status) => self.on_status(from, status),
            Control::Abort(failure) => self.adopt(failure),
            Control::Data { header, payload } => channel.on_data(header, payload, outbox),
            Control::Ask { cable, probe } => channel.on_ask(cable, probe, outbox),
            Control::Answer { cable, ack_range } => {
                channel.on_answer(cable, ack_range, self.now, outbox);
            }
            Control::Retire { cable } => channel.on_retire(cable, outbox),
            Control::LinkDown { peer } => self.on_link_down(from, peer),
            Control::Stranded { to } => self.on_stranded(to),
            Control::ConnectionLost => self.strand_all(),
            Control::AskStream { stream } => {
                self.machine.forward(true);
                self.machine.channels[from].on_ask_stream(stream, &mut self.machine.outbox);
            }
            Control::AckStream { stream, next } => channel.on_ack_stream(stream, next, outbox),
            Control::DesyncCheck { group } => self.send_call_history(from, group),
            Control::CallHistory(call_runs) => self.on_call_history(from, call_runs),
            Control::Leaving { messages, status } => {
                channel.relieve(outbox);
                self.machine.forward(true);
                self.peers[from].leaving = Some(messages);
                self.on_status(from, status);
                self.part_with_departed_ranks();
            }
            Control::CloseAck(status) => {
                self.on_status(from, status);
                if !matches!(self.phase, Phase::Running) {
                    self.part(from);
                }
            }
            Control::Drain { cable, remaining } => channel.on_drain(cable, remaining),
            Control::Drained { cable } => channel.on_drained(cable),
            Control::Note(note) if self.peers[from].notes.len() < MAX_NOTES => {
                self.peers[from].notes.push_back(note);
            }
            Control::Note(_) => outbox.corrupt(from, "was one set-up note too many"),
        }
        self.follow_routes();
        self.machine.forward(false);
    }

    fn on_status(&mut self, from: WorldRank, mut status: Status) {
        for wait in &mut status.waits {
            wait.on = wait.on.filter(|rank| rank.0 < self.peers.len());
        }
        self.peers[from].status = status;
        self.compare_marks(from);
    }

    /// Sends a set-up note.
    pub fn send_note(&mut self, to: WorldRank, note: Vec<u8>) {
        self.machine.outbox.tell(to, Control::Note(note));
    }

    /// The oldest unread set-up note from a rank.
    pub fn take_note(&mut self, from: WorldRank) -> Option<Vec<u8>> {
        self.peers[from].notes.pop_front()
    }
}
