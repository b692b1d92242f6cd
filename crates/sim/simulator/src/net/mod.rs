//! Everything between the ranks: cables, TCP, and the clock of the rank that is running.

mod fallback;
mod meter;
mod outage;
mod wire;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use boltmesh_schedule::Costs;
use fastrand::Rng;

use crate::{NEVER, Ns, mix};
pub(crate) use fallback::{Fallback, Pipe};
pub(crate) use meter::Metered;
pub(crate) use outage::Outage;
pub(crate) use wire::{Port, Wire};

/// The clock, and what is due to each rank.
pub(crate) struct Time {
    /// The running rank's own clock, which its work moves on.
    pub now: Ns,
    /// Grows whenever a link posts or collects anything.
    pub activity: u64,
    /// A hash of all that has happened, and when.
    pub trace: u64,
    /// By rank, the times at which a poll will find something new.
    nudges: Vec<BinaryHeap<Reverse<Ns>>>,
}

impl Time {
    pub fn note(&mut self, word: u64) {
        self.activity += 1;
        self.trace = mix(mix(self.trace, self.now), word);
    }

    fn nudge(&mut self, rank: usize, at: Ns) {
        self.nudges[rank].push(Reverse(at));
    }

    pub fn next_nudge(&self, rank: usize) -> Ns {
        self.nudges[rank].peek().map_or(NEVER, |next| next.0)
    }

    /// Forgets a rank's nudges up to now, and says whether there were any.
    pub fn take_nudges(&mut self, rank: usize) -> bool {
        let any = self.next_nudge(rank) <= self.now;
        while self.next_nudge(rank) <= self.now {
            self.nudges[rank].pop();
        }
        any
    }
}

pub(crate) struct State {
    pub time: Time,
    pub costs: Costs,
    pub rng: Rng,
    pub wires: Vec<Wire>,
    pub pipes: Vec<Pipe>,
    /// Each outage of the network, and when it began.
    pub outages: Vec<(Ns, Outage)>,
    /// The bytes that channels have copied out of nearly full links.
    pub spilled_bytes: u64,
    /// When a payload was first given to TCP, as a fallback or as the control plane.
    pub left_cables_at: Option<Ns>,
    /// The first rule of the device that was broken.
    pub breach: Option<String>,
}

/// Links must be `Send`, hence the lock; only one thread ever takes it.
#[derive(Clone)]
pub(crate) struct Net(Arc<Mutex<State>>);

impl Net {
    pub fn new(ranks: usize, costs: Costs, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            time: Time {
                now: 0,
                activity: 0,
                trace: 0,
                nudges: vec![BinaryHeap::new(); ranks],
            },
            costs,
            rng: Rng::with_seed(seed),
            wires: Vec::new(),
            pipes: Vec::new(),
            outages: Vec::new(),
            spilled_bytes: 0,
            left_cables_at: None,
            breach: None,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
