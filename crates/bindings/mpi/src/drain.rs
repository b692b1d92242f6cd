//! Letting MLX's queued work run out before the process ends.
//!
//! With MLX's fast fence, a GPU kernel spins until the CPU stream has got past a collective. If the
//! process ends first, the kernel can spin until the Mac restarts. The fence can be switched on
//! unseen, so every ending has failed calls return, and waits for the streams to empty. What they
//! compute is wrong, so the script is [stopped](crate::script) first.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::{process, script};

/// How long nothing must happen for the streams to count as empty.
const QUIET: Duration = Duration::from_millis(250);
/// The same where no call has failed, as at the end of most jobs.
const GLANCE: Duration = Duration::from_millis(30);
/// With closing, this is within the 30 s after which the launcher kills a rank.
const LIMIT: Duration = Duration::from_secs(8);
/// A process that uses less than one part in this many of a core is idle.
const IDLE_SHARE: u32 = 32;

static RELEASED: AtomicBool = AtomicBool::new(false);
static FAILED_CALLS: AtomicU64 = AtomicU64::new(0);

/// Notes that a stream is still at work.
pub(crate) fn count_failed_call() {
    FAILED_CALLS.fetch_add(1, Relaxed);
}

/// Has failed calls return from now on. The script must be unable to run.
pub(crate) fn release() {
    RELEASED.store(true, Release);
}

/// Holds a failed call until [`release`]. One that the script itself made never returns.
pub(crate) fn hold() {
    if script::owns_this_thread() {
        process::park();
    }
    while !RELEASED.load(Acquire) {
        sleep(Duration::from_millis(1));
    }
}

/// Waits until the streams are empty, or the time is up.
///
/// Calls alone would not show it, as a long kernel may lie between two. But a stream that waits at
/// the fast fence spins too, so the process is not idle for as long as such work is queued.
pub(crate) fn wait() {
    let start = Instant::now();
    let mut spell = match FAILED_CALLS.load(Relaxed) {
        0 => GLANCE,
        _ => QUIET,
    };
    while start.elapsed() < LIMIT {
        let (calls, used) = (FAILED_CALLS.load(Relaxed), process::cpu_time());
        sleep(spell);
        let is_idle = process::cpu_time().saturating_sub(used) < spell / IDLE_SHARE;
        if is_idle && FAILED_CALLS.load(Relaxed) == calls {
            return;
        }
        spell = QUIET;
    }
    if FAILED_CALLS.load(Relaxed) > 0 {
        // A thread that has been stopped may hold a lock of the allocator's.
        process::write(
            "boltmesh: warning: this process is still computing, but ends now; with MLX's fast fence on, its GPU may stay busy until the Mac restarts; --fast-sync off avoids that\n",
        );
    }
}
