//! Decides when the model is started, and on which Macs.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, bail};
use boltmesh_base::Diagnostic;
use boltmesh_base::text::{count, shell_word};

use crate::TICK;
use crate::engine::{self, Ending};
use crate::health::{MacState, Phase};
use crate::macs::{self, Mac};
use crate::state::Server;

/// The pause before a restart begins at the first and doubles up to the second.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(60));
/// While the model does load between failures, the pause stays below this.
const BACKOFF_WHILE_IT_LOADS: Duration = Duration::from_secs(4);
/// A job that lasts this long has the next pause start afresh.
const STABLE: Duration = Duration::from_secs(60);
/// A model that has never answered is given up after this many failures.
const FIRST_ATTEMPTS: u32 = 3;
/// How often Macs that are not in use are asked how they are.
const PROBE_PERIOD: Duration = Duration::from_secs(2);
/// macOS may take this long to unwire a rank's memory, and to show its GPU as idle.
const SETTLE: Duration = Duration::from_secs(10);
/// How long a set of Macs that could not serve is left alone.
const RETRY: Duration = Duration::from_secs(600);
/// For how many `--mac-timeout`s a service keeps trying to load. It may start before the network or a disk.
const SERVICE_TIMEOUTS: u32 = 20;

struct Supervisor<'a> {
    server: &'a Arc<Server>,
    macs: Vec<Mac>,
    /// The Macs of the last job that was ready.
    served: Option<Vec<usize>>,
    /// The sets of Macs that could not serve, and when they were tried.
    rejected: Vec<(Vec<usize>, Instant)>,
}

/// Returns why it has given up, or anything once the server is stopping.
pub fn run(server: &Arc<Server>) -> Error {
    let macs = server
        .health()
        .macs
        .into_iter()
        .map(|mac| Mac::named(mac.host));
    let mut supervisor = Supervisor {
        server,
        macs: macs.collect(),
        served: None,
        rejected: Vec::new(),
    };
    let Err(error) = supervisor.keep_serving();
    server.state().close(&format!("{error:#}"));
    error
}

impl Supervisor<'_> {
    fn keep_serving(&mut self) -> Result<std::convert::Infallible> {
        let (server, settings) = (self.server, &self.server.settings);
        let (mut pause, mut failures, mut is_first) = (BACKOFF.0, 0, true);
        let mut hopeless_since = None;
        loop {
            let members = self.choose(is_first)?;
            if settings.sets_wired_limit {
                macs::set_wired_limits(server, &self.macs, &members);
            } else if is_first {
                macs::suggest_wired_limits(server, &self.macs);
            }
            server.state().health.restarts += u64::from(!std::mem::take(&mut is_first));
            let (start, before) = (Instant::now(), self.served.clone());
            let ending = self.serve_on(&members);
            self.sleep(Duration::ZERO)?;
            if ending.was_ready {
                (self.served, hopeless_since) = (Some(members.clone()), None);
            }
            let Some(failure) = ending.failure else {
                continue;
            };
            failures += 1;
            let is_hopeless =
                ending.will_recur || (self.served.is_none() && failures >= FIRST_ATTEMPTS);
            let is_all = members.len() == self.macs.len();
            let is_new = |before: &Vec<usize>| members.iter().any(|mac| !before.contains(mac));
            if !ending.was_ready
                && (before.as_ref().is_some_and(is_new) || (ending.will_recur && !is_all))
            {
                self.rejected.push((members, Instant::now()));
            } else if is_hopeless
                && hopeless_since.get_or_insert_with(Instant::now).elapsed() >= self.grace()
            {
                bail!(failure);
            }
            server.record(&failure);
            if ending.was_ready {
                pause = if start.elapsed() > STABLE {
                    BACKOFF.0
                } else {
                    pause.min(BACKOFF_WHILE_IT_LOADS)
                };
            }
            server
                .log
                .say(format_args!("restarting in {} s", pause.as_secs_f32()));
            self.sleep(pause)?;
            pause = (2 * pause).min(BACKOFF.1);
        }
    }

    /// How long a fault that looks lasting is given to pass. An owner watches only a first start.
    fn grace(&self) -> Duration {
        let settings = &self.server.settings;
        match (settings.is_service, &self.served) {
            (true, _) => settings.mac_timeout * SERVICE_TIMEOUTS,
            (false, Some(_)) => settings.mac_timeout,
            (false, None) => Duration::ZERO,
        }
    }

    /// Fails if the server is stopping.
    fn sleep(&self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while !self.server.is_stopping() {
            if start.elapsed() >= time {
                return Ok(());
            }
            std::thread::sleep(TICK);
        }
        bail!("the server is stopping")
    }

    /// Waits for the Macs that last served, and after a while for as many as can.
    fn choose(&mut self, is_first: bool) -> Result<Vec<usize>> {
        let all: Vec<_> = (0..self.macs.len()).collect();
        let timeout = self.server.settings.mac_timeout;
        let (start, mut told) = (Instant::now(), Vec::new());
        loop {
            macs::probe(self.server, &mut self.macs, &all);
            let has_files = self.has_files();
            macs::mark_cut_off(self.server, &mut self.macs, has_files);
            let obstacles = self.macs.iter().filter_map(|mac| mac.obstacle.as_ref());
            let mut obstacles: Vec<_> = obstacles.map(|(_, it)| it.clone()).collect();
            obstacles.dedup();
            // The owner is watching a first start, and may have mistyped a name. A service may
            // start before the other Macs have.
            if is_first && !self.server.settings.is_service && !obstacles.is_empty() {
                let errors: Vec<_> = obstacles.iter().map(ToString::to_string).collect();
                return Err(anyhow!(errors.join("\nerror: ")));
            }
            for (index, mac) in self.macs.iter().enumerate() {
                if let Some((state, obstacle)) = &mac.obstacle
                    && (*state == MacState::Away || start.elapsed() >= SETTLE.min(timeout))
                    && !told.contains(&(mac.name.clone(), *state))
                    && (self.served.as_ref()).is_none_or(|served| served.contains(&index))
                {
                    told.push((mac.name.clone(), *state));
                    self.server.record(&obstacle.to_string());
                }
            }
            let is_missed = |&index: &usize| self.macs[index].obstacle.is_some();
            let is_late = start.elapsed() >= timeout
                || !self.served.as_ref().unwrap_or(&all).iter().any(is_missed);
            let group = self.best_group(&self.macs).filter(|_| is_late);
            // With every Mac back there is nothing else to wait for.
            if let Some(group) = group.or(obstacles.is_empty().then(|| all.clone())) {
                return Ok(group);
            }
            let cause = match is_late {
                true => format!(
                    "{}, and the Macs that are left cannot serve the model",
                    obstacles[0].cause
                ),
                false => obstacles[0].cause.clone(),
            };
            if self.server.health().cause.as_ref() != Some(&cause) {
                self.server.log.say(format_args!("waiting: {cause}"));
                self.server.state().suspend(Phase::Waiting, &cause);
            }
            self.sleep(PROBE_PERIOD)?;
        }
    }

    /// The most Macs that may be able to serve now.
    fn best_group(&self, macs: &[Mac]) -> Option<Vec<usize>> {
        let (matrix, has_files) = (&self.server.settings.cluster.matrix, self.has_files());
        let is_rejected = |group: &[usize]| {
            (self.rejected.iter()).any(|(it, at)| it == group && at.elapsed() < RETRY)
        };
        let suits = |group: &[usize]| has_files(group) && !is_rejected(group);
        // If a Mac that has come back spoils the set, those that last served are still good.
        let has_served = |mac| self.served.as_ref().is_some_and(|it| it.contains(&mac));
        macs::largest_group(matrix, macs, |_| true, suits)
            .or_else(|| macs::largest_group(matrix, macs, has_served, suits))
    }

    /// Tells whether a set of Macs may have the model's files.
    fn has_files(&self) -> impl Fn(&[usize]) -> bool + use<> {
        let holders = self.holders();
        move |group| holders.is_empty() || holders.iter().any(|it| group.contains(it))
    }

    /// The Macs that had the model's files when they last loaded it.
    fn holders(&self) -> Vec<usize> {
        let macs = self.server.health().macs;
        (0..macs.len())
            .filter(|&index| macs[index].has_files)
            .collect()
    }

    fn serve_on(&mut self, members: &[usize]) -> Ending {
        let (server, settings) = (self.server, &self.server.settings);
        let others: Vec<_> = (0..self.macs.len())
            .filter(|it| !members.contains(it))
            .collect();
        let place = match (&settings.cluster.names[..], &others[..]) {
            ([], _) => format!("{} of this machine", count(members.len(), "rank")),
            (_, []) => macs::names(&self.macs, members.iter().copied()),
            _ => format!(
                "{}, without {}",
                macs::names(&self.macs, members.iter().copied()),
                macs::names(&self.macs, others.iter().copied())
            ),
        };
        server
            .log
            .say(format_args!("loading {} on {place}", settings.model));
        let cause = server.health().cause;
        server.state().enter(Phase::Loading, cause.as_deref());
        let this = &*self;
        let run = || {
            let mut cluster = macs::cluster_of(server, &this.macs, members)?;
            // At each start, since a service may begin while some of its Macs are away.
            if settings
                .sync
                .apply(&mut cluster, &settings.python)?
                .is_some()
            {
                bail!(Diagnostic::new(
                    "--sync-python did not finish",
                    "check the Macs with boltmesh doctor"
                ));
            }
            if !others.is_empty() && this.served.is_some() {
                // Fewer Macs never download the model by themselves.
                cluster.env.push(("HF_HUB_OFFLINE".into(), "1".into()));
            }
            std::thread::scope(|scope| {
                let (_serving, ended) = mpsc::channel();
                if !others.is_empty() {
                    scope.spawn(|| this.await_return(members, &others, ended));
                }
                engine::run(server, &cluster, members, || this.announce(&place))
            })
        };
        let ending = run().unwrap_or_else(|error| Ending {
            failure: Some(boltmesh_output::explain(&error)),
            ..Ending::default()
        });
        if let Some(failure) = &ending.failure {
            server.state().suspend(
                Phase::Restarting,
                failure.lines().next().unwrap_or_default(),
            );
        }
        for (&member, &held) in members.iter().zip(&ending.held_bytes) {
            self.macs[member].held_bytes = Some(held);
        }
        self.rejected.retain(|(_, at)| at.elapsed() < RETRY);
        ending
    }

    fn announce(&self, place: &str) {
        let (settings, log) = (&self.server.settings, &self.server.log);
        let holders = macs::names(&self.macs, self.holders());
        let is_one_of_several = self.macs.iter().any(|mac| mac.name == holders)
            && self.macs.iter().any(|mac| mac.name != holders);
        if self.served.is_none() && is_one_of_several {
            log.say(format_args!(
                "note: only {holders} has the model's files, so the server cannot go on without it; \
                 boltmesh copy {} puts them on every Mac",
                shell_word(&settings.model)
            ));
        }
        let (address, context) = (
            settings.own_address(),
            self.server.health().context.unwrap_or(0),
        );
        log.say(format_args!(
            "ready on {place}, with a context of {context} tokens"
        ));
        if self.served.is_none() {
            log.keep(format_args!("serving at http://{address}"));
            // The server is of use even if nobody reads this.
            let _ = boltmesh_output::print(format!(
                "OpenAI API: http://{address}/v1\npage: http://{address}/\n"
            ));
        }
    }

    /// Stops the job once more Macs could serve and no request has come for a while.
    fn await_return(&self, members: &[usize], others: &[usize], ended: Receiver<()>) {
        let (server, mut macs) = (self.server, self.macs.clone());
        // A Mac that serves is not asked, and its ports may have come up since.
        members.iter().for_each(|&it| macs[it].down.clear());
        while ended.recv_timeout(PROBE_PERIOD) == Err(RecvTimeoutError::Timeout) {
            macs::probe(server, &mut macs, others);
            macs::mark_cut_off(server, &mut macs, |group| group.contains(&members[0]));
            let Some(group) = self.best_group(&macs).filter(|it| it.len() > members.len()) else {
                continue;
            };
            let mut state = server.state();
            if state.health.state == Phase::Ready
                && state.requests.is_idle_for(server.settings.mac_timeout)
            {
                let back = macs::names(&macs, group.into_iter().filter(|it| !members.contains(it)));
                let cause = format!("taking {back} back");
                state.suspend(Phase::Restarting, &cause);
                state.job.iter().for_each(|job| job.stop(0));
                drop(state);
                return server.log.say(cause);
            }
        }
    }
}
