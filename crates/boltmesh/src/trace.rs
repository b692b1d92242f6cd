//! Records every call in a mapped file, which outlives the process however that ends.
//!
//! A call costs two readings of the processor's counter and six stores. The engine's lock orders
//! the writers.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant, SystemTime};

use boltmesh_engine::{CallId, Engine, GroupId, Kind, Request};
use boltmesh_trace::format::{
    self, CALL_BYTES, COUNT_AT, Call, END_WORD, HEADER_BYTES, Header, Shape,
};
use boltmesh_transport::prefetch_for_write;
use memmap2::MmapRaw;
use parking_lot::Mutex;

/// Long enough to know the counter's rate to a few parts in a million.
const CALIBRATION: Duration = Duration::from_millis(20);

/// How far ahead the ring is fetched, since it is larger than the cache.
const PREFETCH_BYTES: usize = 8 * CALL_BYTES;

pub(crate) struct Recorder {
    file: MmapRaw,
    counter: Counter,
    slots: u64,
    /// The slot of the next call.
    next: AtomicU64,
    /// Non-blocking calls that are under way.
    open: Mutex<Vec<(CallId, Entry)>>,
    has_open: AtomicBool,
}

/// A call that has been recorded as begun.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    slot: u64,
    /// The calls begun so far, this one included.
    count: u64,
}

impl Recorder {
    /// Replaces the rank's file. The header's times are filled in here.
    pub fn create(directory: &Path, mut header: Header) -> io::Result<Self> {
        let counter = Counter::new();
        let (origin, ticks) = counter.against_clock();
        let day = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        header.unix_us = day.saturating_sub(origin.elapsed()).as_micros() as u64;
        header.origin_ticks = ticks;
        std::thread::sleep(CALIBRATION);
        let (now, later) = counter.against_clock();
        header.ticks_per_us = later.wrapping_sub(ticks) as f64 / (now - origin).as_secs_f64() / 1e6;

        fs::create_dir_all(directory)?;
        let path = directory.join(format::file_name(header.rank));
        // Another process may have the old file mapped, and would crash if it shrank.
        let _ = fs::remove_file(&path);
        let mut file = File::create_new(&path)?;
        // Written out now, so that a full disk is an error here and not SIGBUS later.
        let zeros = io::repeat(0).take((header.slots * CALL_BYTES) as u64);
        let written = io::copy(&mut header.encode().chain(zeros), &mut file);
        let file = written.and_then(|_| MmapRaw::map_raw(&file));
        let recorder = Self {
            file: file.inspect_err(|_| drop(fs::remove_file(&path)))?,
            counter,
            slots: header.slots as u64,
            next: AtomicU64::new(0),
            open: Mutex::new(Vec::with_capacity(64)),
            has_open: AtomicBool::new(false),
        };
        // The page faults come now, and not inside calls.
        for word in recorder.words()[HEADER_BYTES / 8..].iter().step_by(512) {
            word.store(0, Relaxed);
        }
        Ok(recorder)
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned to a page, lives as long as `self`, and is used only so.
        unsafe { std::slice::from_raw_parts(self.file.as_ptr().cast(), self.file.len() / 8) }
    }

    #[inline]
    fn slot(&self, slot: u64) -> &[AtomicU64] {
        &self.words()[(HEADER_BYTES + slot as usize * CALL_BYTES) / 8..][..CALL_BYTES / 8]
    }

    /// Records the call that the engine has just started.
    #[inline]
    pub fn begin(&self, engine: &Engine, group: GroupId, request: &Request<'_>) -> Entry {
        let (identity, number) = engine.latest_call();
        let call = Call {
            start: self.counter.read(),
            end: 0,
            group: (identity >> 32) as u32,
            number: number as u32,
            shape: Shape {
                operation: request.kind as u8,
                dtype: request.dtype as u8,
                bytes: request.count * request.dtype.size_bytes() as u64,
            },
            peer: match request.kind {
                Kind::Send | Kind::Recv => engine.world_rank(group, request.peer).0 as u8,
                _ => 0,
            },
        };
        let entry = Entry {
            slot: self.next.load(Relaxed),
            count: engine.calls(),
        };
        let slot = self.slot(entry.slot);
        for (word, value) in slot.iter().zip(call.encode()) {
            word.store(value.to_le(), Relaxed);
        }
        prefetch_for_write(slot.as_ptr().wrapping_byte_add(PREFETCH_BYTES));
        self.words()[COUNT_AT / 8].store(entry.count.to_le(), Release);
        let next = Some(entry.slot + 1).filter(|&next| next != self.slots);
        self.next.store(next.unwrap_or(0), Relaxed);
        entry
    }

    /// Records that a call has succeeded, unless its slot has since gone to another.
    #[inline]
    pub fn end(&self, engine: &Engine, entry: Entry) {
        if engine.calls() - entry.count < self.slots {
            self.slot(entry.slot)[END_WORD].store(self.counter.read().to_le(), Relaxed);
        }
    }

    /// Leaves a non-blocking call for [`Self::end_finished`].
    pub fn follow(&self, call: CallId, entry: Entry) {
        self.open.lock().push((call, entry));
        self.has_open.store(true, Relaxed);
    }

    /// Ends the non-blocking calls that the engine has finished.
    #[inline]
    pub fn end_finished(&self, engine: &Engine) {
        if !self.has_open.load(Relaxed) {
            return;
        }
        let mut open = self.open.lock();
        open.retain(|&(call, entry)| {
            let outcome = engine.outcome(call);
            if let Some(Ok(())) = outcome {
                self.end(engine, entry);
            }
            outcome.is_none()
        });
        self.has_open.store(!open.is_empty(), Relaxed);
    }
}

/// The cheapest steady count of time that all of a machine's processes share.
#[derive(Clone, Copy)]
struct Counter {
    #[cfg(target_os = "linux")]
    is_tsc_steady: bool,
}

impl Counter {
    fn new() -> Self {
        Self {
            #[cfg(target_os = "linux")]
            is_tsc_steady: fs::read(
                "/sys/devices/system/clocksource/clocksource0/current_clocksource",
            )
            .is_ok_and(|name| name == b"tsc\n"),
        }
    }

    #[cfg(target_os = "macos")]
    #[inline]
    fn read(self) -> u64 {
        unsafe extern "C" {
            /// Reads the counter without entering the kernel.
            safe fn mach_absolute_time() -> u64;
        }
        mach_absolute_time()
    }

    #[cfg(target_os = "linux")]
    #[inline]
    fn read(self) -> u64 {
        if self.is_tsc_steady {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 processor has the instruction.
            return unsafe { std::arch::x86_64::_rdtsc() };
        }
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }

    /// The time and the count at one moment: of a few tries, the one that was least interrupted.
    fn against_clock(self) -> (Instant, u64) {
        let tries = (0..8).map(|_| (self.read(), Instant::now(), self.read()));
        let best = tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        let (before, now, after) = best.expect("there were tries");
        (now, before.midpoint(after))
    }
}

#[cfg(test)]
mod tests {
    use boltmesh_reduce::DType;

    use super::*;

    /// The file's codes are for ever, and the recorder takes them from these two enums.
    #[test]
    fn codes_are_the_formats() {
        let names: Vec<_> = DType::ALL.iter().map(ToString::to_string).collect();
        assert_eq!(names, format::DTYPES);
        for (kind, _) in Kind::NAMES {
            let name = format::OPERATIONS[kind as usize - 1].replace('_', "");
            assert_eq!(name, format!("{kind:?}").to_lowercase());
        }
    }
}
