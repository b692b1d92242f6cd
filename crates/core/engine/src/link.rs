//! What the channels ask of anything that moves messages to one peer.
//!
//! All links of a rank are used under one lock, by one thread at a time. No method blocks, and
//! `reserve`, `send`, `poll` and `release` allocate nothing.

use std::ptr::NonNull;

pub use boltmesh_schedule::MAX_MESSAGE_BYTES;

/// The channel's header, which a link carries beside each payload and never reads.
pub type RawHeader = [u64; 5];

/// The most pieces in which a payload arrives.
pub const MAX_PIECES: usize = 4;

/// A run of bytes in a link's receive memory.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// The first byte.
    pub start: *const u8,
    /// The length; 0 in a piece that is not used.
    pub len: usize,
}

impl Piece {
    /// A piece that is not used.
    pub const EMPTY: Self = Self {
        start: NonNull::dangling().as_ptr(),
        len: 0,
    };
}

/// The run of a payload's bytes that starts at `offset`, which is less than its length.
#[inline]
pub(crate) fn piece_at(pieces: &[Piece], mut offset: usize) -> Piece {
    for piece in pieces {
        if offset < piece.len {
            return Piece {
                start: piece.start.wrapping_add(offset),
                len: piece.len - offset,
            };
        }
        offset -= piece.len;
    }
    unreachable!("a link's pieces add up to its message's length")
}

/// Copies a payload out of its link.
///
/// # Safety
/// Every piece is readable.
pub(crate) unsafe fn gather(pieces: &[Piece]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(pieces.iter().map(|piece| piece.len).sum());
    for piece in pieces.iter().filter(|piece| piece.len > 0) {
        // SAFETY: the caller says so.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(piece.start, piece.len) });
    }
    bytes
}

/// A whole message. Its pieces stay valid and unchanged until it is released or the link is dropped.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The header as it was sent.
    pub header: RawHeader,
    /// The payload's length, at most [`MAX_MESSAGE_BYTES`].
    pub len: usize,
    /// The payload in order, unused pieces last. Pieces part at multiples of 8 bytes of the payload.
    pub pieces: [Piece; MAX_PIECES],
}

impl Arrival {
    /// A place for [`Link::poll_into`] to fill.
    pub const NONE: Self = Self::whole([0; 5], Piece::EMPTY.start, 0);

    /// A message whose payload is in one piece.
    #[inline]
    pub const fn whole(header: RawHeader, start: *const u8, len: usize) -> Self {
        let mut pieces = [Piece::EMPTY; MAX_PIECES];
        pieces[0] = Piece { start, len };
        Self {
            header,
            len,
            pieces,
        }
    }
}

/// The bytes of a message to be sent.
#[derive(Clone, Copy, Debug)]
pub struct Payload {
    /// The slot that `reserve` gave, already filled, or any other memory, which the link copies.
    pub start: *const u8,
    /// The length that was reserved.
    pub len: usize,
    /// Equal in consecutive sends of the same bytes to several peers, and otherwise never repeated
    /// by a rank. Links that share their send memory copy such a payload once.
    pub id: u64,
    /// Whether it goes to another peer next. A link may then hold it back until [`Link::post`], since
    /// links that share their send memory must all have written there before a device reads it.
    pub more: bool,
}

/// Ordered messages to and from one peer.
pub trait Link: Send {
    /// Finds room for one message and returns a slot in which its payload may be written.
    ///
    /// It commits to nothing: the caller may walk away. The room and the slot last until the next
    /// `send` of another payload, or `poll`, `release` or `flush`, on any link of this rank. `None`
    /// ends by itself provided both ends poll, flush, and release whenever they are nearly full.
    fn reserve(&mut self, len: usize) -> Option<NonNull<u8>>;

    /// Sends a message. The payload's memory is the caller's again on return.
    ///
    /// # Safety
    /// Room for `payload.len` is reserved, and `payload.start` is readable for that many bytes.
    unsafe fn send(&mut self, header: &RawHeader, payload: Payload);

    /// Lets a message go that was sent with [`Payload::more`]. It is called once the last peer has
    /// been sent the payload, and before any other use of this link.
    fn post(&mut self) {}

    /// Puts the next message in `place`, and says whether one was whole. When none is, it also moves
    /// sending along, and returns whatever credit the peer is running short of.
    fn poll_into(&mut self, place: &mut Arrival) -> bool;

    /// [`Self::poll_into`], for callers in no hurry: copying a fresh [`Arrival`] stalls the processor.
    fn poll(&mut self) -> Option<Arrival> {
        let mut arrival = Arrival::NONE;
        self.poll_into(&mut arrival).then_some(arrival)
    }

    /// Gives back the oldest message that was polled and not yet released.
    fn release(&mut self);

    /// Whether unreleased messages take so much room that the peer may be unable to send.
    fn is_nearly_full(&self) -> bool;

    /// Tells the peer everything that it is owed, such as credit and acknowledgements, without
    /// waiting for a message to carry it. Does nothing if nothing is owed.
    fn flush(&mut self);

    /// Whether sent bytes lie in the link's own buffer, where only `poll` or `flush` moves them on.
    fn backed_up(&self) -> bool {
        false
    }

    /// Whether everything sent would still reach the peer if this process ended now.
    fn settled(&self) -> bool;

    /// Why the link is broken for good, if it is. A broken link neither reserves nor delivers.
    fn fault(&self) -> Option<&str>;

    /// The further duties of a link that can lose messages; `None` if it is reliable by itself.
    fn lossy(&mut self) -> Option<&mut dyn Lossy> {
        None
    }
}

/// What one end of a lossy link has received. Only the other end can read it.
pub type AckRange = [u64; 2];

/// The receives that one end of a lossy link still has posted. Only the other end can read it.
pub type Remaining = [u64; 3];

/// A link that can lose messages, though it never reorders, repeats or splices them.
///
/// It keeps each message until the peer acknowledges it, finds its feet again after a loss, and
/// hands back what may have been lost. It owns no clock: the channel decides when to worry, and
/// sends lost messages again by another way. Values from the peer are checked before use.
pub trait Lossy {
    /// Whether it waits on the cable: a message or some padding is not acknowledged, or `reserve`
    /// lacks credit or room in the send queue.
    fn waiting(&self) -> bool;

    /// A count that grows whenever news comes, by the link or in an ack range, that the peer has
    /// received more from this end, probes included. Ack ranges do not count while credit is lacking.
    fn delivered(&self) -> u64;

    /// What has arrived here, for the control plane to carry to the peer.
    fn ack_range(&self) -> AckRange;

    /// Takes the peer's ack range as an acknowledgement. It may be older than those already seen.
    fn on_ack_range(&mut self, ack_range: AckRange);

    /// Sends a small frame with this end's credit and acknowledgements, which the peer's next
    /// ack range shows and `poll` does not. Draws on reserved credit; does nothing if that is spent.
    fn probe(&mut self);

    /// A [`Self::probe`] that may leave out what has been in use since the last call.
    fn keep_alive(&mut self) {
        self.probe();
    }

    /// Counts every message that is not yet acknowledged as lost.
    fn give_up(&mut self);

    /// Hands back, and forgets, the oldest message that may have been lost. Works on a broken link.
    fn take_lost(&mut self) -> Option<(RawHeader, Vec<u8>)>;

    /// Counts the message that `poll` has just returned as lost. It must still be released.
    fn reject(&mut self);

    /// Stops all calls into the device for good, and gives up. Nothing is released on drop.
    fn retire(&mut self);

    /// Stops sending messages and posting receives; later arrivals are discarded by `poll`.
    /// Called again, it returns a value that takes account of any losses seen since.
    fn drain(&mut self) -> Remaining;

    /// Whether the peer has begun to drain, as it says on the link itself. Once both ends have, polling
    /// empties the link even without `fill`, unless something was lost at the very end.
    fn is_peer_closing(&self) -> bool;

    /// After `drain`: uses up exactly the peer's remaining receives, as `poll` makes room.
    fn fill(&mut self, remaining: Remaining);

    /// Whether the peer's receives are filled, and nothing is left posted here. Only then does
    /// dropping the link release the device.
    fn emptied(&self) -> bool;
}
