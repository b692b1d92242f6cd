//! The commands that start or inspect ranks.

use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

use boltmesh_bench::collectives;
use boltmesh_launch::{agent, build};
use boltmesh_output::print;

use crate::{run, status};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a program's ranks, with MLX pointed at boltmesh
    Run(Box<run::Args>),
    /// Keep a model served over OpenAI's API, through failures and restarts
    Serve(Box<boltmesh_serve::Args>),
    /// Time collectives, and check their results
    Bench(Box<collectives::Args>),
    /// Put a folder or a Hugging Face model on every Mac
    Copy(Box<boltmesh_copy::Args>),
    /// Show what each server and each rank of a running job is doing
    Status(status::Args),
    /// Print the path of the library that MLX loads
    #[command(
        after_help = "Example:\n  mlx.launch --backend jaccl --hostfile hosts.json \\\n    \
        --env MLX_MPI_LIBNAME=\"$(boltmesh lib-path)\" -- python script.py"
    )]
    LibPath,
    #[command(name = agent::COMMAND, hide = true)]
    Supervise,
    #[command(name = build::COMMAND, hide = true)]
    IsBuild { wanted: String },
    #[command(name = collectives::COMMAND, hide = true)]
    BenchRank,
    #[command(name = boltmesh_copy::COMMAND, hide = true)]
    CopyRank,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => run::run(*args),
            Self::Serve(args) => boltmesh_serve::run(*args),
            Self::Bench(args) => collectives::run(*args),
            Self::Copy(args) => boltmesh_copy::run(*args),
            Self::Status(args) => status::run(args),
            Self::LibPath => {
                let mut line = build::mpi_library()?.into_os_string().into_vec();
                line.push(b'\n');
                print(line).map(|()| ExitCode::SUCCESS)
            }
            Self::Supervise => agent::run(),
            Self::IsBuild { wanted } => build::judge(&wanted),
            Self::BenchRank => collectives::run_rank(),
            Self::CopyRank => boltmesh_copy::run_rank(),
        }
    }
}
