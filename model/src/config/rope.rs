//! The RoPE settings, in the spellings of transformers 4 and 5.

use joulemux_kernels::tables::{ONE, RopeScaling, rope_steps};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::decimal::scaled;
use super::family::unsupported;
use crate::Error;
use crate::digests::LoaderVersion;

const ONE_Q32: i128 = 1 << 32;

/// The top level of `config.json`.
#[derive(Deserialize)]
pub(super) struct RopeJson<'a> {
    #[serde(borrow)]
    rope_theta: Option<&'a RawValue>,
    partial_rotary_factor: Option<&'a RawValue>,
    original_max_position_embeddings: Option<&'a RawValue>,
    max_position_embeddings: Option<&'a RawValue>,
    rope_scaling: Option<RopeParameters<'a>>,
    rope_parameters: Option<RopeParameters<'a>>,
}

#[derive(Default, Deserialize)]
struct RopeParameters<'a> {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    #[serde(borrow)]
    rope_theta: Option<&'a RawValue>,
    partial_rotary_factor: Option<&'a RawValue>,
    factor: Option<&'a RawValue>,
    low_freq_factor: Option<&'a RawValue>,
    high_freq_factor: Option<&'a RawValue>,
    original_max_position_embeddings: Option<&'a RawValue>,
}

impl RopeJson<'_> {
    /// See [`rope_steps`]. `settings` is the same file.
    pub(super) fn steps(self, settings: &Value, head_dim: usize, loader: LoaderVersion) -> Result<Vec<u32>, Error> {
        let is_current = loader == LoaderVersion::Current;
        let is_empty = settings["rope_scaling"].as_object().is_some_and(|scaling| scaling.is_empty());
        let (key, mut parameters) = match self.rope_scaling {
            Some(parameters) if !(is_empty && is_current) => ("rope_scaling", parameters),
            _ => ("rope_parameters", self.rope_parameters.unwrap_or_default()),
        };
        if is_current {
            if settings[key].as_object().is_some_and(|parameters| parameters.values().any(Value::is_object)) {
                return Err(unsupported(key, &settings[key], "one set of parameters for all layers"));
            }
            // In transformers, this one setting is taken from the top level first.
            let original = self.original_max_position_embeddings.or(parameters.original_max_position_embeddings);
            parameters.original_max_position_embeddings = original.or(self.max_position_embeddings);
        }
        let scaling = match parameters.rope_type.as_deref().or(parameters.older_type.as_deref()) {
            None | Some("default") => None,
            Some("llama3") => Some(parameters.llama3(key)?),
            Some(other) => return Err(unsupported(&format!("{key}.rope_type"), &other.into(), "default or llama3")),
        };
        if let Some(share) = parameters.partial_rotary_factor.or(self.partial_rotary_factor) {
            scaled("partial_rotary_factor", share, ONE, ONE..=ONE)?;
        }
        let theta_q60 = match parameters.rope_theta.or(self.rope_theta) {
            Some(theta) => scaled("rope_theta", theta, ONE, ONE..=ONE << 40)?,
            None => 10_000 * ONE,
        };
        Ok(rope_steps(theta_q60, head_dim, scaling))
    }
}

impl RopeParameters<'_> {
    fn llama3(&self, key: &str) -> Result<RopeScaling, Error> {
        let at_least = |name: &str, number: Option<&RawValue>, scale: i128, least: i128| {
            let missing = || Error::Unsupported(format!("the model's {key} is of type llama3, but has no {name}"));
            scaled(&format!("{key}.{name}"), number.ok_or_else(missing)?, scale, least..=scale << 30)
        };
        let slow_turns_q32 = at_least("low_freq_factor", self.low_freq_factor, ONE_Q32, 0)?;
        Ok(RopeScaling {
            factor_q32: at_least("factor", self.factor, ONE_Q32, ONE_Q32)? as u64,
            slow_turns_q32: slow_turns_q32 as u64,
            fast_turns_q32: at_least("high_freq_factor", self.high_freq_factor, ONE_Q32, slow_turns_q32 + 1)? as u64,
            original_context: at_least("original_max_position_embeddings", self.original_max_position_embeddings, 1, 1)?
                as u32,
        })
    }
}
