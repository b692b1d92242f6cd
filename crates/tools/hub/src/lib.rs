//! Finds a model on disk or on the Hugging Face hub, and reads what describes it. Internal to boltmesh.
#![allow(missing_docs, reason = "only the command uses these")]

pub mod checkpoint;
pub mod hub;
mod weights;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use boltmesh_cluster::Diagnostic;

/// A config that names a format for each of a large model's matrices has about 1 MiB.
const MAX_FILE_BYTES: u64 = 32 << 20;

/// Reads a config or a report.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    read_at_most(path, MAX_FILE_BYTES)
}

fn read_at_most(path: &Path, most_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {path:?}"))?;
    if bytes.len() as u64 > most_bytes {
        let cause = format!("{path:?} is larger than {} MiB", most_bytes >> 20);
        bail!(Diagnostic::new(cause, "give a JSON file, not weights"));
    }
    Ok(bytes)
}
