//! A job that its owner can watch, stop and wait for.

use std::io::Read;

use anyhow::Result;
use boltmesh_output::random;

use super::collector::Collector;
use super::monitor::Monitor;
use super::{Control, Event, Job, Outcome, address, prepare};
use crate::options::{Cluster, Link};
use crate::registry::{Kind, Record, Registration};
use crate::virtual_device::VirtualDevice;
use crate::wire::Program;
use crate::{build, environment};

/// The job advances only while its events are read. Dropping the handle ends the ranks.
pub struct Handle {
    monitor: Monitor,
    device: Option<VirtualDevice>,
    record: Record,
    _registration: Option<Registration>,
}

impl Handle {
    /// Prepares the ranks, which all get `input`. `say` gets the warnings and errors of this step.
    /// The inner error is the exit code of a job that cannot start.
    pub fn launch(
        cluster: &Cluster,
        job: &Job,
        input: Box<dyn Read + Send>,
        mut say: impl FnMut(String),
    ) -> Result<Result<Self, u8>> {
        let name = match &job.program {
            Program::User { name, .. } => build::mpi_library().map(|_| name.to_string_lossy())?,
            Program::Boltmesh => {
                let command = job.args[0].to_string_lossy();
                format!("boltmesh {}", command.trim_start_matches('_')).into()
            }
        };
        let is_virtual = cluster.link == Some(Link::Virtual);
        let device = is_virtual
            .then(|| VirtualDevice::create(cluster))
            .transpose()?;
        let secret: String = random::<32>()?
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let env = [(environment::SECRET.into(), secret.clone().into())];
        let (connections, answers) = match prepare(cluster, job, device.as_ref(), &env, &mut say)? {
            Ok(prepared) => prepared,
            Err(code) => return Ok(Err(code)),
        };
        let mut warn = |warning| say(format!("boltmesh: warning: {warning}"));
        let coordinator = address::coordinator(cluster, &answers)?;
        if let Some(warning) = address::tunnel_warning(&coordinator, &answers[0]) {
            warn(warning);
        }
        let collector = job.trace.as_deref().map(Collector::new).transpose()?;
        let record = Record::new(name.into(), answers.len(), coordinator.clone(), secret);
        let registration = record
            .register(Kind::Job)
            .map_err(|error| warn(format!("boltmesh status will not find this job: {error:#}")));
        let agents = connections.into_iter().zip(answers).collect();
        Ok(Ok(Self {
            monitor: Monitor::new(cluster, agents, coordinator, input, collector)?,
            device,
            record,
            _registration: registration.ok(),
        }))
    }

    /// What happens, until every rank has gone.
    pub fn events(&mut self) -> impl Iterator<Item = Event> {
        std::iter::from_fn(|| self.monitor.next_event())
    }

    /// Lets any thread [stop](Control::stop) the job.
    pub fn control(&self) -> Control {
        self.monitor.control.clone()
    }

    /// Whether the rank is on this machine, even if ssh has started it.
    pub fn is_here(&self, rank: usize) -> bool {
        self.monitor.are_here[rank]
    }

    /// How to ask the job for its status.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Waits for the end, discarding any output left. `say` gets what there is to say of the job as a whole.
    pub fn wait(mut self, mut say: impl FnMut(String)) -> Result<Outcome> {
        while let Some(event) = self.monitor.next_event() {
            if let Event::Output(rank, stream, _) = event {
                self.monitor.control.consumed(rank, stream);
            }
        }
        let mut outcome = self.monitor.conclude(&mut say);
        if let Some(device) = self.device {
            let rules_kept = device.conclude(&outcome.unclosed, say)?;
            outcome.code = outcome.code.max(u8::from(!rules_kept));
        }
        Ok(outcome)
    }
}
