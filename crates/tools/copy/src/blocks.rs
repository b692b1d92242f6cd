//! Files as checksummed blocks, read ahead on a thread of their own.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::Scope;

use anyhow::{Context, Result, bail};
use boltmesh_cluster::Diagnostic;
use xxhash_rust::xxh3::xxh3_128;

use crate::manifest::FileInfo;
use crate::{cannot, shown};

pub const BLOCK_BYTES: usize = 4 << 20;
/// How many blocks may wait between two threads. With the block's size, this bounds the memory.
pub const QUEUED_BLOCKS: usize = 2;

/// The offset and the length of each block of a file.
pub fn spans(bytes: u64) -> impl Iterator<Item = (u64, usize)> {
    let span = move |offset: u64| (offset, (bytes - offset).min(BLOCK_BYTES as u64) as usize);
    (0..bytes).step_by(BLOCK_BYTES).map(span)
}

pub struct Block {
    buffer: Vec<u8>,
    length: usize,
    /// What the bytes should add up to.
    pub checksum: u128,
}

/// Buffers are used again, since fresh pages cost more than the copy into them.
fn spare_buffers() -> MutexGuard<'static, Vec<Vec<u8>>> {
    static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Block {
    /// A block that is yet to be filled.
    pub fn new(length: usize, checksum: u128) -> Self {
        let buffer = spare_buffers().pop();
        let buffer = buffer.unwrap_or_else(|| vec![0; BLOCK_BYTES]);
        Self {
            buffer,
            length,
            checksum,
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.length]
    }

    pub fn is_intact(&mut self) -> bool {
        xxh3_128(self.bytes()) == self.checksum
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        spare_buffers().push(std::mem::take(&mut self.buffer));
    }
}

pub struct Reader(Receiver<Result<Block>>);

impl Reader {
    /// Reads the first so many bytes of each file. One with a [`FileInfo`] must still match it
    /// after each block.
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        files: impl Iterator<Item = (PathBuf, u64, Option<FileInfo>)> + Send + 'scope,
    ) -> Self {
        let (sender, blocks) = mpsc::sync_channel(QUEUED_BLOCKS);
        scope.spawn(move || {
            let mut files = files.filter(|(_, bytes, _)| *bytes > 0);
            let read = files.try_for_each(|(path, bytes, listed)| {
                let file = File::open(&path).map_err(cannot("read", &path))?;
                for (offset, length) in spans(bytes) {
                    let mut block = Block::new(length, 0);
                    let filled = file.read_exact_at(block.bytes(), offset);
                    let now = file.metadata().map_err(cannot("read", &path))?;
                    if listed.is_some_and(|listed| listed != FileInfo::from(&now)) {
                        let cause = format!("{} changed during the copy", shown(&path));
                        bail!(Diagnostic::new(
                            cause,
                            "run again once nothing writes to it"
                        ));
                    }
                    filled.map_err(cannot("read", &path))?;
                    block.checksum = xxh3_128(block.bytes());
                    sender
                        .send(Ok(block))
                        .ok()
                        .context("the copy has stopped")?;
                }
                Ok(())
            });
            let _ = read.map_err(|error| sender.send(Err(error)));
        });
        Self(blocks)
    }

    pub fn next_block(&self) -> Result<Block> {
        self.0.recv().context("the reader has stopped")?
    }
}
