//! Operations made by `MPI_Op_create`.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use boltmesh::{DType, Group, Op, Operation};

use crate::failure::{Result, refuse};
use crate::handles::{Datatype, Handle};
use crate::probe::{self, Identity, KNOWN};
use crate::process;

/// `MPI_User_function`: sets `right[i]` to `left[i] op right[i]`.
pub(crate) type Function = unsafe extern "C" fn(
    left: *mut c_void,
    right: *mut c_void,
    count: *mut c_int,
    datatype: *mut Handle,
);

/// How much of each rank's input is gathered at a time, for a callback that we have to call.
const CHUNK_BYTES: usize = 256 << 10;
/// Handles leave the top four bits free.
const INDEX_SHIFT: u32 = usize::BITS - 4;

pub(crate) struct Callback {
    function: Function,
    commutes: bool,
    /// For each datatype met so far, an index into [`KNOWN`], or past its end. A callback is told
    /// the datatype, so it may well be another operation on each.
    identities: Mutex<HashMap<Handle, usize>>,
    /// The newest entry of `identities`, packed into a word. MLX uses each callback with one type.
    latest: AtomicUsize,
}

impl Callback {
    pub fn new(function: Function, commutes: bool) -> Self {
        Self {
            function,
            commutes,
            identities: Mutex::default(),
            latest: AtomicUsize::new(0),
        }
    }

    /// The reduction of ours that does this callback's work on `datatype`, if there is one.
    #[inline]
    pub fn recognise(&self, handle: Handle, datatype: Datatype) -> Option<(DType, Op)> {
        let latest = self.latest.load(Relaxed);
        let index = if latest & ((1 << INDEX_SHIFT) - 1) == handle.0 {
            latest >> INDEX_SHIFT
        } else {
            self.index_of(handle, datatype)
        };
        KNOWN.get(index).copied()
    }

    #[cold]
    fn index_of(&self, handle: Handle, datatype: Datatype) -> usize {
        // The lock is not held over the probe, where a Python callback waits for the GIL.
        let stored = self.identities().get(&handle).copied();
        let index = stored.unwrap_or_else(|| self.probe(handle, datatype));
        self.identities().insert(handle, index);
        self.latest.store(index << INDEX_SHIFT | handle.0, Relaxed);
        index
    }

    fn identities(&self) -> MutexGuard<'_, HashMap<Handle, usize>> {
        self.identities
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// This waits for the first use, since only the datatype says how much memory a call touches.
    fn probe(&self, handle: Handle, datatype: Datatype) -> usize {
        let like_mlx = matches!(
            (datatype.element, datatype.elements),
            (DType::U8, 2) | (DType::Complex64, 1)
        );
        if !(like_mlx && self.commutes) {
            return KNOWN.len();
        }
        let size_bytes = datatype.size_bytes();
        // SAFETY: the probe passes two aligned buffers of `count` items of `size_bytes` each.
        let call = |left, right, count| unsafe { self.call(left, right, count, handle) };
        match probe::identify(size_bytes, &call) {
            Identity::Known(index) => return index,
            Identity::Close(dtype, op) => {
                let message = format!(
                    "a reduction callback is close to the {op} of {dtype}, but differs on some \
                     values; it is called as given, which is slower"
                );
                process::say("warning", &message);
            }
            Identity::Unknown => {}
        }
        KNOWN.len()
    }

    /// Reduces by gathering every rank's input, and folding it from the left in rank order.
    ///
    /// # Safety
    ///
    /// `input` is readable and `output` writable for `count` items of `size_bytes`, which is the
    /// size of `datatype`. They are the same buffer, or do not overlap.
    #[inline(never)]
    pub unsafe fn all_reduce(
        &self,
        group: &Group,
        (datatype, size_bytes): (Handle, usize),
        count: usize,
        input: *const u8,
        output: *mut u8,
    ) -> Result<()> {
        agree(group, count, size_bytes)?;
        if size_bytes == 0 {
            return Ok(());
        }
        let step = (CHUNK_BYTES / size_bytes).max(1);
        let storage_bytes = step.min(count) * size_bytes * group.size();
        // As aligned as anything that C's `malloc` returns.
        let mut storage = vec![0u128; storage_bytes.div_ceil(size_of::<u128>())];
        let gathered = storage.as_mut_ptr().cast::<u8>();
        for first in (0..count).step_by(step) {
            let items = step.min(count - first);
            let (offset, bytes) = (first * size_bytes, items * size_bytes);
            // SAFETY: the chunk lies within the caller's buffers, and `gathered` has room for
            // every rank's.
            unsafe {
                group.call(
                    Operation::AllGather,
                    DType::U8,
                    bytes,
                    input.add(offset),
                    gathered,
                )?;
                let mut folded = gathered;
                for _ in 1..group.size() {
                    self.call(folded, folded.add(bytes), items, datatype);
                    folded = folded.add(bytes);
                }
                output.add(offset).copy_from_nonoverlapping(folded, bytes);
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `left` and `right` each hold `count` items of `datatype`, and `count` fits a C `int`.
    unsafe fn call(&self, left: *mut u8, right: *mut u8, count: usize, mut datatype: Handle) {
        let mut count = count as c_int;
        // SAFETY: these are the terms on which MPI calls the function.
        unsafe { (self.function)(left.cast(), right.cast(), &mut count, &mut datatype) }
    }
}

/// Checks that all ranks reduce the same amount, which equal chunks alone would not show.
fn agree(group: &Group, count: usize, size_bytes: usize) -> Result<()> {
    let ours = [count as u64, size_bytes as u64];
    let mut all = vec![0; ours.len() * group.size()];
    group.all_gather(&ours, &mut all)?;
    match all
        .chunks(ours.len())
        .enumerate()
        .find(|(_, theirs)| *theirs != &all[..2])
    {
        None => Ok(()),
        Some((rank, theirs)) => refuse!(
            "rank {rank} of the group reduces {} items of {} bytes, but rank 0 reduces {} of {}",
            theirs[0], theirs[1], all[0], all[1];
            "pass the same count and datatype on every rank"
        ),
    }
}
