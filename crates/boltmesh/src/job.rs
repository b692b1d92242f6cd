//! One rank's engine, as its callers and its control thread share it.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use boltmesh_engine::{CallId, Engine, Failure, GroupId, Request};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::progress::Progress;
use crate::trace::{Entry, Recorder};
use crate::wait::{self, Backoff, Manner, Pause};
use crate::{DeviceStats, Error, ErrorKind, Result, Stats, control, events, process, threads};

/// A reason travels in one control message, and a peer hangs up on one that is too long.
const MAX_REASON_BYTES: usize = 4096;

/// How long a rank 0 that is ending relays before it says so. Ranks that end together take less.
const RELAY_QUIETLY_FOR: Duration = Duration::from_secs(2);

type Hook = Box<dyn FnOnce(Error) + Send>;

/// How far the control thread has come.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Working,
    /// Closed itself, but other ranks still talk through it.
    Relaying,
    Done,
}

pub(crate) struct Job {
    engine: Mutex<Engine>,
    /// Told whenever the control thread has fed the engine.
    pub changed: Condvar,
    /// Set by callers and cleared by the control thread, which steps when they do not.
    pub stepped: AtomicBool,
    pub close_wanted: AtomicBool,
    /// How long the control thread is waited for when it closes.
    pub close_limit: Duration,
    pub manner: Manner,
    pub progress: Progress,
    waker: UnixStream,
    pub woken: AtomicBool,
    stage: (Mutex<Stage>, Condvar),
    hook: Mutex<Option<Hook>>,
    pub devices: OnceLock<Vec<DeviceStats>>,
    pub recorder: OnceLock<Recorder>,
}

/// Closes the job when the last group has gone.
pub(crate) struct Owner(pub Arc<Job>);

impl Drop for Owner {
    fn drop(&mut self) {
        // A failure has been reported to the call that met it.
        let _ = self.0.close();
    }
}

impl Job {
    /// Returns with it the socket that becomes readable when the control thread is wanted.
    pub fn new(engine: Engine, manner: Manner) -> io::Result<(Arc<Self>, UnixStream)> {
        let (waker, wakeups) = UnixStream::pair()?;
        waker.set_nonblocking(true)?;
        wakeups.set_nonblocking(true)?;
        let job = Self {
            close_limit: engine.close_limit() + Duration::from_secs(2),
            engine: Mutex::new(engine),
            changed: Condvar::new(),
            stepped: AtomicBool::new(false),
            close_wanted: AtomicBool::new(false),
            manner,
            progress: Progress::default(),
            waker,
            woken: AtomicBool::new(false),
            stage: (Mutex::new(Stage::Working), Condvar::new()),
            hook: Mutex::new(None),
            devices: OnceLock::new(),
            recorder: OnceLock::new(),
        };
        Ok((Arc::new(job), wakeups))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, Engine>> {
        self.engine.try_lock()
    }

    /// Wakes the control thread.
    #[cold]
    pub fn wake(&self) {
        // The control thread leaves `woken` set as it ends, so this never writes to a closed socket.
        if !self.woken.swap(true, Relaxed) {
            // A full socket has woken it already.
            let _ = (&self.waker).write(&[0]);
        }
    }

    /// Makes a call, and steps the engine until it ends.
    ///
    /// # Safety
    /// As for [`Engine::start`].
    pub unsafe fn run(&self, group: GroupId, request: &Request<'_>) -> Result<CallId> {
        self.guarded(&mut self.enter()?, |engine| {
            let polls = self.manner.first_polls();
            // SAFETY: passed on from the caller, who gets the buffers back only after the outcome.
            let (call, entry) = unsafe { self.begin(engine, group, request, polls) }?;
            if !matches!(engine.outcome(call), Some(Ok(()))) || engine.has_output() {
                let outcome = self.drive(engine, call, None);
                outcome.expect("there was no time limit")?;
            }
            if let Some((recorder, entry)) = entry {
                recorder.end(engine, entry);
            }
            Ok(call)
        })
    }

    /// Runs `body`. If it panics, the job fails before the lock is given up: a call that stayed
    /// listed would have other threads use buffers that the unwinding frees.
    #[inline(always)]
    pub fn guarded<'a, R>(
        &self,
        engine: &mut MutexGuard<'a, Engine>,
        body: impl FnOnce(&mut MutexGuard<'a, Engine>) -> R,
    ) -> R {
        struct Guard<'a, 'b>(&'b Job, &'b mut MutexGuard<'a, Engine>);
        impl Drop for Guard<'_, '_> {
            fn drop(&mut self) {
                self.1.abort("panicked", "look at that rank's own output");
                self.0.wake();
            }
        }
        let guard = Guard(self, engine);
        let result = body(guard.1);
        std::mem::forget(guard);
        result
    }

    /// Starts a call, and leaves it to the progress thread.
    ///
    /// # Safety
    /// As for [`Engine::start`].
    pub unsafe fn start(self: &Arc<Self>, group: GroupId, request: &Request<'_>) -> Result<CallId> {
        let (call, unfinished) = self.guarded(&mut self.enter()?, |engine| {
            // SAFETY: passed on from the caller.
            let (call, entry) = unsafe { self.begin(engine, group, request, 0) }?;
            if let Some((recorder, entry)) = entry {
                recorder.follow(call, entry);
            }
            engine.set_awaited(call, false);
            self.step(engine);
            Ok((call, engine.has_background_calls()))
        })?;
        if unfinished {
            self.progress.wake(self);
        }
        Ok(call)
    }

    #[inline(always)]
    unsafe fn begin(
        &self,
        engine: &mut Engine,
        group: GroupId,
        request: &Request<'_>,
        polls: u32,
    ) -> Result<(CallId, Option<(&Recorder, Entry)>)> {
        let mut entry = None;
        let record = |engine: &Engine| {
            let recorder = self.recorder.get();
            entry = recorder.map(|recorder| (recorder, recorder.begin(engine, group, request)));
        };
        // SAFETY: passed on from the caller.
        let call = unsafe { engine.start(group, request, polls, record) }.map_err(error_of)?;
        Ok((call, entry))
    }

    /// Waits for a call that [`Self::start`] began. `None` if it is still under way at `until`.
    pub fn wait(self: &Arc<Self>, call: CallId, until: Option<Instant>) -> Option<Result<()>> {
        let mut engine = match self.enter() {
            Ok(engine) => engine,
            Err(error) => return Some(Err(error)),
        };
        engine.set_awaited(call, true);
        let outcome = self.guarded(&mut engine, |engine| self.drive(engine, call, until));
        engine.set_awaited(call, false);
        drop(engine);
        if outcome.is_none() {
            self.progress.wake(self);
        }
        outcome
    }

    #[inline]
    fn enter(&self) -> Result<MutexGuard<'_, Engine>> {
        if process::is_forked_child() {
            return Err(forked());
        }
        self.stepped.store(true, Relaxed);
        Ok(self.lock())
    }

    /// Returns whether any call moved.
    #[inline]
    pub fn step(&self, engine: &mut Engine) -> bool {
        let moved = engine.step();
        if let Some(recorder) = self.recorder.get() {
            recorder.end_finished(engine);
        }
        if engine.has_output() {
            self.wake();
        }
        moved
    }

    fn drive(
        &self,
        engine: &mut MutexGuard<'_, Engine>,
        call: CallId,
        until: Option<Instant>,
    ) -> Option<Result<()>> {
        let mut backoff = Backoff::new(self.manner);
        loop {
            let moved = self.step(engine);
            if let Some(outcome) = engine.outcome(call) {
                return Some(outcome.map_err(error_of));
            }
            if until.is_some_and(|until| Instant::now() >= until) {
                return None;
            }
            match backoff.after_step(moved) {
                Pause::None => MutexGuard::bump(engine),
                Pause::Sweep => {
                    engine.sweep();
                    self.stepped.store(true, Relaxed);
                }
                Pause::Yield => MutexGuard::unlocked(engine, || wait::give_way(self.manner)),
                Pause::Sleep(time) => {
                    let sleep = || {
                        std::thread::sleep(time);
                        wait::is_interrupted()
                    };
                    if MutexGuard::unlocked(engine, sleep) {
                        let next = "if nobody pressed Ctrl-C, look at that rank's own output";
                        engine.abort("was interrupted", next);
                    }
                }
            }
        }
    }

    pub fn free(&self, group: GroupId) {
        // The world stays: closing compares its calls with the other ranks'.
        if group != GroupId::WORLD && !process::is_forked_child() {
            self.lock().free(group);
        }
    }

    /// Fails the job, and returns its first failure.
    pub fn fail(&self, failure: Failure) -> Error {
        self.end(|engine| engine.fail(failure))
    }

    pub fn abort(&self, reason: &str) -> Error {
        let shown = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
        let cut = if shown == reason { "" } else { "..." };
        let what = format!("gave up ({shown}{cut})");
        self.end(|engine| engine.abort(&what, "look at that rank's own output"))
    }

    fn end(&self, how: impl FnOnce(&mut Engine)) -> Error {
        if process::is_forked_child() {
            return forked();
        }
        let mut engine = self.lock();
        how(&mut engine);
        self.wake();
        error_of(engine.ending().expect("the job has just ended"))
    }

    pub fn set_finishing(&self, finishing: bool) {
        if process::is_forked_child() {
            return;
        }
        let until = Instant::now() + Duration::from_secs(1);
        let mut engine = self.lock();
        engine.set_finishing(finishing);
        while (engine.has_output() || !engine.is_settled()) && engine.ending().is_none() {
            self.wake();
            if self.changed.wait_until(&mut engine, until).timed_out() {
                break;
            }
        }
    }

    /// The control thread does the closing, so that even a wedged driver call cannot hold this up.
    pub fn close(&self) -> Result<()> {
        if process::is_forked_child() {
            return Ok(());
        }
        self.close_wanted.store(true, Relaxed);
        self.wake();
        let (stage, changed) = &self.stage;
        let mut stage = stage.lock();
        changed.wait_while_for(
            &mut stage,
            |stage| *stage == Stage::Working,
            self.close_limit,
        );
        drop(stage);
        let engine = self.engine.try_lock_for(Duration::from_millis(100));
        let failure = engine.and_then(|engine| engine.failure().map(error_of));
        failure.map_or(Ok(()), Err)
    }

    /// Waits, after closing, for as long as other ranks talk through this one.
    pub fn await_relayed_ranks(&self) {
        let (stage, changed) = &self.stage;
        let is_relaying = |stage: &mut Stage| *stage == Stage::Relaying;
        if (changed.wait_while_for(&mut stage.lock(), is_relaying, RELAY_QUIETLY_FOR)).timed_out() {
            control::say(
                "rank 0 has finished, but stays until the ranks that talk through it have ended",
            );
            changed.wait_while(&mut stage.lock(), is_relaying);
        }
    }

    pub fn set_stage(&self, stage: Stage) {
        *self.stage.0.lock() = stage;
        self.stage.1.notify_all();
    }

    pub fn on_failure(&self, hook: Hook) {
        *self.hook.lock() = Some(hook);
        self.run_hook(&self.lock());
    }

    /// Tells the launcher and calls the hook, if the job has failed.
    pub fn run_hook(&self, engine: &Engine) {
        if let Some(error) = engine.failure().map(error_of)
            && error.kind() != ErrorKind::Closed
            && let Some(hook) = self.hook.lock().take()
        {
            // Without a thread the next call still reports the failure.
            let _ = threads::spawn("failure", move || hook(error));
        }
    }

    pub fn stats(&self) -> Stats {
        // A thread that the child does not have may hold the lock.
        if process::is_forked_child() {
            return Stats::NONE;
        }
        let devices = self.devices.get().cloned().unwrap_or_default();
        Stats::new(&self.lock(), devices)
    }
}

/// The launcher hears of a failure before the program can. A process that is dying of a signal has
/// closed the job, whatever it told the others.
#[cold]
fn error_of(failure: &Failure) -> Error {
    let mut failure = failure.clone();
    if process::is_signalled() {
        failure.kind = ErrorKind::Closed;
    }
    let error = Error::from_failure(failure);
    events::failed(&error);
    error
}

#[cold]
fn forked() -> Error {
    Error::usage(
        "a forked child called boltmesh, but only its parent is a rank".into(),
        "make the call in the parent",
    )
}
