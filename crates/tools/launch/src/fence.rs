//! `--fast-sync`: when MLX uses its fast fence between the GPU and the CPU.
//!
//! `on` and `off` become MLX's own variable here. `decode`, and the default, are left to the
//! loader, which knows the model.

use std::ffi::OsString;

use anyhow::Result;
use boltmesh_cluster::FastSync;
use boltmesh_output::{usage, warn};
use clap::ValueEnum;

use crate::wire::value_of;

/// MLX's own variable.
pub const VARIABLE: &str = "MLX_METAL_FAST_SYNCH";
const SETTING: &str = "BOLTMESH_FAST_SYNC";

/// The value of MLX's variable, if these variables fix the fence for the whole job.
pub fn fixed_value(env: &[(OsString, OsString)]) -> Option<OsString> {
    value_of(env, VARIABLE).filter(|value| !value.is_empty())
}

/// Adds the flag, or what its variable says, to the ranks' variables.
pub(crate) fn apply(flag: Option<FastSync>, env: &mut Vec<(OsString, OsString)>) -> Result<()> {
    let inherited = || {
        let value = value_of(env, SETTING).filter(|value| !value.is_empty())?;
        let text = value.to_string_lossy();
        Some(FastSync::from_str(&text, false).map_err(|_| {
            usage(format!(
                "{SETTING} is {text:?}\n  next: set it to decode, on or off, or unset it"
            ))
        }))
    };
    let Some(mode) = flag.map(Ok).or_else(inherited).transpose()? else {
        return Ok(());
    };
    let name = mode.name();
    let value = match mode {
        FastSync::Decode => None,
        FastSync::On => Some("1"),
        FastSync::Off => Some("0"),
    };
    match fixed_value(env) {
        None => env.extend(value.map(|value| (VARIABLE.into(), value.into()))),
        Some(given) if given.to_str() == value => {}
        Some(given) => warn(format_args!(
            "{VARIABLE} is {given:?}, which overrides --fast-sync {name}\n  \
             next: remove it from your environment, from --env and from the hostfile's \"envs\""
        )),
    }
    env.push((SETTING.into(), name.into()));
    Ok(())
}
