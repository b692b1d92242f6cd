//! Hostfiles, parsers of macOS output, diagnoses and set-up plans. Internal to boltmesh.
//!
//! Nothing here does I/O: functions take text and return data.
//!
//! Files are read by [`Matrix`] and [`Hostfile`], and judged by [`check`]. Live Macs each run
//! [`macos::script`]; their answers make a [`Cluster`], which [`doctor`] judges, [`setup`] plans
//! changes to, and [`draw`] draws.

pub mod check;
mod cluster;
pub mod doctor;
pub mod draw;
mod fast_sync;
mod hostfile;
pub mod jaccl;
pub mod macos;
pub mod setup;

pub use boltmesh_base::{
    Diagnostic, Finding, Host, MAX_FILE_BYTES, MAX_RANKS, Matrix, Place, Severity, text,
};
use boltmesh_base::{json, matrix};
pub use cluster::{Cable, Cluster, End};
pub use fast_sync::{FastSync, Fence};
pub use hostfile::Hostfile;
