//! Random faults: any number that a job must survive, and at most one that it cannot.

use boltmesh_engine::Kind;
use boltmesh_engine::limits::WINDOW_BYTES;
use boltmesh_reduce::{DType, Op};
use fastrand::Rng;

use super::{pick, spread};
use crate::judge::FatalFault;
use crate::script::{Action, Call, Ending, Fault, LinkFault, Script, wires};
use crate::{MS, SECOND, US};

/// A rank, one of its threads, and an index into that thread's actions.
type Spot = (usize, usize, usize);

struct Injector<'a> {
    script: &'a mut Script,
    rng: &'a mut Rng,
}

pub(super) fn inject(script: &mut Script, rng: &mut Rng) -> FatalFault {
    let mut it = Injector { script, rng };
    let fatal_fault = if it.rng.bool() {
        it.fatal_fault()
    } else {
        FatalFault::None
    };
    let count = match fatal_fault {
        FatalFault::None => it.rng.usize(1..=4),
        _ => pick(it.rng, &[0, 0, 1, 2]),
    };
    // A rank that ends without closing cannot send anything again.
    if (it.script.programs.iter()).all(|program| program.ending != Ending::Vanish) {
        (0..count).for_each(|_| it.trouble(fatal_fault == FatalFault::None));
    }
    fatal_fault
}

impl Injector<'_> {
    fn thread(&mut self, (rank, thread, _): Spot) -> &mut Vec<Action> {
        &mut self.script.programs[rank].threads[thread]
    }

    /// One rank's share of a call that `suits`.
    fn some_call(&mut self, suits: impl Fn(&Script, &Call) -> bool) -> Option<(Spot, Call)> {
        let mut found = Vec::new();
        for (rank, program) in self.script.programs.iter().enumerate() {
            for (thread, actions) in program.threads.iter().enumerate() {
                for (at, action) in actions.iter().enumerate() {
                    match action {
                        Action::Call(call) if suits(self.script, call) => {
                            found.push(((rank, thread, at), *call));
                        }
                        _ => {}
                    }
                }
            }
        }
        self.rng.choice(found)
    }

    /// Just before or just after a call.
    fn some_spot(&mut self) -> Spot {
        let (rank, thread, at) = self.some_call(|_, _| true).map_or((0, 0, 0), |it| it.0);
        let after = self.rng.u8(..4) == 0;
        let len = self.thread((rank, thread, at)).len();
        (rank, thread, (at + usize::from(after)).min(len))
    }

    fn insert(&mut self, spot: Spot, action: Action) {
        self.thread(spot).insert(spot.2, action);
    }

    fn arm(&mut self, spot: Spot, fault: Fault) {
        let most = pick(self.rng, &[1, 1, 20 * US, 200 * US, 3 * MS]);
        let after = self.rng.u64(..most);
        self.insert(spot, Action::Arm(after, fault));
    }

    /// Adds a fault that changes no result.
    fn trouble(&mut self, is_alone: bool) {
        let (spot, wires) = (self.some_spot(), wires(&self.script.graph));
        let rng = &mut *self.rng;
        let own = (0..wires.len()).filter(|&wire| wires[wire].0 == spot.0);
        let wire = rng.choice(own.collect::<Vec<_>>());
        let one_in = pick(rng, &[1, 2, 5, 20, 100]);
        let lasts = pick(rng, &[10 * US, MS, 100 * MS, SECOND, 60 * SECOND]);
        let link_fault = match rng.u8(..20) {
            0 => {
                let time = pick(rng, &[100 * MS, 3 * SECOND, 15 * SECOND, 600 * SECOND]);
                return self.arm(spot, Fault::Pause(time));
            }
            1 => {
                let most = pick(rng, &[SECOND, SECOND, SECOND, 6 * SECOND]);
                let time = rng.u64(..most);
                return self.insert(spot, Action::Compute(time));
            }
            2..5 if is_alone => return self.lose_last_messages(),
            2..9 => LinkFault::Burst {
                spared: spread(rng, 64) as u32,
                lost: 1 + spread(rng, 200) as u32,
            },
            9..11 => LinkFault::Loss { one_in, lasts },
            11..14 => {
                self.script.checksum = true;
                LinkFault::Corruption { one_in, lasts }
            }
            14..16 => {
                let most = pick(rng, &[20 * US, 2 * MS, 80 * MS, SECOND]);
                let by = [(); 2].map(|()| rng.u64(..most) * rng.u64(..2));
                let lasts = if most > 2 * MS { lasts.min(MS) } else { lasts };
                LinkFault::Delay { by, lasts }
            }
            _ => pick(
                rng,
                &[
                    LinkFault::Vanish,
                    LinkFault::Vanish,
                    LinkFault::Stall,
                    LinkFault::Error,
                ],
            ),
        };
        for way in pick(rng, &[&[0][..], &[0], &[1], &[0, 1]]) {
            if let Some(wire) = wire {
                self.arm(spot, Fault::Wire(wire ^ way, link_fault));
            }
        }
    }

    /// Loses all that a rank sends in one call, and has it compute until the others are through.
    fn lose_last_messages(&mut self) {
        if let Some((spot, call)) = self.some_call(|_, call| call.kind != Kind::Send) {
            let actions = [
                Action::Mute(true),
                Action::Call(call),
                Action::Mute(false),
                Action::ComputeUntilDone(call.id),
            ];
            self.thread(spot).splice(spot.2..=spot.2, actions);
        }
    }

    fn fatal_fault(&mut self) -> FatalFault {
        let spot = self.some_spot();
        let victim = match self.rng.bool() {
            true => spot.0,
            false => self.rng.usize(..self.script.graph.ranks()),
        };
        let (fault, fatal_fault) = match self.rng.u8(..20) {
            0..3 => (Fault::Kill(victim), FatalFault::Death(victim)),
            3..5 => (Fault::Freeze(victim), FatalFault::Freeze(victim)),
            5 => (Fault::Abort(victim), FatalFault::Abort(victim)),
            6 => (Fault::Close(victim), FatalFault::Exit(victim)),
            7 => {
                let programs = self.script.programs.iter_mut();
                programs.for_each(|program| program.ending = Ending::Vanish);
                return FatalFault::None;
            }
            8..11 => return self.exit_early(victim),
            11..13 => return self.wait_in_a_cycle(),
            13 => return self.receive_amiss(),
            14 => return self.both_broadcast(),
            _ => return self.fall_out_of_step(),
        };
        self.arm(spot, fault);
        fatal_fault
    }

    /// The id from which a program is changed, and the first that no call has.
    fn some_id(&mut self) -> (usize, usize) {
        let end = self.script.next_id();
        (self.rng.usize(..=end), end)
    }

    fn exit_early(&mut self, rank: usize) -> FatalFault {
        let (id, _) = self.some_id();
        let program = &mut self.script.programs[rank];
        for thread in &mut program.threads {
            thread.truncate(before(thread, id));
        }
        let endings = [Ending::Close, Ending::Vanish, Ending::Finish(4 * SECOND)];
        program.ending = pick(self.rng, &endings);
        FatalFault::Exit(rank)
    }

    /// Puts a new call into some ranks' main threads, at one point of the whole job's order.
    fn interpose(&mut self, shares: &[(usize, Kind, usize)], count: usize) -> usize {
        let (place, id) = self.some_id();
        for &(rank, kind, peer) in shares {
            let call = Call::new(id, kind, peer, count);
            let at = before(&self.script.programs[rank].threads[0], place);
            self.insert((rank, 0, at), Action::Call(call));
        }
        id
    }

    fn wait_in_a_cycle(&mut self) -> FatalFault {
        let mut ranks = self.script.groups[0].members.clone();
        self.rng.shuffle(&mut ranks);
        ranks.truncate(self.rng.usize(1..=ranks.len()));
        let (kind, count) = match ranks.len() <= 2 && self.rng.u8(..16) == 0 {
            true => (Kind::Send, WINDOW_BYTES + 1),
            false => (Kind::Recv, 100),
        };
        let share = |at: usize| (ranks[at], kind, ranks[(at + 1) % ranks.len()]);
        self.interpose(&(0..ranks.len()).map(share).collect::<Vec<_>>(), count);
        FatalFault::Cycle(ranks)
    }

    /// Has every rank broadcast as the root, so that nobody receives.
    fn both_broadcast(&mut self) -> FatalFault {
        let ranks = 0..self.script.graph.ranks();
        if ranks.len() < 2 {
            return FatalFault::None;
        }
        let shares: Vec<_> = ranks.map(|rank| (rank, Kind::Broadcast, rank)).collect();
        FatalFault::OutOfStep {
            rank: None,
            group: 0,
            calls: [self.interpose(&shares, 100); 2],
        }
    }

    fn receive_amiss(&mut self) -> FatalFault {
        let Some((spot, mut call)) = self.some_call(|_, call| call.kind == Kind::Recv) else {
            return FatalFault::None;
        };
        self.alter_amount(&mut call);
        self.thread(spot)[spot.2] = Action::Call(call);
        FatalFault::WrongSend(self.script.groups[call.group].members[call.peer])
    }

    fn alter_amount(&mut self, call: &mut Call) {
        let (count, dtype) = (call.count, call.dtype);
        while (count, dtype) == (call.count, call.dtype) {
            match self.rng.bool() {
                true => call.count = pick(self.rng, &[0, count + 1, count / 2, count + 40_000]),
                false => call.dtype = pick(self.rng, DType::ALL),
            }
        }
    }

    fn fall_out_of_step(&mut self) -> FatalFault {
        let is_plain = |kind| {
            use Kind::{AllToAllSizes, AllToAllV, Recv, Send, Split};
            !matches!(kind, Send | Recv | Split | AllToAllSizes | AllToAllV)
        };
        let size = |script: &Script, call: &Call| script.groups[call.group].members.len();
        let suits = |script: &Script, call: &Call| is_plain(call.kind) && size(script, call) > 1;
        let Some((spot, right)) = self.some_call(suits) else {
            return FatalFault::None;
        };
        let (size, mut call) = (size(self.script, &right), right);
        let says = |call: &Call| (call.kind, call.op, call.dtype, call.peer, call.count);
        match (self.rng.u8(..5), self.thread(spot).get(spot.2 + 1).copied()) {
            (0 | 1, Some(Action::Call(next)))
                if next.group == call.group
                    && is_plain(next.kind)
                    && says(&next) != says(&call) =>
            {
                self.thread(spot)[spot.2 + 1] = Action::Call(call);
                call = next;
            }
            (1 | 2, _) if call.kind.has_root() => {
                call.peer = (call.peer + self.rng.usize(1..size)) % size;
            }
            (2 | 3, _) if call.op.is_some() => {
                call.op = Some(if call.op == Some(Op::Max) {
                    Op::Min
                } else {
                    Op::Max
                });
            }
            (choice, _) if choice == 3 || call.kind == Kind::Barrier => {
                let kind = if call.kind == Kind::Broadcast {
                    Kind::Gather
                } else {
                    Kind::Broadcast
                };
                (call.kind, call.op, call.peer) = (kind, None, self.rng.usize(..size));
            }
            _ => self.alter_amount(&mut call),
        }
        self.thread(spot)[spot.2] = Action::Call(call);
        FatalFault::OutOfStep {
            rank: Some(spot.0),
            group: call.group,
            calls: [call.id, right.id],
        }
    }
}

/// The number of a thread's actions that come before the call with this id, in the job's order.
fn before(thread: &[Action], id: usize) -> usize {
    let is_later = |action: &Action| matches!(action, Action::Call(call) if call.id >= id);
    thread.iter().position(is_later).unwrap_or(thread.len())
}
