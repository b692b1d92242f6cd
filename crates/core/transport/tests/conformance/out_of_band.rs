//! Ranks as threads, with their set-up notes in memory.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Barrier};
use std::thread;

use boltmesh_transport::{Diagnostic, OutOfBand};

use crate::messages::TIMEOUT;

pub struct Notes {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
    barrier: Arc<Barrier>,
}

impl OutOfBand for Notes {
    fn rank(&self) -> usize {
        self.rank
    }

    fn send(&mut self, peer: usize, note: Vec<u8>) {
        let _ = self.to[peer].send(note);
    }

    fn recv(&mut self, peer: usize) -> Result<Vec<u8>, Diagnostic> {
        let note = self.from[peer].recv_timeout(TIMEOUT);
        note.map_err(|_| Diagnostic {
            cause: format!("rank {peer} is gone"),
            next: String::new(),
        })
    }

    fn barrier(&mut self) -> Result<(), Diagnostic> {
        self.barrier.wait();
        Ok(())
    }
}

/// Runs `rank` on a thread for each of `size` ranks.
pub fn on_every_rank<T: Send>(size: usize, rank: impl Fn(&mut Notes) -> T + Sync) -> Vec<T> {
    let barrier = Arc::new(Barrier::new(size));
    let mut all: Vec<_> = (0..size)
        .map(|rank| Notes {
            rank,
            to: Vec::new(),
            from: Vec::new(),
            barrier: barrier.clone(),
        })
        .collect();
    for source in 0..size {
        for target in 0..size {
            let (to, from) = channel();
            all[source].to.push(to);
            all[target].from.push(from);
        }
    }
    thread::scope(|scope| {
        let rank = &rank;
        let spawn = |mut notes| scope.spawn(move || rank(&mut notes));
        let threads: Vec<_> = all.into_iter().map(spawn).collect();
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

/// Every rank but this one.
pub fn others(notes: &Notes, size: usize) -> Vec<usize> {
    (0..size).filter(|&peer| peer != notes.rank).collect()
}
