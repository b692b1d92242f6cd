//! The send memory that all cables of a rank share, so that a payload is copied once for all peers.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::{io, ptr};

use boltmesh_engine::link::{MAX_MESSAGE_BYTES, Payload};

use super::wire::{
    INLINE_BYTES, SMALL_BYTES, STRIDE, TRAILER_BYTES, has_sentinel, padded_bytes, scramble,
};
use super::{FRAME_BYTES, MAX_DEPTH, Memory};

/// The room that a slot has for trailers, in front of its payload.
const TRAILERS_ROOM: usize = INLINE_BYTES;

/// The size of a slot in each class: small, then large. The extra frame holds trailers and a sentinel.
const SLOT_BYTES: [usize; 2] = [FRAME_BYTES + SMALL_BYTES, FRAME_BYTES + MAX_MESSAGE_BYTES];

// With an odd number of frames, every fourth slot starts on a page, where a region may end.
const _: () = assert!((SLOT_BYTES[0] & SLOT_BYTES[1] & FRAME_BYTES) != 0);

/// The class of slot that a payload needs.
pub(super) fn class_of(len: usize) -> usize {
    usize::from(len > SMALL_BYTES)
}

/// A payload in the pool.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    index: usize,
    /// The end of the payload's last frame.
    pub end: *mut u8,
    pub len: usize,
    /// Follows the payload, if that [`has_sentinel`].
    pub sentinel: u64,
}

impl Slot {
    /// The payload's first byte.
    pub fn payload(&self) -> *mut u8 {
        self.end.wrapping_sub(padded_bytes(self.len))
    }
}

/// Counted slots for outgoing payloads.
///
/// There are enough for every cable to hold its full share at once, so a slow or lost peer cannot
/// starve the others. The slot freed last is used next, which keeps the working set in cache.
pub struct SendPool {
    memory: Arc<Memory>,
    /// By class, the most slots that one cable may hold.
    share: [usize; 2],
    small_slots: usize,
    cables: usize,
    state: UnsafeCell<State>,
}

// SAFETY: only cables touch the state, and those of one pool are used by one thread at a time.
unsafe impl Sync for SendPool {}
// SAFETY: its pointers lead into the memory, which it keeps alive and which belongs to no thread.
unsafe impl Send for SendPool {}

struct State {
    cables_joined: usize,
    holders: Vec<u32>,
    free: [Vec<usize>; 2],
    /// By class, the slot that `reserve` shows and the next new payload takes.
    staged: [usize; 2],
    /// The latest payload and its id, if it goes to another peer too.
    latest: Option<(u64, Slot)>,
    next_sentinel: u64,
    /// Whether a slot was written after the last barrier.
    is_dirty: bool,
}

impl SendPool {
    /// Makes a pool for `cables` cables of the given depth. `seed` should be random.
    pub fn new(cables: usize, depth: usize, seed: u64) -> io::Result<Arc<Self>> {
        let depth = depth.clamp(1, MAX_DEPTH);
        let share = [(8 * depth).min(128), depth + 2];
        // One more of each class is staged.
        let [small, large] = share.map(|slots| cables * slots + 1);
        let memory = Memory::new(small * SLOT_BYTES[0] + large * SLOT_BYTES[1])?;
        Ok(Arc::new(Self {
            memory: Arc::new(memory),
            share,
            small_slots: small,
            cables,
            state: UnsafeCell::new(State {
                cables_joined: 0,
                holders: vec![0; small + large],
                free: [1..small, small + 1..small + large].map(|slots| slots.rev().collect()),
                staged: [0, small],
                latest: None,
                next_sentinel: scramble(!seed),
                is_dirty: false,
            }),
        }))
    }

    /// The memory, which every device must have registered.
    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// Whether a slot starts this far into the memory, so that no unit crosses the place.
    pub(crate) fn is_boundary(&self, offset: usize) -> bool {
        match offset.checked_sub(self.small_slots * SLOT_BYTES[0]) {
            Some(offset) => offset.is_multiple_of(SLOT_BYTES[1]),
            None => offset.is_multiple_of(SLOT_BYTES[0]),
        }
    }

    /// The room that a packed message has in front, for a trailer of each cable; `None` if a slot has too little.
    pub(super) fn trailers_bytes(&self) -> Option<usize> {
        Some(self.cables * TRAILER_BYTES).filter(|&bytes| bytes <= TRAILERS_ROOM)
    }

    #[inline]
    fn with_state<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: one thread at a time is here, and no `act` comes here again.
        act(unsafe { &mut *self.state.get() })
    }

    /// Admits one more cable, and returns how many came before it, and its share of each class.
    pub(super) fn join(&self) -> Result<(usize, [usize; 2]), String> {
        self.with_state(|state| {
            if state.cables_joined == self.cables {
                return Err("the send pool was made for fewer cables".into());
            }
            state.cables_joined += 1;
            Ok((state.cables_joined - 1, self.share))
        })
    }

    /// Where the next payload of this length will lie.
    #[inline]
    pub(super) fn stage(&self, len: usize) -> *mut u8 {
        self.with_state(|state| self.staged(state, len).payload())
    }

    #[inline]
    fn staged(&self, state: &State, len: usize) -> Slot {
        let index = state.staged[class_of(len)];
        let small = index.min(self.small_slots);
        let start = small * SLOT_BYTES[0] + (index - small) * SLOT_BYTES[1];
        let end = start + (TRAILERS_ROOM + padded_bytes(len)).next_multiple_of(FRAME_BYTES);
        Slot {
            index,
            end: self.memory.start().wrapping_add(end),
            len,
            sentinel: state.next_sentinel,
        }
    }

    /// Holds a slot with the payload in it, copying only if it is not there yet.
    ///
    /// # Safety
    /// The payload is readable and no larger than the largest message.
    #[inline]
    pub(super) unsafe fn hold(&self, payload: Payload) -> Slot {
        self.with_state(|state| {
            let slot = match state.latest {
                Some((id, slot)) if (id, slot.len) == (payload.id, payload.len) => slot,
                // SAFETY: passed on to the caller.
                _ => unsafe { self.fill(state, payload) },
            };
            state.holders[slot.index] += 1;
            state.latest = payload.more.then_some((payload.id, slot));
            state.is_dirty = true;
            slot
        })
    }

    #[inline]
    unsafe fn fill(&self, state: &mut State, payload: Payload) -> Slot {
        let (slot, class) = (self.staged(state, payload.len), class_of(payload.len));
        // SAFETY: nobody holds the staged slot, and it is large enough for its class.
        unsafe {
            if payload.len > 0 && slot.payload().cast_const() != payload.start {
                ptr::copy(payload.start, slot.payload(), payload.len);
            }
            if has_sentinel(payload.len) {
                slot.end.cast::<u64>().sub(1).write(slot.sentinel);
            }
        }
        state.next_sentinel = state.next_sentinel.wrapping_add(STRIDE);
        state.staged[class] = (state.free[class].pop()).expect("each cable keeps to its share");
        slot
    }

    /// Whether the device needs a barrier before it reads a slot. The caller sees to that.
    #[inline]
    pub(super) fn take_dirty(&self) -> bool {
        self.with_state(|state| std::mem::take(&mut state.is_dirty))
    }

    #[inline]
    pub(super) fn let_go(&self, slot: Slot) {
        self.with_state(|state| {
            state.holders[slot.index] -= 1;
            if state.holders[slot.index] == 0 {
                state.free[class_of(slot.len)].push(slot.index);
            }
        });
    }
}
