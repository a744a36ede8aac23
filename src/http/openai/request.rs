//! Turns a request in OpenAI's form into decode jobs, one for each prompt.

use joulemux_engine::{JobError, Request};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::lenient::{whole_number, within_range, without_lone_surrogates};

/// A million tokens of text take about a quarter of this.
const MAX_BODY_BYTES: usize = 16 << 20;
/// Each prompt's job gets a copy of the options.
const MAX_OPTIONS_BYTES: usize = 64 << 10;
const MAX_PROMPTS: usize = 256;
/// For a list of prompts. One prompt is bounded by the model's context.
const MAX_LOGPROBS: u64 = 1 << 21;
const MAX_TOP_LOGPROBS: u32 = 20;
const DEFAULT_TEXT_TOKENS: u32 = 16;
/// The `max_tokens` of a job that runs until its context is full.
const NO_LIMIT: u32 = u32::MAX;

/// Fields that mean what they do in a job.
const JOB_OPTIONS: &str = "model top_p top_k temperature seed stop stop_token_ids ignore_eos prefix_cache store chat \
    chat_template_kwargs fabric fabric_schedule exclude objective deadline_ms max_slowdown cross_check measure nonce";
/// Requests that differ in any of these share no prefix cache.
const CACHE_DIVIDERS: [&str; 4] = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"];
/// Fields that cannot change an answer.
const IGNORED: &str =
    "metadata service_tier prompt_cache_retention prompt_cache_options keep_alive parallel_tool_calls";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Api {
    Chat,
    Text,
}

impl Api {
    pub(super) fn route(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Text => "/v1/completions",
        }
    }
}

/// A request whose own fields are sound. The engine checks the jobs.
#[derive(Debug)]
pub(super) struct Completion {
    pub(super) form: Form,
    /// As `POST /v1/jobs` takes them.
    pub(super) jobs: Vec<Value>,
}

/// How the answer is to be written.
#[derive(Clone, Debug)]
pub(super) struct Form {
    pub(super) api: Api,
    pub(super) model: String,
    pub(super) choices: usize,
    pub(super) stream: bool,
    pub(super) include_usage: bool,
    pub(super) echo: bool,
    pub(super) logprobs: bool,
    /// Whether the answer carries its transcript, because the service keeps none.
    pub(super) with_transcript: bool,
}

/// The jobs that either route would run for this body.
pub(crate) fn jobs_of(body: &[u8]) -> Result<Vec<Value>, JobError> {
    let fields = Fields::parse(body)?;
    let api = if fields.0.contains_key("messages") { Api::Chat } else { Api::Text };
    Ok(fields.completion(api)?.jobs)
}

impl Completion {
    pub(super) fn parse(api: Api, body: &[u8]) -> Result<Self, JobError> {
        Fields::parse(body)?.completion(api)
    }
}

/// Each field is taken by what uses it, so what is left is unsupported. A null is an absent field.
struct Fields(Map<String, Value>);

impl Fields {
    fn parse(body: &[u8]) -> Result<Self, JobError> {
        if body.len() > MAX_BODY_BYTES {
            let detail = format!("the body has {} bytes; a completion takes at most {MAX_BODY_BYTES}", body.len());
            return Err(JobError::new("too_large", detail));
        }
        Request::check_json_size(body, 1)?;
        let body = without_lone_surrogates(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        match serde_json::from_slice(&body) {
            Ok(Value::Object(fields)) => {
                let present = fields.into_iter().filter(|(_, value)| !value.is_null());
                Ok(Self(present.map(|(name, value)| (name, whole_number(value))).collect()))
            }
            Ok(_) => Err(JobError::new("invalid", "the body is not a JSON object; send one with a `model`")),
            Err(error) => Err(JobError::new("malformed", format!("the body is not JSON: {error}"))),
        }
    }

    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, JobError> {
        self.0.remove(name).map(|value| serde_json::from_value(value).map_err(|error| invalid(name, error))).transpose()
    }

    fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, JobError> {
        self.take(name)?.ok_or_else(|| invalid(name, "it is missing, and this route needs it"))
    }

    fn completion(mut self, api: Api) -> Result<Completion, JobError> {
        let model: String = self.require("model")?;
        let (prompt_field, prompts, echo) = match api {
            Api::Chat => ("messages", vec![self.require("messages")?], false),
            Api::Text => ("prompt", prompts(self.require("prompt")?)?, self.take("echo")?.unwrap_or(false)),
        };
        let (limit, top) = (self.token_limit(api)?, self.top_logprobs(api)?);
        let max_tokens = limit.unwrap_or(if api == Api::Chat { NO_LIMIT } else { DEFAULT_TEXT_TOKENS });
        let stream_options: Map<String, Value> = self.take("stream_options")?.unwrap_or_default();
        let form = Form {
            api,
            choices: prompts.len(),
            stream: self.take("stream")?.unwrap_or(false),
            include_usage: stream_options.get("include_usage").is_some_and(|wanted| wanted == true),
            echo,
            logprobs: top.is_some(),
            with_transcript: self.0.get("store").is_some_and(|store| store == false),
            model,
        };
        let mut job = self.options()?;
        (job["op"], job["model"]) = (json!("decode"), json!(form.model));
        (job["max_tokens"], job["fit_context"]) =
            (json!(max_tokens), json!(limit.is_none_or(|limit| limit == NO_LIMIT)));
        (job["logprobs"], job["score_prompt"]) = (json!(top), json!(max_tokens == 0 || (echo && form.logprobs)));
        check_size(&job, &prompts, top)?;
        let with_prompt = |prompt| {
            let mut job = job.clone();
            job[prompt_field] = prompt;
            job
        };
        Ok(Completion { form, jobs: prompts.into_iter().map(with_prompt).collect() })
    }

    fn token_limit(&mut self, api: Api) -> Result<Option<u32>, JobError> {
        let mut limits = Vec::new();
        for name in ["max_tokens", "max_completion_tokens"] {
            // llama.cpp and Ollama write "no limit" so.
            if let Some(limit) = self.0.get_mut(name).filter(|limit| **limit == -1) {
                *limit = json!(NO_LIMIT);
            }
            match self.take::<u32>(name)? {
                Some(0) if api == Api::Chat => return Err(invalid(name, "it is 0; use 1 or more")),
                limit => limits.extend(limit),
            }
        }
        Ok(limits.into_iter().min())
    }

    /// How many of the likeliest tokens to list, if log-probabilities are wanted at all.
    fn top_logprobs(&mut self, api: Api) -> Result<Option<u32>, JobError> {
        let name = if api == Api::Chat { "top_logprobs" } else { "logprobs" };
        self.0.retain(|field, value| field != "logprobs" || *value != false);
        let top = self.take::<u32>(name)?;
        if let Some(top) = top.filter(|&top| top > MAX_TOP_LOGPROBS) {
            return Err(invalid(name, format!("it is {top}; use 0 to {MAX_TOP_LOGPROBS}")));
        }
        match (api, self.take("logprobs")?, top) {
            (Api::Text, ..) => Ok(top),
            (Api::Chat, Some(true), _) => Ok(top.or(Some(0))),
            (Api::Chat, _, Some(1..)) => Err(invalid(name, "it needs `logprobs: true`")),
            (Api::Chat, ..) => Ok(None),
        }
    }

    /// A digest, so that a value of any type and length will do.
    fn cache_salt(&mut self) -> Option<String> {
        let dividers = CACHE_DIVIDERS.map(|name| self.0.remove(name));
        dividers.iter().any(Option::is_some).then(|| hex::encode(Sha256::digest(json!(dividers).to_string())))
    }

    /// What is left, as a job's options, with the model's defaults and OpenAI's wider ranges.
    fn options(mut self) -> Result<Value, JobError> {
        let mut options = json!({"model_defaults": true, "cache_salt": self.cache_salt()});
        // This is llama.cpp's name for it.
        if self.take("cache_prompt")? == Some(false) {
            self.0.insert("prefix_cache".into(), json!(false));
        }
        for (name, value) in self.0 {
            let is_among = |names: &str| names.split_whitespace().any(|listed| listed == name);
            if is_among(JOB_OPTIONS) {
                options[&name] = within_range(&name, value);
            } else if !is_among(IGNORED) {
                check_neutral(&name, &value)?;
            }
        }
        Ok(options)
    }
}

/// Clients often spell out the value that turns a feature off.
fn check_neutral(name: &str, value: &Value) -> Result<(), JobError> {
    let neutral = match name {
        "n" | "best_of" | "repetition_penalty" => json!(1),
        "frequency_penalty" | "presence_penalty" | "min_p" => json!(0),
        "tool_choice" | "function_call" if value == "auto" => return Ok(()),
        "tool_choice" | "function_call" => json!("none"),
        "tools" | "functions" => json!([]),
        "logit_bias" => json!({}),
        "response_format" => json!({"type": "text"}),
        "modalities" => json!(["text"]),
        "suffix" => json!(""),
        "echo" => json!(false),
        _ => return Err(invalid(name, "this route does not support it, and it may change the answer; leave it out")),
    };
    if *value == neutral || (value.is_number() && value.as_f64() == neutral.as_f64()) {
        return Ok(());
    }
    Err(invalid(name, format!("it would change the answer, and is not supported; leave it out, or use {neutral}")))
}

/// `prompt` is a text, a list of ids, or a list of either.
fn prompts(prompt: Value) -> Result<Vec<Value>, JobError> {
    match prompt {
        Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => {
            if list.len() > MAX_PROMPTS {
                return Err(invalid("prompt", format!("it lists {} prompts; use at most {MAX_PROMPTS}", list.len())));
            }
            Ok(list)
        }
        single => Ok(vec![single]),
    }
}

fn check_size(job: &Value, prompts: &[Value], top: Option<u32>) -> Result<(), JobError> {
    let too_large = |detail: String| Err(JobError::new("too_large", detail));
    let options = job.to_string();
    if options.len() > MAX_OPTIONS_BYTES {
        return too_large(format!("the fields beside the prompt take over {MAX_OPTIONS_BYTES} bytes; shorten them"));
    }
    Request::check_json_size(options.as_bytes(), prompts.len())?;
    // A text has about four bytes to a token.
    let length = |prompt: &Value| prompt.as_array().map_or(prompt.as_str().map_or(0, |text| text.len() / 4), Vec::len);
    let scored = |prompt| if job["score_prompt"] == true { length(prompt) as u64 } else { 0 };
    let positions: u64 = prompts.iter().map(|prompt| scored(prompt) + job["max_tokens"].as_u64().unwrap_or(0)).sum();
    match top.map(|top| positions * u64::from(top + 1)) {
        Some(count) if prompts.len() > 1 && count > MAX_LOGPROBS => too_large(format!(
            "logprobs: the answer could hold {count} of them; send fewer prompts, for {MAX_LOGPROBS}"
        )),
        _ => Ok(()),
    }
}

fn invalid(field: &str, detail: impl std::fmt::Display) -> JobError {
    JobError::new("invalid", format!("{field}: {detail}"))
}
