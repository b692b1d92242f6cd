//! A group of ranks, and the calls that it offers.

use std::fmt;
use std::sync::Arc;

use boltmesh_engine::{CallId, Failure, GroupId, GroupRank, Kind, Request};

use crate::element::Normalise;
use crate::job::{Job, Owner};
use crate::{DType, Element, Error, ErrorKind, Op, Operation, Result, Stats};

/// More than any memory holds, and few enough that all ranks' bytes add up without overflow.
const MAX_UNEQUAL_ELEMENTS: usize = 1 << 48;

/// Some or all ranks of a job. Clones are the same group, and any thread may use it.
///
/// Every rank of a group makes the same collective calls, with the same types and lengths, in the
/// same order. Collectives that overlap on one group run in order of arrival, with one warning.
/// The job closes when its last group is dropped, or when the process exits.
#[derive(Clone)]
pub struct Group(Arc<Handle>);

struct Handle {
    owner: Arc<Owner>,
    id: GroupId,
    rank: usize,
    size: usize,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.owner.0.free(self.id);
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.size())
    }
}

impl Group {
    pub(crate) fn new(owner: Arc<Owner>, id: GroupId, rank: usize, size: usize) -> Self {
        Self(Arc::new(Handle {
            owner,
            id,
            rank,
            size,
        }))
    }

    #[inline]
    pub(crate) fn job(&self) -> &Arc<Job> {
        &self.0.owner.0
    }

    #[inline]
    pub(crate) fn id(&self) -> GroupId {
        self.0.id
    }

    /// This rank's number within the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Combines all ranks' inputs element by element, and gives every rank the result.
    pub fn all_reduce<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.typed(Operation::AllReduce(op), input, output)
    }

    /// [`Self::all_reduce`] with the result in place of the input.
    pub fn all_reduce_in_place<T: Element>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.in_place(Operation::AllReduce(op), data)
    }

    /// Gives every rank all inputs, side by side in rank order.
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.typed(Operation::AllGather, input, output)
    }

    /// Combines all ranks' inputs, and gives rank `r` the `r`-th equal part of the result.
    pub fn reduce_scatter<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        self.typed(Operation::ReduceScatter(op), input, output)
    }

    /// Gives every rank the root's data.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.in_place(Operation::Broadcast { root }, data)
    }

    /// [`Self::all_reduce`] for the root alone. Other ranks' `output` is ignored.
    pub fn reduce<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.typed(Operation::Reduce { op, root }, input, output)
    }

    /// [`Self::all_gather`] for the root alone. Other ranks' `output` is ignored.
    pub fn gather<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.typed(Operation::Gather { root }, input, output)
    }

    /// Gives rank `r` the `r`-th equal part of the root's input. Other ranks' `input` is ignored.
    pub fn scatter<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.typed(Operation::Scatter { root }, input, output)
    }

    /// Gives rank `r` the `r`-th equal part of every rank's input, side by side in rank order.
    pub fn all_to_all<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.typed(Operation::AllToAll, input, output)
    }

    /// [`Self::all_to_all`] with unequal parts: `send_counts[r]` elements go to rank `r`, and
    /// `recv_counts[r]` come from it. Parts lie side by side in rank order.
    pub fn all_to_all_v<T: Element>(
        &self,
        input: &[T],
        send_counts: &[usize],
        output: &mut [T],
        recv_counts: &[usize],
    ) -> Result<()> {
        self.check_counts(send_counts, Some(input.len()))?;
        self.check_counts(recv_counts, Some(output.len()))?;
        let (input, len, output) = (input.as_ptr().cast(), output.len(), output.as_mut_ptr());
        // SAFETY: the counts add up to the buffers' lengths.
        unsafe {
            let _valid = Normalise::new(output, len);
            self.call_all_to_all_v(T::DTYPE, (input, send_counts), (output.cast(), recv_counts))
        }
    }

    /// [`Self::all_to_all_v`] on untyped memory of any alignment. The buffers may overlap.
    ///
    /// # Safety
    /// As for [`Self::call`]: each buffer holds the sum of the counts that come with it.
    pub unsafe fn call_all_to_all_v(
        &self,
        dtype: DType,
        input: (*const u8, &[usize]),
        output: (*mut u8, &[usize]),
    ) -> Result<()> {
        // SAFETY: the caller gives the buffers, and the copy lives until the call ends.
        unsafe {
            self.unequal_parts(dtype, input, output, |request, _copy| {
                self.job().run(self.0.id, request).map(drop)
            })
        }
    }

    /// Returns the sum of one count for each rank, which must be `len` if that is known.
    pub(crate) fn check_counts(&self, counts: &[usize], len: Option<usize>) -> Result<usize> {
        let sum = (counts.iter()).try_fold(0, |sum: usize, &count| sum.checked_add(count));
        let fits = |&sum: &usize| len.map_or(sum <= MAX_UNEQUAL_ELEMENTS, |len| sum == len);
        let sum = sum.filter(|sum| counts.len() == self.size() && fits(sum));
        sum.ok_or_else(|| {
            let buffer = len.map_or("any buffer".into(), |len| format!("{len} elements"));
            Error::usage(
                format!("all_to_all_v was given the counts {counts:?}, which do not fit {buffer}"),
                "give one count for each rank, adding up to the buffer's length",
            )
        })
    }

    /// Agrees on the parts of an unequal all-to-all, and hands on a request that fits the buffers.
    /// If they overlap, it points into a copy of the input, which comes with it.
    ///
    /// # Safety
    /// As for [`Self::call_all_to_all_v`].
    pub(crate) unsafe fn unequal_parts<R>(
        &self,
        dtype: DType,
        (input, send_counts): (*const u8, &[usize]),
        (output, recv_counts): (*mut u8, &[usize]),
        then: impl FnOnce(&Request<'_>, Option<Vec<u8>>) -> Result<R>,
    ) -> Result<R> {
        let (size, element_bytes) = (self.size(), dtype.size_bytes());
        let input_bytes = self.check_counts(send_counts, None)? * element_bytes;
        let output_bytes = self.check_counts(recv_counts, None)? * element_bytes;
        if input_bytes > 0 && input.is_null() || output_bytes > 0 && output.is_null() {
            let cause = "all_to_all_v was given a null buffer".into();
            return Err(Error::usage(cause, "pass buffers that hold the elements"));
        }
        let (from, to) = (input.addr(), output.addr());
        let overlaps = from.max(to) < (from + input_bytes).min(to + output_bytes);
        // SAFETY: the input is that long.
        let copy =
            overlaps.then(|| unsafe { std::slice::from_raw_parts(input, input_bytes) }.to_vec());
        // Ranks that forward need everybody's counts.
        let own = send_counts.iter().chain(recv_counts);
        let own: Vec<_> = own.map(|&count| count as u64).collect();
        let (_, all) = self.agree(Kind::AllToAllSizes, &own)?;
        let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
        let mut part_bytes = Vec::with_capacity(size * size);
        for (from, to) in pairs {
            let (sent, awaited) = (all[2 * size * from + to], all[2 * size * to + size + from]);
            if sent != awaited {
                let [from, to] =
                    [from, to].map(|at| self.job().lock().world_rank(self.0.id, GroupRank(at)));
                return Err(self.job().fail(Failure::new(
                    ErrorKind::OutOfStep,
                    Some(from),
                    format!("rank {from} is out of step: in all_to_all_v it sends {sent} elements to rank {to}, which expects {awaited}"),
                    "make each rank's receive counts match the others' send counts",
                )));
            }
            part_bytes.push(sent * element_bytes as u64);
        }
        let request = Request {
            kind: Kind::AllToAllV,
            op: None,
            dtype,
            peer: GroupRank(0),
            count: part_bytes.iter().sum::<u64>() / element_bytes as u64,
            input: copy.as_ref().map_or(input, Vec::as_ptr),
            output,
            part_bytes: &part_bytes,
        };
        then(&request, copy)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.in_place::<u8>(Operation::Barrier, &mut [])
    }

    /// Sends to one rank, which may be this one, and whose [`Self::recv`] has the same type and
    /// length. It returns once the data is copied, unless that would leave more than 2 MiB
    /// unreceived by that rank, counting 256 bytes extra a message; then it may wait for the receiver.
    pub fn send<T: Element>(&self, data: &[T], to: usize) -> Result<()> {
        self.typed(Operation::Send { to }, data, &mut [])
    }

    /// Receives the next [`Self::send`] of one rank to this one.
    pub fn recv<T: Element>(&self, data: &mut [T], from: usize) -> Result<()> {
        self.in_place(Operation::Recv { from }, data)
    }

    /// Makes a group of the ranks that give the same `color`, numbered by `key` and then by their
    /// present rank. A rank that gives `None` gets `None`. It needs nothing more of the device.
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        let own = [color.map_or(u64::MAX, u64::from), key as u64];
        let (call, all) = self.agree(Kind::Split, &own)?;
        let Some(color) = color else {
            return Ok(None);
        };
        let alike = (0..self.size()).filter(|at| all[2 * at] == own[0]);
        let mut members: Vec<_> = alike.map(GroupRank).collect();
        members.sort_by_key(|at| all[2 * at.0 + 1] as i32);
        let rank = members.iter().position(|member| member.0 == self.rank());
        let rank = rank.expect("a rank has its own colour");
        let id = self.job().lock().split(self.0.id, call, color, &members);
        let owner = self.0.owner.clone();
        Ok(Some(Self::new(owner, id, rank, members.len())))
    }

    /// Makes any call on untyped memory of any alignment. The buffers may overlap.
    ///
    /// `count` is the elements in one rank's part for the gathers, the scatters and all-to-all, and
    /// in the whole buffer otherwise. A buffer that this rank does not use may be null.
    ///
    /// # Safety
    /// `input` is readable, and `output` writable, for the lengths that the typed method would take,
    /// and nothing else uses them meanwhile.
    #[inline(always)]
    pub unsafe fn call(
        &self,
        operation: Operation,
        dtype: DType,
        count: usize,
        input: *const u8,
        output: *mut u8,
    ) -> Result<()> {
        // SAFETY: the caller gives the buffers; `request` checks the rest.
        unsafe {
            let (request, _copy) = self.request(operation, (dtype, count), (input, output))?;
            self.job().run(self.0.id, &request).map(drop)
        }
    }

    /// Checks a call. If its input has to be copied, the request points into the copy.
    ///
    /// # Safety
    /// As for [`Self::call`].
    #[inline(always)]
    pub(crate) unsafe fn request(
        &self,
        operation: Operation,
        elements: (DType, usize),
        buffers: (*const u8, *mut u8),
    ) -> Result<(Request<'static>, Option<Vec<u8>>)> {
        let place = (self.rank(), self.size());
        let (mut request, to_copy) = operation.request(place, elements, buffers)?;
        let copy = to_copy.map(|bytes| {
            // SAFETY: the input is that long.
            let copy = unsafe { std::slice::from_raw_parts(request.input, bytes) }.to_vec();
            request.input = copy.as_ptr();
            copy
        });
        Ok((request, copy))
    }

    fn typed<T: Element>(&self, operation: Operation, input: &[T], output: &mut [T]) -> Result<()> {
        let count = operation.count((self.rank(), self.size()), input.len(), output.len())?;
        let (input, len, output) = (input.as_ptr().cast(), output.len(), output.as_mut_ptr());
        // SAFETY: the lengths were just checked.
        unsafe {
            let _valid = Normalise::new(output, len);
            self.call(operation, T::DTYPE, count, input, output.cast())
        }
    }

    fn in_place<T: Element>(&self, operation: Operation, data: &mut [T]) -> Result<()> {
        let (count, start) = (data.len(), data.as_mut_ptr());
        // SAFETY: these operations read and write at most one part.
        unsafe {
            let _valid = Normalise::new(start, count);
            self.call(operation, T::DTYPE, count, start.cast(), start.cast())
        }
    }

    /// An all-gather under another name, so that it cannot be mistaken for a caller's own.
    fn agree(&self, kind: Kind, own: &[u64]) -> Result<(CallId, Vec<u64>)> {
        let mut all = vec![0; own.len() * self.size()];
        let request = Request {
            kind,
            op: None,
            dtype: DType::U64,
            peer: GroupRank(0),
            count: own.len() as u64,
            input: own.as_ptr().cast(),
            output: all.as_mut_ptr().cast(),
            part_bytes: &[],
        };
        // SAFETY: the buffers are those of an all-gather.
        let call = unsafe { self.job().run(self.0.id, &request) }?;
        Ok((call, all))
    }

    /// What this rank has done so far, in all the job's groups. A forked child has done nothing.
    pub fn stats(&self) -> Stats {
        self.job().stats()
    }

    /// Leaves the job, with all its groups. What this rank has sent is still delivered, and calls
    /// under way fail. It is no barrier, may be called again, and takes at most about 5 s
    /// at the default time-out. Where ranks talk through rank 0, that rank goes on passing their
    /// messages, and its process waits at exit until they have ended.
    ///
    /// It returns the job's failure, if there has been one. Exiting closes too, as do SIGTERM,
    /// SIGINT and SIGHUP if the program has no handler. In a forked child it does nothing.
    pub fn close(&self) -> Result<()> {
        self.job().close()
    }

    /// Fails the job on every rank, blaming this one, and returns the job's failure. The reason is
    /// cut at 4 KiB.
    pub fn abort(&self, reason: &str) -> Error {
        self.job().abort(reason)
    }

    /// Flushes, and tells the other ranks whether this program is ending. Calls still work.
    #[doc(hidden)]
    pub fn set_finishing(&self, finishing: bool) {
        self.job().set_finishing(finishing);
    }

    /// Has `hook` called, on a thread of its own, when the job fails.
    #[doc(hidden)]
    pub fn on_failure(&self, hook: impl FnOnce(Error) + Send + 'static) {
        self.job().on_failure(Box::new(hook));
    }
}
