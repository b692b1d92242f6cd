//! From settings to a working group: find the other ranks, and set up the links to them.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::net::TcpStream;
use std::sync::Arc;

use boltmesh_base::Matrix;
use boltmesh_bootstrap::BootstrapConfig;
use boltmesh_engine::{Engine, Failure, GroupId, Path, Settings, WorldRank};
use boltmesh_schedule::{Costs, Graph};
use boltmesh_trace::format::Header;
use boltmesh_transport::verbs::{self, CableSpec};
use boltmesh_transport::{Diagnostic, OutOfBand, shm, tcp};

use crate::events::{self, Event};
use crate::job::{Job, Owner};
use crate::trace::Recorder;
use crate::wait::Manner;
use crate::workers::WorkerPool;
use crate::{Config, DeviceStats, Error, ErrorKind, Group, Result, control, report};

/// The most workers that a rank takes unasked; with the caller, enough for six cables.
const MAX_DEFAULT_WORKERS: usize = 3;

/// Joins a job, and returns the group of all its ranks once every one has joined.
pub fn join(config: &Config) -> Result<Group> {
    let world = bootstrap_and_connect(config).inspect_err(events::failed)?;
    Event::Joined.emit();
    Ok(world)
}

fn bootstrap_and_connect(config: &Config) -> Result<Group> {
    let (rank, secret) = (config.rank, config.secret.as_deref());
    let matrix = (config.validate())
        .inspect_err(|error| refuse(Some(rank), &config.coordinator, secret, error))?;
    let size = matrix.ranks();
    let bootstrapped = boltmesh_bootstrap::bootstrap(&BootstrapConfig {
        rank,
        size,
        coordinator: config.coordinator.clone(),
        secret: config.secret.clone(),
        terms: terms(config, &matrix),
        timeout: 6 * config.timeout,
    });
    let bootstrapped = bootstrapped.map_err(Error::from_bootstrap)?;

    let (hosts, neighbours) = (bootstrapped.hosts, bootstrapped.ranks_here);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let manner = Manner::of(neighbours, cores);
    let mut engine = Engine::new(Settings {
        rank: WorldRank(rank),
        hosts: if neighbours < size {
            hosts.clone()
        } else {
            vec![]
        },
        cabling: Graph::from_fn(size, |i, j| matrix.devices(i, j).len()),
        checksum: config.checksum,
        timeout: config.timeout,
        deadline: config.deadline,
    });
    let short = |error| cannot_start(rank, &error);
    // Half of a rank's cores are left to its program.
    let free = (cores / neighbours / 2).saturating_sub(1);
    let workers = config.workers.unwrap_or(free.min(MAX_DEFAULT_WORKERS));
    if workers > 0 {
        engine.set_workers(Box::new(WorkerPool::new(workers, manner).map_err(short)?));
    }
    let host = hosts[rank].clone();
    let (job, wakeups) = Job::new(engine, manner).map_err(short)?;
    let listener = bootstrapped.listener.map(|listener| {
        let job = job.clone();
        listener.serve(move || report::answer(&job.lock(), &hosts))
    });
    let pairs = bootstrapped.peers.into_iter();
    let (controls, data) = pairs
        .map(|pair| pair.map(|p| (p.control, p.data)).unzip())
        .unzip();
    control::spawn(job.clone(), config, controls, wakeups, listener).map_err(short)?;

    let owner = Arc::new(Owner(job));
    let mut notes = Notes {
        job: &owner.0,
        rank,
        unread: vec![Default::default(); size],
    };
    let connected = connect(&mut notes, config, &matrix, data, neighbours == size);
    match connected.and_then(|sources| record(&mut notes, config, host, sources)) {
        Ok(()) => Ok(Group::new(owner, GroupId::WORLD, rank, size)),
        Err(diagnostic) => Err(owner.0.fail(Failure {
            kind: ErrorKind::Setup,
            rank: Some(WorldRank(rank)),
            diagnostic,
        })),
    }
}

/// Only a shortage is this rank's fault. Darwin also refuses calls on a connection that was reset.
fn cannot_start(rank: usize, error: &std::io::Error) -> Error {
    let cause = format!("rank {rank} cannot start its threads and sockets: {error}");
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::ENOMEM | libc::ENOBUFS) => {
            Error::setup(Some(rank), cause, "raise the limits that `ulimit -a` shows")
        }
        _ => Error::setup(
            None,
            cause,
            "look at the other ranks' output: one may have just ended",
        ),
    }
}

/// Tells the other ranks, if they can be reached soon, that this one will not come.
pub(crate) fn refuse(rank: Option<usize>, coordinator: &str, secret: Option<&[u8]>, error: &Error) {
    let Diagnostic { cause, next } = &error.0.diagnostic;
    boltmesh_bootstrap::refuse(rank, coordinator, secret, cause, next);
}

/// What must be the same on every rank.
fn terms(config: &Config, matrix: &Matrix) -> Vec<(String, String)> {
    let fingerprint = crc32fast::hash(matrix.to_json().as_bytes());
    let link = if config.tcp_only { "tcp" } else { "unset" };
    let trace = if config.trace.is_some() {
        "set"
    } else {
        "unset"
    };
    let terms = [
        ("boltmesh version", env!("CARGO_PKG_VERSION").into()),
        ("device matrix", format!("fingerprint {fingerprint:08x}")),
        ("BOLTMESH_LINK", link.into()),
        ("BOLTMESH_TRACE", trace.into()),
        ("BOLTMESH_TIMEOUT", format!("{:?}", config.timeout)),
    ];
    terms.map(|(name, value)| (name.into(), value)).into()
}

/// Returns the kinds of path that collectives take.
fn connect(
    notes: &mut Notes<'_>,
    config: &Config,
    matrix: &Matrix,
    streams: Vec<Option<TcpStream>>,
    is_one_machine: bool,
) -> std::result::Result<Vec<String>, Diagnostic> {
    let (job, rank) = (notes.job, config.rank);
    let peers = (0..matrix.ranks()).filter(|&peer| peer != rank);
    let may_share = |&peer: &usize| !config.tcp_only && matrix.devices(rank, peer).is_empty();
    let uncabled: Vec<_> = peers.clone().filter(may_share).collect();
    let shared = uncabled
        .iter()
        .copied()
        .zip(shm::connect(&uncabled, notes)?);
    let mut fallbacks: Vec<_> = shared
        .filter_map(|(peer, link)| Some((peer, Path::SharedMemory, link?)))
        .collect();
    let all_shared = fallbacks.len() == matrix.ranks() - 1;
    for (peer, stream) in streams.into_iter().enumerate() {
        if let Some(stream) = stream.filter(|_| fallbacks.iter().all(|fallback| fallback.0 != peer))
        {
            let link = tcp::link(stream).map_err(|error| Diagnostic {
                cause: format!("rank {rank} cannot use its connection to rank {peer}: {error}"),
                next: "check the network between the two, and start the job again".into(),
            })?;
            fallbacks.push((peer, Path::Tcp, link));
        }
    }

    let mut sources: Vec<_> = fallbacks
        .iter()
        .map(|fallback| fallback.1.to_string())
        .collect();

    // Cables come last: once their receives are posted, only the engine can close them safely.
    let cables = peers.flat_map(|peer| {
        let devices = matrix.devices(rank, peer).iter().cloned();
        devices.map(move |device| CableSpec { peer, device })
    });
    let cables: Vec<_> = cables.collect();
    let mut connected = Vec::new();
    if matrix.has_cables() {
        let library = config.verbs_library.as_deref();
        connected = verbs::connect(library, &cables, config.depth, notes)?;
        let is_virtual =
            library.is_some_and(|path| path.to_string_lossy().contains("boltmesh_virtual"));
        sources = vec![if is_virtual { "virtual" } else { "rdma" }.into()];
    }
    let mut engine = job.lock();
    let mut devices = Vec::new();
    for (CableSpec { peer, device }, cable) in cables.into_iter().zip(connected) {
        engine.attach(WorldRank(peer), Path::Cable(device.clone()), cable.link);
        if cable.bulk_segment_bytes.is_none() {
            engine.warn(format!(
                "rank {rank} sends single frames on {device}, as no larger request passed the self-test; large collectives will be slower"
            ));
        }
        devices.push(DeviceStats {
            name: device,
            regions: cable.regions,
            bulk_segment_bytes: cable.bulk_segment_bytes,
        });
    }
    for (peer, path, link) in fallbacks {
        engine.attach(WorldRank(peer), path, link);
    }
    drop(engine);
    job.devices.get_or_init(|| devices);

    let all_shared = notes.all(all_shared)?;
    if !matrix.has_cables() {
        let mut engine = job.lock();
        engine.set_costs(if all_shared {
            Costs::SHARED_MEMORY
        } else if is_one_machine {
            Costs::LOOPBACK
        } else {
            Costs::TCP
        });
        if !all_shared && !config.tcp_only && rank == 0 {
            engine.warn("the device matrix names no cables, so machines talk over TCP".into());
        }
    }
    sources.sort();
    sources.dedup();
    Ok(sources)
}

/// Starts the trace, if one is wanted.
fn record(
    notes: &mut Notes<'_>,
    config: &Config,
    host: String,
    sources: Vec<String>,
) -> std::result::Result<(), Diagnostic> {
    let Some(directory) = &config.trace else {
        return Ok(());
    };
    let (rank, ranks) = (config.rank, config.devices.len());
    let job = if rank == 0 {
        let job = RandomState::new().hash_one(()).to_le_bytes();
        (1..ranks).for_each(|peer| notes.send(peer, job.into()));
        job
    } else {
        notes.recv(0)?.try_into().unwrap_or_default()
    };
    let header = Header {
        job: u64::from_le_bytes(job),
        rank,
        ranks,
        host,
        sources,
        slots: config.trace_calls,
        ..Header::default()
    };
    let recorder = Recorder::create(directory, header).map_err(|error| Diagnostic {
        cause: format!("rank {rank} cannot write its trace in {directory:?}: {error}"),
        next: "trace into a directory that you can write to and that has room".into(),
    })?;
    notes.job.recorder.get_or_init(|| recorder);
    // Or the first call would wait for the slowest disk.
    notes.barrier()
}

/// Set-up notes, carried by the control plane. The last byte of each says which queue it is for.
struct Notes<'a> {
    job: &'a Job,
    rank: usize,
    unread: Vec<[VecDeque<Vec<u8>>; 2]>,
}

const FOR_LINKS: u8 = 0;
const FOR_BARRIERS: u8 = 1;

impl Notes<'_> {
    fn put(&mut self, peer: usize, queue: u8, mut note: Vec<u8>) {
        note.push(queue);
        self.job.lock().send_note(WorldRank(peer), note);
        self.job.wake();
    }

    fn take(&mut self, peer: usize, queue: u8) -> std::result::Result<Vec<u8>, Diagnostic> {
        let mut engine = self.job.lock();
        loop {
            while let Some(mut note) = engine.take_note(WorldRank(peer)) {
                let queue = note.pop() == Some(FOR_BARRIERS);
                self.unread[peer][usize::from(queue)].push_back(note);
            }
            if let Some(note) = self.unread[peer][usize::from(queue)].pop_front() {
                return Ok(note);
            }
            if let Some(ending) = engine.ending() {
                return Err(ending.diagnostic.clone());
            }
            self.job.changed.wait(&mut engine);
        }
    }

    /// A barrier that also says whether every rank gave `true`.
    fn all(&mut self, mut yes: bool) -> std::result::Result<bool, Diagnostic> {
        if self.rank != 0 {
            self.put(0, FOR_BARRIERS, vec![yes.into()]);
            return Ok(self.take(0, FOR_BARRIERS)? == [1]);
        }
        for peer in 1..self.unread.len() {
            yes &= self.take(peer, FOR_BARRIERS)? == [1];
        }
        for peer in 1..self.unread.len() {
            self.put(peer, FOR_BARRIERS, vec![yes.into()]);
        }
        Ok(yes)
    }
}

impl OutOfBand for Notes<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn send(&mut self, peer: usize, note: Vec<u8>) {
        self.put(peer, FOR_LINKS, note);
    }

    fn recv(&mut self, peer: usize) -> std::result::Result<Vec<u8>, Diagnostic> {
        self.take(peer, FOR_LINKS)
    }

    fn barrier(&mut self) -> std::result::Result<(), Diagnostic> {
        self.all(true).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shortage_blames_this_ranks_limits() {
        for (errno, is_ours) in [
            (libc::EMFILE, true),
            (libc::EAGAIN, true),
            (libc::EINVAL, false),
        ] {
            let error = cannot_start(3, &std::io::Error::from_raw_os_error(errno));
            assert_eq!(error.rank(), is_ours.then_some(3));
            assert_eq!(error.to_string().contains("ulimit"), is_ours, "{error}");
        }
    }
}
