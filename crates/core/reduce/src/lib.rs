//! Many-input reduction kernels. This crate is internal to boltmesh and has no stable API.
//!
//! A kernel reads each input once, combines them strictly in order in registers, and writes the
//! output once. [`Op`] defines the results. They assume the default floating-point environment:
//! round to nearest, and no flushing of subnormals. Every [`Implementation`] gives the same bits.
//!
//! ```
//! use boltmesh_reduce::{DType, Op, kernel};
//!
//! let (mut ours, theirs) = ([1.0f32, 2.0], [10.0f32, 20.0]);
//! let out = ours.as_mut_ptr().cast::<u8>();
//! // SAFETY: both buffers hold 8 bytes, and the output is exactly the first input.
//! unsafe { kernel(DType::F32, Op::Sum)(out, &[out, theirs.as_ptr().cast()], 8) };
//! assert_eq!(ours, [11.0, 22.0]);
//! ```

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod driver;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "aarch64")]
mod neon_bf16;
mod portable;
mod types;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod vector;

use std::sync::OnceLock;

pub use types::{DType, Op, ParseError};

/// Combines `bytes` bytes of each of `inputs`, element by element and in order, into `out`.
///
/// # Safety
///
/// - There is at least one input, and `bytes` is a multiple of the element's size.
/// - Each input is readable and `out` is writable for `bytes` bytes, at any alignment.
/// - Each input either starts exactly at `out` or does not overlap it.
pub type Kernel = unsafe fn(out: *mut u8, inputs: &[*const u8], bytes: usize);

/// The fastest kernel that this CPU has for `dtype` and `op`.
#[inline]
#[must_use]
pub fn kernel(dtype: DType, op: Op) -> Kernel {
    Implementation::best().kernel(dtype, op)
}

/// A full set of kernels for one instruction set. Only those that this CPU can run are handed out.
#[derive(Debug)]
pub struct Implementation {
    name: &'static str,
    kernels: [[Kernel; Op::ALL.len()]; DType::ALL.len()],
}

/// Builds an [`Implementation`] at compile time from a `const fn(DType) -> [Kernel; 3]`.
macro_rules! implementation {
    ($name:literal, $row:path) => {
        &const {
            let mut kernels = [$row(DType::Bool); DType::ALL.len()];
            let mut index = 0;
            while index < kernels.len() {
                kernels[index] = $row(DType::ALL[index]);
                index += 1;
            }
            Implementation {
                name: $name,
                kernels,
            }
        }
    };
}

static PORTABLE: &Implementation = implementation!("portable", portable::kernels);

impl Implementation {
    /// The one that [`kernel`] uses.
    #[inline]
    #[must_use]
    pub fn best() -> &'static Self {
        static BEST: OnceLock<&Implementation> = OnceLock::new();
        BEST.get_or_init(|| Self::available().next().unwrap_or(PORTABLE))
    }

    /// All that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = &'static Self> {
        let vectors = vectors().into_iter();
        let runnable = vectors.filter_map(|(runs, kernels)| runs.then_some(kernels));
        runnable.chain([PORTABLE])
    }

    /// `"neon-bf16"`, `"neon"`, `"avx512"`, `"avx2"` or `"portable"`.
    #[must_use]
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// This implementation's kernel for `dtype` and `op`.
    #[inline]
    #[must_use]
    pub fn kernel(&self, dtype: DType, op: Op) -> Kernel {
        self.kernels[dtype as usize][op as usize]
    }
}

#[cfg(target_arch = "x86_64")]
fn vectors() -> [(bool, &'static Implementation); 2] {
    let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
    // CPUs older than VBMI2 slow their clocks down for wide vectors.
    let avx512 = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vbmi2");
    [
        (avx2 && avx512, implementation!("avx512", avx512::kernels)),
        (avx2, implementation!("avx2", avx2::kernels)),
    ]
}

#[cfg(target_arch = "aarch64")]
fn vectors() -> [(bool, &'static Implementation); 2] {
    let fp16 = std::arch::is_aarch64_feature_detected!("fp16");
    // On macOS this asks sysctl for `hw.optional.arm.FEAT_BF16`. The M1 lacks it.
    let bf16 = std::arch::is_aarch64_feature_detected!("bf16");
    [
        (
            fp16 && bf16,
            implementation!("neon-bf16", neon_bf16::kernels),
        ),
        (fp16, implementation!("neon", neon::kernels)),
    ]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn vectors() -> [(bool, &'static Implementation); 0] {
    []
}
