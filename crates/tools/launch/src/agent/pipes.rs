//! Moves bytes between a rank's standard streams and the launcher, without ever blocking.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::process::Child;
use std::sync::mpsc::Sender;

use rustix::event::{PollFd, PollFlags};

use super::terminal::{self, Terminal};
use crate::wire::{CHUNK_BYTES, OUTPUT_WINDOW_CHUNKS, Report, Stream};

/// Enough to empty the largest pipe that a rank can make, 1 MiB.
const DRAIN_CHUNKS: usize = (1 << 20) / CHUNK_BYTES;

/// How much output is queued for a launcher that is out of reach, before the rank has to wait.
const OUTAGE_BYTES: usize = 16 << 20;

pub struct Pipes {
    reports: Sender<Report>,
    stdin: Option<File>,
    unwritten: Vec<u8>,
    outputs: [Option<File>; 2],
    unprinted_chunks: [usize; 2],
    /// Output beyond the window is dropped, so that a rank with no launcher can still finish.
    lossy: bool,
    /// While the launcher is out of reach: what may still be sent without credit.
    overdraft_bytes: Option<usize>,
    terminal: Option<Terminal>,
    buffer: Vec<u8>,
}

impl Pipes {
    pub fn new(
        child: &mut Child,
        terminal: Option<Terminal>,
        reports: Sender<Report>,
    ) -> io::Result<Self> {
        fn adopt(pipe: Option<impl Into<OwnedFd>>) -> io::Result<Option<File>> {
            let file = pipe.map(|pipe| File::from(pipe.into()));
            file.iter()
                .try_for_each(|file| rustix::io::ioctl_fionbio(file, true))?;
            Ok(file)
        }
        let (stdin, stdout) = match &terminal {
            Some(it) => (
                adopt(Some(it.input.try_clone()?))?,
                adopt(Some(it.output.try_clone()?))?,
            ),
            None => (adopt(child.stdin.take())?, adopt(child.stdout.take())?),
        };
        Ok(Self {
            reports,
            stdin,
            overdraft_bytes: None,
            terminal,
            unwritten: Vec::new(),
            outputs: [stdout, adopt(child.stderr.take())?],
            unprinted_chunks: [0; 2],
            lossy: false,
            buffer: vec![0; CHUNK_BYTES],
        })
    }

    pub fn feed(&mut self, bytes: Vec<u8>) {
        self.unwritten = match self.terminal {
            Some(_) => terminal::in_pieces(&bytes),
            None => bytes,
        };
    }

    pub fn end_input(&mut self) {
        match self.terminal {
            // Programs may read again after the end.
            Some(_) => self.unwritten = vec![terminal::END; 64],
            None => self.stdin = None,
        }
    }

    /// Without this a rank that prints would stall for as long as the network is down.
    pub fn set_launcher_out_of_reach(&mut self, is_out_of_reach: bool) {
        let overdraft = self.overdraft_bytes.unwrap_or(OUTAGE_BYTES);
        self.overdraft_bytes = is_out_of_reach.then_some(overdraft);
    }

    pub fn credit(&mut self, stream: Stream) {
        let chunks = &mut self.unprinted_chunks[stream as usize];
        *chunks = chunks.saturating_sub(1);
    }

    pub fn stop_waiting_for_credit(&mut self) {
        self.lossy = true;
    }

    /// What would let [`pump`](Self::pump) do more.
    pub fn interests(&self) -> Vec<PollFd<'_>> {
        let wanted = Stream::BOTH
            .into_iter()
            .filter(|&stream| self.lossy || self.has_credit(stream));
        let outputs = wanted.filter_map(|stream| self.outputs[stream as usize].as_ref());
        let stdin = self.stdin.as_ref().filter(|_| !self.unwritten.is_empty());
        outputs
            .map(|pipe| PollFd::new(pipe, PollFlags::IN))
            .chain(stdin.map(|pipe| PollFd::new(pipe, PollFlags::OUT)))
            .collect()
    }

    pub fn pump(&mut self) {
        self.write_input();
        for stream in Stream::BOTH {
            if self.has_credit(stream) {
                self.forward(stream);
            } else if self.lossy {
                self.read(stream);
            }
        }
    }

    /// Sends what is in the pipes now, with or without credit.
    pub fn drain(&mut self) {
        for stream in Stream::BOTH {
            for _ in 0..DRAIN_CHUNKS {
                if !self.forward(stream) {
                    break;
                }
            }
        }
    }

    fn has_credit(&self, stream: Stream) -> bool {
        self.unprinted_chunks[stream as usize] < OUTPUT_WINDOW_CHUNKS
            || self.overdraft_bytes.is_some_and(|left| left > 0)
    }

    fn write_input(&mut self) {
        let Some(stdin) = self.stdin.as_mut().filter(|_| !self.unwritten.is_empty()) else {
            return;
        };
        match stdin.write(&self.unwritten) {
            Ok(written) => {
                self.unwritten.drain(..written);
                if self.unwritten.is_empty() {
                    let _ = self.reports.send(Report::InputTaken);
                }
            }
            Err(error) if is_passing(&error) => {}
            Err(_) => {
                self.stdin = None;
                let _ = self.reports.send(Report::InputClosed);
            }
        }
    }

    /// Returns whether there was a chunk to send.
    fn forward(&mut self, stream: Stream) -> bool {
        let length = self.read(stream);
        if length > 0 {
            self.unprinted_chunks[stream as usize] += 1;
            self.overdraft_bytes = self.overdraft_bytes.map(|left| left.saturating_sub(length));
            let _ = self
                .reports
                .send(Report::Output(stream, self.buffer[..length].to_vec()));
        }
        length > 0
    }

    fn read(&mut self, stream: Stream) -> usize {
        let pipe = &mut self.outputs[stream as usize];
        match pipe.as_mut().map(|pipe| pipe.read(&mut self.buffer)) {
            Some(Ok(length @ 1..)) => return length,
            Some(Err(error)) if is_passing(&error) => {}
            _ => *pipe = None,
        }
        0
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
