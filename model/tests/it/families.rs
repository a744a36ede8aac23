//! Each family against transformers. `tools/numerics/families.py` made the expected logits.

use std::sync::Arc;

use joulemux_kernels::cpu::{Decoder, Isa};
use joulemux_kernels::decode::{MAX_STEP_ROWS, Row, Slot};
use joulemux_model::{FloatModel, Model};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, FAMILIES, Family, logits};

/// Rounding the weights to int8 causes about 0.023 of this.
pub(crate) const MAX_RELATIVE_ERROR: f64 = 0.04;

/// The expected logits have three decimals.
const MAX_FLOAT_ERROR: f64 = 0.001;
/// That of `LONG_TOKENS` in the script.
const LONG_TEXT_LEN: u32 = 3000;

/// Of Q16 logits.
pub(crate) fn relative_error(actual: &[Vec<i32>], expected: &[Vec<f64>]) -> f64 {
    distance(actual.concat().into_iter().map(|logit| f64::from(logit) / 65_536.0).collect(), expected)
}

fn distance(actual: Vec<f64>, expected: &[Vec<f64>]) -> f64 {
    let expected = expected.concat();
    assert_eq!(actual.len(), expected.len());
    let errors = actual.iter().zip(&expected).map(|(actual, expected)| (actual - expected).powi(2));
    (errors.sum::<f64>() / expected.iter().map(|logit| logit * logit).sum::<f64>()).sqrt()
}

fn error_of(family: &str, change: impl FnOnce(&mut Checkpoint)) -> f64 {
    let Family { mut checkpoint, tokens, logits: expected, .. } = Family::read(family);
    change(&mut checkpoint);
    relative_error(&logits(&checkpoint.load().unwrap(), &tokens), &expected)
}

fn error_of_float_pass(family: &str, change: impl FnOnce(&mut Checkpoint)) -> f64 {
    let Family { mut checkpoint, tokens, logits: expected, .. } = Family::read(family);
    change(&mut checkpoint);
    let model = FloatModel::open(checkpoint.write().to_str().unwrap(), &checkpoint.folders(), &|_| ()).unwrap();
    let logits = model.logits(&model.final_states(&tokens, &|_| ()).unwrap()).unwrap();
    distance(logits.into_iter().map(f64::from).collect(), &expected)
}

fn error_after_long_text(family: &str, change: impl FnOnce(&mut Checkpoint)) -> f64 {
    let Family { mut checkpoint, last_logits_of_long_text: expected, .. } = Family::read(family);
    change(&mut checkpoint);
    relative_error(&last_logits_of_long_text(&checkpoint.load().unwrap(), expected.len() as u32), &expected)
}

/// On the CPU's own kernels, since the reference would take minutes.
fn last_logits_of_long_text(model: &Model, count: u32) -> Vec<Vec<i32>> {
    let row = |position: u32| Row {
        slot: Slot(0),
        position,
        token: (7 * position * position + 11 * position + position / 37 + 3) % 37,
        wants_logits: position + count >= LONG_TEXT_LEN,
        long_rope: model.plan().takes_long_rope(LONG_TEXT_LEN as usize),
    };
    let vocabulary = model.plan().shape().vocabulary;
    let mut decoder = Decoder::new(Isa::available()[0], Arc::clone(model.plan())).unwrap();
    let mut logits = Vec::new();
    for rows in Vec::from_iter((0..LONG_TEXT_LEN).map(row)).chunks(MAX_STEP_ROWS) {
        let logits_len = rows.iter().filter(|row| row.wants_logits).count() * vocabulary;
        let mut out = vec![0; logits_len + rows.len()];
        decoder.step(rows, &mut out);
        assert!(out[logits_len..].iter().all(|&flags| flags == 0), "nothing saturates");
        logits.extend(out[..logits_len].chunks(vocabulary).map(Vec::from));
    }
    logits
}

#[track_caller]
fn assert_clearly_fails(family: &str, change: impl FnOnce(&mut Checkpoint)) {
    let error = error_of(family, change);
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
        let error = error_of(family, |_| ());
        println!("{family}: {error:.4}");
        assert!(error < MAX_RELATIVE_ERROR, "{family}: {error}");
    }
}

#[test]
fn each_family_gives_the_logits_of_transformers_after_thousands_of_positions() {
    for family in FAMILIES {
        let error = error_after_long_text(family, |_| ());
        println!("{family}, after a long text: {error:.4}");
        assert!(error < MAX_RELATIVE_ERROR, "{family}: {error}");
    }
}

#[test]
fn the_float_pass_of_each_family_is_that_of_transformers() {
    for family in FAMILIES {
        let error = error_of_float_pass(family, |_| ());
        assert!(error < MAX_FLOAT_ERROR, "{family}: {error}");
    }
    // This one is too slight for the integers' bound.
    let error = error_of_float_pass("gemma3", |checkpoint| checkpoint.config["rope_scaling"] = Value::Null);
    assert!(error > 10.0 * MAX_FLOAT_ERROR, "{error}");
}

#[test]
fn a_wrong_setting_of_layers_or_of_rope_fails_the_bound() {
    for (family, name, value) in [
        ("smollm3", "no_rope_layers", json!([1, 0, 1, 1])),
        ("phi4", "partial_rotary_factor", json!(0.75)),
        ("phi4_mini", "max_position_embeddings", json!(2048)),
        ("gemma3", "sliding_window", json!(13)),
        ("gemma3", "rope_local_base_freq", json!(1000)),
        ("gemma3", "query_pre_attn_scalar", json!(32)),
    ] {
        assert_clearly_fails(family, |checkpoint| checkpoint.config[name] = value);
    }
    for (name, value) in [("attention_factor", 1), ("original_max_position_embeddings", 4096)] {
        assert_clearly_fails("qwen3_yarn", |checkpoint| checkpoint.config["rope_scaling"][name] = value.into());
    }
    assert_clearly_fails("phi4_mini", |checkpoint| {
        checkpoint.config["rope_scaling"]["short_factor"] = checkpoint.config["rope_scaling"]["long_factor"].clone();
    });
    let error = error_after_long_text("phi4_mini", |checkpoint| {
        checkpoint.config["rope_scaling"]["long_factor"] = checkpoint.config["rope_scaling"]["short_factor"].clone();
    });
    assert!(error > 3.0 * MAX_RELATIVE_ERROR, "{error}");
    let error = error_after_long_text("mistral", |checkpoint| checkpoint.config["sliding_window"] = Value::Null);
    assert!(error > 3.0 * MAX_RELATIVE_ERROR, "{error}");
}

#[test]
fn a_multimodal_checkpoint_may_have_either_prefix_and_only_its_image_tensors_are_passed_over() {
    let renamed = |checkpoint: &mut Checkpoint| {
        let rename = |name: String| format!("model.{}", name.replace("language_model.model.", "language_model."));
        let tensors = std::mem::take(&mut checkpoint.tensors);
        checkpoint.tensors = tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
    };
    assert_eq!(error_of("gemma3_multimodal", renamed), error_of("gemma3_multimodal", |_| ()));
    for (family, name) in [("gemma3_multimodal", "audio_tower.weight"), ("gemma3", "vision_tower.weight")] {
        let mut checkpoint = Family::read(family).checkpoint;
        checkpoint.tensors.insert(name.into(), (vec![1], vec![1.0]));
        assert!(checkpoint.load().err().unwrap().to_string().contains(name));
    }
}

#[test]
fn what_a_gemma_may_have_and_the_decode_step_lacks_is_refused_by_name() {
    for (name, value) in [
        ("final_logit_softcapping", json!(30)),
        ("use_bidirectional_attention", json!(true)),
        ("hidden_activation", json!("gelu")),
        ("layer_types", json!(["full_attention"])),
        ("model_type", json!("gemma2")),
    ] {
        let mut checkpoint = Family::read("gemma3_multimodal").checkpoint;
        checkpoint.config["text_config"][name] = value.clone();
        let error = checkpoint.load().err().unwrap().to_string();
        assert!(error.contains(&format!("text_config.{name} is {value}")), "{error}");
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
    assert_eq!(error_of("llama3", nested), error_of("llama3", |_| ()));
}

#[test]
fn transformers_5_spells_the_same_two_ropes_of_a_gemma() {
    let nested = |checkpoint: &mut Checkpoint| {
        let config = checkpoint.config.as_object_mut().unwrap();
        let mut full = config.remove("rope_scaling").unwrap();
        full["rope_theta"] = config.remove("rope_theta").unwrap();
        let sliding = json!({"rope_type": "default", "rope_theta": config.remove("rope_local_base_freq")});
        config.remove("sliding_window_pattern");
        config.insert("layer_types".into(), json!(["sliding_attention", "full_attention"]));
        config.insert("rope_parameters".into(), json!({"full_attention": full, "sliding_attention": sliding}));
    };
    assert_eq!(error_of("gemma3", nested), error_of("gemma3", |_| ()));
}
