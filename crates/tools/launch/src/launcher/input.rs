//! Gives every rank all of standard input, each at its own pace.
//!
//! Input is read only as fast as the fastest rank takes it. What slower ranks have yet to take
//! waits in a file without a name, so a rank that never reads costs no memory and blocks nobody.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use crate::sys;
use crate::wire::{CHUNK_BYTES, Order};

/// Bytes that every rank has taken are cut from the file once there are this many.
const TRIM_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Default)]
struct Reader {
    offset: u64,
    busy: bool,
}

pub struct Input {
    spool: File,
    length: u64,
    ended: bool,
    /// `None` once a rank takes no more.
    readers: Vec<Option<Reader>>,
    requests: Sender<()>,
    requested: bool,
}

impl Input {
    /// Passes chunks of `source` to `arrived` as they are needed; an empty one is the end.
    pub fn new(
        ranks: usize,
        mut source: impl Read + Send + 'static,
        arrived: impl Fn(Vec<u8>) + Send + 'static,
    ) -> io::Result<Self> {
        let (requests, wanted) = mpsc::channel();
        sys::survive_background_reads();
        std::thread::spawn(move || {
            wanted
                .iter()
                .for_each(|()| arrived(read_chunk(&mut source)))
        });
        Ok(Self {
            spool: tempfile::tempfile()?,
            length: 0,
            ended: false,
            readers: vec![Some(Reader::default()); ranks],
            requests,
            requested: false,
        })
    }

    pub fn push(&mut self, chunk: &[u8]) -> io::Result<()> {
        self.trim()?;
        self.spool.write_all_at(chunk, self.length)?;
        self.length += chunk.len() as u64;
        self.ended = chunk.is_empty();
        self.requested = false;
        Ok(())
    }

    pub fn taken(&mut self, rank: usize) {
        if let Some(reader) = &mut self.readers[rank] {
            reader.busy = false;
        }
    }

    pub fn close(&mut self, rank: usize) {
        self.readers[rank] = None;
    }

    /// What to send to a rank now. If it lacks only more input, asks for some.
    pub fn next_order(&mut self, rank: usize) -> io::Result<Option<Order>> {
        let Some(reader) = self.readers[rank].as_mut().filter(|reader| !reader.busy) else {
            return Ok(None);
        };
        let mut chunk = vec![0; (self.length - reader.offset).min(CHUNK_BYTES as u64) as usize];
        if !chunk.is_empty() {
            self.spool.read_exact_at(&mut chunk, reader.offset)?;
            *reader = Reader {
                offset: reader.offset + chunk.len() as u64,
                busy: true,
            };
            return Ok(Some(Order::Input(chunk)));
        }
        if self.ended {
            self.close(rank);
            return Ok(Some(Order::InputEnd));
        }
        if !std::mem::replace(&mut self.requested, true) {
            let _ = self.requests.send(());
        }
        Ok(None)
    }

    fn trim(&mut self) -> io::Result<()> {
        let offsets = self.readers.iter().flatten().map(|reader| reader.offset);
        let taken = offsets.min().unwrap_or(self.length);
        let rest = self.length - taken;
        if taken < TRIM_BYTES.max(rest) {
            return Ok(());
        }
        let mut buffer = vec![0; CHUNK_BYTES];
        for at in (0..rest).step_by(CHUNK_BYTES) {
            let piece = &mut buffer[..(rest - at).min(CHUNK_BYTES as u64) as usize];
            self.spool.read_exact_at(piece, taken + at)?;
            self.spool.write_all_at(piece, at)?;
        }
        self.readers
            .iter_mut()
            .flatten()
            .for_each(|reader| reader.offset -= taken);
        self.length = rest;
        self.spool.set_len(rest)
    }
}

fn read_chunk(source: &mut impl Read) -> Vec<u8> {
    let mut chunk = vec![0; CHUNK_BYTES];
    let length = loop {
        match source.read(&mut chunk) {
            Ok(length) => break length,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            // The input does not block, or it is a terminal and the job is in the background.
            Err(error)
                if error.kind() == ErrorKind::WouldBlock
                    || (error.raw_os_error() == Some(libc::EIO) && io::stdin().is_terminal()) =>
            {
                std::thread::sleep(Duration::from_millis(100));
            }
            Err(_) => break 0,
        }
    };
    chunk.truncate(length);
    chunk
}
