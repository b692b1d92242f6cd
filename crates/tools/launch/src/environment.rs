//! Which variables a rank inherits, and which only the launcher may set.

use std::ffi::{OsStr, OsString};

pub const SECRET: &str = "BOLTMESH_SECRET";
pub const VERBS_LIB: &str = "BOLTMESH_VERBS_LIB";
/// The name of the rank's host, as the user gave it.
pub const HOST: &str = "BOLTMESH_HOST";
/// Set if the launcher's stderr is a terminal.
pub const PROGRESS: &str = "BOLTMESH_PROGRESS";
/// Set if the launcher's own program is `mlx_lm.generate`.
pub const GENERATE: &str = "BOLTMESH_GENERATE";
/// Set if the rank's input is a terminal, whose lines the launcher has edited.
pub const TERMINAL: &str = "BOLTMESH_TERMINAL";
/// The environment that `--sync-python` has provided, and then the hosts that use it.
pub const ENVIRONMENT: &str = "BOLTMESH_ENVIRONMENT";

/// What the launcher tells ranks about this one job, so never inherited.
const FACTS: &[&str] = &[ENVIRONMENT, GENERATE, HOST, PROGRESS, TERMINAL];

/// Variables that tie a process to a job, or that would send MLX to another back end.
const RESERVED: &[&str] = &[
    SECRET,
    "BOLTMESH_LINK",
    "MLX_HOSTFILE",
    "MLX_IBV_DEVICES",
    "MLX_MPI_LIBNAME",
    "MLX_RANK",
    "MLX_WORLD_SIZE",
    "NCCL_HOST_IP",
    "NCCL_PORT",
];

/// The settings of the library and of the loader, which all ranks must share.
const SETTINGS: &[&str] = &[
    "BOLTMESH_CHECKSUM",
    "BOLTMESH_CONTEXT",
    "BOLTMESH_DEADLINE",
    "BOLTMESH_DEPTH",
    "BOLTMESH_FAST_SYNC",
    "BOLTMESH_IGNORE_MEMORY",
    "BOLTMESH_SHARES",
    "BOLTMESH_SPLIT",
    "BOLTMESH_STATS",
    "BOLTMESH_TIMEOUT",
    "BOLTMESH_TRACE_CALLS",
    "BOLTMESH_WORKERS",
];

/// Whether neither the environment nor the user may set this variable for a rank.
pub fn is_reserved(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    RESERVED.contains(&&*name) || name.starts_with("JACCL_") || name.starts_with("MLX_JACCL_")
}

/// Whether every rank takes this variable from the launcher, and none from its own machine.
pub fn is_job_wide(name: &OsStr) -> bool {
    is_reserved(name) || is_setting(name) || FACTS.iter().any(|fact| name == *fact)
}

fn is_setting(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.starts_with("MLX_") || SETTINGS.contains(&&*name)
}

/// The launcher's own variables that go to every rank, wherever it runs.
pub fn forwarded() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os()
        .filter(|(name, _)| (is_setting(name) && !is_reserved(name)) || name == VERBS_LIB)
}

/// Reads `NAME=value`.
pub fn assignment(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() && !text.contains('\0') => {
            Ok((name.into(), value.into()))
        }
        _ => Err(format!("{text:?} is not of the form NAME=value")),
    }
}
