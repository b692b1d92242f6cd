//! Control segments on the cables. They have no place in any stream, and a cable never resends one.

use std::rc::Rc;

use super::{Channel, Path, new_payload};
use crate::call::Signature;
use crate::header::{Envelope, Header};
use crate::limits::QUEUED_DATAGRAMS;
use crate::link::RawHeader;
use crate::router::Packet;

/// No group has this stream: a sub-group's identity has its second bit set.
const STREAM: u64 = 4;

#[inline]
pub(super) fn is_datagram(header: &RawHeader) -> bool {
    Header::decode(header).stream == STREAM
}

impl Packet {
    /// `number` grows with each datagram of the source's. One that is `flooded` takes every cable.
    pub fn datagram(envelope: Envelope, number: u64, flooded: bool, segment: Vec<u8>) -> Self {
        let header = Header {
            stream: STREAM,
            call: flooded.into(),
            signature: Signature {
                word: 1,
                count: number,
            },
            ..Header::default()
        };
        Self {
            envelope,
            header: envelope.wrap(header.encode(Some(crc32fast::hash(&segment)))),
            payload: Rc::new(segment),
        }
    }

    pub fn number(&self) -> u64 {
        Header::decode(&self.header).signature.count
    }

    pub fn is_flooded(&self) -> bool {
        Header::decode(&self.header).call != 0
    }
}

impl Channel {
    /// Queues a datagram on the first cable that works, and returns whether there is one.
    pub fn queue_datagram(&mut self, packet: &Packet) -> bool {
        let cable = (0..self.cables).find(|&cable| self.open && self.routes[cable].usable);
        cable.map(|cable| self.queue_on(cable, packet)).is_some()
    }

    /// Queues a datagram on every cable that works. Failing that, a suspect one may be the only way.
    pub fn flood(&mut self, packet: &Packet) {
        let any_works = self.routes[..self.cables].iter().any(|route| route.usable);
        for cable in 0..self.cables {
            let route = &self.routes[cable];
            if self.open && route.link.is_some() && (route.usable || !any_works) {
                self.queue_on(cable, packet);
            }
        }
    }

    fn queue_on(&mut self, cable: usize, packet: &Packet) {
        let queue = &mut self.routes[cable].datagrams;
        if queue.len() == QUEUED_DATAGRAMS {
            queue.pop_front();
        }
        queue.push_back(packet.clone());
    }

    /// Sends the datagrams that there is room for. `next_id` is the rank's counter of payloads.
    pub fn send_datagrams(&mut self, next_id: &mut u64) {
        for route in &mut self.routes[..self.cables] {
            while let (Some(link), Some(packet)) = (&mut route.link, route.datagrams.front())
                && link.reserve(packet.payload.len()).is_some()
            {
                let payload = new_payload(&packet.payload, next_id);
                // SAFETY: the room was just reserved, and the packet holds the payload.
                unsafe { link.send(&packet.header, payload) };
                self.backed_up |= link.backed_up();
                route.relayed_last = true;
                route.datagrams.pop_front();
            }
        }
    }

    /// Whether the peer is at the end of a cable that is still open, and has begun to empty it.
    pub fn is_peer_closing(&mut self) -> bool {
        let cables = self.routes[..self.cables].iter_mut();
        let mut links = cables.filter_map(|route| route.link.as_mut()?.lossy());
        links.any(|link| link.is_peer_closing())
    }

    /// Whether the pair has a TCP connection of its own.
    pub fn has_connection(&self) -> bool {
        self.routes.iter().any(|route| route.path == Path::Tcp)
    }

    /// Sends no more payloads over the pair's TCP connection, which has failed once and may stall
    /// for minutes after the network is back. Returns whether that may strand any.
    pub fn give_up_connection(&mut self) -> bool {
        (self.avoids_network, self.said_control) = (true, true);
        let fallback = self.routes.last_mut().filter(|last| last.keeps_copies);
        if let Some(fallback) = fallback {
            fallback.usable = false;
        }
        std::mem::take(&mut self.used_connection)
    }
}
