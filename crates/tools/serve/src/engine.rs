//! One job of `mlx_lm.server`, from its launch to its end: it hears the ranks, and judges their progress.

use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use boltmesh_base::Diagnostic;
use boltmesh_base::text::count;
use boltmesh_launch::launcher::{End, Event, Handle, Outcome};
use boltmesh_launch::options::Cluster;
use boltmesh_launch::wire::Stream;
use boltmesh_output::{byte_size, rank_name};

use crate::health::{MacState, Phase, Rank};
use crate::output::{Output, without_name};
use crate::protocol::{self, Beat, Orders, Report};
use crate::shortcut::Shortcut;
use crate::state::Server;
use crate::{TICK, cables};

/// Ranks beat twice a second, and an idle engine steps ten times a second.
const SILENCE: Duration = Duration::from_secs(3);
/// What each token of a prefill step adds to the stall timeout. No Mac is slower than this.
const PREFILL_TOKEN: Duration = Duration::from_millis(100);
/// How long the ranks of a failed job get to end by themselves.
const LINGER: Duration = Duration::from_secs(3);
/// The first tokens also compile kernels, and may page weights in.
const WARM_UP: Duration = Duration::from_secs(300);
const RATE_WINDOW: Duration = Duration::from_secs(3);
const PROGRESS_PERIOD: Duration = Duration::from_secs(5);

/// How a job ended.
#[derive(Default)]
pub struct Ending {
    /// A diagnostic. There is none if the job was stopped on purpose.
    pub failure: Option<String>,
    /// Whether the same ranks would fail again in the same way.
    pub will_recur: bool,
    pub was_ready: bool,
    /// The most memory that each rank held.
    pub held_bytes: Vec<u64>,
}

/// What has been heard of a rank.
#[derive(Default)]
struct Heard {
    beat_at: Option<Instant>,
    held_bytes: u64,
    is_loaded: bool,
}

struct Engine<'a> {
    server: &'a Server,
    cluster: &'a Cluster,
    /// Each rank's place among all the Macs.
    members: &'a [usize],
    /// Goes to the front once the model has made tokens.
    orders: Option<Sender<Vec<u8>>>,
    ranks: Vec<Heard>,
    /// Rank 0's last.
    beat: Beat,
    stepped_at: Instant,
    progress_logged_at: Instant,
    /// When the count of tokens was what.
    tokens: VecDeque<(Instant, u64)>,
    failed_at: Option<Instant>,
    /// The cause, if it was the front that gave up on the job.
    stall: Option<String>,
    /// The first rank's own account of a failure, and whether that will recur. The library halts
    /// Python when it fails a job, so this is never the effect of another rank's failure.
    complaint: Option<(String, bool)>,
    output: Output,
    is_all_heard: bool,
}

/// Runs a job until it fails or is stopped. `on_ready` is called once it has made tokens.
pub fn run(
    server: &Arc<Server>,
    cluster: &Cluster,
    members: &[usize],
    on_ready: impl FnOnce(),
) -> Result<Ending> {
    let (orders, queue) = mpsc::channel();
    let mut errors = Vec::new();
    let say = |line: String| match line.strip_prefix("error: ") {
        Some(error) => errors.push(error.to_owned()),
        None => server.log.say(without_name(&line)),
    };
    let mut handle = match Handle::launch(
        cluster,
        &server.settings.job,
        Box::new(Orders::new(queue)),
        say,
    )? {
        Ok(handle) => handle,
        Err(code) => {
            // As in a shell, these two mean that the program cannot be run.
            let (failure, will_recur) = (Some(errors.join("\n")), matches!(code, 126 | 127));
            return Ok(Ending {
                failure,
                will_recur,
                ..Ending::default()
            });
        }
    };
    let control = handle.control();
    server.state().job = Some(control.clone());
    let _watching = cables::watch(
        server.clone(),
        handle.record().clone(),
        members.into(),
        cluster.matrix.clone(),
    );
    let _shortcut = handle.is_here(0).then(|| {
        Shortcut::open(server.clone())
            .inspect(|it| drop(orders.send(protocol::shortcut(&it.path))))
            .inspect_err(|error| {
                server.log.say(format_args!(
                    "warning: tokens will take a slower way, as TMPDIR takes no socket: {error}"
                ));
            })
    });
    let engine = Mutex::new(Engine::new(server, cluster, members, orders));
    let engine =
        || -> MutexGuard<'_, Engine> { engine.lock().unwrap_or_else(PoisonError::into_inner) };
    std::thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        let (engine, control) = (&engine, &control);
        scope.spawn(move || {
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                if engine().must_stop() {
                    control.stop(1);
                }
            }
        });
        let mut on_ready = Some(on_ready);
        for event in handle.events() {
            if let Event::Output(rank, stream, _) = event {
                control.consumed(rank, stream);
            }
            engine().hear(event);
            if let Some(call) = on_ready.take_if(|_| engine().orders.is_none()) {
                call();
            }
        }
    });
    // The cause is logged once, with the failure.
    let outcome = handle.wait(|line| {
        if !line.contains("\n  the job ended at ") {
            server.log.say(without_name(&line));
        }
    });
    server.state().job = None;
    Ok(engine().conclude(outcome?))
}

impl<'a> Engine<'a> {
    fn new(
        server: &'a Server,
        cluster: &'a Cluster,
        members: &'a [usize],
        orders: Sender<Vec<u8>>,
    ) -> Self {
        Self {
            server,
            cluster,
            members,
            orders: Some(orders),
            ranks: members.iter().map(|_| Heard::default()).collect(),
            beat: Beat::default(),
            stepped_at: Instant::now(),
            progress_logged_at: Instant::now(),
            tokens: VecDeque::new(),
            failed_at: None,
            stall: None,
            complaint: None,
            output: Output::new(members.len()),
            is_all_heard: false,
        }
    }

    fn name(&self, rank: usize) -> String {
        rank_name(rank, self.cluster.names.get(rank).map(String::as_str))
    }

    fn hear(&mut self, event: Event) {
        match event {
            Event::Started(rank, pid) => {
                let health = &mut self.server.state().health;
                let mac = &mut health.macs[self.members[rank]];
                (mac.rank, mac.state) = (Some(rank), MacState::Loading);
                let host = mac.host.clone();
                health.ranks.push(Rank { rank, host, pid });
                health.ranks.sort_by_key(|it| it.rank);
            }
            Event::Output(rank, stream, bytes) => {
                let text = self.output.complete(rank, stream, &bytes);
                text.lines().for_each(|line| self.read(rank, stream, line));
            }
            Event::Failed { rank, blamed } => {
                let blamed = blamed
                    .filter(|&blamed| blamed < self.ranks.len())
                    .unwrap_or(rank);
                self.fail(blamed, &format!("{} has failed", self.name(blamed)));
            }
            // It goes on over its cables, and only rank 0 has to be heard.
            Event::Ended(1.., End::Detached) => {}
            Event::Ended(rank, end) => {
                self.is_all_heard |= rank == 0 && matches!(end, End::Exited(_));
                self.server
                    .state()
                    .health
                    .ranks
                    .retain(|it| it.rank != rank);
                self.fail(rank, &format!("{} has ended", self.name(rank)));
            }
            Event::Message(line) => self.server.log.say(without_name(&line)),
        }
    }

    fn read(&mut self, rank: usize, stream: Stream, line: &str) {
        if let Some(report) = Report::parse(line).filter(|_| stream == Stream::Stdout) {
            return self.obey(rank, report);
        }
        if self.output.is_news(rank, line, self.is_meant_to_end()) {
            (self.server.log).say(format_args!("[{rank}] {}", without_name(line)));
        }
    }

    fn is_meant_to_end(&self) -> bool {
        let phase = self.server.state().health.state;
        self.failed_at.is_none() && matches!(phase, Phase::Restarting | Phase::Stopping)
    }

    fn obey(&mut self, rank: usize, report: Report) {
        let server = self.server;
        match report {
            Report::Answer { id, piece } => server.state().requests.deliver(id, piece),
            Report::Taken { id } => server.state().requests.taken(id),
            Report::Beat(beat) => self.note_beat(rank, beat),
            Report::Loaded {
                weights_bytes,
                has_files,
            } => {
                (self.ranks[rank].is_loaded, self.stepped_at) = (true, Instant::now());
                let mac = &mut server.state().health.macs[self.members[rank]];
                (mac.weights_bytes, mac.has_files) = (weights_bytes, has_files);
            }
            Report::Ready { context } if self.failed_at.is_none() => {
                let mut state = server.state();
                state.health.context = Some(context);
                for &member in self.members {
                    state.health.macs[member].state = MacState::Serving;
                }
                state.enter(Phase::Ready, None);
                self.orders
                    .take()
                    .into_iter()
                    .for_each(|orders| state.requests.open(orders));
                self.stepped_at = Instant::now();
            }
            Report::Ready { .. } => {}
            Report::Failed { cause, will_recur } => {
                let cause = format!("{}: {cause}", self.name(rank));
                self.fail(rank, cause.lines().next().unwrap_or_default());
                self.complaint.get_or_insert((cause, will_recur));
            }
        }
    }

    fn note_beat(&mut self, rank: usize, beat: Beat) {
        let (now, heard) = (Instant::now(), &mut self.ranks[rank]);
        (heard.beat_at, heard.held_bytes) = (Some(now), heard.held_bytes.max(beat.memory_bytes));
        let mut state = self.server.state();
        state.health.macs[self.members[rank]].memory_bytes = beat.memory_bytes;
        if rank != 0 {
            return;
        }
        if beat.steps != self.beat.steps {
            self.stepped_at = now;
        }
        self.tokens.retain(|&(at, _)| now - at <= RATE_WINDOW);
        let rate = |&(at, tokens): &(Instant, u64)| {
            beat.tokens.saturating_sub(tokens) as f64 / (now - at).max(TICK).as_secs_f64()
        };
        state.health.tokens_per_second = self.tokens.front().map_or(0.0, rate);
        self.tokens.push_back((now, beat.tokens));
        state.health.tokens += beat.tokens.saturating_sub(self.beat.tokens);
        state.health.progress = beat.progress.clone();
        drop(state);
        if let Some(it) = &beat.progress
            && now - self.progress_logged_at >= PROGRESS_PERIOD
        {
            self.progress_logged_at = now;
            let [done, total] = [it.bytes, it.total_bytes].map(byte_size);
            (self.server.log).say(format_args!("{}: {done} of {total}", it.task));
        }
        self.beat = beat;
    }

    /// Tells the clients at once. The full cause is known only when all ranks have ended.
    fn fail(&mut self, rank: usize, cause: &str) {
        if self.failed_at.is_none() && !self.is_meant_to_end() {
            let mut state = self.server.state();
            self.failed_at = Some(Instant::now());
            state.health.macs[self.members[rank]].state = MacState::Failed;
            state.suspend(Phase::Restarting, cause);
        }
    }

    /// Judges the job's progress. Returns whether it has failed, and has not ended by itself.
    fn must_stop(&mut self) -> bool {
        if let Some(at) = self.failed_at {
            return self.stall.is_some() || at.elapsed() > LINGER;
        }
        // Loading may take hours. The library reports a rank that freezes meanwhile.
        if !self.ranks[0].is_loaded {
            return false;
        }
        let still = self.stepped_at.elapsed();
        let is_silent = |rank: usize| {
            self.ranks[rank]
                .beat_at
                .is_none_or(|at| at.elapsed() > SILENCE)
        };
        let silent = (0..self.ranks.len()).find(|&rank| still > SILENCE && is_silent(rank));
        let cause = || match silent {
            Some(rank) => format!(
                "{} has been silent for {} s",
                self.name(rank),
                still.as_secs()
            ),
            None => format!(
                "{} has made no progress for {} s",
                self.name(0),
                still.as_secs()
            ),
        };
        let prefill = PREFILL_TOKEN * self.beat.prefill_tokens * u32::from(silent.is_none());
        let warm_up = WARM_UP * u32::from(self.orders.is_some());
        if still > self.server.settings.stall_timeout + prefill + warm_up {
            let (cause, next) = (
                cause(),
                "if the model is only slow, give a longer --stall-timeout",
            );
            self.fail(silent.unwrap_or(0), &cause);
            self.stall = Some(Diagnostic::new(cause, next).to_string());
            return true;
        }
        let mut state = self.server.state();
        if matches!(state.health.state, Phase::Ready | Phase::Stalled) {
            let is_idle = state.requests.counts().running == 0 && self.beat.prefill_tokens == 0;
            match silent.is_some() || (is_idle && still > SILENCE) {
                true => state.enter(Phase::Stalled, Some(&cause())),
                false => state.enter(Phase::Ready, None),
            }
            for (rank, &member) in self.members.iter().enumerate() {
                let is_cause = silent == Some(rank);
                state.health.macs[member].state = if is_cause {
                    MacState::Silent
                } else {
                    MacState::Serving
                };
            }
        }
        false
    }

    fn conclude(&mut self, outcome: Outcome) -> Ending {
        let complaint = self.complaint.take();
        let (complaint, will_recur) = complaint.filter(|_| self.stall.is_none()).unzip();
        // The launcher knows how a rank died, and the library why it failed a job whose ranks lived.
        let library = self.output.library_error.take();
        let ended = match outcome.cause {
            Some(cause) if cause.contains("\n  next: ") => Some(cause),
            cause => library.or(cause),
        };
        let mut state = self.server.state();
        let so_far = (state.health.cause.clone())
            .unwrap_or_else(|| format!("{} ended", count(self.ranks.len(), "rank")));
        let failure = self
            .failed_at
            .map(|_| (self.stall.take().or(complaint).or(ended)).unwrap_or(so_far.clone()));
        let cause = failure
            .as_deref()
            .and_then(|it| it.lines().next())
            .unwrap_or(&so_far);
        state.enter(Phase::Restarting, Some(cause));
        state.requests.reclaim(cause, self.is_all_heard);
        let health = &mut state.health;
        (health.ranks, health.progress, health.tokens_per_second) = (Vec::new(), None, 0.0);
        health
            .cables
            .iter_mut()
            .for_each(|cable| cable.working = None);
        for &member in self.members {
            let mac = &mut health.macs[member];
            (mac.rank, mac.weights_bytes, mac.memory_bytes) = (None, 0, 0);
            if mac.state != MacState::Failed {
                mac.state = MacState::Unused;
            }
        }
        Ending {
            failure,
            will_recur: will_recur == Some(true),
            was_ready: self.orders.is_none(),
            held_bytes: self.ranks.iter().map(|rank| rank.held_bytes).collect(),
        }
    }
}
