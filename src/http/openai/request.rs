//! Requests in OpenAI's form. Their doc comments are what users read in OpenAPI.

use joulemux_protocol::{
    JobBody, JobError, MessageJson, Objective, PromptJson, Seed, Strings, optional_messages, optional_word,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::fields::Fields;

const MAX_PROMPTS: usize = 256;

/// A conversation to answer. A null is an absent field, and any other field that could change the answer is refused.
#[derive(ToSchema)]
#[schema(examples(json!({"model": "synthetic:tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8})))]
pub(super) struct ChatCompletionRequest {
    #[serde(flatten)]
    pub(super) options: CompletionOptions,
    #[serde(flatten)]
    #[schema(inline)]
    pub(super) chat: ChatFields,
    #[serde(flatten)]
    pub(super) job: JobOptions,
}

/// Prompts to continue or score. A null is an absent field, and any other field that could change the answer is refused.
#[derive(Serialize, ToSchema)]
#[schema(examples(json!({"model": "synthetic:tiny", "prompt": "Hello", "max_tokens": 0, "echo": true, "logprobs": 1})))]
pub(crate) struct CompletionRequest {
    #[serde(flatten)]
    pub(super) options: CompletionOptions,
    /// What to go on from.
    pub(super) prompt: Prompts,
    #[serde(flatten)]
    #[schema(inline)]
    pub(super) text: TextFields,
    #[serde(flatten)]
    pub(super) job: JobOptions,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct ChatFields {
    /// The conversation, which is put into the model's chat template.
    #[serde(deserialize_with = "optional_messages")]
    #[schema(value_type = Vec<MessageJson>, min_items = 1)]
    pub(super) messages: Option<Vec<MessageJson>>,
    /// Reports each token's log-probability.
    pub(super) logprobs: Option<bool>,
    /// Lists this many of the likeliest tokens with each.
    #[schema(maximum = 20)]
    pub(super) top_logprobs: Option<u32>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(super) struct TextFields {
    /// Begins the answer with the prompt. With `logprobs`, the prompt's tokens are scored too.
    pub(super) echo: Option<bool>,
    /// Reports each token's log-probability, with this many of the likeliest tokens.
    #[schema(maximum = 20)]
    pub(super) logprobs: Option<u32>,
}

/// One prompt, or a list of up to 256, each of which is a job with a receipt of its own.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(super) enum Prompts {
    One(PromptJson),
    Many(Vec<PromptJson>),
}

/// What both kinds of completion take.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(super) struct CompletionOptions {
    /// The name of a served model.
    #[schema(examples("synthetic:tiny"))]
    pub(super) model: String,
    /// The most tokens to generate, or -1 for no limit. By default a chat has none, and a text has 16.
    #[schema(value_type = Option<i64>, minimum = -1)]
    pub(super) max_tokens: Option<u32>,
    /// The same. If both are set, the smaller holds.
    #[schema(value_type = Option<i64>, minimum = -1)]
    pub(super) max_completion_tokens: Option<u32>,
    /// Sends the answer as server-sent events.
    pub(super) stream: Option<bool>,
    #[schema(inline)]
    pub(super) stream_options: Option<StreamOptions>,
    /// llama.cpp's name for `prefix_cache`.
    pub(super) cache_prompt: Option<bool>,
    /// Requests that differ in this share no prefix cache.
    #[schema(value_type = Option<String>)]
    pub(super) user: Option<Value>,
    /// As `user`.
    #[schema(value_type = Option<String>)]
    pub(super) safety_identifier: Option<Value>,
    /// As `user`.
    #[schema(value_type = Option<String>)]
    pub(super) prompt_cache_key: Option<Value>,
    /// As `user`.
    #[schema(value_type = Option<String>)]
    pub(super) cache_salt: Option<Value>,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(from = "Map<String, Value>")]
pub(super) struct StreamOptions {
    /// Sends `usage` in a last chunk of its own, and not with the last choice.
    #[schema(value_type = Option<bool>)]
    pub(super) include_usage: bool,
}

impl From<Map<String, Value>> for StreamOptions {
    fn from(options: Map<String, Value>) -> Self {
        Self { include_usage: options.get("include_usage") == Some(&Value::Bool(true)) }
    }
}

/// Fields that mean what they do in a job. Absent sampling fields take the model's defaults.
#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct JobOptions {
    /// 0 is greedy.
    #[schema(minimum = 0, maximum = 256)]
    pub(super) temperature: Option<f64>,
    /// Keeps this many of the likeliest tokens. 0 and -1 keep all.
    #[schema(value_type = Option<i64>, minimum = -1)]
    pub(super) top_k: Option<u32>,
    /// Keeps the likeliest tokens that make up this share.
    #[schema(minimum = 0, maximum = 1)]
    pub(super) top_p: Option<f64>,
    /// Decides the draws. -1 is a random seed, and any other negative one counts back from 2^64.
    pub(super) seed: Option<Seed>,
    /// The text ends before the first of these.
    pub(super) stop: Option<Strings>,
    /// Tokens that end it, beside the model's own.
    #[schema(max_items = 1024)]
    pub(super) stop_token_ids: Option<Vec<u32>>,
    /// Whether it goes on after the model's end tokens.
    pub(super) ignore_eos: Option<bool>,
    /// Whether `prompt` is a user's message.
    pub(super) chat: Option<bool>,
    /// Variables of the chat template, such as `enable_thinking`, and its `date`.
    #[schema(value_type = Option<Object>)]
    pub(super) chat_template_kwargs: Option<Map<String, Value>>,
    /// Whether it may use and leave KV rows of your prompts.
    #[schema(default = true)]
    pub(super) prefix_cache: Option<bool>,
    /// If false, only the receipt is kept, and `usage` holds the transcript.
    #[schema(default = true)]
    pub(super) store: Option<bool>,
    /// Only this fabric, or only fabrics of this kind.
    #[schema(examples("cpu"))]
    pub(super) fabric: Option<String>,
    /// The fabrics that its steps take in turn.
    pub(super) fabric_schedule: Option<Vec<String>>,
    /// None of these fabrics or kinds.
    pub(super) exclude: Option<Strings>,
    /// What the router minimises. The default is `energy`.
    #[serde(default, deserialize_with = "optional_word")]
    pub(super) objective: Option<Objective>,
    /// Only fabrics that are expected to finish in this time.
    pub(super) deadline_ms: Option<u32>,
    /// Only fabrics that are expected to be at most this many times slower than the fastest. 0 is no cap.
    #[schema(minimum = 0, default = 10)]
    pub(super) max_slowdown: Option<f64>,
    /// Whether a second fabric checks the result before any of it is sent.
    pub(super) cross_check: Option<bool>,
    /// Whether the job is repeated alone until a counter resolves it. Only an operator may ask.
    pub(super) measure: Option<bool>,
    /// Your own text, which the receipt repeats.
    #[schema(max_length = 1024)]
    pub(super) nonce: Option<String>,
}

impl ChatCompletionRequest {
    pub(super) fn read(mut fields: Fields) -> Result<Self, JobError> {
        fields.require("model")?;
        let options = fields.take()?;
        fields.require("messages")?;
        let request = Self { options, chat: fields.take()?, job: fields.take()? };
        fields.finish()?;
        Ok(request)
    }
}

impl CompletionRequest {
    /// Asks for the text of a decode job that has a `prompt`, as a stream.
    pub(crate) fn streamed(job: JobBody) -> Self {
        Self {
            options: CompletionOptions {
                model: job.model.unwrap_or_default(),
                max_tokens: job.max_tokens,
                stream: Some(true),
                ..CompletionOptions::default()
            },
            prompt: Prompts::One(job.prompt.unwrap_or(PromptJson::Tokens(Vec::new()))),
            text: TextFields::default(),
            job: JobOptions {
                temperature: job.temperature,
                top_k: job.top_k,
                top_p: job.top_p,
                seed: job.seed,
                stop: job.stop,
                stop_token_ids: job.stop_token_ids,
                ignore_eos: job.ignore_eos,
                chat: job.chat,
                chat_template_kwargs: job.chat_template_kwargs,
                prefix_cache: job.prefix_cache,
                store: job.store,
                fabric: job.fabric,
                fabric_schedule: job.fabric_schedule,
                exclude: job.exclude,
                objective: job.objective,
                deadline_ms: job.deadline_ms,
                max_slowdown: job.max_slowdown,
                cross_check: job.cross_check,
                measure: job.measure,
                nonce: job.nonce,
            },
        }
    }

    pub(super) fn read(mut fields: Fields) -> Result<Self, JobError> {
        #[derive(Deserialize)]
        struct PromptField {
            prompt: Value,
        }
        fields.require("model")?;
        let options = fields.take()?;
        fields.require("prompt")?;
        let prompt = Prompts::read(fields.take::<PromptField>()?.prompt)?;
        let text = fields.take()?;
        let job = fields.take().map_err(|error| blame_prompt(error, 0, prompt.len()))?;
        fields.finish()?;
        Ok(Self { options, prompt, text, job })
    }
}

impl Prompts {
    /// An untagged enum could not say which prompt of a list is at fault.
    fn read(value: Value) -> Result<Self, JobError> {
        let list = match value {
            Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => list,
            one => return read_prompt(one).map(Self::One),
        };
        let count = list.len();
        if count > MAX_PROMPTS {
            return Err(
                JobError::invalid(format!("it lists {count} prompts; use at most {MAX_PROMPTS}")).in_field("prompt")
            );
        }
        let mut prompts = Vec::new();
        for (index, value) in list.into_iter().enumerate() {
            prompts.push(read_prompt(value).map_err(|error| blame_prompt(error, index, count))?);
        }
        Ok(Self::Many(prompts))
    }

    fn len(&self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Many(prompts) => prompts.len(),
        }
    }

    pub(super) fn into_vec(self) -> Vec<PromptJson> {
        match self {
            Self::One(prompt) => vec![prompt],
            Self::Many(prompts) => prompts,
        }
    }
}

fn read_prompt(value: Value) -> Result<PromptJson, JobError> {
    if value.is_null() {
        return Err(JobError::invalid_field("prompt", "is missing; give it, or messages"));
    }
    PromptJson::deserialize(value).map_err(|error| JobError::invalid(error.to_string()).in_field("prompt"))
}

/// Says which prompt an error is about, if there are several.
pub(super) fn blame_prompt(error: JobError, index: usize, prompt_count: usize) -> JobError {
    if prompt_count > 1 { error.in_field(&format!("prompt[{index}]")) } else { error }
}
