//! The operations by name, and what each asks of its buffers.

use boltmesh_engine::{GroupRank, Kind, Request};

use crate::{DType, Error, Op, Result};

/// What [`crate::Group::call`] does. Each is the method of the same name; ranks are the group's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the methods of `Group` describe them")]
pub enum Operation {
    AllReduce(Op),
    AllGather,
    ReduceScatter(Op),
    Broadcast { root: usize },
    Reduce { op: Op, root: usize },
    Gather { root: usize },
    Scatter { root: usize },
    AllToAll,
    Barrier,
    Send { to: usize },
    Recv { from: usize },
}

/// How many parts of `count` elements a rank reads and writes.
#[derive(Clone, Copy)]
struct Parts {
    input: usize,
    output: usize,
}

impl Operation {
    #[inline]
    fn split(self) -> (Kind, Option<Op>, usize) {
        match self {
            Self::AllReduce(op) => (Kind::AllReduce, Some(op), 0),
            Self::AllGather => (Kind::AllGather, None, 0),
            Self::ReduceScatter(op) => (Kind::ReduceScatter, Some(op), 0),
            Self::Broadcast { root } => (Kind::Broadcast, None, root),
            Self::Reduce { op, root } => (Kind::Reduce, Some(op), root),
            Self::Gather { root } => (Kind::Gather, None, root),
            Self::Scatter { root } => (Kind::Scatter, None, root),
            Self::AllToAll => (Kind::AllToAll, None, 0),
            Self::Barrier => (Kind::Barrier, None, 0),
            Self::Send { to } => (Kind::Send, None, to),
            Self::Recv { from } => (Kind::Recv, None, from),
        }
    }

    #[inline]
    fn parts(self, rank: usize, size: usize) -> Parts {
        let on = |root, parts| if rank == root { parts } else { 0 };
        let (input, output) = match self {
            Self::AllReduce(_) => (1, 1),
            Self::AllGather => (1, size),
            Self::ReduceScatter(_) => (size, 1),
            Self::Broadcast { root } => (on(root, 1), 1),
            Self::Reduce { root, .. } => (1, on(root, 1)),
            Self::Gather { root } => (1, on(root, size)),
            Self::Scatter { root } => (on(root, size), 1),
            Self::AllToAll => (size, size),
            Self::Barrier => (0, 0),
            Self::Send { .. } => (1, 0),
            Self::Recv { .. } => (0, 1),
        };
        Parts { input, output }
    }

    /// The elements in a part, given those in the two buffers. A buffer that is not used is ignored.
    #[inline]
    pub(crate) fn count(
        self,
        (rank, size): (usize, usize),
        input: usize,
        output: usize,
    ) -> Result<usize> {
        let parts = self.parts(rank, size);
        let count = input.checked_div(parts.input);
        let count = count.or(output.checked_div(parts.output)).unwrap_or(0);
        let fits = |parts: usize, len| parts == 0 || parts.checked_mul(count) == Some(len);
        if fits(parts.input, input) && fits(parts.output, output) {
            return Ok(count);
        }
        Err(Error::usage(
            format!("{self:?} on {size} ranks cannot turn {input} elements into {output}"),
            &format!(
                "give an input of {} and an output of {} equal parts",
                parts.input, parts.output
            ),
        ))
    }

    /// Checks a call's arguments. With the request comes the length of its input, if that must be
    /// copied because it overlaps the output in a way that the programs do not allow for.
    #[inline(always)]
    pub(crate) fn request(
        self,
        (rank, size): (usize, usize),
        (dtype, count): (DType, usize),
        (input, output): (*const u8, *mut u8),
    ) -> Result<(Request<'static>, Option<usize>)> {
        let (kind, op, peer) = self.split();
        if peer >= size {
            let cause = format!("{self:?} names rank {peer}, but the group has {size} ranks");
            return Err(Error::usage(cause, "number ranks from 0, within the group"));
        }
        let (dtype, count) = match self {
            Self::Barrier => (DType::U8, 0),
            _ => (dtype, count),
        };
        let whole = count.checked_mul(dtype.size_bytes() * size);
        if whole.is_none_or(|bytes| bytes > isize::MAX as usize) {
            let cause = format!("{self:?} of {count} elements is larger than any buffer");
            return Err(Error::usage(cause, "pass the count in elements"));
        }
        let (part, parts) = (count * dtype.size_bytes(), self.parts(rank, size));
        let (input_bytes, output_bytes) = (parts.input * part, parts.output * part);
        if input_bytes > 0 && input.is_null() || output_bytes > 0 && output.is_null() {
            let cause = format!("{self:?} of {count} elements was given a null buffer");
            return Err(Error::usage(cause, "pass buffers that hold the elements"));
        }
        let (from, to) = (input.addr(), output.addr());
        let in_place = match self {
            Self::AllGather | Self::Gather { .. } => from == to.wrapping_add(rank * part),
            Self::ReduceScatter(_) | Self::Scatter { .. } => to == from.wrapping_add(rank * part),
            Self::AllToAll => false,
            _ => from == to,
        };
        let overlaps = from.max(to) < (from + input_bytes).min(to + output_bytes);
        let request = Request {
            kind,
            op,
            dtype,
            peer: GroupRank(peer),
            count: count as u64,
            input,
            output,
            part_bytes: &[],
        };
        Ok((request, (overlaps && !in_place).then_some(input_bytes)))
    }
}
