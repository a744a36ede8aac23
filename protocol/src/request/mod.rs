//! A job as it is sent, [`JobBody`], and once it is known to be well formed, [`JobRequest`].

mod body;
mod prompt;
mod size;
mod validate;

pub use body::{JobBody, Seed, Strings, optional_messages, optional_word};
use joulemux_scheduler::Policy;
pub use prompt::{ChatMessage, ChatRole, MessageJson, Prompt, PromptJson};
use serde::{Deserialize, Serialize};
pub use size::{check_json_size, is_json_deeper};

use crate::{JobError, Op, Scoring, TensorTask};

/// A job that has passed every check that needs no tensor or model. It is serialized only between nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRequest {
    /// What to compute.
    pub task: Task,
    /// What it asks of the router.
    pub policy: Policy,
    /// The caller's own text, which the receipt repeats.
    pub nonce: Option<String>,
    /// Whether a second fabric checks the result before it is answered.
    pub cross_check: bool,
    /// Whether it is repeated alone until a counter resolves it. That holds up every other job.
    pub measure: bool,
}

/// What a job computes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// A GEMM or a softmax.
    Tensor(TensorTask),
    /// A generation.
    Decode(Box<DecodeTask>),
}

/// A generation, as it was asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecodeTask {
    /// The name of a served model.
    pub model: String,
    /// What it starts from.
    pub prompt: Prompt,
    /// The most tokens to generate.
    pub max_tokens: u32,
    /// Whether `max_tokens` shrinks to what the context has room for.
    pub fit_context: bool,
    /// How tokens are drawn.
    pub sampling: SamplingOptions,
    /// What ends it early.
    pub stops: Stops,
    /// Present if it reports log-probabilities.
    pub scoring: Option<Scoring>,
    /// Whether it may use and leave KV rows of the caller's prompts.
    pub prefix_cache: bool,
    /// Divides the caller's prefix cache.
    pub cache_salt: Option<String>,
    /// Whether the answer may be kept on disk beside the receipt.
    pub store: bool,
    /// The fabrics that its steps take in turn. If it is empty, the router decides.
    pub schedule: Vec<String>,
}

/// The sampling fields of a job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "named as in `JobBody`")]
pub struct SamplingOptions {
    pub temperature: Option<f64>,
    pub top_k: Option<u32>,
    pub top_p: Option<f64>,
    pub seed: u64,
    /// Whether an absent field takes the model's value, or else OpenAI's. Otherwise a job is greedy.
    pub model_defaults: bool,
}

/// What ends a generation before its `max_tokens`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stops {
    /// The text ends before the first of these.
    pub strings: Vec<String>,
    /// These end it beside the model's end tokens, and under `ignore_eos` too.
    pub token_ids: Vec<u32>,
    /// Whether it goes on after the model's end tokens.
    pub ignore_eos: bool,
}

impl JobRequest {
    /// Reads and checks the body of `POST /v1/jobs`.
    pub fn parse(json: &[u8], seed_if_absent: u64) -> Result<Self, JobError> {
        JobBody::parse(json)?.into_request(seed_if_absent)
    }

    /// False if nothing of the job but its receipt may be kept on disk.
    pub fn is_stored(&self) -> bool {
        !matches!(&self.task, Task::Decode(task) if !task.store)
    }
}

impl Task {
    /// The operation.
    pub fn op(&self) -> Op {
        match self {
            Self::Tensor(task) => task.operands.op(),
            Self::Decode(_) => Op::Decode,
        }
    }
}
