//! The receiving half of a cable: finds whole messages, notices losses, and grants credit.

mod packed;

use std::collections::VecDeque;
use std::ptr;

use boltmesh_engine::link::{AckRange, Arrival, MAX_PIECES, Piece};

use super::geometry::{PACKED_UNITS, Rings};
use super::receives::{Receives, Shape};
use super::wire::{Cut, FlowControl, Kind, Mode, Trailer, fold, probe_segment_index};
use super::{FRAME_BYTES, Geometry, Lane, MAX_CHAIN, Queues};
use packed::Packed;

/// A message or probe whose trailer has arrived.
struct Pending {
    trailer: Trailer,
    cut: Cut,
    /// The position of its first frame.
    first_frame: u64,
    frames_whole: bool,
}

pub(super) struct Inbound {
    frames: Receives,
    /// The bulk lane's receives, whatever its mode.
    segments: Receives,
    segment_shape: Shape,
    /// The bulk lane's mode, and the place of our trailer in a packed message.
    mode: Mode,
    place: u8,
    /// The same two, as the peer would like them.
    wish: (Mode, u8),
    told_to_drain: u8,
    owes_receive: bool,
    key: u64,
    /// Frames before this position have been looked at. Those not yet claimed await their trailer.
    frames_read: u64,
    /// Whether frames are known to be missing among those that await a trailer.
    torn: bool,
    /// The peer's counts as of the newest trailer, that trailer included.
    peer_sent: [u64; 2],
    pending: VecDeque<Pending>,
    packed: VecDeque<Packed>,
    /// For each message that is polled and not released, its first position on each lane.
    unreleased: VecDeque<[u64; 2]>,
    run: AckRange,
    /// Whether a message was acknowledged or released since the peer last had a flow-control update.
    owed: bool,
    /// Whether the peer should have a flow-control update without waiting for a message to carry it.
    urgent: bool,
}

impl Inbound {
    pub fn new(geometry: &Geometry, rings: &Rings, key: u64) -> Self {
        let segment_shape = Shape::new(Lane::Bulk, geometry, rings);
        Self {
            frames: Receives::new(Lane::Frame, Shape::new(Lane::Frame, geometry, rings)),
            segments: Receives::new(Lane::Bulk, segment_shape),
            segment_shape,
            mode: Mode::SEGMENTS,
            place: 0,
            wish: (Mode::SEGMENTS, 0),
            told_to_drain: 0,
            owes_receive: false,
            key,
            frames_read: 0,
            torn: false,
            peer_sent: [0; 2],
            pending: VecDeque::with_capacity(geometry.frames.ring),
            packed: VecDeque::with_capacity(PACKED_UNITS),
            unreleased: VecDeque::with_capacity(geometry.frames.ring + PACKED_UNITS),
            run: [0; 2],
            owed: false,
            urgent: false,
        }
    }

    #[inline]
    pub fn on_completed(&mut self, counts: [usize; 2]) -> Result<(), String> {
        for (lane, count) in [&mut self.frames, &mut self.segments]
            .into_iter()
            .zip(counts)
        {
            if count as u64 > lane.posted - lane.arrived {
                return Err("the device completed a receive that was never posted".into());
            }
            lane.arrived += count as u64;
        }
        Ok(())
    }

    /// Reads on to the next trailer, if one has arrived, and returns its flow-control update.
    #[inline]
    pub fn read_frames(&mut self, closing: bool) -> Result<Option<FlowControl>, String> {
        while self.frames_read < self.frames.arrived {
            let position = self.frames_read;
            self.frames_read += 1;
            // SAFETY: the frame has arrived, and is not posted again before it is claimed.
            match unsafe { Trailer::read(Trailer::of_frame(self.frames.unit(position)), self.key) }?
            {
                Some(trailer) if trailer.sent[0] >= self.peer_sent[0] => {
                    self.on_trailer(trailer, position, closing)?;
                    return Ok(Some(trailer.flow_control));
                }
                // Too long for a message's body: these are padding frames, or a trailer was lost.
                _ if self.frames_read - self.frames.claimed >= MAX_CHAIN as u64 => {
                    self.frames.claimed = self.frames_read;
                    self.torn = true;
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn on_trailer(&mut self, trailer: Trailer, position: u64, closing: bool) -> Result<(), String> {
        let is_message = trailer.kind == Kind::Message;
        let body_frames = u64::from(trailer.body_frames);
        let segment_bytes = self.segment_shape.unit_bytes * usize::from(trailer.uses_bulk);
        let cut = match is_message {
            true => Cut::of(trailer.len, segment_bytes),
            false => Cut::default(),
        };
        if (is_message && cut.body_frames as u64 != body_frames) || !trailer.counts_add_up() {
            return Err("the peer sent a frame whose counts do not add up".into());
        }
        self.peer_sent = [trailer.sent[0] + 1, trailer.sent[1]];
        self.on_wish(&trailer)?;
        if trailer.kind == Kind::Probe {
            self.on_probe(trailer.sent[1]);
        }
        let aligned = self.frames.align(trailer.sent[0], position);
        let whole = body_frames == 0
            || (aligned && !self.torn && position - self.frames.claimed == body_frames);
        let interrupts = !is_message && body_frames > 0;
        self.torn = interrupts && !whole;
        let mut first_frame = position;
        if interrupts && whole {
            // Moving the body up over this frame keeps the message in one run.
            for from in (self.frames.claimed..position).rev() {
                let ring = self.frames.shape.ring;
                // SAFETY: both frames have arrived, and belong to no message yet.
                unsafe {
                    ptr::copy_nonoverlapping(ring.unit(from), ring.unit(from + 1), FRAME_BYTES)
                };
            }
            first_frame = self.frames.claimed;
            self.frames.claimed += 1;
        } else {
            first_frame -= if whole { body_frames } else { 0 };
            self.frames.claimed = position + 1;
        }
        if trailer.kind != Kind::Notice && !closing {
            self.pending.push_back(Pending {
                trailer,
                cut,
                first_frame,
                frames_whole: whole,
            });
        }
        Ok(())
    }

    /// Describes the oldest message, passing over any that will never be whole. Returns `None` if
    /// it is not all here yet.
    ///
    /// The lanes keep no order between them. So a gap in the sequence numbers is a loss only once
    /// the other lane has brought all that was sent on it before.
    #[inline]
    pub fn next_message(&mut self, arrival: &mut Arrival) -> Option<()> {
        loop {
            let framed = self.pending.front().map(|message| message.trailer.sequence);
            match self.packed.front().copied() {
                Some(message) if framed.is_none_or(|framed| message.sequence < framed) => {
                    let frames_are_behind = self.frames.is_behind(message.frames_before);
                    if message.sequence > self.run[1] && frames_are_behind {
                        return None;
                    }
                    self.packed.pop_front();
                    if message.sequence >= self.run[1] {
                        self.deliver_packed(message, arrival);
                        return Some(());
                    }
                }
                _ if framed.is_some() => {
                    if self.next_framed(arrival)? {
                        return Some(());
                    }
                }
                _ => break,
            }
        }
        // With no message pending, segments up to a probe segment that a trailer has counted are nobody's.
        if self.segments.claimed + self.segments.lost < self.peer_sent[1] {
            self.claim_probe_segments(self.peer_sent[1]);
        }
        None
    }

    /// Settles the oldest trailer of the frame lane, and says whether it ends a whole message.
    #[inline]
    fn next_framed(&mut self, arrival: &mut Arrival) -> Option<bool> {
        let Pending { trailer, cut, .. } = self.pending.front()?;
        let (count, sequence, urgent) = (cut.segments as u64, trailer.sequence, trailer.urgent);
        if sequence > self.run[1] && self.may_bring_packed(trailer.sent[1]) {
            return None;
        }
        let segments_whole =
            count == 0 || self.claim_segments(count, trailer.sent[1], trailer.sentinel)?;
        let message = self.pending.front()?;
        let [first_frame, first_segment] = self.first_undelivered();
        let first_segment = first_segment.saturating_sub(count);
        let is_message = message.trailer.kind == Kind::Message;
        let arrived = is_message
            && sequence >= self.run[1]
            && message.frames_whole
            && segments_whole
            && self.assemble(message, first_segment, arrival);
        self.pending.pop_front();
        if sequence >= self.run[1] {
            self.extend_run(sequence, arrived || !is_message, urgent);
        }
        if arrived {
            self.unreleased.push_back([first_frame, first_segment]);
        }
        Some(arrived)
    }

    /// Notes what became of a sequence number, for the next acknowledgement.
    #[inline]
    fn extend_run(&mut self, sequence: u64, arrived: bool, urgent: bool) {
        let start = if !arrived {
            sequence + 1
        } else if sequence == self.run[1] {
            self.run[0]
        } else {
            sequence
        };
        self.urgent |= urgent || start != self.run[0];
        self.owed = true;
        self.run = [start, sequence + 1];
    }

    /// Looks for a message's `count` segments, with which the peer had sent `end`. Says whether
    /// they are all here, or `None` if it is too early to tell.
    fn claim_segments(&mut self, count: u64, end: u64, sentinel: u64) -> Option<bool> {
        for position in self.segments.claimed..self.segments.arrived {
            if position + self.segments.lost >= end {
                return Some(false);
            }
            if self.segments.last_word(position) == sentinel {
                let enough = position + 1 - self.segments.claimed >= count;
                self.segments.claimed = position + 1;
                return Some(self.segments.align(end - 1, position) && enough);
            }
            if let Some(index) = self.probe_segment_at(position) {
                if index >= end {
                    return Some(false);
                }
                self.segments.align(index, position);
                self.segments.claimed = position + 1;
            }
        }
        (self.segments.arrived + self.segments.lost >= end).then_some(false)
    }

    /// Throws away the segments up to the last probe segment with an index below `end`.
    fn claim_probe_segments(&mut self, end: u64) {
        for position in self.segments.claimed..self.segments.arrived {
            if let Some(index) = self.probe_segment_at(position).filter(|&index| index < end) {
                self.segments.align(index, position);
                self.segments.claimed = position + 1;
            }
        }
    }

    fn probe_segment_at(&self, position: u64) -> Option<u64> {
        let index = probe_segment_index(self.segments.last_word(position), self.key);
        (index >= position && self.segments.is_plausible(index)).then_some(index)
    }

    /// Describes a message whose units have all arrived, unless they changed places on the way.
    fn assemble(&self, message: &Pending, first_segment: u64, arrival: &mut Arrival) -> bool {
        let Pending { trailer, cut, .. } = message;
        let (body_frames, segments) = (cut.body_frames as u64, cut.segments as u64);
        let last_frame = message.first_frame + body_frames;
        let digest = ((message.first_frame..last_frame).map(|at| self.frames.last_word(at)))
            .chain((0..segments).map(|at| self.segments.last_word(first_segment + at)))
            .fold(0, fold);
        if digest != trailer.digest {
            return false;
        }

        if body_frames + segments == 0 {
            let start = self.frames.unit(last_frame);
            *arrival = Arrival::whole(trailer.header, start, trailer.len);
            return true;
        }
        let inline = (self.frames.unit(last_frame), cut.inline_bytes);
        let mut body = self
            .frames
            .shape
            .ring
            .runs(message.first_frame, body_frames);
        body[0] = (
            body[0].0.wrapping_add(cut.skip_bytes),
            body[0].1 - cut.skip_bytes,
        );
        let bulk = self.segment_shape.ring.runs(first_segment, segments);
        (arrival.header, arrival.len) = (trailer.header, trailer.len);
        arrival.pieces = [Piece::EMPTY; MAX_PIECES];
        let (mut used, mut left) = (0, trailer.len);
        for (start, bytes) in [inline, body[0], body[1], bulk[0], bulk[1]] {
            let len = bytes.min(left);
            if len > 0 {
                arrival.pieces[used] = Piece { start, len };
                (used, left) = (used + 1, left - len);
            }
        }
        true
    }

    pub fn reject(&mut self) {
        self.run[0] = self.run[1];
        self.urgent = true;
    }

    pub fn release(&mut self) {
        self.owed |= self.unreleased.pop_front().is_some();
    }

    /// While closing: forgets messages, but still learns of losses.
    pub fn discard(&mut self) {
        self.pending.clear();
        self.packed.clear();
        self.claim_probe_segments(u64::MAX);
        self.segments.claimed = self.segments.arrived;
    }

    /// By lane, the first position that a message which is yet to be polled may need.
    #[inline]
    fn first_undelivered(&self) -> [u64; 2] {
        [
            (self.pending.front()).map_or(self.frames.claimed, |message| message.first_frame),
            (self.packed.front()).map_or(self.segments.claimed, |message| message.position),
        ]
    }

    /// By lane, the first position that is still needed.
    #[inline]
    fn needed(&self) -> [u64; 2] {
        (self.unreleased.front().copied()).unwrap_or_else(|| self.first_undelivered())
    }

    /// Posts free units again: all of them, or only if they make a batch.
    #[inline]
    pub fn repost(&mut self, queues: &mut impl Queues, all: bool) -> Result<(), String> {
        let needed = self.needed();
        self.frames.repost(queues, needed[0], all)?;
        match self.is_changing() {
            true => self.change_mode(queues, needed[1]),
            false => self.segments.repost(queues, needed[1], all),
        }
    }

    /// Whether receives must be posted now, or the peer would run short before an idle poll.
    #[inline]
    pub fn is_overdue(&self) -> bool {
        let posted = self.segments.posted - self.segments.arrived;
        self.mode.is_packed() && 2 * posted <= self.segments.shape.window || self.is_changing()
    }

    pub fn is_nearly_full(&self) -> bool {
        (self.unreleased.front()).is_some_and(|first| {
            self.frames.is_nearly_full(first[0]) || self.segments.is_nearly_full(first[1])
        })
    }

    #[inline]
    pub fn flow_control(&self) -> FlowControl {
        FlowControl {
            limits: [self.frames.limit(), self.segments.limit()],
            mode: self.mode,
            to_drain: self.to_drain(),
            run: self.run,
            closing: false,
        }
    }

    /// Notes that the flow-control update went out.
    #[inline]
    pub fn told(&mut self) {
        for lane in [&mut self.frames, &mut self.segments] {
            lane.told = lane.told.max(lane.limit());
        }
        (self.owed, self.urgent, self.told_to_drain) = (false, false, self.to_drain());
    }

    /// Has the next trailer go without waiting for a message.
    pub fn urge(&mut self) {
        self.urgent = true;
    }

    /// Makes whatever is owed urgent. Credit for notices is not owed, or two ends that flush would
    /// answer each other for ever.
    pub fn hurry(&mut self) {
        self.urgent |= self.owed;
    }

    /// Whether the peer may be waiting for a flow-control update.
    #[inline]
    pub fn pressing(&self) -> bool {
        self.urgent || self.frames.peer_is_short() || self.segments.peer_is_short()
    }

    /// Whether the peer may be waiting for a flow-control update, and there is any to send.
    pub fn must_tell(&self) -> bool {
        self.urgent || self.frames.has_credit_to_tell() || self.segments.has_credit_to_tell()
    }

    pub fn grants_frames(&self) -> bool {
        self.frames.limit() > self.frames.told
    }

    pub fn awaits_segments(&self) -> bool {
        self.segments.arrived < self.segments.posted
    }

    pub fn emptied(&self) -> bool {
        self.frames.arrived == self.frames.posted && !self.awaits_segments()
    }
}
