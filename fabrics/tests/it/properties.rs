//! Random shapes and extreme values, compared with the reference byte for byte.

use std::sync::Arc;

use joulemux_fabrics::{Fabric, RunError, Sequences, StepOutput, conform, run_tensor};
use joulemux_kernels::conformance::{DecodeCase, DecodeStep, Input};
use joulemux_kernels::decode::{Gate, SeededHeads, SeededLayers, Shape, Slot, WeightFormat};
use joulemux_kernels::{Tensor, TensorPlan, Values, random};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};

use crate::support::{assert_same_bytes, on_every_fabric, reference};

fn check<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value)) {
    let config = Config { max_shrink_iters: 32, ..joulemux_testing::proptest_config(cases) };
    let test = |value| {
        property(value);
        Ok(())
    };
    TestRunner::new(config).run(&strategy, test).unwrap();
}

fn assert_agrees(fabric: &dyn Fabric, plan: &TensorPlan<'_>) {
    match (run_tensor(&*reference(), plan), run_tensor(fabric, plan)) {
        (Ok(expected), Ok(actual)) => assert_same_bytes(fabric, expected.bytes(), actual.bytes()),
        (Err(expected @ RunError::Refused(_)), Err(actual)) => assert_eq!(expected, actual),
        (expected, actual) => panic!("expected the error {:?}, got {:?}", expected.err(), actual.err()),
    }
}

/// Mostly small, but reaching past each kernel's tiles.
fn size(max: usize) -> impl Strategy<Value = usize> {
    prop_oneof![1..=4usize, 1..=40usize, 1..=max]
}

fn exponents() -> impl Strategy<Value = [i32; 2]> {
    select(vec![[-1, 1], [0, 0], [-20, 20], [-127, -120], [-80, -60], [-127, 60], [55, 62], [-127, 127]])
}

fn floats(seed: u64, shape: [usize; 2], exponents: [i32; 2]) -> Tensor {
    Tensor::new(shape.to_vec(), Values::Float32(random::floats(seed, shape[0] * shape[1], exponents))).unwrap()
}

fn int8_gemm_agrees(fabric: &dyn Fabric) {
    check(48, (size(150), size(700), size(150), any::<u64>(), any::<bool>()), |(m, k, n, seed, extreme)| {
        let tensor = |seed, shape: [usize; 2]| {
            let values = random::int8s(seed, shape[0] * shape[1]).into_iter();
            let values = values.map(|value| if extreme { (value >> 7) ^ i8::MAX } else { value });
            Tensor::new(shape.to_vec(), Values::Int8(values.collect())).unwrap()
        };
        assert_agrees(fabric, &TensorPlan::gemm(tensor(seed, [m, k]), tensor(!seed, [k, n])).unwrap());
    });
}
on_every_fabric!(int8_gemm_agrees);

fn f32_gemm_agrees(fabric: &dyn Fabric) {
    let strategy = (size(140), size(600), size(140), any::<u64>(), exponents(), exponents());
    check(48, strategy, |(m, k, n, seed, of_a, of_b)| {
        assert_agrees(fabric, &TensorPlan::gemm(floats(seed, [m, k], of_a), floats(!seed, [k, n], of_b)).unwrap());
    });
}
on_every_fabric!(f32_gemm_agrees);

fn softmax_agrees(fabric: &dyn Fabric) {
    let exponents = prop_oneof![Just([-3, 3]), Just([3, 5]), exponents()];
    check(48, (size(41), size(3000), any::<u64>(), exponents, 0..=4u64), |(rows, cols, seed, exponents, masked)| {
        let mut values = random::floats(seed, rows * cols, exponents);
        for (i, value) in values.iter_mut().enumerate() {
            if random::random64(!seed, i as u64) % 5 < masked {
                *value = f32::NEG_INFINITY;
            }
        }
        let x = Tensor::new(vec![rows, cols], Values::Float32(values)).unwrap();
        assert_agrees(fabric, &TensorPlan::softmax(&x).unwrap());
    });
}
on_every_fabric!(softmax_agrees);

fn models() -> impl Strategy<Value = DecodeCase> {
    let heads = select(vec![(4, 4, 16), (2, 1, 32), (4, 2, 48), (3, 1, 64), (10, 2, 32), (1, 1, 128), (1, 1, 256)]);
    let spread_bits = select(vec![0, 1, 3, 6, 10, 16, 24, 40, 100]);
    let stage = select(vec![SeededHeads::Plain, SeededHeads::Biases, SeededHeads::Norms]);
    let formats = prop_oneof![Just(Vec::new()), prop::collection::vec(select(&WeightFormat::ALL[..]), 1..6)];
    let gate = select(vec![Gate::Silu, Gate::Gelu]);
    let kind = (stage, formats, gate, any::<bool>(), prop::option::of(1..12u32)).prop_map(
        |(heads, formats, gate, output_norms, window)| SeededLayers {
            heads,
            formats,
            gate,
            output_norms,
            window,
            short_context: Some(32),
        },
    );
    let weights = (any::<(u64, bool, bool)>(), spread_bits, kind);
    (1..=2usize, 1..=3usize, 1..=5usize, heads, 1..100usize, weights).prop_map(
        |(layers, hidden, intermediate, (heads, kv_heads, head_dim), vocabulary, weights)| {
            let ((seed, tied_head, wide_keys), spread_bits, kind) = weights;
            let hidden = 64 * hidden;
            let intermediate = 64 * intermediate;
            let shape =
                Shape { layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary, context: 64, wide_keys };
            DecodeCase { shape, seed, spread_bits, tied_head, layers: kind, steps: Vec::new() }
        },
    )
}

fn assert_decodes_alike(fabric: &dyn Fabric, case: DecodeCase) {
    let input = Input::Decode(case);
    let expected = conform::output(&*reference(), &input).unwrap();
    assert_same_bytes(fabric, &expected, &conform::output(fabric, &input).unwrap());
}

fn decode_agrees(fabric: &dyn Fabric) {
    check(36, (models(), 1..20u32, 1..4u32), |(model, long, short)| {
        let steps = vec![
            DecodeStep::Run(vec![(0, 0, long, 1), (1, 0, short, short)]),
            DecodeStep::Copy(0, 2, [0, long]),
            DecodeStep::Run(vec![(1, short, 1, 1), (2, long, 1, 1), (0, long - 1, 2, 0)]),
            DecodeStep::Run(vec![(0, long + 1, 1, 1)]),
        ];
        assert_decodes_alike(fabric, DecodeCase { steps, ..model });
    });
}
on_every_fabric!(decode_agrees);

/// Each width of Qwen2.5 and Qwen3, beside narrow ones that keep the simulator quick.
fn the_sizes_of_real_models_agree(fabric: &dyn Fabric) {
    for (stage, [hidden, intermediate, heads, kv_heads, head_dim, vocabulary]) in [
        (SeededHeads::Biases, [896, 64, 14, 2, 64, 17]),
        (SeededHeads::Biases, [64, 4864, 28, 4, 128, 151_936]),
        (SeededHeads::Biases, [1536, 64, 1, 1, 128, 17]),
        (SeededHeads::Biases, [64, 8960, 12, 2, 128, 17]),
        (SeededHeads::Biases, [3584, 64, 1, 1, 128, 17]),
        (SeededHeads::Norms, [64, 18_944, 16, 8, 128, 17]),
    ] {
        let shape = Shape {
            layers: 1,
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_dim,
            vocabulary,
            context: 131_072,
            wide_keys: stage == SeededHeads::Biases,
        };
        let steps = vec![DecodeStep::Run(vec![(0, 0, 2, 1)])];
        assert_decodes_alike(
            fabric,
            DecodeCase {
                shape,
                seed: 1,
                spread_bits: 0,
                tied_head: true,
                layers: SeededLayers { heads: stage, ..SeededLayers::default() },
                steps,
            },
        );
    }
}
on_every_fabric!(the_sizes_of_real_models_agree);

fn a_cache_moves_both_ways(fabric: &dyn Fabric) {
    check(4, models(), |model| {
        let plan = Arc::new(model.plan().unwrap());
        let mut alone = Sequences::load(&*reference(), &plan).unwrap();
        let mut pair = [Sequences::load(fabric, &plan).unwrap(), Sequences::load(&*reference(), &plan).unwrap()];
        for position in 0..6 {
            let rows = model.rows(&[(0, position, 1, 1)]);
            let [expected, actual] = [&mut alone, &mut pair[0]].map(|sequences| {
                let StepOutput { logits, flags } = sequences.step_unchecked(&rows).unwrap();
                [logits, flags].concat()
            });
            assert_same_bytes(fabric, bytemuck::cast_slice(&expected), bytemuck::cast_slice(&actual));
            let moved = pair[0].read_kv(Slot(0), position..position + 1).unwrap();
            pair[1].write_kv(Slot(0), &moved).unwrap();
            pair.swap(0, 1);
        }
    });
}
on_every_fabric!(a_cache_moves_both_ways);
