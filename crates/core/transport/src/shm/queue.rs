//! One direction of a link: a queue with one producer and one consumer.
//!
//! Each message has a cell in a ring. A tiny payload rides in its cell; any other goes in one of
//! the pair's [shared slots](super::shared_slots), or else in one of a few blocks. The producer
//! fills a block from the front, then takes the lowest block whose messages are all released. A
//! consumer that keeps up thus keeps the traffic in the first two blocks, which stay in cache, and
//! the others are never touched.
//!
//! Two release stores order everything: a cell's sequence number publishes its message, and the count of
//! released messages returns cells and slots. Check any change under loom:
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test -p boltmesh-transport --lib --target-dir target/loom shm::model
//! ```

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, AtomicU64};

use boltmesh_engine::link::{MAX_MESSAGE_BYTES, RawHeader};

use crate::prefetch_for_write;

pub const CELLS: usize = if cfg!(loom) { 2 } else { 256 };
const BLOCKS: usize = if cfg!(loom) { 2 } else { 8 };
const BLOCK_BYTES: usize = MAX_MESSAGE_BYTES;
/// The cache line of Apple's cores, and the pair of lines that x86 fetches together.
const LINE_BYTES: usize = 128;

/// The size of the memory that slots' offsets refer to.
pub const PAYLOAD_BYTES: usize = BLOCKS * BLOCK_BYTES;
pub const TINY_WORDS: usize = 10;
/// The longest payload that rides in its cell. The first 16 bytes share 64 with the sequence number.
pub const TINY_BYTES: usize = TINY_WORDS * 8;

const IN_SHARED_SLOT: u64 = 1 << 62;

#[derive(Default)]
#[repr(C, align(128))]
struct Cell {
    /// The low bits of the count of messages sent, this one included.
    sequence: AtomicU32,
    len: AtomicU32,
    header: [AtomicU64; 5],
    /// A tiny payload; or the offset of the slot; or [`IN_SHARED_SLOT`] and the shared slot's number.
    body: [AtomicU64; TINY_WORDS],
}

#[derive(Default)]
#[repr(C, align(128))]
struct Cursor(AtomicU64);

/// What the two ends share, apart from the blocks. All zeros is an empty queue.
#[repr(C)]
pub struct Queue {
    released: Cursor,
    cells: [Cell; CELLS],
}

#[cfg(not(loom))]
const _: () = assert!(size_of::<Cell>() == LINE_BYTES);

impl Queue {
    #[cfg(test)]
    pub fn new() -> Self {
        Self {
            released: Cursor::default(),
            cells: std::array::from_fn(|_| Cell::default()),
        }
    }

    fn cell(&self, message: u64) -> &Cell {
        &self.cells[message as usize % CELLS]
    }
}

/// The shared memory holds a value that the other end cannot have written.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The sending end.
#[derive(Default)]
pub struct Producer {
    sent: u64,
    /// The consumer's cursor when it was last read.
    released: u64,
    block: usize,
    used_bytes: usize,
    /// For each block, how many messages must be released before it is free.
    busy_until: [u64; BLOCKS],
}

impl Producer {
    /// Whether a message of `len` bytes can be pushed. Unless it is tiny, it goes at [`Self::slot`].
    #[inline]
    pub fn make_room(&mut self, queue: &Queue, len: usize) -> Result<bool, Corrupt> {
        if self.has_cell() && self.fits_block(len) {
            return Ok(true);
        }
        self.reclaim(queue, len)
    }

    fn has_cell(&self) -> bool {
        self.sent - self.released < CELLS as u64
    }

    fn fits_block(&self, len: usize) -> bool {
        len <= TINY_BYTES || len <= BLOCK_BYTES - self.used_bytes
    }

    #[cold]
    fn reclaim(&mut self, queue: &Queue, len: usize) -> Result<bool, Corrupt> {
        let released = queue.released.0.load(Acquire);
        if !(self.released..=self.sent).contains(&released) {
            return Err(Corrupt);
        }
        self.released = released;
        if !self.fits_block(len)
            && let Some(free) = self.busy_until.iter().position(|&n| n <= released)
        {
            self.block = free;
            self.used_bytes = 0;
        }
        Ok(self.has_cell() && self.fits_block(len))
    }

    /// The offset of the next slot.
    #[inline]
    pub fn slot(&self) -> usize {
        self.block * BLOCK_BYTES + self.used_bytes
    }

    /// Publishes a message for which there is room, with its payload in `words`.
    #[inline]
    pub fn push_tiny(
        &mut self,
        queue: &Queue,
        header: &RawHeader,
        len: usize,
        words: &[u64; TINY_WORDS],
    ) {
        let body = &queue.cell(self.sent).body;
        // Two fixed lengths, so that neither loop becomes a branch between stores.
        if len > 16 {
            store(&body[2..], &words[2..]);
        }
        store(&body[..2], &words[..2]);
        self.publish(queue, header, len);
    }

    /// Publishes a message for which there is room, with its payload in the slot.
    #[inline]
    pub fn push_slot(&mut self, queue: &Queue, header: &RawHeader, len: usize) {
        queue.cell(self.sent).body[0].store(self.slot() as u64, Relaxed);
        self.publish(queue, header, len);
        self.used_bytes += len.next_multiple_of(LINE_BYTES);
        self.busy_until[self.block] = self.sent;
    }

    /// Publishes a message for which there is a cell, with its payload in a shared slot.
    #[inline]
    pub fn push_shared_slot(
        &mut self,
        queue: &Queue,
        header: &RawHeader,
        len: usize,
        shared_slot: u8,
    ) {
        queue.cell(self.sent).body[0].store(IN_SHARED_SLOT, Relaxed);
        queue.cell(self.sent).body[1].store(shared_slot.into(), Relaxed);
        self.publish(queue, header, len);
    }

    #[inline]
    fn publish(&mut self, queue: &Queue, header: &RawHeader, len: usize) {
        let cell = queue.cell(self.sent);
        self.sent += 1;
        store(&cell.header, header);
        cell.len.store(len as u32, Relaxed);
        cell.sequence.store(self.sent as u32, Release);
        // The next cell is in the consumer's cache, from the last time round.
        prefetch_for_write(queue.cell(self.sent));
    }
}

#[inline]
fn store(shared: &[AtomicU64], words: &[u64]) {
    for (shared, &word) in shared.iter().zip(words) {
        shared.store(word, Relaxed);
    }
}

/// Where a received payload lies.
pub enum Body<'q> {
    Tiny(&'q [AtomicU64; TINY_WORDS]),
    /// At this offset; it ends within [`PAYLOAD_BYTES`].
    Slot(usize),
    /// In the shared slot of this number, which is not yet checked.
    SharedSlot(u64),
}

pub struct Message<'q> {
    pub header: RawHeader,
    pub len: usize,
    pub body: Body<'q>,
}

/// The receiving end.
#[derive(Default)]
pub struct Consumer {
    pub popped: u64,
    pub released: u64,
    /// As in the producer, for the messages popped so far.
    busy_until: [u64; BLOCKS],
}

impl Consumer {
    #[inline]
    pub fn pop<'q>(&mut self, queue: &'q Queue) -> Result<Option<Message<'q>>, Corrupt> {
        let cell = queue.cell(self.popped);
        let count = self.popped + 1;
        if cell.sequence.load(Acquire) != count as u32 {
            return Ok(None);
        }
        let len = cell.len.load(Relaxed) as usize;
        let body = if len <= TINY_BYTES {
            Body::Tiny(&cell.body)
        } else if cell.body[0].load(Relaxed) == IN_SHARED_SLOT {
            Body::SharedSlot(cell.body[1].load(Relaxed))
        } else {
            let offset = cell.body[0].load(Relaxed) as usize;
            if offset >= PAYLOAD_BYTES
                || !offset.is_multiple_of(LINE_BYTES)
                || len > BLOCK_BYTES - offset % BLOCK_BYTES
            {
                return Err(Corrupt);
            }
            self.busy_until[offset / BLOCK_BYTES] = count;
            Body::Slot(offset)
        };
        self.popped = count;
        let header = std::array::from_fn(|i| cell.header[i].load(Relaxed));
        Ok(Some(Message { header, len, body }))
    }

    #[inline]
    pub fn release(&mut self, queue: &Queue) {
        debug_assert!(self.released < self.popped, "no message is held");
        self.released += 1;
        queue.released.0.store(self.released, Release);
    }

    /// Whether held messages take every cell, or a part of every block.
    #[inline]
    pub fn is_nearly_full(&self) -> bool {
        self.popped - self.released >= CELLS as u64
            || self.busy_until.iter().all(|&n| n > self.released)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn push(producer: &mut Producer, queue: &Queue, len: usize) -> usize {
        assert_eq!(producer.make_room(queue, len), Ok(true));
        let slot = producer.slot();
        producer.push_slot(queue, &[0; 5], len);
        slot
    }

    #[test]
    fn a_consumer_that_keeps_up_keeps_traffic_in_two_blocks() {
        let (queue, mut producer, mut consumer) =
            (Queue::new(), Producer::default(), Consumer::default());
        push(&mut producer, &queue, 14_000);
        for _ in 0..1000 {
            let slot = push(&mut producer, &queue, 14_000);
            assert!(slot < 2 * BLOCK_BYTES && slot.is_multiple_of(LINE_BYTES));
            assert!(consumer.pop(&queue).unwrap().is_some());
            consumer.release(&queue);
        }
    }

    #[test]
    fn a_slot_out_of_bounds_is_corrupt() {
        for (offset, len) in [
            (0, BLOCK_BYTES as u32 + 1),
            (0, u32::MAX),
            (1, 100),
            (PAYLOAD_BYTES as u64, 100),
            (PAYLOAD_BYTES as u64 - 128, 129),
            (u64::MAX - 127, 200),
        ] {
            let queue = Queue::new();
            push(&mut Producer::default(), &queue, 100);
            queue.cells[0].body[0].store(offset, Relaxed);
            queue.cells[0].len.store(len, Relaxed);
            assert!(Consumer::default().pop(&queue).is_err(), "{offset} {len}");
        }
    }

    #[test]
    fn a_cursor_beyond_what_was_sent_is_corrupt() {
        let (queue, mut producer) = (Queue::new(), Producer::default());
        push(&mut producer, &queue, BLOCK_BYTES);
        queue.released.0.store(2, Relaxed);
        assert_eq!(producer.make_room(&queue, 100), Err(Corrupt));
    }

    #[test]
    fn sequences_survive_wrapping() {
        let start = u64::from(u32::MAX) - 300;
        let (queue, mut producer, mut consumer) =
            (Queue::new(), Producer::default(), Consumer::default());
        (producer.sent, producer.released) = (start, start);
        (consumer.popped, consumer.released) = (start, start);
        for len in 100..700 {
            assert!(consumer.pop(&queue).unwrap().is_none());
            push(&mut producer, &queue, len);
            assert_eq!(consumer.pop(&queue).unwrap().unwrap().len, len);
            consumer.release(&queue);
        }
    }
}
