//! The header that goes with every message of a channel.

use crate::call::{Signature, mix};
use crate::link::{Piece, RawHeader};
use crate::rank::WorldRank;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    /// The group's identity, plus 1 for its point-to-point stream.
    pub stream: u64,
    /// The message's place in its stream.
    pub sequence: u32,
    /// The low bits of the call's number.
    pub call: u32,
    /// How much of the opposite stream the sender has consumed, ever, modulo 2^32.
    pub consumed_bytes: u32,
    /// The default marks a message that only carries `consumed_bytes`, and has no place.
    pub signature: Signature,
}

const CHECKED: u64 = 1 << 32;
const CHECKSUM_SHIFT: u32 = 32;
const ENVELOPE_SHIFT: u32 = 48;

/// The two ends of a forwarded message. One that goes straight to its receiver has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub from: WorldRank,
    pub to: WorldRank,
}

impl Envelope {
    /// It comes from the wire, so its ranks may not exist.
    #[inline]
    pub fn of(raw: &RawHeader) -> Option<Self> {
        let bits = (raw[4] >> ENVELOPE_SHIFT) as usize;
        (bits != 0).then_some(Self {
            from: WorldRank(bits >> 8),
            to: WorldRank(bits & 0xff),
        })
    }

    /// Addresses a header that has no envelope. Its checksum, if it has one, then covers this too.
    pub fn wrap(self, raw: RawHeader) -> RawHeader {
        let mut wrapped = raw;
        wrapped[4] |= ((self.from.0 << 8 | self.to.0) as u64) << ENVELOPE_SHIFT;
        if raw[4] & CHECKED != 0 {
            wrapped[3] ^= u64::from(seal(raw, 0) ^ seal(wrapped, 0)) << CHECKSUM_SHIFT;
        }
        wrapped
    }
}

impl Header {
    /// `payload_crc` adds a checksum of the payload and of this header.
    #[inline]
    pub fn encode(&self, payload_crc: Option<u32>) -> RawHeader {
        let mut raw = [
            self.stream,
            self.signature.count,
            u64::from(self.sequence) | u64::from(self.call) << 32,
            u64::from(self.consumed_bytes),
            u64::from(self.signature.word),
        ];
        if let Some(crc) = payload_crc {
            raw[4] |= CHECKED;
            raw[3] |= u64::from(seal(raw, crc)) << CHECKSUM_SHIFT;
        }
        raw
    }

    #[inline]
    pub fn decode(raw: &RawHeader) -> Self {
        Self {
            stream: raw[0],
            sequence: raw[2] as u32,
            call: (raw[2] >> 32) as u32,
            consumed_bytes: raw[3] as u32,
            signature: Signature {
                word: raw[4] as u32,
                count: raw[1],
            },
        }
    }

    pub fn is_credit(&self) -> bool {
        self.signature.word == 0
    }
}

/// Whether a message has no checksum, or matches the one that it has.
///
/// # Safety
/// Every piece is readable.
#[inline]
pub(crate) unsafe fn intact(raw: &RawHeader, pieces: &[Piece]) -> bool {
    if raw[4] & CHECKED == 0 {
        return raw[3] >> CHECKSUM_SHIFT == 0;
    }
    let mut hasher = crc32fast::Hasher::new();
    for piece in pieces.iter().filter(|piece| piece.len > 0) {
        // SAFETY: the caller says so.
        hasher.update(unsafe { std::slice::from_raw_parts(piece.start, piece.len) });
    }
    u64::from(seal(*raw, hasher.finalize())) == raw[3] >> CHECKSUM_SHIFT
}

fn seal(mut raw: RawHeader, payload_crc: u32) -> u32 {
    raw[3] &= u64::from(u32::MAX);
    (raw.into_iter().fold(0, mix) >> 32) as u32 ^ payload_crc
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_fails_the_checksum() {
        let header = Header {
            stream: 6,
            sequence: u32::MAX,
            call: 3,
            consumed_bytes: 77,
            signature: Signature { word: 9, count: 5 },
        };
        let payload = *b"sixteen bytes ok";
        let raw = header.encode(Some(crc32fast::hash(&payload)));
        let passes = |raw: &RawHeader, payload: &[u8]| {
            let pieces: Vec<_> = payload
                .chunks(8)
                .map(|chunk| Piece {
                    start: chunk.as_ptr(),
                    len: chunk.len(),
                })
                .collect();
            // SAFETY: the pieces lie in `payload`.
            unsafe { intact(raw, &pieces) }
        };
        assert!(passes(&raw, &payload) && Envelope::of(&raw).is_none());
        let [from, to] = [63, 0].map(WorldRank);
        let envelope = Envelope { from, to };
        let raw = envelope.wrap(raw);
        assert_eq!(Header::decode(&raw), header);
        assert_eq!(Envelope::of(&raw), Some(envelope));
        assert!(passes(&raw, &payload));
        for bit in 0..320 {
            let mut bad = raw;
            bad[bit / 64] ^= 1 << (bit % 64);
            assert!(!passes(&bad, &payload), "header bit {bit}");
        }
        for bit in 0..128 {
            let mut bad = payload;
            bad[bit / 8] ^= 1 << (bit % 8);
            assert!(!passes(&raw, &bad), "payload bit {bit}");
        }
    }
}
