//! What a simulated job is: its cables, its ranks' programs, and what goes wrong.

use boltmesh_engine::Kind;
use boltmesh_engine::limits::DEFAULT_TIMEOUT;
use boltmesh_reduce::{DType, Op};
use boltmesh_schedule::{Costs, Graph};
use boltmesh_transport::cable::Geometry;
use boltmesh_transport::verbs::DEFAULT_DEPTH;

use crate::net::Outage;
use crate::{MS, Ns, US};

/// One rank's share of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Call {
    /// The same in all shares. The inputs follow from it.
    pub id: usize,
    /// An index into [`Script::groups`].
    pub group: usize,
    pub kind: Kind,
    pub op: Option<Op>,
    pub dtype: DType,
    pub peer: usize,
    /// For [`Kind::AllToAllV`], the most elements in a part.
    pub count: usize,
    pub in_place: bool,
    /// Whether floats are small whole numbers, whose sum is the same in any order.
    pub whole: bool,
}

impl Call {
    /// A call of the whole job on bytes. A reduction is a sum.
    pub fn new(id: usize, kind: Kind, peer: usize, count: usize) -> Self {
        let reduces = matches!(kind, Kind::AllReduce | Kind::ReduceScatter | Kind::Reduce);
        Self {
            id,
            group: 0,
            kind,
            op: reduces.then_some(Op::Sum),
            dtype: DType::U8,
            peer,
            count,
            in_place: false,
            whole: true,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Group {
    /// Ranks of the job, in the group's order.
    pub members: Vec<usize>,
    /// The split that makes it; `None` for the whole job.
    pub made_by: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Call(Call),
    Compute(Ns),
    /// Computes until every rank has finished the call with this id.
    ComputeUntilDone(usize),
    /// Waits for all ranks to come here, and goes on at the same instant as they do.
    Together,
    /// Whether all that this rank sends on cables is lost.
    Mute(bool),
    /// Lets a fault strike after this long.
    Arm(Ns, Fault),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    /// Strikes one direction of a cable, numbered as in [`wires`].
    Wire(usize, LinkFault),
    Kill(usize),
    Freeze(usize),
    Abort(usize),
    /// The rank closes, whatever its threads are doing.
    Close(usize),
    /// Every rank stops for this long.
    Pause(Ns),
    /// One rank gets no processor for this long.
    #[cfg(test)]
    Starve(usize, Ns),
    Outage(Outage),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LinkFault {
    /// After `spared` units, the next `lost` are lost.
    Burst {
        spared: u32,
        lost: u32,
    },
    Loss {
        one_in: u32,
        lasts: Ns,
    },
    Corruption {
        one_in: u32,
        lasts: Ns,
    },
    /// Each lane's units take this much longer.
    Delay {
        by: [Ns; 2],
        lasts: Ns,
    },
    /// From now on sends complete, and nothing arrives.
    Vanish,
    /// From now on sends never complete.
    Stall,
    /// From now on the sender's calls into the device fail.
    Error,
}

/// How a rank ends once its threads have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    Close,
    /// Says that it is finishing, and closes this much later.
    Finish(Ns),
    /// Says that it is finishing, and ends without closing, as `_exit` does.
    Vanish,
    /// The simulation ends first.
    Stay,
}

#[derive(Clone, Debug)]
pub(crate) struct Program {
    pub threads: Vec<Vec<Action>>,
    pub ending: Ending,
}

#[derive(Clone, Debug)]
pub(crate) struct Script {
    pub seed: u64,
    pub graph: Graph,
    /// What cables and memory charge. Schedules are always planned for [`Costs::CABLE`].
    pub costs: Costs,
    pub geometry: Geometry,
    pub depth: usize,
    pub checksum: bool,
    pub workers: bool,
    pub timeout: Ns,
    /// The fruitless steps that a waiting caller makes each time that something arrives, and the
    /// polls with which a call starts.
    pub spins: u32,
    /// The time between ticks while a caller is stepping.
    pub busy_tick: Ns,
    pub control_latency: Ns,
    /// Whether only pairs with rank 0 in them have a TCP connection.
    pub relayed: bool,
    pub groups: Vec<Group>,
    pub programs: Vec<Program>,
}

impl Script {
    /// A job with the library's defaults, whose ranks have nothing to do yet.
    pub fn new(seed: u64, graph: Graph) -> Self {
        let idle = Program {
            threads: vec![Vec::new()],
            ending: Ending::Close,
        };
        Self {
            seed,
            costs: Costs::CABLE,
            geometry: Geometry::for_depth(DEFAULT_DEPTH, Some(Costs::CABLE.bulk_bytes as usize)),
            depth: DEFAULT_DEPTH,
            checksum: false,
            workers: false,
            timeout: DEFAULT_TIMEOUT.as_nanos() as Ns,
            spins: 16,
            busy_tick: 50 * MS,
            control_latency: 200 * US,
            relayed: false,
            groups: vec![Group {
                members: (0..graph.ranks()).collect(),
                made_by: None,
            }],
            programs: vec![idle; graph.ranks()],
            graph,
        }
    }

    /// Adds actions to the main thread of every rank.
    pub fn push_all(&mut self, actions: &[Action]) {
        for program in &mut self.programs {
            program.threads[0].extend(actions);
        }
    }

    /// The first id above those of all calls.
    pub fn next_id(&self) -> usize {
        self.calls().map(|call| call.id + 1).fold(0, usize::max)
    }

    /// Every action of every rank.
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        let programs = self.programs.iter();
        programs.flat_map(|program| program.threads.iter().flatten())
    }

    /// Every share of every call.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.actions().filter_map(|action| match action {
            Action::Call(call) => Some(call),
            _ => None,
        })
    }
}

/// The sender and the receiver of each direction of each cable. Wires `w` and `w ^ 1` are one cable.
pub(crate) fn wires(graph: &Graph) -> Vec<(usize, usize)> {
    let pairs = (0..graph.ranks()).flat_map(|j| (0..j).map(move |i| (i, j)));
    let cables = pairs.flat_map(|(i, j)| std::iter::repeat_n([(i, j), (j, i)], graph.cables(i, j)));
    cables.flatten().collect()
}

/// The name of the device that sends on a wire.
pub(crate) fn device(wire: usize) -> String {
    format!("rdma_en{wire}")
}
