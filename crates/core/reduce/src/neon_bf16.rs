//! The `bf16` sum for Arm CPUs that also have the BF16 instructions, as Apple's have from the M2 on.
//!
//! Rust has no intrinsics for them. BFDOT and BFMMLA are of no use here: they round to odd and flush
//! subnormals. BFMLALB, BFMLALT and BFCVTN keep to IEEE 754.

use std::arch::aarch64::*;
use std::arch::asm;

use crate::neon::{self, SumBF16, UNROLL};
use crate::portable::BF16_NAN;
use crate::vector::{self, BF16_INFINITY, reducer};
use crate::{DType, Kernel, Op};

const ONE: u16 = 0x3f80;
/// The bits of FPCR under which these instructions and the other kernels could give different
/// results: FZ, RMode, AH and FIZ. DN changes only which NaN it is, and every NaN is replaced.
const FPCR_NOT_IEEE: u64 = 1 << 24 | 0b11 << 22 | 0b11;
/// The bytes that interleave the lower and the upper four elements of a vector.
const INTERLEAVE: [u8; 16] = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];

/// The kernels for `dtype`, indexed by operation.
pub(crate) const fn kernels(dtype: DType) -> [Kernel; 3] {
    let mut kernels = neon::kernels(dtype);
    if let DType::BF16 = dtype {
        kernels[Op::Sum as usize] = sum;
    }
    kernels
}

#[target_feature(enable = "neon,fp16,bf16")]
unsafe fn sum(out: *mut u8, inputs: &[*const u8], bytes: usize) {
    let fpcr: u64;
    // SAFETY: any program may read FPCR. The caller keeps `Kernel`'s contract, and this kernel is
    // handed out only once `fp16` and `bf16` have been detected.
    unsafe {
        asm!("mrs {}, fpcr", out(reg) fpcr, options(nomem, nostack, preserves_flags));
        if fpcr & FPCR_NOT_IEEE != 0 {
            return neon::run::<SumBF16>(out, inputs, bytes);
        }
        match *inputs {
            // With a fixed count the inner loop disappears. A mesh of Macs is often of four.
            [a, b, c, d] => vector::reduce::<Sum, UNROLL>(out, &[a, b, c, d], bytes),
            _ => vector::reduce::<Sum, UNROLL>(out, inputs, bytes),
        }
    }
}

reducer! {
    /// Even and odd elements add apart, as in [`SumBF16`].
    Sum: uint32x4_t => (float32x4_t, float32x4_t),
    |input| SumBF16::first(input),
    |acc, input| add(acc, input),
    |acc| {
        let bits = narrow(acc);
        let nan = vcgtq_u16(vandq_u16(bits, vdupq_n_u16(0x7fff)), vdupq_n_u16(BF16_INFINITY));
        vreinterpretq_u32_u16(vbslq_u16(nan, vdupq_n_u16(BF16_NAN), bits))
    },
}

/// Widens and adds in one instruction, which also multiplies by one. That product is exact.
#[inline]
#[target_feature(enable = "neon,bf16")]
fn add(
    (mut even, mut odd): (float32x4_t, float32x4_t),
    input: uint32x4_t,
) -> (float32x4_t, float32x4_t) {
    // SAFETY: it changes only its outputs and the flags in FPSR.
    unsafe {
        asm!(
            "bfmlalb {even:v}.4s, {input:v}.8h, {one:v}.8h",
            "bfmlalt {odd:v}.4s, {input:v}.8h, {one:v}.8h",
            even = inout(vreg) even,
            odd = inout(vreg) odd,
            input = in(vreg) input,
            one = in(vreg) vdupq_n_u16(ONE),
            options(pure, nomem, nostack),
        );
    }
    (even, odd)
}

/// Rounds to nearest and ties to even, and puts the elements back in their order.
#[inline]
#[target_feature(enable = "neon,bf16")]
fn narrow((even, odd): (float32x4_t, float32x4_t)) -> uint16x8_t {
    let halves: uint8x16_t;
    // SAFETY: as in `add`; and the table is one vector long.
    unsafe {
        asm!(
            "bfcvtn {even:v}.4h, {even:v}.4s",
            "bfcvtn2 {even:v}.8h, {odd:v}.4s",
            even = inout(vreg) vreinterpretq_u8_f32(even) => halves,
            odd = in(vreg) odd,
            options(pure, nomem, nostack),
        );
        vreinterpretq_u16_u8(vqtbl1q_u8(halves, vld1q_u8(INTERLEAVE.as_ptr())))
    }
}
