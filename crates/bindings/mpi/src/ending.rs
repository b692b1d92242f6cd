//! How a rank ends, and what a failure means while it does.
//!
//! `MPI_Finalize` says only that the program has its results. MLX works a token ahead, so its
//! stream threads go on calling afterwards, and boltmesh stays open until `exit`. Nobody reads what
//! those calls return, so losing a peer under them is no failure.
//!
//! A failure, a signal and `exit` each stop the script, close, and [`drain`] MLX's streams. A
//! failure that has been reported decides the exit status, whatever comes after it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use boltmesh::{Error, ErrorKind};

use crate::failure::Failure;
use crate::{drain, job, process, python, script};

/// How long a call that lost a peer waits to see whether this rank is ending too. Noticing that
/// a peer has left can take 1.2 s, and the report is due within 2 s.
const CALL_GRACE: Duration = Duration::from_millis(400);
/// The same for a death between calls, which is noticed at once. It lets the ranks of a program
/// that ends with `_exit` finish a little apart.
const IDLE_GRACE: Duration = Duration::from_millis(1000);

static FINALIZED: AtomicBool = AtomicBool::new(false);
/// Whether some thread is ending the process.
static ENDING: AtomicBool = AtomicBool::new(false);
/// Whether that is by [`leave`].
static LEAVING: AtomicBool = AtomicBool::new(false);

pub(crate) fn finalize() {
    let Some(world) = job::world() else { return };
    // Inside `exit` the peers hear of it when boltmesh closes. Telling them now would set them a
    // time limit, while a last call may still be seconds of computing away.
    if !FINALIZED.swap(true, Relaxed) && !process::is_exiting() {
        world.set_finishing(true);
    }
}

/// Takes back a `finalize`: a program that calls `MPI_Init` again wants its results.
pub(crate) fn resume() {
    if let Some(world) = job::world().filter(|_| FINALIZED.swap(false, Relaxed)) {
        world.set_finishing(false);
    }
}

/// Closes and drains, for a Python that is about to exit or to kill itself with SIGINT.
///
/// MLX does not wait for its streams then, and once libraries' destructors have run they could crash.
pub(crate) fn leave() {
    if process::is_forked() || LEAVING.load(Relaxed) {
        return;
    }
    if ENDING.swap(true, Relaxed) {
        process::park();
    }
    LEAVING.store(true, Relaxed);
    script::take_gil();
    let is_stopped = !python::is_running() || script::stop();
    if is_stopped {
        drain::release();
    }
    boltmesh::process::close_all();
    if is_stopped {
        drain::wait();
    }
}

/// Drains, for a process that has closed and is about to die of a signal.
pub(crate) fn signalled() {
    if !ENDING.swap(true, Relaxed) {
        script::take_gil();
        return stop_and_drain();
    }
    // A failure ends the process in time, with its own status. `leave` waits for the signal.
    while !LEAVING.load(Relaxed) {
        std::thread::sleep(Duration::from_millis(10));
    }
    drain::wait();
}

fn stop_and_drain() {
    if script::stop() {
        drain::release();
        drain::wait();
    }
}

/// Deals with a failed call of `function`. It returns only if the program is ending, or stopped.
#[cold]
#[inline(never)]
pub(crate) fn call_failed(function: &str, failure: Failure) {
    drain::count_failed_call();
    let error = match failure {
        Failure::Job(error) => error,
        Failure::Local(diagnostic) => {
            abort(function, &diagnostic.to_string());
            return drain::hold();
        }
    };
    match error.kind() {
        _ if ENDING.load(Relaxed) && !process::is_forked() => {}
        ErrorKind::Usage => abort(function, &error.to_string()),
        ErrorKind::Left | ErrorKind::Died if ends_within(CALL_GRACE) => return,
        ErrorKind::Closed if FINALIZED.load(Relaxed) => return,
        // A signal or `exit` is about to end the process, with a status that is not ours to change.
        ErrorKind::Closed if boltmesh::process::is_signalled() || process::is_exiting() => {}
        _ => report(&error.to_string(), None),
    }
    drain::hold();
}

/// Deals with the job's failure, whether or not a call is under way.
pub(crate) fn job_failed(error: Error) {
    match error.kind() {
        // A program that also uses our own API gets the error from its next call.
        _ if boltmesh_ffi::is_world_shared() => {}
        // This rank may need nothing more. If it does, that call reports it.
        ErrorKind::Left => {}
        ErrorKind::Died if ends_within(IDLE_GRACE) => {}
        _ => report(&error.to_string(), None),
    }
}

/// Waits for `MPI_Finalize`, and says whether the program is ending.
///
/// An `exit` with no `MPI_Finalize` counts only once the time is up. By then it has either ended
/// the process, or is waiting for this thread.
fn ends_within(grace: Duration) -> bool {
    let start = Instant::now();
    while !FINALIZED.load(Relaxed) {
        if start.elapsed() >= grace {
            return process::is_exiting();
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

/// Fails the job for a fault that only this rank knows of.
fn abort(function: &str, message: &str) {
    let cause = format!("{function}: {}", message.lines().next().unwrap_or_default());
    let place = match job::world() {
        Some(world) => format!("rank {}, in {function}", world.rank()),
        None => function.to_owned(),
    };
    report(&format!("{place}: {message}"), Some(cause));
}

/// Prints `message`, and has a thread tell the peers `cause`, close, drain and exit with 1. It does
/// nothing if the process is ending already.
fn report(message: &str, cause: Option<String>) {
    if ENDING.swap(true, Relaxed) && !process::is_forked() {
        return;
    }
    let (first, rest) = message.split_once('\n').unwrap_or((message, ""));
    // The time zone is behind a lock, which a forked child might find held for ever.
    if process::is_forked() {
        process::say("error", message);
    } else {
        let time = boltmesh::clock::local_time(SystemTime::now());
        process::say("error", &format!("{first}\n  at {time}\n{rest}"));
    }
    let Some(world) = job::world() else {
        process::exit_failed()
    };
    let close = move || {
        if let Some(cause) = &cause {
            let _ = world.abort(cause);
        }
        let _ = world.close();
    };
    let end = {
        let close = close.clone();
        move || {
            script::take_gil();
            close();
            stop_and_drain();
        }
    };
    // This thread may be a stream that has to drain, or the script's.
    if std::thread::Builder::new()
        .spawn(|| exit_after(end))
        .is_err()
    {
        exit_after(close);
    }
}

/// The message is out, so nothing that goes wrong in `work` may keep the process alive.
fn exit_after(work: impl FnOnce()) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    process::exit_failed()
}
