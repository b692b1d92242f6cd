//! What passes between a running job and its owner.

use std::sync::mpsc::Sender;

use super::End;
use crate::wire::{Order, Report, Stream};

pub enum Event {
    /// A rank, and its process id on its own machine.
    Started(usize, i32),
    /// A rank has written this. It sends little more until that is [consumed](Control::consumed).
    Output(usize, Stream, Vec<u8>),
    /// The library has failed the job on this rank.
    Failed {
        rank: usize,
        blamed: Option<usize>,
    },
    Ended(usize, End),
    /// A warning or an error of the launcher's own, ready to print.
    Message(String),
}

/// How a job ended.
pub struct Outcome {
    pub code: u8,
    /// What was said of the rank at fault, if one was.
    pub cause: Option<String>,
    /// The ranks that died or froze, with no chance to close.
    pub unclosed: Vec<usize>,
}

/// What the event loop waits for.
pub(super) enum Command {
    TellAll(Order),
    /// A report, or the last words of an agent that has gone.
    Rank(usize, Result<Report, String>),
    Input(Vec<u8>),
    Consumed(usize, Stream),
    Stop(u8),
    Interrupt(u8),
    Pause(bool),
}

/// Steers a job from any thread. Once the job has ended, it does nothing.
#[derive(Clone)]
pub struct Control(pub(super) Sender<Command>);

impl Control {
    /// Sends SIGTERM, and SIGKILL after the grace. The job's exit code is `code`, unless a rank has failed first.
    pub fn stop(&self, code: u8) {
        self.send(Command::Stop(code));
    }

    /// Like [`stop`](Self::stop), but begins with SIGINT. Each further call cuts a stage short.
    pub fn interrupt(&self, code: u8) {
        self.send(Command::Interrupt(code));
    }

    /// Suspends the ranks and all time limits, or resumes them.
    pub fn pause(&self, paused: bool) {
        self.send(Command::Pause(paused));
    }

    /// Returns the credit for one [`Event::Output`].
    pub fn consumed(&self, rank: usize, stream: Stream) {
        self.send(Command::Consumed(rank, stream));
    }

    pub(super) fn send(&self, command: Command) {
        let _ = self.0.send(command);
    }
}
