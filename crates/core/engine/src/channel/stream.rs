//! The order and the window of one group's messages to and from one peer.

use std::collections::VecDeque;

use boltmesh_schedule::MESSAGE_CHARGE_BYTES;

use crate::call::Label;
use crate::header::Header;
use crate::limits::WINDOW_BYTES;
use crate::link::{Arrival, MAX_PIECES, Piece, gather};

/// A message that has arrived and is not yet consumed.
pub(crate) struct Message {
    pub label: Label,
    pub len: usize,
    pub pieces: [Piece; MAX_PIECES],
    pub(super) home: Home,
}

/// Who owns a message's bytes.
pub(super) enum Home {
    /// The link of this route, as its `ticket`-th message.
    Link { route: usize, ticket: u64 },
    /// The message itself.
    Heap(#[expect(dead_code, reason = "the pieces point into it")] Vec<u8>),
}

impl Message {
    #[inline]
    pub(super) fn new(header: &Header, arrival: &Arrival, home: Home) -> Self {
        Self {
            label: (header.call, header.signature),
            len: arrival.len,
            pieces: arrival.pieces,
            home,
        }
    }

    /// Copies the payload out of its link.
    pub(super) fn spill(&mut self) {
        // SAFETY: the link keeps the pieces until the message is released, which comes later.
        let bytes = unsafe { gather(&self.pieces) };
        self.pieces = Arrival::whole([0; 5], bytes.as_ptr(), bytes.len()).pieces;
        self.home = Home::Heap(bytes);
    }
}

/// What a stream makes of a message that is offered to it.
#[derive(Debug, PartialEq)]
pub(super) enum Admission {
    Kept,
    Duplicate,
    BeyondWindow,
}

/// Byte counts and sequence numbers wrap; the window is far smaller than their range.
#[derive(Default)]
pub(super) struct Stream {
    pub id: u64,
    next_out: u32,
    sent_bytes: u32,
    credited_bytes: u32,
    next_in: u32,
    /// Slot `i` is for message `next_in + i`: cables overtake each other, and lose messages.
    inbox: VecDeque<Option<Message>>,
    inbox_bytes: usize,
    consumed_bytes: u32,
    told_bytes: u32,
}

pub(super) fn charge(len: usize) -> usize {
    len + MESSAGE_CHARGE_BYTES
}

impl Stream {
    pub fn new(id: u64, next_in: u32) -> Self {
        Self {
            id,
            next_in,
            // Calls may pass it by for long, and the first that does not must not allocate.
            inbox: VecDeque::with_capacity(4),
            ..Self::default()
        }
    }

    /// The place of the next message to arrive, if none is waiting to be consumed.
    #[inline]
    pub fn next_if_empty(&self) -> Option<u32> {
        self.inbox.is_empty().then_some(self.next_in)
    }

    /// The place of the first message that has not arrived.
    pub fn first_missing(&self) -> u32 {
        let here = self.inbox.iter().take_while(|slot| slot.is_some()).count();
        self.next_in.wrapping_add(here as u32)
    }

    /// How much of the window is taken by messages that the peer may not have consumed.
    #[inline]
    pub fn outstanding_bytes(&self) -> usize {
        self.sent_bytes.wrapping_sub(self.credited_bytes) as usize
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.outstanding_bytes() + charge(len) <= WINDOW_BYTES
    }

    /// The header of a message that only returns credit.
    #[inline]
    pub fn credit(&mut self) -> Header {
        self.told_bytes = self.consumed_bytes;
        Header {
            stream: self.id,
            consumed_bytes: self.consumed_bytes,
            ..Header::default()
        }
    }

    /// Takes the next place, and room for `len` bytes.
    #[inline]
    pub fn next_header(&mut self, (call, signature): Label, len: usize) -> Header {
        let sequence = self.next_out;
        self.next_out = sequence.wrapping_add(1);
        self.sent_bytes = self.sent_bytes.wrapping_add(charge(len) as u32);
        Header {
            sequence,
            call,
            signature,
            ..self.credit()
        }
    }

    /// Takes the peer's credit, unless it is older than what we know.
    #[inline]
    pub fn on_credit(&mut self, consumed_bytes: u32) {
        let outstanding = self.sent_bytes.wrapping_sub(self.credited_bytes);
        if consumed_bytes.wrapping_sub(self.credited_bytes) <= outstanding {
            self.credited_bytes = consumed_bytes;
        }
    }

    #[inline]
    pub fn owes_credit(&self) -> bool {
        self.consumed_bytes.wrapping_sub(self.told_bytes) as usize >= WINDOW_BYTES / 4
    }

    #[inline]
    pub fn admit(&mut self, sequence: u32, message: Message) -> Admission {
        let ahead = sequence.wrapping_sub(self.next_in);
        let slot = ahead as usize;
        if ahead.cast_signed() < 0 || self.inbox.get(slot).is_some_and(Option::is_some) {
            return Admission::Duplicate;
        }
        if slot >= WINDOW_BYTES / MESSAGE_CHARGE_BYTES
            || self.inbox_bytes + charge(message.len) > WINDOW_BYTES
        {
            return Admission::BeyondWindow;
        }
        self.inbox_bytes += charge(message.len);
        if slot < self.inbox.len() {
            self.inbox[slot] = Some(message);
        } else {
            while self.inbox.len() < slot {
                self.inbox.push_back(None);
            }
            self.inbox.push_back(Some(message));
        }
        Admission::Kept
    }

    #[inline]
    pub fn front(&self) -> Option<&Message> {
        self.inbox.front()?.as_ref()
    }

    pub fn get_mut(&mut self, sequence: u32) -> Option<&mut Message> {
        let slot = sequence.wrapping_sub(self.next_in) as usize;
        self.inbox.get_mut(slot)?.as_mut()
    }

    /// Removes the front message, which must be there.
    #[inline]
    pub fn consume(&mut self) -> Home {
        let message = self.inbox.pop_front().flatten();
        let message = message.expect("only a message that has arrived is consumed");
        self.inbox_bytes -= charge(message.len);
        self.pass(message.len);
        message.home
    }

    /// Counts the next message, which is not in the inbox, as consumed.
    #[inline]
    pub fn pass(&mut self, len: usize) {
        self.next_in = self.next_in.wrapping_add(1);
        self.consumed_bytes = self.consumed_bytes.wrapping_add(charge(len) as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(header: &Header, len: usize) -> Message {
        let arrival = Arrival::whole([0; 5], std::ptr::null(), len);
        Message::new(header, &arrival, Home::Heap(Vec::new()))
    }

    fn near_the_wrap() -> Stream {
        let late = u32::MAX - 2;
        Stream {
            next_out: late,
            next_in: late,
            sent_bytes: late,
            credited_bytes: late,
            consumed_bytes: late,
            told_bytes: late,
            ..Stream::default()
        }
    }

    #[test]
    fn reordered_and_repeated_messages_come_out_once_in_order() {
        let (mut sender, mut receiver) = (near_the_wrap(), near_the_wrap());
        let mut headers: Vec<_> = (0..20)
            .map(|call| sender.next_header((call, Default::default()), 8))
            .collect();
        fastrand::Rng::with_seed(1).shuffle(&mut headers);
        let mut calls = Vec::new();
        for header in &headers {
            let offer = |stream: &mut Stream| stream.admit(header.sequence, message(header, 8));
            assert_eq!(offer(&mut receiver), Admission::Kept);
            while let Some(front) = receiver.front() {
                calls.push(front.label.0);
                receiver.consume();
            }
            assert_eq!(offer(&mut receiver), Admission::Duplicate);
        }
        assert_eq!(calls, (0..20).collect::<Vec<_>>());
    }

    #[test]
    fn the_window_binds_both_ends_and_stale_credit_is_ignored() {
        let (mut sender, mut receiver) = (near_the_wrap(), near_the_wrap());
        let len = 100_000;
        let mut pass = |sender: &mut Stream| {
            let header = sender.next_header((0, Default::default()), len);
            receiver.admit(header.sequence, message(&header, len))
        };
        while sender.has_room(len) {
            assert_eq!(pass(&mut sender), Admission::Kept);
        }
        assert_eq!(pass(&mut sender), Admission::BeyondWindow);
        let stale = receiver.credit();
        while !receiver.owes_credit() {
            receiver.consume();
        }
        sender.on_credit(receiver.credit().consumed_bytes);
        sender.on_credit(stale.consumed_bytes);
        assert!(sender.has_room(len));
    }
}
