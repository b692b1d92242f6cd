//! The launcher's event loop: it hears the agents, and ends the job in stages.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use boltmesh::events;
use boltmesh_base::Diagnostic;
use boltmesh_base::text::{list, printable};

use super::blame::{self, End, Ending, History};
use super::collector::Collector;
use super::connection::{Connection, Process};
use super::control::{Command, Control, Event, Outcome};
use super::input::Input;
use super::tracebacks::Tracebacks;
use crate::options::Cluster;
use crate::sys;
use crate::wire::{BEAT, OUT_OF_REACH, Order, Ready, Report, Stream};

/// How long ranks have to end by themselves. The library tells them of a failure within 2 s.
const MOMENT: Duration = Duration::from_millis(2500);
/// How long after SIGKILL an agent that has not finished is given up.
const OVERTIME: Duration = Duration::from_secs(10);

struct Rank {
    orders: Sender<Order>,
    /// `None` once the agent has gone.
    agent: Option<Process>,
    /// The process and its directory, if they are on this machine.
    local: Option<(i32, PathBuf)>,
    heard_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Running,
    /// The job is over, and the ranks have a moment to notice.
    Draining,
    Terminating,
    Killing,
}

pub struct Monitor {
    pub control: Control,
    /// Whether each rank is on the launcher's machine.
    pub are_here: Vec<bool>,
    commands: Receiver<Command>,
    events: VecDeque<Event>,
    ranks: Vec<Rank>,
    histories: Vec<History>,
    input: Input,
    tracebacks: Tracebacks,
    collector: Option<Collector>,
    cluster: Cluster,
    /// The ranks that were named for running on long after another had ended.
    stragglers: Vec<usize>,
    stage: Stage,
    /// When the stage is over.
    due: Option<Instant>,
    paused_at: Option<Instant>,
    /// The exit code, if the job was stopped from outside before any rank failed.
    stopped: Option<u8>,
}

impl Monitor {
    pub fn new(
        cluster: &Cluster,
        agents: Vec<(Connection, Ready)>,
        coordinator: String,
        source: Box<dyn Read + Send>,
        collector: Option<Collector>,
    ) -> Result<Self> {
        let (sender, commands) = mpsc::channel();
        let control = Control(sender);
        let relay = control.clone();
        let input = Input::new(agents.len(), source, move |chunk| {
            relay.send(Command::Input(chunk))
        })
        .context("cannot create a temporary file; check TMPDIR")?;
        let is_here = |(host, (_, ready)): (&Option<_>, &(_, Ready))| {
            host.is_none() || ready.ssh_ends.as_ref().is_some_and(|(from, to)| from == to)
        };
        let are_here: Vec<_> = cluster.hosts.iter().zip(&agents).map(is_here).collect();
        control.send(Command::TellAll(Order::Start { coordinator }));
        if cluster.matrix.has_cables() && are_here.contains(&true) {
            control.send(Command::TellAll(Order::Anchored));
        }
        let listen = |(rank, (connection, _)): (usize, (Connection, _))| {
            let relay = control.clone();
            let (orders, process) =
                connection.listen(move |heard| relay.send(Command::Rank(rank, heard)));
            Rank {
                orders,
                agent: Some(process),
                local: None,
                heard_at: Instant::now(),
            }
        };
        Ok(Self {
            ranks: agents.into_iter().enumerate().map(listen).collect(),
            histories: cluster.hosts.iter().map(History::on).collect(),
            control,
            are_here,
            commands,
            events: VecDeque::new(),
            input,
            collector,
            cluster: cluster.clone(),
            stragglers: Vec::new(),
            tracebacks: Tracebacks::new(cluster.hosts.len()),
            stage: Stage::Running,
            due: None,
            paused_at: None,
            stopped: None,
        })
    }

    /// `None` once every agent has gone.
    pub fn next_event(&mut self) -> Option<Event> {
        while self.events.is_empty() && self.ranks.iter().any(|rank| rank.agent.is_some()) {
            if let Err(error) = self.feed() {
                self.lose_input(&error);
            }
            let held = (0..self.ranks.len()).filter_map(|rank| self.tracebacks.due(rank));
            let due = held
                .chain(self.due)
                .min()
                .filter(|_| self.paused_at.is_none());
            let wait = due.map_or(BEAT, |due| due.saturating_duration_since(Instant::now()));
            if let Ok(command) = self.commands.recv_timeout(wait.min(BEAT)) {
                self.obey(command);
            }
            if self.paused_at.is_none() {
                self.keep_time();
            }
        }
        self.events.pop_front()
    }

    /// Does what has become due.
    fn keep_time(&mut self) {
        let now = Instant::now();
        for rank in 0..self.ranks.len() {
            if self.tracebacks.due(rank).is_some_and(|due| due <= now) {
                self.release_traceback(rank);
            }
            // A job that has failed does not wait for a Mac that is out of reach.
            let silence = now - self.ranks[rank].heard_at;
            let is_remote = self.histories[rank].host.is_some();
            if is_remote && self.stage >= Stage::Terminating && silence > OVERTIME {
                self.give_up(rank);
            }
        }
        if self.due.is_some_and(|due| due <= now) {
            self.escalate();
        }
        if self.stage == Stage::Running && self.stragglers.is_empty() {
            self.mention_stragglers(now);
        }
    }

    /// Once a rank has left, nobody watches the heartbeats of the last ones.
    fn mention_stragglers(&mut self, now: Instant) {
        let timeout = self.cluster.timeout;
        self.stragglers = blame::stragglers(&self.histories, now, timeout);
        if !self.stragglers.is_empty() {
            let names = list(self.stragglers.iter().map(|&rank| self.name(rank)));
            self.warn(format_args!(
                "still waiting for {names}, {} s after the other ranks ended; if a rank is frozen, Ctrl-C ends it",
                timeout.as_secs_f32()
            ));
        }
    }

    /// Says what there is to say of the job as a whole.
    pub fn conclude(&self, mut say: impl FnMut(String)) -> Outcome {
        let ranks = &self.histories;
        let silent = (0..ranks.len()).filter(|&rank| blame::was_silent(rank, ranks));
        let silent: Vec<_> = silent.map(|rank| self.name(rank)).collect();
        if !silent.is_empty() && self.cluster.matrix.has_cables() {
            say(format!(
                "boltmesh: warning: the cables of {} could not be emptied, as that takes both ends; \
                 this can hang Apple's driver, so restart the Macs at their ends if the next job does not start",
                list(silent)
            ));
        }
        let was_stopped =
            |rank: &usize| ranks[*rank].ending.as_ref().is_some_and(|it| it.signalled);
        let stopped = self.stragglers.iter().copied().filter(was_stopped);
        let mut outcome = Outcome {
            code: self.stopped.unwrap_or(0),
            cause: None,
            unclosed: blame::unclosed(ranks).chain(stopped).collect(),
        };
        let ran_apart =
            ranks.len() > 1 && ranks.iter().all(|rank| rank.imported_mlx && !rank.joined);
        match blame::failed_rank(ranks) {
            _ if self.stopped.is_some() => {}
            Some(rank) => {
                let alike = self.tracebacks.sharers(rank);
                let cause = blame::describe(rank, ranks, alike, self.cluster.uses_rdma());
                let time = boltmesh::clock::local_time(SystemTime::now());
                say(format!("error: {cause}\n  the job ended at {time}"));
                outcome.code = ranks[rank].ending.as_ref().map_or(1, |it| it.how.code());
                outcome.cause = Some(cause);
            }
            None if ran_apart => say(format!(
                "boltmesh: warning: no rank called mx.distributed.init(), so the program ran as {} separate copies",
                ranks.len()
            )),
            None => {}
        }
        outcome
    }

    fn name(&self, rank: usize) -> String {
        self.histories[rank].name(rank)
    }

    fn warn(&mut self, warning: impl std::fmt::Display) {
        let line = format!("boltmesh: warning: {warning}");
        self.events.push_back(Event::Message(line));
    }

    fn release_traceback(&mut self, rank: usize) {
        let bytes = self.tracebacks.release(rank);
        if !bytes.is_empty() {
            self.events
                .push_back(Event::Output(rank, Stream::Stderr, bytes));
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::TellAll(order) => self.tell_all(&order),
            Command::Rank(rank, Ok(report)) => self.hear(rank, report),
            Command::Rank(rank, Err(last_words)) => self.lose(rank, last_words),
            Command::Input(chunk) => {
                if let Err(error) = self.input.push(&chunk) {
                    self.lose_input(&error);
                }
            }
            Command::Consumed(rank, stream) => {
                let _ = self.ranks[rank].orders.send(Order::Printed(stream));
            }
            Command::Stop(code) => self.stop(code, Stage::Terminating),
            Command::Interrupt(_) if self.stage > Stage::Running => self.escalate(),
            Command::Interrupt(code) => {
                self.tell_all(&Order::Interrupt);
                self.stop(code, Stage::Draining);
            }
            Command::Pause(true) => {
                self.paused_at = Some(Instant::now());
                self.tell_all(&Order::Pause);
            }
            Command::Pause(false) => {
                let pause = self.paused_at.take().map(|at| at.elapsed());
                self.due = self.due.map(|due| due + pause.unwrap_or_default());
                (self.ranks.iter_mut()).for_each(|rank| rank.heard_at = Instant::now());
                self.tell_all(&Order::Resume);
            }
        }
    }

    fn hear(&mut self, rank: usize, report: Report) {
        self.ranks[rank].heard_at = Instant::now();
        match report {
            Report::Output(stream, mut bytes) => {
                if stream == Stream::Stderr {
                    self.histories[rank].note_stderr(&bytes);
                    bytes = self.tracebacks.take(rank, bytes, Instant::now());
                }
                // Also when all is held, so that the chunk's credit returns.
                self.events.push_back(Event::Output(rank, stream, bytes));
            }
            Report::Event(event) => {
                let outages = self.histories.iter().map(|history| history.outages).max();
                self.histories[rank].note_event(&event);
                if let events::Event::Failed { rank: blamed, .. } = event {
                    self.events.push_back(Event::Failed { rank, blamed });
                }
                // Every rank tells of an outage, some only once it is over.
                if let events::Event::NetworkLost { warning } = event
                    && Some(self.histories[rank].outages) > outages
                {
                    self.warn(printable(&warning));
                }
            }
            Report::InputTaken => self.input.taken(rank),
            Report::InputClosed => self.input.close(rank),
            Report::Started { pid, scratch } => {
                let is_local = self.histories[rank].host.is_none();
                self.ranks[rank].local = is_local.then_some((pid, scratch));
                self.events.push_back(Event::Started(rank, pid));
            }
            Report::Exited(exit) => self.record(rank, End::Exited(exit)),
            Report::Refused(refusal) => self.record(rank, End::Refused(refusal)),
            Report::Killed => self.warn(format_args!(
                "{} did not end on SIGTERM and gets SIGKILL; a Mac may keep its memory wired until it restarts",
                self.name(rank)
            )),
            Report::Trace(news) => {
                let host = self.histories[rank].host.as_deref().unwrap_or_default();
                let heard = self.collector.as_mut().map(|collector| collector.hear(rank, host, news));
                if let Some(Err(error)) = heard {
                    self.warn(format_args!("cannot store rank {rank}'s trace: {error}"));
                }
            }
            Report::Ready(_) | Report::Beat => {}
        }
    }

    /// An agent has gone. If it went before its rank, does what it would have done.
    fn lose(&mut self, rank: usize, last_words: String) {
        self.ranks[rank].agent = None;
        self.release_traceback(rank);
        if self.histories[rank].ending.is_none() {
            if let Some((pid, scratch)) = self.ranks[rank].local.take() {
                sys::kill(-pid, libc::SIGKILL);
                let _ = std::fs::remove_dir_all(scratch);
            }
            if !self.may_run_detached(rank) {
                return self.record(rank, End::Lost(last_words));
            }
            self.warn(format_args!(
                "ssh to {} ended while the network was down; the rank goes on over its cables, but gets no more input, and its output is lost",
                self.name(rank)
            ));
            self.record(rank, End::Detached);
        }
    }

    /// macOS ends a connection after about a minute of outage. The other ranks still watch this one,
    /// and its failure would be theirs, so one of them must be left to report.
    fn may_run_detached(&self, rank: usize) -> bool {
        let detached = self.histories.iter().filter(|it| it.is_detached()).count();
        self.stage == Stage::Running
            && self.cluster.matrix.has_cables()
            && self.histories.iter().any(|history| history.joined)
            && self.histories[rank].host.is_some()
            && self.ranks[rank].heard_at.elapsed() > OUT_OF_REACH
            && detached + 1 < self.ranks.len()
    }

    fn record(&mut self, rank: usize, how: End) {
        self.input.close(rank);
        self.release_traceback(rank);
        let signalled = self.stage >= Stage::Terminating;
        if how.code() != 0 {
            self.enter(Stage::Draining);
        }
        self.events.push_back(Event::Ended(rank, how.clone()));
        self.histories[rank].ending = Some(Ending {
            how,
            at: Instant::now(),
            signalled,
        });
        if self.histories.iter().all(|it| it.ending.is_some()) {
            self.tell_all(&Order::Dismiss);
        }
    }

    fn feed(&mut self) -> io::Result<()> {
        for (index, rank) in self.ranks.iter().enumerate() {
            if let Some(order) = self.input.next_order(index)? {
                let _ = rank.orders.send(order);
            }
        }
        Ok(())
    }

    fn lose_input(&mut self, error: &io::Error) {
        (0..self.ranks.len()).for_each(|rank| self.input.close(rank));
        let cause = format!("cannot keep the input for ranks that have yet to read it: {error}");
        let error = Diagnostic::new(cause, "free some space in TMPDIR");
        self.events
            .push_back(Event::Message(format!("error: {error}")));
        self.stop(1, Stage::Terminating);
    }

    /// Ends the job for a reason that is no rank's.
    fn stop(&mut self, code: u8, stage: Stage) {
        if self.stage == Stage::Running {
            self.stopped = Some(code);
        }
        self.enter(stage);
    }

    fn escalate(&mut self) {
        match self.stage {
            Stage::Running | Stage::Draining => self.enter(Stage::Terminating),
            Stage::Terminating => self.enter(Stage::Killing),
            Stage::Killing => (0..self.ranks.len()).for_each(|rank| self.give_up(rank)),
        }
    }

    fn give_up(&mut self, rank: usize) {
        if let Some(process) = &self.ranks[rank].agent {
            process.kill();
            self.lose(rank, "it stopped answering".into());
        }
    }

    fn enter(&mut self, stage: Stage) {
        if stage <= self.stage {
            return;
        }
        let length = match stage {
            Stage::Running | Stage::Draining => MOMENT,
            Stage::Terminating => {
                self.tell_all(&Order::End);
                self.cluster.grace
            }
            Stage::Killing => {
                self.tell_all(&Order::Kill);
                OVERTIME
            }
        };
        (self.stage, self.due) = (stage, Some(Instant::now() + length));
    }

    fn tell_all(&self, order: &Order) {
        for rank in &self.ranks {
            let _ = rank.orders.send(order.clone());
        }
    }
}
