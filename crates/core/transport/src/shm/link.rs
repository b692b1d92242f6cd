//! Two queues in one mapping, as a [`Link`].

use std::ptr::{self, NonNull};

use boltmesh_engine::link::{Arrival, Link, Payload, RawHeader};
use memmap2::MmapRaw;

use super::queue::{
    Body, CELLS, Consumer, Corrupt, PAYLOAD_BYTES, Producer, Queue, TINY_BYTES, TINY_WORDS,
};
use super::shared_slots::{SHARED_SLOT_BYTES, SHARED_SLOTS, SharedSlots};

/// A queue takes whole pages, also where they are 16 KiB.
const QUEUE_BYTES: usize = size_of::<Queue>().next_multiple_of(16 << 10);
const WAY_BYTES: usize = QUEUE_BYTES + PAYLOAD_BYTES;
/// The size of the memory that a pair shares.
pub const REGION_BYTES: usize = 2 * WAY_BYTES + SHARED_SLOTS * SHARED_SLOT_BYTES;

/// One direction's part of the mapping: a queue, then its blocks.
struct Way(NonNull<u8>);

// SAFETY: it points into the mapping that its link owns, which belongs to no thread.
unsafe impl Send for Way {}

impl Way {
    fn queue(&self) -> &Queue {
        // SAFETY: a way starts on a page and outlives no mapping; a queue is all atomics.
        unsafe { self.0.cast().as_ref() }
    }

    fn slot(&self, offset: usize) -> NonNull<u8> {
        debug_assert!(offset < PAYLOAD_BYTES);
        // SAFETY: the queue gives only offsets within the blocks.
        unsafe { self.0.add(QUEUE_BYTES + offset) }
    }
}

/// Where a payload travels.
#[derive(Clone, Copy)]
enum Location {
    Cell,
    SharedSlot(u8),
    Block,
}

pub struct ShmLink {
    outgoing: Way,
    incoming: Way,
    producer: Producer,
    consumer: Consumer,
    shared_slots: SharedSlots,
    /// By cell, the shared slot in which a message that is not yet released came.
    came_in: [Option<u8>; CELLS],
    /// The slot for tiny payloads. The peer spins on the cell, so that is written in one burst.
    tiny: [u64; TINY_WORDS],
    corrupt: bool,
    region: MmapRaw,
}

impl ShmLink {
    /// One end of a fresh region. Exactly one of the two ends is `first`.
    pub fn new(region: MmapRaw, first: bool) -> Self {
        assert!(region.len() >= REGION_BYTES);
        let way = |second: bool| {
            let start = region.as_mut_ptr();
            let start = start.wrapping_add(usize::from(second) * WAY_BYTES);
            Way(NonNull::new(start).expect("a mapping is not at address 0"))
        };
        Self {
            outgoing: way(!first),
            incoming: way(first),
            producer: Producer::default(),
            consumer: Consumer::default(),
            shared_slots: SharedSlots::new(first),
            came_in: [None; CELLS],
            tiny: [0; TINY_WORDS],
            corrupt: false,
            region,
        }
    }

    fn shared_slot(&self, shared_slot: u8) -> *mut u8 {
        let offset = 2 * WAY_BYTES + usize::from(shared_slot) * SHARED_SLOT_BYTES;
        self.region.as_mut_ptr().wrapping_add(offset)
    }

    #[inline]
    fn location(&self, len: usize) -> Location {
        match len {
            ..=TINY_BYTES => Location::Cell,
            _ => self
                .shared_slots
                .next(len)
                .map_or(Location::Block, Location::SharedSlot),
        }
    }

    /// Where the next payload is written.
    #[inline]
    fn slot(&mut self, location: Location) -> *mut u8 {
        match location {
            Location::Cell => self.tiny.as_mut_ptr().cast(),
            Location::SharedSlot(shared_slot) => self.shared_slot(shared_slot),
            Location::Block => self.outgoing.slot(self.producer.slot()).as_ptr(),
        }
    }

    #[inline]
    fn receive(&mut self, place: &mut Arrival) -> Result<bool, Corrupt> {
        let cell = self.consumer.popped as usize % CELLS;
        let Some(message) = self.consumer.pop(self.incoming.queue())? else {
            return Ok(false);
        };
        let start = match message.body {
            Body::Tiny(words) => words.as_ptr().cast(),
            Body::Slot(offset) => self.incoming.slot(offset).as_ptr().cast_const(),
            Body::SharedSlot(shared_slot) => {
                let shared_slot = self.shared_slots.arrive(shared_slot, message.len)?;
                self.came_in[cell] = Some(shared_slot);
                self.shared_slot(shared_slot).cast_const()
            }
        };
        *place = Arrival::whole(message.header, start, message.len);
        Ok(true)
    }
}

impl Link for ShmLink {
    fn reserve(&mut self, len: usize) -> Option<NonNull<u8>> {
        if self.corrupt {
            return None;
        }
        let location = self.location(len);
        let block_bytes = if matches!(location, Location::Block) {
            len
        } else {
            0
        };
        match self.producer.make_room(self.outgoing.queue(), block_bytes) {
            Ok(true) => NonNull::new(self.slot(location)),
            Ok(false) => None,
            Err(Corrupt) => {
                self.corrupt = true;
                None
            }
        }
    }

    unsafe fn send(&mut self, header: &RawHeader, payload: Payload) {
        let Payload { start, len, .. } = payload;
        let location = self.location(len);
        let slot = self.slot(location);
        if !ptr::eq(start, slot) {
            // SAFETY: the caller reserved `len` bytes here, and `start` is readable for as many.
            unsafe { ptr::copy(start, slot, len) };
        }
        let queue = self.outgoing.queue();
        match location {
            Location::Cell => self.producer.push_tiny(queue, header, len, &self.tiny),
            Location::SharedSlot(shared_slot) => {
                self.shared_slots.depart(shared_slot);
                self.producer
                    .push_shared_slot(queue, header, len, shared_slot);
            }
            Location::Block => self.producer.push_slot(queue, header, len),
        }
    }

    fn poll_into(&mut self, place: &mut Arrival) -> bool {
        !self.corrupt
            && self.receive(place).unwrap_or_else(|Corrupt| {
                self.corrupt = true;
                false
            })
    }

    fn release(&mut self) {
        if let Some(shared_slot) = self.came_in[self.consumer.released as usize % CELLS].take() {
            self.shared_slots.unload(shared_slot);
        }
        self.consumer.release(self.incoming.queue());
    }

    fn is_nearly_full(&self) -> bool {
        self.consumer.is_nearly_full()
    }

    fn flush(&mut self) {}

    fn settled(&self) -> bool {
        true
    }

    fn fault(&self) -> Option<&str> {
        self.corrupt
            .then_some("the shared memory was overwritten: it holds an impossible length")
    }
}
