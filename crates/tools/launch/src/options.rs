//! The options of every command that starts ranks.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use boltmesh_cluster::{FastSync, Host, Hostfile, MAX_RANKS, Matrix};
use boltmesh_fabric::Settings;
use boltmesh_output::files::read_bounded;
use boltmesh_output::{usage, warn};
use clap::builder::RangedU64ValueParser;

use crate::topology::Topology;
use crate::wire::value_of;
use crate::{environment, fence, only};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Link {
    /// Shared memory
    Shm,
    /// TCP, even where there are cables or shared memory
    Tcp,
    /// The RDMA code, over Thunderbolt devices in software
    Virtual,
}

// The options that hold whether or not the ranks make collectives.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Ranks")]
pub struct LaunchOptions {
    /// Start N ranks on this machine
    #[arg(short = 'n', long, value_name = "N", value_parser = up_to(MAX_RANKS))]
    ranks: Option<usize>,
    /// Start a rank on each host of this file, over ssh
    #[arg(long, value_name = "FILE", conflicts_with_all = ["ranks", "topology", "cables"])]
    hostfile: Option<PathBuf>,
    /// Use only these hosts of the hostfile, in this order, and the cables among them
    #[arg(long, value_name = "A,B,..", value_delimiter = ',', value_parser = host_name,
        requires = "hostfile", conflicts_with_all = ["ranks", "topology", "cables", "hosts"])]
    only: Vec<String>,
    /// Start a rank on each of these hosts, over ssh, joined by TCP
    #[arg(long, value_name = "A,B,..", value_delimiter = ',', value_parser = host,
        conflicts_with_all = ["ranks", "topology", "cables", "hostfile"])]
    hosts: Vec<Host>,
    /// What joins the ranks [default: shm, or a hostfile's cables]
    #[arg(long)]
    link: Option<Link>,
    /// The virtual cabling: mesh, ring, line, star, cube, torus, or a device matrix or hostfile [default: mesh]
    #[arg(long, value_name = "SHAPE|FILE", value_parser = Topology::parse)]
    topology: Option<Topology>,
    /// Virtual cables between each joined pair [default: 1]
    #[arg(long, value_name = "K", value_parser = up_to(8))]
    cables: Option<usize>,
    /// How the virtual device behaves
    #[arg(long, value_name = "KEY=VALUE,..")]
    device_settings: Option<Settings>,
    /// Write the virtual device's counts and breaches as JSON
    #[arg(long, value_name = "FILE")]
    device_report: Option<PathBuf>,
    /// Set a variable on every rank; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = user_variable)]
    env: Vec<(String, String)>,
    /// Seconds that a rank has to end between SIGTERM and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    grace: Duration,
    /// Seconds before a silent rank fails the job; joining waits six times as long [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    timeout: Option<Duration>,
    /// When MLX uses its fast fence, which speeds up collectives but can hang a GPU [default: decode for a tensor split over cables, or else off]
    #[arg(long, value_name = "WHEN")]
    fast_sync: Option<FastSync>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct RankOptions {
    #[command(flatten)]
    launch: LaunchOptions,
    /// Seconds that one call may take [default: no limit]
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    deadline: Option<Duration>,
    /// Segments in flight on each cable
    #[arg(long, value_name = "N", value_parser = up_to(4096))]
    depth: Option<usize>,
    /// Threads for bulk copying and adding [default: by free cores]
    #[arg(long, value_name = "N")]
    workers: Option<u16>,
    /// Checksum every message
    #[arg(long)]
    checksum: bool,
    /// At the end, print the number of collectives, bytes per path and regions per device
    #[arg(long)]
    stats: bool,
}

/// Where the ranks of a job run, what joins them, and how they are set.
#[derive(Clone)]
pub struct Cluster {
    /// One for each rank; `None` is this machine.
    pub hosts: Vec<Option<Host>>,
    /// Each rank's host as the user named it, `localhost` too; empty for `-n`.
    pub names: Vec<String>,
    /// Rank 0's address, if a hostfile gives it.
    pub address: Option<String>,
    pub matrix: Matrix,
    /// `None` leaves the choice to the matrix and the library.
    pub link: Option<Link>,
    pub device_settings: Settings,
    pub device_report: Option<PathBuf>,
    /// Later entries override earlier ones.
    pub env: Vec<(OsString, OsString)>,
    pub grace: Duration,
    pub timeout: Duration,
    pub stats: bool,
    /// Whether MLX is pointed at boltmesh; otherwise it finds only its own back ends.
    pub uses_library: bool,
}

impl Cluster {
    /// A rank on each host of a file, or one on this machine, for work that needs no cable.
    pub fn of_hosts(hostfile: Option<PathBuf>) -> Result<Self> {
        let options = LaunchOptions {
            ranks: hostfile.is_none().then_some(1),
            hostfile,
            link: Some(Link::Tcp),
            grace: Duration::from_secs(5),
            ..LaunchOptions::default()
        };
        options.resolve()
    }

    /// How long each end of an ssh connection believes in a silent other end.
    pub fn idle_timeout(&self) -> Duration {
        // Ranks with cables outlive the network, and ssh may take as long again to resume.
        let least = Duration::from_secs(if self.matrix.has_cables() { 15 * 60 } else { 6 });
        least.max(6 * self.timeout)
    }

    /// Whether the ranks use real cables, and so Apple's driver.
    pub fn uses_rdma(&self) -> bool {
        self.matrix.has_cables() && self.link != Some(Link::Virtual)
    }

    /// The cluster of these ranks alone. The first must be rank 0, whose address is known.
    pub fn among(&self, members: &[usize]) -> Result<Self> {
        let names = members.iter().filter_map(|&rank| self.names.get(rank));
        Ok(Self {
            hosts: (members.iter().map(|&rank| self.hosts[rank].clone())).collect(),
            names: names.cloned().collect(),
            matrix: self.matrix.among(members)?,
            ..self.clone()
        })
    }
}

impl RankOptions {
    pub fn resolve(self) -> Result<Cluster> {
        let mut cluster = self.launch.resolve()?;
        cluster.stats = self.stats;
        cluster.env.extend(flag_variables([
            ("DEADLINE", self.deadline.map(in_seconds)),
            ("DEPTH", self.depth.map(|depth| depth.to_string())),
            ("WORKERS", self.workers.map(|workers| workers.to_string())),
            ("CHECKSUM", self.checksum.then(|| "1".into())),
            ("STATS", self.stats.then(|| "1".into())),
        ]));
        Ok(cluster)
    }

    /// The cables that the options describe, for a command that starts no ranks.
    pub fn cabling(self) -> Result<Matrix> {
        let launch = self.launch;
        if matches!(launch.link, Some(Link::Shm | Link::Tcp)) {
            return Err(usage("only cables are simulated; leave --link out"));
        }
        if let Some(path) = launch.hostfile.as_ref().filter(|_| !launch.only.is_empty()) {
            return Ok(launch.chosen_from(&read_hostfile(path)?)?.1);
        }
        let topology = launch.hostfile.map(Topology::File).or(launch.topology);
        (topology.unwrap_or(Topology::Mesh)).matrix(launch.ranks, launch.cables)
    }
}

impl LaunchOptions {
    pub fn resolve(self) -> Result<Cluster> {
        let for_device = self.device_settings.is_some() || self.device_report.is_some();
        if for_device && self.link != Some(Link::Virtual) {
            return Err(usage(
                "--device-settings and --device-report need --link virtual",
            ));
        }
        let mut env: Vec<_> = environment::forwarded().collect();
        let is_local = self.hostfile.is_none() && self.hosts.is_empty();
        let (hosts, matrix) = match &self.hostfile {
            _ if is_local => (Vec::new(), self.local_matrix()?),
            _ if matches!(self.link, Some(Link::Shm | Link::Virtual)) => {
                return Err(usage(
                    "--link shm and --link virtual are for ranks on this machine; \
                     to try a hostfile's cabling here, give it as --topology FILE",
                ));
            }
            Some(path) => {
                let file = read_hostfile(path)?;
                env.extend(hostfile_variables(&file).with_context(|| path.display().to_string())?);
                self.chosen_from(&file)?
            }
            None if self.hosts.len() > MAX_RANKS => {
                return Err(usage(format!("a job has at most {MAX_RANKS} ranks")));
            }
            None => (self.hosts.clone(), Matrix::uncabled(self.hosts.len())),
        };
        let ranks = matrix.ranks();
        if self.hostfile.is_some() && ranks > 1 && !matrix.has_cables() && self.link.is_none() {
            warn(
                "the hostfile names no RDMA devices, so the job uses no cable, and Macs talk over TCP; \
                 boltmesh discover writes one that does, and --link tcp silences this",
            );
        }
        env.extend(
            self.env
                .into_iter()
                .map(|(name, value)| (name.into(), value.into())),
        );
        env.extend(flag_variables([
            ("LINK", (self.link == Some(Link::Tcp)).then(|| "tcp".into())),
            ("TIMEOUT", self.timeout.map(in_seconds)),
        ]));
        fence::apply(self.fast_sync, &mut env)?;
        let timeout = value_of(&env, "BOLTMESH_TIMEOUT");
        let timeout = timeout.and_then(|value| positive_seconds(value.to_str()?).ok());
        let is_remote = |host: &&Host| !Host::is_local(&host.ssh);
        Ok(Cluster {
            hosts: (0..ranks)
                .map(|rank| hosts.get(rank).filter(is_remote).cloned())
                .collect(),
            names: hosts.iter().map(|host| host.ssh.clone()).collect(),
            address: hosts.first().and_then(|host| host.ips.first().cloned()),
            matrix,
            link: self.link.or(is_local.then_some(Link::Shm)),
            device_settings: self.device_settings.unwrap_or_default(),
            device_report: self.device_report,
            env,
            grace: self.grace,
            timeout: timeout.unwrap_or(Duration::from_secs(10)),
            stats: false,
            uses_library: true,
        })
    }

    fn chosen_from(&self, file: &Hostfile) -> Result<(Vec<Host>, Matrix)> {
        let matrix = match self.link {
            Some(Link::Tcp) => Matrix::uncabled(file.hosts.len()),
            _ => file.matrix().clone(),
        };
        match self.only.is_empty() {
            true => Ok((file.hosts.clone(), matrix)),
            false => only::choose(&self.only, &file.hosts, &matrix),
        }
    }

    fn local_matrix(&self) -> Result<Matrix> {
        let topology = self.topology.as_ref().unwrap_or(&Topology::Mesh);
        let matrix = topology.matrix(self.ranks, self.cables)?;
        if self.link != Some(Link::Virtual) {
            if *topology != Topology::Mesh || self.cables.is_some_and(|cables| cables > 1) {
                warn("only --link virtual has cables, so every pair of ranks is joined directly");
            }
            return Ok(Matrix::uncabled(matrix.ranks()));
        }
        if matrix.ranks() > 1 && !matrix.has_cables() {
            bail!(
                "the topology has no cables, so nothing would use the virtual device\n  \
                 next: name devices in the file, or give a shape such as --topology ring"
            );
        }
        Ok(matrix)
    }
}

fn read_hostfile(path: &Path) -> Result<Hostfile> {
    Hostfile::parse(&read_bounded(path)?).with_context(|| path.display().to_string())
}

/// The variable behind each flag that was given.
pub fn flag_variables<const N: usize>(
    flags: [(&str, Option<String>); N],
) -> impl Iterator<Item = (OsString, OsString)> {
    flags
        .into_iter()
        .filter_map(|(name, value)| Some((format!("BOLTMESH_{name}").into(), value?.into())))
}

fn in_seconds(time: Duration) -> String {
    time.as_secs_f64().to_string()
}

/// A hostfile that also serves `mlx.launch` may set variables that here are the launcher's to set.
fn hostfile_variables(file: &Hostfile) -> Result<Vec<(OsString, OsString)>> {
    let mut variables = Vec::new();
    for text in &file.envs {
        let (name, value) =
            environment::assignment(text).map_err(|fault| anyhow!("in \"envs\", {fault}"))?;
        if !environment::is_reserved(name.as_ref()) {
            variables.push((name.into(), value.into()));
        }
    }
    Ok(variables)
}

pub fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

/// One name of `--hosts`, which may have been typed with a space after the comma.
pub fn host_name(text: &str) -> Result<String, String> {
    let name = text.trim_matches(' ');
    Host::validate_name(name).map(|()| name.to_owned())
}

fn host(text: &str) -> Result<Host, String> {
    Ok(Host {
        ssh: host_name(text)?,
        ips: Vec::new(),
    })
}

fn user_variable(text: &str) -> Result<(String, String), String> {
    let (name, value) = environment::assignment(text)?;
    match environment::is_reserved(name.as_ref()) {
        true => Err(format!(
            "{name} decides which job a rank joins, so it cannot be set here"
        )),
        false => Ok((name, value)),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.0..=1e7).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give a number of seconds, up to 10000000")
}

pub fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    Some(seconds(text)?)
        .filter(|time| !time.is_zero())
        .ok_or("give more than 0 seconds")
}
