//! Starts a job's ranks, each under an agent, and stays with them until all have gone.
//!
//! A [`Handle`] does that without printing or catching signals. [`run`] adds both.

mod address;
mod blame;
mod collector;
pub mod connection;
mod console;
mod control;
mod editor;
mod handle;
mod input;
mod lines;
mod monitor;
mod preflight;
mod printer;
mod remote;
mod terminal;
mod tracebacks;

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};

pub use self::blame::End;
pub use self::collector::left_behind;
pub use self::console::stop_signal;
pub use self::control::{Control, Event, Outcome};
pub use self::handle::Handle;
pub use self::preflight::prepare;
use crate::options::Cluster;
use crate::wire::{self, Program, Window};

/// What the ranks run.
pub struct Job {
    pub program: Program,
    pub args: Vec<OsString>,
    /// Where they must start; otherwise in the launcher's directory, if their machine has it.
    pub directory: Option<PathBuf>,
    /// The absolute path of the directory for their traces.
    pub trace: Option<PathBuf>,
    /// The size of the terminal that rank 0 gets, if a person types its input.
    terminal: Option<Window>,
}

impl Job {
    pub fn new(program: Program, args: Vec<OsString>) -> Self {
        Self {
            program,
            args,
            directory: None,
            trace: None,
            terminal: None,
        }
    }
}

/// Runs the job on this process's own input and output, and returns the exit code. With `prefix`,
/// lines begin with their rank.
pub fn run(cluster: &Cluster, mut job: Job, prefix: bool) -> Result<u8> {
    job.terminal = terminal::window().filter(|_| !prefix);
    Ok(console::attend(cluster, &job, prefix, None)?.code)
}

/// Runs a hidden subcommand of ours on every rank, with `request` as JSON on its input, and passes
/// each line of JSON that a rank prints to `hear`. Returns the exit code.
pub fn exchange<T: DeserializeOwned>(
    cluster: &Cluster,
    command: &str,
    request: &impl Serialize,
    mut hear: impl FnMut(T) -> Result<()> + Send,
) -> Result<u8> {
    let program = (Program::Boltmesh, vec![command.into()]);
    let input = serde_json::to_vec(request)?;
    Ok(listen(cluster, program, input, |line| {
        hear(serde_json::from_str(line)?)
    })?
    .code)
}

/// Runs a program and its arguments on every rank, and passes each line that a rank prints to `hear`.
pub fn listen(
    cluster: &Cluster,
    (program, args): (Program, Vec<OsString>),
    input: Vec<u8>,
    mut hear: impl FnMut(&str) -> Result<()> + Send,
) -> Result<Outcome> {
    let (reader, writer) = std::io::pipe()?;
    let captured = Some((input, OwnedFd::from(writer).into()));
    std::thread::scope(|scope| {
        let listener = scope.spawn(move || {
            let mut lines = BufReader::new(reader).split(b'\n');
            lines.try_for_each(|line| hear(&String::from_utf8_lossy(&line?)))
        });
        let outcome = console::attend(cluster, &Job::new(program, args), false, captured)?;
        let heard = listener.join().expect("the listener does not panic");
        // A rank that was killed may have left half a line.
        if outcome.code == 0 {
            heard?;
        }
        Ok(outcome)
    })
}

/// A program of the user's, and where the `PATH` of this machine has it.
pub fn user_program(cluster: &Cluster, name: OsString) -> Program {
    let path = wire::value_of(&cluster.env, "PATH");
    let is_bare = !name.as_encoded_bytes().contains(&b'/');
    let found = is_bare
        .then(|| crate::agent::find_program(&name, path).ok())
        .flatten();
    Program::User { name, found }
}
