//! The server's log: lines with their time, on standard error or in a file of bounded size.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use boltmesh::clock::local_time;
use boltmesh_base::text::printable;
use boltmesh_output::files::cannot_write;

/// A file that has reached this size replaces the one before it.
const MAX_BYTES: u64 = 10 << 20;
const MAX_LINE_CHARS: usize = 4000;
/// Lines beyond these are dropped while standard error takes none, so that the server goes on.
const MAX_UNWRITTEN: usize = 1024;
const FLUSH: Duration = Duration::from_secs(1);

pub struct Log {
    file: Option<Mutex<PathBuf>>,
    /// Text for standard error, and something to drop once that is written.
    stderr: SyncSender<(String, Option<SyncSender<()>>)>,
}

impl Log {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        if let Some(path) = path {
            append(path, "").map_err(|error| cannot_write(path, &error))?;
        }
        let (stderr, unwritten) = mpsc::sync_channel::<(String, _)>(MAX_UNWRITTEN);
        std::thread::spawn(move || {
            for (text, _written) in unwritten {
                let _ = io::stderr().write_all(text.as_bytes());
            }
        });
        let file = path.map(|path| Mutex::new(path.into()));
        Ok(Self { file, stderr })
    }

    pub fn say(&self, message: impl Display) {
        match self.file {
            Some(_) => self.keep(message),
            None => drop(self.stderr.try_send((stamped(message), None))),
        }
    }

    /// For what goes to the terminal anyway.
    pub fn keep(&self, message: impl Display) {
        if let Some(path) = &self.file {
            // A full disk must not stop the server.
            let path = path.lock().unwrap_or_else(PoisonError::into_inner);
            let _ = append(&path, &stamped(message));
        }
    }

    pub fn flush(&self) {
        let (written, wait) = mpsc::sync_channel(0);
        let _ = self.stderr.try_send((String::new(), Some(written)));
        let _ = wait.recv_timeout(FLUSH);
    }
}

fn stamped(message: impl Display) -> String {
    let time = local_time(SystemTime::now());
    let line = |line: &str| {
        let line: String = line.chars().take(MAX_LINE_CHARS).collect();
        format!("{time} {}\n", printable(&line))
    };
    message.to_string().lines().map(line).collect()
}

fn append(path: &Path, text: &str) -> io::Result<()> {
    let is_full = |file: fs::Metadata| file.is_file() && file.len() + text.len() as u64 > MAX_BYTES;
    if path.metadata().is_ok_and(is_full) {
        fs::rename(path, path.with_added_extension("1"))?;
    }
    let mut file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    file.write_all(text.as_bytes())
}

#[test]
fn a_log_keeps_its_latest_lines_as_text_in_two_bounded_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("serve.log");
    let log = Log::open(Some(&path)).unwrap();
    for _ in 0..2 {
        File::create(&path).unwrap().set_len(MAX_BYTES - 5).unwrap();
        log.say("one\x1b[2J\ntwo");
    }
    let text = fs::read_to_string(&path).unwrap();
    let lines: Vec<_> = text.lines().map(|line| &line[20..]).collect();
    assert_eq!(lines, ["one\\u{1b}[2J", "two"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    assert!(folder.path().join("serve.log.1").exists());
}
