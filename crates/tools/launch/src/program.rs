//! The options of the commands that start a program of the user's choice: `run` and `serve`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use boltmesh_trace::format::SLOTS;

use crate::launcher::{Job, user_program};
use crate::options::Cluster;

#[derive(clap::Args)]
pub struct ProgramOptions {
    /// The directory in which ranks start [default: the current one]
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Record every call in this directory, for `boltmesh trace`; an earlier trace there is replaced
    #[arg(long, value_name = "DIR")]
    trace: Option<PathBuf>,
    /// Keep this many of each rank's latest calls, at 32 bytes each [default: 1048576]
    #[arg(long, value_name = "N", requires = "trace",
        value_parser = clap::value_parser!(u64).range(*SLOTS.start() as u64..=*SLOTS.end() as u64))]
    trace_calls: Option<u64>,
}

impl ProgramOptions {
    pub fn job(self, cluster: &mut Cluster, name: OsString, args: Vec<OsString>) -> Result<Job> {
        let variable = |calls: u64| ("BOLTMESH_TRACE_CALLS".into(), calls.to_string().into());
        cluster.env.extend(self.trace_calls.map(variable));
        let absolute = |path: Option<PathBuf>| path.map(std::path::absolute).transpose();
        let mut job = Job::new(user_program(cluster, name), args);
        job.directory = absolute(self.cwd).context("--cwd")?;
        job.trace = absolute(self.trace).context("--trace")?;
        Ok(job)
    }
}
