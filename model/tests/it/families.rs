//! Each family against transformers. `tools/numerics/families.py` made the expected logits.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, FAMILIES, Family, logits};

/// Rounding the weights to int8 causes about 0.023 of this.
const MAX_RELATIVE_ERROR: f64 = 0.04;

fn relative_error(family: &str, change: impl FnOnce(&mut Checkpoint)) -> f64 {
    let Family { mut checkpoint, tokens, logits: expected } = Family::read(family);
    change(&mut checkpoint);
    let actual = logits(&checkpoint.load().unwrap(), &tokens).concat();
    let expected = expected.concat();
    assert_eq!(actual.len(), expected.len());
    let errors =
        actual.iter().zip(&expected).map(|(&actual, expected)| (f64::from(actual) / 65_536.0 - expected).powi(2));
    (errors.sum::<f64>() / expected.iter().map(|logit| logit * logit).sum::<f64>()).sqrt()
}

#[track_caller]
fn assert_clearly_fails(family: &str, change: impl FnOnce(&mut Checkpoint)) {
    let error = relative_error(family, change);
    println!("{family}, made wrong: {error:.4}");
    assert!(error > 3.0 * MAX_RELATIVE_ERROR, "{error}");
}

fn edit(checkpoint: &mut Checkpoint, suffix: &str, edit: impl Fn(&mut Vec<f32>)) {
    for (name, (_, values)) in &mut checkpoint.tensors {
        if name.ends_with(suffix) {
            edit(values);
        }
    }
}

#[test]
fn each_family_gives_the_logits_of_transformers() {
    for family in FAMILIES {
        let error = relative_error(family, |_| ());
        println!("{family}: {error:.4}");
        assert!(error < MAX_RELATIVE_ERROR, "{family}: {error}");
    }
}

#[test]
fn neither_shards_nor_the_float_type_change_a_bit() {
    for family in FAMILIES {
        let run = |dtype, shards| {
            let Family { checkpoint, tokens, .. } = Family::read(family);
            logits(&Checkpoint { dtype, shards, ..checkpoint }.load().unwrap(), &tokens[..4])
        };
        let expected = run(Dtype::BF16, 1);
        for dtype in [Dtype::BF16, Dtype::F16, Dtype::F32] {
            assert_eq!(run(dtype, 3), expected, "{family} in {dtype}");
        }
    }
}

#[test]
fn a_wrong_rope_fails_the_bound() {
    assert_clearly_fails("llama3", |checkpoint| checkpoint.config["rope_scaling"] = Value::Null);
    for (name, value) in [("factor", 2.0), ("low_freq_factor", 0.25), ("high_freq_factor", 1.01)] {
        assert_clearly_fails("llama3", |checkpoint| checkpoint.config["rope_scaling"][name] = value.into());
    }
    assert_clearly_fails("mistral", |checkpoint| checkpoint.config["rope_theta"] = 10_000.into());
}

#[test]
fn a_missing_bias_fails_the_bound() {
    for bias in ["q_proj.bias", "k_proj.bias", "v_proj.bias"] {
        assert_clearly_fails("qwen2", |checkpoint| edit(checkpoint, bias, |values| values.fill(0.0)));
    }
}

#[test]
fn a_wrong_head_norm_fails_the_bound() {
    assert_clearly_fails("qwen3", |checkpoint| {
        checkpoint.config["model_type"] = "llama".into();
        checkpoint.tensors.retain(|name, _| !name.ends_with("_norm.weight"));
    });
    for norm in ["q_norm.weight", "k_norm.weight"] {
        assert_clearly_fails("qwen3", |checkpoint| edit(checkpoint, norm, |gain| gain[..32].reverse()));
        assert_clearly_fails("qwen3", |checkpoint| {
            edit(checkpoint, norm, |gains| {
                for gain in gains {
                    *gain *= 2.0;
                }
            })
        });
    }
}

#[test]
fn transformers_5_spells_the_same_rope() {
    let nested = |checkpoint: &mut Checkpoint| {
        let config = checkpoint.config.as_object_mut().unwrap();
        let mut parameters = config.remove("rope_scaling").unwrap();
        parameters["rope_theta"] = config.remove("rope_theta").unwrap();
        config.extend([("rope_parameters".into(), parameters), ("rope_scaling".into(), json!(null))]);
    };
    assert_eq!(relative_error("llama3", nested), relative_error("llama3", |_| ()));
}
