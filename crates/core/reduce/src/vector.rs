//! The loop that the vector kernels share.
//!
//! Every input is read at a position before the output is written there, which is what lets the
//! output be one of the inputs. Odd lengths need no scalar code: they are covered by pieces that
//! overlap, all read before any is written.

use crate::driver::{Reducer, load, step, store};

pub(crate) const BF16_INFINITY: u16 = 0x7f80;

/// Defines a [`Reducer`] from expressions in intrinsics. The short form is for an operation that
/// keeps its running result in the form of the elements.
macro_rules! reducer {
    ($name:ident: $reg:ty, $fold:expr) => {
        reducer!($name: $reg, $fold, std::convert::identity);
    };
    ($name:ident: $reg:ty, $fold:expr, $finish:expr) => {
        reducer! {
            $name: $reg => $reg,
            |input| input,
            |acc, input| $fold(acc, input),
            |acc| $finish(acc),
        }
    };
    (
        $(#[$doc:meta])*
        $vis:vis $name:ident $(<$($param:ident: $kind:ty),+>)?: $reg:ty => $acc_type:ty,
        |$first_input:ident| $first:expr,
        |$acc:pat_param, $input:ident| $fold:expr,
        |$last:pat_param| $finish:expr,
    ) => {
        $(#[$doc])*
        $vis struct $name $(<$(const $param: $kind),+>)?;

        #[allow(unused_unsafe, reason = "some steps use no intrinsic")]
        impl $(<$(const $param: $kind),+>)? $crate::driver::Reducer for $name $(<$($param),+>)? {
            type Reg = $reg;
            type Acc = $acc_type;

            #[inline(always)]
            unsafe fn first($first_input: $reg) -> $acc_type {
                // SAFETY: the caller vouches for the CPU, and no memory is touched.
                unsafe { $first }
            }

            #[inline(always)]
            unsafe fn fold($acc: $acc_type, $input: $reg) -> $acc_type {
                // SAFETY: as in `first`.
                unsafe { $fold }
            }

            #[inline(always)]
            unsafe fn finish($last: $acc_type) -> $reg {
                // SAFETY: as in `first`.
                unsafe { $finish }
            }
        }
    };
}
pub(crate) use reducer;

/// Reduces `bytes` bytes, `UNROLL` vectors of each input at a time.
///
/// # Safety
///
/// As for [`crate::Kernel`], and the CPU has `R`'s instructions.
#[inline(always)]
pub(crate) unsafe fn reduce<R: Reducer, const UNROLL: usize>(
    out: *mut u8,
    inputs: &[*const u8],
    bytes: usize,
) {
    let [first, rest @ ..] = inputs else { return };
    let (first, width) = (*first, size_of::<R::Reg>());
    // SAFETY: each access lies within the first `bytes` bytes: `short` gets less than a vector,
    // `blocks` stops before the end, and every other vector starts at or before `last_at`.
    unsafe {
        if bytes < width {
            return short::<R>(out, first, rest, bytes);
        }
        let last_at = bytes - width;
        let last = step::<R>(first, rest, last_at);
        let mut at = match *rest {
            [] => 0,
            // With a fixed count the inner loop disappears, and the pointers stay in registers.
            [second] => blocks::<R, UNROLL>(out, [first, second], &[], bytes),
            [second, ref rest @ ..] => blocks::<R, UNROLL>(out, [first, second], rest, bytes),
        };
        while at < last_at {
            store(out, at, step::<R>(first, rest, at));
            at += width;
        }
        store(out, last_at, last);
    }
}

/// Reduces as many whole blocks of `UNROLL` vectors as fit, and returns the bytes covered.
///
/// It takes two inputs or more: with a path for one, which needs no widening, the compiler splits
/// and rejoins every `f16` vector on all paths.
#[inline(always)]
unsafe fn blocks<R: Reducer, const UNROLL: usize>(
    out: *mut u8,
    [first, second]: [*const u8; 2],
    rest: &[*const u8],
    bytes: usize,
) -> usize {
    let width = size_of::<R::Reg>();
    let end = bytes - bytes % (UNROLL * width);
    let mut at = 0;
    while at < end {
        // SAFETY: the block at `at` ends at or before `end`.
        unsafe {
            let mut accs = [R::first(load(first, at)); UNROLL];
            for (index, acc) in accs.iter_mut().enumerate() {
                let at = at + index * width;
                *acc = R::fold(R::first(load(first, at)), load(second, at));
            }
            for &input in rest {
                for (index, acc) in accs.iter_mut().enumerate() {
                    *acc = R::fold(*acc, load(input, at + index * width));
                }
            }
            for (index, &acc) in accs.iter().enumerate() {
                store(out, at + index * width, R::finish(acc));
            }
        }
        at += UNROLL * width;
    }
    end
}

/// Reduces less than one vector.
#[inline(always)]
unsafe fn short<R: Reducer>(out: *mut u8, first: *const u8, rest: &[*const u8], bytes: usize) {
    // SAFETY: each arm's piece is at most `bytes` and more than half of it.
    unsafe {
        match bytes {
            0 => {}
            1 => ends::<R, u8>(out, first, rest, bytes),
            2..4 => ends::<R, u16>(out, first, rest, bytes),
            4..8 => ends::<R, u32>(out, first, rest, bytes),
            8..16 => ends::<R, u64>(out, first, rest, bytes),
            16..32 => ends::<R, [u64; 2]>(out, first, rest, bytes),
            32.. => ends::<R, [u64; 4]>(out, first, rest, bytes),
        }
    }
}

/// Reduces the first and the last `Piece` of each buffer, side by side in one vector.
///
/// The caller picks the greatest power of two that fits in `bytes`, which is less than a vector.
/// So a piece holds whole elements, and the two cover the buffer and fit in the vector.
#[inline(always)]
unsafe fn ends<R: Reducer, Piece>(
    out: *mut u8,
    first: *const u8,
    rest: &[*const u8],
    bytes: usize,
) {
    let piece = size_of::<Piece>();
    // SAFETY: both pieces lie within the buffers and within the vector, as said above.
    unsafe {
        let mut acc = R::first(load_ends::<_, Piece>(first, bytes));
        for &input in rest {
            acc = R::fold(acc, load_ends::<_, Piece>(input, bytes));
        }
        let result = R::finish(acc);
        let result = (&raw const result).cast::<u8>();
        store::<Piece>(out, 0, load(result, 0));
        store::<Piece>(out, bytes - piece, load(result, piece));
    }
}

#[inline(always)]
unsafe fn load_ends<Reg, Piece>(input: *const u8, bytes: usize) -> Reg {
    let piece = size_of::<Piece>();
    // SAFETY: as in `ends`; and zero is a valid vector.
    unsafe {
        let mut vector: Reg = std::mem::zeroed();
        let lanes = (&raw mut vector).cast::<u8>();
        store::<Piece>(lanes, 0, load(input, 0));
        store::<Piece>(lanes, piece, load(input, bytes - piece));
        vector
    }
}
