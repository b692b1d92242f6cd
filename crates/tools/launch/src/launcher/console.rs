//! Joins a job to this process's terminal, standard streams and signals.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use boltmesh_output::tell;
use libc::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP};

use super::printer::{Notice, Printer};
use super::terminal::{Keyboard, Typed};
use super::{Control, Event, Handle, Job, Outcome};
use crate::options::Cluster;
use crate::sys;

/// How long the threads that write get before the launcher stops or leaves without them.
const FLUSH: Duration = Duration::from_millis(300);

/// The signals that end a job. `nohup` is respected.
fn stop_signals() -> impl Iterator<Item = i32> {
    let signals = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter();
    signals.filter(|&signal| signal != SIGHUP || !sys::is_ignored(signal))
}

/// Catches the signals that end a job, for a command that stops at a time of its own choosing, such
/// as between jobs. The function gives the exit code once one has come.
pub fn stop_signal() -> Result<impl Fn() -> Option<u8>> {
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in stop_signals() {
        signal_hook::flag::register_usize(signal, caught.clone(), signal as usize)?;
    }
    Ok(move || match caught.load(SeqCst) {
        0 => None,
        signal => Some(128 + signal as u8),
    })
}

/// Runs the job to its end. `captured` is its input and the place for its output, instead of ours.
pub fn attend(
    cluster: &Cluster,
    job: &Job,
    prefix: bool,
    captured: Option<(Vec<u8>, File)>,
) -> Result<Outcome> {
    let (given, capture) = captured.unzip();
    let prompt_columns = job.terminal.map(|_| Arc::default());
    let input: Box<dyn Read + Send> = match (given, prompt_columns.clone()) {
        (Some(bytes), _) => Box::new(io::Cursor::new(bytes)),
        (_, Some(columns)) => Box::new(Typed::new(columns)),
        _ => Box::new(io::stdin()),
    };
    let mut handle = match Handle::launch(cluster, job, input, tell)? {
        Ok(handle) => handle,
        Err(code) => {
            let cause = Some("its ranks could not be started".into());
            return Ok(Outcome {
                code,
                cause,
                unclosed: Vec::new(),
            });
        }
    };
    let mut signals = signal_hook::iterator::Signals::new(stop_signals().chain([SIGTSTP]))?;
    let listener = signals.handle();
    let keyboard = (job.terminal.map(|_| Keyboard::take().map(Arc::new))).transpose()?;
    // The first signal, and the first failure to write, as exit codes. Either may come after the job's end.
    let [signalled, broken]: [Arc<OnceLock<u8>>; 2] = Default::default();

    let (control, code) = (handle.control(), signalled.clone());
    let keys = keyboard.as_ref().map(Arc::downgrade).unwrap_or_default();
    std::thread::spawn(move || {
        for signal in signals.forever() {
            match signal {
                SIGTSTP => suspend(&control, keys.upgrade()),
                SIGINT => control.interrupt(*code.get_or_init(|| 128 + SIGINT as u8)),
                _ => control.stop(*code.get_or_init(|| 128 + signal as u8)),
            }
        }
    });

    let (control, code) = (handle.control(), broken.clone());
    let notify = move |notice| match notice {
        Notice::Printed(rank, stream) => control.consumed(rank, stream),
        Notice::Broken(error) if error.kind() == ErrorKind::BrokenPipe => {
            control.stop(*code.get_or_init(|| 128 + SIGPIPE as u8));
        }
        Notice::Broken(error) => {
            control.stop(*code.get_or_init(|| 1));
            tell(format_args!(
                "error: cannot write the ranks' output: {error}"
            ));
        }
    };
    let printer = Printer::new(cluster.hosts.len(), prefix, prompt_columns, capture, notify)?;

    for event in handle.events() {
        match event {
            Event::Output(rank, stream, bytes) => printer.print(rank, stream, bytes),
            Event::Ended(rank, _) => printer.end(rank),
            Event::Message(line) => printer.say(line),
            Event::Started(..) | Event::Failed { .. } => {}
        }
    }
    let outcome = handle.wait(|line| printer.say(line));
    drop(keyboard);
    // After a signal, a reader that is stuck is not waited for.
    printer.finish(4 * FLUSH, || signalled.get().is_some());
    // A sweep runs hundreds of jobs, and each listener holds a thread and two sockets.
    listener.close();
    let mut outcome = outcome?;
    if let (0, Some(&code)) = (outcome.code, signalled.get().or(broken.get())) {
        outcome.code = code;
    }
    Ok(outcome)
}

/// Stops the ranks and then this process; goes on when this process is continued.
fn suspend(control: &Control, keyboard: Option<Arc<Keyboard>>) {
    control.pause(true);
    std::thread::sleep(FLUSH);
    keyboard.iter().for_each(|keys| keys.release());
    let _ = signal_hook::low_level::raise(SIGSTOP);
    keyboard.iter().for_each(|keys| keys.retake());
    control.pause(false);
}
