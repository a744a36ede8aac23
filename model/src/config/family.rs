//! Which family a model belongs to, and the settings that would make its answers wrong.

use serde_json::Value;

use crate::Error;
use crate::shards::{INDEX_FILE, SINGLE_FILE};

/// The architectures that the decode step can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    /// Llama with a sliding window, unless that is turned off.
    Mistral,
    /// Llama with biases on its queries, keys and values. Qwen2.5 is of this type too.
    Qwen2,
    /// Llama with a norm on each query and key head.
    Qwen3,
}

const FAMILIES: [(&str, Family); 4] =
    [("llama", Family::Llama), ("mistral", Family::Mistral), ("qwen2", Family::Qwen2), ("qwen3", Family::Qwen3)];
/// What transformers assumes of Mistral and Qwen when `sliding_window` is left out.
const DEFAULT_WINDOW: u64 = 4096;

impl Family {
    /// Refuses by name whatever the decode step does not have.
    pub(super) fn of(config: &Value) -> Result<Self, Error> {
        let Some(&(_, family)) = FAMILIES.iter().find(|(name, _)| config["model_type"] == *name) else {
            let model_type = &config["model_type"];
            let known = FAMILIES.map(|(name, _)| name).join(", ");
            return Err(Error::Unsupported(format!(
                "the model's model_type is {model_type}, and only these are supported: {known}"
            )));
        };
        check_head(config)?;
        check_unquantised(config)?;
        let only: [(&str, Value); 6] = [
            ("hidden_act", "silu".into()),
            ("attention_bias", (family == Self::Qwen2).into()),
            ("mlp_bias", false.into()),
            ("rope_interleaved", false.into()),
            ("use_mrope", false.into()),
            ("dual_chunk_attention_config", Value::Null),
        ];
        match only.into_iter().find(|(name, supported)| !config[name].is_null() && config[name] != *supported) {
            Some((name, supported)) => Err(unsupported(name, &config[name], &supported.to_string())),
            None => Ok(family),
        }
    }

    /// How many positions a token sees, if some layer does not see them all.
    pub(super) fn sliding_window(self, config: &Value) -> Result<Option<u64>, Error> {
        let slides = match self {
            Self::Llama => config.get("sliding_window").is_some(),
            Self::Mistral => true,
            Self::Qwen2 | Self::Qwen3 => config["use_sliding_window"] == true,
        };
        if !slides {
            return Ok(None);
        }
        match config.get("sliding_window") {
            None => Ok(Some(DEFAULT_WINDOW)),
            Some(Value::Null) => Ok(None),
            Some(value) => match value.as_u64() {
                Some(window @ 1..) => Ok(Some(window)),
                _ => Err(unsupported("sliding_window", value, "a count of tokens")),
            },
        }
    }
}

/// The settings that transformers honours in every family, and that change what a layer is or sees.
pub(super) fn check_layers(config: &Value) -> Result<(), Error> {
    // Transformers takes even `null` for "not causal".
    if let Some(value) = config.get("is_causal").filter(|&value| value != true) {
        return Err(unsupported("is_causal", value, "true"));
    }
    let is_set = |name: &&str| !config[name].is_null() && config[name] != Value::Object(Default::default());
    if let Some(name) = ["attention_chunk_size", "per_layer_config"].into_iter().find(is_set) {
        return Err(unsupported(name, &config[name], "null"));
    }
    if let Some(file) = config["transformers_weights"].as_str().filter(|file| ![SINGLE_FILE, INDEX_FILE].contains(file))
    {
        return Err(unsupported("transformers_weights", &file.into(), SINGLE_FILE));
    }
    let mut layer_types = config["layer_types"].as_array().into_iter().flatten();
    match layer_types.find(|&kind| kind != "full_attention" && kind != "sliding_attention") {
        Some(kind) => Err(unsupported("layer type", kind, "full_attention or sliding_attention")),
        None => Ok(()),
    }
}

pub(super) fn unsupported(name: &str, value: &Value, supported: &str) -> Error {
    Error::Unsupported(format!("the model's {name} is {value}, and only {supported} is supported"))
}

/// Classifiers and embedding models have the `model_type` of the generator that they were made from.
fn check_head(config: &Value) -> Result<(), Error> {
    let generates = |name: &Value| name.as_str().is_some_and(|name| name.ends_with("ForCausalLM"));
    match config["architectures"].as_array().map(Vec::as_slice) {
        Some(names @ [first, ..]) if !names.iter().any(generates) => {
            Err(unsupported("architecture", first, "one that ends in ForCausalLM"))
        }
        _ => Ok(()),
    }
}

fn check_unquantised(config: &Value) -> Result<(), Error> {
    let Some(key) = ["quantization_config", "quantization"].into_iter().find(|key| !config[key].is_null()) else {
        return Ok(());
    };
    let method = config[key]["quant_method"].as_str().map(|method| format!(" with {method}")).unwrap_or_default();
    Err(Error::Unsupported(format!(
        "the model is already quantised{method} ({key} in config.json); \
         use the BF16, F16 or F32 model that it was made from"
    )))
}
