//! The sizes of a cable's rings and queues, and the thresholds that follow from them.

use boltmesh_engine::link::MAX_MESSAGE_BYTES;

use super::Arena;
use super::memory::Ring;

/// The unit in which the device moves data and counts queue depth.
pub const FRAME_BYTES: usize = 4096;

/// The most requests in one chain: the frames of the largest message, with its trailer.
pub const MAX_CHAIN: usize = MAX_MESSAGE_BYTES / FRAME_BYTES + 1;

/// The greatest depth that has any effect: 64 of the largest messages fill the device's queue.
pub const MAX_DEPTH: usize = 64;

/// The fewest sends, and the fewest receives, that the frame lane must be able to have posted.
pub const MIN_QUEUE_FRAMES: usize = 8;

/// Each lane's credit that only closing may spend. Losses can swallow all the rest, and only a unit
/// that arrives shows the peer how many receives they have left empty.
pub(super) const CLOSING_CREDIT: u64 = 1;

/// Bulk credit that only probes and closing may spend.
pub(super) const RESERVED_SEGMENTS: u64 = 2 + CLOSING_CREDIT;

/// The most receives that are posted for packed messages. So few are cheap to pad when the size changes.
pub(super) const PACKED_UNITS: usize = 16;

/// How many trailers may be on their way out.
pub(super) const TRAILERS: usize = 64;

/// The sizes of one lane, in its own units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depths {
    /// The units of receive memory, posted or holding messages.
    pub ring: usize,
    /// The most receives posted at once; at most `ring`.
    pub receives: usize,
    /// The most sends posted at once.
    pub sends: usize,
}

impl Depths {
    fn all(units: usize) -> Self {
        Self {
            ring: units,
            receives: units,
            sends: units,
        }
    }

    /// The same ring behind queues that hold no more than the given numbers.
    #[must_use]
    pub fn within(self, sends: usize, receives: usize) -> Self {
        Self {
            ring: self.ring,
            receives: self.receives.min(receives),
            sends: self.sends.min(sends),
        }
    }
}

/// The sizes of a cable, the same at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The frame lane. Its ring holds at least [`MAX_CHAIN`] + [`MIN_QUEUE_FRAMES`] frames.
    pub frames: Depths,
    /// The bulk lane's unit, 2 to 16 whole frames; `None` if there is no such lane.
    pub segment_bytes: Option<usize>,
    /// The bulk lane. A message for which it has no room goes as frames.
    pub segments: Depths,
}

/// A cable's part of the arena.
pub(super) struct Rings {
    pub trailers: Ring,
    /// Zeros, at least one frame longer than a segment. Padding frames are sent from its start, and
    /// a probe segment ends a frame beyond a segment's length, so that no other unit includes its last word.
    pub blank: *mut u8,
    /// Receive memory, by lane.
    pub receives: [Ring; 2],
}

impl Geometry {
    /// Room on each lane for `depth` of the largest messages to be held while one more arrives.
    /// The depth is brought into the range from 1 to [`MAX_DEPTH`].
    pub fn for_depth(depth: usize, segment_bytes: Option<usize>) -> Self {
        let messages = depth.clamp(1, MAX_DEPTH) + 1;
        let segments = segment_bytes.map_or(0, |bytes| {
            messages * (MAX_MESSAGE_BYTES / bytes.max(1)) + RESERVED_SEGMENTS as usize
        });
        Self {
            frames: Depths::all((messages + 1) * MAX_CHAIN),
            segment_bytes,
            segments: Depths::all(segments),
        }
    }

    /// The size of the cable's [`Arena`].
    pub fn arena_bytes(&self) -> usize {
        self.blank_bytes()
            + self.segments.ring * self.segment_bytes.unwrap_or(0)
            + (TRAILERS + self.frames.ring) * FRAME_BYTES
    }

    /// The blanks start the arena. After them, no unit crosses a multiple of the segment size.
    pub(crate) fn blank_bytes(&self) -> usize {
        self.segment_bytes.map_or(FRAME_BYTES, |bytes| 2 * bytes)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let (frames, segments) = (self.frames, self.segments);
        let frames_work = frames.ring >= (MAX_CHAIN + MIN_QUEUE_FRAMES).max(frames.receives)
            && frames.receives.min(frames.sends) >= MIN_QUEUE_FRAMES;
        let segments_work = self.segment_bytes.is_none_or(|bytes| {
            bytes.is_multiple_of(FRAME_BYTES)
                && (2..=16).contains(&(bytes / FRAME_BYTES))
                && (1..=segments.ring).contains(&segments.receives)
                && segments.sends > 0
        });
        if frames_work && segments_work {
            Ok(())
        } else {
            Err(format!("a cable cannot work with {self:?}"))
        }
    }

    pub(super) fn carve(&self, arena: &Arena) -> Result<Rings, String> {
        if !arena.offset.is_multiple_of(FRAME_BYTES)
            || arena.offset.saturating_add(self.arena_bytes()) > arena.memory.bytes()
        {
            return Err(format!("{self:?} does not fit {arena:?}"));
        }
        let mut next = arena.memory.start().wrapping_add(arena.offset);
        let mut ring = |unit_bytes: usize, count: usize| {
            let start = next;
            next = next.wrapping_add(unit_bytes * count);
            Ring {
                start,
                unit_bytes,
                count: count.max(1) as u64,
            }
        };
        let segment_bytes = self.segment_bytes.unwrap_or(0);
        let blank = ring(self.blank_bytes(), 1).start;
        let segments = ring(segment_bytes, self.segments.ring);
        Ok(Rings {
            trailers: ring(FRAME_BYTES, TRAILERS),
            blank,
            receives: [ring(FRAME_BYTES, self.frames.ring), segments],
        })
    }

    /// The most frames of a packed message: 0 unless the bulk lane has room beside its reserve.
    pub(super) fn most_packed_frames(&self) -> usize {
        let is_deep = self.segments.receives >= PACKED_UNITS / 2;
        self.segment_bytes.filter(|_| is_deep).unwrap_or(0) / FRAME_BYTES
    }

    /// The depths by lane; those of a lane that is not there are 0.
    pub(super) fn lanes(&self) -> [Depths; 2] {
        let segments = self.segment_bytes.map(|_| self.segments);
        [self.frames, segments.unwrap_or_default()]
    }

    /// The frame credit that can always be granted while no message is held, even with part of one
    /// in the ring.
    pub(super) fn sure_frames(&self) -> u64 {
        self.frames.receives.min(self.frames.ring - MAX_CHAIN) as u64
    }

    /// Frame credit that messages leave for returning credit, probes and closing.
    pub(super) fn reserved_frames(&self) -> u64 {
        (self.sure_frames() / 3).clamp(3 + CLOSING_CREDIT, 24)
    }

    /// The room in the ring that lets the largest message in. One that pauses needs more, for the
    /// credit that its sender returns meanwhile.
    pub(super) fn room_frames(&self) -> u64 {
        let pauses = self.burst_frames() < MAX_CHAIN as u64;
        (1 + u64::from(pauses)) * MAX_CHAIN as u64 + self.reserved_frames()
    }

    /// The most frames for which a message waits before it starts. One that has more, which happens
    /// only behind shallow queues, pauses for credit on the way.
    pub(super) fn burst_frames(&self) -> u64 {
        // The 3 keeps a peer that was just given credit from being short of it at once, which
        // would have two idle ends trade credit for ever.
        (self.sure_frames() - self.reserved_frames() - 3)
            .min(MAX_CHAIN.min(self.frames.sends) as u64)
    }
}
