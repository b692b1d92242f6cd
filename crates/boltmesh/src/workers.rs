//! Threads that share bulk copying and adding with the caller: one core cannot keep up with several cables.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use boltmesh_engine::Workers;
use boltmesh_reduce::Kernel;
use boltmesh_schedule::MAX_RANKS;

use crate::threads;
use crate::wait::Manner;

/// How long a worker looks for more before it sleeps. Segments of one call come far more often.
const ALERT_FOR: Duration = Duration::from_micros(300);
const SMALLEST_SHARE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
struct Task {
    kernel: Kernel,
    out: *mut u8,
    inputs: *const [*const u8],
    bytes: usize,
    share_bytes: usize,
}

/// Shares go to whoever claims them, the caller too, so a worker that is asleep delays nothing.
#[derive(Default)]
struct Board {
    /// Written only while `unfinished` is 0, and read only by the holder of a share.
    task: UnsafeCell<Option<Task>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    stop: AtomicBool,
}

// SAFETY: the counters order all use of `task`, whose memory outlives every share.
unsafe impl Send for Board {}
// SAFETY: as above.
unsafe impl Sync for Board {}

impl Board {
    /// Does one share, if any is left.
    fn work(&self) -> bool {
        let claim = (self.unclaimed).fetch_update(Acquire, Relaxed, |left| left.checked_sub(1));
        let Ok(left) = claim else {
            return false;
        };
        // SAFETY: holding a share, we have seen the task written, and it stays until we finish.
        let task = unsafe { *self.task.get() }.expect("shares follow their task");
        let start = (left - 1) * task.share_bytes;
        let mut inputs = [std::ptr::null(); MAX_RANKS];
        // SAFETY: `run` waits for us, so its arguments are valid, and shares do not overlap.
        unsafe {
            for (moved, input) in inputs.iter_mut().zip(&*task.inputs) {
                *moved = input.add(start);
            }
            let bytes = task.share_bytes.min(task.bytes - start);
            (task.kernel)(task.out.add(start), &inputs[..task.inputs.len()], bytes);
        }
        self.unfinished.fetch_sub(1, Release);
        true
    }

    fn serve(&self) {
        let mut worked = Instant::now();
        while !self.stop.load(Relaxed) {
            if self.work() {
                worked = Instant::now();
            } else if worked.elapsed() < ALERT_FOR {
                std::hint::spin_loop();
            } else {
                thread::park();
                worked = Instant::now();
            }
        }
    }
}

pub(crate) struct WorkerPool {
    board: Arc<Board>,
    threads: Vec<JoinHandle<()>>,
    manner: Manner,
}

impl WorkerPool {
    pub fn new(workers: usize, manner: Manner) -> std::io::Result<Self> {
        let mut pool = Self {
            board: Arc::default(),
            threads: Vec::new(),
            manner,
        };
        for _ in 0..workers {
            let board = pool.board.clone();
            pool.threads
                .push(threads::spawn("worker", move || board.serve())?);
        }
        Ok(pool)
    }
}

impl Workers for WorkerPool {
    unsafe fn run(&mut self, kernel: Kernel, out: *mut u8, inputs: &[*const u8], bytes: usize) {
        let even = bytes.div_ceil(self.threads.len() + 1);
        let share_bytes = even.max(SMALLEST_SHARE_BYTES).next_multiple_of(128);
        let shares = bytes.div_ceil(share_bytes);
        let task = Task {
            kernel,
            out,
            inputs,
            bytes,
            share_bytes,
        };
        // SAFETY: the last run saw every share finished, so nobody is reading.
        unsafe { *self.board.task.get() = Some(task) };
        self.board.unfinished.store(shares, Relaxed);
        self.board.unclaimed.store(shares, Release);
        for worker in &self.threads {
            worker.thread().unpark();
        }
        while self.board.work() {}
        let mut spins = 0_u32;
        while self.board.unfinished.load(Acquire) != 0 {
            spins = spins.saturating_add(1);
            if spins < 4096 || self.manner == Manner::Spinning {
                std::hint::spin_loop();
            } else {
                thread::yield_now();
            }
        }
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.board.stop.store(true, Relaxed);
        for worker in self.threads.drain(..) {
            worker.thread().unpark();
            // A worker that panicked has already said so.
            let _ = worker.join();
        }
    }
}
