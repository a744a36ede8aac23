//! The frame around the choices: one JSON object, or server-sent events.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use joulemux_engine::Piece;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use super::choice::Choice;
use super::request::{Api, Form};
use super::run::{Event, Job, Order};
use super::usage::{total_usage, usage};
use crate::http::{Answer, Problem, REPLAYED, json};

/// Proxies close a connection that has been silent for a minute or so.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub(super) struct Writer {
    form: Form,
    id: String,
    created_s: u64,
    choices: Vec<Choice>,
    /// Of each choice that has ended.
    usages: Vec<Option<Value>>,
    /// How many of those an earlier request ran.
    repeats: usize,
    has_begun: bool,
    is_over: bool,
}

impl Writer {
    pub(super) fn new(Order { form, vocabulary, id, .. }: &Order) -> Self {
        Self {
            form: form.clone(),
            id: id.clone(),
            created_s: now_s(),
            choices: (0..form.choices).map(|index| Choice::new(index, form, vocabulary.as_ref())).collect(),
            usages: vec![None; form.choices],
            repeats: 0,
            has_begun: false,
            is_over: false,
        }
    }

    /// The whole completion, from the events of jobs that have all ended.
    pub(super) fn whole(mut self, mut events: UnboundedReceiver<Event>) -> Answer {
        let mut choices = vec![Value::Null; self.form.choices];
        while let Ok(Event::End(index, job)) = events.try_recv() {
            choices[index] = self.end_choice(index, &*job?);
        }
        let usage = self.total_usage().ok_or_else(cut_short)?;
        let mut completion = self.frame(choices);
        completion["usage"] = usage;
        Ok(((self.repeats == self.form.choices).then_some(REPLAYED), json(&completion)).into_response())
    }

    /// Waits for the first event, so that a refused job gets its own status. `guard` is dropped when
    /// the stream is.
    pub(super) async fn stream(mut self, mut events: UnboundedReceiver<Event>, guard: impl Send + 'static) -> Answer {
        let first = self.next_events(&mut events).await?;
        let replayed = (self.repeats > 0).then_some(REPLAYED);
        let rest = stream::unfold((self, events, guard), async |(mut writer, mut events, guard)| {
            if writer.is_over {
                return None;
            }
            let text = writer.next_events(&mut events).await.unwrap_or_else(|problem| {
                writer.is_over = true;
                data(&json!({"error": problem.to_json()["error"]}))
            });
            Some((text, (writer, events, guard)))
        });
        let body = Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>));
        let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
        Ok((replayed, headers, [("x-accel-buffering", "no")], body).into_response())
    }

    async fn next_events(&mut self, events: &mut UnboundedReceiver<Event>) -> Result<String, Problem> {
        let Ok(event) = timeout(KEEP_ALIVE, events.recv()).await else { return Ok(": waiting\n\n".into()) };
        let chunks = match event.ok_or_else(cut_short)? {
            Event::Token(index, piece) => self.token_chunk(index, &piece),
            Event::End(index, job) => self.last_chunks(index, &*job?),
        };
        if std::mem::replace(&mut self.has_begun, true) || self.form.api == Api::Text {
            return Ok(chunks);
        }
        let delta = json!({"role": "assistant", "content": ""});
        let opening = json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": null});
        Ok(data(&self.frame(vec![opening])) + &chunks)
    }

    fn token_chunk(&mut self, index: usize, piece: &Piece) -> String {
        let choice = self.choices[index].token(piece);
        let mut chunk = self.frame(vec![choice]);
        chunk["fabric"] = json!(*piece.fabric);
        data(&chunk)
    }

    /// `usage` is sent once, because some clients add up the usage of all chunks.
    fn last_chunks(&mut self, index: usize, job: &Job) -> String {
        let choice = self.end_choice(index, job);
        let mut chunk = self.frame(vec![choice]);
        (chunk["fabric"], chunk["energy"], chunk["receipt_id"]) =
            (json!(job.fabric), job.energy.clone(), json!(job.id));
        let Some(usage) = self.total_usage() else { return data(&chunk) };
        self.is_over = true;
        let before = if self.form.include_usage {
            data(&std::mem::replace(&mut chunk, self.frame(vec![])))
        } else {
            String::new()
        };
        chunk["usage"] = usage;
        before + &data(&chunk) + "data: [DONE]\n\n"
    }

    fn end_choice(&mut self, index: usize, job: &Job) -> Value {
        // The repeat of an idempotent request is answered by the earlier job.
        if index == 0 && !self.has_begun {
            self.id.clone_from(&job.id);
        }
        self.repeats += usize::from(job.is_repeat);
        let mut choice = self.choices[index].end(job);
        let usage = self.usages[index].insert(usage(job));
        if self.form.with_transcript {
            usage["transcript"] = json!(job.transcript);
        }
        if self.form.choices > 1 {
            choice["usage"] = usage.clone();
        }
        choice
    }

    /// `None` until every choice has ended.
    fn total_usage(&self) -> Option<Value> {
        Some(total_usage(&self.usages.iter().map(Option::as_ref).collect::<Option<Vec<_>>>()?))
    }

    fn frame(&self, choices: Vec<Value>) -> Value {
        let object = match self.form.api {
            Api::Text => "text_completion",
            Api::Chat if self.form.stream => "chat.completion.chunk",
            Api::Chat => "chat.completion",
        };
        let mut frame = json!({"id": self.id, "object": object, "created": self.created_s, "model": self.form.model});
        frame["choices"] = choices.into();
        frame
    }
}

pub(super) fn now_s() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn data(value: &Value) -> String {
    format!("data: {value}\n\n")
}

fn cut_short() -> Problem {
    Problem::new("cancelled", "the completion was stopped before all its prompts had run; send it again")
}
