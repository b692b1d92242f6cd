//! One rank: its calls, its groups, and what it knows of the other ranks.

mod closing;
mod desync_check;
mod network;
mod peers;
mod routing;
mod status;
mod watchdog;

use std::time::Duration;

use boltmesh_schedule::{Costs, Graph};

use crate::call::{Kind, Record, Request, mix};
use crate::channel::{Channel, Path, Traffic};
use crate::executor::{Halt, Machine, Resume, Run, Workers};
use crate::failure::Failure;
use crate::group::{Group, GroupId};
use crate::limits::RECORDER_CALLS;
use crate::link::Link;
use crate::rank::{GroupRank, PerRank, WorldRank};
use crate::router::Router;
use closing::Phase;
use desync_check::DesyncCheck;
use network::Network;
use peers::Peer;
pub use status::{RankState, RankView};

/// What an engine is told at its birth.
#[derive(Clone, Debug)]
pub struct Settings {
    /// This rank.
    pub rank: WorldRank,
    /// Each rank's host, for messages; empty if not worth naming.
    pub hosts: Vec<String>,
    /// The declared cables.
    pub cabling: Graph,
    /// Whether to checksum every message.
    pub checksum: bool,
    /// How long a rank may be silent, or ranks wait for each other.
    pub timeout: Duration,
    /// How long the program may wait for any call.
    pub deadline: Option<Duration>,
}

/// A call that has been started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallId {
    serial: u64,
    number: u64,
}

struct Call {
    serial: u64,
    group: usize,
    /// Calls of one group and lane run one after another.
    lane: Option<(Kind, GroupRank)>,
    queued: bool,
    /// Whether the program is waiting for it, and not computing meanwhile.
    awaited: bool,
    record: Record,
    /// For how long the program has waited for it.
    waited: Duration,
    blocked_on: Option<WorldRank>,
    run: Run,
}

/// One rank of a job.
pub struct Engine {
    settings: Settings,
    costs: Costs,
    machine: Machine,
    groups: Vec<Option<Group>>,
    /// In arrival order. Once the job has ended they stay here, and never run again.
    calls: Vec<Call>,
    serial: u64,
    /// The calls that ended inside [`Self::start`].
    fast_path_calls: u64,
    recorder: [Record; RECORDER_CALLS],
    peers: PerRank<Peer>,
    network: Network,
    phase: Phase,
    /// What calls fail with: set by the first failure, or by closing.
    ending: Option<Failure>,
    desync_check: Option<DesyncCheck>,
    finishing: bool,
    /// Grows whenever a call starts or makes progress.
    work: usize,
    /// The last value of `work` that a tick saw, and when it first saw it.
    work_seen: (usize, Duration),
    /// The calls that had started at the last tick, and when one was last seen that moves data.
    busy_seen: (u64, Duration),
    memory_bytes: u64,
    /// The value of `work` at which a slow rank was last looked for.
    slow_at: Option<usize>,
    /// The time for which this process has been running, pauses left out.
    now: Duration,
    clock: Duration,
    next_heartbeat: Duration,
}

// SAFETY: its pointers are to callers' buffers, which `start` lends to whichever thread steps, and to
// memory of the links that it owns. Every `Rc` of its programs and packets is inside it.
unsafe impl Send for Engine {}

impl Engine {
    /// An engine with no links, at time zero.
    pub fn new(settings: Settings) -> Self {
        let (rank, size) = (settings.rank, settings.cabling.ranks());
        let cabled = settings.cabling.neighbours(rank.0) != 0;
        let channel = |peer| Channel::new(rank, WorldRank(peer), size, cabled);
        let mut channels = (0..size).map(channel).collect();
        let router = Router::new(rank, settings.cabling.clone(), &mut channels);
        let mut engine = Self {
            machine: Machine::new(channels, router, settings.checksum),
            settings,
            costs: Costs::CABLE,
            groups: Vec::new(),
            calls: Vec::with_capacity(4),
            serial: 0,
            fast_path_calls: 0,
            recorder: Default::default(),
            peers: (0..size).map(|_| Peer::default()).collect(),
            network: Network::default(),
            phase: Phase::Running,
            ending: None,
            desync_check: None,
            finishing: false,
            work: 0,
            work_seen: (0, Duration::ZERO),
            busy_seen: (0, Duration::ZERO),
            memory_bytes: 0,
            slow_at: None,
            now: Duration::ZERO,
            clock: Duration::ZERO,
            next_heartbeat: Duration::ZERO,
        };
        engine.set_costs(Costs::CABLE);
        engine
    }

    /// Sets what schedules are planned for, before any call, and alike on every rank.
    pub fn set_costs(&mut self, costs: Costs) {
        assert_eq!(self.serial, 0, "costs are set before the first call");
        self.costs = costs;
        self.groups.clear();
        self.add_group(0, &Vec::from_iter(self.peers.ranks()));
    }

    /// Adds a link to a peer: its cables in the pair's order, and then at most one other.
    pub fn attach(&mut self, peer: WorldRank, path: Path, link: Box<dyn Link>) {
        self.machine.channels[peer].attach(path, link);
    }

    /// Lets bulk work spread over threads.
    pub fn set_workers(&mut self, workers: Box<dyn Workers>) {
        self.machine.workers = Some(workers);
    }

    fn add_group(&mut self, identity: u64, ranks: &[WorldRank]) -> GroupId {
        let group = Group::new(
            identity,
            ranks,
            self.settings.rank,
            (&self.settings.cabling, self.costs),
            &mut self.machine.channels,
        );
        let free = self.groups.iter().position(Option::is_none);
        let index = free.unwrap_or_else(|| {
            self.groups.push(None);
            self.groups.len() - 1
        });
        self.groups[index] = Some(group);
        GroupId(index)
    }

    /// Makes the sub-group that the parent's call `split` agreed on. `members` are ranks of the
    /// parent in their new order, this rank among them.
    pub fn split(
        &mut self,
        parent: GroupId,
        split: CallId,
        color: u32,
        members: &[GroupRank],
    ) -> GroupId {
        let parent = self.groups[parent.0].as_ref().expect("a live group");
        let identity = mix(mix(parent.identity, split.number), color.into());
        let ranks: Vec<_> = members.iter().map(|&at| parent.members[at].rank).collect();
        self.add_group(identity & !1 | 2, &ranks)
    }

    /// A rank of a group, as a rank of the job.
    pub fn world_rank(&self, group: GroupId, rank: GroupRank) -> WorldRank {
        self.groups[group.0].as_ref().expect("a live group").members[rank].rank
    }

    /// Forgets a group that has no call under way.
    pub fn free(&mut self, group: GroupId) {
        let group = self.groups[group.0].take();
        for member in group.iter().flat_map(|group| &*group.members) {
            for stream in member.streams {
                self.machine.channels[member.rank].forget(stream);
            }
        }
    }

    /// Starts a call. A small all-reduce may end at once, if its peers' messages come within
    /// `polls` looks for them. Anything else waits for [`Self::step`]. `numbered` is called
    /// once it is the [latest](Self::latest_call), before anything is sent.
    ///
    /// # Safety
    /// The request's ranks are in the group. Its buffers have the sizes that its kind implies,
    /// overlap only as that collective's programs allow, and are left alone until
    /// [`Self::outcome`] has an answer.
    #[inline(always)]
    pub unsafe fn start(
        &mut self,
        id: GroupId,
        request: &Request<'_>,
        polls: u32,
        numbered: impl FnOnce(&Self),
    ) -> Result<CallId, &Failure> {
        if let Some(ref ending) = self.ending {
            return Err(ending);
        }
        let group = self.groups[id.0].as_mut().expect("a live group");
        let record = group.begin(request);
        self.serial += 1;
        self.work = self.work.wrapping_add(1);
        group.used = self.serial;
        self.recorder[self.serial as usize % RECORDER_CALLS] = record;
        numbered(self);
        let group = self.groups[id.0].as_mut().expect("a live group");
        let is_alone = self.calls.is_empty() && self.desync_check.is_none();
        let fast = if is_alone && group.offers_fast_path(request, record.signature) {
            let buffers = (request.input, request.output);
            // SAFETY: the caller gives the buffers.
            unsafe { (group.fast_path).run(record.number, buffers, polls, &mut self.machine) }
        } else {
            Err(Resume::default())
        };
        match fast {
            Ok(()) => self.fast_path_calls += 1,
            Err(resume) => self.enlist(id, request, record, resume),
        }
        Ok(CallId {
            serial: self.serial,
            number: record.number,
        })
    }

    /// Leaves the latest call to [`Self::step`].
    fn enlist(&mut self, id: GroupId, request: &Request<'_>, record: Record, at: Resume) {
        let group = self.groups[id.0].as_mut().expect("a live group");
        let program = group.program(request);
        let lane = record.signature.is_point_to_point();
        let lane = lane.then_some((request.kind, request.peer));
        let ahead = |call: &&Call| call.group == id.0 && call.lane == lane;
        let ahead = self.calls.iter().find(ahead);
        if let Some(ahead) = ahead.filter(|ahead| ahead.awaited && lane.is_none()) {
            self.machine.outbox.warn_once(&mut group.said_overlap, || {
                format!(
                    "rank {} began {record} while {} was under way; they run in that order, which must be the same on every rank",
                    self.settings.rank, ahead.record
                )
            });
        }
        self.calls.push(Call {
            serial: self.serial,
            group: id.0,
            lane,
            queued: ahead.is_some(),
            awaited: true,
            record,
            waited: Duration::ZERO,
            blocked_on: None,
            run: Run::new(request, &record, program, at),
        });
    }

    /// Advances every call as far as it goes without waiting. Returns whether any moved, or a
    /// forwarded message has come for one.
    #[inline]
    pub fn step(&mut self) -> bool {
        if self.ending.is_some() || self.desync_check.is_some() {
            return false;
        }
        let mut work = 0;
        let mut index = 0;
        let mut awaits_router = false;
        while let Some(call) = self.calls.get_mut(index) {
            index += 1;
            if call.queued {
                continue;
            }
            let group = self.groups[call.group].as_mut().expect("a live group");
            // SAFETY: `start` was promised the buffers, and `queued` keeps collectives apart.
            match unsafe { call.run.advance(group, &mut self.machine, &mut work) } {
                Ok(()) => {
                    let key = (call.group, call.lane);
                    index -= 1;
                    work += 1;
                    self.calls.remove(index);
                    let mut later = self.calls[index..].iter_mut();
                    if let Some(next) = later.find(|call| (call.group, call.lane) == key) {
                        next.queued = false;
                    }
                }
                Err(Halt::Yielded) => call.blocked_on = None,
                Err(Halt::Blocked(peer)) => {
                    call.blocked_on = Some(peer);
                    awaits_router |= self.machine.channels[peer].is_forwarded();
                }
                Err(Halt::Mismatch(peer, theirs)) => {
                    let ours = call.record;
                    self.on_mismatch(ours, peer, theirs);
                    break;
                }
            }
        }
        let delivered = awaits_router && self.machine.forward(true);
        self.machine.pump();
        self.work = self.work.wrapping_add(work);
        work > 0 || delivered
    }

    /// How a call has ended, if it has. From then on its buffers are the caller's.
    #[inline]
    pub fn outcome(&self, id: CallId) -> Option<Result<(), &Failure>> {
        if self.calls.iter().any(|call| call.serial == id.serial) {
            self.ending.as_ref().map(Err)
        } else {
            Some(Ok(()))
        }
    }

    /// Says whether the program is waiting for a call, as it is from the start. A rank that waits
    /// for none is computing, so it is part of no deadlock.
    pub fn set_awaited(&mut self, id: CallId, awaited: bool) {
        if let Some(call) = self.calls.iter_mut().find(|call| call.serial == id.serial) {
            call.awaited = awaited;
        }
    }

    fn is_waiting(&self) -> bool {
        self.calls.iter().any(|call| call.awaited)
    }

    /// Whether stepping can still finish a call that the program is not waiting for.
    pub fn has_background_calls(&self) -> bool {
        self.ending.is_none() && self.calls.iter().any(|call| !call.awaited)
    }

    /// Serves the links that no call is polling: takes messages in, returns credit,
    /// and sends lost messages again. A caller that has waited a while does this.
    pub fn sweep(&mut self) {
        for channel in self.machine.channels.iter_mut() {
            channel.sweep(&mut self.machine.outbox);
        }
    }

    /// Grows whenever a call starts or makes progress.
    pub fn work(&self) -> usize {
        self.work
    }

    /// Whether there is a control message, a warning or a [wake-up](Self::take_wake) to fetch.
    #[inline]
    pub fn has_output(&self) -> bool {
        let outbox = &self.machine.outbox;
        let queued = outbox.controls.len() | outbox.segments.len() | outbox.datagrams.len();
        queued | outbox.warnings.len() != 0 || outbox.wake
    }

    /// Adds to the things that the user should be told.
    pub fn warn(&mut self, text: String) {
        self.machine.outbox.warnings.push_back(text);
    }

    /// The next thing that the user should be told.
    pub fn next_warning(&mut self) -> Option<String> {
        self.machine.outbox.warnings.pop_front()
    }

    /// The calls started so far.
    pub fn calls(&self) -> u64 {
        self.serial
    }

    /// How many of those ended as they started, without the executor.
    pub fn fast_path_calls(&self) -> u64 {
        self.fast_path_calls
    }

    /// The identity of the group of the call started last, and that call's number within it.
    #[inline]
    pub fn latest_call(&self) -> (u64, u64) {
        let record = self.recorded(self.serial);
        (record.group, record.number)
    }

    /// One of the latest calls, by its serial number.
    #[inline]
    fn recorded(&self, serial: u64) -> Record {
        self.recorder[serial as usize % RECORDER_CALLS]
    }

    /// The bytes sent so far, by peer and path.
    pub fn traffic(&self) -> Vec<Traffic> {
        let channels = self.machine.channels.iter();
        channels.flat_map(Channel::traffic).collect()
    }
}
