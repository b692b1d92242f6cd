//! What the front and the supervisor share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use boltmesh::clock::local_time;
use boltmesh_launch::launcher::Control;
use tokio::runtime::Handle;

use crate::health::{Cable, Failure, Health, Mac, Phase};
use crate::log::Log;
use crate::options::Settings;
use crate::requests::Requests;

const REMEMBERED_FAILURES: usize = 10;

pub struct Server {
    pub settings: Settings,
    pub log: Arc<Log>,
    /// The front's thread.
    pub runtime: Handle,
    state: Mutex<State>,
}

pub struct State {
    pub health: Health,
    pub requests: Requests,
    /// The job, while there is one.
    pub job: Option<Control>,
}

impl Server {
    pub fn new(settings: Settings, log: Arc<Log>, runtime: Handle) -> Self {
        let (cluster, ranks) = (&settings.cluster, settings.cluster.hosts.len());
        let mac = |index: usize| Mac {
            host: (cluster.names.get(index).cloned()).unwrap_or("localhost".into()),
            ..Mac::default()
        };
        let cable = |(a, b)| Cable {
            macs: [a, b],
            count: cluster.matrix.devices(a, b).len(),
            working: None,
        };
        let pairs = (0..ranks).flat_map(|a| (a + 1..ranks).map(move |b| (a, b)));
        let health = Health {
            version: 1,
            model: settings.model.clone(),
            macs: (0..ranks).map(mac).collect(),
            cables: pairs.map(cable).filter(|cable| cable.count > 0).collect(),
            ..Health::default()
        };
        let (requests, job) = (Requests::new(), None);
        let state = Mutex::new(State {
            health,
            requests,
            job,
        });
        Self {
            settings,
            log,
            runtime,
            state,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn health(&self) -> Health {
        let state = self.state();
        let requests = state.requests.counts();
        Health {
            requests,
            ..state.health.clone()
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.state().health.state == Phase::Stopping
    }

    /// Ends all requests, and the job. Returns whether that has yet to end.
    pub fn stop(&self) -> bool {
        let mut state = self.state();
        state.close("the server is stopping");
        state.job.as_ref().inspect(|job| job.stop(0)).is_some()
    }

    /// Logs a failure, and keeps it for the page. `text` is a diagnostic.
    pub fn record(&self, text: &str) {
        self.log.say(format_args!("error: {text}"));
        let (cause, next) = text.rsplit_once("\n  next: ").unzip();
        let failure = Failure {
            time: local_time(SystemTime::now()),
            cause: cause.unwrap_or(text).into(),
            next: next.map(Into::into),
        };
        let failures = &mut self.state().health.failures;
        failures.insert(0, failure);
        failures.truncate(REMEMBERED_FAILURES);
    }
}

impl State {
    /// A server that is stopping stays so.
    pub fn enter(&mut self, phase: Phase, cause: Option<&str>) {
        if self.health.state != Phase::Stopping {
            (self.health.state, self.health.cause) = (phase, cause.map(Into::into));
        }
    }

    /// Enters a phase in which no engine takes requests.
    pub fn suspend(&mut self, phase: Phase, cause: &str) {
        self.enter(phase, Some(cause));
        self.requests.cut(cause);
        self.health.tokens_per_second = 0.0;
    }

    pub fn close(&mut self, cause: &str) {
        self.enter(Phase::Stopping, Some(cause));
        self.requests.close(cause);
    }
}
