//! Reads `generation_config.json`, or else `config.json`: the end tokens, and the defaults of sampling.

use std::path::Path;

use joulemux_kernels::{Refusal, Sampler};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::TokenIds;
use crate::Error;
use crate::digests::LoaderVersion;
use crate::files::SmallFile;

/// The settings of transformers that change an answer and that [`Sampler`] lacks, with the number that turns each off.
const UNAPPLIED: [(&str, f64); 16] = [
    ("repetition_penalty", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_p", 0.0),
    ("top_h", 1.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("num_beams", 1.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("forced_eos_token_id", -1.0),
    ("bad_words_ids", 0.0),
    ("suppress_tokens", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("sequence_bias", 0.0),
    ("stop_strings", 0.0),
];

/// What `generation_config.json` or GGUF metadata says of sampling, in the ranges that [`Sampler::new`] takes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SamplingDefaults {
    /// 0 if the file turns sampling off.
    pub temperature: Option<f64>,
    /// 0 keeps all tokens.
    pub top_k: Option<u32>,
    /// 1 keeps all tokens.
    pub top_p: Option<f64>,
    /// The file's settings that the sampler does not have, such as `repetition_penalty`.
    pub unapplied: Vec<String>,
}

#[derive(Default)]
pub(crate) struct GenerationConfig {
    /// These take the place of those in `config.json`.
    pub(crate) end_tokens: Option<Vec<u32>>,
    pub(crate) sampling_defaults: SamplingDefaults,
    pub(crate) digest: Option<String>,
}

#[derive(Default, Deserialize)]
pub(super) struct GenerationJson {
    pub(super) eos_token_id: Option<TokenIds>,
    pub(super) do_sample: Option<bool>,
    pub(super) temperature: Option<f64>,
    pub(super) top_k: Option<f64>,
    pub(super) top_p: Option<f64>,
}

impl GenerationJson {
    pub(super) fn sampling_defaults(&self, unapplied: Vec<String>) -> Result<SamplingDefaults, Refusal> {
        // A temperature below the sampler's least is how some models ask for greedy decoding.
        let is_greedy = self.do_sample == Some(false)
            || self.temperature.is_some_and(|temperature| (0.0..1.0 / 256.0).contains(&temperature));
        let temperature = if is_greedy { Some(0.0) } else { self.temperature };
        Sampler::new(temperature.unwrap_or(1.0), 0, 1.0, 0)?;
        Ok(SamplingDefaults {
            temperature,
            // The cast turns -1, which also means "all", into 0.
            top_k: self.top_k.map(|count| count as u32),
            top_p: self.top_p.map(|share| share.clamp(1.0 / 65_536.0, 1.0)),
            unapplied,
        })
    }
}

impl GenerationConfig {
    pub(crate) fn read(folder: &Path, config_file: &SmallFile, loader: LoaderVersion) -> Result<Self, Error> {
        match SmallFile::read_optional(folder, "generation_config.json")? {
            Some(file) => Ok(Self { digest: Some(file.digest()), ..Self::parse(&file)? }),
            None if loader == LoaderVersion::FirstRelease => Ok(Self::default()),
            None => Ok(Self { end_tokens: None, ..Self::parse(config_file)? }),
        }
    }

    fn parse(file: &SmallFile) -> Result<Self, Error> {
        let json: GenerationJson = file.json()?;
        let sampling_defaults = json.sampling_defaults(unapplied(&file.json()?));
        let sampling_defaults = sampling_defaults.map_err(|refusal| file.malformed(refusal))?;
        Ok(Self { end_tokens: json.eos_token_id.map(Vec::from), sampling_defaults, digest: None })
    }
}

fn unapplied(settings: &Map<String, Value>) -> Vec<String> {
    let is_on = |&(name, off): &(&str, f64)| match settings.get(name) {
        None | Some(Value::Null) => false,
        Some(Value::Array(list)) => !list.is_empty(),
        Some(value) => value.as_f64() != Some(off),
    };
    UNAPPLIED.into_iter().filter(is_on).map(|(name, _)| name.into()).collect()
}
