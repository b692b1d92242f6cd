//! Why a job ended.

use std::fmt;

use boltmesh_base::Diagnostic;
use boltmesh_base::text::list;
use serde::{Deserialize, Serialize};

use crate::rank::WorldRank;

/// The kinds of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FailureKind {
    /// A call's arguments were wrong. Nothing was sent, and the job is unharmed.
    Usage,
    /// The job could not start.
    Setup,
    /// A rank's process or connection ended without a goodbye.
    Died,
    /// A rank ended in good order, but another still needed it.
    Left,
    /// A rank stopped answering.
    Silent,
    /// Ranks made different calls.
    OutOfStep,
    /// Ranks wait for each other.
    Deadlock,
    /// A call took longer than the deadline that the user set.
    Deadline,
    /// A message was damaged, and could not be sent again.
    Corrupt,
    /// A rank gave up, or was told to stop by a signal.
    Aborted,
    /// This rank has closed the job.
    Closed,
}

/// What happened, where, and what to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The kind.
    pub kind: FailureKind,
    /// The rank at fault.
    pub rank: Option<WorldRank>,
    /// The first line of its cause names that rank and the call.
    pub diagnostic: Diagnostic,
}

impl Failure {
    /// A failure without details.
    pub fn new(kind: FailureKind, rank: Option<WorldRank>, cause: String, next: &str) -> Self {
        Self {
            kind,
            rank,
            diagnostic: Diagnostic::new(cause, next),
        }
    }

    /// The cause without its details.
    pub fn headline(&self) -> &str {
        self.diagnostic.cause.lines().next().unwrap_or_default()
    }

    pub(crate) fn add_detail(&mut self, line: impl fmt::Display) {
        self.diagnostic.cause += &format!("\n  {line}");
    }
}

/// `rank 0`, `ranks 0 and 1`, `ranks 0, 1 and 3`.
pub(crate) fn rank_list(ranks: &[WorldRank]) -> String {
    match ranks {
        [] => "no rank".into(),
        [only] => format!("rank {only}"),
        several => format!("ranks {}", list(several)),
    }
}

/// Gathers the ranks that share a value, in order of first appearance.
pub(crate) fn partitions<T: PartialEq>(
    values: impl IntoIterator<Item = (WorldRank, T)>,
) -> Vec<(T, Vec<WorldRank>)> {
    let mut partitions: Vec<(T, Vec<WorldRank>)> = Vec::new();
    for (rank, value) in values {
        match partitions.iter_mut().find(|(shared, _)| *shared == value) {
            Some((_, ranks)) => ranks.push(rank),
            None => partitions.push((value, vec![rank])),
        }
    }
    partitions
}
