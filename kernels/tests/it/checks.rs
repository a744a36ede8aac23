use std::collections::HashSet;
use std::f64::consts::{LN_2, PI};

use joulemux_kernels::conformance::{self, Expected, first_difference};
use joulemux_kernels::rope::{self, Blend, Scaling};
use joulemux_kernels::tables::{ONE, gate_share, tables};
use joulemux_kernels::{Tensor, TensorPlan, Values};
use sha2::{Digest, Sha256};

#[test]
fn the_tables_have_their_committed_digest_and_follow_their_functions() {
    let tables = tables();
    let digest = Sha256::digest(bytemuck::cast_slice(&[tables.exp2, tables.sigmoid, tables.sine]));
    assert_eq!(hex::encode(&digest[..8]), "790f5a9abfc5813b");
    let assert_close =
        |q22: i32, exact: f64| assert!((f64::from(q22) / f64::from(1 << 22) - exact).abs() < 7e-6, "{exact}");
    for i in (0..1 << 16).step_by(7) {
        assert_close(tables.exp2_parts(i).0, (f64::from(i) / 65_536.0).exp2());
        let x = (i - (1 << 15)) * 100;
        assert_close(gate_share(&tables.sigmoid, x), 1.0 / (1.0 + (-f64::from(x) / 65_536.0).exp2()));
        let natural = f64::from(x) / 65_536.0 * LN_2;
        let gelu = 0.5 + 0.5 * ((2.0 / PI).sqrt() * (natural + 0.044715 * natural.powi(3))).tanh();
        assert!((f64::from(gate_share(&tables.gelu, x)) / f64::from(1 << 22) - gelu).abs() < 2e-5, "{natural}");
        let phase = i as u32 * 65_521;
        assert_close(tables.sin_cos(phase).1, (f64::from(phase) / 2f64.powi(32) * std::f64::consts::TAU).cos());
    }
}

#[test]
fn the_rope_steps_of_llama_3_follow_their_formula() {
    for (factor, head_dim) in [(8u32, 128), (32, 64)] {
        let factor_q32 = u64::from(factor) << 32;
        let blend = Blend { factor_q32, slow_turns_q32: 1 << 32, fast_turns_q32: 4 << 32, original_context: 8192 };
        for (pair, step) in rope::steps(500_000 * ONE, head_dim, Some(&Scaling::Llama3(blend))).into_iter().enumerate()
        {
            let turns = 500_000f64.powf(-2.0 * pair as f64 / head_dim as f64) / std::f64::consts::TAU;
            let kept = ((8192.0 * turns - 1.0) / 3.0).clamp(0.0, 1.0);
            let exact = turns * (kept + (1.0 - kept) / f64::from(factor)) * 2f64.powi(32);
            assert!((f64::from(step) - exact).abs() < 0.501, "pair {pair}: {step}, not {exact}");
        }
    }
}

#[test]
fn the_rope_steps_of_yarn_follow_their_formula() {
    for (theta, original_context, truncates) in [(1_000_000u32, 32_768, true), (10_000, 4096, false), (500, 64, true)] {
        let blend = Blend { factor_q32: 4 << 32, slow_turns_q32: 1 << 32, fast_turns_q32: 32 << 32, original_context };
        let steps = rope::steps(i128::from(theta) * ONE, 128, Some(&Scaling::Yarn { blend, truncates }));
        let theta = f64::from(theta);
        let pair_with = |turns: f64| 64.0 * (f64::from(original_context) / (turns * std::f64::consts::TAU)).log(theta);
        let first = if truncates { pair_with(32.0).floor() } else { pair_with(32.0) }.max(0.0);
        let last = if truncates { pair_with(1.0).ceil() } else { pair_with(1.0) };
        for (pair, step) in (0..).zip(steps) {
            let turns = theta.powf(-f64::from(pair) / 64.0) / std::f64::consts::TAU;
            let slowed = ((f64::from(pair) - first) / (last - first)).clamp(0.0, 1.0);
            let exact = turns * (1.0 - slowed + slowed / 4.0) * 2f64.powi(32);
            assert!((f64::from(step) - exact).abs() < 0.7, "pair {pair}: {step}, not {exact}");
        }
    }
}

#[test]
fn outputs_that_are_empty_of_unequal_length_or_one_ulp_apart_differ() {
    let one = 1f32.to_le_bytes();
    assert_eq!(first_difference(&one, &one), None);
    assert!(first_difference(&[], &[]).is_some());
    assert!(first_difference(&one, &[one, one].concat()).is_some());
    assert!(first_difference(&0f32.to_le_bytes(), &(-0f32).to_le_bytes()).is_some());
    let difference = first_difference(&[one, one].concat(), &[one, 1f32.next_up().to_le_bytes()].concat());
    assert_eq!(difference.unwrap(), "word 1 is 0x3f800001, expected 0x3f800000");

    let mut long = vec![7; 100_000];
    let expected = Expected::of(&long);
    assert_eq!(expected.difference(&long), None);
    long[99_999] ^= 1;
    assert!(expected.difference(&long).is_some());
}

#[test]
fn each_case_has_a_name_of_its_own_and_one_expectation() {
    let cases = conformance::cases();
    let outputs = conformance::expected_outputs();
    assert_eq!(cases.iter().map(|case| &case.name).collect::<HashSet<_>>().len(), cases.len());
    assert!(cases.iter().all(|case| case.refusal.is_some() != outputs.contains_key(&case.name)));
    assert_eq!(outputs.len(), cases.iter().filter(|case| case.refusal.is_none()).count());
}

#[test]
fn a_non_finite_value_is_named_by_its_index() {
    let tensor = |last| Tensor::new(vec![2, 2], Values::Float32(vec![1.0, 1.0, 1.0, last])).unwrap();
    let refusal = TensorPlan::gemm(tensor(1.0), tensor(f32::NEG_INFINITY)).unwrap_err();
    assert!(refusal.to_string().starts_with("b[1, 1] is -inf"), "{refusal}");
    assert!(TensorPlan::softmax(tensor(f32::NAN)).unwrap_err().to_string().starts_with("x[1, 1] is NaN"));
    assert!(TensorPlan::softmax(tensor(f32::NEG_INFINITY)).is_ok());
}

#[test]
fn a_huge_result_is_refused_before_it_is_allocated() {
    let tensor = |shape: [usize; 2]| Tensor::new(shape.into(), Values::Int8(vec![1; 100_000])).unwrap();
    assert_eq!(TensorPlan::gemm(tensor([100_000, 1]), tensor([1, 100_000])).unwrap_err().code(), "too_large");

    let depth = (1 << 24) + 1;
    let thin = |shape: [usize; 2]| Tensor::new(shape.into(), Values::Float32(vec![0.0; depth])).unwrap();
    assert_eq!(TensorPlan::gemm(thin([1, depth]), thin([depth, 1])).unwrap_err().code(), "too_large");
}
