//! The records by which `boltmesh status` finds this user's jobs and servers.
//!
//! A launcher holds a lock on its record, so one that can be locked is stale, however its job ended.

use std::fs::{self, DirBuilder, File};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use boltmesh_base::Diagnostic;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const MAX_RECORD_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub enum Kind {
    Job,
    Server,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// The launcher's.
    pub pid: u32,
    pub program: String,
    pub ranks: usize,
    /// For a server, its address.
    pub coordinator: String,
    /// For a server, its API key.
    pub secret: String,
}

/// A record, for as long as this lives. Only its owner can open it.
pub type Registration = tempfile::NamedTempFile;

impl Record {
    pub fn new(program: String, ranks: usize, coordinator: String, secret: String) -> Self {
        Self {
            version: VERSION,
            pid: std::process::id(),
            program,
            ranks,
            coordinator,
            secret,
        }
    }

    pub fn register(&self, kind: Kind) -> Result<Registration> {
        let directory = directory(kind)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
        // This checks the directory, and clears it of stale records.
        live(kind)?;
        loop {
            let file = tempfile::Builder::new()
                .prefix("")
                .suffix(".json")
                .tempfile_in(&directory);
            let mut file =
                file.with_context(|| format!("cannot write in {}", directory.display()))?;
            file.as_file().lock()?;
            // Until it was locked, it looked stale to others.
            if file.path().exists() {
                file.write_all(&serde_json::to_vec(self)?)?;
                return Ok(file);
            }
        }
    }
}

/// The records of those that run, by launcher's process id. Removes the others.
pub fn live(kind: Kind) -> Result<Vec<Record>> {
    let directory = directory(kind)?;
    let Ok(metadata) = fs::symlink_metadata(&directory) else {
        return Ok(Vec::new());
    };
    if !metadata.is_dir() || !is_private(&metadata) {
        let cause = format!(
            "{} is not a directory that only you can open",
            directory.display()
        );
        return Err(Diagnostic::new(cause, "remove it").into());
    }
    let entries =
        fs::read_dir(&directory).with_context(|| format!("cannot read {}", directory.display()))?;
    let mut records: Vec<_> = entries
        .flatten()
        .filter_map(|entry| read(&entry.path()))
        .collect();
    records.sort_by_key(|record| record.pid);
    Ok(records)
}

fn read(path: &Path) -> Option<Record> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options()
        .read(true)
        .custom_flags(flags)
        .open(path)
        .ok()?;
    file.metadata()
        .ok()
        .filter(|metadata| metadata.is_file() && is_private(metadata))?;
    if file.try_lock_shared().is_ok() {
        let _ = fs::remove_file(path);
        return None;
    }
    let record: Record =
        serde_json::from_reader(std::io::BufReader::new(file.take(MAX_RECORD_BYTES))).ok()?;
    (record.version == VERSION).then_some(record)
}

fn is_private(metadata: &fs::Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0
}

fn directory(kind: Kind) -> Result<PathBuf> {
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    let home = home.context("there is no home directory")?;
    Ok(home.join(match kind {
        Kind::Job => ".cache/boltmesh/jobs",
        Kind::Server => ".cache/boltmesh/servers",
    }))
}
