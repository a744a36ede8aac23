//! Runs a completion's jobs through the desk.

use std::sync::{Mutex, PoisonError};
use std::thread;

use joulemux_engine::{Cancel, Desk, IdempotencyKey, JobError, Logprob, Piece, Request, Vocabulary};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use super::request::{Api, Completion, Form};
use crate::http::{Caller, Problem, Role, Service};

/// The most prompts of a list that run at once, and so share passes over the weights.
const LANES: usize = 8;

/// A completion whose jobs are all well formed.
pub(super) struct Order {
    pub(super) form: Form,
    /// Present if the answer shows tokens.
    pub(super) vocabulary: Option<Vocabulary>,
    /// The first job's.
    pub(super) id: String,
    tickets: Vec<Ticket>,
    lanes: usize,
    cancel: Cancel,
}

struct Ticket {
    request: Request,
    key: Option<IdempotencyKey>,
    /// The prompt as it was written, if that is what `echo` gives back.
    echo: Option<String>,
}

/// What happens to the choice with this index.
pub(super) enum Event {
    Token(usize, Piece),
    End(usize, Result<Box<Job>, Problem>),
}

/// What a completion shows of a job's response.
#[derive(Deserialize)]
pub(super) struct Job {
    pub(super) id: String,
    pub(super) fabric: String,
    pub(super) energy: Value,
    pub(super) steps: Value,
    pub(super) seed: String,
    pub(super) warnings: Vec<String>,
    pub(super) cached_tokens: u64,
    pub(super) cross_check: Option<Value>,
    pub(super) output: Output,
    pub(super) transcript: String,
    status: String,
    #[serde(skip)]
    pub(super) prompt: Vec<u32>,
    #[serde(skip)]
    pub(super) prompt_text: Option<String>,
    /// Whether it is the answer to an earlier request with the same idempotency key.
    #[serde(skip)]
    pub(super) is_repeat: bool,
}

#[derive(Deserialize)]
pub(super) struct Output {
    pub(super) text: String,
    pub(super) tokens: Vec<u32>,
    pub(super) finish_reason: String,
    pub(super) digest: String,
    /// Of the last tokens of the prompt and the output together.
    #[serde(default)]
    pub(super) logprobs: Vec<Logprob>,
}

impl Order {
    pub(super) fn new(
        service: &Service,
        caller: &Caller,
        api: Api,
        body: &[u8],
        key: Option<&[u8]>,
        cancel: Cancel,
    ) -> Result<Self, Problem> {
        let Completion { form, jobs } = Completion::parse(api, body)?;
        let key = key.map(|key| IdempotencyKey::new(key, api.route(), body)).transpose()?;
        service.engine.model_context(&form.model)?;
        let vocabulary = (form.logprobs || form.echo).then(|| service.engine.vocabulary(&form.model)).transpose()?;
        let (mut tickets, mut lanes) = (Vec::new(), form.choices.min(LANES));
        for (index, job) in jobs.into_iter().enumerate() {
            let (text, key) = (job.to_string(), key.map(|key| key.of_job(index)));
            let blame = |error| of_prompt(error, index, &form);
            let parse = || match service.engine.parse(text.as_bytes()) {
                Ok(request) => Ok(request.with_caller(caller.name().into())),
                Err(error) => Err(blame(without_position(error))),
            };
            let request = parse()?.with_cancel(cancel.clone());
            if request.needs_operator() {
                caller.require(Role::Operator)?;
            }
            // A list is refused whole, before any of it has a receipt or has taken its key.
            if form.choices > 1 {
                lanes = lanes.min(service.desk.check(parse()?, key).map_err(blame)?);
            }
            let echo = job["prompt"].as_str().filter(|_| form.echo && job["chat"] != true).map(String::from);
            tickets.push(Ticket { request, key, echo });
        }
        Ok(Self { form, vocabulary, id: tickets[0].request.id().into(), tickets, lanes, cancel })
    }

    /// Returns when every job has ended. The channel is unbounded because a fabric must never wait
    /// for a reader; it holds at most the tokens of the answer.
    pub(super) fn run(self, desk: &Desk, events: &UnboundedSender<Event>) {
        let Self { form, tickets, lanes, cancel, .. } = self;
        // A prompt's log-probabilities come with the job's end, and an echo must come first.
        let is_heard = form.stream && !form.echo;
        let queue = Mutex::new(tickets.into_iter().enumerate());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let lane = || {
            while let Some((index, mut ticket)) = next().filter(|&(index, _)| index == 0 || !cancel.is_cancelled()) {
                if is_heard {
                    let events = events.clone();
                    let hear = move |piece| _ = events.send(Event::Token(index, piece));
                    ticket.request = ticket.request.with_listener(hear);
                }
                // A retry would get a keyed job's cancellation, and never its answer.
                let is_keyed = ticket.key.is_some();
                let job = ticket.run(desk).map_err(|error| Problem::from(of_prompt(error, index, &form)));
                let has_failed = job.is_err();
                // The cause is sent before the cancellations that follow from it.
                let _ = events.send(Event::End(index, job));
                if has_failed && !is_keyed {
                    cancel.cancel();
                }
            }
        };
        let span = tracing::Span::current();
        thread::scope(|scope| {
            for _ in 1..lanes {
                // A lane that cannot start leaves its prompts to the others.
                let _ = thread::Builder::new().spawn_scoped(scope, || span.in_scope(lane));
            }
            lane();
        });
    }
}

impl Ticket {
    fn run(self, desk: &Desk) -> Result<Box<Job>, JobError> {
        #[derive(Deserialize)]
        struct Transcript {
            prompt: Vec<u32>,
        }
        let unreadable = |error| JobError::new("internal", format!("the job's answer cannot be read: {error}"));
        let is_stored = self.request.is_stored();
        let answer = desk.run(self.request, self.key)?;
        let job: Job = serde_json::from_slice(answer.as_ref()).map_err(unreadable)?;
        if job.status != "succeeded" {
            // OpenAI has no finish reason for this, and part of an answer must not pass for all of it.
            let kept = if is_stored { "its text so far and its receipt" } else { "its receipt" };
            let detail = format!("the job was cancelled; GET /v1/jobs/{} has {kept}", job.id);
            return Err(JobError::new("cancelled", detail));
        }
        let Transcript { prompt } = serde_json::from_str(&job.transcript).map_err(unreadable)?;
        Ok(Box::new(Job { prompt, prompt_text: self.echo, is_repeat: answer.is_repeat(), ..job }))
    }
}

/// Says which prompt of a list an error is about.
fn of_prompt(mut error: JobError, index: usize, form: &Form) -> JobError {
    if form.choices > 1 {
        error.detail.insert_str(0, &format!("prompt[{index}]: "));
    }
    error
}

/// A line and column of the job would mean nothing to who wrote the completion.
fn without_position(mut error: JobError) -> JobError {
    error.detail.truncate(error.detail.rfind(" at line 1 column ").unwrap_or(error.detail.len()));
    error
}
