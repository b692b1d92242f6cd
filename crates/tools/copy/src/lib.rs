//! `boltmesh copy`. One rank reads the source and broadcasts the blocks that any rank lacks.
//! Internal to boltmesh.
#![allow(missing_docs, reason = "only the command uses these")]

mod blocks;
mod destination;
mod manifest;
mod place;
mod plan;
mod rank;
mod report;
mod transfer;
mod writer;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use boltmesh_cluster::text::printable;
use boltmesh_launch::launcher;
use boltmesh_launch::options::RankOptions;
use boltmesh_output::{print, random, tell, usage};

use self::place::Places;
pub use self::rank::{COMMAND, run as run_rank};
use self::rank::{Event, Request};
use self::report::Progress;

const EXAMPLES: &str = "Examples:
  boltmesh copy --hostfile hosts.json mlx-community/Qwen3-32B-4bit
  boltmesh copy --hostfile hosts.json ./my-model /Volumes/Fast/my-model
  boltmesh copy -n 3 ./my-model '/tmp/copy-{rank}'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A folder, a file, or the name of a model in the Hugging Face cache
    source: PathBuf,
    /// The folder that gets the contents on each rank; {rank} stands for the rank's number, and
    /// a quoted ~ for its home [default: the source's own path, or each Mac's cache]
    destination: Option<PathBuf>,
    /// Replace files that differ from the source's
    #[arg(long)]
    replace: bool,
    /// The rank that has the source [default: the one on this machine, or else 0]
    #[arg(long, value_name = "RANK")]
    from: Option<usize>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    ranks: RankOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.ranks.resolve()?;
    let last = cluster.hosts.len() - 1;
    if args.from.is_some_and(|rank| rank > last) {
        return Err(usage(format!("--from takes a rank from 0 to {last}")));
    }
    let places = Places::new(&args.source, args.destination.as_deref())?;
    let hosts = cluster.hosts.iter();
    let request = Request {
        seen_by_launcher: places.source().ok().map(|source| source.identity),
        places,
        from: args.from,
        replace: args.replace,
        hosts: hosts.map(|host| Some(host.as_ref()?.ssh.clone())).collect(),
        job: u64::from_ne_bytes(random()?),
    };
    let (mut progress, mut end) = (Progress::default(), None);
    let code = launcher::exchange(&cluster, COMMAND, &request, |event| {
        match event {
            Event::Progress { done, total } => progress.show(done, total),
            Event::End(outcome) => end = Some(outcome),
        }
        Ok(())
    })?;
    drop(progress);
    if code != 0 {
        tell("boltmesh: the copy is unfinished; the same command carries it on");
        return Ok(code.into());
    }
    let end = end.context("rank 0 did not say how the copy went")?;
    let (summary, errors) = match &end {
        Ok(summary) => (Some(summary), report::differences(summary)),
        Err(faults) => (None, faults.0.clone()),
    };
    if args.json {
        print(report::json(summary, &errors, &request.hosts))?;
    } else if let Some(summary) = summary {
        print(report::text(summary, &request.hosts))?;
    }
    report::complain(&errors, &request.hosts);
    Ok(u8::from(!errors.is_empty()).into())
}

/// A path for a message.
fn shown(path: impl AsRef<Path>) -> String {
    printable(&path.as_ref().to_string_lossy())
}

/// Turns a failure to `verb` a file into an error with the next step.
fn cannot(verb: impl Display, path: &Path) -> impl FnOnce(io::Error) -> anyhow::Error {
    move |error| {
        let next = "check the path and its permissions, and run the same command again";
        boltmesh_output::cannot(format_args!("{verb} {}", shown(path)), &error, next)
    }
}
