//! Measures an RDMA driver's limits, and judges what it finds. Internal to boltmesh: no part of it
//! is stable.
//!
//! A driver may crash or hang its caller, so every verbs call is made by a [`Probe`] in a process of
//! its own, which does only what a [`Request`] says. [`survey`] holds all the reasoning, and reaches
//! the probes of one machine or many through [`Machines`].

mod connection;
mod diagnosis;
mod machine;
mod markdown;
mod probe;
mod protocol;
mod questions;
mod report;
mod session;
pub mod summary;
mod survey;

pub use markdown::markdown;
pub use probe::Probe;
pub use protocol::{Answer, Event, Fault, Machines, Process, Request};
pub use report::Report;
pub use survey::{Options, survey};

use boltmesh_transport::cable::FRAME_BYTES;

/// The deepest queue of Apple's device.
const MAX_DEPTH_FRAMES: u32 = 4095;
