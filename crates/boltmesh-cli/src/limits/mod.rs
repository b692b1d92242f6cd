//! `boltmesh limits`.
//!
//! This process does the reasoning. The launcher starts an agent on each rank's machine, and the
//! agent starts the probes, which alone call the driver.

mod agent;
mod ranks;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use boltmesh_cluster::Finding;
use boltmesh_driver_probe::summary::{self, Block};
use boltmesh_driver_probe::{Options, Report, markdown, survey};
use boltmesh_launch::options::{Cluster, LaunchOptions, Link, positive_seconds};
use boltmesh_launch::virtual_device::VirtualDevice;
use boltmesh_output::files::Destination;
use boltmesh_output::table::lined_up;
use boltmesh_output::{diagnose, tell, usage};
use clap::builder::ArgPredicate;

use self::ranks::Ranks;
use crate::macs::report::{self, Page};

const EXAMPLES: &str = "Examples:
  boltmesh limits
  boltmesh limits --hostfile hosts.json
  boltmesh limits -n 2 --link virtual --device-settings mr_cap=80,mr_scope=pd";

#[derive(clap::Subcommand)]
pub enum Command {
    Limits(Box<Args>),
    #[command(name = agent::AGENT, hide = true)]
    Agent {
        #[arg(value_parser = positive_seconds)]
        timeout: Duration,
    },
    #[command(name = agent::PROBE, hide = true)]
    Probe,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Limits(args) => args.run(),
            Self::Agent { timeout } => agent::relay(timeout).map(|()| ExitCode::SUCCESS),
            Self::Probe => agent::probe().map(|()| ExitCode::SUCCESS),
        }
    }
}

/// Measure the RDMA driver's limits, test the cables, and write a report
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_args = adapt)]
pub struct Args {
    /// Where to write the Markdown report
    #[arg(short, long, value_name = "FILE", default_value = "boltmesh-limits.md")]
    output: PathBuf,
    /// Also make the trials that can leave RDMA unusable until a reboot
    #[arg(long)]
    risky: bool,
    /// Also leave a queue pair idle this long, to see whether it dies; that too can need a reboot
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    idle: Option<Duration>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    ranks: LaunchOptions,
}

/// Fits the options of a job to a survey.
fn adapt(arg: clap::Arg) -> clap::Arg {
    match arg.get_id().as_str() {
        "ranks" => arg
            .help("Measure N virtual Macs; with no option, this machine is measured")
            .default_value("1")
            .default_value_if("topology", ArgPredicate::IsPresent, None)
            .hide_default_value(true),
        "hostfile" => arg.help("Measure each host of this file, over ssh, and test its cables"),
        "hosts" => arg.help("Measure each of these hosts, over ssh, and test no cable"),
        "link" => arg
            .help("Give `virtual` to measure Thunderbolt devices in software")
            .hide_possible_values(true),
        "timeout" => arg.help("Seconds before a silent probe counts as hung [default: 10]"),
        _ => arg,
    }
}

impl Args {
    fn run(self) -> Result<ExitCode> {
        let mut cluster = self.ranks.resolve()?;
        check_link(&cluster)?;
        let destination = Destination::check(&self.output)
            .map_err(|error| diagnose(&error, "name another file with --output"))?;
        // Going past the device's caps is the purpose.
        cluster.device_settings.quiet = true;
        let device = (cluster.link == Some(Link::Virtual))
            .then(|| VirtualDevice::create(&cluster))
            .transpose()?;
        let mut ranks = match Ranks::start(&cluster, device.as_ref())? {
            Ok(ranks) => ranks,
            Err(code) => return Ok(code.into()),
        };
        if io::stderr().is_terminal() {
            tell("measuring; Ctrl-C stops safely");
        }
        let options = Options {
            risky: self.risky,
            idle: self.idle,
        };
        let surveyed = survey(&mut ranks, cluster.matrix.rows(), &options);
        let stopped = ranks.dismiss();
        device
            .map(|device| device.record(boltmesh_output::tell))
            .transpose()?;
        if let Some(code) = stopped {
            tell("interrupted; no report was written");
            return Ok(code.into());
        }
        let surveyed = surveyed.map_err(anyhow::Error::msg)?;
        let findings = summary::problems(&surveyed);
        // The results are printed even if the disk is full.
        let written = destination.write(&markdown(&surveyed));
        if self.json {
            report::print_json(serde_json::to_value(&surveyed)?, &findings)?;
        } else {
            let mut page = page(&surveyed, &findings);
            if written.is_ok() {
                page.line(&format!("The report is in {}.", self.output.display()));
            }
            page.print()?;
        }
        written.map(|()| report::exit_code(&findings))
    }
}

fn check_link(cluster: &Cluster) -> Result<()> {
    match (cluster.link, cluster.hosts.len()) {
        (Some(Link::Virtual), 1) => Err(usage(
            "a virtual Mac has a device for each cable, so give -n 2 or more",
        )),
        (Some(Link::Tcp), _) | (Some(Link::Shm), 2..) => Err(usage(
            "only RDMA devices are measured: give no option for this machine's, \
             --hostfile FILE for a cluster's, or -n N --link virtual",
        )),
        _ => Ok(()),
    }
}

fn page(surveyed: &Report, findings: &[Finding]) -> Page {
    let mut page = Page::for_stream(&io::stdout());
    for block in summary::blocks(surveyed, false) {
        let text = match block {
            Block::Heading(text) => {
                page.line(&text);
                continue;
            }
            Block::Facts(facts) => {
                let row = |(topic, text)| vec![format!("{topic}:"), text];
                lined_up(facts.into_iter().map(row).collect())
            }
            Block::Table(table) => table.text(),
        };
        page.paragraph(text.lines().map(|line| format!("  {line}")));
    }
    page.findings(findings, "");
    page
}
