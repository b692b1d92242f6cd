//! Rounding, NaN, zeros and the other corners of each type.

use boltmesh_reduce::{DType, Op};

use crate::harness::{
    Layout, Random, check, combinations, every_kernel, expect, pack, special_values,
};

/// Results worked out without the oracle: type, operation, inputs, result.
#[rustfmt::skip]
const KNOWN: &[(DType, Op, &[u64], u64)] = &[
    (DType::Bool, Op::Sum, &[0x80, 0x80], 1),
    (DType::Bool, Op::Min, &[1, 2], 1),
    (DType::Bool, Op::Min, &[1, 0], 0),
    (DType::U8, Op::Sum, &[200, 100], 44),
    (DType::I64, Op::Max, &[1 << 63, 1], 1),
    (DType::U64, Op::Max, &[1 << 63, 1], 1 << 63),
    // 2048 + 1 + 1 and 256 + 1 + 1 lose both ones if each step is rounded.
    (DType::F16, Op::Sum, &[0x6800, 0x3c00, 0x3c00], 0x6801),
    (DType::BF16, Op::Sum, &[0x4380, 0x3f80, 0x3f80], 0x4381),
    // Ties go to even, in both directions.
    (DType::BF16, Op::Sum, &[0x4380, 0x3f80], 0x4380),
    (DType::BF16, Op::Sum, &[0x4381, 0x3f80], 0x4382),
    // A partial sum may exceed the greatest f16.
    (DType::F16, Op::Sum, &[0x7bff, 0x7bff, 0xfbff], 0x7bff),
    (DType::F16, Op::Sum, &[1, 2], 3),
    (DType::BF16, Op::Sum, &[1, 2], 3),
    (DType::BF16, Op::Sum, &[0x8000, 0x8000], 0x8000),
    // Order matters: 2^24 + 1 - 2^24 is 0, and 2^24 - 2^24 + 1 is 1.
    (DType::F32, Op::Sum, &[0x4b80_0000, 0x3f80_0000, 0xcb80_0000], 0),
    (DType::F32, Op::Sum, &[0x4b80_0000, 0xcb80_0000, 0x3f80_0000], 0x3f80_0000),
    (DType::F32, Op::Sum, &[0x7f80_0000, 0xff80_0000], 0x7fc0_0000),
    (DType::F32, Op::Max, &[0, 0x8000_0000], 0),
    (DType::F32, Op::Min, &[0, 0x8000_0000], 0x8000_0000),
    (DType::F16, Op::Max, &[0x3c00, 0xfe01], 0x7e00),
    // The imaginary part is the upper half. 2 > 1 + 5i, and -0 + 2i > +0 + i.
    (DType::Complex64, Op::Max, &[0x4000_0000, 0x40a0_0000_3f80_0000], 0x4000_0000),
    (DType::Complex64, Op::Max, &[0x3f80_0000_0000_0000, 0x4000_0000_8000_0000], 0x4000_0000_8000_0000),
    (DType::Complex64, Op::Min, &[0, 0xffc0_0001_3f80_0000], 0x7fc0_0000_7fc0_0000),
];

#[test]
fn known_results() {
    for &(dtype, op, values, result) in KNOWN {
        for elements in [1, 200] {
            let repeat = |&value: &u64| pack(dtype, vec![value; elements]);
            let inputs: Vec<_> = values.iter().map(repeat).collect();
            expect(dtype, op, &inputs, Layout::default(), &repeat(&result));
        }
    }
}

#[test]
fn every_combination_of_special_values() {
    for (dtype, op) in every_kernel() {
        for count in 1..=3 {
            check(dtype, op, &combinations(dtype, count), Layout::default());
        }
    }
}

/// Arm's BF16 sum has a loop of its own for four.
#[test]
#[cfg(target_arch = "aarch64")]
fn every_combination_of_four_special_values_in_a_bf16_sum() {
    let inputs = combinations(DType::BF16, 4);
    check(DType::BF16, Op::Sum, &inputs, Layout::default());
}

#[test]
fn every_half_alone_and_with_others() {
    let mut random = Random(5);
    for (dtype, op) in every_kernel().filter(|(dtype, _)| matches!(dtype, DType::F16 | DType::BF16))
    {
        let all = pack(dtype, 0..=0xffff);
        check(dtype, op, std::slice::from_ref(&all), Layout::default());
        for value in special_values(dtype) {
            check(
                dtype,
                op,
                &[all.clone(), pack(dtype, vec![value; 0x10000])],
                Layout::default(),
            );
        }
        // Partners of like size make sums that round, cancel and tie.
        for count in [2, 2, 3, 4] {
            let mut inputs = vec![all.clone()];
            inputs.resize_with(count, || {
                pack(dtype, (0..=0xffff).map(|x| x ^ random.bits() & 0x8fff))
            });
            check(dtype, op, &inputs, Layout::default());
        }
    }
}
