//! Answers that were worked out without the reference, which could be wrong on every fabric alike.

use joulemux_fabrics::{Fabric, conform, run_tensor};
use joulemux_kernels::conformance;
use joulemux_kernels::{Tensor, TensorPlan, Values, random};

use crate::support::on_every_fabric;

fn words(fabric: &dyn Fabric, name: &str) -> Vec<u32> {
    let case = conformance::cases().into_iter().find(|case| case.name == name).unwrap();
    bytemuck::pod_collect_to_vec(&conform::output(fabric, &case.input).unwrap())
}

fn floats(shape: [usize; 2], values: Vec<f32>) -> Tensor {
    Tensor::new(shape.into(), Values::Float32(values)).unwrap()
}

fn values(tensor: &Tensor) -> &[f32] {
    bytemuck::cast_slice(tensor.bytes())
}

fn the_hard_cases_have_their_right_values(fabric: &dyn Fabric) {
    assert_eq!(words(fabric, "int8 deepest sum"), [2_147_467_264]);
    // [-128, -128, 127] times the columns [-128, -128, 127], [127, -128, -128] and [-128, 127, -128].
    assert_eq!(words(fabric, "int8 extremes 1x3")[..3], [48_897, -16_128i32 as u32, -16_128i32 as u32]);
    assert_eq!(words(fabric, "f32 order of the sum"), [16f32.to_bits(); 99]);
    assert_eq!(words(fabric, "f32 fused"), [2f32.powi(-24).to_bits()]);
    assert_eq!(words(fabric, "f32 underflow to zero"), [0]);
    assert_eq!(words(fabric, "f32 underflow to zero, padded"), [0]);
    assert!(words(fabric, "f32 subnormal inputs").into_iter().all(|bits| f32::from_bits(bits) != 0.0));
    assert_eq!(words(fabric, "softmax one unmasked"), [&[0; 1024][..], &[1f32.to_bits()]].concat());
    assert_eq!(words(fabric, "softmax fully masked")[..40], [0; 40]);

    let tiny = |value| floats([1, 1], vec![value]);
    let product = run_tensor(fabric, &TensorPlan::gemm(tiny(2f32.powi(-70)), tiny(2f32.powi(-79))).unwrap()).unwrap();
    assert_eq!(product.bytes(), 1u32.to_le_bytes(), "the least subnormal");
}
on_every_fabric!(the_hard_cases_have_their_right_values);

fn f32_gemm_is_as_accurate_as_a_blas(fabric: &dyn Fabric) {
    let m = 4;
    let k = 4096;
    let n = 6;
    let a = random::floats(1, m * k, [-2, 1]);
    let b = random::floats(2, k * n, [-2, 1]);
    let exact =
        (0..m * n).map(|at| (0..k).map(|i| f64::from(a[at / n * k + i]) * f64::from(b[i * n + at % n])).sum::<f64>());
    let plan = TensorPlan::gemm(floats([m, k], a.clone()), floats([k, n], b.clone())).unwrap();
    let actual = run_tensor(fabric, &plan).unwrap();
    let (error, size) = exact.zip(values(&actual)).fold((0.0, 0.0), |(error, size), (exact, &actual)| {
        (error + (exact - f64::from(actual)).powi(2), size + exact * exact)
    });
    assert!((error / size).sqrt() < 5e-7);
}
on_every_fabric!(f32_gemm_is_as_accurate_as_a_blas);

fn softmax_matches_float64(fabric: &dyn Fabric) {
    let uniform = |count: u64| {
        (0..count).map(|i| (random::random64(count, i) >> 40) as f32 / 16_777_216.0 * 10.0 - 5.0).collect()
    };
    let small_terms = [&[0.0][..], &vec![-22.0; 150_000]].concat();
    let shapes = [[6, 1500], [2, 1], [2, 32], [2, 257], [1, 151_936]];
    let inputs = shapes.map(|shape| floats(shape, uniform((shape[0] * shape[1]) as u64)));
    for x in inputs.into_iter().chain([floats([1, 150_001], small_terms)]) {
        let y = run_tensor(fabric, &TensorPlan::softmax(&x).unwrap()).unwrap();
        for (x, y) in values(&x).chunks(x.shape()[1]).zip(values(&y).chunks(x.shape()[1])) {
            let total: f64 = x.iter().map(|&x| f64::from(x).exp()).sum();
            for (&x, &y) in x.iter().zip(y) {
                let exact = f64::from(x).exp() / total;
                assert!((f64::from(y) - exact).abs() <= (1e-5 * exact).min(1e-6), "{y} for {exact}");
            }
            assert!((y.iter().map(|&y| f64::from(y)).sum::<f64>() - 1.0).abs() < 1e-6);
            let argmax = (0..x.len()).max_by(|&a, &b| x[a].total_cmp(&x[b])).unwrap();
            assert!(y.iter().all(|&other| other <= y[argmax]));
        }
    }
}
on_every_fabric!(softmax_matches_float64);
