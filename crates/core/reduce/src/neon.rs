//! Kernels for 64-bit Arm CPUs with NEON and half-precision arithmetic, as all of Apple's have.

use std::arch::aarch64::*;

use crate::driver::Reducer;
use crate::portable::{self, BF16_NAN, F16_NAN, F32_NAN, F64_NAN};
use crate::vector::{self, BF16_INFINITY, reducer};
use crate::{DType, Kernel, Op};

/// Vectors of each input a turn. Eight make one of Apple's 128-byte cache lines, and give each of
/// its four SIMD pipes two or more independent chains of additions.
pub(crate) const UNROLL: usize = 8;

/// The kernels for `dtype`, indexed by operation.
pub(crate) const fn kernels(dtype: DType) -> [Kernel; 3] {
    const fn of<Sum: Reducer, Max: Reducer, Min: Reducer>() -> [Kernel; 3] {
        [run::<Sum>, run::<Max>, run::<Min>]
    }
    match dtype {
        DType::Bool => of::<Or, Or, And>(),
        DType::I8 => of::<Sum8, MaxI8, MinI8>(),
        DType::I16 => of::<Sum16, MaxI16, MinI16>(),
        DType::I32 => of::<Sum32, MaxI32, MinI32>(),
        DType::I64 => of::<Sum64, Extreme64<0>, Extreme64<-1>>(),
        DType::U8 => of::<Sum8, MaxU8, MinU8>(),
        DType::U16 => of::<Sum16, MaxU16, MinU16>(),
        DType::U32 => of::<Sum32, MaxU32, MinU32>(),
        DType::U64 => of::<Sum64, Extreme64<{ i64::MIN }>, Extreme64<{ i64::MAX }>>(),
        DType::F16 => [sum_f16, run::<MaxF16>, run::<MinF16>],
        DType::BF16 => of::<SumBF16, ExtremeBF16<0>, ExtremeBF16<0x8000>>(),
        DType::F32 => of::<SumF32, MaxF32, MinF32>(),
        DType::F64 => of::<SumF64, MaxF64, MinF64>(),
        DType::Complex64 => {
            let mut kernels = portable::kernels(dtype);
            kernels[Op::Sum as usize] = run::<SumF32>;
            kernels
        }
    }
}

#[target_feature(enable = "neon,fp16")]
pub(crate) unsafe fn run<R: Reducer>(out: *mut u8, inputs: &[*const u8], bytes: usize) {
    // SAFETY: the caller keeps `Kernel`'s contract, and these kernels are handed out only once
    // `fp16`, which implies NEON, has been detected.
    unsafe { vector::reduce::<R, UNROLL>(out, inputs, bytes) }
}

/// Two inputs need no widening. An `f32` has at least twice the precision of an `f16` and two bits
/// more, so one addition gives the same bits whether or not it is rounded to `f32` on the way.
unsafe fn sum_f16(out: *mut u8, inputs: &[*const u8], bytes: usize) {
    let kernel: Kernel = if inputs.len() == 2 {
        run::<SumTwoF16>
    } else {
        run::<SumF16>
    };
    // SAFETY: as in `run`.
    unsafe { kernel(out, inputs, bytes) }
}

reducer!(Or: uint8x16_t, vorrq_u8, zero_or_one);
reducer!(And: uint8x16_t, vminq_u8, zero_or_one);
reducer!(Sum8: uint8x16_t, vaddq_u8);
reducer!(Sum16: uint16x8_t, vaddq_u16);
reducer!(Sum32: uint32x4_t, vaddq_u32);
reducer!(Sum64: uint64x2_t, vaddq_u64);
reducer!(MaxI8: int8x16_t, vmaxq_s8);
reducer!(MaxI16: int16x8_t, vmaxq_s16);
reducer!(MaxI32: int32x4_t, vmaxq_s32);
reducer!(MaxU8: uint8x16_t, vmaxq_u8);
reducer!(MaxU16: uint16x8_t, vmaxq_u16);
reducer!(MaxU32: uint32x4_t, vmaxq_u32);
reducer!(MinI8: int8x16_t, vminq_s8);
reducer!(MinI16: int16x8_t, vminq_s16);
reducer!(MinI32: int32x4_t, vminq_s32);
reducer!(MinU8: uint8x16_t, vminq_u8);
reducer!(MinU16: uint16x8_t, vminq_u16);
reducer!(MinU32: uint32x4_t, vminq_u32);
reducer!(SumTwoF16: float16x8_t, vaddq_f16, canonical_f16);
reducer!(SumF32: float32x4_t, vaddq_f32, canonical_f32);
reducer!(SumF64: float64x2_t, vaddq_f64, canonical_f64);
// FMAX and FMIN keep a NaN and put +0 above -0 by themselves.
reducer!(MaxF16: float16x8_t, vmaxq_f16, canonical_f16);
reducer!(MaxF32: float32x4_t, vmaxq_f32, canonical_f32);
reducer!(MaxF64: float64x2_t, vmaxq_f64, canonical_f64);
reducer!(MinF16: float16x8_t, vminq_f16, canonical_f16);
reducer!(MinF32: float32x4_t, vminq_f32, canonical_f32);
reducer!(MinF64: float64x2_t, vminq_f64, canonical_f64);

reducer! {
    /// The signed maximum of the inputs XOR `FLIP`. Flipping the top bit makes the order unsigned,
    /// and flipping every bit reverses it.
    Extreme64<FLIP: i64>: int64x2_t => int64x2_t,
    |input| veorq_s64(input, vdupq_n_s64(FLIP)),
    |acc, input| {
        let next = Self::first(input);
        vbslq_s64(vcgtq_s64(next, acc), next, acc)
    },
    |acc| Self::first(acc),
}

reducer! {
    /// The maximum of the inputs XOR `FLIP`, in 16-bit integers; flipping the sign gives the minimum.
    ///
    /// `high`, the signed maximum of the bits, is the answer if any input is positive, and shows a
    /// positive NaN. `low` is the signed minimum after subtracting the bits of infinity, and one
    /// more. That brings negative NaNs to the very bottom, and orders negative numbers by magnitude.
    ExtremeBF16<FLIP: u16>: int16x8_t => (int16x8_t, int16x8_t),
    |input| {
        let bits = veorq_s16(input, splat(FLIP));
        (bits, vaddq_s16(bits, splat(!BF16_INFINITY)))
    },
    |(high, low), input| {
        let next = Self::first(input);
        (vmaxq_s16(high, next.0), vminq_s16(low, next.1))
    },
    |(high, low)| {
        let max = vbslq_s16(vcltzq_s16(high), vsubq_s16(low, splat(!BF16_INFINITY)), high);
        let nan = vorrq_u16(
            vcgtq_s16(high, splat(BF16_INFINITY)),
            vcltq_s16(low, splat(!BF16_INFINITY)),
        );
        vbslq_s16(nan, splat(BF16_NAN), veorq_s16(max, splat(FLIP)))
    },
}

reducer! {
    SumF16: float16x8_t => (float32x4_t, float32x4_t),
    |input| (vcvt_f32_f16(vget_low_f16(input)), vcvt_high_f32_f16(input)),
    |acc, input| add_both(acc, Self::first(input)),
    |(low, high)| canonical_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high)),
}

reducer! {
    /// Even and odd elements add apart, since each widens where it lies in one instruction.
    pub(crate) SumBF16: uint32x4_t => (float32x4_t, float32x4_t),
    |input| (
        vreinterpretq_f32_u32(vshlq_n_u32::<16>(input)),
        vreinterpretq_f32_u32(vandq_u32(input, vdupq_n_u32(!0xffff))),
    ),
    |acc, input| add_both(acc, Self::first(input)),
    |(even, odd)| {
        let (even, odd) = (vreinterpretq_u16_f32(even), vreinterpretq_u16_f32(odd));
        let (kept, dropped) = (vtrn2q_u16(even, odd), vtrn1q_u16(even, odd));
        // An odd `kept` pushes a tie over the half. A NaN never rounds up: it is an input's or the
        // default one, so its dropped bits are zero.
        let dropped = vorrq_u16(dropped, vandq_u16(kept, vdupq_n_u16(1)));
        let rounded = vsubq_u16(kept, vcgtq_u16(dropped, vdupq_n_u16(0x8000)));
        let nan = vcgtq_u16(vandq_u16(kept, vdupq_n_u16(0x7fff)), vdupq_n_u16(BF16_INFINITY));
        vreinterpretq_u32_u16(vbslq_u16(nan, vdupq_n_u16(BF16_NAN), rounded))
    },
}

#[inline]
#[target_feature(enable = "neon")]
fn splat(bits: u16) -> int16x8_t {
    vdupq_n_s16(bits.cast_signed())
}

#[inline]
#[target_feature(enable = "neon")]
fn add_both(
    a: (float32x4_t, float32x4_t),
    b: (float32x4_t, float32x4_t),
) -> (float32x4_t, float32x4_t) {
    (vaddq_f32(a.0, b.0), vaddq_f32(a.1, b.1))
}

#[inline]
#[target_feature(enable = "neon")]
fn zero_or_one(bytes: uint8x16_t) -> uint8x16_t {
    vminq_u8(bytes, vdupq_n_u8(1))
}

#[inline]
#[target_feature(enable = "neon,fp16")]
fn canonical_f16(values: float16x8_t) -> float16x8_t {
    let bits = vreinterpretq_u16_f16(values);
    vreinterpretq_f16_u16(vbslq_u16(
        vceqq_f16(values, values),
        bits,
        vdupq_n_u16(F16_NAN),
    ))
}

#[inline]
#[target_feature(enable = "neon")]
fn canonical_f32(values: float32x4_t) -> float32x4_t {
    vbslq_f32(
        vceqq_f32(values, values),
        values,
        vreinterpretq_f32_u32(vdupq_n_u32(F32_NAN)),
    )
}

#[inline]
#[target_feature(enable = "neon")]
fn canonical_f64(values: float64x2_t) -> float64x2_t {
    vbslq_f64(
        vceqq_f64(values, values),
        values,
        vreinterpretq_f64_u64(vdupq_n_u64(F64_NAN)),
    )
}
