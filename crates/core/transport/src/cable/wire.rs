//! What travels on a cable: how a payload is cut up, and the trailer that follows it.

use boltmesh_engine::link::{AckRange, MAX_MESSAGE_BYTES, RawHeader};

use super::FRAME_BYTES;

/// Payloads are padded to this, which keeps slots and pieces aligned for vector loads.
const LINE_BYTES: usize = 64;

/// Larger payloads may travel as segments.
pub(super) const SMALL_BYTES: usize = 32 << 10;

const TRAILER_WORDS: usize = 17;
pub(super) const TRAILER_BYTES: usize = 8 * TRAILER_WORDS;

/// The most payload that fits in front of a trailer, in the same frame.
pub(super) const INLINE_BYTES: usize = (FRAME_BYTES - TRAILER_BYTES) / LINE_BYTES * LINE_BYTES;

/// Adds a word to a hash. A change in any one word always changes the result.
pub(super) fn fold(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Maps any number to one that data is unlikely to hold.
pub(crate) fn scramble(seed: u64) -> u64 {
    fold(fold(fold(0x626f_6c74_6d65_7368, seed), 1), 2)
}

/// The step from one sentinel or probe segment to the next. It is so large that no damaged one
/// passes for another.
pub(super) const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;
const STRIDE_INVERSE: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(STRIDE.wrapping_mul(STRIDE_INVERSE) == 1);

/// The last word of a probe segment that follows `index` segments.
pub(super) fn probe_segment_word(index: u64, key: u64) -> u64 {
    key.wrapping_add(index.wrapping_mul(STRIDE))
}

/// The inverse of [`probe_segment_word`]. Any other word gives an index that is far out of reach.
pub(super) fn probe_segment_index(word: u64, key: u64) -> u64 {
    word.wrapping_sub(key).wrapping_mul(STRIDE_INVERSE)
}

/// Whether a payload is followed by a word that no other has, which shows that its end is its own.
#[inline]
pub(super) fn has_sentinel(len: usize) -> bool {
    len > INLINE_BYTES
}

/// The bytes from a payload's start to the end of its last frame.
#[inline]
pub(super) fn padded_bytes(len: usize) -> usize {
    let sentinel_bytes = if has_sentinel(len) { LINE_BYTES } else { 0 };
    len.next_multiple_of(LINE_BYTES) + sentinel_bytes
}

/// What the bulk lane carries in one direction: segments, or packed messages of this many frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mode(pub u8);

impl Mode {
    pub const SEGMENTS: Self = Self(0);

    pub fn is_packed(self) -> bool {
        self != Self::SEGMENTS
    }

    pub fn unit_bytes(self, segment_bytes: usize) -> usize {
        match self {
            Self::SEGMENTS => segment_bytes,
            Self(frames) => usize::from(frames) * FRAME_BYTES,
        }
    }
}

/// Where a payload lies in its slot: at the end of a whole number of frames, so that the same slot
/// serves every cable whatever its segment size, and a sentinel can follow without displacing a byte.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    /// The frames of the slot that are used.
    pub frames: usize,
    /// The unused bytes before the payload, fewer than a frame.
    pub offset: usize,
}

impl Placement {
    #[inline]
    pub fn of(len: usize) -> Self {
        let padded = padded_bytes(len);
        let frames = padded.div_ceil(FRAME_BYTES);
        Self {
            frames,
            offset: frames * FRAME_BYTES - padded,
        }
    }
}

/// How a payload travels. Its bytes are, in order, inline, in body frames, and in segments.
#[derive(Clone, Copy, Default)]
pub(super) struct Cut {
    /// The bytes at the start of the trailer's frame, padding included.
    pub inline_bytes: usize,
    /// The unused bytes at the start of the first body frame.
    pub skip_bytes: usize,
    pub body_frames: usize,
    pub segments: usize,
}

impl Cut {
    /// `segment_bytes` is 0 for a message that keeps to the frame lane.
    #[inline]
    pub fn of(len: usize, segment_bytes: usize) -> Self {
        let Placement { frames, offset } = Placement::of(len);
        let whole_frames = frames - usize::from(offset > 0);
        let segment_frames = segment_bytes / FRAME_BYTES;
        let segments = match len > SMALL_BYTES {
            true => whole_frames.checked_div(segment_frames).unwrap_or(0),
            false => 0,
        };
        let body_frames = whole_frames - segments * segment_frames;
        let odd_bytes = (FRAME_BYTES - offset) % FRAME_BYTES;
        // Either ring may wrap, so a message with all three parts could arrive in five pieces.
        let inline = odd_bytes <= INLINE_BYTES && (segments == 0 || body_frames == 0);
        Self {
            inline_bytes: if inline { odd_bytes } else { 0 },
            skip_bytes: if inline { 0 } else { offset },
            body_frames: body_frames + usize::from(!inline && offset > 0),
            segments,
        }
    }
}

/// What every trailer tells the peer about its own traffic.
#[derive(Clone, Copy, Default)]
pub(super) struct FlowControl {
    /// By lane, how many units the peer may have sent since the connection was made.
    pub limits: [u64; 2],
    /// What the receives that are posted on the bulk lane are for.
    pub mode: Mode,
    /// While the bulk lane is drained for another mode, its receives that are left: 2 for any more than 1.
    pub to_drain: u8,
    /// The start and end of the latest unbroken run of sequence numbers that arrived.
    pub run: AckRange,
    /// Whether the sender posts no more receives, so that `limits` are those to be filled.
    pub closing: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// Only a flow-control update. It has no sequence number, and so is never acknowledged.
    #[default]
    Notice,
    /// Takes a sequence number, but is not delivered.
    Probe,
    Message,
}

/// The end of the last frame of a message, or of a frame sent for its own sake. A packed message
/// has it in front, among those of the sender's other cables.
#[derive(Clone, Copy, Default)]
pub(super) struct Trailer {
    pub kind: Kind,
    /// Whether the sender wants an answer without delay.
    pub urgent: bool,
    pub uses_bulk: bool,
    /// The frames of the current message sent before this one. In a notice or a probe, more than 0
    /// means that it interrupts a message. In a packed message, all its frames.
    pub body_frames: u8,
    /// The mode in which the sender would like its bulk lane.
    pub wish: Mode,
    /// How many other trailers come before the sender's own in a packed message.
    pub place: u8,
    pub len: usize,
    pub header: RawHeader,
    pub sequence: u64,
    /// By lane, the units sent before this one.
    pub sent: [u64; 2],
    pub flow_control: FlowControl,
    /// The last word of the message's last segment, or of a packed message.
    pub sentinel: u64,
    /// A hash of the last word of each body frame and segment. Thunderbolt keeps units in order,
    /// but RoCE need not, and counting alone would not notice two that changed places.
    pub digest: u64,
}

impl Trailer {
    /// Where a frame has its trailer.
    pub fn of_frame(frame: *mut u8) -> *mut Words {
        frame.wrapping_add(FRAME_BYTES - TRAILER_BYTES).cast()
    }

    /// Where a packed message has the trailer of a cable with this place.
    pub fn of_packed(unit: *mut u8, place: u8) -> *mut Words {
        unit.cast::<Words>().wrapping_add(place.into())
    }

    /// Whether a peer that keeps to the protocol can have counted so.
    #[inline]
    pub fn counts_add_up(&self) -> bool {
        let [frames, segments] = self.sent;
        (frames | segments) <= u64::MAX / 4 && self.sequence <= frames + segments
    }

    /// # Safety
    /// The words may be written.
    #[inline(always)]
    pub unsafe fn write(&self, to: *mut Words, key: u64) {
        let shape = self.kind as u64
            | u64::from(self.urgent) << 2
            | u64::from(self.uses_bulk) << 3
            | u64::from(self.flow_control.closing) << 4
            | u64::from(self.flow_control.to_drain) << 5
            | u64::from(self.body_frames) << 8
            | u64::from(self.flow_control.mode.0) << 16
            | u64::from(self.wish.0) << 24
            | u64::from(self.place) << 32
            | (self.len as u64) << 40;
        let mut words = [0; TRAILER_WORDS];
        words[..5].copy_from_slice(&self.header);
        words[5..7].copy_from_slice(&self.sent);
        words[7..9].copy_from_slice(&self.flow_control.limits);
        words[9..11].copy_from_slice(&self.flow_control.run);
        words[11..15].copy_from_slice(&[shape, self.sequence, self.sentinel, self.digest]);
        words[15] = hash(&words, key);
        words[16] = key;
        // SAFETY: passed on to the caller.
        unsafe { to.write(words) };
    }

    /// Reads a trailer, if the words are an undamaged one.
    ///
    /// # Safety
    /// The words may be read.
    #[inline(always)]
    pub unsafe fn read(from: *const Words, key: u64) -> Result<Option<Self>, String> {
        // SAFETY: passed on to the caller.
        let words = unsafe { &*from };
        if words[16] != key || words[15] != hash(words, key) {
            return Ok(None);
        }
        let (shape, len) = (words[11], (words[11] >> 40) as usize);
        let kind = match shape & 3 {
            0 => Kind::Notice,
            1 => Kind::Probe,
            2 if len <= MAX_MESSAGE_BYTES => Kind::Message,
            _ => return Err("the peer sent a frame of an unknown kind or size".into()),
        };
        Ok(Some(Self {
            kind,
            urgent: shape & 4 != 0,
            uses_bulk: shape & 8 != 0,
            body_frames: (shape >> 8) as u8,
            wish: Mode((shape >> 24) as u8),
            place: (shape >> 32) as u8,
            len,
            header: [words[0], words[1], words[2], words[3], words[4]],
            sequence: words[12],
            sent: [words[5], words[6]],
            flow_control: FlowControl {
                limits: [words[7], words[8]],
                mode: Mode((shape >> 16) as u8),
                to_drain: (shape >> 5) as u8 & 3,
                run: [words[9], words[10]],
                closing: shape & 16 != 0,
            },
            sentinel: words[13],
            digest: words[14],
        }))
    }
}

pub(super) type Words = [u64; TRAILER_WORDS];

#[inline(always)]
fn hash(words: &Words, key: u64) -> u64 {
    // Three short chains of multiplications run side by side.
    let chain = |first: usize| words[first..first + 5].iter().copied().fold(key, fold);
    fold(fold(chain(0), chain(5)), chain(10))
}
