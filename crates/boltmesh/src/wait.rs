//! How a caller waits: it spins, then may yield, then sleeps for a small share of the time so far.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

/// How often a small all-reduce looks for its peers' messages before it waits like any other call.
const FIRST_POLLS: u32 = 256;
/// Steps between looks at the clock while spinning.
const SPINS: u32 = 128;
const SPIN_FOR: Duration = Duration::from_micros(100);
const YIELD_FOR: Duration = Duration::from_millis(5);
const SWEEP_EVERY: Duration = Duration::from_micros(200);
/// A sleep is this fraction of the wait so far, and so adds half of that on average.
const SLEEP_SHARE: u32 = 64;
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
/// A thread that waits this long time after time, as an idle server does, sleeps without yielding first.
const LONG_WAIT: Duration = Duration::from_millis(50);
/// On a busy machine there is no idle core to move to, so naps are rationed.
const NAP_EVERY: Duration = Duration::from_millis(5);

/// When a waiting thread offers its core to others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Manner {
    /// At once: the awaited rank may need this very core.
    Oversubscribed,
    /// After a short spin.
    Yielding,
    /// Not until it sleeps.
    Spinning,
}

impl Manner {
    /// For a machine with this many ranks and cores. Darwin's yield drops a thread to the lowest
    /// priority for up to a quantum, which is longer than the whole spin.
    pub fn of(ranks: usize, cores: usize) -> Self {
        if ranks > cores {
            Self::Oversubscribed
        } else if cfg!(target_vendor = "apple") {
            Self::Spinning
        } else {
            Self::Yielding
        }
    }

    #[inline]
    pub fn first_polls(self) -> u32 {
        if self == Self::Oversubscribed {
            0
        } else {
            FIRST_POLLS
        }
    }
}

/// What to do before the next step.
#[derive(Debug, PartialEq)]
pub(crate) enum Pause {
    None,
    /// Serve the links that the call is not polling.
    Sweep,
    Yield,
    Sleep(Duration),
}

pub(crate) struct Backoff {
    manner: Manner,
    spins: u32,
    /// When the wait began, and how long it had lasted at the last sweep.
    wait: Option<(Instant, Duration)>,
}

impl Backoff {
    #[inline]
    pub fn new(manner: Manner) -> Self {
        Self {
            manner,
            spins: 0,
            wait: None,
        }
    }

    #[inline]
    pub fn after_step(&mut self, moved: bool) -> Pause {
        if moved {
            *self = Self::new(self.manner);
        }
        if self.spins < SPINS && self.manner != Manner::Oversubscribed {
            self.spins += 1;
            return Pause::None;
        }
        self.by_the_clock(Instant::now())
    }

    fn by_the_clock(&mut self, now: Instant) -> Pause {
        let (since, swept) = self.wait.get_or_insert((now, Duration::ZERO));
        let waited = now - *since;
        let sleep = (waited / SLEEP_SHARE).min(LONGEST_SLEEP);
        if waited - *swept >= SWEEP_EVERY {
            *swept = waited;
            Pause::Sweep
        } else if waited >= YIELD_FOR || waited >= SPIN_FOR && follows_long_wait(*since) {
            if waited >= LONG_WAIT {
                WAITED_LONG_UNTIL.set(Some(now + sleep));
            }
            Pause::Sleep(sleep)
        } else if self.manner == Manner::Oversubscribed
            || self.manner == Manner::Yielding && waited >= SPIN_FOR
        {
            Pause::Yield
        } else {
            self.spins = 0;
            Pause::None
        }
    }
}

fn follows_long_wait(since: Instant) -> bool {
    (WAITED_LONG_UNTIL.get()).is_some_and(|until| since < until + YIELD_FOR / 2)
}

/// Lets other threads run. If one then keeps the core for a whole spin, it may be the awaited rank,
/// beside an idle core. A scheduler is slow to part two threads that yield, but moves a sleeper.
pub(crate) fn give_way(manner: Manner) {
    if manner == Manner::Oversubscribed {
        return thread::yield_now();
    }
    let before = Instant::now();
    thread::yield_now();
    if before.elapsed() >= SPIN_FOR && NAPPED.get().is_none_or(|at| before - at >= NAP_EVERY) {
        NAPPED.set(Some(before));
        thread::sleep(Duration::from_micros(1));
    }
}

thread_local! {
    static WAITED_LONG_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    static NAPPED: Cell<Option<Instant>> = const { Cell::new(None) };
    static INTERRUPT_CHECK: Cell<Option<Box<dyn FnMut() -> bool>>> = const { Cell::new(None) };
}

/// Has this thread call `check` after each sleep of a wait, and fail the job if it returns true.
#[doc(hidden)]
pub fn set_interrupt_check(check: Option<Box<dyn FnMut() -> bool>>) {
    INTERRUPT_CHECK.set(check);
}

pub(crate) fn is_interrupted() -> bool {
    // MLX makes calls from destructors that run after this thread's variables have gone.
    let check = INTERRUPT_CHECK.try_with(Cell::take).ok().flatten();
    check.is_some_and(|mut check| {
        let interrupted = check();
        INTERRUPT_CHECK.set(Some(check));
        interrupted
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manner_decides_when_to_yield_and_all_sleep_alike() {
        let sleep = || Pause::Sleep(Duration::from_micros(100));
        for (manner, expected) in [
            (
                Manner::Oversubscribed,
                [Pause::Yield, Pause::Yield, Pause::Yield, sleep()],
            ),
            (
                Manner::Yielding,
                [Pause::None, Pause::Yield, Pause::Yield, sleep()],
            ),
            (
                Manner::Spinning,
                [Pause::None, Pause::None, Pause::None, sleep()],
            ),
        ] {
            let (since, mut backoff) = (Instant::now(), Backoff::new(manner));
            let pauses = [0, 150, 4900, 6400].map(|waited_us| {
                let now = since + Duration::from_micros(waited_us);
                // The first look may be a sweep.
                backoff.by_the_clock(now);
                backoff.by_the_clock(now)
            });
            assert_eq!(pauses, expected, "{manner:?}");
        }
        assert_eq!(Manner::of(3, 2), Manner::Oversubscribed);
        assert_eq!(
            Manner::of(2, 2) == Manner::Spinning,
            cfg!(target_os = "macos")
        );
    }

    #[test]
    fn only_a_wait_straight_after_a_long_one_sleeps_early() {
        let (origin, ms) = (Instant::now(), Duration::from_millis);
        let pause = |from_ms, waited_ms| {
            let mut backoff = Backoff::new(Manner::Yielding);
            let (since, now) = (origin + ms(from_ms), origin + ms(from_ms + waited_ms));
            assert_eq!(backoff.by_the_clock(since), Pause::None);
            assert_eq!(backoff.by_the_clock(now), Pause::Sweep);
            backoff.by_the_clock(now)
        };
        assert_eq!(pause(0, 32), Pause::Sleep(ms(1) / 2));
        assert_eq!(pause(33, 4), Pause::Yield);
        assert_eq!(pause(100, 64), Pause::Sleep(ms(1)));
        assert_eq!(pause(166, 1), Pause::Sleep(ms(1) / 64));
        assert_eq!(pause(170, 1), Pause::Yield);
        assert_eq!(pause(200, 60_000), Pause::Sleep(LONGEST_SLEEP));
    }
}
