//! Builds a job from its script and runs it, always taking the rank that is due first.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use boltmesh_engine::{Control, Engine, Kind, Path, Segment, Settings, Workers, WorldRank};
use boltmesh_reduce::Kernel;
use boltmesh_transport::cable::{Arena, Cable, FRAME_BYTES, Geometry, Keys, Memory, SendPool};

use crate::net::{Fallback, Metered, Net, Port, Wire};
use crate::rank::{Life, Mail, Mailbox, Rank};
use crate::script::{Call, Ending, Fault, Script, device, wires};
use crate::{MS, NEVER, Ns, SECOND, mix};

/// A job hangs if no call has moved for this long, beyond four time-outs.
const HANG: Ns = 20 * SECOND;
/// A job is in a live-lock if it takes this many turns with no call moving.
const MAX_IDLE_TURNS: u64 = 3_000_000;
/// The arena memory that each thread keeps, since fresh pages cost more than a small job.
const KEPT_BYTES: usize = 256 << 20;

/// What a run leaves behind.
pub(crate) struct History {
    pub lives: Vec<Life>,
    pub net: Net,
    /// By call and rank, the hashes of results that the oracle cannot foretell.
    pub rounded: BTreeMap<(usize, usize), u64>,
    /// When anything last moved before the first failure.
    pub still_since: Option<Ns>,
    /// The start and length of each pause.
    pub pauses: Vec<(Ns, Ns)>,
    /// When the ranks last went on together.
    pub together_at: Ns,
}

/// What the ranks have in common.
pub(crate) struct Shared<'a> {
    pub script: &'a Script,
    pub net: Net,
    pub mailboxes: Vec<Mailbox>,
    /// By sender and receiver, when the latest control message arrives.
    mail_until: Vec<Ns>,
    letters: u64,
    pub faults: Vec<(Ns, Fault)>,
    /// By id, how many ranks have yet to finish each call.
    pub unfinished: Vec<usize>,
    call_ended: bool,
    /// The ranks that wait to go on together.
    pub gathered: usize,
    /// The ranks that have ended and stay.
    pub staying: usize,
    pub progress_at: Ns,
    pub still_since: Option<Ns>,
    rounded: BTreeMap<(usize, usize), u64>,
    problem: Option<String>,
    log: Option<&'a mut dyn FnMut(&str)>,
}

impl Shared<'_> {
    pub fn now(&self) -> Ns {
        self.net.lock().time.now
    }

    pub fn log(&mut self, rank: usize, text: impl FnOnce() -> String) {
        if let Some(log) = &mut self.log {
            let ms = self.net.lock().time.now as f64 / MS as f64;
            log(&format!("{ms:12.4} ms  rank {rank}: {}", text()));
        }
    }

    /// Sends over a pair's control connection.
    pub fn post(&mut self, from: usize, to: usize, mail: Mail) {
        self.log(from, || format!("to {to}: {}", describe(&mail)));
        let (net, latency) = (&mut *self.net.lock(), self.script.control_latency);
        let departure = match self.script.relayed {
            true => net.departure(from, 0).max(net.departure(0, to)),
            false => net.departure(from, to),
        };
        let sending = match &mail {
            Mail::Segment(bytes) => bytes.len() as Ns,
            Mail::HangUp | Mail::Error => 0,
        };
        let until = &mut self.mail_until[from * self.mailboxes.len() + to];
        *until = (departure + net.rng.u64(latency / 4..=latency)).max(*until) + sending;
        self.letters += 1;
        self.mailboxes[to].push(Reverse((*until, self.letters, from, mail)));
    }

    pub fn on_result(&mut self, rank: usize, call: &Call, result: Result<Option<u64>, &str>) {
        self.unfinished[call.id] -= 1;
        self.call_ended |= self.unfinished[call.id] == 0;
        let result = result.and_then(|hash| {
            let Some(hash) = hash else { return Ok(()) };
            let mut others = self.rounded.range((call.id, 0)..(call.id + 1, 0));
            let differs = call.kind == Kind::AllReduce && others.any(|(_, &other)| other != hash);
            self.rounded.insert((call.id, rank), hash);
            if differs {
                return Err("gave other bits than on another rank");
            }
            Ok(())
        });
        if let Err(what) = result {
            self.problem = Some(format!("on rank {rank}, {call:?} {what}"));
        }
    }
}

fn describe(mail: &Mail) -> String {
    let Mail::Segment(bytes) = mail else {
        return format!("{mail:?}");
    };
    let messages = Segment::decode(bytes).map(|segment| segment.messages());
    let messages = messages.into_iter().flatten().map(|control| match control {
        Control::Data { header, payload } => format!("Data {header:x?}, {} bytes", payload.len()),
        other => format!("{other:?}"),
    });
    messages.collect::<Vec<_>>().join("; ")
}

/// Runs the parts of bulk work one after another, last first.
struct Backwards;

impl Workers for Backwards {
    unsafe fn run(&mut self, kernel: Kernel, out: *mut u8, inputs: &[*const u8], bytes: usize) {
        let share = bytes.div_ceil(3).next_multiple_of(64);
        for start in (0..bytes).step_by(share).rev() {
            let inputs: Vec<_> = inputs.iter().map(|it| it.wrapping_add(start)).collect();
            // SAFETY: this is a part of what the caller vouches for.
            unsafe { kernel(out.add(start), &inputs, share.min(bytes - start)) };
        }
    }
}

/// One arena for each of `count` ends.
fn arenas(count: usize, geometry: &Geometry) -> Result<Vec<Arena>, String> {
    thread_local!(static KEPT: Option<Arc<Memory>> = Memory::new(KEPT_BYTES).ok().map(Arc::new));
    let (bytes, segment_bytes) = (geometry.arena_bytes(), geometry.segment_bytes.unwrap_or(0));
    let rings_bytes = geometry.frames.ring * FRAME_BYTES + geometry.segments.ring * segment_bytes;
    let arena = |index: usize| match KEPT.with(Clone::clone) {
        Some(memory) if (index + 1) * bytes <= KEPT_BYTES => {
            // The blanks, which lie just before the rings, are all that must be zero.
            let (offset, blank_bytes) = (index * bytes, segment_bytes + FRAME_BYTES);
            let blank = offset + bytes - rings_bytes - blank_bytes;
            // SAFETY: this lies inside the memory, and the thread's last job has ended.
            unsafe { memory.start().add(blank).write_bytes(0, blank_bytes) };
            Ok(Arena { memory, offset })
        }
        _ => Memory::new(bytes)
            .map(Arc::new)
            .map(|memory| Arena { memory, offset: 0 }),
    };
    let arenas: Result<_, _> = (0..count).map(arena).collect();
    arenas.map_err(|error| format!("no memory for the cables: {error}"))
}

/// Makes every rank's engine, with its links. The arenas must outlive them all.
fn connect(script: &Script, net: &Net) -> Result<(Vec<Engine>, Vec<Arena>), String> {
    let (ranks, ends) = (script.graph.ranks(), wires(&script.graph));
    let arenas = arenas(ends.len(), &script.geometry)?;
    net.lock().wires = (ends.iter().map(|&ends| Wire::new(ends, &script.geometry))).collect();
    let mut engines = Vec::new();
    for rank in 0..ranks {
        let mut engine = Engine::new(Settings {
            rank: WorldRank(rank),
            hosts: Vec::new(),
            cabling: script.graph.clone(),
            checksum: script.checksum,
            timeout: Duration::from_nanos(script.timeout),
            deadline: None,
        });
        if script.workers {
            engine.set_workers(Box::new(Backwards));
        }
        let own = || (0..ends.len()).filter(|&wire| ends[wire].0 == rank);
        let pool = SendPool::new(own().count(), script.depth, mix(script.seed, rank as u64));
        let pool = pool.map_err(|error| format!("no memory for sending: {error}"))?;
        let latest = Arc::default();
        for wire in own() {
            let [ours, theirs] = [wire, wire ^ 1].map(|wire| mix(!script.seed, wire as u64));
            let (port, arena) = (
                Port {
                    net: net.clone(),
                    wire,
                },
                arenas[wire].clone(),
            );
            let keys = Keys { ours, theirs };
            // SAFETY: each end has an arena of its own.
            let cable = unsafe { Cable::new(port, script.geometry, arena, pool.clone(), keys) }?;
            let link = Metered::new(cable, net, &latest);
            engine.attach(WorldRank(ends[wire].1), Path::Cable(device(wire)), link);
        }
        engines.push(engine);
    }
    for high in 0..ranks {
        for low in (0..high).filter(|&low| low == 0 || !script.relayed) {
            let [up, down] = Fallback::pair(net, low, high);
            engines[low].attach(WorldRank(high), Path::Tcp, Box::new(up));
            engines[high].attach(WorldRank(low), Path::Tcp, Box::new(down));
        }
    }
    Ok((engines, arenas))
}

fn strike(fault: Fault, ranks: &mut [Rank], shared: &mut Shared<'_>) {
    let now = shared.now();
    match fault {
        Fault::Wire(wire, link_fault) => shared.net.lock().wires[wire].link_fault(now, link_fault),
        Fault::Pause(time) => {
            for rank in ranks {
                let end = now + time + shared.net.lock().rng.u64(..30 * MS);
                rank.busy_until = rank.busy_until.max(end);
            }
            shared.progress_at = shared.progress_at.max(now + time);
        }
        Fault::Outage(outage) => {
            shared.net.lock().outages.push((now, outage));
            let pairs = (0..ranks.len()).flat_map(|high| (0..high).map(move |low| (low, high)));
            for (low, high) in pairs.filter(|&(low, high)| outage.resets && outage.parts(low, high))
            {
                shared.letters += 1;
                shared.mailboxes[high].push(Reverse((now, shared.letters, low, Mail::Error)));
            }
        }
        #[cfg(test)]
        Fault::Starve(id, time) => ranks[id].busy_until = ranks[id].busy_until.max(now + time),
        Fault::Kill(id) | Fault::Freeze(id) | Fault::Abort(id) | Fault::Close(id) => {
            let rank = &mut ranks[id];
            if !rank.is_running() {
                return;
            }
            rank.life.struck_at = Some(now);
            match fault {
                Fault::Kill(_) => rank.exit(shared),
                Fault::Abort(_) => rank.abort(shared),
                Fault::Close(_) => rank.end(Ending::Close, shared),
                _ => rank.busy_until = NEVER,
            }
        }
    }
}

/// Runs a job to its end. Wrong bits, a broken rule of the device and a hang are errors.
pub(crate) fn run<'a>(
    script: &'a Script,
    log: Option<&'a mut dyn FnMut(&str)>,
) -> Result<History, String> {
    let size = script.graph.ranks();
    let net = Net::new(size, script.costs, script.seed);
    let (engines, _arenas) = connect(script, &net)?;
    let mut unfinished = vec![0; script.next_id()];
    script.calls().for_each(|call| unfinished[call.id] += 1);
    let mut shared = Shared {
        script,
        net: net.clone(),
        mailboxes: vec![Mailbox::new(); size],
        mail_until: vec![0; size * size],
        letters: 0,
        faults: Vec::new(),
        unfinished,
        call_ended: false,
        gathered: 0,
        staying: 0,
        progress_at: 0,
        still_since: None,
        rounded: BTreeMap::new(),
        problem: None,
        log,
    };
    let ranks = engines.into_iter().enumerate();
    let mut ranks: Vec<_> = ranks.map(|(id, it)| Rank::new(id, it, &shared)).collect();
    let (mut pauses, mut together_at, mut idle) = (Vec::new(), 0, (0, 0));
    while shared.staying < size {
        let mut state = net.lock();
        if let Some(problem) = shared.problem.take().or(state.breach.take()) {
            return Err(problem);
        }
        let mut first = (NEVER, 0, false);
        for (id, rank) in ranks
            .iter()
            .enumerate()
            .filter(|(_, it)| it.busy_until < NEVER)
        {
            first = first.min((rank.callers_due(&state.time), id, false));
            first = first.min((rank.control_due(&shared), id, true));
        }
        let (at, id, is_control) = first;
        if at == NEVER {
            break;
        }
        idle = (
            shared.progress_at,
            if idle.0 == shared.progress_at {
                idle.1 + 1
            } else {
                0
            },
        );
        if at > shared.progress_at + HANG + 4 * script.timeout || idle.1 > MAX_IDLE_TURNS {
            let left: Vec<_> = (0..size).filter(|&id| ranks[id].is_running()).collect();
            return Err(format!("ranks {left:?} hang from {} ns to {at} ns", idle.0));
        }
        let faults = &mut shared.faults;
        let next = (0..faults.len()).min_by_key(|&index| faults[index].0);
        if let Some(index) = next.filter(|&index| faults[index].0 <= at) {
            let (at, fault) = faults.remove(index);
            state.time.now = at;
            drop(state);
            if let Fault::Pause(time) = fault {
                pauses.push((at, time));
            }
            strike(fault, &mut ranks, &mut shared);
            continue;
        }
        state.time.now = at;
        state.time.note(2 * id as u64 + u64::from(is_control));
        drop(state);
        if is_control {
            ranks[id].run_control(&mut shared);
        } else {
            ranks[id].run_callers(&mut shared);
        }
        if shared.gathered == size {
            // The pause lets the last acknowledgements land.
            (together_at, shared.gathered) = (shared.now() + MS, 0);
            ranks.iter_mut().for_each(|rank| rank.rouse(together_at));
        } else if std::mem::take(&mut shared.call_ended) && shared.gathered == 0 {
            ranks.iter_mut().for_each(|rank| rank.rouse(at));
        }
    }
    let lives = ranks.into_iter().map(|rank| rank.life).collect();
    if let Some(problem) = shared.problem.or(net.lock().breach.take()) {
        return Err(problem);
    }
    Ok(History {
        lives,
        net,
        rounded: shared.rounded,
        still_since: shared.still_since,
        pauses,
        together_at,
    })
}
