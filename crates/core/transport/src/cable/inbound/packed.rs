//! Packed messages: how they are read from the bulk lane, and how that lane changes its mode.
//!
//! All receives of a lane have one size at any time, since a lost unit leaves its receive to the
//! next. So the lane changes in three steps. The sender's trailers wish for another mode. The
//! receiver stops posting, and says how many receives are left for the sender to pad. Once none is
//! left, it posts receives of the new size, and its credit names the new mode. Messages go as frames
//! meanwhile, so nothing waits for a change.

use boltmesh_engine::link::{Arrival, RawHeader};

use super::Inbound;
use crate::cable::Queues;
use crate::cable::geometry::CLOSING_CREDIT;
use crate::cable::wire::{FlowControl, Kind, TRAILER_BYTES, Trailer, padded_bytes};

/// How many probes may overtake a packed message before it counts as lost. Probes come tens of
/// milliseconds apart, and the probe segments that would show the loss may be lost too.
const OVERTAKING_PROBES: usize = 3;

/// A packed message that has arrived.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    pub position: u64,
    pub sequence: u64,
    /// The frames that the peer had sent before it.
    pub frames_before: u64,
    unit: *mut u8,
    len: usize,
    urgent: bool,
}

impl Inbound {
    /// Reads on to the next packed message, if one has arrived, and returns its flow-control update.
    #[inline]
    pub fn read_packed(&mut self, closing: bool) -> Result<Option<FlowControl>, String> {
        while self.mode.is_packed() && self.segments.claimed < self.segments.arrived {
            let position = self.segments.claimed;
            self.segments.claimed += 1;
            let unit = self.segments.unit(position);
            // SAFETY: the unit has arrived, and the place was seen to lie inside it.
            let read = unsafe { Trailer::read(Trailer::of_packed(unit, self.place), self.key) }?;
            // A loss that begins inside a unit can give it the end of a later one.
            let whole = read.filter(|it| it.sentinel == self.segments.last_word(position));
            let Some(trailer) = whole else {
                if let Some(index) = self.probe_segment_at(position) {
                    self.segments.align(index, position);
                }
                continue;
            };
            // On RoCE, a unit may have been overtaken, even by a change of mode.
            if trailer.body_frames != self.mode.0 || trailer.sent[1] < position + self.segments.lost
            {
                continue;
            }
            if trailer.kind != Kind::Message
                || padded_bytes(trailer.len) > self.segments.shape.unit_bytes
                || !trailer.counts_add_up()
            {
                return Err("the peer sent a packed message whose counts do not add up".into());
            }
            self.segments.align(trailer.sent[1], position);
            self.on_wish(&trailer)?;
            if !closing {
                self.packed.push_back(Packed {
                    position,
                    sequence: trailer.sequence,
                    frames_before: trailer.sent[0],
                    unit,
                    len: trailer.len,
                    urgent: trailer.urgent,
                });
            }
            return Ok(Some(trailer.flow_control));
        }
        Ok(None)
    }

    /// Whether a packed message may yet come among the peer's first `sent` units of the bulk lane.
    pub(super) fn may_bring_packed(&self, sent: u64) -> bool {
        let probes = (self.pending.iter()).filter(|pending| pending.trailer.kind == Kind::Probe);
        self.mode.is_packed() && self.segments.is_behind(sent) && probes.count() < OVERTAKING_PROBES
    }

    /// Describes the oldest packed message, whose turn it is.
    #[inline]
    pub(super) fn deliver_packed(&mut self, message: Packed, arrival: &mut Arrival) {
        let end = message.unit.wrapping_add(self.segments.shape.unit_bytes);
        // SAFETY: the unit is not posted again until it is released, and a trailer starts with the header.
        let header = unsafe {
            let words = Trailer::of_packed(message.unit, self.place);
            words.cast::<RawHeader>().read()
        };
        let start = end.wrapping_sub(padded_bytes(message.len));
        *arrival = Arrival::whole(header, start, message.len);
        self.extend_run(message.sequence, true, message.urgent);
        let first_frame = self.first_undelivered()[0];
        self.unreleased.push_back([first_frame, message.position]);
    }

    #[inline]
    pub(super) fn on_wish(&mut self, trailer: &Trailer) -> Result<(), String> {
        if trailer.wish == self.wish.0 {
            return Ok(());
        }
        let bytes = trailer.wish.unit_bytes(self.segment_shape.unit_bytes);
        let trailers_bytes = (usize::from(trailer.place) + 1) * TRAILER_BYTES;
        if !(trailers_bytes..=self.segment_shape.unit_bytes).contains(&bytes) {
            return Err("the peer asked for receives of an impossible size".into());
        }
        (self.wish, self.urgent) = ((trailer.wish, trailer.place), true);
        Ok(())
    }

    /// A probe that comes after all the padding may mean that the end of it was lost. One more
    /// receive lets the sender send its count again.
    pub(super) fn on_probe(&mut self, segments_sent: u64) {
        self.owes_receive =
            self.to_drain() > 0 && segments_sent + CLOSING_CREDIT >= self.segments.limit();
    }

    /// A change spends the credit that is kept for closing, so one more receive stands in for it.
    pub fn restore_closing_credit(&mut self, queues: &mut impl Queues) -> Result<(), String> {
        match self.is_changing() && self.segments.free(self.needed()[1]) > 0 {
            true => self.segments.post(queues, 1),
            false => Ok(()),
        }
    }

    #[inline]
    pub(super) fn is_changing(&self) -> bool {
        self.wish.0 != self.mode
    }

    #[inline]
    pub(super) fn to_drain(&self) -> u8 {
        match self.is_changing() {
            true => (self.segments.posted - self.segments.arrived).min(2) as u8,
            false => 0,
        }
    }

    /// Takes the next step of a change. The units from position `needed` on are still in use.
    #[cold]
    pub(super) fn change_mode(
        &mut self,
        queues: &mut impl Queues,
        needed: u64,
    ) -> Result<(), String> {
        let owes_receive = std::mem::take(&mut self.owes_receive);
        if needed == self.segments.posted {
            (self.mode, self.place) = self.wish;
            self.segments.shape = self.segment_shape.in_mode(self.mode);
            return self.segments.repost(queues, needed, true);
        }
        if owes_receive && self.to_drain() > 0 && self.segments.free(needed) > 0 {
            self.segments.post(queues, 1)?;
        }
        self.urgent |= self.to_drain() != self.told_to_drain;
        Ok(())
    }
}
