//! The `bf16` sum gives the scalar code's bits however Arm's floating-point control register is set.

use std::arch::asm;

use boltmesh_reduce::{DType, Implementation, Kernel, Op};

use crate::harness::{Random, combinations};

/// DN, which older macOS sets; FZ; the three other rounding modes; and AH and FIZ, where they exist.
const SETTINGS: [u64; 7] = [1 << 25, 1 << 24, 1 << 22, 2 << 22, 3 << 22, 1 << 1, 1];

fn sum_under(fpcr: u64, implementation: &Implementation, inputs: &[Vec<u8>]) -> Vec<u8> {
    let kernel: Kernel = implementation.kernel(DType::BF16, Op::Sum);
    let pointers: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();
    let mut out = vec![0; inputs[0].len()];
    // SAFETY: the buffers are separate and equally long. FPCR is put back within the block.
    unsafe {
        unsafe extern "C" fn call(kernel: &Kernel, out: &mut Vec<u8>, pointers: &Vec<*const u8>) {
            // SAFETY: as above.
            unsafe { kernel(out.as_mut_ptr(), pointers, out.len()) }
        }
        asm!(
            "mrs x20, fpcr",
            "msr fpcr, x3",
            "bl {call}",
            "msr fpcr, x20",
            call = sym call,
            in("x0") &raw const kernel,
            in("x1") &raw mut out,
            in("x2") &raw const pointers,
            in("x3") fpcr,
            out("x20") _,
            clobber_abi("C"),
        );
    }
    out
}

#[test]
fn every_setting_gives_the_bits_of_the_scalar_code() {
    let scalar = Implementation::available().last().unwrap();
    let mut cases = Vec::from_iter((1..=3).map(|count| combinations(DType::BF16, count)));
    cases.push(Random(6).inputs(DType::BF16, 4, 20_011));
    let mut has_mattered = false;
    for fpcr in SETTINGS {
        for inputs in &cases {
            let expected = sum_under(fpcr, scalar, inputs);
            has_mattered |= expected != sum_under(0, scalar, inputs);
            for implementation in Implementation::available() {
                let (name, count) = (implementation.name(), inputs.len());
                let is_same = sum_under(fpcr, implementation, inputs) == expected;
                assert!(is_same, "{name}, {count} inputs, FPCR {fpcr:#x}");
            }
        }
    }
    assert!(has_mattered, "no setting reached the kernels");
}
