use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use joulemux_model::Model;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;
use safetensors::Dtype;
use serde_json::json;
use sha2::{Digest, Sha256};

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
    let beside_empty_scaling = |checkpoint: &mut Checkpoint| {
        nested_theta(checkpoint);
        checkpoint.config["rope_scaling"] = json!({});
    };
    assert_eq!(logits_of(beside_empty_scaling), expected);
    assert_eq!(logits_of(|checkpoint| checkpoint.config["is_causal"] = true.into()), expected);
}

#[test]
fn tied_weights_may_be_saved_under_either_name_and_a_head_that_differs_is_used() {
    const NAMES: [&str; 2] = ["model.embed_tokens.weight", "lm_head.weight"];
    let saved_as = |names: &[&str], is_tied: bool| {
        let mut checkpoint = Checkpoint::new();
        checkpoint.config["tie_word_embeddings"] = is_tied.into();
        let [embedding, _] = NAMES.map(|name| checkpoint.tensors.remove(name).unwrap());
        checkpoint.tensors.extend(names.iter().map(|&name| (name.into(), embedding.clone())));
        let model = checkpoint.load().unwrap();
        (logits(&model, &TOKENS), model.plan().linears().len())
    };
    let (expected, untied_matrices) = saved_as(&NAMES, false);
    for names in [&NAMES[..1], &NAMES[1..], &NAMES] {
        assert_eq!(saved_as(names, true), (expected.clone(), untied_matrices - 1), "{names:?}");
    }
    let own_head = logits_of(|_| ());
    assert_eq!(logits_of(|checkpoint| checkpoint.config["tie_word_embeddings"] = true.into()), own_head);
    assert_ne!(own_head, expected);
    assert_refused("lm_head.weight is missing", |checkpoint| {
        checkpoint.tensors.remove(NAMES[1]);
    });
}

#[test]
fn every_tensor_is_used_or_named() {
    let add = |name: &'static str| {
        move |checkpoint: &mut Checkpoint| {
            checkpoint.tensors.insert(name.into(), (vec![128], vec![1.0; 128]));
        }
    };
    for name in ["model.layers.0.mlp.ffn_layernorm.weight", "model.layers.1.self_attn.o_proj.bias", "lm_head.bias"] {
        assert_refused(name, add(name));
    }
    assert_refused("model.layers.1.input_layernorm.weight", |checkpoint| {
        checkpoint.config["num_hidden_layers"] = 1.into()
    });
    assert_eq!(logits_of(add("model.layers.0.self_attn.rotary_emb.inv_freq")), logits_of(|_| ()));
    assert_refused("has an adapter", |checkpoint| {
        let folder = checkpoint.write();
        fs::write(folder.join("adapter_config.json"), "{}").unwrap();
        fs::write(folder.join("adapter_model.safetensors"), "").unwrap();
    });
}

#[test]
fn the_original_context_of_llama3_scaling_is_found_where_transformers_looks() {
    let with = |top_level: Option<u32>, nested: Option<u32>| {
        logits_of(|checkpoint| {
            checkpoint.config["original_max_position_embeddings"] = top_level.into();
            checkpoint.config["rope_scaling"] = json!({
                "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                "original_max_position_embeddings": nested,
            });
        })
    };
    assert_eq!(with(Some(16), Some(64)), with(None, Some(16)));
    assert_eq!(with(None, None), with(None, Some(64)));
    assert_ne!(with(None, Some(16)), with(None, Some(64)));
}

#[test]
fn what_would_give_wrong_answers_is_refused_by_name() {
    for (field, value, cause) in [
        ("model_type", json!("gpt2"), "model_type is \"gpt2\""),
        ("rope_scaling", json!({"rope_type": "dynamic"}), "rope_scaling.rope_type is \"dynamic\""),
        ("rope_scaling", json!({"type": "linear", "factor": 0.1}), "rope_scaling.factor of 0.1"),
        ("rope_scaling", json!({"type": "yarn", "factor": 1e9}), "attention factor is from 0.5 to 2"),
        ("rope_parameters", json!({"rope_type": "longrope"}), "rope_parameters has no short_factor"),
        ("rope_scaling", json!({"type": "longrope", "short_factor": [1]}), "only a list of 16 factors"),
        ("rope_scaling", json!({"rope_type": "llama3", "low_freq_factor": 1}), "has no factor"),
        ("rope_parameters", json!({"full_attention": {"rope_theta": 9}}), "one set of parameters"),
        ("is_causal", json!(false), "is_causal is false"),
        ("attention_chunk_size", json!(8), "attention_chunk_size is 8"),
        ("per_layer_config", json!({"1": {"rms_norm_eps": 0.1}}), "per_layer_config is"),
        ("layer_types", json!(["full_attention", "linear_attention"]), "linear_attention"),
        ("transformers_weights", json!("other.safetensors"), "other.safetensors"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor of 0.5"),
        ("model_type", json!("qwen3_moe"), "model_type is \"qwen3_moe\""),
        ("model_type", json!("qwen2"), "q_proj.bias is missing"),
        ("model_type", json!("qwen3"), "q_norm.weight is missing"),
        ("model_type", json!("phimoe"), "model_type is \"phimoe\""),
        ("model_type", json!("gemma3n_text"), "model_type is \"gemma3n_text\""),
        ("model_type", json!("phi3"), "qkv_proj.weight is missing"),
        ("architectures", json!(["LlamaForConditionalGeneration"]), "LlamaForConditionalGeneration"),
        ("architectures", json!(["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        ("quantization_config", json!({"quant_method": "awq", "bits": 4}), "already quantised with awq"),
        ("quantization", json!({"group_size": 64, "bits": 4}), "already quantised"),
        ("sliding_window", json!(0), "sliding_window is 0"),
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
fn a_byte_order_mark_and_crlf_change_nothing() {
    let checkpoint = Checkpoint { shards: 2, ..Checkpoint::new() };
    let folder = checkpoint.write();
    fs::write(folder.join("generation_config.json"), r#"{"eos_token_id": [0, 7]}"#).unwrap();
    fs::write(folder.join("tokenizer_config.json"), "{}").unwrap();
    fs::write(folder.join("chat_template.jinja"), "w1\nw2").unwrap();
    let describe = || {
        let model = checkpoint.load_from(&folder).unwrap();
        let end_tokens: Vec<u32> = (0..40).filter(|&token| model.is_end_token(token)).collect();
        (end_tokens, model.digests().chat_template.clone(), model.encode("w3 w9").unwrap(), logits(&model, &TOKENS))
    };
    let expected = describe();
    assert_eq!(expected.0, [0, 7]);
    let digest = hex::encode(Sha256::digest(fs::read(folder.join("generation_config.json")).unwrap()));
    assert_eq!(checkpoint.load_from(&folder).unwrap().digests().generation_config, Some(digest));
    for path in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().unwrap() != "safetensors" {
            let text = fs::read_to_string(&path).unwrap().replace(',', ",\n").replace('\n', "\r\n");
            fs::write(&path, format!("\u{feff}{text}")).unwrap();
        }
    }
    assert_eq!(describe(), expected);
}

#[test]
fn every_shard_is_in_the_digest_and_a_faulty_one_is_named() {
    let checkpoint = Checkpoint { shards: 2, ..Checkpoint::new() };
    let folder = checkpoint.write();
    let names = [1, 2].map(|shard| format!("model-0000{shard}-of-00002.safetensors"));
    let line =
        |name: &String| format!("{}  {name}\n", hex::encode(Sha256::digest(fs::read(folder.join(name)).unwrap())));
    let digest = hex::encode(Sha256::digest(names.iter().map(line).collect::<String>()));
    assert_eq!(checkpoint.load_from(&folder).unwrap().digests().weights, digest);

    let error = || checkpoint.load_from(&folder).err().unwrap().to_string();
    fs::copy(folder.join(&names[0]), folder.join(&names[1])).unwrap();
    assert!(error().contains(&format!("is also in {}", names[0])), "{}", error());
    fs::remove_file(folder.join(&names[1])).unwrap();
    assert!(error().contains(&names[1]), "{}", error());
}

#[test]
fn a_changed_header_or_converted_file_gives_an_error_or_the_same_logits() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let weights = folder.join("model.safetensors");
    let expected = logits(&checkpoint.load_from(&folder).unwrap(), &[3]);
    let converted = fs::read_dir(checkpoint.folders().converted).unwrap().next().unwrap().unwrap().path();
    let config = joulemux_testing::proptest_config(64);
    let header_bytes = 8 + u64::from_le_bytes(*fs::read(&weights).unwrap().first_chunk().unwrap()) as usize;
    for (path, span, may_fail) in [(&converted, usize::MAX, false), (&weights, header_bytes, true)] {
        let whole = fs::read(path).unwrap();
        let property = |(at, byte): (Index, u8)| {
            let mut bytes = whole.clone();
            bytes[at.index(span.min(whole.len()))] = byte;
            fs::write(path, bytes).unwrap();
            match checkpoint.load_from(&folder) {
                Ok(model) => prop_assert_eq!(&logits(&model, &[3]), &expected),
                Err(error) => {
                    prop_assert!(may_fail && error.to_string().contains(folder.to_str().unwrap()), "{}", error)
                }
            }
            Ok(())
        };
        TestRunner::new(config.clone()).run(&(any::<Index>(), select(&b"0189,-[\"\xff"[..])), property).unwrap();
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_conversion_has_no_file_until_it_is_whole() {
    let checkpoint = Checkpoint::new();
    let folder = checkpoint.write();
    let folders = checkpoint.folders();
    let reported = AtomicBool::new(false);
    let files = || fs::read_dir(&folders.converted).unwrap().count();
    // What is there during a report is what a kill at that moment would leave.
    let look = |_: joulemux_model::Progress<'_>| {
        reported.store(true, Ordering::Relaxed);
        assert_eq!(files(), 0);
    };
    Model::load(folder.to_str().unwrap(), &folders, &look).unwrap();
    assert_eq!((reported.into_inner(), files()), (true, 1));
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
    let folder = checkpoint.write();
    let folders = checkpoint.folders();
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
