//! The process that stands between the launcher and one rank, here or at the far end of ssh.
//!
//! It exists so that the rank ends when the launcher does, even by SIGKILL: all that takes is the
//! end of its standard input. It also owns the rank's temporary files.

mod events;
mod family;
mod hook;
mod pipes;
mod prepare;
mod recording;
mod terminal;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use boltmesh::events::Event;
use libc::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM};
use rustix::event::{PollFd, PollFlags};

use self::events::Events;
use self::family::Family;
use self::pipes::Pipes;
pub use self::prepare::find_program;
use self::prepare::{Prepared, Started};
use self::recording::Recording;
use crate::environment;
use crate::sys;
use crate::wire::{self, BEAT, OUT_OF_REACH, Order, Refusal, Report, Spec};

/// The hidden subcommand.
pub const COMMAND: &str = "__supervise";

/// How long what a rank left running may take to finish by itself, as a `tee` does.
const LINGER: Duration = Duration::from_millis(500);
/// How often to look for processes whose end sends no signal.
const RECHECK: Duration = Duration::from_millis(50);
/// A process can outlast SIGKILL inside a driver.
const AFTER_KILL: Duration = Duration::from_secs(5);

pub fn run() -> Result<ExitCode> {
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    stdout.write_all(format!("\n{}\n", wire::GREETING).as_bytes())?;
    let Ok(Order::Prepare(spec)) = wire::read(&mut stdin) else {
        bail!("this command is for boltmesh's own use");
    };
    let (reports, writer) = wire::writer(stdout, None);
    let sent = serve(&spec, stdin, &reports).unwrap_or_else(|refusal| {
        let _ = reports.send(Report::Refused(refusal));
        None
    });
    drop(reports);
    if let (Ok(true), Some(recording)) = (writer.join(), sent) {
        recording.remove();
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the rank's trace, if that is on its way to the launcher.
fn serve(
    spec: &Spec,
    mut stdin: File,
    reports: &Sender<Report>,
) -> Result<Option<Recording>, Refusal> {
    let (mut prepared, ready) = Prepared::new(spec)?;
    let _ = reports.send(Report::Ready(ready));
    let coordinator = loop {
        match wire::read(&mut stdin) {
            Ok(Order::Start { coordinator }) => break coordinator,
            Ok(Order::Beat) => {}
            _ => return Ok(None),
        }
    };
    let inbox = Inbox::open(stdin)?;
    let recording = spec
        .trace
        .as_ref()
        .map(|trace| Recording::new(trace, spec.rank, reports));
    let recording = recording
        .transpose()
        .context("cannot make a temporary directory for the trace")?;
    let trace = recording.as_ref().map(|recording| &*recording.directory);
    let Started {
        mut child,
        scratch,
        events,
        terminal,
    } = prepared.spawn(&coordinator, trace)?;
    let pid = child.id() as i32;
    let _ = reports.send(Report::Started {
        pid,
        scratch: scratch.path().into(),
    });
    let mut agent = Agent {
        spec,
        reports,
        coordinator,
        dismissed: false,
        family: Family::new(pid),
        pipes: Pipes::new(&mut child, terminal, reports.clone())?,
        events,
        phase: Phase::Running,
        paused: false,
        joined_by_cables: false,
        anchored: false,
        silence: Duration::ZERO,
    };
    agent.watch(&inbox);
    if let (Some(recording), Phase::Gone) = (&recording, agent.phase) {
        // The file only stays larger.
        let _ = recording.trim();
    }
    let is_heard = !agent.is_alone(&inbox) && !inbox.hung_up.load(SeqCst);
    Ok(recording.filter(|recording| is_heard && recording.send(reports)))
}

/// Orders and signals, behind one file to wait on.
struct Inbox {
    wakeups: UnixStream,
    orders: Receiver<Order>,
    /// This process was told to stop.
    signalled: Arc<AtomicBool>,
    /// The launcher has gone, or the connection to it.
    hung_up: Arc<AtomicBool>,
}

impl Inbox {
    fn open(mut stdin: File) -> io::Result<Self> {
        let (wakeups, mut waker) = UnixStream::pair()?;
        wakeups.set_nonblocking(true)?;
        waker.set_nonblocking(true)?;
        let [signalled, hung_up]: [Arc<AtomicBool>; 2] = Default::default();
        for signal in [SIGCHLD, SIGHUP, SIGINT, SIGTERM] {
            if signal != SIGCHLD {
                signal_hook::flag::register(signal, signalled.clone())?;
            }
            signal_hook::low_level::pipe::register(signal, waker.try_clone()?)?;
        }
        let (sender, orders) = mpsc::channel();
        let gone = hung_up.clone();
        std::thread::spawn(move || {
            while let Ok(order) = wire::read(&mut stdin) {
                let _ = sender.send(order);
                let _ = waker.write(&[0]);
            }
            gone.store(true, SeqCst);
            let _ = waker.write(&[0]);
        });
        Ok(Self {
            wakeups,
            orders,
            signalled,
            hung_up,
        })
    }
}

/// How far the rank's end has come, and when the next step is due.
#[derive(Clone, Copy)]
enum Phase {
    Running,
    Lingering(Instant),
    Terminated(Instant),
    Killed(Instant),
    Gone,
}

struct Agent<'a> {
    spec: &'a Spec,
    reports: &'a Sender<Report>,
    coordinator: String,
    /// The job is ending, so there is no reason to stay once the rank has gone.
    dismissed: bool,
    family: Family,
    pipes: Pipes,
    events: Events,
    phase: Phase,
    paused: bool,
    joined_by_cables: bool,
    anchored: bool,
    /// Since the launcher last spoke, leaving out any time in which this process did not run.
    silence: Duration,
}

impl Agent<'_> {
    /// Returns when the job is ending, and the rank and all its descendants have gone.
    fn watch(&mut self, inbox: &Inbox) {
        loop {
            while matches!((&inbox.wakeups).read(&mut [0; 256]), Ok(1..)) {}
            inbox.orders.try_iter().for_each(|order| self.obey(order));
            if self.is_alone(inbox) {
                self.terminate();
            }
            if self.is_alone(inbox) || inbox.hung_up.load(SeqCst) {
                self.pipes.stop_waiting_for_credit();
                self.dismissed = true;
            }
            self.pipes
                .set_launcher_out_of_reach(self.silence > OUT_OF_REACH);
            self.pipes.pump();
            let exit = self.family.reap();
            for event in self.events.take() {
                self.joined_by_cables |= self.spec.has_cables && event == Event::Joined;
                let _ = self.reports.send(Report::Event(event));
            }
            if let Some(exit) = exit {
                self.pipes.drain();
                if exit.code() == 0 {
                    self.stand_in();
                }
                let _ = self.reports.send(Report::Exited(exit));
                if matches!(self.phase, Phase::Running) {
                    self.phase = Phase::Lingering(Instant::now() + LINGER);
                }
            }
            if !matches!(self.phase, Phase::Gone) && self.family.is_gone() {
                self.pipes.drain();
                self.phase = Phase::Gone;
            }
            let now = Instant::now();
            match self.phase {
                Phase::Gone if self.dismissed => return,
                Phase::Lingering(due) if now >= due => self.terminate(),
                Phase::Terminated(due) if now >= due => self.kill(),
                Phase::Killed(due) if now >= due => return,
                // A process may have forked as it was killed.
                Phase::Killed(_) => self.family.signal(SIGKILL),
                _ => {}
            }
            let limit = match self.phase {
                Phase::Running | Phase::Gone => BEAT,
                _ => RECHECK,
            };
            let mut interests = self.pipes.interests();
            interests.push(PollFd::new(&inbox.wakeups, PollFlags::IN));
            sys::wait_for(&mut interests, Some(limit));
            if !self.paused && self.spec.idle_timeout.is_some() {
                self.silence += now.elapsed().min(BEAT);
            }
        }
    }

    /// Whether nobody is left who wants the rank to run.
    fn is_alone(&self, inbox: &Inbox) -> bool {
        let is_overdue = self
            .spec
            .idle_timeout
            .is_some_and(|idle_timeout| self.silence > idle_timeout);
        // A launcher that is killed was heard a moment ago, and its end is then acted on at once.
        let lost_network = self.joined_by_cables && self.silence > OUT_OF_REACH;
        inbox.signalled.load(SeqCst)
            || inbox.hung_up.load(SeqCst) && !lost_network
            || is_overdue && !(self.joined_by_cables && self.anchored)
    }

    fn obey(&mut self, order: Order) {
        self.silence = Duration::ZERO;
        self.dismissed |= matches!(order, Order::End | Order::Kill | Order::Dismiss);
        match order {
            Order::Input(bytes) => self.pipes.feed(bytes),
            Order::InputEnd => self.pipes.end_input(),
            Order::Printed(stream) => self.pipes.credit(stream),
            Order::Anchored => self.anchored = true,
            Order::Interrupt => self.family.signal(SIGINT),
            Order::End => self.terminate(),
            Order::Kill => self.kill(),
            Order::Pause | Order::Resume => {
                self.paused = matches!(order, Order::Pause);
                self.family
                    .signal(if self.paused { SIGSTOP } else { SIGCONT });
            }
            Order::Beat if self.spec.idle_timeout.is_some() => {
                drop(self.reports.send(Report::Beat))
            }
            Order::Prepare(_) | Order::Start { .. } | Order::Dismiss | Order::Beat => {}
        }
    }

    /// From now on, tells any rank that waits to join that this one will never come. A job that
    /// has already joined takes no notice.
    fn stand_in(&self) {
        let (rank, coordinator) = (self.spec.rank, self.coordinator.clone());
        let secret = wire::value_of(&self.spec.env, environment::SECRET);
        let secret = secret.map(|secret| secret.into_encoded_bytes());
        let cause =
            format!("rank {rank} exited with code 0 while others were waiting for it to join");
        let next = "have every rank take the same path to mx.distributed.init()";
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(BEAT);
                boltmesh_bootstrap::refuse(
                    Some(rank),
                    &coordinator,
                    secret.as_deref(),
                    &cause,
                    next,
                );
            }
        });
    }

    fn terminate(&mut self) {
        if matches!(self.phase, Phase::Running | Phase::Lingering(_)) {
            self.family.signal(SIGTERM);
            self.family.signal(SIGCONT);
            self.phase = Phase::Terminated(Instant::now() + self.spec.grace);
        }
    }

    fn kill(&mut self) {
        if !matches!(self.phase, Phase::Killed(_) | Phase::Gone) {
            let _ = self.reports.send(Report::Killed);
            self.family.signal(SIGKILL);
            self.phase = Phase::Killed(Instant::now() + AFTER_KILL);
        }
    }
}
