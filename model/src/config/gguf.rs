//! Reads a model's settings from a GGUF file's metadata, and refuses by name whatever would make the answers wrong.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;

use joulemux_kernels::decode::Shape;
use joulemux_kernels::rope::{Blend, Scaling};
use joulemux_kernels::tables::ONE;

use super::decimal::scaled_text;
use super::family::{FAMILIES, RopeUse, Windows};
use super::generation::GenerationJson;
use super::layers::all_but_every;
use super::rope::{AMPLITUDE_RANGE, FACTOR_RANGE, ONE_Q32, Rope, THETA_RANGE, yarn_amplitude};
use super::settings::unsupported;
use super::{EPSILON_RANGE, Family, Heads, LayerPattern, MAX_CONTEXT, ModelConfig, SamplingDefaults};
use crate::Error;
use crate::gguf::{Header, Metadata};

/// What the files do not hold, and llama.cpp assumes: SmolLM3's layers without RoPE, and Gemma 3's without a window.
const NO_ROPE_PERIOD: NonZeroUsize = NonZeroUsize::new(4).unwrap();
const FULL_ATTENTION_PERIOD: NonZeroUsize = NonZeroUsize::new(6).unwrap();
/// Gemma 3 27B is known by its layers. It alone divides its scores by the hidden size's share of a head.
const LAYERS_OF_GEMMA_27B: usize = 62;
/// Settings of an architecture that the decode step lacks, with the value that turns each off.
const ABSENT_FEATURES: [(&str, &str); 9] = [
    ("pooling_type", "0"),
    ("attention.scale", "0"),
    ("attention.clamp_kqv", "0"),
    ("attention.max_alibi_bias", "0"),
    ("attn_logit_softcapping", "0"),
    ("final_logit_softcapping", "0"),
    ("rope.scaling.yarn_attn_factor", "1"),
    ("rope.scaling.yarn_ext_factor", "1"),
    ("rope.scaling.yarn_log_multiplier", "0"),
];
/// llama.cpp's samplers that ours lacks, likewise.
const UNAPPLIED: [(&str, &str); 4] =
    [("min_p", "0"), ("penalty_repeat", "1"), ("xtc_probability", "0"), ("mirostat", "0")];

/// The keys that start with the architecture's name.
struct ArchitectureKeys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl ModelConfig {
    /// End tokens belong to the file's vocabulary, so there are none here.
    pub(crate) fn from_gguf(header: &Header) -> Result<Self, Error> {
        let (family, settings) = ArchitectureKeys::find(&header.metadata)?;
        settings.refuse_absent_features()?;
        // Such files also leave out their RoPE scaling, so the usual defaults would give wrong answers.
        let theta_key = settings.key("rope.freq_base");
        if family.rope == RopeUse::ByLayerType && header.metadata.decimal(&theta_key)?.is_none() {
            return Err(Error::Unsupported(format!(
                "the model has no {theta_key}, like Ollama's own files of Gemma 3, which are not supported; \
                 use one from llama.cpp's converter, such as ggml-org/gemma-3-4b-it-GGUF:Q4_K_M"
            )));
        }
        let mut shape = settings.shape(family)?;
        let layers = settings.layer_pattern(family, &shape)?.resolve(&mut shape);
        let epsilon_key = settings.key("attention.layer_norm_rms_epsilon");
        let epsilon = header.metadata.require(&epsilon_key, Metadata::decimal)?;
        let epsilon = |width: usize| scaled_text(&epsilon_key, &epsilon, (width as i128) << 48, EPSILON_RANGE);
        let is_gemma_27b = family.has_query_scalar && shape.layers == LAYERS_OF_GEMMA_27B;
        Ok(Self {
            family,
            is_multimodal: false,
            shape,
            // A file has a head of its own only if it has that tensor.
            tied_head: true,
            layers,
            has_long_rope_tensors: family.rope == RopeUse::PartOfHead,
            score_divisor: if is_gemma_27b { (shape.hidden / shape.heads).max(1) } else { shape.head_dim },
            norm_epsilon: epsilon(shape.hidden)? as u64,
            head_norm_epsilon: if family.heads == Heads::Norms { epsilon(shape.head_dim)? as u64 } else { 0 },
            end_tokens: Vec::new(),
            tokenizer_class: None,
            digest: header.digest.clone(),
        })
    }
}

impl<'a> ArchitectureKeys<'a> {
    fn find(metadata: &'a Metadata) -> Result<(&'static Family, Self), Error> {
        match metadata.text("general.type")? {
            None | Some("model") => {}
            Some("adapter") => {
                let detail = "the file is an adapter, which is not supported; merge it into its model's weights";
                return Err(Error::Unsupported(detail.into()));
            }
            Some(other) => return Err(unsupported("general.type", &other.into(), "model")),
        }
        let architecture = metadata.require("general.architecture", Metadata::text)?;
        let Some(family) = FAMILIES.iter().find(|family| family.gguf_architecture == architecture) else {
            let mut known = Vec::from_iter(FAMILIES.iter().map(|family| family.gguf_architecture));
            known.dedup();
            let known = known.join(", ");
            return Err(Error::Unsupported(format!(
                "the model's general.architecture is {architecture:?}, and only these are supported: {known}"
            )));
        };
        Ok((family, Self { metadata, architecture }))
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn count(&self, name: &str) -> Result<Option<usize>, Error> {
        self.metadata.count(&self.key(name))
    }

    fn required_count(&self, name: &str) -> Result<usize, Error> {
        self.metadata.require(&self.key(name), Metadata::count)
    }

    /// The setting times `scale`, rounded down, which must lie in `range`.
    fn scaled(&self, name: &str, scale: i128, range: RangeInclusive<i128>) -> Result<Option<i128>, Error> {
        let key = self.key(name);
        self.metadata.decimal(&key)?.map(|number| scaled_text(&key, &number, scale, range)).transpose()
    }

    /// Refuses a number that is set, and is none of `supported`.
    fn allow_only(&self, name: &str, supported: &[&str]) -> Result<(), Error> {
        let key = self.key(name);
        match self.metadata.decimal(&key)? {
            Some(value) if !supported.contains(&&*value) => {
                Err(Error::Unsupported(format!("the model's {key} is {value}, and only {} is supported", supported[0])))
            }
            _ => Ok(()),
        }
    }

    fn refuse_absent_features(&self) -> Result<(), Error> {
        if let Some(experts @ 1..) = self.count("expert_count")? {
            let key = self.key("expert_count");
            return Err(Error::Unsupported(format!(
                "the model is a mixture of experts ({key} is {experts}), which is not supported"
            )));
        }
        let causal_key = self.key("attention.causal");
        if self.metadata.flag(&causal_key)? == Some(false) {
            return Err(unsupported(&causal_key, &false.into(), "true"));
        }
        ABSENT_FEATURES.into_iter().try_for_each(|(name, off)| self.allow_only(name, &[off]))
    }

    fn layer_pattern(&self, family: &Family, shape: &Shape) -> Result<LayerPattern, Error> {
        let window = self.count("attention.sliding_window")?.filter(|&window| window > 0);
        let sliding = match family.windows {
            Windows::EveryLayer => Some(vec![true; shape.layers]),
            Windows::Pattern if window.is_some() => {
                // A period of 0 leaves no layer that sees everything.
                let period = self.count("attention.sliding_window_pattern")?;
                let period = period.map_or(Some(FULL_ATTENTION_PERIOD), NonZeroUsize::new);
                Some(all_but_every(period.unwrap_or(NonZeroUsize::MAX), shape.layers))
            }
            // The files of the others do not say which layers slide.
            _ => None,
        };
        let turning = match family.rope {
            RopeUse::SomeLayers => all_but_every(NO_ROPE_PERIOD, shape.layers),
            _ => vec![true; shape.layers],
        };
        let rope = self.rope(family, shape)?;
        let sliding_rope = match family.rope {
            RopeUse::ByLayerType => Rope::new(self.theta_q60("rope.freq_base_swa")?, shape.head_dim, None),
            _ => rope.clone(),
        };
        Ok(LayerPattern { turning, sliding, window, ropes: [rope, sliding_rope] })
    }

    fn theta_q60(&self, name: &str) -> Result<i128, Error> {
        Ok(self.scaled(name, ONE, THETA_RANGE)?.unwrap_or(10_000 * ONE))
    }

    /// The factors of Llama 3 and of LongRoPE are no settings, but tensors.
    fn rope(&self, family: &Family, shape: &Shape) -> Result<Rope, Error> {
        let theta_q60 = self.theta_q60("rope.freq_base")?;
        let original_context = self.scaled("rope.scaling.original_context_length", 1, 1..=1 << 30)?;
        let original_context = original_context.map_or(shape.context, |context| context as usize);
        let channels = self.turned_channels(family, shape.head_dim)?;
        let scaling = self.rope_scaling(channels, original_context)?;
        let mut rope = Rope::new(theta_q60, channels, scaling.as_ref());
        if let Some(Scaling::Yarn { blend, .. }) = scaling {
            rope.amplitude_q60 = yarn_amplitude(blend.factor_q32.into(), ONE_Q32);
        }
        if family.rope == RopeUse::PartOfHead && scaling.is_none() {
            rope.amplitude_q60 = self.scaled("rope.scaling.attn_factor", ONE, AMPLITUDE_RANGE)?.unwrap_or(ONE);
            rope.short_context = original_context as u32;
        } else {
            self.allow_only("rope.scaling.attn_factor", &["1"])?;
        }
        Ok(rope)
    }

    fn turned_channels(&self, family: &Family, head_dim: usize) -> Result<usize, Error> {
        const NAME: &str = "rope.dimension_count";
        let channels = self.count(NAME)?.unwrap_or(head_dim);
        if family.rope != RopeUse::PartOfHead {
            self.allow_only(NAME, &[&head_dim.to_string()])?;
        } else if !(2..=head_dim).contains(&channels) || !channels.is_multiple_of(2) {
            return Err(unsupported(
                &self.key(NAME),
                &channels.into(),
                &format!("an even number from 2 to {head_dim}"),
            ));
        }
        Ok(channels)
    }

    fn rope_scaling(&self, channels: usize, original_context: usize) -> Result<Option<Scaling>, Error> {
        let type_key = self.key("rope.scaling.type");
        // A factor with no type is linear.
        let kind = self.metadata.text(&type_key)?.unwrap_or("linear");
        match kind {
            "none" => return Ok(None),
            "linear" | "yarn" => {}
            other => return Err(unsupported(&type_key, &other.into(), "none, linear or yarn")),
        }
        let has_newer_name = self.metadata.decimal(&self.key("rope.scaling.factor"))?.is_some();
        let name = if has_newer_name { "rope.scaling.factor" } else { "rope.scale_linear" };
        if matches!(self.metadata.decimal(&self.key(name))?.as_deref(), None | Some("0" | "1")) {
            return Ok(None);
        }
        // A larger factor would take YaRN's amplitude out of range.
        let most_q32 = if kind == "yarn" { ONE_Q32 << 14 } else { *FACTOR_RANGE.end() };
        let factor_q32 = self.scaled(name, ONE_Q32, ONE_Q32..=most_q32)?.unwrap_or(ONE_Q32) as u64;
        if kind == "linear" {
            return Ok(Some(Scaling::Factors(vec![factor_q32; channels / 2])));
        }
        let slow_turns_q32 = self.scaled("rope.scaling.yarn_beta_slow", ONE_Q32, 1..=31 * ONE_Q32)?.unwrap_or(ONE_Q32);
        let fast_turns_q32 = self.scaled("rope.scaling.yarn_beta_fast", ONE_Q32, slow_turns_q32 + 1..=ONE_Q32 << 30)?;
        let blend = Blend {
            factor_q32,
            slow_turns_q32: slow_turns_q32 as u64,
            fast_turns_q32: fast_turns_q32.unwrap_or(32 * ONE_Q32) as u64,
            original_context: original_context as u32,
        };
        Ok(Some(Scaling::Yarn { blend, truncates: true }))
    }

    fn shape(&self, family: &Family) -> Result<Shape, Error> {
        let hidden = self.required_count("embedding_length")?;
        let heads = self.required_count("attention.head_count")?;
        let tokens = self.metadata.texts("tokenizer.ggml.tokens")?;
        let no_tokenizer = || Error::Unsupported("the model's file has no tokenizer (tokenizer.ggml.tokens)".into());
        let shape = Shape {
            layers: self.required_count("block_count")?,
            hidden,
            intermediate: self.required_count("feed_forward_length")?,
            heads,
            kv_heads: self.count("attention.head_count_kv")?.unwrap_or(heads),
            head_dim: self.count("attention.key_length")?.unwrap_or(hidden / heads.max(1)),
            vocabulary: tokens.ok_or_else(no_tokenizer)?.len(),
            context: self.required_count("context_length")?.min(MAX_CONTEXT),
            wide_keys: family.heads == Heads::Biases,
        };
        shape.check()?;
        self.allow_only("attention.value_length", &[&shape.head_dim.to_string()])?;
        Ok(shape)
    }
}

impl SamplingDefaults {
    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Self, Error> {
        let decimal = |name: &str| metadata.decimal(&format!("general.sampling.{name}"));
        let number = |name: &str| {
            let number = decimal(name)?.and_then(|text| text.parse::<f64>().ok());
            Ok::<_, Error>(number.filter(|number| number.is_finite()))
        };
        let mut unapplied = Vec::new();
        for (name, off) in UNAPPLIED {
            if decimal(name)?.is_some_and(|value| value != off) {
                unapplied.push(name.into());
            }
        }
        let settings = GenerationJson {
            // In llama.cpp, a negative temperature is greedy too.
            temperature: number("temp")?.map(|temperature| temperature.max(0.0)),
            top_k: number("top_k")?,
            top_p: number("top_p")?,
            ..GenerationJson::default()
        };
        settings.sampling_defaults(unapplied).map_err(|refusal| metadata.malformed(refusal))
    }
}
