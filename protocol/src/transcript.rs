//! The record of a generation, which is the subject of its receipt. Only the caller gets it, and
//! its salt keeps the receipt from confirming a guessed prompt.

use joulemux_kernels::{Logprob, Sampler};
use serde::{Deserialize, Serialize};

/// A transcript of version 1 does not say so. Its stop strings matched no special token.
pub(crate) const TRANSCRIPT_VERSION: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Transcript {
    #[serde(default = "first_version")]
    pub(crate) version: u32,
    pub(crate) salt: String,
    pub(crate) prompt: Vec<u32>,
    /// Whether the output is a text of its own, which does not go on from the prompt's.
    #[serde(default)]
    pub(crate) chat: bool,
    /// The day that the chat template was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) date: Option<String>,
    pub(crate) sampling: Sampling,
    pub(crate) max_tokens: u32,
    pub(crate) stop: Vec<String>,
    #[serde(default)]
    pub(crate) stop_token_ids: Vec<u32>,
    pub(crate) ignore_eos: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) scoring: Option<Scoring>,
    pub(crate) output: DecodeOutput,
}

fn first_version() -> u32 {
    1
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sampling {
    pub(crate) temperature_q16: u32,
    pub(crate) top_k: u32,
    pub(crate) top_p_q16: u32,
    /// In decimal, since JavaScript would round the number.
    pub(crate) seed: String,
}

impl Sampling {
    pub(crate) fn of(Sampler { temperature_q16, top_k, top_p_q16, seed }: Sampler) -> Self {
        Self { temperature_q16, top_k, top_p_q16, seed: seed.to_string() }
    }

    /// `None` if no sampler has these settings.
    pub(crate) fn sampler(&self) -> Option<Sampler> {
        let real = |q16: u32| f64::from(q16) / 65536.0;
        Sampler::new(real(self.temperature_q16), self.top_k, real(self.top_p_q16), self.seed.parse().ok()?).ok()
    }
}

/// Which log-probabilities a generation reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Scoring {
    /// How many of the likeliest tokens are listed at each position.
    pub(crate) top: u8,
    /// Whether they start at the prompt's second token, and not at the first generated one.
    pub(crate) prompt: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DecodeOutput {
    pub(crate) text: String,
    pub(crate) tokens: Vec<u32>,
    pub(crate) finish_reason: FinishReason,
    /// Of the prompt, the tokens and every step's logits, and of nothing about where they ran.
    pub(crate) digest: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) logprobs: Vec<Logprob>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FinishReason {
    /// An end token or a stop string.
    Stop,
    /// `max_tokens`.
    Length,
    /// The caller stopped it, or left.
    Cancelled,
}
