//! How long one call takes on simulated cables.

use std::fmt;

use boltmesh_engine::Kind;
use boltmesh_reduce::DType;
use boltmesh_schedule::{Collective, Costs, Graph, Shape, lower_bound_ns};

use crate::buffers::footprint_bytes;
use crate::script::{Action, Call, Ending, Script, wires};
use crate::world;

/// The most memory that all ranks' buffers and cables may take together.
const MAX_FOOTPRINT_BYTES: u128 = 8 << 30;
/// About what is touched of a cable end's rings and slots, where there are enough ends to matter.
const END_BYTES: u128 = 1 << 20;
/// A larger warm-up would leave the cables in no different state.
const MAX_WARM_UP_BYTES: usize = 256 << 10;

/// What to time. Reductions are sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    /// A collective of all ranks.
    Collective(Collective),
    /// A send and its receive, between two ranks that share a cable.
    Transfer {
        /// The sender.
        from: usize,
        /// The receiver.
        to: usize,
    },
}

/// The time of one warm call, whose results were right on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timing {
    /// From all ranks' starting at one instant until the last has finished.
    pub time_ns: u64,
    /// The time that no schedule can beat on these cables.
    pub lower_bound_ns: u64,
    /// What all ranks copied aside because a receive ring was filling up.
    pub spilled_bytes: u64,
}

/// Why a call could not be timed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TimingError {
    /// The graph is not connected, or lacks a rank or a cable that the workload needs.
    Cabling,
    /// All ranks' buffers and cables would take too much of this machine's memory.
    TooLarge,
    /// The simulated job went wrong.
    Failed(String),
}

impl fmt::Display for TimingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cabling => write!(f, "the cables do not join the ranks that take part"),
            Self::TooLarge => write!(
                f,
                "the simulated ranks would take over {} GiB of memory",
                MAX_FOOTPRINT_BYTES >> 30
            ),
            Self::Failed(why) => write!(f, "the simulated job failed: {why}"),
        }
    }
}

impl std::error::Error for TimingError {}

impl Workload {
    /// A rank's call, if it makes one, and that call's root or other end.
    fn call_of(self, rank: usize) -> Option<(Kind, usize)> {
        Some(match self {
            Self::Transfer { from, to } if rank == from => (Kind::Send, to),
            Self::Transfer { from, to } => (rank == to).then_some((Kind::Recv, from))?,
            Self::Collective(collective) => match collective {
                Collective::AllReduce => (Kind::AllReduce, 0),
                Collective::AllGather => (Kind::AllGather, 0),
                Collective::ReduceScatter => (Kind::ReduceScatter, 0),
                Collective::AllToAll => (Kind::AllToAll, 0),
                Collective::Barrier => (Kind::Barrier, 0),
                Collective::Broadcast { root } => (Kind::Broadcast, root),
                Collective::Reduce { root } => (Kind::Reduce, root),
                Collective::Gather { root } => (Kind::Gather, root),
                Collective::Scatter { root } => (Kind::Scatter, root),
            },
        })
    }

    /// The cables that may be used, and the collective that has the same bound on them.
    fn bounded_by(self, graph: &Graph) -> Option<(Graph, Collective)> {
        let exists = |rank: usize| rank < graph.ranks();
        let (cables, collective) = match self {
            Self::Collective(collective) if exists(self.call_of(0)?.1) => {
                (graph.clone(), collective)
            }
            Self::Transfer { from, to } if exists(from.max(to)) => (
                graph.induced(&[from, to]),
                Collective::Broadcast { root: 0 },
            ),
            _ => return None,
        };
        cables.is_connected().then_some((cables, collective))
    }
}

/// Times a call on cables that charge `costs`, with the library's default settings. `count` is the
/// elements in one rank's part, as in [`Shape`].
pub fn time(
    graph: &Graph,
    costs: Costs,
    workload: Workload,
    dtype: DType,
    count: usize,
) -> Result<Timing, TimingError> {
    let (cables, collective) = workload.bounded_by(graph).ok_or(TimingError::Cabling)?;
    let count = if collective == Collective::Barrier {
        0
    } else {
        count
    };
    let mut script = Script::new(0, graph.clone());
    script.costs = costs;
    let mut footprint = END_BYTES * wires(graph).len() as u128;
    for (rank, program) in script.programs.iter_mut().enumerate() {
        program.ending = Ending::Stay;
        program.threads[0] = vec![Action::Together];
        if let Some((kind, peer)) = workload.call_of(rank) {
            let mut call = Call::new(1, kind, peer, count);
            (call.dtype, call.in_place) = (dtype, true);
            let warm_up = Call {
                id: 0,
                count: count.min(MAX_WARM_UP_BYTES / dtype.size_bytes()),
                ..call
            };
            footprint += footprint_bytes(&call, rank, graph.ranks());
            program.threads[0] = vec![Action::Call(warm_up), Action::Together, Action::Call(call)];
        }
    }
    if footprint > MAX_FOOTPRINT_BYTES {
        return Err(TimingError::TooLarge);
    }
    let history = world::run(&script, None).map_err(TimingError::Failed)?;
    if let Some((_, failure)) = history.lives.iter().find_map(|life| life.failure.as_ref()) {
        return Err(TimingError::Failed(failure.headline().into()));
    }
    let ends = history.lives.iter().filter_map(|life| life.ended_at);
    let shape = Shape {
        collective,
        count: count as u64,
        element_bytes: dtype.size_bytes(),
    };
    Ok(Timing {
        time_ns: ends.fold(0, u64::max) - history.together_at,
        lower_bound_ns: lower_bound_ns(&cables, shape, &costs),
        spilled_bytes: history.net.lock().spilled_bytes,
    })
}
