//! Ranks as threads that connect their cables. As in a real job, one rank's error ends every wait.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::{Condvar, Mutex};
use std::thread;

use boltmesh_transport::verbs::{self, CableSpec, Connected};
use boltmesh_transport::{Diagnostic, OutOfBand};

use crate::messages::TIMEOUT;

/// `[i][j]` holds rank i's devices to rank j.
pub type Matrix = Vec<Vec<Vec<String>>>;

#[derive(Default)]
struct Board {
    notes: HashMap<(usize, usize), VecDeque<Vec<u8>>>,
    barrier_calls: usize,
    failure: Option<Diagnostic>,
}

struct Rank<'a> {
    rank: usize,
    size: usize,
    board: &'a Mutex<Board>,
    changed: &'a Condvar,
}

impl Rank<'_> {
    fn change<T>(&self, change: impl FnOnce(&mut Board) -> T) -> T {
        let result = change(&mut self.board.lock().unwrap());
        self.changed.notify_all();
        result
    }

    fn wait<T>(&self, mut ready: impl FnMut(&mut Board) -> Option<T>) -> Result<T, Diagnostic> {
        let mut board = self.board.lock().unwrap();
        loop {
            if let Some(failure) = &board.failure {
                return Err(failure.clone());
            }
            if let Some(value) = ready(&mut board) {
                return Ok(value);
            }
            let (woken, wait) = self.changed.wait_timeout(board, TIMEOUT).unwrap();
            assert!(!wait.timed_out(), "rank {} waits for ever", self.rank);
            board = woken;
        }
    }
}

impl OutOfBand for Rank<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn send(&mut self, peer: usize, note: Vec<u8>) {
        self.change(|board| {
            board
                .notes
                .entry((self.rank, peer))
                .or_default()
                .push_back(note)
        });
    }

    fn recv(&mut self, peer: usize) -> Result<Vec<u8>, Diagnostic> {
        self.wait(|board| board.notes.get_mut(&(peer, self.rank))?.pop_front())
    }

    fn barrier(&mut self) -> Result<(), Diagnostic> {
        let calls = self.change(|board| {
            board.barrier_calls += 1;
            board.barrier_calls.next_multiple_of(self.size)
        });
        self.wait(|board| (board.barrier_calls >= calls).then_some(()))
    }
}

/// Connects every rank, each at its own depth. Returns each rank's cables by peer, or the first
/// error, which every rank must then have had.
pub fn connect(
    library: Option<&Path>,
    matrix: &Matrix,
    depth_of: impl Fn(usize) -> usize + Sync,
) -> Result<Vec<Vec<Connected>>, Diagnostic> {
    let (board, changed) = (Mutex::default(), Condvar::new());
    let run = |rank: usize| {
        let cables = matrix[rank].iter().enumerate().flat_map(|(peer, devices)| {
            (devices.iter().cloned()).map(move |device| CableSpec { peer, device })
        });
        let mut out_of_band = Rank {
            rank,
            size: matrix.len(),
            board: &board,
            changed: &changed,
        };
        verbs::connect(
            library,
            &cables.collect::<Vec<_>>(),
            depth_of(rank),
            &mut out_of_band,
        )
        .map_err(|error| out_of_band.change(|board| board.failure.get_or_insert(error).clone()))
    };
    let results: Vec<_> = thread::scope(|scope| {
        let run = &run;
        let threads = (0..matrix.len()).map(|rank| scope.spawn(move || run(rank)));
        let threads: Vec<_> = threads.collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    assert!(
        results
            .iter()
            .all(|result| result.is_ok() == results[0].is_ok())
    );
    results.into_iter().collect()
}

/// The two ends of a job with one cable.
pub fn ends(ranks: Vec<Vec<Connected>>) -> [crate::messages::End; 2] {
    let mut links = ranks.into_iter().flatten().map(|cable| cable.link);
    [(); 2].map(|()| links.next().unwrap())
}
