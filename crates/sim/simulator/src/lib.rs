//! All ranks of a job on one thread, in virtual time. Internal to boltmesh: no part of it is stable.
//!
//! The engines, channels and cable protocol are the shipped ones. The device's queues, TCP, the
//! control thread and the callers are simulated, and everything follows from a seed.
//! [`run_seed`] injects faults and judges the outcome, and [`time`] times a call.

mod buffers;
mod judge;
mod net;
mod random;
mod rank;
mod script;
mod timing;
mod values;
mod world;

pub use random::{Outcome, Trial, replay_seed, run_on, run_seed};
pub use timing::{Timing, TimingError, Workload, time};

/// Virtual time, or a span of it.
type Ns = u64;

const US: Ns = 1000;
const MS: Ns = 1000 * US;
const SECOND: Ns = 1000 * MS;
const NEVER: Ns = Ns::MAX;

/// Adds a word to a hash.
fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 31)
}
