//! Carries the control streams: over the network, and over the cables while the network fails.
//!
//! A rank that hears nothing from another over TCP is *deaf* to it, and says so in each segment. Both
//! then send their streams as datagrams too, along a shortest path of cables. What is not acknowledged
//! in time is flooded, so any path that still works will do.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Engine;
use crate::control::Control;
use crate::control_stream::{Carrier, ControlStream, Segment};
use crate::header::Envelope;
use crate::limits::{DEATH_GRACE, FLOODING, HEARTBEAT, OUTAGE_WARNING};
use crate::rank::{WorldRank, ranks_in};
use crate::router::Packet;

/// How one other rank is reached.
#[derive(Default)]
pub(super) struct Contact {
    stream: ControlStream,
    heard_over_network_at: Duration,
    /// The first and the latest segment that came by cable while we have been deaf to it.
    cables_only: Option<[Duration; 2]>,
    is_deaf_to_us: bool,
    /// Whether the connection has ended, though the rank may live.
    disconnected: bool,
    /// When the far end closed it, until it is known whether the rank does.
    in_doubt_since: Option<Duration>,
    /// When the datagrams in flight were last acknowledged, or began.
    acknowledged_at: Duration,
    flooding_until: Duration,
    /// An acknowledgement is owed on the cables; `true` if it should be flooded.
    owed: Option<bool>,
}

impl Contact {
    /// Whether the latest that we heard of it came by cable alone.
    pub fn is_cables_only(&self) -> bool {
        self.cables_only.is_some()
    }

    /// The same, for so long that it is no race between the two ways.
    fn is_network_down(&self) -> bool {
        (self.cables_only).is_some_and(|[first, latest]| latest - first >= HEARTBEAT / 2)
    }
}

/// What concerns no one peer.
#[derive(Default)]
pub(super) struct Network {
    datagrams_sent: u64,
    /// By source and destination, the number of the latest datagram that came through.
    seen: BTreeMap<(WorldRank, WorldRank), u64>,
    outage_since: Option<Duration>,
    said_outage: bool,
    warning: Option<String>,
}

impl Engine {
    /// The next segment to send over the network, and to which rank.
    pub fn next_segment(&mut self) -> Option<(WorldRank, Vec<u8>)> {
        if self.machine.outbox.segments.is_empty() {
            self.take_datagrams();
            self.transmit();
        }
        self.machine.outbox.segments.pop_front()
    }

    /// Takes a segment that came over the network. Whatever it holds, it cannot cause a panic.
    pub fn on_segment(&mut self, from: WorldRank, bytes: &[u8]) {
        if self.is_other(from) {
            let contact = &mut self.peers[from].contact;
            (contact.heard_over_network_at, contact.cables_only) = (self.now, None);
            self.receive(from, bytes, Carrier::Network);
        }
    }

    /// The far end has closed or reset the control connection to a rank.
    pub fn on_disconnect(&mut self, rank: WorldRank) {
        let contact = &self.peers[rank].contact;
        // A kernel also resets a connection that timed out during an outage.
        if contact.is_cables_only() || contact.is_deaf_to_us && self.has_cable_path(rank) {
            self.peers[rank].contact.in_doubt_since = Some(self.now);
            self.on_network_error(rank);
        } else {
            self.peers[rank].gone_at.get_or_insert(self.now);
        }
    }

    /// The control connection to a rank has failed for a reason that may not be that rank's.
    pub fn on_network_error(&mut self, rank: WorldRank) {
        let has_path = self.has_cable_path(rank);
        let peer = &mut self.peers[rank];
        peer.contact.disconnected = true;
        if !has_path {
            peer.gone_at.get_or_insert(self.now);
        }
    }

    /// What to tell the user, once for each outage of the network. Every rank comes to say the same.
    pub fn take_outage_warning(&mut self) -> Option<String> {
        self.network.warning.take()
    }

    pub(super) fn has_cable_path(&self, rank: WorldRank) -> bool {
        self.machine.router.has_path(rank)
    }

    pub(super) fn is_deaf_to(&self, rank: WorldRank) -> bool {
        let contact = &self.peers[rank].contact;
        let limit = 2 * self.heartbeat_interval() + HEARTBEAT / 2;
        contact.disconnected || self.now - contact.heard_over_network_at > limit
    }

    fn uses_cables(&self, rank: WorldRank) -> bool {
        let peer = &self.peers[rank];
        (self.is_deaf_to(rank) || peer.contact.is_deaf_to_us)
            && peer.gone_at.is_none()
            && self.silent_for(rank) < self.settings.timeout
            && self.machine.router.has_neighbours()
    }

    /// Whether our control messages would reach a rank if this process ended now.
    pub(super) fn is_control_settled(&self, rank: WorldRank) -> bool {
        let contact = &self.peers[rank].contact;
        !contact.is_cables_only() || contact.stream.is_acknowledged()
    }

    /// The set of ranks that are heard over the cables alone.
    pub(super) fn cables_only(&self) -> u64 {
        let is_down = |&rank: &WorldRank| self.peers[rank].contact.is_network_down();
        (self.others().filter(is_down)).fold(0, |set, rank| set | rank.bit())
    }

    /// While the stream avoids a rank's connection, a few bytes show when it works again.
    pub(super) fn probe_network(&mut self) {
        for rank in ranks_in(self.cables_only()) {
            let segment = self.peers[rank].contact.stream.acknowledgement(true);
            self.machine.outbox.segments.push_back((rank, segment));
        }
    }

    fn receive(&mut self, from: WorldRank, bytes: &[u8], carrier: Carrier) {
        let Some(segment) = Segment::decode(bytes) else {
            return self.machine.outbox.corrupt(from, "cannot be read");
        };
        let peer = &mut self.peers[from];
        // After an outage, a kernel delivers what a rank wrote long before it froze.
        if carrier == Carrier::Cables || !peer.contact.stream.has_overtaken(&segment) {
            peer.heard_at = self.now;
        }
        peer.contact.is_deaf_to_us = segment.deaf;
        if peer.contact.stream.on_segment(&segment) {
            peer.contact.acknowledged_at = self.now;
        }
        while let Some(message) = self.peers[from].contact.stream.next_message() {
            match message {
                Some(control) => self.on_control(from, control),
                None => self.machine.outbox.corrupt(from, "cannot be read"),
            }
        }
    }

    /// Reads the datagrams that are for this rank, and passes the others on.
    pub(super) fn take_datagrams(&mut self) {
        if self.machine.outbox.datagrams.is_empty() {
            return;
        }
        while let Some(packet) = self.machine.outbox.datagrams.pop_front() {
            let Envelope { from, to } = packet.envelope;
            let seen = self.network.seen.entry((from, to)).or_default();
            if from == self.settings.rank || packet.number() <= *seen {
                continue;
            }
            *seen = packet.number();
            if to != self.settings.rank {
                self.route(&packet);
                continue;
            }
            let is_deaf = self.is_deaf_to(from);
            let contact = &mut self.peers[from].contact;
            if is_deaf {
                contact.cables_only.get_or_insert([self.now; 2])[1] = self.now;
            }
            if Segment::decode(&packet.payload).is_some_and(|it| !it.bytes.is_empty()) {
                *contact.owed.get_or_insert_default() |= packet.is_flooded();
            }
            self.receive(from, &packet.payload, Carrier::Cables);
        }
        // Or the neighbours would ask after their datagrams, in further datagrams.
        for channel in self.machine.channels.iter_mut() {
            channel.flush_cables();
        }
    }

    fn route(&mut self, packet: &Packet) {
        let machine = &mut self.machine;
        let hop = machine.router.next_hop(packet.envelope.to);
        if packet.is_flooded() || !machine.channels[hop].queue_datagram(packet) {
            for channel in machine.channels.iter_mut() {
                channel.flood(packet);
            }
        }
    }

    /// Hands all control messages to their carriers.
    pub(super) fn transmit(&mut self) {
        while let Some((to, control)) = self.machine.outbox.controls.pop_front() {
            self.peers[to].contact.stream.push(&control);
        }
        for rank in self.others() {
            let deaf = self.is_deaf_to(rank);
            let contact = &mut self.peers[rank].contact;
            // Should the network return, the end of the connection must not come before our goodbye.
            while (!contact.is_network_down() || self.finishing || self.ending.is_some())
                && let Some(segment) = contact.stream.next_segment(Carrier::Network, deaf)
            {
                self.machine.outbox.segments.push_back((rank, segment));
            }
            self.transmit_on_cables(rank, deaf);
        }
        self.machine.send_datagrams();
    }

    fn transmit_on_cables(&mut self, to: WorldRank, deaf: bool) {
        let (now, is_used) = (self.now, self.uses_cables(to));
        let contact = &mut self.peers[to].contact;
        if contact.stream.in_flight(Carrier::Cables) == 0 {
            contact.acknowledged_at = now;
        } else if is_used && now - contact.acknowledged_at >= HEARTBEAT {
            contact.stream.go_back();
            (contact.acknowledged_at, contact.flooding_until) = (now, now + FLOODING);
        }
        let next = || is_used.then(|| contact.stream.next_segment(Carrier::Cables, deaf))?;
        let mut segments: Vec<_> = std::iter::from_fn(next).collect();
        let owed = contact.owed.take();
        if segments.is_empty() && owed.is_some() {
            segments.push(contact.stream.acknowledgement(deaf));
        }
        let flooded = owed == Some(true) || now < contact.flooding_until;
        let from = self.settings.rank;
        for segment in segments {
            self.network.datagrams_sent += 1;
            let number = self.network.datagrams_sent;
            self.route(&Packet::datagram(
                Envelope { from, to },
                number,
                flooded,
                segment,
            ));
        }
    }

    /// Takes payloads off connections that have failed, and tells the dead from the disconnected.
    pub(super) fn watch_network(&mut self) {
        for rank in self.others() {
            let (peer, channel) = (&mut self.peers[rank], &self.machine.channels[rank]);
            let is_over = |since: &mut Duration| self.now - *since >= DEATH_GRACE;
            if let Some(since) = peer.contact.in_doubt_since.take_if(is_over)
                && peer.heard_at < since + DEATH_GRACE / 2
            {
                peer.gone_at.get_or_insert(since);
            }
            let is_broken = peer.leaving.is_none() && channel.fallback_fault().is_some();
            // Where cables lead, the control connection will tell whether the rank has died.
            let has_other_way = channel.has_connection() && self.machine.router.has_path(rank);
            if is_broken && !has_other_way && !channel.avoids_network() {
                peer.gone_at.get_or_insert(self.now);
            } else if is_broken || peer.contact.is_network_down() {
                self.avoid_network(rank);
            }
        }
        self.watch_outage();
    }

    fn avoid_network(&mut self, rank: WorldRank) {
        let machine = &mut self.machine;
        if machine.channels[rank].avoids_network() {
            return;
        }
        let strands = machine.channels[rank].give_up_connection();
        machine.router.avoid_network(rank);
        machine.reroute();
        if strands {
            self.tell_all(&Control::ConnectionLost);
            self.strand_all();
        }
    }

    /// Takes all that this rank has forwarded for lost.
    pub(super) fn strand_all(&mut self) {
        self.others().for_each(|to| self.on_stranded(to));
    }

    fn watch_outage(&mut self) {
        let own = self.settings.rank;
        let present = self.others().filter(|&rank| !self.has_departed(rank));
        let present = present.fold(own.bit(), |set, rank| set | rank.bit());
        let ours = self.cables_only();
        let unheard_by = |rank: WorldRank| match rank == own {
            true => ours & present,
            false => self.peers[rank].status.cables_only & present,
        };
        if ranks_in(present).all(|rank| unheard_by(rank) == 0) {
            (self.network.outage_since, self.network.said_outage) = (None, false);
            return;
        }
        let since = *self.network.outage_since.get_or_insert(self.now);
        if self.now - since < OUTAGE_WARNING || self.network.said_outage || self.ending.is_some() {
            return;
        }
        let is_alone = |&rank: &WorldRank| {
            let mut others = ranks_in(present & !rank.bit());
            unheard_by(rank).count_ones() > 1 && others.all(|it| unheard_by(it) & !rank.bit() == 0)
        };
        let what = match ranks_in(present).find(is_alone) {
            Some(rank) => format!("{} has lost the network", self.name(rank)),
            None => "the network between the ranks is down".into(),
        };
        self.network.warning = Some(format!("{what}; the job goes on over its cables"));
        self.network.said_outage = true;
    }
}
