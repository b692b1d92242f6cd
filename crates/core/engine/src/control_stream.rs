//! One pair's control messages as a stream of bytes, which may take the network, the cables or both.
//!
//! As in QUIC, a segment says where in the stream its bytes belong, so copies do no harm. A segment
//! that leaves a gap is dropped, and the sender goes back to the first byte that is not acknowledged.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::control::Control;
use crate::limits::{CONTROL_WINDOW_BYTES, DATAGRAM_BYTES, MAX_CONTROL_BYTES, SEGMENT_HEAD_BYTES};

const LENGTH_BYTES: usize = 4;

/// What carries a segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Carrier {
    /// The pair's TCP connection, which loses nothing but may stall for minutes.
    Network,
    /// Datagrams on the cables, which may be lost.
    Cables,
}

/// A part of a control stream. Its encoding is never empty.
#[derive(Debug, Serialize, Deserialize)]
pub struct Segment<'a> {
    /// Where in the stream `bytes` begin.
    pub offset: u64,
    /// How much of the opposite stream has arrived.
    pub ack: u64,
    /// Whether the sender hears nothing from the receiver over the network.
    pub deaf: bool,
    /// Messages, each after its length; the first and the last may be cut.
    #[serde(with = "serde_bytes")]
    pub bytes: &'a [u8],
}

impl<'a> Segment<'a> {
    /// The bytes for the wire.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("segments are plain data")
    }

    /// Reads what `encode` wrote.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    /// The whole messages in a segment that begins with one, for logs.
    pub fn messages(&self) -> Vec<Control> {
        let mut stream = ControlStream::default();
        stream.incoming.extend(self.bytes);
        std::iter::from_fn(|| stream.next_message()?).collect()
    }
}

#[derive(Default)]
pub(crate) struct ControlStream {
    /// What we have written from `acked` on.
    unacked: VecDeque<u8>,
    acked: u64,
    /// By carrier, the next byte to send. Never before `acked`.
    cursors: [u64; 2],
    /// What has arrived, and is not yet a whole message.
    incoming: VecDeque<u8>,
    received: u64,
}

impl ControlStream {
    pub fn push(&mut self, control: &Control) {
        let bytes = control.encode();
        self.unacked.extend((bytes.len() as u32).to_le_bytes());
        self.unacked.extend(&bytes);
    }

    /// The next segment that has bytes in it, if the carrier has any to send now.
    pub fn next_segment(&mut self, carrier: Carrier, deaf: bool) -> Option<Vec<u8>> {
        let start = self.in_flight(carrier);
        let end = self.unacked.len().min(match carrier {
            Carrier::Network => start + MAX_CONTROL_BYTES - SEGMENT_HEAD_BYTES,
            Carrier::Cables => CONTROL_WINDOW_BYTES.min(start + DATAGRAM_BYTES),
        });
        if end <= start {
            return None;
        }
        self.cursors[carrier as usize] = self.acked + end as u64;
        let segment = Segment {
            offset: self.acked + start as u64,
            ack: self.received,
            deaf,
            bytes: &self.unacked.make_contiguous()[start..end],
        };
        Some(segment.encode())
    }

    /// A segment that only acknowledges.
    pub fn acknowledgement(&self, deaf: bool) -> Vec<u8> {
        let segment = Segment {
            offset: self.acked,
            ack: self.received,
            deaf,
            bytes: &[],
        };
        segment.encode()
    }

    /// The bytes that the carrier has taken, and the peer has not acknowledged.
    pub fn in_flight(&self, carrier: Carrier) -> usize {
        (self.cursors[carrier as usize] - self.acked) as usize
    }

    pub fn is_acknowledged(&self) -> bool {
        self.unacked.is_empty()
    }

    /// Takes all that is in flight on the cables for lost.
    pub fn go_back(&mut self) {
        self.cursors[Carrier::Cables as usize] = self.acked;
    }

    /// Whether what the peer sent at the same time or later has arrived already.
    pub fn has_overtaken(&self, segment: &Segment<'_>) -> bool {
        let len = segment.bytes.len().max(1) as u64;
        segment.offset.saturating_add(len) <= self.received
    }

    /// Returns whether the segment acknowledges anything new.
    pub fn on_segment(&mut self, segment: &Segment<'_>) -> bool {
        let known = self.received.checked_sub(segment.offset);
        if let Some(news) = known.and_then(|known| segment.bytes.get(known as usize..)) {
            self.incoming.extend(news);
            self.received += news.len() as u64;
        }
        let newly_acked = segment.ack.saturating_sub(self.acked);
        let is_progress = (1..=self.unacked.len() as u64).contains(&newly_acked);
        if is_progress {
            self.unacked.drain(..newly_acked as usize);
            self.acked = segment.ack;
            self.cursors = self.cursors.map(|cursor| cursor.max(segment.ack));
        }
        is_progress
    }

    /// The next whole message; `Some(None)` for bytes that are none.
    pub fn next_message(&mut self) -> Option<Option<Control>> {
        let (length, rest) = (self.incoming.make_contiguous()).split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_CONTROL_BYTES {
            self.incoming.clear();
            return Some(None);
        }
        let control = Control::decode(rest.get(..length)?);
        self.incoming.drain(..LENGTH_BYTES + length);
        Some(control)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_once_and_in_order_whatever_the_carriers_do() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let (mut sender, mut receiver) = (ControlStream::default(), ControlStream::default());
        let note = |index: u8| Control::Note(vec![index; rng.usize(..3 * DATAGRAM_BYTES)]);
        let sent: Vec<_> = (0..100).map(note).collect();
        let (mut unsent, mut got, mut network) = (sent.iter(), Vec::new(), VecDeque::new());
        while got.len() < sent.len() {
            unsent.by_ref().take(1).for_each(|it| sender.push(it));
            if rng.u8(..4) == 0 {
                network.extend(sender.next_segment(Carrier::Network, false));
            }
            let datagram = sender.next_segment(Carrier::Cables, false);
            let late = network.pop_front_if(|_| rng.u8(..16) == 0);
            for bytes in datagram.filter(|_| rng.u8(..4) > 0).into_iter().chain(late) {
                receiver.on_segment(&Segment::decode(&bytes).unwrap());
                got.extend(std::iter::from_fn(|| receiver.next_message()).map(Option::unwrap));
            }
            match rng.u8(..4) {
                0 => sender.go_back(),
                _ => {
                    sender.on_segment(&Segment::decode(&receiver.acknowledgement(false)).unwrap());
                }
            }
        }
        assert_eq!(got, sent);
    }
}
