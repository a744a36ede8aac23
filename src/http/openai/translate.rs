//! Turns a request in OpenAI's form into decode jobs, one for each prompt.

use joulemux_protocol::{ErrorCode, JobBody, JobError, Op, PromptJson, check_json_size};
use sha2::{Digest, Sha256};

use super::fields::Fields;
use super::lenient::NO_TOKEN_LIMIT;
use super::request::{ChatCompletionRequest, ChatFields, CompletionOptions, CompletionRequest, JobOptions};

/// Each prompt's job gets a copy of the options.
const MAX_OPTIONS_BYTES: usize = 64 << 10;
/// For a list of prompts. One prompt is bounded by the model's context.
const MAX_LOGPROBS: u64 = 1 << 21;
const MAX_TOP_LOGPROBS: u32 = 20;
const DEFAULT_TEXT_TOKENS: u32 = 16;
const USUAL_BYTES_PER_TOKEN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Text,
}

impl Endpoint {
    pub(super) fn route(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Text => "/v1/completions",
        }
    }
}

/// A request whose own fields are sound. Its jobs have yet to be checked.
pub(super) struct Translation {
    pub(super) format: ResponseFormat,
    pub(super) jobs: Vec<JobBody>,
}

/// How the response is to be written.
#[derive(Clone, Debug)]
pub(super) struct ResponseFormat {
    pub(super) endpoint: Endpoint,
    pub(super) model: String,
    pub(super) choice_count: usize,
    pub(super) stream: bool,
    pub(super) include_usage: bool,
    pub(super) echo: bool,
    pub(super) logprobs: bool,
    /// Whether the response carries its transcript, because the service keeps none.
    pub(super) with_transcript: bool,
}

/// The jobs that either route would run for this body.
pub(crate) fn jobs_of(body: &[u8]) -> Result<Vec<JobBody>, JobError> {
    let fields = Fields::parse(body)?;
    let endpoint = if fields.has("messages") { Endpoint::Chat } else { Endpoint::Text };
    Ok(translate(endpoint, fields)?.jobs)
}

pub(super) fn translate(endpoint: Endpoint, fields: Fields) -> Result<Translation, JobError> {
    match endpoint {
        Endpoint::Chat => translate_chat(ChatCompletionRequest::read(fields)?),
        Endpoint::Text => translate_text(CompletionRequest::read(fields)?),
    }
}

fn translate_chat(request: ChatCompletionRequest) -> Result<Translation, JobError> {
    let ChatCompletionRequest { options, chat, job } = request;
    for (name, limit) in [("max_tokens", options.max_tokens), ("max_completion_tokens", options.max_completion_tokens)]
    {
        if limit == Some(0) {
            return Err(JobError::invalid("it is 0; use 1 or more").in_field(name));
        }
    }
    let mut job = JobBody { logprobs: chat_logprobs(&chat)?, ..job_body(&options, job, NO_TOKEN_LIMIT) };
    check_options_size(&job, 1)?;
    job.messages = chat.messages;
    Ok(Translation { format: response_format(Endpoint::Chat, options, &job), jobs: vec![job] })
}

fn translate_text(request: CompletionRequest) -> Result<Translation, JobError> {
    let CompletionRequest { options, prompt, text, job } = request;
    check_top_logprobs("logprobs", text.logprobs)?;
    let echo = text.echo.unwrap_or(false);
    let mut job = JobBody { logprobs: text.logprobs, ..job_body(&options, job, DEFAULT_TEXT_TOKENS) };
    job.score_prompt = Some(job.max_tokens == Some(0) || (echo && job.logprobs.is_some()));

    let prompts = prompt.into_vec();
    check_options_size(&job, prompts.len())?;
    check_logprob_count(&job, &prompts)?;
    let format = ResponseFormat { choice_count: prompts.len(), echo, ..response_format(Endpoint::Text, options, &job) };
    let jobs = prompts.into_iter().map(|prompt| JobBody { prompt: Some(prompt), ..job.clone() }).collect();
    Ok(Translation { format, jobs })
}

/// A job without its prompt and its scoring.
fn job_body(options: &CompletionOptions, job: JobOptions, default_max_tokens: u32) -> JobBody {
    let token_limit = [options.max_tokens, options.max_completion_tokens].into_iter().flatten().min();
    JobBody {
        op: Op::Decode,
        model: Some(options.model.clone()),
        max_tokens: Some(token_limit.unwrap_or(default_max_tokens)),
        fit_context: Some(matches!(token_limit, None | Some(NO_TOKEN_LIMIT))),
        model_defaults: Some(true),
        prefix_cache: if options.cache_prompt == Some(false) { Some(false) } else { job.prefix_cache },
        cache_salt: cache_salt(options),
        temperature: job.temperature,
        top_k: job.top_k,
        top_p: job.top_p,
        seed: job.seed,
        stop: job.stop,
        stop_token_ids: job.stop_token_ids,
        ignore_eos: job.ignore_eos,
        chat: job.chat,
        chat_template_kwargs: job.chat_template_kwargs,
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
        ..JobBody::default()
    }
}

/// For one choice, without an echo.
fn response_format(endpoint: Endpoint, options: CompletionOptions, job: &JobBody) -> ResponseFormat {
    ResponseFormat {
        endpoint,
        model: options.model,
        choice_count: 1,
        stream: options.stream.unwrap_or(false),
        include_usage: options.stream_options.is_some_and(|stream| stream.include_usage),
        echo: false,
        logprobs: job.logprobs.is_some(),
        with_transcript: job.store == Some(false),
    }
}

/// A digest, so that values of any type and length will do.
fn cache_salt(options: &CompletionOptions) -> Option<String> {
    let dividers = [&options.user, &options.safety_identifier, &options.prompt_cache_key, &options.cache_salt];
    if dividers.iter().all(|divider| divider.is_none()) {
        return None;
    }
    Some(hex::encode(Sha256::digest(serde_json::to_vec(&dividers).expect("they were read from JSON"))))
}

/// How many of the likeliest tokens to list, if log-probabilities are wanted at all.
fn chat_logprobs(chat: &ChatFields) -> Result<Option<u32>, JobError> {
    check_top_logprobs("top_logprobs", chat.top_logprobs)?;
    match (chat.logprobs, chat.top_logprobs) {
        (Some(true), top) => Ok(top.or(Some(0))),
        (_, Some(1..)) => Err(JobError::invalid("it needs `logprobs: true`").in_field("top_logprobs")),
        _ => Ok(None),
    }
}

fn check_top_logprobs(name: &str, top: Option<u32>) -> Result<(), JobError> {
    match top {
        Some(top) if top > MAX_TOP_LOGPROBS => {
            Err(JobError::invalid(format!("it is {top}; use 0 to {MAX_TOP_LOGPROBS}")).in_field(name))
        }
        _ => Ok(()),
    }
}

fn check_options_size(job: &JobBody, copies: usize) -> Result<(), JobError> {
    let json = serde_json::to_vec(job).expect("a job is plain data");
    if json.len() > MAX_OPTIONS_BYTES {
        let detail = format!("the fields beside the prompt take over {MAX_OPTIONS_BYTES} bytes; shorten them");
        return Err(JobError::new(ErrorCode::TooLarge, detail));
    }
    check_json_size(&json, copies)
}

fn check_logprob_count(job: &JobBody, prompts: &[PromptJson]) -> Result<(), JobError> {
    let Some(top) = job.logprobs else { return Ok(()) };
    let mut positions = prompts.len() as u64 * u64::from(job.max_tokens.unwrap_or(0));
    if job.score_prompt == Some(true) {
        positions += prompts.iter().map(guess_token_count).sum::<usize>() as u64;
    }
    let count = positions * u64::from(top + 1);
    if prompts.len() > 1 && count > MAX_LOGPROBS {
        let detail = format!("the answer could hold {count} of them; send fewer prompts, for {MAX_LOGPROBS}");
        return Err(JobError::new(ErrorCode::TooLarge, detail).in_field("logprobs"));
    }
    Ok(())
}

fn guess_token_count(prompt: &PromptJson) -> usize {
    match prompt {
        PromptJson::Text(text) => text.len() / USUAL_BYTES_PER_TOKEN,
        PromptJson::Tokens(tokens) => tokens.len(),
    }
}
