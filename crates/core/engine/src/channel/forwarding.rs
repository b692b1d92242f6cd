//! A channel's share of forwarding: as one hop of the router's, and as an end of a pair with no cable.

use std::collections::VecDeque;
use std::rc::Rc;

use super::datagrams::is_datagram;
use super::stream::{Home, charge};
use super::{Channel, new_payload};
use crate::control::Control;
use crate::header::{Envelope, Header};
use crate::link::{Arrival, RawHeader, gather};
use crate::outbox::Outbox;
use crate::router::Packet;

/// The latest forwarded messages of one stream, oldest first. Its window bounds them.
#[derive(Default)]
pub(super) struct Unacked {
    packets: VecDeque<Packet>,
    /// What they take of the window.
    bytes: usize,
    /// How many of the oldest may have left the job with a rank on their way.
    stranded: usize,
    /// The questions about them that are not yet answered.
    questions: usize,
}

impl Unacked {
    fn pop_if(&mut self, condition: impl FnOnce(&Self, &Packet) -> bool) -> Option<Packet> {
        self.packets.front().filter(|it| condition(self, it))?;
        let packet = self.packets.pop_front()?;
        self.bytes -= charge(packet.payload.len());
        self.stranded = self.stranded.saturating_sub(1);
        Some(packet)
    }
}

impl Channel {
    /// Whether other ranks forward what this rank sends to the peer.
    #[inline]
    pub fn is_forwarded(&self) -> bool {
        self.forwarded
    }

    pub fn avoids_network(&self) -> bool {
        self.avoids_network
    }

    /// For a pair with no cable: chooses between forwarding and the fallback.
    pub fn set_forwarded(&mut self, forwarded: bool) {
        self.forwarded = forwarded;
        if let Some(fallback) = self.routes.get_mut(self.cables) {
            let is_avoided = fallback.keeps_copies && self.avoids_network;
            fallback.usable = !forwarded && !is_avoided && fallback.link.is_some();
            fallback.listened |= !forwarded;
        }
    }

    /// Hands a message of ours to the router, and keeps it until it is known to have arrived.
    pub(super) fn send_by_router(&mut self, raw: RawHeader, payload: Vec<u8>, outbox: &mut Outbox) {
        let envelope = Envelope {
            from: self.rank,
            to: self.peer,
        };
        let packet = Packet {
            envelope,
            header: envelope.wrap(raw),
            payload: Rc::new(payload),
        };
        self.keep_until_acknowledged(&packet);
        outbox.packets.push_back(packet);
    }

    /// Keeps a message that goes over TCP. Other ranks' are kept by their sources.
    #[cold]
    pub(super) fn keep_copy(&mut self, header: RawHeader, payload: &[u8]) {
        self.used_connection = true;
        if Envelope::of(&header).is_none() {
            let (from, to) = (self.rank, self.peer);
            self.keep_until_acknowledged(&Packet {
                envelope: Envelope { from, to },
                header,
                payload: Rc::new(payload.to_vec()),
            });
        }
    }

    fn keep_until_acknowledged(&mut self, packet: &Packet) {
        let header = Header::decode(&packet.header);
        if !header.is_credit() {
            let stream = self.stream(header.stream);
            let outstanding = self.streams[stream].outstanding_bytes();
            let unacked = self.unacked.entry(header.stream).or_default();
            unacked.bytes += charge(packet.payload.len());
            unacked.packets.push_back(packet.clone());
            while unacked.pop_if(|all, _| all.bytes > outstanding).is_some() {}
        }
    }

    /// Copies a message that has an envelope out of its link.
    #[cold]
    pub(super) fn pass_to_router(
        &self,
        envelope: Envelope,
        arrival: &Arrival,
        outbox: &mut Outbox,
    ) {
        if envelope.from == envelope.to || envelope.from.max(envelope.to).0 >= self.ranks {
            return outbox.corrupt(self.peer, "is addressed to no pair of ranks");
        }
        let queue = match is_datagram(&arrival.header) {
            true => &mut outbox.datagrams,
            false => &mut outbox.packets,
        };
        queue.push_back(Packet {
            envelope,
            header: arrival.header,
            // SAFETY: the message has just arrived, and is not yet released.
            payload: Rc::new(unsafe { gather(&arrival.pieces) }),
        });
    }

    /// Sends a packet to the peer as its next hop, if there is room. No window of ours counts it.
    pub fn relay(&mut self, packet: &Packet, next_id: &mut u64, outbox: &mut Outbox) -> bool {
        let len = packet.payload.len();
        let Some(room) = self.reserve_route(len) else {
            return false;
        };
        let payload = new_payload(&packet.payload, next_id);
        // SAFETY: the room was just reserved, and the packet holds the payload.
        unsafe { self.transmit(room, packet.header, payload, outbox) };
        if let Some(route) = room.route {
            self.routes[route].forwarded_bytes += len as u64;
            self.routes[route].relayed_last = true;
            if route == self.cables && len > 0 {
                self.say_fallback(outbox);
            }
        }
        true
    }

    /// Takes in a packet that the peer has sent to this rank. Its last hop has checked it.
    pub fn deliver(&mut self, packet: Packet, outbox: &mut Outbox) {
        let payload = Rc::unwrap_or_clone(packet.payload);
        let arrival = Arrival::whole(packet.header, payload.as_ptr(), payload.len());
        self.admit_own(&arrival, Home::Heap(payload), outbox);
    }

    /// Whether a forwarded message may not have arrived.
    pub fn has_unacked(&self) -> bool {
        !self.unacked.is_empty()
    }

    /// Asks which forwarded messages have arrived. Credit tells of most, but never of the last.
    pub fn ask_streams(&mut self, outbox: &mut Outbox) {
        for (&stream, unacked) in &mut self.unacked {
            if unacked.questions == 0 {
                unacked.questions = 1;
                outbox.tell(self.peer, Control::AskStream { stream });
            }
        }
    }

    pub fn on_ask_stream(&mut self, stream: u64, outbox: &mut Outbox) {
        let next = match self.known_stream(stream) {
            Some(index) => self.streams[index].first_missing(),
            None => self.forgotten.get(&stream).copied().unwrap_or(0),
        };
        outbox.tell(self.peer, Control::AckStream { stream, next });
    }

    /// Forgets the messages that have arrived, and sends again those that are stranded.
    pub fn on_ack_stream(&mut self, stream: u64, next: u32, outbox: &mut Outbox) {
        let Some(mut unacked) = self.unacked.remove(&stream) else {
            return;
        };
        unacked.questions = unacked.questions.saturating_sub(1);
        let has_arrived = |_: &Unacked, packet: &Packet| {
            let sequence = Header::decode(&packet.header).sequence;
            sequence.wrapping_sub(next).cast_signed() < 0
        };
        while unacked.pop_if(has_arrived).is_some() {}
        // An answer from before they were stranded would have many sent again for nothing.
        while let Some(packet) = unacked.pop_if(|all, _| all.stranded > 0 && all.questions == 0) {
            self.send_by_control(packet.header, Rc::unwrap_or_clone(packet.payload), outbox);
            outbox.warn_once(&mut self.said_stranded, || {
                format!(
                    "messages from rank {} to rank {} were under way when their path was lost, and are sent again",
                    self.rank, self.peer
                )
            });
        }
        if !unacked.packets.is_empty() {
            self.unacked.insert(stream, unacked);
        }
    }

    /// Anything that we have forwarded so far may be lost, credit included.
    pub fn on_stranded(&mut self, outbox: &mut Outbox) {
        for (&stream, unacked) in &mut self.unacked {
            unacked.stranded = unacked.packets.len();
            unacked.questions += 1;
            outbox.tell(self.peer, Control::AskStream { stream });
        }
        for index in 0..self.streams.len() {
            if !self.spare_streams.contains(&index) {
                let header = self.streams[index].credit().encode(None);
                self.send_by_control(header, Vec::new(), outbox);
            }
        }
    }
}
