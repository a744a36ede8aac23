//! The record of a generation, which is the subject of its receipt. Only the caller gets it, and
//! its salt keeps the receipt from confirming a guessed prompt.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Transcript {
    pub(crate) salt: String,
    pub(crate) prompt: Vec<u32>,
    pub(crate) sampling: Sampling,
    pub(crate) max_tokens: u32,
    pub(crate) stop: Vec<String>,
    pub(crate) ignore_eos: bool,
    pub(crate) output: DecodeOutput,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Sampling {
    pub(crate) temperature_q16: u32,
    pub(crate) top_k: u32,
    pub(crate) top_p_q16: u32,
    /// In decimal, since JavaScript would round the number.
    pub(crate) seed: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DecodeOutput {
    pub(crate) text: String,
    pub(crate) tokens: Vec<u32>,
    pub(crate) finish_reason: FinishReason,
    /// Of the prompt, the tokens and every step's logits, and of nothing about where they ran.
    pub(crate) digest: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FinishReason {
    /// An end token or a stop string.
    Stop,
    /// `max_tokens`.
    Length,
    /// The caller stopped it, or left.
    Cancelled,
}
