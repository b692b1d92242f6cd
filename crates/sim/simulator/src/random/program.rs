//! Random programs. All ranks' calls are drawn in one order, so that they cannot deadlock.

use boltmesh_engine::Kind;
use boltmesh_engine::limits::WINDOW_BYTES;
use boltmesh_reduce::{DType, Op};
use fastrand::Rng;

use super::{pick, spread};
use crate::script::{Action, Call, Group, Script};
use crate::{MS, US};

const KINDS: [Kind; 12] = [
    Kind::AllReduce,
    Kind::AllGather,
    Kind::ReduceScatter,
    Kind::Broadcast,
    Kind::Reduce,
    Kind::Gather,
    Kind::Scatter,
    Kind::AllToAll,
    Kind::AllToAllV,
    Kind::Barrier,
    Kind::Send,
    Kind::Split,
];

/// Sizes at which framing, slots, lanes, workers, schedules or segments change.
const EDGE_BYTES: [usize; 10] = [
    3904,
    4 << 10,
    8 << 10,
    16 << 10,
    32 << 10,
    32 << 10,
    48 << 10,
    64 << 10,
    128 << 10,
    256 << 10,
];

struct Writer<'a> {
    script: &'a mut Script,
    rng: &'a mut Rng,
    /// By group, the thread that calls it on each member.
    threads: Vec<usize>,
    next_id: usize,
    /// Whether calls are made only for the whole job, with its ranks in step.
    plain: bool,
}

/// Gives every rank a program. A `plain` one makes each kind of call once, in the whole job.
pub(super) fn write(script: &mut Script, plain: bool, rng: &mut Rng) {
    let mut writer = Writer {
        script,
        rng,
        threads: vec![0],
        next_id: 0,
        plain,
    };
    if plain {
        KINDS.into_iter().for_each(|kind| writer.add(kind));
        return;
    }
    if writer.script.seed.is_multiple_of(8) && writer.script.programs.len() <= 4 {
        (0..writer.rng.usize(1..=3)).for_each(|_| writer.decode());
    }
    if writer.rng.u8(..3) == 0 {
        writer.add(Kind::Split);
    }
    for _ in 0..writer.rng.usize(1..=10) {
        let kind = match writer.rng.u8(..8) {
            0 => Kind::AllReduce,
            1 => Kind::Send,
            _ => pick(writer.rng, &KINDS),
        };
        writer.add(kind);
    }
}

impl Writer<'_> {
    fn bytes(&mut self, kind: Kind, size: usize) -> usize {
        let rng = &mut *self.rng;
        let parts = match kind {
            Kind::Send => 1,
            Kind::AllReduce | Kind::Broadcast | Kind::Reduce => size,
            _ => size * size,
        };
        let bytes = match rng.u32(..200) {
            0 if parts <= 4 => return WINDOW_BYTES + rng.usize(..1 << 20),
            _ if self.plain => pick(rng, &[1000, 32 << 10, 40 << 10, 700 << 10]),
            1..5 => rng.usize(..1 << 20),
            5..20 => 0,
            20..90 => pick(rng, &EDGE_BYTES) + pick(rng, &[0, 56, 64, 64, 65, 72, 128]) - 64,
            _ => spread(rng, 100_000) as usize,
        };
        let budget = if self.plain { 48 << 20 } else { 2 << 20 };
        if bytes * parts > budget {
            bytes % (budget / parts)
        } else {
            bytes
        }
    }

    fn add(&mut self, kind: Kind) {
        let groups = self.script.groups.len();
        let group = if self.plain {
            0
        } else {
            self.rng.usize(..groups)
        };
        let members = self.script.groups[group].members.clone();
        let size = members.len();
        let (bytes, rng) = (self.bytes(kind, size), &mut *self.rng);
        let dtype = match rng.bool() {
            true => pick(rng, &[DType::F16, DType::BF16, DType::F32]),
            false => pick(rng, DType::ALL),
        };
        let reduces = matches!(kind, Kind::AllReduce | Kind::ReduceScatter | Kind::Reduce);
        let call = Call {
            id: 0,
            group,
            kind,
            op: reduces.then(|| pick(rng, &[Op::Sum, Op::Sum, Op::Max, Op::Min])),
            dtype,
            peer: if kind.has_root() {
                rng.usize(..size)
            } else {
                0
            },
            count: bytes / dtype.size_bytes(),
            in_place: rng.bool(),
            whole: self.plain && bytes > 32 << 10 || rng.u8(..3) == 0,
        };
        let fixed = |kind, dtype, count| Call {
            kind,
            dtype,
            count,
            ..call
        };
        match kind {
            Kind::Barrier => self.collective(fixed(kind, DType::U8, 0)),
            Kind::AllToAllV => {
                self.collective(fixed(Kind::AllToAllSizes, DType::U64, 2 * size));
                self.collective(call);
            }
            Kind::Split => {
                self.divide(group, members);
                self.collective(fixed(kind, DType::U64, 2));
            }
            Kind::Send => {
                let (from, to) = (rng.usize(..size), rng.usize(..size));
                // A rank's send to itself must fit the window. A run of small ones fills rings.
                let to = if from == to && bytes > 1 << 20 {
                    (to + 1) % size
                } else {
                    to
                };
                let run = if bytes < 5000 {
                    spread(rng, 100).max(1)
                } else {
                    1
                };
                for _ in 0..run * u64::from(from != to || bytes <= 1 << 20) {
                    let id = self.next_id;
                    self.next_id += 1;
                    for (kind, own, peer) in [(Kind::Send, from, to), (Kind::Recv, to, from)] {
                        let share = Call {
                            id,
                            kind,
                            peer,
                            ..call
                        };
                        self.push(members[own], share, run == 1);
                    }
                }
            }
            _ => {
                let repeats = bytes < 20_000 && size <= 8 && !self.plain && rng.u8(..16) == 0;
                for _ in 0..if repeats { spread(rng, 100).max(1) } else { 1 } {
                    self.collective(call);
                }
            }
        }
    }

    /// Repeats one small sum for so long that cables pack it, and may then make a large one.
    fn decode(&mut self) {
        let sum = |bytes: usize| Call {
            id: 0,
            group: 0,
            kind: Kind::AllReduce,
            op: Some(Op::Sum),
            dtype: DType::F32,
            peer: 0,
            count: bytes / 4,
            in_place: true,
            whole: false,
        };
        let bytes = pick(self.rng, &[4 << 10, 5000, 8 << 10, 14 << 10, 32 << 10]);
        (0..self.rng.usize(15..60)).for_each(|_| self.collective(sum(bytes)));
        if self.rng.u8(..8) == 0 {
            self.collective(sum(3 << 19));
        }
    }

    fn collective(&mut self, call: Call) {
        let id = self.next_id;
        self.next_id += 1;
        for rank in self.script.groups[call.group].members.clone() {
            self.push(rank, Call { id, ..call }, true);
        }
    }

    /// Makes the groups that the next call agrees on. Half the time a new thread calls them.
    fn divide(&mut self, parent: usize, mut members: Vec<usize>) {
        let fresh = self.script.programs[0].threads.len();
        let thread = if self.rng.bool() {
            fresh
        } else {
            self.threads[parent]
        };
        for program in &mut self.script.programs {
            program.threads.resize(fresh.max(thread + 1), Vec::new());
        }
        self.rng.shuffle(&mut members);
        while !members.is_empty() {
            let keep = self.rng.usize(..members.len()) * self.rng.usize(..2);
            self.script.groups.push(Group {
                members: members.split_off(keep),
                made_by: Some(self.next_id),
            });
            self.threads.push(thread);
        }
    }

    fn push(&mut self, rank: usize, call: Call, may_compute: bool) {
        let thread = &mut self.script.programs[rank].threads[self.threads[call.group]];
        if may_compute && !self.plain && self.rng.u8(..6) == 0 {
            let most = pick(self.rng, &[100 * US, 100 * US, 2 * MS, 2 * MS, 300 * MS]);
            thread.push(Action::Compute(self.rng.u64(..most)));
        }
        thread.push(Action::Call(call));
    }
}
