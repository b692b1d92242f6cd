//! Starts a job's ranks, here or over ssh, and stays with them. Internal to boltmesh.
//!
//! [`options`] say where ranks run. The [`launcher`] starts an [`agent`] for each rank and talks to it
//! in the messages of [`wire`]. The agent starts the rank, passes its output and events on, and ends it.
#![allow(missing_docs, reason = "only the command uses these")]

pub mod agent;
pub mod build;
pub mod environment;
pub mod fence;
pub mod generate;
pub mod launcher;
mod only;
pub mod options;
pub mod program;
pub mod python;
pub mod registry;
pub mod split;
pub mod ssh;
pub mod sync;
mod sys;
pub mod topology;
pub mod virtual_device;
pub mod wire;

pub use sys::allow_files;

/// Does `work` for all the items at once, each on a thread, and returns the results in their order.
pub fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let spawn = |item| scope.spawn(|| work(item));
        let threads: Vec<_> = items.into_iter().map(spawn).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        (results.map(|result| result.expect("no worker panics"))).collect()
    })
}
