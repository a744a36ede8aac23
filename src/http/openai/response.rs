//! Responses in OpenAI's form. Their doc comments are what users read in OpenAPI.

use std::collections::BTreeMap;

use joulemux_protocol::{
    ChatRole, CrossCheckVerdict, Energy, EnergySummary, FinishReason, OpenAiError, StepRun, TranscriptText,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A whole completion.
#[derive(Serialize, ToSchema)]
pub(super) struct Completion {
    #[serde(flatten)]
    pub(super) header: CompletionHeader,
    /// One for each prompt.
    pub(super) choices: Vec<Choice>,
    pub(super) usage: Usage,
}

/// Each of a stream's server-sent events.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes a body")]
pub(super) struct CompletionEvents {
    /// A `StreamEvent` as JSON, or `[DONE]`.
    data: String,
}

/// The data of a server-sent event. `[DONE]` follows the last chunk, and nothing follows an error.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum StreamEvent {
    Chunk(Box<CompletionChunk>),
    Error { error: OpenAiError },
}

/// A token of a streamed completion, or the end of a choice.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct CompletionChunk {
    #[serde(flatten)]
    pub(super) header: CompletionHeader,
    /// One, or none in a chunk that only has `usage`.
    pub(crate) choices: Vec<Choice>,
    /// The fabric that made the token; at the end of a choice, the one that made most of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) fabric: Option<String>,
    /// At the end of a choice, what its job drew.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) energy: Option<Energy>,
    /// At the end of a choice, the id of its job and its receipt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) receipt_id: Option<String>,
    /// In the last chunk only, because some clients add up the usage of all chunks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) usage: Option<Usage>,
}

/// What a completion and each of its chunks begin with.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(super) struct CompletionHeader {
    /// The id of its first job, and of that job's receipt.
    pub(super) id: String,
    #[schema(inline)]
    pub(super) object: CompletionKind,
    /// Seconds since 1970.
    pub(super) created: u64,
    pub(super) model: String,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
pub(super) enum CompletionKind {
    #[serde(rename = "text_completion")]
    Text,
    #[serde(rename = "chat.completion")]
    Chat,
    #[serde(rename = "chat.completion.chunk")]
    ChatChunk,
}

/// The answer to one prompt, or a part of it.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Choice {
    /// The prompt's place in the request.
    pub(super) index: usize,
    #[serde(flatten)]
    pub(crate) content: ChoiceContent,
    #[schema(required)]
    pub(super) logprobs: Option<ChoiceLogprobs>,
    /// `stop` or `length`, or null until its end.
    #[schema(required)]
    pub(super) finish_reason: Option<FinishReason>,
    /// Its own, if there are several prompts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) usage: Option<JobUsage>,
}

/// The text of a choice, in the field that its route uses.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ChoiceContent {
    /// Of `/v1/completions`.
    Text(String),
    /// Of a whole chat completion.
    Message {
        role: ChatRole,
        content: String,
        /// Always null.
        #[schema(required)]
        refusal: Option<String>,
    },
    /// Of a streamed chat completion.
    Delta {
        /// In the first chunk.
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<ChatRole>,
        #[serde(skip_serializing_if = "Option::is_none")]
        content: Option<String>,
    },
}

/// Log-probabilities in nats. A token that is part of a character is written as `bytes:\xe2\x80`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub(super) enum ChoiceLogprobs {
    Chat {
        content: Vec<ChatLogprob>,
        /// Always null.
        #[schema(required)]
        refusal: Option<String>,
    },
    /// Each list has an entry for each token. The first token of a prompt has no log-probability.
    Text {
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f64>>,
        /// The likeliest tokens, and the one that came.
        top_logprobs: Vec<Option<BTreeMap<String, f64>>>,
        /// Where each token starts in the text, in characters.
        text_offset: Vec<usize>,
    },
}

/// A generated token, and the likeliest tokens in its place.
#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct ChatLogprob {
    #[serde(flatten)]
    pub(super) chosen: TokenLogprob,
    pub(super) top_logprobs: Vec<TokenLogprob>,
}

/// A token and its log-probability.
#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct TokenLogprob {
    pub(super) token: String,
    pub(super) logprob: f64,
    /// What it adds to the text, or null for a special token.
    #[schema(required, value_type = Option<Vec<u32>>)]
    pub(super) bytes: Option<Vec<u8>>,
}

/// Tokens, energy and receipts. This is the one place where OpenAI's SDK keeps extra fields, in streams too.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub(super) enum Usage {
    Job(JobUsage),
    Total(TotalUsage),
}

/// The usage of one prompt.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(super) struct JobUsage {
    #[serde(flatten)]
    pub(super) tokens: TokenCounts,
    pub(super) energy: Energy,
    /// The id of its job and its receipt.
    pub(super) receipt_id: String,
    /// Of the prompt, the tokens and every step's logits.
    pub(super) digest: String,
    /// The fabric that made most of the tokens.
    pub(super) fabric: String,
    /// Where its steps ran, in order.
    pub(super) steps: Vec<StepRun>,
    /// The seed, in decimal.
    pub(super) seed: String,
    pub(super) warnings: Vec<String>,
    /// What the second fabric found.
    #[schema(required)]
    pub(super) cross_check: Option<CrossCheckVerdict>,
    /// With `store: false`, the text that is the receipt's subject.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) transcript: Option<TranscriptText>,
}

/// The usage of a list of prompts.
#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct TotalUsage {
    #[serde(flatten)]
    tokens: TokenCounts,
    energy: EnergySummary,
    /// The first prompt's.
    receipt_id: String,
    /// One for each prompt.
    receipt_ids: Vec<String>,
}

/// How many tokens were read and generated.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
pub(super) struct TokenCounts {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    #[schema(inline)]
    prompt_tokens_details: PromptTokenDetails,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
struct PromptTokenDetails {
    /// Those that came from the prefix cache.
    cached_tokens: usize,
}

impl CompletionChunk {
    pub(super) fn new(header: &CompletionHeader, choices: Vec<Choice>) -> Self {
        Self { header: header.clone(), choices, fabric: None, energy: None, receipt_id: None, usage: None }
    }
}

impl TokenCounts {
    pub(super) fn new(prompt_tokens: usize, completion_tokens: usize, cached_tokens: usize) -> Self {
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptTokenDetails { cached_tokens },
        }
    }
}

impl Usage {
    /// Of one or more jobs. Uncertainties are added in full, since the jobs' figures rest on the same calibration.
    pub(super) fn of(jobs: &[&JobUsage]) -> Self {
        if let [only] = jobs {
            return Self::Job((*only).clone());
        }
        let tokens = TokenCounts::new(
            jobs.iter().map(|job| job.tokens.prompt_tokens).sum(),
            jobs.iter().map(|job| job.tokens.completion_tokens).sum(),
            jobs.iter().map(|job| job.tokens.prompt_tokens_details.cached_tokens).sum(),
        );
        let energy = EnergySummary {
            method: jobs.iter().map(|job| job.energy.method).max().expect("a completion has a job"),
            above_idle_uj: jobs.iter().map(|job| job.energy.above_idle_uj).sum(),
            total_uj: jobs.iter().map(|job| job.energy.total_uj).sum(),
            uncertainty_uj: jobs.iter().map(|job| job.energy.uncertainty_uj).sum(),
        };
        let receipt_ids = jobs.iter().map(|job| job.receipt_id.clone()).collect();
        Self::Total(TotalUsage { tokens, energy, receipt_id: jobs[0].receipt_id.clone(), receipt_ids })
    }
}
