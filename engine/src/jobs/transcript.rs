//! The record of a generation, which is the subject of its receipt. Only the caller gets it, and
//! its salt keeps the receipt from confirming a guessed prompt.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Transcript {
    pub(crate) salt: String,
    pub(super) prompt: Vec<u32>,
    pub(crate) sampling: Sampling,
    pub(super) max_tokens: u32,
    pub(super) stop: Vec<String>,
    pub(super) ignore_eos: bool,
    pub(crate) output: DecodeOutput,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Sampling {
    pub(super) temperature_q16: u32,
    pub(super) top_k: u32,
    pub(super) top_p_q16: u32,
    /// In decimal, since JavaScript would round the number.
    pub(crate) seed: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DecodeOutput {
    pub(super) text: String,
    pub(super) tokens: Vec<u32>,
    pub(super) finish_reason: FinishReason,
    /// Of the prompt, the tokens and every step's logits, and of nothing about where they ran.
    pub(super) digest: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum FinishReason {
    /// An end token or a stop string.
    Stop,
    /// `max_tokens`.
    Length,
}
