//! Writes the events of a completion's jobs as one JSON object, or as server-sent events.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use joulemux_protocol::{ChatRole, ErrorCode, TokenEvent};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use super::choice::ChoiceWriter;
use super::response::{
    Choice, ChoiceContent, Completion, CompletionChunk, CompletionHeader, CompletionKind, JobUsage, StreamEvent, Usage,
};
use super::run::{ChoiceEvent, CompletionJobs, FinishedChoice};
use super::translate::{Endpoint, ResponseFormat};
use crate::http::problem::Problem;
use crate::http::reply::{REPLAYED, Reply, json};

/// Proxies close a connection that has been silent for a minute or so.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub(super) struct CompletionWriter {
    format: ResponseFormat,
    header: CompletionHeader,
    events: UnboundedReceiver<ChoiceEvent>,
    choices: Vec<ChoiceWriter>,
    /// Of each choice that has ended.
    usages: Vec<Option<JobUsage>>,
    /// How many of those an earlier request ran.
    repeats: usize,
    has_begun: bool,
    has_ended: bool,
}

impl CompletionWriter {
    pub(super) fn new(jobs: &CompletionJobs, events: UnboundedReceiver<ChoiceEvent>) -> Self {
        let format = jobs.format.clone();
        let object = match format.endpoint {
            Endpoint::Text => CompletionKind::Text,
            Endpoint::Chat if format.stream => CompletionKind::ChatChunk,
            Endpoint::Chat => CompletionKind::Chat,
        };
        let header =
            CompletionHeader { id: jobs.first_id().into(), object, created: now_s(), model: format.model.clone() };
        let choices = (0..format.choice_count)
            .map(|index| ChoiceWriter::new(index, format.clone(), jobs.vocabulary.clone()))
            .collect();
        let usages = vec![None; format.choice_count];
        Self { format, header, events, choices, usages, repeats: 0, has_begun: false, has_ended: false }
    }

    /// The whole completion, from the events of jobs that have all ended.
    pub(super) fn whole(mut self) -> Reply {
        let mut choices = Vec::new();
        while let Ok(ChoiceEvent::End(index, finished)) = self.events.try_recv() {
            choices.push(self.end_choice(index, *finished?));
        }
        choices.sort_by_key(|choice| choice.index);
        let usage = self.total_usage().ok_or_else(cut_short)?;
        let replayed = (self.repeats == self.format.choice_count).then_some(REPLAYED);
        Ok((replayed, json(&Completion { header: self.header, choices, usage })).into_response())
    }

    /// Waits for the first event, so that a refused job gets its own status. `guard` is dropped when the stream is.
    pub(super) async fn stream(mut self, guard: impl Send + 'static) -> Reply {
        let first = self.next_text().await?;
        let replayed = (self.repeats > 0).then_some(REPLAYED);
        let rest = stream::unfold((self, guard), async |(mut writer, guard)| {
            if writer.has_ended {
                return None;
            }
            let text = writer.next_text().await.unwrap_or_else(|problem| writer.end_with(problem));
            Some((text, (writer, guard)))
        });
        let body = Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>));
        let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
        Ok((replayed, headers, [("x-accel-buffering", "no")], body).into_response())
    }

    /// The server-sent events for the next event of a job.
    async fn next_text(&mut self) -> Result<String, Problem> {
        let Ok(event) = timeout(KEEP_ALIVE, self.events.recv()).await else { return Ok(": waiting\n\n".into()) };
        let mut chunks = match event.ok_or_else(cut_short)? {
            ChoiceEvent::Token(index, token) => vec![self.token_chunk(index, token)],
            ChoiceEvent::End(index, finished) => self.last_chunks(index, *finished?),
        };
        if !self.has_begun && self.format.endpoint == Endpoint::Chat {
            chunks.insert(0, self.role_chunk());
        }
        self.has_begun = true;
        let mut text: String = chunks.into_iter().map(|chunk| encode(&StreamEvent::Chunk(chunk.into()))).collect();
        if self.has_ended {
            text += "data: [DONE]\n\n";
        }
        Ok(text)
    }

    fn end_with(&mut self, problem: Problem) -> String {
        self.has_ended = true;
        encode(&StreamEvent::Error { error: problem.into_details().error })
    }

    fn role_chunk(&self) -> CompletionChunk {
        let content = ChoiceContent::Delta { role: Some(ChatRole::Assistant), content: Some(String::new()) };
        let choice = Choice { index: 0, content, logprobs: None, finish_reason: None, usage: None };
        CompletionChunk::new(&self.header, vec![choice])
    }

    fn token_chunk(&mut self, index: usize, token: TokenEvent) -> CompletionChunk {
        let fabric = Some(token.fabric.to_string());
        let choice = self.choices[index].token(token);
        CompletionChunk { fabric, ..CompletionChunk::new(&self.header, vec![choice]) }
    }

    fn last_chunks(&mut self, index: usize, finished: FinishedChoice) -> Vec<CompletionChunk> {
        let JobUsage { fabric, energy, receipt_id, .. } = finished.usage.clone();
        let choice = self.end_choice(index, finished);
        let chunk = CompletionChunk {
            fabric: Some(fabric),
            energy: Some(energy),
            receipt_id: Some(receipt_id),
            ..CompletionChunk::new(&self.header, vec![choice])
        };
        let usage = self.total_usage();
        self.has_ended = usage.is_some();
        if self.has_ended && self.format.include_usage {
            vec![chunk, CompletionChunk { usage, ..CompletionChunk::new(&self.header, Vec::new()) }]
        } else {
            vec![CompletionChunk { usage, ..chunk }]
        }
    }

    fn end_choice(&mut self, index: usize, finished: FinishedChoice) -> Choice {
        let FinishedChoice { transcript, mut usage, prompt_text, is_repeat } = finished;
        // The repeat of an idempotent request is answered by the earlier job.
        if index == 0 && !self.has_begun {
            self.header.id.clone_from(&usage.receipt_id);
        }
        self.repeats += usize::from(is_repeat);
        let mut choice = self.choices[index].end(&transcript, prompt_text.as_deref());
        if self.format.with_transcript {
            usage.transcript = Some(transcript);
        }
        if self.format.choice_count > 1 {
            choice.usage = Some(usage.clone());
        }
        self.usages[index] = Some(usage);
        choice
    }

    /// `None` until every choice has ended.
    fn total_usage(&self) -> Option<Usage> {
        let usages: Option<Vec<&JobUsage>> = self.usages.iter().map(Option::as_ref).collect();
        Some(Usage::of(&usages?))
    }
}

fn now_s() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn encode(event: &StreamEvent) -> String {
    format!("data: {}\n\n", serde_json::to_string(event).expect("an event is plain data"))
}

fn cut_short() -> Problem {
    Problem::new(ErrorCode::Cancelled, "the completion was stopped before all its prompts had run; send it again")
}
