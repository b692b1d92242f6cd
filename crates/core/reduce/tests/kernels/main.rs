//! Every implementation that this CPU has, against an independent oracle.

#[cfg(target_arch = "aarch64")]
mod fpcr;
mod harness;
mod oracle;
mod shapes;
mod values;

use boltmesh_reduce::{DType, Implementation, Op, kernel};

#[test]
#[cfg(target_arch = "aarch64")]
fn neon_is_chosen() {
    let has_bf16 = std::arch::is_aarch64_feature_detected!("bf16");
    assert_chosen(if has_bf16 { "neon-bf16" } else { "neon" });
}

/// `scripts/cross.sh neon` looks for this test's name among those that passed.
#[test]
#[cfg(target_arch = "aarch64")]
#[ignore = "needs a CPU with the BF16 instructions"]
fn all_arm_kernels_run() {
    let names: Vec<_> = Implementation::available().map(|it| it.name()).collect();
    assert_eq!(names, ["neon-bf16", "neon", "portable"]);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_widest_vectors_of_the_cpu_are_chosen() {
    let has = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
    assert_chosen(match (has, is_x86_feature_detected!("avx512vbmi2")) {
        (true, true) => "avx512",
        (true, false) => "avx2",
        (false, _) => "portable",
    });
}

/// The other tests run whatever is available, so this shows that they ran `name`.
fn assert_chosen(name: &str) {
    let first = Implementation::available().next().unwrap();
    assert_eq!(first.name(), name);
    assert_eq!(
        Implementation::available().last().unwrap().name(),
        "portable"
    );
    for (dtype, op) in harness::every_kernel() {
        assert!(std::ptr::fn_addr_eq(
            kernel(dtype, op),
            first.kernel(dtype, op)
        ));
    }
}

#[test]
fn names_parse_back_and_lists_follow_the_discriminants() {
    for (index, &dtype) in DType::ALL.iter().enumerate() {
        assert_eq!(dtype as usize, index);
        assert_eq!(dtype.to_string().parse(), Ok(dtype));
    }
    for (index, &op) in Op::ALL.iter().enumerate() {
        assert_eq!(op as usize, index);
        assert_eq!(op.to_string().parse(), Ok(op));
    }
    assert_eq!("bf16".parse(), Ok(DType::BF16));
}

#[test]
fn an_unknown_name_is_answered_with_the_known_ones() {
    let error = "mean".parse::<Op>().unwrap_err();
    assert_eq!(
        error.to_string(),
        r#"unknown operation "mean"; use one of sum, max, min"#
    );
    let error = "".parse::<DType>().unwrap_err();
    assert!(error.to_string().ends_with("f32, f64, complex64"));
}
