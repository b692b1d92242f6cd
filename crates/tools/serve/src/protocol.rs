//! What the front and the engine's ranks say to each other, over the ranks' standard streams.
//! `python/boltmesh/shard/channel.py` is the other end.

use std::io::{self, Read};
use std::path::Path;
use std::sync::mpsc::Receiver;

use serde::Deserialize;
use serde_json::json;

use crate::health::Progress;
use crate::requests::Piece;

/// From a rank. Only rank 0 tells of requests.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    Beat(Beat),
    Loaded {
        weights_bytes: u64,
        has_files: bool,
    },
    /// The model has made its first tokens.
    Ready {
        context: u64,
    },
    Failed {
        cause: String,
        will_recur: bool,
    },
    /// The ranks begin to work on this request.
    Taken {
        id: u64,
    },
    Answer {
        id: u64,
        piece: Piece,
    },
}

#[derive(Default, Deserialize)]
pub struct Beat {
    pub memory_bytes: u64,
    pub progress: Option<Progress>,
    /// Goes up for as long as the generation thread works, or waits for work.
    pub steps: u64,
    pub tokens: u64,
    /// The most tokens of prompts that it may read before its next step.
    pub prefill_tokens: u32,
}

impl Report {
    /// `None` for a line that something else has printed.
    pub fn parse(line: &str) -> Option<Self> {
        serde_json::from_str(line.split_once("boltmesh-report ")?.1).ok()
    }
}

pub fn request(id: u64, path: &str, body: &[u8]) -> Vec<u8> {
    let head = json!({"id": id, "path": path, "bytes": body.len()});
    [format!("{head}\n").as_bytes(), body].concat()
}

/// Has rank 0 send its answers to this socket.
pub fn shortcut(path: &Path) -> Vec<u8> {
    format!("{}\n", json!({"socket": path.to_string_lossy()})).into()
}

pub fn cancel(id: u64) -> Vec<u8> {
    format!("{}\n", json!({"id": id})).into()
}

/// The orders for the engine, as the job's input.
pub struct Orders {
    queue: Receiver<Vec<u8>>,
    current: io::Cursor<Vec<u8>>,
}

impl Orders {
    pub fn new(queue: Receiver<Vec<u8>>) -> Self {
        let current = io::Cursor::default();
        Self { queue, current }
    }
}

impl Read for Orders {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = io::Cursor::new(self.queue.recv().unwrap_or_default());
        }
        self.current.read(buffer)
    }
}
