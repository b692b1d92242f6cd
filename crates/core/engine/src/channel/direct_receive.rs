//! Messages that are used where they arrive, and so never enter their stream's inbox.

use super::Channel;
use crate::call::Label;
use crate::header::{Envelope, Header, intact};
use crate::link::Arrival;
use crate::outbox::Outbox;

/// A message that only its receiver knows of. The channel is not used until it is consumed or kept.
pub(crate) struct Received {
    route: usize,
    pub arrival: Arrival,
}

impl Default for Received {
    fn default() -> Self {
        Self {
            route: 0,
            arrival: Arrival::NONE,
        }
    }
}

pub(crate) enum DirectReceive {
    Received,
    Nothing,
    /// The inbox is not empty, or something else came and was taken in as usual.
    Other,
}

impl Channel {
    /// Polls once for the stream's next message, which should have this label and length.
    #[inline]
    pub fn receive_direct(
        &mut self,
        stream: usize,
        (label, len): (Label, usize),
        received: &mut Received,
        outbox: &mut Outbox,
    ) -> DirectReceive {
        let stream = &self.streams[stream];
        let Some(sequence) = stream.next_if_empty() else {
            return DirectReceive::Other;
        };
        for (index, route) in self.routes.iter_mut().enumerate() {
            let link = route.link.as_mut().filter(|_| route.listened);
            if !link.is_some_and(|link| link.poll_into(&mut received.arrival)) {
                continue;
            }
            let arrival = &received.arrival;
            self.fallback_arrivals += u64::from(index == self.cables);
            let header = Header::decode(&arrival.header);
            // Links take their messages back in order, so this must be the oldest.
            if route.holds_nothing()
                && Envelope::of(&arrival.header).is_none()
                && (header.stream, header.sequence) == (stream.id, sequence)
                && ((header.call, header.signature), arrival.len) == (label, len)
                // SAFETY: the link keeps the pieces until we release them.
                && unsafe { intact(&arrival.header, &arrival.pieces) }
            {
                received.route = index;
                return DirectReceive::Received;
            }
            self.take_in(index, arrival, outbox);
            return DirectReceive::Other;
        }
        DirectReceive::Nothing
    }

    /// Is done with a directly received message. The caller has just sent on this stream, so no credit is owed.
    #[inline]
    pub fn consume_received(&mut self, stream: usize, received: &Received) {
        let stream = &mut self.streams[stream];
        stream.on_credit(Header::decode(&received.arrival.header).consumed_bytes);
        stream.pass(received.arrival.len);
        self.received_messages += 1;
        if let Some(link) = &mut self.routes[received.route].link {
            link.release();
        }
    }

    /// Puts a directly received message in its inbox after all.
    #[cold]
    pub fn keep_received(&mut self, received: &Received, outbox: &mut Outbox) {
        self.keep(received.route, &received.arrival, outbox);
    }
}
