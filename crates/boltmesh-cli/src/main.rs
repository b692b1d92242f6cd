//! The `boltmesh` command.

mod advice;
mod enable;
mod jobs;
mod limits;
mod macs;
mod manual;
mod run;
mod status;
mod trace;

use std::process::ExitCode;

use boltmesh_bench::compare;
use boltmesh_cluster::Diagnostic;
use boltmesh_output::{explain, tell};
use clap::{CommandFactory, Parser, Subcommand};

/// Run one MLX model across Macs joined by Thunderbolt.
#[derive(Parser)]
#[command(
    name = "boltmesh",
    version,
    after_help = "Example:\n  boltmesh run -n 2 -- python script.py"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Jobs(Box<jobs::Command>),
    /// Report on a job that `run --trace` recorded
    Trace(trace::Args),
    /// Measure a model on one Mac, and under tensor and pipeline parallelism
    Compare(Box<compare::Args>),
    #[command(flatten)]
    Macs(macs::Command),
    #[command(flatten)]
    Enable(enable::Command),
    #[command(flatten)]
    Limits(limits::Command),
    #[command(flatten)]
    Advice(advice::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

/// Editors and chat programs turn `--` into a long dash. What follows `--` is the program's own.
fn refuse_long_dashes() {
    let words = std::env::args_os().skip(1).take_while(|word| word != "--");
    let mut command = Cli::command();
    let subcommand = std::env::args_os().nth(1).unwrap_or_default();
    let options = command
        .find_subcommand(subcommand)
        .map(clap::Command::get_arguments);
    let names: Vec<_> = options
        .into_iter()
        .flatten()
        .filter_map(clap::Arg::get_long)
        .collect();
    let meant = words
        .filter_map(|word| word.into_string().ok())
        .find_map(|word| {
            let rest = word.trim_start_matches(['—', '–', '−', '-']);
            let name = rest.split('=').next().unwrap_or_default();
            let is_ours = name.is_empty() || name == "n" || names.contains(&name);
            let dashes = if name == "n" { "-" } else { "--" };
            (word.starts_with(['—', '–', '−']) && is_ours)
                .then(|| (format!("{dashes}{rest}"), word.clone()))
        });
    if let Some((meant, word)) = meant {
        let cause = format!("{word:?} begins with a long dash");
        let message = Diagnostic::new(cause, format!("type it as {meant:?}"));
        command
            .error(clap::error::ErrorKind::UnknownArgument, message)
            .exit();
    }
}

fn main() -> ExitCode {
    if std::env::args_os().any(|word| !word.is_ascii()) {
        refuse_long_dashes();
    }
    let outcome = match Cli::parse().command {
        Command::Jobs(command) => command.run(),
        Command::Trace(args) => trace::run(args),
        Command::Compare(args) => compare::run(*args),
        Command::Macs(command) => command.run(),
        Command::Enable(command) => command.run(),
        Command::Limits(command) => command.run(),
        Command::Advice(command) => command.run(),
        Command::Manual(command) => command.run(&Cli::command()),
    };
    outcome.unwrap_or_else(|error| match error.downcast::<clap::Error>() {
        Ok(usage) => usage.exit(),
        Err(error) => {
            // In one write, since ranks of a benchmark fail at the same moment.
            tell(format_args!("error: {}", explain(&error)));
            ExitCode::FAILURE
        }
    })
}
