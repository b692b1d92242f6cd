//! Writes the ranks' output on threads of its own, so that a slow reader holds up nothing else.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::lines::Merger;
use crate::sys;
use crate::wire::Stream;

/// What a printing thread tells its owner.
pub enum Notice {
    /// A chunk has been dealt with, so its rank may send another.
    Printed(usize, Stream),
    /// Standard output takes no more.
    Broken(io::Error),
}

/// Bytes from a source, or its end. Each rank has two sources, and the last is the launcher.
type Piece = (usize, Option<Vec<u8>>);

pub struct Printer {
    /// One for each stream, or one for both if they lead to the same place and so share lines.
    threads: Vec<Sender<Piece>>,
    ranks: usize,
    /// Carries nothing, and ends when all the threads have.
    running: Receiver<()>,
}

impl Printer {
    /// Keeps `prompt_columns` at the width of the unfinished line of standard output.
    pub fn new(
        ranks: usize,
        prefix: bool,
        prompt_columns: Option<Arc<AtomicUsize>>,
        capture: Option<File>,
        notify: impl Fn(Notice) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let stdout = capture.map_or_else(
            || io::stdout().as_fd().try_clone_to_owned().map(File::from),
            Ok,
        )?;
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let identity = |file: &File| {
            file.metadata()
                .map(|metadata| (metadata.dev(), metadata.ino()))
                .ok()
        };
        let mut files = vec![stdout, stderr];
        files.dedup_by_key(|file| identity(file));
        let width = (ranks - 1).to_string().len();
        let label = |source: usize| match prefix && source < 2 * ranks {
            true => format!("[{:>width$}] ", source / 2),
            false => String::new(),
        };
        let (alive, running) = mpsc::channel();
        let start = |(index, file)| {
            let (sender, pieces) = mpsc::channel();
            let sink = Sink {
                file: Some(file),
                is_stdout: index == 0,
                prompt_columns: prompt_columns.clone().filter(|_| index == 0),
                merger: Merger::new((0..=2 * ranks).map(label)),
                unanswered_chunks: vec![0; 2 * ranks],
                epoch: Instant::now(),
            };
            let (notify, alive) = (notify.clone(), alive.clone());
            std::thread::spawn(move || sink.serve(&pieces, notify, alive));
            sender
        };
        Ok(Self {
            threads: files.into_iter().enumerate().map(start).collect(),
            ranks,
            running,
        })
    }

    pub fn print(&self, rank: usize, stream: Stream, bytes: Vec<u8>) {
        self.send(stream, (2 * rank + stream as usize, Some(bytes)));
    }

    pub fn end(&self, rank: usize) {
        for stream in Stream::BOTH {
            self.send(stream, (2 * rank + stream as usize, None));
        }
    }

    /// Prints a line of the launcher's own.
    pub fn say(&self, line: impl std::fmt::Display) {
        self.send(
            Stream::Stderr,
            (2 * self.ranks, Some(format!("{line}\n").into())),
        );
    }

    /// Waits until all is written, or for one more `period` once `is_urgent` holds.
    pub fn finish(self, period: Duration, is_urgent: impl Fn() -> bool) {
        drop(self.threads);
        let mut was_urgent = is_urgent();
        while self.running.recv_timeout(period) == Err(RecvTimeoutError::Timeout) && !was_urgent {
            was_urgent = is_urgent();
        }
    }

    fn send(&self, stream: Stream, piece: Piece) {
        if let Some(thread) = self.threads.get(stream as usize).or(self.threads.first()) {
            let _ = thread.send(piece);
        }
    }
}

struct Sink {
    /// `None` once it is broken.
    file: Option<File>,
    is_stdout: bool,
    prompt_columns: Option<Arc<AtomicUsize>>,
    merger: Merger,
    unanswered_chunks: Vec<usize>,
    /// Moved on by the time spent writing, which is no rank's fault.
    epoch: Instant,
}

impl Sink {
    fn serve(mut self, pieces: &Receiver<Piece>, notify: impl Fn(Notice), _alive: Sender<()>) {
        loop {
            let wait = self.merger.next_due().map_or(Duration::MAX, |due| {
                due.saturating_sub(self.epoch.elapsed())
            });
            match pieces.recv_timeout(wait) {
                Ok(piece) => self.accept(piece),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            pieces.try_iter().for_each(|piece| self.accept(piece));
            self.flush(&notify);
        }
        (0..self.unanswered_chunks.len()).for_each(|source| self.merger.end(source));
        self.flush(&notify);
    }

    fn accept(&mut self, (source, bytes): Piece) {
        let Some(bytes) = bytes else {
            return self.merger.end(source);
        };
        self.merger.push(source, &bytes, self.epoch.elapsed());
        if let Some(chunks) = self.unanswered_chunks.get_mut(source) {
            *chunks += 1;
        }
    }

    fn flush(&mut self, notify: &impl Fn(Notice)) {
        let output = self.merger.take(self.epoch.elapsed());
        if let Some(columns) = &self.prompt_columns {
            let line = output
                .rsplit(|byte| b"\r\n".contains(byte))
                .next()
                .unwrap_or_default();
            let before = if line.len() == output.len() {
                columns.load(Relaxed)
            } else {
                0
            };
            let width = console::measure_text_width(&String::from_utf8_lossy(line));
            columns.store(before + width, Relaxed);
        }
        let start = Instant::now();
        if let Some(Err(error)) = self.file.as_mut().map(|file| write_blocking(file, &output)) {
            self.file = None;
            if self.is_stdout {
                notify(Notice::Broken(error));
            }
        }
        self.epoch += start.elapsed();
        for (source, chunks) in self.unanswered_chunks.iter_mut().enumerate() {
            if !self.merger.is_full(source) {
                (0..std::mem::take(chunks))
                    .for_each(|_| notify(Notice::Printed(source / 2, Stream::BOTH[source % 2])));
            }
        }
    }
}

/// Like `write_all`, also for a file that another program has made non-blocking.
fn write_blocking(file: &mut File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                sys::wait_for(&mut [PollFd::new(file, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
