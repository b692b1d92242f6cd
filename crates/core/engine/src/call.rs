//! What a call is, and how it is named to other ranks and to people.

use std::fmt;

use boltmesh_reduce::{DType, Op};
use boltmesh_schedule::Collective;
use serde::{Deserialize, Serialize};

use crate::rank::GroupRank;

/// The kinds of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(missing_docs, reason = "the names are the standard ones")]
pub enum Kind {
    AllReduce = 1,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    Barrier,
    Send,
    Recv,
    /// The all-gather by which ranks agree on sub-groups.
    Split,
    /// The all-gather of part sizes that comes before an [`Kind::AllToAllV`].
    AllToAllSizes,
    /// An all-to-all of unequal parts.
    AllToAllV,
}

impl Kind {
    /// Every kind, and what messages call it.
    pub const NAMES: [(Self, &str); 14] = [
        (Self::AllReduce, "all_reduce"),
        (Self::AllGather, "all_gather"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::Broadcast, "broadcast"),
        (Self::Reduce, "reduce"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::AllToAll, "all_to_all"),
        (Self::Barrier, "barrier"),
        (Self::Send, "send"),
        (Self::Recv, "recv"),
        (Self::Split, "split"),
        (Self::AllToAllSizes, "all_to_all_v"),
        (Self::AllToAllV, "all_to_all_v"),
    ];

    /// Whether one rank's share differs from the others'.
    pub fn has_root(self) -> bool {
        use Kind::{Broadcast, Gather, Reduce, Scatter};
        matches!(self, Broadcast | Reduce | Gather | Scatter)
    }
}

/// A call as its caller gives it.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// What to do.
    pub kind: Kind,
    /// How to combine, in the kinds that reduce.
    pub op: Option<Op>,
    /// The type of the elements.
    pub dtype: DType,
    /// The root, or the other end of a send or receive. Otherwise 0.
    pub peer: GroupRank,
    /// The elements in one rank's part, as in [`boltmesh_schedule::Shape`].
    pub count: u64,
    /// What is read.
    pub input: *const u8,
    /// What is written.
    pub output: *mut u8,
    /// For [`Kind::AllToAllV`], the bytes from each rank to each rank. Otherwise empty.
    pub part_bytes: &'a [u64],
}

impl Request<'_> {
    /// The collective whose schedule serves this call, if it has a fixed one.
    pub(crate) fn collective(&self) -> Option<Collective> {
        let GroupRank(root) = self.peer;
        Some(match self.kind {
            Kind::AllReduce => Collective::AllReduce,
            Kind::AllGather | Kind::Split | Kind::AllToAllSizes => Collective::AllGather,
            Kind::ReduceScatter => Collective::ReduceScatter,
            Kind::Broadcast => Collective::Broadcast { root },
            Kind::Reduce => Collective::Reduce { root },
            Kind::Gather => Collective::Gather { root },
            Kind::Scatter => Collective::Scatter { root },
            Kind::AllToAll => Collective::AllToAll,
            Kind::Barrier => Collective::Barrier,
            Kind::Send | Kind::Recv | Kind::AllToAllV => return None,
        })
    }

    #[inline]
    pub(crate) fn signature(&self) -> Signature {
        let op = self.op.map_or(0, |op| op as u8 + 1);
        Signature {
            word: u32::from_le_bytes([self.kind as u8, op, self.dtype as u8, self.peer.0 as u8]),
            count: self.count,
        }
    }
}

/// Everything about a call on which ranks must agree. It may come from the wire, so any bits go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Signature {
    /// Kind, operation, type and peer, a byte each.
    pub(crate) word: u32,
    pub(crate) count: u64,
}

/// What every message of a call says: the low bits of its number, and its signature on the wire.
pub(crate) type Label = (u32, Signature);

impl Signature {
    #[inline]
    pub(crate) fn is_point_to_point(self) -> bool {
        let kind = self.word as u8;
        kind == Kind::Send as u8 || kind == Kind::Recv as u8
    }

    /// What the messages of this call say. Both ends of a send and its receive come to the same.
    pub(crate) fn on_wire(self) -> Self {
        if !self.is_point_to_point() {
            return self;
        }
        let [_, op, dtype, _] = self.word.to_le_bytes();
        let word = u32::from_le_bytes([Kind::Send as u8, op, dtype, 0]);
        Self { word, ..self }
    }

    /// Adds this call to a running hash.
    pub(crate) fn fold(self, hash: u64) -> u64 {
        mix(mix(hash, self.word.into()), self.count)
    }

    /// The size and type, such as `14 KiB bf16`.
    pub(crate) fn amount(self) -> String {
        let code = self.word.to_le_bytes()[2];
        let Some(dtype) = DType::ALL.iter().find(|dtype| **dtype as u8 == code) else {
            return format!("{} elements", self.count);
        };
        let bytes = self.count.saturating_mul(dtype.size_bytes() as u64);
        format!("{} {dtype}", boltmesh_base::text::exact_size(bytes))
    }
}

pub(crate) fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value)
        .wrapping_add(0x2545_f491_4f6c_dd1d)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 29)
}

/// One call of one rank. It prints as `all_reduce #48113 (14 KiB bf16 sum)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The group's identity; 0 for the whole job.
    pub(crate) group: u64,
    /// From 1: among the group's collectives, or among its sends to, or receives from, one rank.
    pub(crate) number: u64,
    pub(crate) signature: Signature,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [kind, op, _, peer] = self.signature.word.to_le_bytes();
        let Some(&(kind, name)) = Kind::NAMES.iter().find(|it| it.0 as u8 == kind) else {
            return write!(f, "call #{}", self.number);
        };
        write!(f, "{name} #{}", self.number)?;
        if !matches!(kind, Kind::Barrier | Kind::Split | Kind::AllToAllSizes) {
            write!(f, " ({}", self.signature.amount())?;
            if let Some(op) = Op::ALL.iter().find(|known| **known as u8 + 1 == op) {
                write!(f, " {op}")?;
            }
            match kind {
                _ if kind.has_root() => write!(f, ", root {peer})")?,
                Kind::Send => write!(f, " to {peer})")?,
                Kind::Recv => write!(f, " from {peer})")?,
                _ => write!(f, ")")?,
            }
        }
        if self.group != 0 {
            write!(f, " of sub-group {:04x}", self.group >> 48)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: Kind, op: Option<Op>, peer: usize, count: u64) -> Record {
        let request = Request {
            kind,
            op,
            dtype: DType::BF16,
            peer: GroupRank(peer),
            count,
            input: std::ptr::null(),
            output: std::ptr::null_mut(),
            part_bytes: &[],
        };
        Record {
            group: 0,
            number: 7,
            signature: request.signature(),
        }
    }

    #[test]
    fn calls_read_well() {
        for (call, text) in [
            (
                record(Kind::AllReduce, Some(Op::Sum), 0, 7168),
                "all_reduce #7 (14 KiB bf16 sum)",
            ),
            (
                record(Kind::Broadcast, None, 2, 7169),
                "broadcast #7 (14338 B bf16, root 2)",
            ),
            (record(Kind::Recv, None, 1, 0), "recv #7 (0 B bf16 from 1)"),
            (record(Kind::Barrier, None, 0, 0), "barrier #7"),
        ] {
            assert_eq!(call.to_string(), text);
        }
    }

    #[test]
    fn a_receive_expects_what_its_send_says() {
        let wire = |kind, peer, count| record(kind, None, peer, count).signature.on_wire();
        assert_eq!(wire(Kind::Send, 1, 8), wire(Kind::Recv, 0, 8));
        assert_ne!(wire(Kind::Send, 1, 8), wire(Kind::Recv, 0, 9));
        assert_ne!(wire(Kind::Broadcast, 1, 8), wire(Kind::Broadcast, 0, 8));
    }
}
