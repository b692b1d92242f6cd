//! Our binding to the verbs library, which is loaded at run time: Apple's `librdma.dylib`, Linux's
//! `libibverbs` or the virtual device.
//!
//! Each object keeps alive what it was made from, so dropping releases them in a valid order. To
//! leave one unreleased, as a queue pair with receives posted must be, use [`std::mem::forget`].

pub mod abi;
mod library;
mod objects;
mod queue_pair;

pub use library::{DEFAULT_LIBRARY, Library};
pub use objects::{Barrier, CompletionQueue, Context, Domain, Region};
pub use queue_pair::{Address, QueuePair, Refusal};
