//! Makes inputs, and runs every implementation on them.

use boltmesh_reduce::{DType, Implementation, Op};

use crate::oracle;

/// Bytes on each side of a buffer that no kernel may change.
const MARGIN_BYTES: usize = 64;
const MARGIN: u8 = 0xa5;

/// Where the buffers lie.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// The output's distance from a 64-byte boundary. Each input is at another.
    pub skew_bytes: usize,
    /// The input that is also the output.
    pub in_place: Option<usize>,
}

pub fn every_kernel() -> impl Iterator<Item = (DType, Op)> {
    DType::ALL
        .iter()
        .flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op)))
}

pub fn check(dtype: DType, op: Op, inputs: &[Vec<u8>], layout: Layout) {
    expect(
        dtype,
        op,
        inputs,
        layout,
        &oracle::reduce(dtype, op, inputs),
    );
}

/// Asserts that every implementation gives `expected`, and changes nothing else.
pub fn expect(dtype: DType, op: Op, inputs: &[Vec<u8>], layout: Layout, expected: &[u8]) {
    let (bytes, size) = (expected.len(), dtype.size_bytes());
    let stale = vec![0x5a; bytes];
    for implementation in Implementation::available() {
        let mut out = Buffer::new(
            layout.in_place.map_or(&stale, |i| &inputs[i]),
            layout.skew_bytes,
        );
        let mut buffers: Vec<Buffer> = (inputs.iter().zip(2..))
            .map(|(input, i)| Buffer::new(input, layout.skew_bytes * (2 * i - 1)))
            .collect();
        let out_pointer = out.pointer();
        let mut pointers: Vec<*const u8> = buffers
            .iter_mut()
            .map(|b| b.pointer().cast_const())
            .collect();
        if let Some(index) = layout.in_place {
            pointers[index] = out_pointer;
        }
        // SAFETY: every buffer holds `bytes` bytes, and only the output itself is shared.
        unsafe { implementation.kernel(dtype, op)(out_pointer, &pointers, bytes) };

        let got = out.contents();
        if got != expected {
            let at = got.iter().zip(expected).position(|(a, b)| a != b).unwrap() / size * size;
            let column: Vec<&[u8]> = inputs.iter().map(|input| &input[at..at + size]).collect();
            panic!(
                "{} {dtype} {op}, byte {at} of {bytes}, {layout:?}: {column:02x?} gave {:02x?}, not {:02x?}",
                implementation.name(),
                &got[at..at + size],
                &expected[at..at + size],
            );
        }
        for (buffer, input) in buffers.iter().zip(inputs) {
            assert!(buffer.contents() == input, "an input changed");
        }
    }
}

struct Buffer {
    memory: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    fn new(contents: &[u8], skew_bytes: usize) -> Self {
        let mut memory = vec![MARGIN; contents.len() + 2 * MARGIN_BYTES + 64];
        let start = MARGIN_BYTES + skew_bytes.wrapping_sub(memory.as_ptr().addr()) % 64;
        let end = start + contents.len();
        memory[start..end].copy_from_slice(contents);
        Self { memory, start, end }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    fn contents(&self) -> &[u8] {
        let margin = [MARGIN; MARGIN_BYTES];
        assert!(
            self.memory[..self.start].ends_with(&margin),
            "wrote before a buffer"
        );
        assert!(
            self.memory[self.end..].starts_with(&margin),
            "wrote after a buffer"
        );
        &self.memory[self.start..self.end]
    }
}

pub fn pack(dtype: DType, elements: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for element in elements {
        bytes.extend(&element.to_le_bytes()[..dtype.size_bytes()]);
    }
    bytes
}

/// The bits of the exponent and of the fraction, for a real float type.
fn float_fields(dtype: DType) -> Option<(u32, u32)> {
    match dtype {
        DType::F16 => Some((5, 10)),
        DType::BF16 => Some((8, 7)),
        DType::F32 => Some((8, 23)),
        DType::F64 => Some((11, 52)),
        _ => None,
    }
}

/// The values at which arithmetic changes its ways, with both signs.
pub fn special_values(dtype: DType) -> Vec<u64> {
    if dtype == DType::Complex64 {
        let parts = [
            0.0,
            -0.0,
            1.0,
            -1.0,
            f32::INFINITY,
            f32::NEG_INFINITY,
            -f32::NAN,
        ]
        .map(|x| u64::from(x.to_bits()));
        return parts
            .iter()
            .flat_map(|re| parts.map(|im| re | im << 32))
            .collect();
    }
    let sign = 1 << (8 * dtype.size_bytes() - 1);
    let magnitudes = match float_fields(dtype) {
        None => vec![0, 1, 2, sign / 2, sign - 2, sign - 1],
        Some((exponent, fraction)) => {
            let normal = 1 << fraction;
            let (infinity, one) = (sign - normal, ((1 << (exponent - 1)) - 1) * normal);
            // Added to a value, half of its last place makes a tie.
            let half_ulp = |of: u64| of - u64::from(fraction + 1) * normal;
            let finite = [
                0,
                1,
                normal - 1,
                normal,
                one - 1,
                one,
                one + 1,
                infinity - 1,
            ];
            let ties = [
                half_ulp(one),
                half_ulp(one) + 1,
                half_ulp(infinity - normal),
                half_ulp(infinity - normal) - 1,
            ];
            let beyond = [infinity, infinity + 1, infinity + normal / 2, sign - 1];
            [&finite[..], &ties, &beyond].concat()
        }
    };
    magnitudes.iter().flat_map(|x| [*x, x | sign]).collect()
}

/// `count` inputs whose elements make every combination of special values.
pub fn combinations(dtype: DType, count: u32) -> Vec<Vec<u8>> {
    let values = special_values(dtype);
    let base = values.len();
    let digits = |place| (0..base.pow(count)).map(move |index| index / base.pow(place) % base);
    (0..count)
        .map(|place| pack(dtype, digits(place).map(|digit| values[digit])))
        .collect()
}

/// A seeded source of inputs (SplitMix64).
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }

    /// Mostly floats of like size, whose sum depends on the order; now and then a special value.
    pub fn inputs(&mut self, dtype: DType, count: usize, elements: usize) -> Vec<Vec<u8>> {
        let special = special_values(dtype);
        let mut element = || match self.bits() as usize % (8 * count) {
            0 => special[self.bits() as usize % special.len()],
            1 => self.bits(),
            _ => self.ordinary(dtype, count),
        };
        (0..count)
            .map(|_| pack(dtype, (0..elements).map(|_| element())))
            .collect()
    }

    fn ordinary(&mut self, dtype: DType, count: usize) -> u64 {
        match (dtype, float_fields(dtype)) {
            (DType::Bool, _) if self.bits().is_multiple_of(count as u64 + 1) => 0,
            (DType::Complex64, _) => {
                self.ordinary(DType::F32, count) << 32 | self.ordinary(DType::F32, count)
            }
            (_, Some((exponent, fraction))) => {
                let scale = (1 << (exponent - 1)) - self.bits() % 12;
                self.bits() & !(((1 << exponent) - 1) << fraction) | scale << fraction
            }
            _ => self.bits(),
        }
    }
}
