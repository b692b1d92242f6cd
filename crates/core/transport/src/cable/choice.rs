//! Which mode a sender wishes for its bulk lane.
//!
//! A change costs padding for every receive that is posted, and pays only if the size goes on
//! repeating. So changes are bought from a budget, which packed messages refill with the requests
//! that they save. No pattern of sizes can then cost much more than it would with segments alone.

use super::FRAME_BYTES;
use super::geometry::PACKED_UNITS;
use super::wire::Mode;

/// How many messages in a row must have one size before the lane is changed for it.
const STREAK: u32 = 16;

/// The lane returns to segments once they would have saved this many more requests than packing has.
/// Decoding gathers a few hundred KiB of logits between its sums, which stays below that.
const MISSED_REQUESTS: u64 = 256;

/// The budget counts requests that could have been saved. One that was saved counts as this many.
const SAVED: u64 = 8;

/// What a frame of padding costs. That is less on a Mac, whose hardware moves the bytes.
const PADDING: u64 = 4 * SAVED;

/// The budget at first and at most: 8 MiB of padding, which a cable carries in a millisecond.
const BUDGET: u64 = (8 << 20) / FRAME_BYTES as u64 * PADDING;

pub(super) struct Choice {
    pub wish: Mode,
    /// What leaving segments and returning to them costs.
    segments_price: u64,
    /// The mode that the latest messages would fit, and how many they are.
    streak: (Mode, u32),
    missed: u64,
    budget: u64,
}

impl Choice {
    /// `segment_frames` are those of all the segments that the peer has posted.
    pub fn new(segment_frames: usize) -> Self {
        let price = segment_frames as u64 * PADDING + MISSED_REQUESTS * SAVED;
        Self {
            wish: Mode::SEGMENTS,
            segments_price: price.min(BUDGET / 2),
            streak: (Mode::SEGMENTS, 0),
            missed: 0,
            budget: BUDGET,
        }
    }

    /// Notes a message that takes `fewer` requests in `mode` than it does as frames.
    #[inline]
    pub fn note(&mut self, mode: Mode, fewer: u64) {
        if mode == self.wish {
            self.streak.1 = 0;
            self.missed = self.missed.saturating_sub(fewer);
            self.earn(fewer * SAVED * u64::from(mode.is_packed()));
        } else {
            self.note_misfit(mode, fewer);
        }
    }

    fn note_misfit(&mut self, mode: Mode, fewer: u64) {
        let before = if self.streak.0 == mode {
            self.streak.1
        } else {
            0
        };
        self.streak = (mode, before.saturating_add(1));
        if !mode.is_packed() {
            self.missed += fewer;
            if self.missed >= MISSED_REQUESTS {
                self.wish = mode;
            }
            return;
        }
        self.earn(fewer);
        // The padding that ends the new mode is paid for now.
        let price = u64::from(mode.0) * PACKED_UNITS as u64 * PADDING
            + self.segments_price * u64::from(!self.wish.is_packed());
        if self.streak.1 >= STREAK && self.budget >= price {
            (self.wish, self.missed, self.budget) = (mode, 0, self.budget - price);
        }
    }

    fn earn(&mut self, amount: u64) {
        self.budget = BUDGET.min(self.budget + amount);
    }
}
