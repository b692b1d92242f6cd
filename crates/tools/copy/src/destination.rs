//! The folder that a rank fills, and the drafts from which its files are renamed.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use boltmesh_cluster::Diagnostic;
use boltmesh_output::byte_size;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::manifest::Manifest;
use crate::{cannot, shown};

/// Inside the destination, so that a rename is all that a file needs. It goes once it is empty.
pub const DRAFTS: &str = ".boltmesh-copy";
const LOCK: &str = "lock";
/// Ranks of a launcher that was just killed take a moment to follow it.
const LOCK_WAIT: Duration = Duration::from_secs(5);

/// A folder in which no other copy is at work.
pub struct Destination {
    pub root: PathBuf,
    drafts: PathBuf,
    _lock: File,
}

pub enum Claim {
    Own(Destination),
    /// This other rank of the job fills the same folder.
    SharedWith(usize),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Disk {
    pub device: u64,
    pub free_bytes: u64,
    pub block_bytes: u64,
}

impl Destination {
    pub fn claim(root: &Path, mode: u32, job: u64, rank: usize) -> Result<Claim> {
        let parent = root.parent().unwrap_or(root);
        fs::create_dir_all(parent).map_err(cannot("create", parent))?;
        make_folder(root, mode).map_err(cannot("create", root))?;
        if !root.is_dir() {
            let cause = format!("{} is not a folder", shown(root));
            bail!(Diagnostic::new(cause, "name another destination"));
        }
        let (drafts, start) = (root.join(DRAFTS), Instant::now());
        let mark = format!("{job:016x} ");
        while start.elapsed() < LOCK_WAIT {
            make_folder(&drafts, 0).map_err(cannot("write in", root))?;
            if drafts.is_symlink() {
                let cause = format!("{} is a link", shown(&drafts));
                bail!(Diagnostic::new(cause, "remove it"));
            }
            match lock(&drafts.join(LOCK), &format!("{mark}{rank}")) {
                Ok(Ok(_lock)) => {
                    return Ok(Claim::Own(Self {
                        root: root.into(),
                        drafts,
                        _lock,
                    }));
                }
                Ok(Err(holder)) => {
                    if let Some(Ok(rank)) = holder.strip_prefix(&mark).map(str::parse) {
                        return Ok(Claim::SharedWith(rank));
                    }
                }
                // Its holder has just tidied up.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    tidy(&drafts);
                    return Err(cannot("write in", root)(error));
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        // The holder may be a rank of this job that had no room to say so.
        if rustix::fs::statfs(root).is_ok_and(|disk| disk.f_bavail == 0) {
            return Err(cannot("write in", root)(ErrorKind::StorageFull.into()));
        }
        let cause = format!("another copy is writing to {}", shown(root));
        bail!(Diagnostic::new(cause, "wait for it to end"))
    }

    /// Where the entry at `path` is put together. Any bytes are safe there: all are checked.
    pub fn draft(&self, path: &Path) -> PathBuf {
        let name = xxh3_128(path.as_os_str().as_encoded_bytes());
        self.drafts.join(format!("{name:032x}"))
    }

    /// Removes the drafts of files that the source no longer has, and returns their sizes.
    pub fn discard_stale_drafts(&self, manifest: &Manifest) -> Result<Vec<u64>> {
        let wanted: HashSet<_> = manifest
            .files()
            .map(|(_, path, _)| self.draft(path))
            .collect();
        let mut sizes = Vec::new();
        for entry in fs::read_dir(&self.drafts).map_err(cannot("read", &self.drafts))? {
            let entry = entry.map_err(cannot("read", &self.drafts))?;
            let (name, path) = (entry.file_name(), entry.path());
            let is_draft =
                name.len() == 32 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit);
            if is_draft && !wanted.contains(&path) {
                sizes.push(entry.metadata().map_or(0, |draft| draft.len()));
                fs::remove_file(&path).map_err(cannot("remove", &path))?;
            }
        }
        Ok(sizes)
    }

    pub fn disk(&self) -> Result<Disk> {
        let examine = || {
            // macOS's `statvfs` counts blocks in 32 bits, too few for a large RAID.
            let disk = rustix::fs::statfs(&self.drafts)?;
            let block_bytes = disk.f_bsize.max(1) as u64;
            Ok(Disk {
                device: self.drafts.metadata()?.dev(),
                free_bytes: disk.f_bavail.saturating_mul(block_bytes),
                block_bytes,
            })
        };
        examine().map_err(cannot("find the free space of", &self.root))
    }

    pub fn require_room(&self, disk: Disk, bytes: u64) -> Result<()> {
        if bytes <= disk.free_bytes {
            return Ok(());
        }
        let [free, needed, lacking] =
            [disk.free_bytes, bytes, bytes - disk.free_bytes].map(byte_size);
        let root = shown(&self.root);
        bail!(Diagnostic::new(
            format!("the disk of {root} has {free} of free space, and the copy needs {needed}"),
            format!("free {lacking} there, or name another destination")
        ))
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        tidy(&self.drafts);
    }
}

fn tidy(drafts: &Path) {
    let _ = fs::remove_file(drafts.join(LOCK));
    let _ = fs::remove_dir(drafts);
}

/// Does nothing if the name is taken. The owner may always enter it and write.
pub fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    match DirBuilder::new().mode(mode | 0o700).create(path) {
        Err(_) if path.symlink_metadata().is_ok() => Ok(()),
        made => made,
    }
}

/// Opens or creates a file of ours, never through a link.
pub fn open_private(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW).open(path)
}

/// Takes the lock and writes `mark` in it, or else returns its holder's mark.
fn lock(path: &Path, mark: &str) -> io::Result<Result<File, String>> {
    let mut file = open_private(path)?;
    match file.try_lock() {
        Ok(()) if file.metadata()?.ino() != path.metadata()?.ino() => {
            Err(ErrorKind::NotFound.into())
        }
        Ok(()) => {
            file.set_len(0)?;
            // A full disk may yet have room for the copy, once stale drafts are gone.
            let _ = file.write_all(mark.as_bytes());
            Ok(Ok(file))
        }
        Err(TryLockError::WouldBlock) => {
            let mut holder = String::new();
            let _ = file.take(64).read_to_string(&mut holder);
            Ok(Err(holder))
        }
        Err(TryLockError::Error(error)) => Err(error),
    }
}
