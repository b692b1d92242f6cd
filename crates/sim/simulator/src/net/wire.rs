//! A cable as the device shows it: timed queues that enforce its rules, and may be harmed.
//!
//! A unit is written into its receive as soon as it is posted, and completes later. So a receive
//! that is still in use, or not yet posted, is caught at the earliest moment that hardware allows.

use std::collections::VecDeque;

use boltmesh_transport::cable::{Completed, Depths, FRAME_BYTES, Geometry, Lane, Queues};
use fastrand::Rng;

use super::{Net, State};
use crate::script::{LinkFault, device};
use crate::{MS, NEVER, Ns};

/// The end of a unit, where trailers, sentinels and probe segments lie.
const TAIL_BYTES: usize = 192;

/// Longer delays than this may be taken for loss.
const HARMLESS_DELAY: Ns = 5 * MS;

#[derive(Clone, Copy)]
struct Unit {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it is an address in memory that the simulation keeps alive, and that belongs to no thread.
unsafe impl Send for Unit {}

impl Unit {
    /// Stands for the contents, which must not change while the unit is being sent.
    unsafe fn sample(self) -> u64 {
        // The first three words of four trailers in front, and the last two words.
        let front = (0..4).flat_map(|place| (0..3).map(move |word| 17 * place + word));
        let words = front.chain([self.bytes / 8 - 2, self.bytes / 8 - 1]);
        // SAFETY: the caller says that the unit is readable; it is aligned to a frame.
        (words.map(|at| unsafe { self.start.cast::<u64>().add(at).read() })).fold(0, crate::mix)
    }
}

#[derive(Default)]
struct Queue {
    depths: Depths,
    /// The receives for which no unit is on its way.
    empty: VecDeque<Unit>,
    /// When each of the others completes.
    landings: VecDeque<Ns>,
    last_landing: Ns,
    /// Sends that have not been collected: when each completes, and what it held.
    sends: VecDeque<(Ns, Unit, u64)>,
}

/// One direction of a cable.
#[derive(Default)]
pub(crate) struct Wire {
    pub from: usize,
    pub to: usize,
    lanes: [Queue; 2],
    busy_until: Ns,
    /// Each harm, and when it began.
    link_faults: Vec<(Ns, LinkFault)>,
    pub muted: bool,
    /// When a unit was last lost, damaged or held up; [`NEVER`] once the wire is blocked for good.
    pub harmed_at: Option<Ns>,
    pub harmed_units: u64,
}

/// What becomes of one unit.
#[derive(Default)]
struct Delivery {
    lost: bool,
    stalled: bool,
    damaged: bool,
    delay: Ns,
}

impl Wire {
    pub fn new((from, to): (usize, usize), geometry: &Geometry) -> Self {
        Self {
            from,
            to,
            lanes: [geometry.frames, geometry.segments].map(|depths| Queue {
                depths,
                ..Queue::default()
            }),
            ..Self::default()
        }
    }

    pub fn link_fault(&mut self, now: Ns, link_fault: LinkFault) {
        self.link_faults.push((now, link_fault));
        if link_fault == LinkFault::Error {
            self.harmed_at = Some(NEVER);
        }
    }

    /// The receives that the far end has posted and not seen complete.
    pub fn posted(&self) -> usize {
        let lanes = self.lanes.iter();
        lanes
            .map(|lane| lane.empty.len() + lane.landings.len())
            .sum()
    }

    fn works(&self) -> Result<(), String> {
        match self
            .link_faults
            .iter()
            .any(|(_, link_fault)| *link_fault == LinkFault::Error)
        {
            true => Err("the simulated device failed".into()),
            false => Ok(()),
        }
    }

    fn delivery(&mut self, lane: Lane, now: Ns, rng: &mut Rng) -> Delivery {
        let mut delivery = Delivery {
            lost: self.muted,
            ..Delivery::default()
        };
        for (since, link_fault) in &mut self.link_faults {
            let mut chance = |one_in, lasts| now < *since + lasts && rng.u32(..one_in) == 0;
            match link_fault {
                LinkFault::Burst { lost: 0, .. } | LinkFault::Error => {}
                LinkFault::Burst { spared: 0, lost } => (*lost, delivery.lost) = (*lost - 1, true),
                LinkFault::Burst { spared, .. } => *spared -= 1,
                LinkFault::Loss { one_in, lasts } => delivery.lost |= chance(*one_in, *lasts),
                LinkFault::Corruption { one_in, lasts } => {
                    delivery.damaged |= chance(*one_in, *lasts)
                }
                LinkFault::Delay { by, lasts } if chance(1, *lasts) => {
                    delivery.delay += by[lane as usize]
                }
                LinkFault::Delay { .. } => {}
                LinkFault::Vanish => (delivery.lost, self.harmed_at) = (true, Some(NEVER)),
                LinkFault::Stall => (delivery.lost, delivery.stalled) = (true, true),
            }
        }
        if delivery.lost || delivery.damaged || delivery.delay > HARMLESS_DELAY {
            let until = if delivery.stalled {
                NEVER
            } else {
                now + delivery.delay
            };
            self.harmed_at = self.harmed_at.max(Some(until));
            self.harmed_units += 1;
        }
        delivery
    }
}

/// One end of a cable: it sends on `wire`, and receives from `wire ^ 1`.
pub(crate) struct Port {
    pub net: Net,
    pub wire: usize,
}

impl Port {
    fn insist(&self, breach: &mut Option<String>, holds: bool, otherwise: &str) {
        if !holds {
            breach.get_or_insert_with(|| format!("{} {otherwise}", device(self.wire)));
        }
    }
}

impl Queues for Port {
    unsafe fn post_sends(
        &mut self,
        lane: Lane,
        bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String> {
        let State {
            time,
            costs,
            rng,
            wires,
            breach,
            ..
        } = &mut *self.net.lock();
        let wire = &mut wires[self.wire];
        wire.works()?;
        time.note((self.wire << 16 | units.len() << 1 | lane as usize) as u64);
        let unit_ns = costs.request_ns + bytes as u64 * 1000 / costs.bandwidth_bytes_per_us;
        for (index, &unit) in units.iter().enumerate() {
            let delivery = wire.delivery(lane, time.now, rng);
            wire.busy_until = wire.busy_until.max(time.now) + unit_ns;
            let left_at = if delivery.stalled {
                NEVER
            } else {
                wire.busy_until
            };
            let queue = &mut wire.lanes[lane as usize];
            let sent = Unit { start: unit, bytes };
            // SAFETY: the caller lends the unit.
            let sample = unsafe { sent.sample() };
            queue.sends.push_back((left_at, sent, sample));
            if delivery.lost {
                continue;
            }
            let Some(Unit { start: target, .. }) = queue.empty.pop_front_if(|it| it.bytes == bytes)
            else {
                self.insist(
                    breach,
                    false,
                    "sent to a lane with no receive of that size posted",
                );
                continue;
            };
            // A unit that a chain repeats is padding, of which only the two ends are ever read.
            let repeats = units.get(index + 1) == Some(&unit);
            let skip = if repeats { bytes - TAIL_BYTES } else { 0 };
            // SAFETY: both units are lent to the device, and belong to different ranks.
            unsafe {
                target.copy_from_nonoverlapping(unit, skip.min(FRAME_BYTES));
                (target.add(skip)).copy_from_nonoverlapping(unit.add(skip), bytes - skip);
                if delivery.damaged {
                    let reach = [bytes, bytes, TAIL_BYTES, 8][rng.usize(..4)];
                    *target.add(bytes - 1 - rng.usize(..reach)) ^= 1 << rng.u8(..8);
                }
            }
            queue.last_landing =
                (queue.last_landing).max(left_at + costs.latency_ns + delivery.delay);
            queue.landings.push_back(queue.last_landing);
        }
        let queue = &wire.lanes[lane as usize];
        let fits = queue.sends.len() <= queue.depths.sends;
        self.insist(breach, fits, "overfilled a send queue");
        time.nudge(wire.from, wire.busy_until);
        time.nudge(wire.to, queue.last_landing);
        Ok(())
    }

    unsafe fn post_receives(
        &mut self,
        lane: Lane,
        bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String> {
        let net = &mut *self.net.lock();
        net.wires[self.wire].works()?;
        let queue = &mut net.wires[self.wire ^ 1].lanes[lane as usize];
        queue
            .empty
            .extend(units.iter().map(|&start| Unit { start, bytes }));
        let fits = queue.empty.len() + queue.landings.len() <= queue.depths.receives;
        self.insist(&mut net.breach, fits, "overfilled a receive queue");
        Ok(())
    }

    fn poll(&mut self) -> Result<Completed, String> {
        let net = &mut *self.net.lock();
        net.wires[self.wire].works()?;
        let (now, mut completed) = (net.time.now, Completed::default());
        for lane in 0..2 {
            let queue = &mut net.wires[self.wire].lanes[lane];
            while let Some((_, unit, sample)) = queue.sends.pop_front_if(|send| send.0 <= now) {
                // SAFETY: the unit is lent until this returns.
                let unchanged = unsafe { unit.sample() } == sample;
                self.insist(&mut net.breach, unchanged, "changed a unit being sent");
                completed.sends[lane] += 1;
            }
            let landings = &mut net.wires[self.wire ^ 1].lanes[lane].landings;
            while landings.pop_front_if(|at| *at <= now).is_some() {
                completed.receives[lane] += 1;
            }
        }
        if completed != Completed::default() {
            net.time.note(self.wire as u64);
        }
        Ok(completed)
    }

    fn release(&mut self) {
        let net = &mut *self.net.lock();
        let idle = net.wires[self.wire ^ 1].posted() == 0;
        self.insist(&mut net.breach, idle, "was released with receives posted");
    }
}
