//! Which Macs a command is about, and asking them all what they see.

use std::path::PathBuf;
use std::time::Duration;

use boltmesh_cluster::macos::{self, Depth, Mac};
use boltmesh_cluster::text::quoted;
use boltmesh_cluster::{Cluster, Finding, Hostfile, MAX_RANKS};
use boltmesh_launch::options::host_name;
use boltmesh_launch::ssh::{self, Reply, Status};
use boltmesh_output::usage;

use super::{files, report};

#[derive(clap::Args)]
#[group(skip)]
pub struct MacArgs {
    /// The Macs as ssh knows them, in rank order
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', value_parser = host_name)]
    #[arg(required_unless_present = "hostfile")]
    hosts: Vec<String>,
    /// Take the Macs from this hostfile
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    pub hostfile: Option<PathBuf>,
    /// How long to wait for a Mac's answer
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    timeout: u64,
}

/// The Macs to ask.
pub struct Survey {
    pub names: Vec<String>,
    pub hostfile: Option<Hostfile>,
    pub timeout: Duration,
}

impl MacArgs {
    /// With `json`, a hostfile that cannot be used is also reported in that form.
    pub fn resolve(&self, json: bool) -> anyhow::Result<Survey> {
        let timeout = Duration::from_secs(self.timeout);
        let Some(path) = &self.hostfile else {
            if self.hosts.len() > MAX_RANKS {
                return Err(usage(format!(
                    "--hosts lists {} Macs, and the most is {MAX_RANKS}",
                    self.hosts.len()
                )));
            }
            if let Some(rank) =
                (1..self.hosts.len()).find(|&rank| self.hosts[..rank].contains(&self.hosts[rank]))
            {
                return Err(usage(format!(
                    "--hosts lists {} twice",
                    quoted(&self.hosts[rank])
                )));
            }
            return Ok(Survey {
                names: self.hosts.clone(),
                hostfile: None,
                timeout,
            });
        };
        let parsed = files::read(path).and_then(|bytes| {
            Hostfile::parse(&bytes).map_err(|error| {
                Box::new(Finding::error(
                    "hostfile",
                    format!("{}: {}", path.display(), error.cause),
                    error.next,
                ))
            })
        });
        match parsed {
            Ok(file) => {
                let names = file.hosts.iter().map(|host| host.ssh.clone()).collect();
                Ok(Survey {
                    names,
                    hostfile: Some(file),
                    timeout,
                })
            }
            Err(finding) => {
                if json {
                    report::print_json(
                        serde_json::json!({"hosts": [], "cables": []}),
                        std::slice::from_ref(&finding),
                    )?;
                }
                Err(finding.diagnostic.into())
            }
        }
    }
}

impl Survey {
    /// Runs a script on each of these ranks' Macs, all at once.
    pub fn run(&self, ranks: &[usize], script: impl Fn(usize) -> String) -> Vec<(usize, Reply)> {
        let jobs = ranks.iter().map(|&rank| (&*self.names[rank], script(rank)));
        let replies = ssh::run_all(jobs, self.timeout);
        ranks.iter().copied().zip(replies).collect()
    }

    /// Asks every Mac at once, and changes nothing.
    pub fn ask(&self, depth: Depth) -> Cluster {
        self.ask_except(depth, Vec::new())
    }

    /// Asks about the cables again, without a second wait for the Macs that were unreachable.
    pub fn ask_again(&self, before: &Cluster) -> Cluster {
        let findings = before.findings.iter();
        let unreachable = findings.filter(|finding| finding.code == "unreachable");
        self.ask_except(Depth::Cables, unreachable.cloned().collect())
    }

    /// Leaves out the Macs that `findings` blame.
    fn ask_except(&self, depth: Depth, mut findings: Vec<Finding>) -> Cluster {
        let script = macos::script(depth);
        let is_blamed = |name| findings.iter().any(|found| found.hosts.contains(name));
        let asked = (0..self.names.len()).filter(|&rank| !is_blamed(&self.names[rank]));
        let mut macs: Vec<_> = self.names.iter().map(|name| Mac::silent(name)).collect();
        for (rank, reply) in self.run(&Vec::from_iter(asked), |_| script.clone()) {
            let name = &self.names[rank];
            let parsed = Mac::parse(name, &reply.stdout).map(|mac| macs[rank] = mac);
            findings.extend(match reply.succeeded() {
                true => parsed.err().map(|finding| *finding),
                false => Some(cut_short(name, &reply)),
            });
        }
        Cluster::new(macs, findings)
    }
}

fn cut_short(name: &str, reply: &Reply) -> Finding {
    match (&reply.status, macos::unfinished_program(&reply.stdout)) {
        (Status::TimedOut(limit), Some(program)) => Finding::error(
            "hung",
            format!(
                "{name} answered, but was still running `{program}` after {} s",
                limit.as_secs()
            ),
            "try it by hand on that Mac; if it hangs, restart the Mac, or else raise --timeout",
        )
        .on(name),
        _ => reply.unreachable(name),
    }
}
