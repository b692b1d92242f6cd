//! `boltmesh enable` and `boltmesh disable`. `enable.py` changes each Mac's environment.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use boltmesh_cluster::text::printable;
use boltmesh_launch::options::Cluster;
use boltmesh_launch::python::Python;
use boltmesh_output::{print, tell, warn};
use serde::{Deserialize, Serialize};
use serde_json::json;

const RANK_PROGRAM: &str = include_str!("enable.py");

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a Python environment use boltmesh wherever a program starts JACCL
    #[command(after_help = "Examples:\n  boltmesh enable\n  \
        boltmesh enable --hostfile hosts.json --python ~/exo/.venv/bin/python")]
    Enable(Args),
    /// Remove all that `enable` has put into a Python environment
    #[command(after_help = "Example:\n  boltmesh disable --hostfile hosts.json")]
    Disable(Args),
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    python: Python,
    /// Do it on every host of this file [default: only on this machine]
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// What one rank has done.
#[derive(Deserialize, Serialize)]
struct Environment {
    rank: usize,
    host: Option<String>,
    /// Its `site-packages`.
    folder: String,
    changed: bool,
    has_mlx: bool,
    error: Option<String>,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        let (enable, args) = match self {
            Self::Enable(args) => (true, args),
            Self::Disable(args) => (false, args),
        };
        let cluster = Cluster::of_hosts(args.hostfile)?;
        let request = json!({"enable": enable, "version": env!("CARGO_PKG_VERSION")});
        let mut environments = Vec::new();
        let hear = |environment: Environment| {
            let host = cluster.names.get(environment.rank).cloned();
            environments.push(Environment {
                host,
                ..environment
            });
            Ok(())
        };
        let code = (args.python.run(&cluster, (RANK_PROGRAM, &request), hear)?).code;
        environments.sort_by_key(|environment| environment.rank);
        let done = environments.iter().filter(|it| it.error.is_none()).count();
        let ok = code == 0 && done == cluster.hosts.len();
        if args.json {
            let report = json!({"version": 1, "ok": ok, "environments": environments});
            print(format!("{report:#}\n"))?;
        } else {
            (environments.iter()).try_for_each(|environment| environment.show(enable))?;
        }
        if !ok && done > 0 {
            warn(
                "the Macs may now differ, and JACCL and boltmesh cannot share a job\n  \
                  next: mend the fault above, and run this command again",
            );
        }
        // Ctrl-C keeps its own code.
        Ok(if code > 128 { code } else { u8::from(!ok) }.into())
    }
}

impl Environment {
    fn show(&self, enable: bool) -> Result<()> {
        let place = printable(&match &self.host {
            Some(host) => format!("{} on {host}", self.folder),
            None => self.folder.clone(),
        });
        if let Some(error) = &self.error {
            tell(format_args!(
                "error: cannot change {place}: {}\n  \
                 next: give --python the Python of an environment that you can write to",
                printable(error)
            ));
            return Ok(());
        }
        if enable && !self.has_mlx {
            warn(format_args!(
                "{place} has no MLX\n  next: if your program uses another Python, name it with --python"
            ));
        }
        let state = match (enable, self.changed) {
            (true, true) => "is now enabled",
            (true, false) => "was already enabled",
            (false, true) => "is now disabled",
            (false, false) => "was not enabled",
        };
        print(format!("boltmesh {state} in {place}\n"))
    }
}
