//! Sends a message and its trailer in one request, and pads the bulk lane for a change of mode.

use boltmesh_engine::link::RawHeader;

use super::Outbound;
use crate::cable::geometry::{CLOSING_CREDIT, RESERVED_SEGMENTS};
use crate::cable::pool::Slot;
use crate::cable::wire::{Cut, FlowControl, Kind, Mode, Trailer, has_sentinel, padded_bytes};
use crate::cable::{FRAME_BYTES, MAX_CHAIN, Queues};

impl Outbound {
    /// The frames that a payload takes if it is packed.
    #[inline]
    fn packed_frames(&self, len: usize) -> usize {
        (self.trailers_bytes + padded_bytes(len)).div_ceil(FRAME_BYTES)
    }

    #[inline]
    pub(super) fn can_pack(&self, len: usize) -> bool {
        self.packed_frames(len) == usize::from(self.mode.0)
            && has_sentinel(len)
            && self.segments.room(RESERVED_SEGMENTS) > 0
    }

    /// Lets a message have its say in the bulk lane's mode. One that fits a frame has none.
    #[inline]
    pub(super) fn vote(&mut self, len: usize) {
        let frames = self.packed_frames(len);
        if !has_sentinel(len) {
        } else if frames <= self.most_packed_frames {
            self.choice.note(Mode(frames as u8), frames as u64 - 1);
        } else if let segments @ 1.. = Cut::of(len, self.segment_bytes).segments {
            let fewer = segments * (self.segment_bytes / FRAME_BYTES - 1);
            self.choice.note(Mode::SEGMENTS, fewer as u64);
        }
    }

    /// Writes a message's trailer in front of its payload, and leaves the unit for `push`.
    #[inline]
    pub(super) fn pack(&mut self, header: &RawHeader, slot: Slot, flow_control: FlowControl) {
        let sequence = self.next_sequence;
        let trailer = Trailer {
            kind: Kind::Message,
            urgent: self.unacked.asks(slot.len, sequence),
            body_frames: self.mode.0,
            len: slot.len,
            header: *header,
            sentinel: slot.sentinel,
            sent: [self.frames.posted, self.segments.posted],
            ..self.notice(flow_control)
        };
        let unit = slot.end.wrapping_sub(self.segments.unit_bytes);
        // SAFETY: the place is this cable's, and no cable posts the slot before all have written theirs.
        unsafe { trailer.write(Trailer::of_packed(unit, self.place), self.key) };
        self.next_sequence += 1;
        self.unacked.posted(sequence, [0, self.segments.posted + 1]);
        self.packed = Some(unit);
    }

    #[inline]
    pub(super) fn post_packed(
        &mut self,
        queues: &mut impl Queues,
        unit: *mut u8,
    ) -> Result<(), String> {
        self.segments.posted += 1;
        let needs_barrier = self.unacked.pool.take_dirty();
        // SAFETY: the message holds its slot until the send has completed.
        unsafe { queues.post_packed(self.segments.unit_bytes, unit, needs_barrier) }
    }

    /// Takes the peer's limit for the bulk lane. A new mode comes with a higher limit than any before it.
    #[inline]
    pub(super) fn raise_bulk_limit(&mut self, limit: u64, mode: Mode) {
        if mode != self.mode {
            if limit <= self.segments.limit || usize::from(mode.0) > self.most_packed_frames {
                return;
            }
            self.mode = mode;
            self.segments.unit_bytes = mode.unit_bytes(self.segment_bytes);
        }
        self.segments.raise_limit(limit);
    }

    /// Whether the peer has receives left that keep it from the mode that this end wishes.
    #[inline]
    pub fn is_draining(&self) -> bool {
        self.to_drain > 0 && self.choice.wish != self.mode
    }

    /// Pads those receives, and says whether it sent anything. The last credit waits until the
    /// peer has had the rest, so that a burst of losses leaves it for closing.
    #[cold]
    pub fn pad(&mut self, queues: &mut impl Queues) -> Result<bool, String> {
        let unspent = CLOSING_CREDIT * u64::from(self.to_drain > 1);
        let room = self.segments.room(unspent).min(MAX_CHAIN);
        // A paused message's trailer must count no unit after its own segments.
        let can = room > 0 && self.outgoing.is_none() && self.probe_segment_is_free();
        if can {
            self.post_probe_segment(queues, room - 1)?;
        }
        Ok(can)
    }
}
