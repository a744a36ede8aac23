//! Llama in float64, as its paper describes it. A wrong plan would be wrong on every fabric alike,
//! so only an independent implementation can show it.

use joulemux_model::Model;

use crate::checkpoint::{Checkpoint, TOKENS, logits};

pub(crate) const HEAD_DIM: usize = 32;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(sums: &mut [f64], terms: &[f64]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

fn float_logits(checkpoint: &Checkpoint) -> Vec<Vec<f64>> {
    let weight =
        |name: &str| checkpoint.tensors[&format!("{name}.weight")].1.iter().map(|&w| w.into()).collect::<Vec<f64>>();
    let linear = |name: &str, x: &[f64]| weight(name).chunks(x.len()).map(|row| dot(row, x)).collect::<Vec<_>>();
    let norm = |name: &str, x: &[f64]| {
        let rms = (dot(x, x) / x.len() as f64 + 1e-5).sqrt();
        x.iter().zip(weight(name)).map(|(x, gain)| x / rms * gain).collect::<Vec<_>>()
    };
    let hidden = weight("model.norm").len();
    let mut caches = [Vec::new(), Vec::new()];
    let step = |(position, &token): (usize, &u32)| {
        let mut x = weight("model.embed_tokens")[token as usize * hidden..][..hidden].to_vec();
        for (layer, cache) in caches.iter_mut().enumerate() {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            let normed = norm(&name("input_layernorm"), &x);
            let [q, k, v] = ["q", "k", "v"].map(|part| linear(&name(&format!("self_attn.{part}_proj")), &normed));
            cache.push((rope(k, position), v));
            let mixed = attend(&rope(q, position), cache);
            add(&mut x, &linear(&name("self_attn.o_proj"), &mixed));

            let normed = norm(&name("post_attention_layernorm"), &x);
            let gate = linear(&name("mlp.gate_proj"), &normed);
            let up = linear(&name("mlp.up_proj"), &normed);
            let gated: Vec<f64> = gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            add(&mut x, &linear(&name("mlp.down_proj"), &gated));
        }
        linear("lm_head", &norm("model.norm", &x))
    };
    TOKENS.iter().enumerate().map(step).collect()
}

fn rope(mut heads: Vec<f64>, position: usize) -> Vec<f64> {
    for head in heads.chunks_mut(HEAD_DIM) {
        for i in 0..HEAD_DIM / 2 {
            let (sin, cos) = (position as f64 * 500f64.powf(-2.0 * i as f64 / HEAD_DIM as f64)).sin_cos();
            let a = head[i];
            let b = head[i + HEAD_DIM / 2];
            head[i] = a * cos - b * sin;
            head[i + HEAD_DIM / 2] = b * cos + a * sin;
        }
    }
    heads
}

fn attend(queries: &[f64], cache: &[(Vec<f64>, Vec<f64>)]) -> Vec<f64> {
    let head = |(index, query): (usize, &[f64])| {
        let first = index / 2 * HEAD_DIM;
        let weights: Vec<f64> =
            cache.iter().map(|(key, _)| (dot(query, &key[first..]) / (HEAD_DIM as f64).sqrt()).exp()).collect();
        let mixed =
            |channel: usize| dot(&weights, &cache.iter().map(|(_, value)| value[first + channel]).collect::<Vec<_>>());
        (0..HEAD_DIM).map(|channel| mixed(channel) / weights.iter().sum::<f64>()).collect::<Vec<_>>()
    };
    queries.chunks(HEAD_DIM).enumerate().flat_map(head).collect()
}

/// Of a model's logits, from those of the checkpoint's weights in floats.
pub(crate) fn relative_error(model: &Model, checkpoint: &Checkpoint) -> f64 {
    let expected = float_logits(checkpoint).concat();
    let actual = logits(model, &TOKENS).concat();
    let errors: Vec<f64> =
        actual.iter().zip(&expected).map(|(&actual, expected)| f64::from(actual) / 65_536.0 - expected).collect();
    (dot(&errors, &errors) / dot(&expected, &expected)).sqrt()
}

#[test]
fn the_integer_step_is_the_float_model_but_for_int8_rounding() {
    let mut checkpoint = Checkpoint::new();
    let error = relative_error(&checkpoint.load().unwrap(), &checkpoint);
    assert!(error < 0.05, "{error}");
    // The bound is tight enough to notice a model that is only slightly different.
    checkpoint.config["rope_theta"] = 1000.into();
    let error = relative_error(&checkpoint.load().unwrap(), &checkpoint);
    assert!(error > 0.1, "{error}");
}
