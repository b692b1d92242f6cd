//! One call, with inputs from a seed, checked bit for bit against the scalar oracle.

#[path = "../../../../core/reduce/tests/kernels/oracle.rs"]
mod oracle;

use boltmesh::{DType, Group, Op, Operation, Result, bf16, f16};
use fastrand::Rng;

/// Inputs repeat after this many elements, which keeps the oracle's work small. It is prime, so a
/// frame or a segment in the wrong place still shows.
const PERIOD: usize = 251;
/// The largest part whose sum is in rank order on any graph.
const RANK_ORDER_BYTES: usize = 32 << 10;
const MARGIN_BYTES: usize = 64;
const UNTOUCHED: u8 = 0xa5;

/// Every collective that moves data.
pub fn collectives(op: Op, root: usize) -> [Operation; 8] {
    [
        Operation::AllReduce(op),
        Operation::ReduceScatter(op),
        Operation::Reduce { op, root },
        Operation::AllGather,
        Operation::Broadcast { root },
        Operation::Gather { root },
        Operation::Scatter { root },
        Operation::AllToAll,
    ]
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub operation: Operation,
    pub dtype: DType,
    pub count: usize,
    pub seed: u64,
    /// On a sparse graph large sums may round on the way, so they get values that add exactly.
    pub sparse: bool,
}

impl Case {
    pub fn new(operation: Operation, dtype: DType, bytes: usize, seed: u64) -> Self {
        let count = bytes.div_ceil(dtype.size_bytes());
        Self {
            operation,
            dtype,
            count,
            seed,
            sparse: false,
        }
    }

    /// An all-reduce whose result depends on the order of its additions.
    pub fn sum(bytes: usize, seed: u64) -> Self {
        Self::new(Operation::AllReduce(Op::Sum), DType::BF16, bytes, seed)
    }

    pub fn sparse(self, sparse: bool) -> Self {
        Self { sparse, ..self }
    }

    fn part_bytes(&self) -> usize {
        self.count * self.dtype.size_bytes()
    }

    /// One period of a rank's input.
    fn pattern(&self, rank: usize) -> Vec<u8> {
        let mut random = Rng::with_seed(Rng::with_seed(self.seed).u64(..) ^ (rank as u64) << 32);
        let exact = self.sparse && self.part_bytes() > RANK_ORDER_BYTES;
        let mut bytes = Vec::new();
        for _ in 0..PERIOD {
            let bits = element(self.dtype, exact, &mut random);
            bytes.extend(&bits.to_le_bytes()[..self.dtype.size_bytes()]);
        }
        bytes
    }

    /// `parts` parts of a repeating pattern, from part `first` on.
    fn cut(&self, pattern: &[u8], first: usize, parts: usize) -> Vec<u8> {
        let (start, bytes) = (first * self.part_bytes(), parts * self.part_bytes());
        let mut pattern = pattern.to_vec();
        let start = start % pattern.len();
        pattern.rotate_left(start);
        let mut repeated = pattern.repeat(bytes.div_ceil(pattern.len()));
        repeated.truncate(bytes);
        repeated
    }

    fn input(&self, rank: usize, size: usize) -> Vec<u8> {
        let parts = match self.operation {
            Operation::Broadcast { root } | Operation::Scatter { root } if rank != root => 0,
            Operation::Recv { .. } => 0,
            Operation::ReduceScatter(_) | Operation::Scatter { .. } | Operation::AllToAll => size,
            _ => 1,
        };
        self.cut(&self.pattern(rank), 0, parts)
    }

    fn expected(&self, rank: usize, size: usize) -> Vec<u8> {
        let part = |from, index| self.cut(&self.pattern(from), index, 1);
        let of_all = |index| {
            (0..size)
                .map(|from| part(from, index))
                .collect::<Vec<_>>()
                .concat()
        };
        let reduced = |op, index| {
            let patterns: Vec<_> = (0..size).map(|from| self.pattern(from)).collect();
            self.cut(&oracle::reduce(self.dtype, op, &patterns), index, 1)
        };
        match self.operation {
            Operation::Reduce { root, .. } | Operation::Gather { root } if rank != root => vec![],
            Operation::AllReduce(op) | Operation::Reduce { op, .. } => reduced(op, 0),
            Operation::ReduceScatter(op) => reduced(op, rank),
            Operation::AllGather | Operation::Gather { .. } => of_all(0),
            Operation::AllToAll => of_all(rank),
            Operation::Broadcast { root: from } | Operation::Recv { from } => part(from, 0),
            Operation::Scatter { root } => part(root, rank),
            _ => vec![],
        }
    }

    /// Where this rank's input and output start. Each rank chooses for itself.
    fn places(&self, rank: usize, input_bytes: usize, output_bytes: usize) -> (usize, usize) {
        let mut random = Rng::with_seed(!self.seed ^ (rank as u64) << 40);
        let odd = random.usize(..16);
        let start = MARGIN_BYTES + random.choice([0, odd]).unwrap();
        let own = start + rank * self.part_bytes();
        match (random.usize(..6), self.operation) {
            (0 | 1, Operation::AllGather | Operation::Gather { .. }) => (own, start),
            (0 | 1, Operation::ReduceScatter(_) | Operation::Scatter { .. }) => (start, own),
            (0 | 1, _) => (start, start),
            (2, _) => (start, start + random.usize(..=input_bytes)),
            (3, _) => (start + random.usize(..=output_bytes), start),
            _ => (
                start,
                start + input_bytes + MARGIN_BYTES + random.usize(..16),
            ),
        }
    }

    /// Makes the call. Its output must be the oracle's, and no other byte may change.
    pub fn check(&self, group: &Group) -> Result<()> {
        let mut memory = self.lay_out(group);
        let (input, output) = memory.buffers();
        // SAFETY: both buffers lie within `memory`.
        unsafe { group.call(self.operation, self.dtype, self.count, input, output) }?;
        memory.verify(self, group);
        Ok(())
    }

    /// Starts the call, and returns what waits for it and does the rest of [`Self::check`].
    pub fn start(self, group: &Group) -> Result<impl FnOnce() -> Result<()>> {
        let mut memory = self.lay_out(group);
        let (input, output) = memory.buffers();
        // SAFETY: both buffers lie within `memory`, which a tuple drops after the call.
        let call =
            unsafe { group.start_call(self.operation, self.dtype, self.count, input, output) }?;
        let both = Box::new((call, memory));
        Ok(move || {
            let (call, memory) = *both;
            call.wait().map(|()| memory.verify(&self, group))
        })
    }

    fn lay_out(&self, group: &Group) -> Memory {
        let (rank, size) = (group.rank(), group.size());
        let (input, output) = (self.input(rank, size), self.expected(rank, size));
        let (from, to) = self.places(rank, input.len(), output.len());
        let end = (from + input.len()).max(to + output.len());
        let mut bytes = vec![UNTOUCHED; end + MARGIN_BYTES];
        bytes[from..][..input.len()].copy_from_slice(&input);
        let mut expected = bytes.clone();
        expected[to..][..output.len()].copy_from_slice(&output);
        Memory {
            bytes,
            expected,
            from,
            to,
        }
    }
}

/// Holds a call's input at `from`, and gets its output at `to`.
struct Memory {
    bytes: Vec<u8>,
    expected: Vec<u8>,
    from: usize,
    to: usize,
}

impl Memory {
    fn buffers(&mut self) -> (*const u8, *mut u8) {
        let start = self.bytes.as_mut_ptr();
        (start.wrapping_add(self.from), start.wrapping_add(self.to))
    }

    fn verify(&self, case: &Case, group: &Group) {
        let Self {
            bytes,
            expected,
            from,
            to,
        } = self;
        if bytes != expected {
            let at = bytes
                .iter()
                .zip(expected)
                .position(|(a, b)| a != b)
                .unwrap();
            let (got, wanted) = (&bytes[at..], &expected[at..]);
            panic!(
                "{case:?} on {group:?}, from {from} to {to}: at {at} is {:02x?}, not {:02x?}",
                &got[..got.len().min(8)],
                &wanted[..wanted.len().min(8)],
            );
        }
    }
}

/// Floats are mostly of like size, so that the order of additions shows in a sum's last bits.
fn element(dtype: DType, exact: bool, random: &mut Rng) -> u64 {
    const SPECIAL: [f64; 6] = [
        0.0,
        -0.0,
        f64::INFINITY,
        f64::NEG_INFINITY,
        -f64::NAN,
        1e-40,
    ];
    let mut float = || match random.usize(..64) {
        _ if exact => random.usize(..15) as f64 - 7.0,
        0 => random.choice(SPECIAL).unwrap(),
        _ => random.i64(..) as f64 / (1_u64 << (48 + random.usize(..16))) as f64,
    };
    let single = |value: f64| u64::from((value as f32).to_bits());
    match dtype {
        DType::F16 => f16::from_f64(float()).to_bits().into(),
        DType::BF16 => bf16::from_f64(float()).to_bits().into(),
        DType::F32 => single(float()),
        DType::F64 => float().to_bits(),
        DType::Complex64 => single(float()) | single(float()) << 32,
        DType::Bool => random.u64(..) & 1,
        _ => random.u64(..),
    }
}

/// A hash of a sum whose last bits depend on how it was added up.
pub fn fingerprint(group: &Group, bytes: usize) -> Result<u32> {
    let case = Case::sum(bytes, 0);
    let mut data = case.input(group.rank(), group.size());
    let start = data.as_mut_ptr();
    // SAFETY: the buffer holds that many elements.
    unsafe { group.call(case.operation, case.dtype, case.count, start, start) }?;
    Ok(crc32fast::hash(&data))
}

/// Every rank sends `bytes` to the rank that is `step` ahead, and receives from the one behind.
pub fn pass_on(group: &Group, step: usize, bytes: usize, seed: u64) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let (to, from) = ((rank + step) % size, (rank + size - step % size) % size);
    let check = |operation| Case::new(operation, DType::U8, bytes, seed).check(group);
    // A long send waits for its receive.
    std::thread::scope(|scope| {
        let sender = scope.spawn(|| check(Operation::Send { to }));
        check(Operation::Recv { from })?;
        sender.join().unwrap()
    })
}
