//! Runs a completion's jobs through the job service.

use std::sync::{Mutex, PoisonError};
use std::thread;

use joulemux_engine::{Cancel, Job, TokenSink, random_seed};
use joulemux_generation::Vocabulary;
use joulemux_jobs::{CheckedJob, IdempotencyKey, JobService};
use joulemux_protocol::{
    ErrorCode, JobBody, JobError, JobOutcome, JobResponse, PromptJson, TokenEvent, TranscriptText,
};
use joulemux_util::spawn_named_scoped;
use tokio::sync::mpsc::UnboundedSender;

use super::fields::Fields;
use super::request::blame_prompt;
use super::response::{JobUsage, TokenCounts};
use super::translate::{Endpoint, ResponseFormat, Translation, translate};
use crate::http::access::Caller;
use crate::http::problem::Problem;
use crate::http::service::Service;

/// The most prompts of a list that run at once, and so share passes over the weights.
const MAX_CONCURRENCY: usize = 8;

/// The jobs of a completion, which are all well formed.
pub(super) struct CompletionJobs {
    pub(super) format: ResponseFormat,
    /// Present if the response shows tokens.
    pub(super) vocabulary: Option<Vocabulary>,
    choices: Vec<PendingChoice>,
    concurrency: usize,
    cancel: Cancel,
}

/// A choice whose job has yet to run.
struct PendingChoice {
    index: usize,
    job: PendingJob,
    key: Option<IdempotencyKey>,
    /// The prompt as it was sent, if that is what `echo` gives back.
    prompt_text: Option<String>,
}

enum PendingJob {
    /// The only one, so running it is check enough.
    Unchecked(Box<Job>),
    Checked(Box<CheckedJob>),
}

/// What happens to the choice with this index.
pub(super) enum ChoiceEvent {
    Token(usize, TokenEvent),
    End(usize, Result<Box<FinishedChoice>, Problem>),
}

/// What a completion shows of a job's response.
pub(super) struct FinishedChoice {
    pub(super) transcript: TranscriptText,
    pub(super) usage: JobUsage,
    pub(super) prompt_text: Option<String>,
    /// Whether an earlier request with the same idempotency key ran it.
    pub(super) is_repeat: bool,
}

impl CompletionJobs {
    pub(super) fn new(
        service: &Service,
        caller: &Caller,
        endpoint: Endpoint,
        body: &[u8],
        key: Option<&[u8]>,
        cancel: Cancel,
    ) -> Result<Self, Problem> {
        let Translation { format, jobs } = translate(endpoint, Fields::parse(body)?)?;
        let key = key.map(|key| IdempotencyKey::new(key, endpoint.route(), body)).transpose()?;
        service.api.model_context(&format.model)?;
        let vocabulary =
            if format.logprobs || format.echo { Some(service.api.vocabulary(&format.model)?) } else { None };

        let mut choices = Vec::new();
        let mut concurrency = format.choice_count.min(MAX_CONCURRENCY);
        for (index, body) in jobs.into_iter().enumerate() {
            let blame = |error| blame_prompt(error, index, format.choice_count);
            let key = key.map(|key| key.of_job(index));
            let prompt_text = if format.echo { text_prompt(&body) } else { None };
            let request = body.into_request(random_seed()?).map_err(blame)?;
            caller.authorize(&request)?;
            let job = Job { cancel: cancel.clone(), ..Job::new(caller.name(), request)? };
            // A list is refused whole, before any of it has a receipt or has taken its key.
            let job = if format.choice_count > 1 {
                let checked = service.jobs.check(job, key).map_err(blame)?;
                concurrency = concurrency.min(checked.max_parallel());
                PendingJob::Checked(checked.into())
            } else {
                PendingJob::Unchecked(job.into())
            };
            choices.push(PendingChoice { index, job, key, prompt_text });
        }
        Ok(Self { format, vocabulary, choices, concurrency, cancel })
    }

    pub(super) fn first_id(&self) -> &str {
        &self.choices[0].job.job().id
    }

    /// Returns when every job has ended.
    pub(super) fn run(mut self, service: &JobService, events: &UnboundedSender<ChoiceEvent>) {
        let queue = Mutex::new(std::mem::take(&mut self.choices).into_iter());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let span = tracing::Span::current();
        let work = || {
            let _in_span = span.enter();
            while let Some(choice) = next() {
                if choice.index > 0 && self.cancel.is_cancelled() {
                    break;
                }
                run_choice(choice, &self.format, &self.cancel, service, events);
            }
        };
        thread::scope(|scope| {
            for _ in 1..self.concurrency {
                // A thread that cannot start leaves its prompts to the others.
                let _ = spawn_named_scoped(scope, "prompt", work);
            }
            work();
        });
    }
}

fn run_choice(
    mut choice: PendingChoice,
    format: &ResponseFormat,
    cancel: &Cancel,
    service: &JobService,
    events: &UnboundedSender<ChoiceEvent>,
) {
    let index = choice.index;
    // A prompt's log-probabilities come with the job's end, and an echo must come first.
    if format.stream && !format.echo {
        let events = events.clone();
        choice.job.set_sink(TokenSink::new(move |token| _ = events.send(ChoiceEvent::Token(index, token))));
    }
    let is_keyed = choice.key.is_some();
    let finished = choice.run(service).map_err(|error| blame_prompt(error, index, format.choice_count).into());
    let has_failed = finished.is_err();
    // The cause is sent before the cancellations that follow from it.
    let _ = events.send(ChoiceEvent::End(index, finished));
    // A retry would get a keyed job's cancellation, and never its answer.
    if has_failed && !is_keyed {
        cancel.cancel();
    }
}

impl PendingChoice {
    fn run(self, service: &JobService) -> Result<Box<FinishedChoice>, JobError> {
        let is_stored = self.job.job().request.is_stored();
        let answer = match self.job {
            PendingJob::Unchecked(job) => service.run(*job, self.key)?,
            PendingJob::Checked(checked) => service.run_checked(*checked)?,
        };
        if answer.body.status != JobOutcome::Succeeded {
            // OpenAI has no finish reason for this, and part of an answer must not pass for all of it.
            let kept = if is_stored { "its text so far and its receipt" } else { "its receipt" };
            let detail = format!("the job was cancelled; GET /v1/jobs/{} has {kept}", answer.body.id);
            return Err(JobError::new(ErrorCode::Cancelled, detail));
        }
        let Some(transcript) = answer.body.transcript.clone() else {
            return Err(JobError::new(ErrorCode::Internal, "the job's answer has no transcript"));
        };
        let usage = job_usage(answer.body, &transcript);
        Ok(Box::new(FinishedChoice { transcript, usage, prompt_text: self.prompt_text, is_repeat: answer.is_repeat }))
    }
}

impl PendingJob {
    fn job(&self) -> &Job {
        match self {
            Self::Unchecked(job) => job,
            Self::Checked(checked) => checked.job(),
        }
    }

    fn set_sink(&mut self, sink: TokenSink) {
        match self {
            Self::Unchecked(job) => job.sink = Some(sink),
            Self::Checked(checked) => checked.set_sink(sink),
        }
    }
}

/// The prompt, if it is a text that the model reads as it stands.
fn text_prompt(job: &JobBody) -> Option<String> {
    match &job.prompt {
        Some(PromptJson::Text(text)) if job.chat != Some(true) => Some(text.clone()),
        _ => None,
    }
}

fn job_usage(response: JobResponse, transcript: &TranscriptText) -> JobUsage {
    let cached_tokens = response.cached_tokens.unwrap_or(0) as usize;
    JobUsage {
        tokens: TokenCounts::new(transcript.prompt.len(), transcript.output.tokens.len(), cached_tokens),
        energy: response.energy,
        receipt_id: response.id,
        digest: transcript.output.digest.clone(),
        fabric: response.fabric,
        steps: response.steps.unwrap_or_default(),
        seed: transcript.sampling.seed.clone(),
        warnings: response.warnings,
        cross_check: response.cross_check,
        transcript: None,
    }
}
