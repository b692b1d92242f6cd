//! The sending half of a cable: spends credit, and never overfills a queue.

mod packed;

use std::ptr::{self, NonNull};
use std::sync::Arc;

use boltmesh_engine::link::{AckRange, MAX_MESSAGE_BYTES, Payload, RawHeader, Remaining};

use super::choice::Choice;
use super::geometry::{CLOSING_CREDIT, RESERVED_SEGMENTS, Rings, TRAILERS};
use super::memory::Ring;
use super::pool::Slot;
use super::unacked::Unacked;
use super::wire::{Cut, FlowControl, Kind, Mode, Trailer, fold, probe_segment_word};
use super::{Depths, FRAME_BYTES, Geometry, Lane, MAX_CHAIN, Queues, SendPool};

/// One lane's sends, counted since the connection was made.
struct Sends {
    lane: Lane,
    unit_bytes: usize,
    depths: Depths,
    posted: u64,
    completed: u64,
    /// What `posted` may reach before the peer is out of receives.
    limit: u64,
    /// Kept here so that posting need not clear it.
    chain: [*mut u8; MAX_CHAIN],
}

impl Sends {
    fn credit(&self) -> u64 {
        self.limit.saturating_sub(self.posted)
    }

    /// How many may be posted now, leaving some credit unspent.
    fn room(&self, unspent: u64) -> usize {
        let in_queue = (self.posted - self.completed) as usize;
        (self.credit().saturating_sub(unspent) as usize).min(self.depths.sends - in_queue)
    }

    /// Takes the peer's limit, up to what its queue can hold. It overstates it if units overtake
    /// each other, since it then takes the late ones for lost.
    fn raise_limit(&mut self, limit: u64) {
        let most = self.posted + self.depths.receives as u64;
        self.limit = self.limit.max(limit.min(most));
    }

    /// Posts `count` units, which stay unchanged until they complete.
    fn post(
        &mut self,
        queues: &mut impl Queues,
        count: usize,
        unit: impl Fn(usize) -> *mut u8,
    ) -> Result<(), String> {
        let chain = &mut self.chain[..count];
        for (index, address) in chain.iter_mut().enumerate() {
            *address = unit(index);
        }
        self.posted += count as u64;
        // SAFETY: units are slots, trailers, blanks or the probe segment, none of which is written again
        // before `completed` has passed it.
        unsafe { queues.post_sends(self.lane, self.unit_bytes, chain) }
    }
}

/// The message that is being posted.
#[derive(Clone, Copy)]
struct Outgoing {
    header: RawHeader,
    slot: Slot,
    cut: Cut,
    segments_posted: bool,
    body_posted: usize,
}

pub(super) struct Outbound {
    frames: Sends,
    /// The bulk lane's sends, whatever its mode.
    segments: Sends,
    segment_bytes: usize,
    /// What the peer's receives on the bulk lane are for, and how many it has left to drain.
    mode: Mode,
    to_drain: u8,
    choice: Choice,
    most_packed_frames: usize,
    /// The room for trailers in a packed message, and which of them is this cable's.
    trailers_bytes: usize,
    place: u8,
    /// A packed message that is ready to be posted.
    packed: Option<*mut u8>,
    reserved_frames: u64,
    burst_frames: usize,
    key: u64,
    unacked: Unacked,
    outgoing: Option<Outgoing>,
    next_sequence: u64,
    delivered: u64,
    trailers: Ring,
    trailers_used: u64,
    /// For each trailer frame, how many frames must have completed before it is written again.
    trailer_busy_until: [u64; TRAILERS],
    blank: *mut u8,
    probe_segment_busy_until: u64,
    /// The sequence numbers used up to the probe that went with the latest probe segment.
    marked_sequences: u64,
    filling: bool,
    /// The limits that the peer was last told as this end closes.
    closing_limits: Option<[u64; 2]>,
    is_peer_closing: bool,
}

impl Outbound {
    pub fn new(
        geometry: &Geometry,
        rings: &Rings,
        pool: Arc<SendPool>,
        key: u64,
    ) -> Result<Self, String> {
        let (segment_bytes, (place, share)) = (geometry.segment_bytes.unwrap_or(0), pool.join()?);
        let sends = |lane: Lane, unit_bytes| {
            let depths = geometry.lanes()[lane as usize];
            Sends {
                lane,
                unit_bytes,
                depths,
                posted: 0,
                completed: 0,
                limit: depths.receives as u64,
                chain: [ptr::null_mut(); _],
            }
        };
        Ok(Self {
            frames: sends(Lane::Frame, FRAME_BYTES),
            segments: sends(Lane::Bulk, segment_bytes),
            segment_bytes,
            mode: Mode::SEGMENTS,
            to_drain: 0,
            choice: Choice::new(geometry.segments.receives * segment_bytes / FRAME_BYTES),
            most_packed_frames: (pool.trailers_bytes())
                .map_or(0, |_| geometry.most_packed_frames()),
            trailers_bytes: pool.trailers_bytes().unwrap_or(FRAME_BYTES),
            place: place as u8,
            packed: None,
            reserved_frames: geometry.reserved_frames(),
            burst_frames: geometry.burst_frames() as usize,
            key,
            unacked: Unacked::new(pool, share),
            outgoing: None,
            next_sequence: 0,
            delivered: 0,
            trailers: rings.trailers,
            trailers_used: 0,
            trailer_busy_until: [0; TRAILERS],
            blank: rings.blank,
            probe_segment_busy_until: 0,
            marked_sequences: 0,
            filling: false,
            closing_limits: None,
            is_peer_closing: false,
        })
    }

    /// Uses the bulk lane if it has room now. Falling back on frames, rather than waiting, means
    /// that bulk credit which a loss has swallowed stops nothing.
    fn cut(&self, len: usize) -> Cut {
        let cut = Cut::of(len, self.segment_bytes);
        if cut.segments == 0
            || cut.segments <= self.segments.room(RESERVED_SEGMENTS) && !self.mode.is_packed()
        {
            cut
        } else {
            Cut::of(len, 0)
        }
    }

    #[inline]
    pub fn reserve(&self, len: usize) -> Option<NonNull<u8>> {
        let fits = len <= MAX_MESSAGE_BYTES
            && !self.is_part_way()
            && self.unacked.has_room(len)
            && (self.can_pack(len) || self.has_frames_for(len));
        fits.then(|| NonNull::new(self.unacked.pool.stage(len)))?
    }

    fn has_frames_for(&self, len: usize) -> bool {
        let frames = (self.cut(len).body_frames + 1).min(self.burst_frames);
        frames <= self.frames.room(self.reserved_frames) && self.trailer_is_free()
    }

    /// Takes a message, for `push` to post.
    ///
    /// # Safety
    /// Room for the payload is reserved, and it is readable.
    #[inline]
    pub unsafe fn accept(
        &mut self,
        header: &RawHeader,
        payload: Payload,
        flow_control: FlowControl,
    ) {
        // SAFETY: passed on to the caller.
        let slot = unsafe { self.unacked.add(header, payload) };
        self.vote(slot.len);
        if self.can_pack(slot.len) {
            return self.pack(header, slot, flow_control);
        }
        self.outgoing = Some(Outgoing {
            header: *header,
            slot,
            cut: self.cut(slot.len),
            segments_posted: false,
            body_posted: 0,
        });
    }

    /// Posts as much of the accepted message as there is room for, which is normally all of it.
    /// Says whether its trailer, and so the flow-control update, went out.
    #[inline]
    pub fn push(
        &mut self,
        queues: &mut impl Queues,
        flow_control: impl FnOnce() -> FlowControl,
    ) -> Result<bool, String> {
        match self.packed.take() {
            Some(unit) => self.post_packed(queues, unit).map(|()| true),
            None if self.outgoing.is_some() => self.push_frames(queues, flow_control()),
            None => Ok(false),
        }
    }

    fn push_frames(
        &mut self,
        queues: &mut impl Queues,
        flow_control: FlowControl,
    ) -> Result<bool, String> {
        let Some(mut message) = self.outgoing else {
            return Ok(false);
        };
        let (Outgoing { cut, slot, .. }, segment_bytes) = (message, self.segment_bytes);
        let bulk = slot.end.wrapping_sub(cut.segments * segment_bytes);
        let body = bulk.wrapping_sub(cut.body_frames * FRAME_BYTES);
        let segment = |index: usize| bulk.wrapping_add(index * segment_bytes);
        let frame = |index: usize| body.wrapping_add(index * FRAME_BYTES);
        if cut.segments > 0 && !message.segments_posted {
            self.segments.post(queues, cut.segments, segment)?;
            message.segments_posted = true;
        }

        let (first, room) = (message.body_posted, self.frames.room(self.reserved_frames));
        let left = cut.body_frames - first;
        if room <= left || !self.trailer_is_free() {
            let count = room.min(left);
            message.body_posted += count;
            self.outgoing = Some(message);
            if count > 0 {
                self.frames.post(queues, count, |at| frame(first + at))?;
            }
            return Ok(false);
        }

        let ends = ((1..=cut.body_frames).map(frame)).chain((1..=cut.segments).map(segment));
        // SAFETY: each word is the last of a unit in the slot, which this message holds.
        let words = ends.map(|end| unsafe { end.cast::<u64>().sub(1).read() });
        let trailer = Trailer {
            kind: Kind::Message,
            urgent: self.unacked.asks(slot.len, self.next_sequence),
            uses_bulk: cut.segments > 0,
            body_frames: cut.body_frames as u8,
            len: slot.len,
            header: message.header,
            sentinel: slot.sentinel,
            digest: words.fold(0, fold),
            ..self.notice(flow_control)
        };
        let inline = self.trailers.unit(self.trailers_used);
        // SAFETY: the trailer's frame is free, and the inline bytes are inside the slot.
        unsafe { ptr::copy_nonoverlapping(slot.payload(), inline, cut.inline_bytes) };
        self.outgoing = None;
        self.post_trailer(queues, trailer, left, |at| frame(first + at))?;
        let sends = [self.frames.posted, self.segments.posted];
        self.unacked.posted(trailer.sequence, sends);
        Ok(true)
    }

    /// Sends the flow-control update in a frame of its own, if it can. The last credit before
    /// closing's goes only on a frame that `grants` the peer credit to answer with, so the two are
    /// never both left without.
    pub fn tell(
        &mut self,
        queues: &mut impl Queues,
        flow_control: FlowControl,
        grants: bool,
    ) -> Result<bool, String> {
        let can =
            self.frames.room(CLOSING_CREDIT + u64::from(!grants)) > 0 && self.trailer_is_free();
        if can {
            self.post_trailer(queues, self.notice(flow_control), 0, |_| ptr::null_mut())?;
        }
        Ok(can)
    }

    /// Sends a probe if it can. A probe segment shows the peer any segments that were lost.
    pub fn probe(
        &mut self,
        queues: &mut impl Queues,
        flow_control: FlowControl,
        with_probe_segment: bool,
    ) -> Result<bool, String> {
        if self.frames.room(CLOSING_CREDIT + 1) == 0 || !self.trailer_is_free() {
            return Ok(false);
        }
        // If the last probe segment is lost too, so is the lane. It waits until the cable is seen to work.
        let unspent = CLOSING_CREDIT + u64::from(self.delivered < self.marked_sequences);
        let can_mark = self.segments.room(unspent) > 0 && self.probe_segment_is_free();
        if with_probe_segment && can_mark && self.outgoing.is_none() {
            self.marked_sequences = self.next_sequence + 1;
            self.post_probe_segment(queues, 0)?;
        }
        let probe = Trailer {
            kind: Kind::Probe,
            urgent: true,
            ..self.notice(flow_control)
        };
        self.post_trailer(queues, probe, 0, |_| ptr::null_mut())?;
        Ok(true)
    }

    pub fn fill_to(&mut self, remaining: Remaining) {
        self.filling = true;
        self.frames.raise_limit(remaining[0]);
        self.raise_bulk_limit(remaining[1], Mode(remaining[2] as u8));
    }

    pub fn is_peer_closing(&self) -> bool {
        self.is_peer_closing
    }

    /// Says that this end is closing. Once the peer is too, spends all credit on blanks. Each chain
    /// ends with a count, so that the peer sees losses.
    ///
    /// While this end `awaits_segments`, the peer's probe segment may yet show that some were lost. Two
    /// frames are kept for telling it so, since the network may be gone.
    pub fn fill(
        &mut self,
        queues: &mut impl Queues,
        mut flow_control: FlowControl,
        awaits_segments: bool,
    ) -> Result<(), String> {
        let (blank, spared) = (self.blank, 2 * u64::from(awaits_segments));
        flow_control.closing = true;
        self.filling |= self.is_peer_closing;
        while self.filling && self.frames.room(spared) > 0 && self.trailer_is_free() {
            let blanks = self.frames.room(spared).min(MAX_CHAIN) - 1;
            self.closing_limits = Some(flow_control.limits);
            self.post_trailer(queues, self.notice(flow_control), blanks, |_| blank)?;
        }
        let is_news = self.closing_limits != Some(flow_control.limits);
        if is_news && self.frames.room(0) > 0 && self.trailer_is_free() {
            self.closing_limits = Some(flow_control.limits);
            self.post_trailer(queues, self.notice(flow_control), 0, |_| blank)?;
        }
        if self.filling && self.segments.room(0) > 0 && self.probe_segment_is_free() {
            self.post_probe_segment(queues, self.segments.room(0).min(MAX_CHAIN) - 1)?;
        }
        Ok(())
    }

    pub fn filled(&self) -> bool {
        let done = |sends: &Sends| sends.completed >= sends.limit;
        self.filling && done(&self.frames) && done(&self.segments)
    }

    #[inline]
    fn notice(&self, flow_control: FlowControl) -> Trailer {
        Trailer {
            body_frames: self.outgoing.map_or(0, |message| message.body_posted as u8),
            wish: self.choice.wish,
            place: self.place,
            sequence: self.next_sequence,
            flow_control,
            ..Trailer::default()
        }
    }

    fn trailer_is_free(&self) -> bool {
        self.trailer_busy_until[self.trailers_used as usize % TRAILERS] <= self.frames.completed
    }

    /// Posts one chain: `count` frames, then the trailer, whose frame is free.
    fn post_trailer(
        &mut self,
        queues: &mut impl Queues,
        mut trailer: Trailer,
        count: usize,
        frame: impl Fn(usize) -> *mut u8,
    ) -> Result<(), String> {
        trailer.sent = [self.frames.posted + count as u64, self.segments.posted];
        let last = self.trailers.unit(self.trailers_used);
        // SAFETY: the frame is in the arena, and its previous send has completed.
        unsafe { trailer.write(Trailer::of_frame(last), self.key) };
        self.trailer_busy_until[self.trailers_used as usize % TRAILERS] = trailer.sent[0] + 1;
        self.trailers_used += 1;
        self.next_sequence += u64::from(trailer.kind != Kind::Notice);
        let unit = |at| if at < count { frame(at) } else { last };
        self.frames.post(queues, count + 1, unit)
    }

    fn probe_segment_is_free(&self) -> bool {
        self.probe_segment_busy_until <= self.segments.completed
    }

    /// Posts one chain: `blanks` segments, then a probe segment, whose last word says how many were sent
    /// before it.
    fn post_probe_segment(
        &mut self,
        queues: &mut impl Queues,
        blanks: usize,
    ) -> Result<(), String> {
        let (blank, end) = (
            self.blank,
            self.blank.wrapping_add(FRAME_BYTES + self.segment_bytes),
        );
        let probe_segment = end.wrapping_sub(self.segments.unit_bytes);
        let index = self.segments.posted + blanks as u64;
        let word = end.cast::<u64>().wrapping_sub(1);
        // SAFETY: only probe segments include this word of the arena, and the last one has completed.
        unsafe { word.write(probe_segment_word(index, self.key)) };
        self.probe_segment_busy_until = index + 1;
        let unit = |at| if at < blanks { blank } else { probe_segment };
        self.segments.post(queues, blanks + 1, unit)
    }

    #[inline]
    pub fn on_completed(&mut self, counts: [usize; 2]) -> Result<(), String> {
        for (sends, count) in [&mut self.frames, &mut self.segments]
            .into_iter()
            .zip(counts)
        {
            if count as u64 > sends.posted - sends.completed {
                return Err("the device completed a send that was never posted".into());
            }
            sends.completed += count as u64;
        }
        // The first trailer frames are the ones that are still in the cache.
        if self.frames.completed == self.frames.posted {
            self.trailers_used = 0;
        }
        Ok(())
    }

    #[inline]
    pub fn on_flow_control(&mut self, flow_control: &FlowControl) {
        self.is_peer_closing |= flow_control.closing;
        self.acknowledge(flow_control.run, true);
        self.frames.raise_limit(flow_control.limits[0]);
        self.raise_bulk_limit(flow_control.limits[1], flow_control.mode);
        if flow_control.mode == self.mode {
            self.to_drain = flow_control.to_drain;
        }
    }

    /// An ack range brings no credit. So while credit is lacking it does not show that the cable works:
    /// the way back may be dead.
    pub fn on_ack_range(&mut self, ack_range: AckRange) {
        self.acknowledge(ack_range, !self.lacks_credit());
    }

    /// Takes a run as an acknowledgement, unless it is one that the peer cannot have seen.
    #[inline]
    fn acknowledge(&mut self, run: AckRange, is_progress: bool) {
        if run[0] <= run[1] && run[1] <= self.next_sequence {
            if is_progress {
                self.delivered = self.delivered.max(run[1]);
            }
            self.unacked.acknowledge(run);
        }
    }

    #[inline]
    pub fn free_slots(&mut self) {
        (self.unacked).free_slots([self.frames.completed, self.segments.completed]);
    }

    pub fn give_up(&mut self) {
        self.unacked.give_up();
    }

    pub fn take_lost(&mut self) -> Option<(RawHeader, Vec<u8>)> {
        let lost = self.unacked.take_lost()?;
        self.free_slots();
        Some(lost)
    }

    pub fn segments_posted(&self) -> u64 {
        self.segments.posted
    }

    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Whether a message has paused for room before its end.
    pub fn is_part_way(&self) -> bool {
        self.outgoing.is_some()
    }

    pub fn unacknowledged(&self) -> bool {
        self.unacked.any_unknown()
    }

    /// Whether some message would have to wait for credit.
    fn lacks_credit(&self) -> bool {
        self.frames.credit() < self.reserved_frames + self.burst_frames as u64
    }

    /// Whether some message would have to wait, for credit or for sends that may never complete.
    pub fn lacks_room(&self) -> bool {
        self.frames.room(self.reserved_frames) < self.burst_frames || !self.trailer_is_free()
    }

    /// A completed send proves nothing, so only an acknowledgement settles a message.
    pub fn settled(&self) -> bool {
        !self.unacked.any_unknown() && !self.unacked.any_lost()
    }
}
