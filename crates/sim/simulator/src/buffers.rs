//! One rank's buffers for one call: filled before it, and checked after it.

use std::ops::Range;

use boltmesh_engine::{GroupRank, Kind, Request};
use boltmesh_reduce::Op;
use boltmesh_schedule::RANK_ORDER_BYTES;
use fastrand::Rng;

use crate::mix;
use crate::script::{Call, Script};
use crate::values::{PERIOD, element, is_float, reduce};

/// Fills all that is not input. Around the buffers it must stay.
const JUNK: u8 = 0xa5;
const GUARD_BYTES: usize = 64;

/// Where a part's contents come from.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// A member's input, and the part of it.
    Input(usize, usize),
    /// This part of all members' inputs, reduced.
    Reduced(usize),
}

pub(crate) struct Buffers {
    pub call: Call,
    seed: u64,
    size: usize,
    memory: Vec<u8>,
    input: Range<usize>,
    output: Range<usize>,
    inputs: Vec<Origin>,
    outputs: Vec<Origin>,
    part_bytes: Vec<u64>,
}

/// Whether the call is a sum whose last bits the contract leaves to the schedule.
pub(crate) fn may_round(script: &Script, call: &Call) -> bool {
    call.op == Some(Op::Sum)
        && is_float(call.dtype)
        && !call.whole
        && (call.count * call.dtype.size_bytes()) as u64 > RANK_ORDER_BYTES
        && !(script.graph.induced(&script.groups[call.group].members)).is_mesh()
}

/// The parts that member `own` of `size` reads and writes.
fn parts(call: &Call, own: usize, size: usize) -> (Vec<Origin>, Vec<Origin>) {
    use Origin::{Input, Reduced};
    let (root, one) = (call.peer, vec![Input(own, 0)]);
    let to_each = || (0..size).map(|to| Input(own, to)).collect();
    let from_each = |part| (0..size).map(|from| Input(from, part)).collect();
    let on_root = |parts| if own == root { parts } else { Vec::new() };
    match call.kind {
        Kind::AllReduce => (one, vec![Reduced(0)]),
        Kind::AllGather | Kind::Split | Kind::AllToAllSizes => (one, from_each(0)),
        Kind::ReduceScatter => (to_each(), vec![Reduced(own)]),
        Kind::Broadcast => (on_root(one), vec![Input(root, 0)]),
        Kind::Reduce => (one, on_root(vec![Reduced(0)])),
        Kind::Gather => (one, on_root(from_each(0))),
        Kind::Scatter => (on_root(to_each()), vec![Input(root, own)]),
        Kind::AllToAll | Kind::AllToAllV => (to_each(), from_each(own)),
        Kind::Barrier => (Vec::new(), Vec::new()),
        Kind::Send => (one, Vec::new()),
        Kind::Recv => (Vec::new(), vec![Input(call.peer, 0)]),
    }
}

/// The memory that member `own` of `size` needs for a call with equal parts, if not in place.
pub(crate) fn footprint_bytes(call: &Call, own: usize, size: usize) -> u128 {
    let (inputs, outputs) = parts(call, own, size);
    (inputs.len() + outputs.len()) as u128 * call.count as u128 * call.dtype.size_bytes() as u128
}

impl Buffers {
    pub fn new(script: &Script, call: Call, rank: usize) -> Self {
        let members = &script.groups[call.group].members;
        let own = members.iter().position(|&member| member == rank);
        let (own, size) = (own.expect("only members call"), members.len());
        let (inputs, outputs) = parts(&call, own, size);
        let seed = mix(script.seed, call.id as u64);
        let mut this = Self {
            call,
            seed,
            size,
            memory: Vec::new(),
            input: 0..0,
            output: 0..0,
            inputs,
            outputs,
            part_bytes: Vec::new(),
        };
        if call.kind == Kind::AllToAllV {
            let mut rng = Rng::with_seed(seed);
            let mut count = || [0, call.count, rng.usize(..=call.count)][rng.usize(..3)];
            let bytes = |_| (count() * call.dtype.size_bytes()) as u64;
            this.part_bytes = (0..size * size).map(bytes).collect();
        }
        let total = |parts: &[Origin]| parts.iter().map(|&part| this.len(part)).sum::<usize>();
        let (input_bytes, output_bytes) = (total(&this.inputs), total(&this.outputs));
        let own_part = own * call.count * call.dtype.size_bytes();
        let shares = call.in_place && input_bytes > 0 && output_bytes > 0;
        let (input, output) = match call.kind {
            Kind::AllGather | Kind::Gather if shares => (own_part, 0),
            Kind::ReduceScatter | Kind::Scatter if shares => (0, own_part),
            Kind::AllReduce | Kind::Reduce | Kind::Broadcast if shares => (0, 0),
            _ => (0, input_bytes + GUARD_BYTES),
        };
        let start = GUARD_BYTES + mix(seed, rank as u64) as usize % 16;
        this.input = start + input..start + input + input_bytes;
        this.output = start + output..start + output + output_bytes;
        let mut memory = vec![JUNK; this.input.end.max(this.output.end) + GUARD_BYTES];
        for (origin, range) in this.spread(&this.inputs, &this.input) {
            let (part, period) = (&mut memory[range], this.period(origin));
            part[..period.len()].copy_from_slice(&period);
            let mut done = period.len();
            while done < part.len() {
                let more = done.min(part.len() - done);
                part.copy_within(..more, done);
                done += more;
            }
        }
        this.memory = memory;
        this
    }

    pub fn request(&mut self) -> Request<'_> {
        let Call { kind, dtype, .. } = self.call;
        let base = self.memory.as_mut_ptr();
        Request {
            kind,
            op: self.call.op,
            dtype,
            peer: GroupRank(self.call.peer),
            count: match kind {
                Kind::AllToAllV => self.part_bytes.iter().sum::<u64>() / dtype.size_bytes() as u64,
                _ => self.call.count as u64,
            },
            input: base.wrapping_add(self.input.start),
            output: base.wrapping_add(self.output.start),
            part_bytes: &self.part_bytes,
        }
    }

    /// Checks a call that has succeeded. Where it [`may_round`], the output is not checked, and its
    /// hash is returned, to be compared with other ranks' and other runs'.
    pub fn verify(&self, script: &Script) -> Result<Option<u64>, &'static str> {
        let Self { input, output, .. } = self;
        let holds = |(origin, range): (Origin, Range<usize>)| {
            let (part, period) = (&self.memory[range], self.period(origin));
            part.starts_with(&period) && part[period.len()..] == part[..part.len() - period.len()]
        };
        let apart = |(_, part): &(_, Range<usize>)| !output.contains(&part.start);
        if !self.spread(&self.inputs, input).filter(apart).all(holds) {
            return Err("changed its input");
        }
        let edges = [input.start, input.end, output.start, output.end];
        let near = edges
            .into_iter()
            .flat_map(|at| at - GUARD_BYTES..at + GUARD_BYTES);
        let mut outside = near.filter(|at| !input.contains(at) && !output.contains(at));
        if outside.any(|at| self.memory[at] != JUNK) {
            return Err("wrote outside its output");
        }
        if may_round(script, &self.call) && !output.is_empty() {
            let (words, rest) = self.memory[output.clone()].as_chunks();
            let words = words.iter().map(|word| u64::from_le_bytes(*word));
            return Ok(Some(
                words
                    .chain(rest.iter().map(|&byte| byte.into()))
                    .fold(0, mix),
            ));
        }
        match self.spread(&self.outputs, output).all(holds) {
            true => Ok(None),
            false => Err("gave wrong bits"),
        }
    }

    fn len(&self, origin: Origin) -> usize {
        match (origin, self.call.kind) {
            (Origin::Input(from, to), Kind::AllToAllV) => {
                self.part_bytes[from * self.size + to] as usize
            }
            _ => self.call.count * self.call.dtype.size_bytes(),
        }
    }

    /// Lays parts side by side in a buffer.
    fn spread(
        &self,
        parts: &[Origin],
        buffer: &Range<usize>,
    ) -> impl Iterator<Item = (Origin, Range<usize>)> {
        parts.iter().scan(buffer.start, |at, &origin| {
            let start = std::mem::replace(at, *at + self.len(origin));
            Some((origin, start..*at))
        })
    }

    /// The bytes that a part repeats.
    fn period(&self, origin: Origin) -> Vec<u8> {
        let Call { dtype, whole, .. } = self.call;
        let width = dtype.size_bytes();
        let rng = |from: usize, part| Rng::with_seed(mix(self.seed, (from << 8 | part) as u64));
        let mut rngs: Vec<_> = match origin {
            Origin::Input(from, part) => vec![rng(from, part)],
            Origin::Reduced(part) => (0..self.size).map(|from| rng(from, part)).collect(),
        };
        let mut bytes = vec![0; self.len(origin).min(PERIOD * width)];
        let Some(op) = self.call.op else {
            rngs[0].fill(&mut bytes);
            return bytes;
        };
        let mut column = Vec::with_capacity(rngs.len());
        for place in bytes.chunks_exact_mut(width) {
            column.clear();
            column.extend(rngs.iter_mut().map(|rng| element(dtype, whole, rng)));
            let bits = match origin {
                Origin::Input(..) => column[0],
                Origin::Reduced(_) => reduce(dtype, op, &column),
            };
            place.copy_from_slice(&bits.to_le_bytes()[..width]);
        }
        bytes
    }
}
