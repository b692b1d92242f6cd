//! The Macs of a plan: from flags, or from asking them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use boltmesh_cluster::macos::hardware::Hardware;
use boltmesh_cluster::text::printable;
use boltmesh_cluster::{Diagnostic, Hostfile, MAX_RANKS};
use boltmesh_launch::ssh;
use boltmesh_output::files::read_bounded;
use boltmesh_output::usage;
use boltmesh_schedule::Graph;
use boltmesh_sizing::{Chip, Cluster, GIB, Mac};

use super::between;
use crate::advice::for_each_mac;

const TIMEOUT: Duration = Duration::from_secs(30);
const BY_FLAGS: &str = "give --chip and --memory, and no Mac is asked";

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Macs (a list has one value for all, or one for each)")]
pub struct MacArgs {
    /// How many there are [default: as many as a list has]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_RANKS as i64))]
    nodes: Option<u16>,
    /// Such as m3-ultra, m4-max-32 (with 32 GPU cores), or custom:GB_S:TFLOPS
    #[arg(long, value_name = "CHIP,...", value_delimiter = ',', required_unless_present = "hostfile", value_parser = Chip::named)]
    chip: Vec<Chip>,
    /// Memory, in GB as Apple sells it
    #[arg(long, value_name = "GB,...", value_delimiter = ',', required_unless_present = "hostfile", value_parser = gigabytes)]
    memory: Vec<u64>,
    /// What the GPU may wire [default: the Mac's setting, or three quarters of memory]
    #[arg(long, value_name = "GB,...", value_delimiter = ',', value_parser = gigabytes)]
    wired_limit: Vec<u64>,
    /// Take the Macs and cables from this file, and ask the Macs over ssh what the flags leave out
    #[arg(long, value_name = "FILE", conflicts_with = "nodes")]
    hostfile: Option<PathBuf>,
}

fn gigabytes(text: &str) -> Result<u64, String> {
    let number = text.trim_end_matches(['G', 'g', 'i', 'B', 'b']);
    between(1.0, 65536.0)(number).map(|gib| (gib * GIB as f64) as u64)
}

pub struct Macs {
    pub cluster: Cluster,
    pub hostfile: Option<(PathBuf, Hostfile)>,
}

impl Macs {
    /// The Mac's name for ssh, if it has one.
    pub fn host(&self, mac: usize) -> Option<&str> {
        Some(&self.hostfile.as_ref()?.1.hosts[mac].ssh)
    }

    pub fn name(&self, mac: usize) -> String {
        self.host(mac)
            .map_or_else(|| format!("Mac {mac}"), str::to_owned)
    }
}

impl MacArgs {
    pub fn resolve(&self) -> Result<Macs> {
        let read = |path: &PathBuf| {
            Hostfile::parse(&read_bounded(path)?).with_context(|| format!("{path:?}"))
        };
        let file = self.hostfile.as_ref().map(read).transpose()?;
        let listed = self
            .chip
            .len()
            .max(self.memory.len())
            .max(self.wired_limit.len());
        let count = file
            .as_ref()
            .map(|file| file.hosts.len())
            .or(self.nodes.map(usize::from))
            .unwrap_or(listed);
        if count > MAX_RANKS {
            return Err(usage(format!(
                "a job has at most {MAX_RANKS} Macs, not {count}"
            )));
        }
        let chips = for_each_mac("--chip", &self.chip, count)?;
        let memories = for_each_mac("--memory", &self.memory, count)?;
        let limits = for_each_mac("--wired-limit", &self.wired_limit, count)?;
        let answers = match &file {
            Some(file) if self.chip.is_empty() || self.memory.is_empty() => ask(file)?,
            _ => vec![Hardware::default(); count],
        };

        let mut macs = Vec::new();
        for (rank, answer) in answers.iter().enumerate() {
            let name = file.as_ref().map_or_else(
                || format!("Mac {rank}"),
                |file| printable(&file.hosts[rank].ssh),
            );
            let silent =
                |what| Diagnostic::new(format!("{name} does not say what {what} it has"), BY_FLAGS);
            let chip = match (&chips[rank], &answer.chip) {
                (Some(chip), _) => chip.clone(),
                (None, Some(chip)) => {
                    let binned = answer
                        .gpu_cores
                        .and_then(|cores| Chip::named(&format!("{chip} {cores}")).ok());
                    binned
                        .map_or_else(|| Chip::named(chip), Ok)
                        .context(name.clone())?
                }
                (None, None) => bail!(silent("chip")),
            };
            let mut mac = Mac::new(
                chip,
                memories[rank]
                    .or(answer.memory_bytes)
                    .ok_or_else(|| silent("memory"))?,
            );
            if limits[rank].is_some_and(|limit| limit > mac.memory_bytes) {
                return Err(usage(format!(
                    "--wired-limit is more than the memory of {name}"
                )));
            }
            let own = answer
                .wired_limit_mib
                .map(|mib| mib.saturating_mul(1 << 20).min(mac.memory_bytes));
            mac.wired_limit_bytes = limits[rank].or(own).unwrap_or(mac.wired_limit_bytes);
            macs.push(mac);
        }
        let mut cluster = Cluster::mesh(macs);
        if let Some(file) = &file {
            let cables = Graph::from_fn(count, |i, j| file.matrix().devices(i, j).len());
            cluster.cables = Some(cables).filter(Graph::is_connected);
        }
        Ok(Macs {
            cluster,
            hostfile: self.hostfile.clone().zip(file),
        })
    }
}

fn ask(file: &Hostfile) -> Result<Vec<Hardware>> {
    let names = || file.hosts.iter().map(|host| host.ssh.as_str());
    let replies = ssh::run_all(names().map(|name| (name, Hardware::script())), TIMEOUT);
    if let Some((name, reply)) = names().zip(&replies).find(|(_, reply)| !reply.succeeded()) {
        let Diagnostic { cause, next } = reply.unreachable(name).diagnostic;
        let next = format!("{}\n        or {BY_FLAGS}", printable(&next));
        bail!(Diagnostic::new(printable(&cause), next));
    }
    Ok(replies
        .iter()
        .map(|reply| Hardware::parse(&reply.stdout))
        .collect())
}
