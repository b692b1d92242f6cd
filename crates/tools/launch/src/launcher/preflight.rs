//! Gets every rank's agent ready, before any rank starts.

use std::ffi::OsString;

use anyhow::Result;
use boltmesh_cluster::text::{list, printable};

use super::Job;
use super::connection::{self, Connection};
use super::remote::Remote;
use crate::options::Cluster;
use crate::virtual_device::VirtualDevice;
use crate::wire::{Program, Ready, Refusal, Spec, Trace};
use crate::{environment, sys};

/// A connection to each rank's agent and its answer, or an exit code whose cause has been told.
pub type Prepared = Result<(Vec<Connection>, Vec<Ready>), u8>;

/// Gets every rank ready to start, all at once, with `env` added to the cluster's. `say` gets
/// each warning and error.
pub fn prepare(
    cluster: &Cluster,
    job: &Job,
    device: Option<&VirtualDevice>,
    env: &[(OsString, OsString)],
    say: impl FnMut(String),
) -> Result<Prepared> {
    let specs = (0..cluster.hosts.len()).map(|rank| {
        let mut spec = spec(cluster, job, rank);
        spec.env.extend_from_slice(env);
        spec.env
            .extend(device.iter().flat_map(|device| device.env(rank)));
        spec
    });
    let is_remote = cluster.hosts.iter().any(Option::is_some);
    let remote = is_remote.then(|| Remote::new(cluster)).transpose()?;
    // Each rank takes three pipes here, and macOS starts a shell with room for only 256 files.
    sys::allow_files(64 + 8 * cluster.hosts.len());
    let opened = connection::open_all(cluster, remote.as_ref(), specs.collect());
    summarise(cluster, &opened).for_each(say);
    let prepared = opened.into_iter().collect::<Result<_, _>>();
    Ok(prepared.map_err(|refusal| refusal.code))
}

fn spec(cluster: &Cluster, job: &Job, rank: usize) -> Spec {
    let is_remote = cluster.hosts[rank].is_some();
    let follows_launcher = is_remote && matches!(job.program, Program::User { .. });
    let host = (cluster.names.get(rank)).map(|name| (environment::HOST.into(), name.into()));
    let terminal = job.terminal.filter(|_| rank == 0);
    let kind = std::env::var_os("TERM").map(|kind| ("TERM".into(), kind));
    let told = terminal.map(|_| {
        kind.into_iter()
            .chain([(environment::TERMINAL.into(), "1".into())])
    });
    let env = told
        .into_iter()
        .flatten()
        .chain(cluster.env.iter().cloned());
    Spec {
        rank,
        terminal,
        program: job.program.clone(),
        args: job.args.clone(),
        env: env.chain(host).collect(),
        uses_library: cluster.uses_library && matches!(job.program, Program::User { .. }),
        directory: (job.directory.clone())
            .or_else(|| std::env::current_dir().ok().filter(|_| follows_launcher)),
        needs_directory: job.directory.is_some(),
        matrix_json: cluster.matrix.to_json(),
        grace: cluster.grace,
        has_cables: cluster.matrix.has_cables(),
        trace: job.trace.clone().map(|directory| match is_remote {
            true => Trace::Sent,
            false => Trace::Into(directory),
        }),
        idle_timeout: is_remote.then(|| cluster.idle_timeout()),
    }
}

/// What the agents complain of. A complaint that several hosts share comes once.
fn summarise(
    cluster: &Cluster,
    opened: &[Result<(Connection, Ready), Refusal>],
) -> impl Iterator<Item = String> {
    let mut complaints: Vec<(_, Vec<String>)> = Vec::new();
    for (answer, host) in opened.iter().zip(&cluster.hosts) {
        let complaint = match answer {
            Ok((_, Ready { warning: None, .. })) => continue,
            Ok((
                _,
                Ready {
                    warning: Some(text),
                    ..
                },
            )) => ("boltmesh: warning", text),
            Err(refusal) => ("error", &refusal.cause),
        };
        let host = host.iter().map(|host| printable(&host.ssh));
        match complaints.iter_mut().find(|(known, _)| *known == complaint) {
            Some((_, hosts)) => hosts.extend(host),
            None => complaints.push((complaint, host.collect())),
        }
    }
    complaints.into_iter().map(|((level, text), mut hosts)| {
        hosts.dedup();
        match hosts.is_empty() {
            true => format!("{level}: {text}"),
            false => format!("{level}: on {}: {text}", list(hosts)),
        }
    })
}
