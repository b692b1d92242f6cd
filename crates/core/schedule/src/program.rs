//! One rank's share of a schedule, in the form that the executor runs.

/// The largest payload of one message.
pub const MAX_MESSAGE_BYTES: usize = 256 << 10;

/// How much one rank may have sent to another, and that one not yet consumed, before a send waits.
/// Every program must finish with no more than this.
pub const PROGRAM_WINDOW_BYTES: usize = 2 << 20;

/// What a message takes from the window on top of its payload.
pub const MESSAGE_CHARGE_BYTES: usize = 256;

/// A rank's program: a list of steps, run `rounds` times over.
///
/// In round `t` each step, in order, handles its segment `t - lag` if it has one. A step waits until
/// all its messages have arrived and all its sends have room; nothing overtakes it. Messages from
/// one rank to another are matched first in, first out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    /// The body of the loop.
    pub steps: Vec<Step>,
    /// The largest `lag + segments()` of any step.
    pub rounds: u64,
    /// The size of the scratch buffer.
    pub scratch_bytes: usize,
}

/// Combines its sources, stores the result and sends it on, one segment at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The round in which the first segment is handled.
    pub lag: u64,
    /// The length of all segments together. A step of 0 bytes has one empty segment.
    pub bytes: u64,
    /// The length of each segment but the last: whole elements, 1 to [`MAX_MESSAGE_BYTES`].
    pub segment_bytes: usize,
    /// One source is copied. Several are reduced in this order and rounded once.
    /// At most [`crate::MAX_RANKS`], and no peer twice.
    pub sources: Vec<Source>,
    /// Where the result is kept. It may be the very bytes of a source.
    pub store: Option<Place>,
    /// The ranks, numbered within the group, that get the result. No rank twice.
    pub sends: Vec<usize>,
}

impl Step {
    /// The number of segments.
    pub fn segments(&self) -> u64 {
        self.bytes.div_ceil(self.segment_bytes as u64).max(1)
    }
}

/// Where a step reads from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The next message from this rank of the group.
    Peer(usize),
    /// This rank's own memory.
    Local(Place),
}

/// Where a step's segments lie in this rank's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Side by side in the caller's input, from this byte. Never written.
    Input(u64),
    /// Side by side in the caller's output, from this byte.
    Output(u64),
    /// Segment `k` lies at byte `offset + (k % slots) * segment_bytes` of the scratch buffer.
    Scratch {
        /// The first slot's first byte.
        offset: usize,
        /// How many segments are kept at once.
        slots: u64,
    },
}
