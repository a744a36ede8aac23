//! The record of a generation, which is the subject of its receipt. Only the caller gets it, and
//! its salt keeps the receipt from confirming a guessed prompt.

use std::ops::Deref;
use std::sync::Arc;

use joulemux_kernels::{Logprob, Sampler};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

/// A transcript of version 1 does not say so. Its stop strings matched no special token.
pub const TRANSCRIPT_VERSION: u32 = 2;

/// All that decides a generation, and all that it gave.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Transcript {
    /// The version of the rules that make its text. Absent means 1.
    #[serde(default = "first_version")]
    pub version: u32,
    /// Random bytes in hex, so that the receipt confirms no guessed prompt.
    pub salt: String,
    /// The prompt's token ids.
    pub prompt: Vec<u32>,
    /// Whether the output is a text of its own, which does not go on from the prompt's.
    #[serde(default)]
    pub chat: bool,
    /// The day that the chat template was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub date: Option<String>,
    /// How tokens were drawn.
    pub sampling: Sampling,
    /// The most tokens that it could have generated.
    pub max_tokens: u32,
    /// The strings that end it.
    pub stop: Vec<String>,
    /// The tokens that end it, beside the model's own.
    #[serde(default)]
    pub stop_token_ids: Vec<u32>,
    /// Whether it goes on after the model's end tokens.
    pub ignore_eos: bool,
    /// Present if it reports log-probabilities.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scoring: Option<Scoring>,
    /// What it gave.
    pub output: DecodeOutput,
}

fn first_version() -> u32 {
    1
}

/// A transcript as a string of JSON, because these exact bytes are the subject of its receipt.
#[derive(Clone, Debug, ToSchema)]
#[schema(value_type = String)]
pub struct TranscriptText(Arc<(Transcript, String)>);

impl TranscriptText {
    /// Fixes the bytes of a new transcript.
    pub fn new(transcript: Transcript) -> Self {
        let text = serde_json::to_string(&transcript).expect("a transcript is plain data");
        Self(Arc::new((transcript, text)))
    }

    /// Reads a transcript, and keeps its bytes.
    pub fn parse(text: String) -> serde_json::Result<Self> {
        Ok(Self(Arc::new((serde_json::from_str(&text)?, text))))
    }

    /// The bytes that were signed for.
    pub fn as_str(&self) -> &str {
        &self.0.1
    }

    /// The digest that its receipt has as its subject.
    pub fn sha256(&self) -> [u8; 32] {
        Sha256::digest(self.as_str()).into()
    }
}

impl PartialEq for TranscriptText {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Deref for TranscriptText {
    type Target = Transcript;

    fn deref(&self) -> &Transcript {
        &self.0.0
    }
}

impl Serialize for TranscriptText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for TranscriptText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// Sampling settings in the exact form that decides the tokens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Sampling {
    /// The temperature times 2^16. 0 is greedy.
    pub temperature_q16: u32,
    /// How many of the likeliest tokens are kept. 0 keeps all.
    pub top_k: u32,
    /// `top_p` times 2^16.
    pub top_p_q16: u32,
    /// In decimal, since JavaScript would round the number.
    pub seed: String,
}

impl From<Sampler> for Sampling {
    fn from(Sampler { temperature_q16, top_k, top_p_q16, seed }: Sampler) -> Self {
        Self { temperature_q16, top_k, top_p_q16, seed: seed.to_string() }
    }
}

impl Sampling {
    /// `None` if no sampler has these settings.
    pub fn sampler(&self) -> Option<Sampler> {
        let real = |q16: u32| f64::from(q16) / 65536.0;
        Sampler::new(real(self.temperature_q16), self.top_k, real(self.top_p_q16), self.seed.parse().ok()?).ok()
    }
}

/// Which log-probabilities a generation reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Scoring {
    /// How many of the likeliest tokens are listed at each position.
    pub top: u8,
    /// Whether they start at the prompt's second token, and not at the first generated one.
    pub prompt: bool,
}

/// What a generation gave.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct DecodeOutput {
    /// Without the stop string or the end token.
    pub text: String,
    /// The ids of the generated tokens.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// Of the prompt, the tokens and every step's logits, and of nothing about where they ran.
    pub digest: String,
    /// Of the last tokens of the prompt and the output together, if the job asks for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<Logprob>,
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// An end token or a stop string.
    Stop,
    /// `max_tokens`.
    Length,
    /// The caller stopped it, or left.
    Cancelled,
}

/// One generated token, as it is streamed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenEvent {
    /// Its id.
    pub token: u32,
    /// The whole characters that it has made final. The events' texts add up to the output's, unless
    /// the job is cancelled while some is held back.
    pub text: String,
    /// Where its step ran.
    pub fabric: Arc<str>,
    /// Present if the job asks for `logprobs`.
    pub logprob: Option<Logprob>,
}
