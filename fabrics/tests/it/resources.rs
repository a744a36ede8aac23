//! Compilation, device memory and operands larger than a binding.

use std::sync::Arc;

use joulemux_fabrics::{Fabric, RunError, Sequences, conform, run_tensor};
use joulemux_kernels::conformance::DecodeCase;
use joulemux_kernels::decode::{SeededLayers, Shape, Slot};
use joulemux_kernels::{Refusal, Tensor, TensorPlan, Values, random};

use crate::support::{assert_same_bytes, on_every_fabric, reference};

fn int8s(seed: u64, rows: usize, cols: usize) -> Tensor {
    Tensor::new(vec![rows, cols], Values::Int8(random::int8s(seed, rows * cols))).unwrap()
}

fn floats(rows: usize, cols: usize, exponent: i32) -> Tensor {
    Tensor::new(vec![rows, cols], Values::Float32(random::floats(1, rows * cols, [exponent; 2]))).unwrap()
}

fn small_model(vocabulary: usize) -> DecodeCase {
    let shape = Shape {
        layers: 1,
        hidden: 64,
        intermediate: 64,
        heads: 2,
        kv_heads: 1,
        head_dim: 32,
        vocabulary,
        context: 64,
        wide_keys: false,
    };
    DecodeCase { shape, seed: 1, spread_bits: 0, tied_head: true, layers: SeededLayers::default(), steps: Vec::new() }
}

fn a_thousand_shapes_compile_nothing_new(fabric: &dyn Fabric) {
    conform::run(fabric).unwrap();
    let compiled = fabric.usage().compilations;
    for i in 0..1000 {
        let m = 1 + i % 10;
        let k = 1 + 3 * (i / 10 % 10);
        let n = 1 + 5 * (i / 100);
        match i % 3 {
            0 => run_tensor(fabric, &TensorPlan::gemm(int8s(1, m, k), int8s(2, k, n)).unwrap()),
            1 => run_tensor(fabric, &TensorPlan::gemm(floats(m, k, 0), floats(k, n, 0)).unwrap()),
            _ => run_tensor(fabric, &TensorPlan::softmax(floats(1, i, 0)).unwrap()),
        }
        .unwrap();
    }
    for rows in 1..8 {
        let model = small_model(10 * rows as usize);
        let mut sequences = Sequences::load(fabric, &Arc::new(model.plan().unwrap())).unwrap();
        sequences.step(&model.rows(&[(0, 0, rows, 1)])).unwrap();
    }
    assert_eq!(fabric.usage().compilations, compiled);
}
on_every_fabric!(a_thousand_shapes_compile_nothing_new);

fn refused_jobs_return_their_memory(fabric: &dyn Fabric) {
    let a = floats(3, 5, 100);
    let b = floats(5, 3, 100);
    let model = small_model(16);
    let mut sequences = Sequences::load(fabric, &Arc::new(model.plan().unwrap())).unwrap();
    let mut fail_halfway = |round: u64| {
        let overflow = run_tensor(fabric, &TensorPlan::gemm(&a, &b).unwrap());
        assert!(matches!(overflow, Err(RunError::Refused(Refusal::NonFinite(_)))));
        if round.is_multiple_of(50) {
            sequences.step(&model.rows(&[(round, 0, 1, 1)])).unwrap();
            sequences.step(&model.rows(&[(round, 5, 1, 1)])).unwrap_err();
            sequences.release(Slot(round));
        }
    };
    for round in 0..51 {
        fail_halfway(round);
    }
    let settled_bytes = fabric.usage().device_bytes;
    for round in 51..1001 {
        fail_halfway(round);
    }
    assert_eq!(fabric.usage().device_bytes, settled_bytes);
}
on_every_fabric!(refused_jobs_return_their_memory);

/// 151,936 × 896 bytes is more than the 128 MiB that WebGPU binds by default.
fn a_weight_over_one_binding_is_exact(fabric: &dyn Fabric) {
    let a = int8s(1, 1, 896);
    let b = int8s(2, 896, 151_936);
    let plan = TensorPlan::gemm(&a, &b).unwrap();
    let expected = run_tensor(&*reference(), &plan).unwrap();
    assert_same_bytes(fabric, expected.bytes(), run_tensor(fabric, &plan).unwrap().bytes());
}
on_every_fabric!(a_weight_over_one_binding_is_exact);
