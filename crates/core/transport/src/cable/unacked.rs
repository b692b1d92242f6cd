//! The messages that a cable has accepted and cannot forget yet.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;

use boltmesh_engine::link::{AckRange, Payload, RawHeader};

use super::pool::{SendPool, Slot, class_of};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Unknown,
    Lost,
    /// Acknowledged, or handed back.
    Settled,
}

struct Message {
    header: RawHeader,
    slot: Slot,
    outcome: Outcome,
    /// `u64::MAX` until its trailer is posted, as are the next two.
    sequence: u64,
    /// By lane, how many sends must have completed before the device has done with the slot.
    sends: [u64; 2],
}

/// Messages in the order of sending, each holding a slot of the pool.
pub(super) struct Unacked {
    pub pool: Arc<SendPool>,
    messages: VecDeque<Message>,
    /// How many of the newest messages have an unknown outcome. No older one has.
    unknown: usize,
    lost: usize,
    /// By class, the slots held and the most that may be.
    held: [usize; 2],
    share: [usize; 2],
    /// By class, the sequence numbers used up to the last message that asked for an answer.
    asked: [u64; 2],
}

impl Unacked {
    pub fn new(pool: Arc<SendPool>, share: [usize; 2]) -> Self {
        Self {
            pool,
            messages: VecDeque::with_capacity(share[0] + share[1]),
            unknown: 0,
            lost: 0,
            held: [0; 2],
            share,
            asked: [0; 2],
        }
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.held[class_of(len)] < self.share[class_of(len)]
    }

    /// Whether the message now being posted asks for an acknowledgement, so that it comes before
    /// room runs out. Each answer costs a frame, so one question at a time is open.
    #[inline]
    pub fn asks(&mut self, len: usize, sequence: u64) -> bool {
        let class = class_of(len);
        if 2 * self.held[class] <= self.share[class] {
            return false;
        }
        let oldest = self.messages.get(self.messages.len() - self.unknown);
        let answered = oldest.is_none_or(|oldest| oldest.sequence >= self.asked[class]);
        if answered {
            self.asked[class] = sequence + 1;
        }
        answered
    }

    pub fn any_unknown(&self) -> bool {
        self.unknown > 0
    }

    pub fn any_lost(&self) -> bool {
        self.lost > 0
    }

    /// # Safety
    /// There is room for the payload, and it is readable.
    #[inline]
    pub unsafe fn add(&mut self, header: &RawHeader, payload: Payload) -> Slot {
        // SAFETY: passed on to the caller.
        let slot = unsafe { self.pool.hold(payload) };
        self.messages.push_back(Message {
            header: *header,
            slot,
            outcome: Outcome::Unknown,
            sequence: u64::MAX,
            sends: [u64::MAX; 2],
        });
        self.held[class_of(slot.len)] += 1;
        self.unknown += 1;
        slot
    }

    /// Notes that the newest message is posted to its end.
    #[inline]
    pub fn posted(&mut self, sequence: u64, sends: [u64; 2]) {
        if let Some(message) = self.messages.back_mut() {
            (message.sequence, message.sends) = (sequence, sends);
        }
    }

    /// Messages inside the run have arrived; those before it may not have.
    #[inline]
    pub fn acknowledge(&mut self, [start, end]: AckRange) {
        let len = self.messages.len();
        while let Some(message) = self.messages.get_mut(len - self.unknown)
            && message.sequence < end
        {
            let lost = message.sequence < start;
            message.outcome = if lost {
                Outcome::Lost
            } else {
                Outcome::Settled
            };
            self.lost += usize::from(lost);
            self.unknown -= 1;
        }
    }

    pub fn give_up(&mut self) {
        let first = self.messages.len() - self.unknown;
        for message in self.messages.range_mut(first..) {
            message.outcome = Outcome::Lost;
        }
        self.lost += std::mem::take(&mut self.unknown);
    }

    pub fn take_lost(&mut self) -> Option<(RawHeader, Vec<u8>)> {
        self.lost = self.lost.checked_sub(1)?;
        let message = self
            .messages
            .iter_mut()
            .find(|m| m.outcome == Outcome::Lost)?;
        message.outcome = Outcome::Settled;
        let slot = message.slot;
        // SAFETY: the message holds its slot, so nothing writes there.
        let payload = unsafe { slice::from_raw_parts(slot.payload(), slot.len) };
        Some((message.header, payload.to_vec()))
    }

    /// Frees the slots that neither a resend nor the device can need, given the completed sends.
    #[inline]
    pub fn free_slots(&mut self, completed: [u64; 2]) {
        while let Some(message) = self.messages.front()
            && message.outcome == Outcome::Settled
            && (0..2).all(|lane| message.sends[lane] <= completed[lane])
        {
            self.held[class_of(message.slot.len)] -= 1;
            self.pool.let_go(message.slot);
            self.messages.pop_front();
        }
    }
}
