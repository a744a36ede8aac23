//! Reads `config.json` or a GGUF file's metadata, and refuses by name whatever would make the answers wrong.

mod decimal;
mod family;
mod generation;
mod gguf;
mod rope;

use std::ops::RangeInclusive;

use joulemux_kernels::decode::Shape;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

pub(crate) use self::family::Family;
pub(crate) use self::generation::GenerationConfig;
pub use self::generation::SamplingDefaults;
use self::rope::RopeJson;
use crate::Error;
use crate::digests::LoaderVersion;
use crate::files::SmallFile;

/// The most positions that [`Shape`] allows. A model that offers more is used up to here.
const MAX_CONTEXT: u64 = 1 << 19;
/// What a norm allows of its epsilon times its width, in Q48.
const EPSILON_RANGE: RangeInclusive<i128> = 1 << 32..=1 << 52;

pub(crate) struct ModelConfig {
    pub(crate) family: Family,
    pub(crate) shape: Shape,
    pub(crate) tied_head: bool,
    pub(crate) rope_steps: Vec<u32>,
    /// Epsilon times the hidden size, in Q48.
    pub(crate) norm_epsilon: u64,
    /// Epsilon times the head size, in Q48. Zero unless the family has head norms.
    pub(crate) head_norm_epsilon: u64,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) tokenizer_class: Option<String>,
    pub(crate) digest: String,
}

#[derive(Deserialize)]
struct ConfigJson<'a> {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: u64,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(borrow)]
    rms_norm_eps: &'a RawValue,
    eos_token_id: Option<TokenIds>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be a token id or a list of them")]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl From<TokenIds> for Vec<u32> {
    fn from(ids: TokenIds) -> Self {
        match ids {
            TokenIds::One(id) => vec![id],
            TokenIds::Many(ids) => ids,
        }
    }
}

impl ModelConfig {
    pub(crate) fn parse(file: &SmallFile, loader: LoaderVersion) -> Result<Self, Error> {
        // The family comes first: another architecture is to be named, not to be found lacking a field.
        let settings: Value = file.json()?;
        let family = Family::of(&settings)?;
        if loader == LoaderVersion::Current {
            family::check_layers(&settings)?;
        }
        let json: ConfigJson<'_> = file.json()?;
        let rope: RopeJson<'_> = file.json()?;

        let heads = json.num_attention_heads;
        let usual_head_dim = if family == Family::Qwen3 { 128 } else { json.hidden_size / heads.max(1) };
        // Within one window, sliding attention is full attention. So the window becomes the context.
        let window = family.sliding_window(&settings)?.unwrap_or(u64::MAX);
        let shape = Shape {
            layers: json.num_hidden_layers,
            hidden: json.hidden_size,
            intermediate: json.intermediate_size,
            heads,
            kv_heads: json.num_key_value_heads.unwrap_or(heads),
            head_dim: json.head_dim.unwrap_or(usual_head_dim),
            vocabulary: json.vocab_size,
            context: json.max_position_embeddings.min(window).min(MAX_CONTEXT) as usize,
            wide_keys: family == Family::Qwen2,
        };
        shape.check()?;

        let epsilon = |width: usize| {
            let scaled = decimal::scaled("rms_norm_eps", json.rms_norm_eps, (width as i128) << 48, EPSILON_RANGE);
            scaled.map(|epsilon| epsilon as u64)
        };
        Ok(Self {
            family,
            shape,
            tied_head: json.tie_word_embeddings,
            rope_steps: rope.steps(&settings, shape.head_dim, loader)?,
            norm_epsilon: epsilon(shape.hidden)?,
            head_norm_epsilon: if family == Family::Qwen3 { epsilon(shape.head_dim)? } else { 0 },
            end_tokens: json.eos_token_id.map(Vec::from).unwrap_or_default(),
            tokenizer_class: settings["tokenizer_class"].as_str().map(String::from),
            digest: file.digest(),
        })
    }
}

#[cfg(test)]
mod tests;
