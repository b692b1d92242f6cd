//! One group of ranks: its members, its programs, and the calls that it has made.

use std::rc::Rc;

use boltmesh_reduce::kernel;
use boltmesh_schedule::{Costs, Graph, Place, Planner, Program, Shape, Source, Step};

use crate::call::{Kind, Record, Request, Signature};
use crate::channel::Channel;
use crate::fast_path::FastPath;
use crate::history::History;
use crate::rank::{GroupRank, PerRank, WorldRank};

/// A group within one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupId(pub(crate) usize);

impl GroupId {
    /// The group of all ranks.
    pub const WORLD: Self = Self(0);
}

pub(crate) struct Member {
    pub rank: WorldRank,
    /// Our channel's streams to it: for collectives, and for point-to-point.
    pub streams: [usize; 2],
    /// For sends and for receives: how many there have been, and the latest's program.
    transfers: [(u64, Option<Rc<Program>>); 2],
}

impl Member {
    #[inline]
    fn transfers(&mut self, kind: Kind) -> &mut (u64, Option<Rc<Program>>) {
        &mut self.transfers[usize::from(kind == Kind::Recv)]
    }
}

pub(crate) struct Group {
    /// The same on every member, and even.
    pub identity: u64,
    pub members: PerRank<Member, GroupRank>,
    pub scratch: Vec<u8>,
    /// The engine's count of calls when this group last made one.
    pub used: u64,
    pub said_overlap: bool,
    pub history: History,
    pub fast_path: FastPath,
    planner: Planner,
    segment_bytes: usize,
}

impl Group {
    /// `ranks` are in the group's order, and `own` is among them.
    pub fn new(
        identity: u64,
        ranks: &[WorldRank],
        own: WorldRank,
        (cabling, costs): (&Graph, Costs),
        channels: &mut PerRank<Channel>,
    ) -> Self {
        let own = ranks.iter().position(|&rank| rank == own);
        let own = GroupRank(own.expect("a rank is in its own groups"));
        let mut graph = Graph::from_fn(ranks.len(), |i, j| cabling.cables(ranks[i].0, ranks[j].0));
        if !graph.is_connected() {
            // Every pair then talks directly, by whatever it has.
            graph = Graph::mesh(ranks.len(), 1);
        }
        let member = |&rank: &WorldRank| Member {
            rank,
            streams: [identity, identity + 1].map(|id| channels[rank].stream(id)),
            transfers: Default::default(),
        };
        let members = ranks.iter().map(member).collect();
        Self {
            identity,
            fast_path: FastPath::new(&members, own),
            members,
            scratch: Vec::new(),
            used: 0,
            said_overlap: false,
            planner: Planner::new(graph, own.0, costs),
            segment_bytes: costs.segment_bytes,
            history: History::new(identity),
        }
    }

    /// Numbers a call.
    #[inline]
    pub fn begin(&mut self, request: &Request<'_>) -> Record {
        let signature = request.signature();
        let number = if signature.is_point_to_point() {
            let (number, _) = self.members[request.peer].transfers(request.kind);
            *number += 1;
            *number
        } else {
            self.history.add(signature)
        };
        Record {
            group: self.identity,
            number,
            signature,
        }
    }

    /// Whether [`Self::fast_path`] can run this call. If so, it is set for it.
    #[inline]
    pub fn offers_fast_path(&mut self, request: &Request<'_>, signature: Signature) -> bool {
        self.fast_path.is_set_for(signature) || self.set_fast_path(request, signature)
    }

    fn set_fast_path(&mut self, request: &Request<'_>, signature: Signature) -> bool {
        let (Kind::AllReduce, Some(op)) = (request.kind, request.op) else {
            return false;
        };
        let program = self.program(request);
        (self.fast_path).set_for(signature, kernel(request.dtype, op), &program)
    }

    pub fn program(&mut self, request: &Request<'_>) -> Rc<Program> {
        match request.collective() {
            Some(collective) => self.planner.program(Shape {
                collective,
                count: request.count,
                element_bytes: request.dtype.size_bytes(),
            }),
            None if request.kind == Kind::AllToAllV => {
                self.planner.all_to_all_program(request.part_bytes)
            }
            None => self.transfer_program(request),
        }
    }

    fn transfer_program(&mut self, request: &Request<'_>) -> Rc<Program> {
        let bytes = request.count * request.dtype.size_bytes() as u64;
        let (_, latest) = self.members[request.peer].transfers(request.kind);
        latest.take_if(|program| program.steps[0].bytes != bytes);
        let program = latest.get_or_insert_with(|| {
            let GroupRank(peer) = request.peer;
            let (source, store, sends) = if request.kind == Kind::Recv {
                (Source::Peer(peer), Some(Place::Output(0)), vec![])
            } else {
                (Source::Local(Place::Input(0)), None, vec![peer])
            };
            let step = Step {
                lag: 0,
                bytes,
                segment_bytes: self.segment_bytes,
                sources: vec![source],
                store,
                sends,
            };
            Rc::new(Program {
                rounds: step.segments(),
                steps: vec![step],
                scratch_bytes: 0,
            })
        });
        Rc::clone(program)
    }
}
