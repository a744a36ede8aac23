use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use joulemux_model::Model;
use safetensors::Dtype;
use serde_json::json;

use crate::checkpoint::{Checkpoint, TOKENS, logits};

fn logits_of(change: impl FnOnce(&mut Checkpoint)) -> Vec<Vec<i32>> {
    let mut checkpoint = Checkpoint::new();
    change(&mut checkpoint);
    logits(&checkpoint.load().unwrap(), &TOKENS)
}

#[track_caller]
fn assert_refused(cause: &str, change: impl FnOnce(&mut Checkpoint)) {
    let mut checkpoint = Checkpoint::new();
    change(&mut checkpoint);
    let error = checkpoint.load().err().expect("it is refused").to_string();
    assert!(error.contains(cause), "{error}");
    let left_behind = fs::read_dir(checkpoint.folders().converted).into_iter().flatten().count();
    assert_eq!(left_behind, 0);
}

#[test]
fn every_spelling_of_a_model_gives_the_same_logits() {
    let expected = logits_of(|_| ());
    assert_eq!(logits_of(|checkpoint| checkpoint.dtype = Dtype::F16), expected);
    assert_eq!(logits_of(|checkpoint| checkpoint.dtype = Dtype::F32), expected);
    let nested_theta = |checkpoint: &mut Checkpoint| {
        checkpoint.config.as_object_mut().unwrap().remove("rope_theta");
        checkpoint.config["rope_parameters"] = json!({"rope_type": "default", "rope_theta": 500});
    };
    assert_eq!(logits_of(nested_theta), expected);
}

#[test]
fn a_tied_head_needs_no_tensor_of_its_own() {
    let tie = |checkpoint: &mut Checkpoint| checkpoint.config["tie_word_embeddings"] = true.into();
    let remove_head = |checkpoint: &mut Checkpoint| drop(checkpoint.tensors.remove("lm_head.weight"));
    let without_tensor = logits_of(|checkpoint| {
        tie(checkpoint);
        remove_head(checkpoint);
    });
    assert_eq!(logits_of(tie), without_tensor);
    assert_ne!(logits_of(|_| ()), without_tensor);
    assert_refused("lm_head.weight is missing", remove_head);
}

#[test]
fn what_would_give_wrong_answers_is_refused_by_name() {
    for (field, value, cause) in [
        ("model_type", json!("gpt2"), "model_type is \"gpt2\""),
        ("rope_scaling", json!({"rope_type": "yarn"}), "rope_scaling.rope_type is \"yarn\""),
        ("attention_bias", json!(true), "attention_bias is true"),
        ("hidden_act", json!("gelu"), "hidden_act is \"gelu\""),
        ("hidden_size", json!(100), "hidden size is 100"),
        ("num_attention_heads", json!(0), "head count is 0"),
        ("rms_norm_eps", json!(0), "rms_norm_eps of 0"),
        ("intermediate_size", json!(256), "has shape [192, 128], but config.json implies [256, 128]"),
    ] {
        assert_refused(cause, |checkpoint| checkpoint.config[field] = value);
    }
    for value in [f32::NAN, f32::INFINITY, 16_384.0] {
        let name = "model.layers.1.mlp.up_proj.weight";
        assert_refused("up_proj.weight holds a value", |checkpoint| {
            checkpoint.tensors.get_mut(name).unwrap().1[99] = value
        });
    }
}

#[test]
fn a_cut_checkpoint_is_named() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let whole = fs::read(folder.join("model.safetensors")).unwrap();
    for length in [0, 7, 100, whole.len() - 1] {
        fs::write(folder.join("model.safetensors"), &whole[..length]).unwrap();
        let error = checkpoint.load_from(&folder).err().unwrap().to_string();
        assert!(error.contains("model.safetensors: not a whole safetensors file"), "{error}");
    }
}

#[test]
fn converted_weights_are_reused_unless_they_are_damaged_or_stale() {
    let mut checkpoint = Checkpoint::new();
    let (folder, folders) = (checkpoint.write(), checkpoint.folders());
    let load = || {
        let converted = AtomicBool::new(false);
        let model = Model::load(folder.to_str().unwrap(), &folders, &|_| converted.store(true, Ordering::Relaxed));
        (converted.into_inner(), logits(&model.unwrap(), &TOKENS))
    };
    let (converted, expected) = load();
    assert!(converted);
    assert_eq!(load(), (false, expected.clone()));

    let cached = fs::read_dir(&folders.converted).unwrap().next().unwrap().unwrap().path();
    let mut bytes = fs::read(&cached).unwrap();
    bytes[400] ^= 1;
    fs::write(&cached, bytes).unwrap();
    assert_eq!(load(), (true, expected.clone()));

    checkpoint.tensors.get_mut("lm_head.weight").unwrap().1[0] = 1.0;
    checkpoint.write();
    assert_ne!(load().1, expected);
}
