//! The settings of `config.json` that the decode step lacks, and that would make its answers wrong.

use joulemux_kernels::decode::Gate;
use serde_json::Value;

use super::family::{Family, Heads};
use super::settings::{Settings, unsupported};
use crate::Error;
use crate::shards::{INDEX_FILE, SINGLE_FILE};

/// Classifiers and embedding models have the `model_type` of the generator that they were made from.
pub(super) fn check_head(settings: &Settings<'_>, is_multimodal: bool) -> Result<(), Error> {
    let generates = |name: &Value| {
        let name = name.as_str().unwrap_or_default();
        name.ends_with("ForCausalLM") || (is_multimodal && name.ends_with("ForConditionalGeneration"))
    };
    match settings.value("architectures").as_array().map(Vec::as_slice) {
        Some(names @ [first, ..]) if !names.iter().any(generates) => {
            Err(unsupported("architecture", first, "one that ends in ForCausalLM"))
        }
        _ => Ok(()),
    }
}

pub(super) fn check_unquantised(settings: &Settings<'_>) -> Result<(), Error> {
    let Some(key) = ["quantization_config", "quantization"].into_iter().find(|key| settings.is_set(key)) else {
        return Ok(());
    };
    let method = settings.value(key)["quant_method"].as_str().map(|method| format!(" with {method}"));
    Err(Error::Unsupported(format!(
        "the model is already quantised{} ({key} in config.json); use the BF16, F16 or F32 model that it was made from",
        method.unwrap_or_default()
    )))
}

/// The settings that may only say what the family's description does.
pub(super) fn check_features(settings: &Settings<'_>, family: &Family) -> Result<(), Error> {
    let mut only: Vec<(&str, Value)> = vec![
        ("attention_bias", (family.heads == Heads::Biases).into()),
        ("mlp_bias", false.into()),
        ("rope_interleaved", false.into()),
        ("use_mrope", false.into()),
        ("dual_chunk_attention_config", Value::Null),
    ];
    match family.gate {
        Gate::Silu => only.push(("hidden_act", "silu".into())),
        Gate::Gelu => only.extend([
            ("hidden_activation", "gelu_pytorch_tanh".into()),
            ("attn_logit_softcapping", Value::Null),
            ("final_logit_softcapping", Value::Null),
            ("use_bidirectional_attention", false.into()),
        ]),
    }
    match only.into_iter().find(|(name, supported)| settings.is_set(name) && settings.value(name) != *supported) {
        Some((name, supported)) => Err(settings.unsupported(name, &supported.to_string())),
        None => Ok(()),
    }
}

/// The settings that transformers honours in every family, and that change what a layer is or sees.
pub(super) fn check_layers(settings: &Settings<'_>) -> Result<(), Error> {
    // Transformers takes even `null` for "not causal".
    if settings.has_key("is_causal") && settings.value("is_causal") != true {
        return Err(settings.unsupported("is_causal", "true"));
    }
    let is_set = |name: &&str| settings.is_set(name) && settings.value(name) != Value::Object(Default::default());
    if let Some(name) = ["attention_chunk_size", "per_layer_config"].into_iter().find(is_set) {
        return Err(settings.unsupported(name, "null"));
    }
    if settings.value("transformers_weights").as_str().is_some_and(|file| ![SINGLE_FILE, INDEX_FILE].contains(&file)) {
        return Err(settings.unsupported("transformers_weights", SINGLE_FILE));
    }
    let layer_types = settings.value("layer_types");
    let mut layer_types = layer_types.as_array().into_iter().flatten();
    match layer_types.find(|&kind| kind != "full_attention" && kind != "sliding_attention") {
        Some(kind) => Err(unsupported("layer type", kind, "full_attention or sliding_attention")),
        None => Ok(()),
    }
}
