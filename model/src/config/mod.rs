//! Reads `config.json` or a GGUF file's metadata, and refuses by name whatever would make the answers wrong.

mod decimal;
mod family;
mod generation;
mod gguf;
mod layers;
mod refusals;
mod rope;
mod settings;

use std::ops::RangeInclusive;

use joulemux_kernels::decode::Shape;
use serde::Deserialize;

use self::family::FAMILIES;
pub(crate) use self::family::{Family, Heads, TokenizerChoice};
pub(crate) use self::generation::GenerationConfig;
pub use self::generation::SamplingDefaults;
use self::rope::Rope;
use self::settings::Settings;
use crate::Error;
use crate::digests::LoaderVersion;
use crate::files::SmallFile;

/// The most positions that [`Shape`] allows. A model that offers more is used up to here.
const MAX_CONTEXT: usize = 1 << 19;
/// What a norm allows of its epsilon times its width, in Q48.
const EPSILON_RANGE: RangeInclusive<i128> = 1 << 32..=1 << 52;

pub(crate) struct ModelConfig {
    pub(crate) family: &'static Family,
    /// Whether the checkpoint also has tensors for images.
    pub(crate) is_multimodal: bool,
    pub(crate) shape: Shape,
    pub(crate) tied_head: bool,
    pub(crate) layers: Vec<LayerConfig>,
    /// Whether a GGUF file's RoPE factors are LongRoPE's.
    pub(crate) has_long_rope_tensors: bool,
    /// Scores are divided by the root of this, which is from 1 to 65,536.
    pub(crate) score_divisor: usize,
    /// Epsilon times the hidden size, in Q48.
    pub(crate) norm_epsilon: u64,
    /// Epsilon times the head size, in Q48. Zero unless the family has head norms.
    pub(crate) head_norm_epsilon: u64,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) tokenizer_class: Option<String>,
    pub(crate) digest: String,
}

/// What may differ between layers.
pub(crate) struct LayerConfig {
    /// All layers have the same number of steps.
    pub(crate) rope: Rope,
    /// How many positions a token sees. It is the context unless the layer slides.
    pub(crate) window: usize,
}

/// The layers as a model's settings list them.
struct LayerPattern {
    turning: Vec<bool>,
    /// Without this, the window becomes the context: within one window, sliding attention is full attention.
    sliding: Option<Vec<bool>>,
    window: Option<usize>,
    /// Of the layers that see everything, and of those that slide.
    ropes: [Rope; 2],
}

impl LayerPattern {
    /// Cuts the context down to where the pattern holds.
    fn resolve(self, shape: &mut Shape) -> Vec<LayerConfig> {
        let Self { turning, sliding, window, ropes: [full_rope, sliding_rope] } = self;
        let window = window.unwrap_or(usize::MAX);
        if sliding.is_none() {
            shape.context = shape.context.min(window);
        }
        let layer = |(layer, turns): (usize, bool)| {
            let slides = sliding.as_ref().is_some_and(|sliding| sliding[layer]);
            let rope = if slides { &sliding_rope } else { &full_rope };
            LayerConfig {
                rope: if turns { rope.clone() } else { Rope::still(2 * rope.steps.len()) },
                window: if slides { window.min(shape.context) } else { shape.context },
            }
        };
        turning.into_iter().enumerate().map(layer).collect()
    }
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
        let top = Settings::read(file)?;
        let (family, is_multimodal) = find_family(&top)?;
        let settings = if is_multimodal { top.object("text_config")? } else { top.clone() };
        if settings.is_set("model_type") && settings.value("model_type") != family.model_type {
            return Err(settings.unsupported("model_type", family.model_type));
        }
        refusals::check_head(&top, is_multimodal)?;
        refusals::check_unquantised(&top)?;
        refusals::check_features(&settings, family)?;
        if loader == LoaderVersion::Current {
            refusals::check_layers(&top)?;
            refusals::check_layers(&settings)?;
        }
        let settings = settings.with_defaults(family.defaults);

        let mut shape = read_shape(&settings, family)?;
        let turning = layers::turning(&settings, family, shape.layers)?;
        let pattern = LayerPattern {
            // The first release's arithmetic has no windows.
            sliding: if loader == LoaderVersion::Current {
                layers::sliding(&settings, family, &turning)?
            } else {
                None
            },
            turning,
            window: layers::window(&settings, family)?,
            ropes: rope::read(&settings, family, shape.head_dim, loader)?,
        };
        let layers = pattern.resolve(&mut shape);
        let score_divisor = match family.has_query_scalar {
            true => settings.require_scaled("query_pre_attn_scalar", 1, 1..=1 << 16)? as usize,
            false => shape.head_dim,
        };
        let epsilon = |width: usize| settings.require_scaled("rms_norm_eps", (width as i128) << 48, EPSILON_RANGE);
        let end_tokens: Option<TokenIds> = top.or(&settings, "eos_token_id").get("eos_token_id")?;
        let tokenizer_class = top.value("tokenizer_class").as_str().map(String::from);
        Ok(Self {
            family,
            is_multimodal,
            shape,
            tied_head: top.with_defaults(family.defaults).get("tie_word_embeddings")?.unwrap_or(false),
            layers,
            has_long_rope_tensors: false,
            score_divisor,
            norm_epsilon: epsilon(shape.hidden)? as u64,
            head_norm_epsilon: if family.heads == Heads::Norms { epsilon(shape.head_dim)? as u64 } else { 0 },
            end_tokens: end_tokens.map(Vec::from).unwrap_or_default(),
            tokenizer_class,
            digest: file.digest(),
        })
    }
}

/// Also says whether it is the family's multimodal type.
fn find_family(settings: &Settings<'_>) -> Result<(&'static Family, bool), Error> {
    let model_type = settings.value("model_type");
    let names = |family: &Family| [Some(family.model_type), family.multimodal_type].into_iter().flatten();
    let Some(family) = FAMILIES.iter().find(|family| names(family).any(|name| model_type == name)) else {
        let known = Vec::from_iter(FAMILIES.iter().flat_map(names)).join(", ");
        return Err(Error::Unsupported(format!(
            "the model's model_type is {model_type}, and only these are supported: {known}"
        )));
    };
    Ok((family, model_type != family.model_type))
}

fn read_shape(settings: &Settings<'_>, family: &Family) -> Result<Shape, Error> {
    let hidden: usize = settings.require("hidden_size")?;
    let heads: usize = settings.require("num_attention_heads")?;
    let shape = Shape {
        layers: settings.require("num_hidden_layers")?,
        hidden,
        intermediate: settings.require("intermediate_size")?,
        heads,
        kv_heads: settings.get("num_key_value_heads")?.unwrap_or(heads),
        head_dim: settings.get("head_dim")?.unwrap_or(hidden / heads.max(1)),
        vocabulary: settings.require("vocab_size")?,
        context: settings.require::<usize>("max_position_embeddings")?.min(MAX_CONTEXT),
        wide_keys: family.heads == Heads::Biases,
    };
    shape.check()?;
    Ok(shape)
}

#[cfg(test)]
mod tests;
