//! Tells which of our reductions a callback is, by comparing the two on chosen values.
//!
//! MLX sends f16 and bf16 alike as pairs of bytes, and only its callback knows which they are.
//! Look-alikes are many: a sum that truncates, saturates or flushes subnormals, the max of the
//! bits as integers, a max that ignores NaN. So a callback first has to match on a few ordinary
//! values, and then on every special value against every other, and on every 16-bit pattern.

use boltmesh::{DType, Op, bf16, f16};

/// The reductions that MLX passes as callbacks.
pub(crate) const KNOWN: [(DType, Op); 8] = [
    (DType::F16, Op::Sum),
    (DType::BF16, Op::Sum),
    (DType::F16, Op::Max),
    (DType::BF16, Op::Max),
    (DType::F16, Op::Min),
    (DType::BF16, Op::Min),
    (DType::Complex64, Op::Max),
    (DType::Complex64, Op::Min),
];

#[derive(Debug, PartialEq)]
pub(crate) enum Identity {
    /// It is this entry of [`KNOWN`].
    Known(usize),
    /// It matches this reduction on ordinary values only.
    Close(DType, Op),
    Unknown,
}

/// Sets `right[i]` to `left[i] op right[i]`, for `count` items.
type Combine<'a> = &'a dyn Fn(*mut u8, *mut u8, usize);

/// An item's bits. A complex number has its real part in the lower half.
type Bits = u64;

/// Identifies a callback on items of 2 or 8 bytes.
pub(crate) fn identify(size_bytes: usize, callback: Combine<'_>) -> Identity {
    let mut identity = Identity::Unknown;
    for (index, (dtype, op)) in KNOWN.into_iter().enumerate() {
        if dtype.size_bytes() != size_bytes || !agrees(dtype, op, callback, &ordinary(dtype)) {
            continue;
        }
        if agrees(dtype, op, callback, &searching(dtype)) {
            return Identity::Known(index);
        }
        if identity == Identity::Unknown {
            identity = Identity::Close(dtype, op);
        }
    }
    identity
}

fn agrees(dtype: DType, op: Op, callback: Combine<'_>, pairs: &[(Bits, Bits)]) -> bool {
    let kernel = boltmesh_reduce::kernel(dtype, op);
    // SAFETY: `apply` passes two separate buffers of `count` items, and the output is one of them.
    let reference = |left: *mut u8, right: *mut u8, count: usize| unsafe {
        kernel(right, &[left, right], count * dtype.size_bytes());
    };
    let swapped: Vec<_> = pairs.iter().map(|&(a, b)| (b, a)).collect();
    let expected = apply(dtype, &reference, pairs);
    let (forward, backward) = (
        apply(dtype, callback, pairs),
        apply(dtype, callback, &swapped),
    );
    (0..pairs.len()).all(|i| allowed(dtype, op, pairs[i], expected[i], [forward[i], backward[i]]))
}

/// Whether `results`, the callback's for both orders of `(a, b)`, let `expected` stand for them.
///
/// Where `<` cannot decide, MLX's max and min keep whichever operand is on the right. MPI leaves
/// the order open, so it is enough that one order gives our answer.
fn allowed(dtype: DType, op: Op, (a, b): (Bits, Bits), expected: Bits, results: [Bits; 2]) -> bool {
    let is_nan = |bits| value(dtype, bits).iter().any(|part| part.is_nan());
    let is_ours = |&bits: &Bits| bits == expected || (is_nan(bits) && is_nan(expected));
    if results.iter().all(is_ours) {
        return true;
    }
    let ([a_re, a_im], [b_re, b_im]) = (value(dtype, a), value(dtype, b));
    let undecided = is_nan(expected) || (a_re, a_im) == (b_re, b_im);
    // `<` never looks at a NaN imaginary part when the real parts differ.
    let nan_unseen = is_nan(expected) && (a_re - b_re).abs() > 0.0;
    op != Op::Sum
        && undecided
        && results
            .iter()
            .all(|bits| is_ours(bits) || [a, b].contains(bits))
        && (nan_unseen || results.iter().any(is_ours))
}

fn apply(dtype: DType, combine: Combine<'_>, pairs: &[(Bits, Bits)]) -> Vec<Bits> {
    fn on<T: Into<Bits>>(combine: Combine<'_>, pairs: impl Iterator<Item = (T, T)>) -> Vec<Bits> {
        let (mut left, mut right): (Vec<T>, Vec<T>) = pairs.unzip();
        combine(
            left.as_mut_ptr().cast(),
            right.as_mut_ptr().cast(),
            right.len(),
        );
        right.into_iter().map(T::into).collect()
    }
    match dtype {
        DType::Complex64 => on(combine, pairs.iter().copied()),
        _ => on(combine, pairs.iter().map(|&(a, b)| (a as u16, b as u16))),
    }
}

/// The real and imaginary parts.
fn value(dtype: DType, bits: Bits) -> [f32; 2] {
    match dtype {
        DType::F16 => [f16::from_bits(bits as u16).to_f32(), 0.0],
        DType::BF16 => [bf16::from_bits(bits as u16).to_f32(), 0.0],
        _ => [bits as u32, (bits >> 32) as u32].map(f32::from_bits),
    }
}

fn complex(real: f32, imaginary: f32) -> Bits {
    Bits::from(real.to_bits()) | Bits::from(imaginary.to_bits()) << 32
}

/// Small numbers whose sums are exact, and on which no callback should trip.
fn ordinary(dtype: DType) -> Vec<(Bits, Bits)> {
    let encode = |number: f32| match dtype {
        DType::F16 => f16::from_f32(number).to_bits().into(),
        DType::BF16 => bf16::from_f32(number).to_bits().into(),
        _ => complex(number.trunc(), number),
    };
    square(&[1.0, 1.5, 5.0, -2.0, -7.0].map(encode))
}

fn searching(dtype: DType) -> Vec<(Bits, Bits)> {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    if dtype == DType::Complex64 {
        let parts = [
            0.0,
            1e-45,
            1.0,
            1.0 + f32::EPSILON,
            f32::MAX,
            f32::INFINITY,
            f32::NAN,
        ];
        let parts = parts.map(|part| [part, -part]).concat();
        let specials = parts
            .iter()
            .flat_map(|&re| parts.iter().map(move |&im| complex(re, im)));
        let mut pairs = square(&specials.collect::<Vec<_>>());
        for _ in 0..4096 {
            let (a, b) = (random(), random());
            let same_real_part = a ^ (b << 32);
            pairs.extend([(a, b), (a, same_real_part)]);
        }
        return pairs;
    }
    // Zero, the least subnormal, and each type's least normal, one, greatest, infinity and NaN.
    let specials = [
        0x0000, 0x0001, 0x0400, 0x3c00, 0x7bff, 0x7c00, 0x7e00, 0x0080, 0x3f80, 0x7f7f, 0x7f80,
        0x7fc0,
    ];
    let mut pairs = square(&specials.map(|bits| [bits, bits | 0x8000]).concat());
    for a in 0..=0xffff {
        // A partner of nearly the same size makes the sum round, or cancel.
        pairs.extend([(a, random() & 0xffff), (a, a ^ (random() & 0x85ff))]);
    }
    pairs
}

fn square(values: &[Bits]) -> Vec<(Bits, Bits)> {
    let row = |&a| values.iter().map(move |&b| (a, b));
    values.iter().flat_map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity<T: Copy>(op: impl Fn(T, T) -> T) -> Identity {
        identify(size_of::<T>(), &|left, right, count| {
            for i in 0..count {
                // SAFETY: both buffers hold `count` aligned items of this size.
                unsafe {
                    *right.cast::<T>().add(i) =
                        op(*left.cast::<T>().add(i), *right.cast::<T>().add(i))
                }
            }
        })
    }

    /// As C++ has them: the right operand stays unless the left one is strictly beyond it.
    fn max<T: PartialOrd>(left: T, right: T) -> T {
        if left > right { left } else { right }
    }

    fn min<T: PartialOrd>(left: T, right: T) -> T {
        if left < right { left } else { right }
    }

    #[test]
    fn mlx_callbacks_are_known() {
        let identities = [
            identity(|a: f16, b| a + b),
            identity(|a: bf16, b| a + b),
            identity(max::<f16>),
            identity(max::<bf16>),
            identity(min::<f16>),
            identity(min::<bf16>),
            identity(max::<[f32; 2]>),
            identity(min::<[f32; 2]>),
        ];
        assert_eq!(identities, std::array::from_fn(Identity::Known));
    }

    #[test]
    fn a_max_that_keeps_nan_is_known() {
        let keeping = |a: bf16, b| if a.is_nan() { a } else { max(a, b) };
        assert_eq!(identity(keeping), Identity::Known(3));
    }

    #[test]
    fn look_alikes_are_not_known() {
        let truncated = |a: bf16, b: bf16| ((a.to_f32() + b.to_f32()).to_bits() >> 16) as u16;
        let flushed = |sum: f16| {
            if sum.to_f32().abs() < 6e-5 {
                f16::ZERO
            } else {
                sum
            }
        };
        let magnitude = |[re, im]: [f32; 2]| re.hypot(im);
        let identities = [
            identity(|a, b| bf16::from_bits(truncated(a, b))),
            identity(|a: f16, b| flushed(a + b)),
            identity(|a: f16, b| min(f16::MAX, a + b)),
            identity(|a: f16, b| if a.is_nan() { b } else { a + b }),
            identity(|a: f16, b| if a.to_bits() == 0x1234 { a * b } else { a + b }),
            identity(|a: f16, b| f16::from_f32(a.to_f32().max(b.to_f32()))),
            identity(|a: bf16, b| bf16::from_f32(a.to_f32().min(b.to_f32()))),
            identity(|a: f16, b| a * b),
            identity(|a: u16, _| a),
            identity(u16::wrapping_add),
            identity(max::<u16>),
            identity(max::<i16>),
            identity(min::<i16>),
            identity(|a: [f32; 2], b| if a[0] > b[0] { a } else { b }),
            identity(|a: [f32; 2], b| [max(a[0], b[0]), max(a[1], b[1])]),
            identity(|a, b| if magnitude(a) > magnitude(b) { a } else { b }),
        ];
        for (case, identity) in identities.iter().enumerate() {
            assert!(
                !matches!(identity, Identity::Known(_)),
                "{case}: {identity:?}"
            );
        }
        assert_eq!(identities[0], Identity::Close(DType::BF16, Op::Sum));
        assert_eq!(identities[9], Identity::Unknown);
    }
}
