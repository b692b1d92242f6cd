//! The ring of receives of one lane, and the credit that it stands for.

use boltmesh_engine::link::MAX_MESSAGE_BYTES;

use super::geometry::{PACKED_UNITS, RESERVED_SEGMENTS, Rings};
use super::memory::Ring;
use super::wire::Mode;
use super::{Geometry, Lane, MAX_CHAIN, Queues};

/// The size of a lane's receives, and the thresholds that go with it.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub ring: Ring,
    /// The length of a receive, which may leave the end of its place in the ring unused.
    pub unit_bytes: usize,
    /// The most that may be posted at once.
    pub window: u64,
    /// How many are worth a call into the device when nothing presses.
    batch: u64,
    /// With less credit than this, the peer is told of more without waiting for a message.
    low_credit: u64,
    /// The credit with which the peer can send its largest message.
    largest: u64,
    /// With less room than this in the ring, the peer cannot send its largest message.
    low_room: u64,
}

/// One lane's receives. Positions count them since the connection was made.
pub(super) struct Receives {
    lane: Lane,
    pub shape: Shape,
    /// Kept here so that posting need not clear it.
    chain: [*mut u8; MAX_CHAIN],
    pub posted: u64,
    pub arrived: u64,
    /// Units before this position have been given to a message or thrown away.
    pub claimed: u64,
    /// How many units are known to have been lost, by which the peer's count leads ours.
    pub lost: u64,
    /// The limit that the peer was last told.
    pub told: u64,
}

impl Shape {
    pub fn new(lane: Lane, geometry: &Geometry, rings: &Rings) -> Self {
        let window = geometry.lanes()[lane as usize].receives as u64;
        let (batch, largest, low_credit, low_room) = match lane {
            Lane::Frame => {
                let largest = geometry.burst_frames() + geometry.reserved_frames();
                (
                    16,
                    largest,
                    largest.max(geometry.sure_frames() / 2),
                    geometry.room_frames(),
                )
            }
            Lane::Bulk => {
                let largest = geometry
                    .segment_bytes
                    .map_or(0, |bytes| MAX_MESSAGE_BYTES / bytes);
                let largest = window.min(largest as u64 + RESERVED_SEGMENTS);
                (4, largest, largest.max(window / 2), largest)
            }
        };
        let ring = rings.receives[lane as usize];
        Self {
            ring,
            unit_bytes: ring.unit_bytes,
            window,
            batch,
            low_credit,
            largest,
            low_room,
        }
    }

    /// The shape for a mode, in the memory of this one, which is that for segments.
    pub fn in_mode(self, mode: Mode) -> Self {
        if !mode.is_packed() {
            return self;
        }
        let unit_bytes = mode.unit_bytes(self.unit_bytes);
        Self {
            ring: Ring {
                // No unit may cross a multiple of the segment size, where a region may end.
                unit_bytes: unit_bytes.next_power_of_two().min(self.unit_bytes),
                count: self.ring.count.min(PACKED_UNITS as u64),
                ..self.ring
            },
            unit_bytes,
            window: self.window.min(PACKED_UNITS as u64),
            batch: 4,
            low_credit: RESERVED_SEGMENTS + 2,
            largest: RESERVED_SEGMENTS + 1,
            // A message that finds no credit goes as frames, so only the reserve needs room.
            low_room: RESERVED_SEGMENTS,
        }
    }
}

impl Receives {
    pub fn new(lane: Lane, shape: Shape) -> Self {
        Self {
            lane,
            shape,
            chain: [std::ptr::null_mut(); _],
            posted: 0,
            arrived: 0,
            claimed: 0,
            lost: 0,
            told: 0,
        }
    }

    /// How many could be posted, if the units from position `needed` on are still in use.
    #[inline]
    pub fn free(&self, needed: u64) -> u64 {
        let end = (needed + self.shape.ring.count).min(self.arrived + self.shape.window);
        end.saturating_sub(self.posted)
    }

    /// Posts the units before position `needed` again: all of them, or only if they make a batch.
    #[inline]
    pub fn repost(
        &mut self,
        queues: &mut impl Queues,
        needed: u64,
        all: bool,
    ) -> Result<(), String> {
        while self.free(needed) >= if all { 1 } else { self.shape.batch } {
            self.post(queues, MAX_CHAIN.min(self.free(needed) as usize))?;
        }
        Ok(())
    }

    /// Posts a chain of units that are free.
    #[inline(never)]
    pub fn post(&mut self, queues: &mut impl Queues, count: usize) -> Result<(), String> {
        let chain = &mut self.chain[..count];
        for unit in chain.iter_mut() {
            *unit = self.shape.ring.unit(self.posted);
            self.posted += 1;
        }
        // SAFETY: the units are in the arena, and nothing reads them until they arrive.
        unsafe { queues.post_receives(self.lane, self.shape.unit_bytes, chain) }
    }

    #[inline]
    pub fn unit(&self, position: u64) -> *mut u8 {
        self.shape.ring.unit(position)
    }

    /// Whether holding on to position `needed` may keep the peer from sending.
    pub fn is_nearly_full(&self, needed: u64) -> bool {
        needed + self.shape.ring.count < self.arrived + self.shape.low_room
    }

    /// How many units the peer may have sent since the connection was made.
    pub fn limit(&self) -> u64 {
        self.posted + self.lost
    }

    /// Whether some of the peer's first `sent` units are neither here nor known to be lost.
    pub fn is_behind(&self, sent: u64) -> bool {
        self.arrived + self.lost < sent
    }

    pub fn peer_is_short(&self) -> bool {
        self.told < self.arrived + self.lost + self.shape.low_credit
    }

    /// Whether the peer is short, and the credit that it has not been told of is worth a frame.
    pub fn has_credit_to_tell(&self) -> bool {
        let is_stuck = self.told < self.arrived + self.lost + self.shape.largest;
        let worth = if is_stuck { 0 } else { self.shape.window / 4 };
        self.peer_is_short() && self.limit() > self.told + worth
    }

    /// The last word of a unit that has arrived and is not posted again.
    pub fn last_word(&self, position: u64) -> u64 {
        let end = self.unit(position).wrapping_add(self.shape.unit_bytes);
        // SAFETY: the word is in the arena, and the device has done with it.
        unsafe { end.cast::<u64>().sub(1).read() }
    }

    /// Learns that the peer had sent `index` units before the one at `position`, and says whether
    /// that agrees with the losses known so far.
    pub fn align(&mut self, index: u64, position: u64) -> bool {
        let agrees = index == position + self.lost;
        self.lost = index.saturating_sub(position);
        agrees
    }

    /// Whether the peer, keeping to its credit, can have sent `index` units before some other.
    pub fn is_plausible(&self, index: u64) -> bool {
        index <= self.told.max(self.limit())
    }
}
