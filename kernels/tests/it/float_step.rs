//! The step's other layers and weight formats, against their textbook forms in float64.

use std::f64::consts::{LN_2, PI};
use std::sync::Arc;

use joulemux_kernels::decode::{
    Attention, Gate, Linear, Norm, Plan, Row, SeededLayers, Shape, Slot, WeightFormat, seeded_plan_with,
};
use joulemux_kernels::reference::Decoder;

const SHAPE: Shape = Shape {
    layers: 2,
    hidden: 128,
    intermediate: 192,
    heads: 4,
    kv_heads: 4,
    head_dim: 16,
    vocabulary: 48,
    context: 64,
    wide_keys: false,
};
const TOKENS: [u32; 16] = [3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 9, 32, 38, 46, 2, 6];

/// The float model's own idea of the layers, which a test makes wrong on purpose.
#[derive(Clone, Copy)]
struct Layers {
    gate: Gate,
    applies_output_norms: bool,
    window: usize,
    local_theta: f64,
}

const RIGHT: Layers = Layers { gate: Gate::Gelu, applies_output_norms: true, window: 3, local_theta: 100.0 };

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn float_rows(matrix: &Linear) -> Vec<Vec<f64>> {
    let words = matrix.read_rows(0..matrix.outputs()).unwrap();
    let rows = words.chunks(matrix.row_words()).zip(&matrix.scales).map(|(row, scale)| {
        let unit = f64::from(scale.multiplier) / 2f64.powi(scale.shift);
        matrix.format.unpack_weights(row, matrix.inputs).into_iter().map(|weight| f64::from(weight) * unit).collect()
    });
    rows.collect()
}

fn rms_norm(x: &[f64], norm: &Norm) -> Vec<f64> {
    let length = (dot(x, x) + norm.epsilon as f64 / 2f64.powi(48)).sqrt();
    x.iter().zip(&norm.gain).map(|(x, &gain)| x / length * f64::from(gain) * 2f64.powi(norm.exponent + 1)).collect()
}

fn rope(heads: &[f64], position: usize, theta: f64) -> Vec<f64> {
    let half = SHAPE.head_dim / 2;
    let mut turned = heads.to_vec();
    for head in turned.chunks_mut(SHAPE.head_dim) {
        for i in 0..half {
            let (sin, cos) = (position as f64 * theta.powf(-(i as f64) / half as f64)).sin_cos();
            (head[i], head[i + half]) = (head[i] * cos - head[i + half] * sin, head[i + half] * cos + head[i] * sin);
        }
    }
    turned
}

/// The scores are in base 2.
fn attend(queries: &[f64], cache: &[(Vec<f64>, Vec<f64>)]) -> Vec<f64> {
    let channel = |index: usize| {
        let head = index / SHAPE.head_dim * SHAPE.head_dim..;
        let query = &queries[head.clone()][..SHAPE.head_dim];
        let weights: Vec<f64> = cache.iter().map(|(key, _)| dot(query, &key[head.clone()]).exp2()).collect();
        let values: Vec<f64> = cache.iter().map(|(_, value)| value[index]).collect();
        dot(&weights, &values) / weights.iter().sum::<f64>()
    };
    (0..queries.len()).map(channel).collect()
}

/// The gate's rows hold `log2(e)`, and the other rows `ln 2`.
fn gated(pair: &[f64], gate: Gate) -> f64 {
    let x = pair[0] * LN_2;
    let share = match gate {
        Gate::Silu => 1.0 / (1.0 + (-x).exp()),
        Gate::Gelu => 0.5 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
    };
    x * share * pair[1] / LN_2
}

fn float_logits(plan: &Plan, layers: Layers) -> Vec<f64> {
    let matrices: Vec<_> = plan.linears().iter().map(float_rows).collect();
    let mut caches = vec![Vec::new(); SHAPE.layers];
    let mut logits = Vec::new();
    for (position, &token) in TOKENS.iter().enumerate() {
        let mut unused_matrices = matrices[1..].iter();
        let mut linear = |x: &[f64]| unused_matrices.next().unwrap().iter().map(|row| dot(row, x)).collect::<Vec<_>>();
        let mut norms = plan.norms().iter();
        let add_block = |x: &mut [f64], output: Vec<f64>, norm: &Norm| {
            let output = if layers.applies_output_norms { rms_norm(&output, norm) } else { output };
            x.iter_mut().zip(output).for_each(|(x, addend)| *x += addend);
        };
        let mut x = matrices[0][token as usize].clone();
        for (layer, cache) in caches.iter_mut().enumerate() {
            let (theta, window) = if layer == 0 { (layers.local_theta, layers.window) } else { (1e4, SHAPE.context) };
            let qkv = linear(&rms_norm(&x, norms.next().unwrap()));
            let parts: Vec<&[f64]> = qkv.chunks(SHAPE.query_width()).collect();
            cache.push((rope(parts[1], position, theta), parts[2].to_vec()));
            let mixed = attend(&rope(parts[0], position, theta), &cache[cache.len().saturating_sub(window)..]);
            add_block(&mut x, linear(&mixed), norms.next().unwrap());

            let gate_up = linear(&rms_norm(&x, norms.next().unwrap()));
            let activations: Vec<f64> = gate_up.chunks(2).map(|pair| gated(pair, layers.gate)).collect();
            add_block(&mut x, linear(&activations), norms.next().unwrap());
        }
        logits.extend(linear(&rms_norm(&x, norms.next().unwrap())));
    }
    logits
}

fn plan(format: WeightFormat) -> Arc<Plan> {
    let layers = SeededLayers {
        formats: vec![format],
        gate: Gate::Gelu,
        output_norms: true,
        window: Some(RIGHT.window as u32),
        ..SeededLayers::default()
    };
    let plan = seeded_plan_with(&layers, SHAPE, 1, 0, false).unwrap();
    assert!(matches!(plan.attentions(), [Attention { window: 3, .. }, Attention { window: 64, .. }]));
    Arc::new(plan)
}

fn relative_error(plan: &Arc<Plan>, layers: Layers) -> f64 {
    let row = |(position, &token)| Row { slot: Slot(0), position, token, wants_logits: true, long_rope: false };
    let rows: Vec<Row> = (0..).zip(&TOKENS).map(row).collect();
    let actual = Decoder::new(Arc::clone(plan)).unwrap().step(&rows);
    let expected = float_logits(plan, layers);
    assert_eq!(actual[expected.len()..], [0; TOKENS.len()], "nothing saturates");
    let errors: Vec<f64> = expected.iter().zip(actual).map(|(float, q16)| f64::from(q16) / 65_536.0 - float).collect();
    (dot(&errors, &errors) / dot(&expected, &expected)).sqrt()
}

#[test]
fn each_grouped_format_gives_the_float_model_but_for_the_rounding_of_activations() {
    for &format in &WeightFormat::ALL[1..] {
        let error = relative_error(&plan(format), RIGHT);
        println!("{format:?}: {error:.4}");
        assert!(error < 0.08, "{format:?}: {error}");
    }
}

#[test]
fn a_model_with_other_layers_is_far_off() {
    let plan = plan(WeightFormat::Q8);
    for (name, layers) in [
        ("SiLU", Layers { gate: Gate::Silu, ..RIGHT }),
        ("no norms after the blocks", Layers { applies_output_norms: false, ..RIGHT }),
        ("a longer window", Layers { window: 4, ..RIGHT }),
        ("one RoPE for both layers", Layers { local_theta: 1e4, ..RIGHT }),
    ] {
        let error = relative_error(&plan, layers);
        println!("{name}: {error:.4}");
        assert!(error > 0.16, "{name}: {error}");
    }
}
