//! The launcher's end of the pipes to one agent.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags};

use super::remote::Remote;
use crate::options::Cluster;
use crate::sys;
use crate::wire::{self, Order, Ready, Refusal, Report, Spec};
use crate::{agent, build};

/// How long an agent on this machine may take to say that it is ready.
const PREFLIGHT: Duration = Duration::from_secs(60);
/// How much of a login shell's chatter, or of ssh's complaints, is read.
const MAX_NOISE_BYTES: u64 = 64 << 10;

/// Starts and prepares every rank's agent, all at once. `remote` is for those behind ssh.
pub fn open_all(
    cluster: &Cluster,
    remote: Option<&Remote>,
    specs: Vec<Spec>,
) -> Vec<Result<(Connection, Ready), Refusal>> {
    let route = |spec: &Spec| remote.zip(cluster.hosts[spec.rank].as_ref());
    let start = |spec: &Spec| match route(spec) {
        Some((remote, host)) => remote.connect(&host.ssh),
        None => start_here(),
    };
    // One after another: on macOS a pipe made during another thread's fork can leak into its child.
    let started: Vec<_> = specs.iter().map(start).collect();
    crate::in_parallel(started.into_iter().zip(specs), |(connection, spec)| {
        let greeted = match route(&spec) {
            Some((remote, host)) => remote.bootstrap(&host.ssh, connection?),
            None => await_greeting(connection?),
        };
        greeted?.prepare(spec)
    })
}

fn start_here() -> Result<Connection> {
    let mut command = Command::new(build::executable()?);
    Connection::spawn(command.arg(agent::COMMAND), PREFLIGHT).context("cannot start a rank's agent")
}

fn await_greeting(mut connection: Connection) -> Result<Connection> {
    match connection.next_line_of_ours() {
        Ok(line) if line == wire::GREETING => Ok(connection),
        _ => Err(anyhow!(
            "a rank's agent did not start: {}",
            connection.last_words()
        )),
    }
}

/// An agent, or the ssh that leads to one.
pub struct Connection {
    stdin: Timed<ChildStdin>,
    stdout: BufReader<Timed<ChildStdout>>,
    process: Process,
    stderr: Receiver<String>,
}

impl Connection {
    /// Until [`listen`](Self::listen), no read or write waits longer than `timeout`.
    pub fn spawn(command: &mut Command, timeout: Duration) -> io::Result<Self> {
        sys::detach(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped()),
        );
        let mut child = command.spawn()?;
        let (Some(stdin), Some(stdout), Some(mut pipe)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped");
        };
        let (sender, stderr) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(pipe.by_ref().take(MAX_NOISE_BYTES)).split(b'\n');
            while let Some(Ok(line)) = lines.next() {
                let _ = sender.send(String::from_utf8_lossy(&line).trim().to_owned());
            }
            let _ = io::copy(&mut pipe, &mut io::sink());
        });
        rustix::io::ioctl_fionbio(&stdin, true)?;
        Ok(Self {
            stdin: Timed(stdin, Some(timeout)),
            stdout: BufReader::new(Timed(stdout, Some(timeout))),
            process: Process(Arc::new(Mutex::new(child))),
            stderr,
        })
    }

    pub fn send(&mut self, mut bytes: impl Read) -> io::Result<()> {
        io::copy(&mut bytes, &mut self.stdin).map(drop)
    }

    /// Skips what a login shell prints.
    pub fn next_line_of_ours(&mut self) -> io::Result<String> {
        for line in self.stdout.by_ref().take(MAX_NOISE_BYTES).split(b'\n') {
            let line = line?;
            if line.starts_with(wire::LINE_START.as_bytes()) {
                return Ok(String::from_utf8_lossy(&line).into_owned());
            }
        }
        Err(ErrorKind::UnexpectedEof.into())
    }

    /// Has an agent that has greeted check its machine.
    pub fn prepare(mut self, spec: Spec) -> Result<(Self, Ready), Refusal> {
        let asked = wire::write(&mut self.stdin, &Order::Prepare(Box::new(spec)));
        match asked.and_then(|()| wire::read(&mut self.stdout)) {
            Ok(Report::Ready(ready)) => Ok((self, ready)),
            Ok(Report::Refused(refusal)) => Err(refusal),
            _ => Err(anyhow!("the rank's agent did not answer: {}", self.last_words()).into()),
        }
    }

    /// Ends the process, and returns what it last complained of.
    pub fn last_words(self) -> String {
        drop(self.stdin);
        self.process.collect(&self.stderr)
    }

    /// Passes each report to `hear`, on a thread of its own, and at the end the last words.
    pub fn listen(
        mut self,
        hear: impl Fn(Result<Report, String>) + Send + 'static,
    ) -> (Sender<Order>, Process) {
        let process = self.process.clone();
        (self.stdin.1, self.stdout.get_mut().1) = (None, None);
        std::thread::spawn(move || {
            while let Ok(report) = wire::read(&mut self.stdout) {
                hear(Ok(report));
            }
            hear(Err(self.process.collect(&self.stderr)));
        });
        (wire::writer(self.stdin, Some(Order::Beat)).0, process)
    }
}

/// A pipe, and how long it may stand still.
struct Timed<P>(P, Option<Duration>);

impl<P: AsFd> Timed<P> {
    fn wait(&self, interest: PollFlags) -> io::Result<()> {
        let start = Instant::now();
        loop {
            let left = self.1.map(|limit| limit.saturating_sub(start.elapsed()));
            if sys::wait_for(&mut [PollFd::new(&self.0, interest)], left) {
                return Ok(());
            } else if left.is_some_and(|left| left.is_zero()) {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Read for Timed<ChildStdout> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wait(PollFlags::IN)?;
        self.0.read(buffer)
    }
}

impl Write for Timed<ChildStdin> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.wait(PollFlags::OUT)?;
                }
                written => return written,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The child behind a connection.
#[derive(Clone)]
pub struct Process(Arc<Mutex<Child>>);

impl Process {
    fn child(&self) -> std::sync::MutexGuard<'_, Child> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn kill(&self) {
        let _ = self.child().kill();
    }

    /// Waits briefly for a process that is ending. Returns its last lines on stderr, or else its status.
    fn collect(&self, stderr: &Receiver<String>) -> String {
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(self.child().try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.kill();
        let status = self
            .child()
            .wait()
            .map_or_else(|error| error.to_string(), |status| status.to_string());
        // An ssh master may keep the pipe open.
        let lines = std::iter::from_fn(|| stderr.recv_timeout(Duration::from_millis(200)).ok());
        let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
        match &lines[lines.len().saturating_sub(3)..] {
            [] => status,
            last => last.join("; ").replace(char::is_control, " "),
        }
    }
}
