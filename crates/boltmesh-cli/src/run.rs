//! `boltmesh run`.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use boltmesh_launch::launcher;
use boltmesh_launch::options::RankOptions;
use boltmesh_launch::program::ProgramOptions;
use boltmesh_launch::split::SplitOptions;
use boltmesh_launch::sync::SyncOptions;
use boltmesh_launch::{environment, generate};
use boltmesh_output::warn;
use boltmesh_trace::format::file_name;

const EXAMPLES: &str = "Examples:
  boltmesh run -n 2 -- python script.py
  boltmesh run -n 4 --link virtual --topology ring --stats -- python script.py
  boltmesh run --hostfile hosts.json -- mlx_lm.chat --model mlx-community/Qwen3-32B-4bit
  boltmesh run --hostfile hosts.json --only a,b --shares 3,1 -- mlx_lm.generate --model MODEL --prompt Hello";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
    /// Begin each line of output with its rank
    #[arg(long)]
    prefix: bool,
    #[command(flatten)]
    options: ProgramOptions,
    #[command(flatten)]
    ranks: RankOptions,
    #[command(flatten)]
    sync: SyncOptions,
    #[command(flatten)]
    split: SplitOptions,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let mut cluster = args.ranks.resolve()?;
    args.split.apply(&mut cluster)?;
    if let Some(code) = args.sync.apply(&mut cluster, &args.program[0])? {
        return Ok(code.into());
    }
    let facts = [
        (environment::GENERATE, generate::is_program(&args.program)),
        (environment::PROGRESS, std::io::stderr().is_terminal()),
    ];
    for (name, _) in facts.into_iter().filter(|&(_, holds)| holds) {
        // First, so that --env overrides it.
        cluster.env.insert(0, (name.into(), "1".into()));
    }
    let name = args.program.remove(0);
    let job = args.options.job(&mut cluster, name, args.program)?;
    let trace = job.trace.clone();
    let _label = crate::trace::Label::write(&cluster, &job)?;
    let code = launcher::run(&cluster, job, args.prefix)?;
    if code == 0 && trace.is_some_and(|directory| !directory.join(file_name(0)).exists()) {
        warn("there is no trace, as the program never joined the job");
    }
    Ok(code.into())
}
