//! Reads a model's settings from a GGUF file's metadata, and refuses by name whatever would make the answers wrong.

use joulemux_kernels::decode::Shape;
use joulemux_kernels::tables::{ONE, rope_steps};

use super::decimal::scaled_text;
use super::family::unsupported;
use super::generation::GenerationJson;
use super::{EPSILON_RANGE, Family, MAX_CONTEXT, ModelConfig, SamplingDefaults};
use crate::Error;
use crate::gguf::{Header, Metadata};

/// Mistral's files name `llama`.
const ARCHITECTURES: [(&str, Family); 3] =
    [("llama", Family::Llama), ("qwen2", Family::Qwen2), ("qwen3", Family::Qwen3)];
/// Settings of an architecture that the decode step lacks, with the value that turns each off.
const ABSENT_FEATURES: [(&str, &str); 5] = [
    ("pooling_type", "0"),
    ("attention.scale", "0"),
    ("attention.clamp_kqv", "0"),
    ("attention.max_alibi_bias", "0"),
    ("rope.scaling.attn_factor", "1"),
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
        settings.refuse_rope_scaling()?;
        let shape = settings.shape(family)?;
        let epsilon_key = settings.key("attention.layer_norm_rms_epsilon");
        let epsilon = header.metadata.require(&epsilon_key, Metadata::decimal)?;
        let epsilon = |width: usize| scaled_text(&epsilon_key, &epsilon, (width as i128) << 48, EPSILON_RANGE);
        let theta_key = settings.key("rope.freq_base");
        let theta = header.metadata.decimal(&theta_key)?;
        let theta_q60 = scaled_text(&theta_key, theta.as_deref().unwrap_or("10000"), ONE, ONE..=ONE << 40)?;
        Ok(Self {
            family,
            shape,
            // A file has a head of its own only if it has that tensor.
            tied_head: true,
            rope_steps: rope_steps(theta_q60, shape.head_dim, None),
            norm_epsilon: epsilon(shape.hidden)? as u64,
            head_norm_epsilon: if family == Family::Qwen3 { epsilon(shape.head_dim)? as u64 } else { 0 },
            end_tokens: Vec::new(),
            tokenizer_class: None,
            digest: header.digest.clone(),
        })
    }
}

impl<'a> ArchitectureKeys<'a> {
    fn find(metadata: &'a Metadata) -> Result<(Family, Self), Error> {
        match metadata.text("general.type")? {
            None | Some("model") => {}
            Some("adapter") => {
                let detail = "the file is an adapter, which is not supported; merge it into its model's weights";
                return Err(Error::Unsupported(detail.into()));
            }
            Some(other) => return Err(unsupported("general.type", &other.into(), "model")),
        }
        let architecture = metadata.require("general.architecture", Metadata::text)?;
        let Some((_, family)) = ARCHITECTURES.into_iter().find(|(name, _)| *name == architecture) else {
            let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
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

    /// Llama 3's scaling is no setting, but a tensor.
    fn refuse_rope_scaling(&self) -> Result<(), Error> {
        let key = self.key("rope.scaling.type");
        match self.metadata.text(&key)? {
            Some("none") => Ok(()),
            // A factor with no type is linear, and one of 0 is none.
            None | Some("linear") => {
                self.allow_only("rope.scaling.factor", &["1", "0"])?;
                self.allow_only("rope.scale_linear", &["1", "0"])
            }
            Some(other) => Err(unsupported(&key, &other.into(), "none")),
        }
    }

    fn shape(&self, family: Family) -> Result<Shape, Error> {
        let hidden = self.required_count("embedding_length")?;
        let heads = self.required_count("attention.head_count")?;
        // Within one window, sliding attention is full attention. So the window becomes the context.
        let window = self.count("attention.sliding_window")?.filter(|&window| window > 0).unwrap_or(usize::MAX);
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
            context: self.required_count("context_length")?.min(window).min(MAX_CONTEXT as usize),
            wide_keys: family == Family::Qwen2,
        };
        shape.check()?;
        for name in ["attention.value_length", "rope.dimension_count"] {
            self.allow_only(name, &[&shape.head_dim.to_string()])?;
        }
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
