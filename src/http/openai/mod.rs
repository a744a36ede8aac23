//! The routes that OpenAI's clients call. Each prompt is a decode job, with a receipt of its own.
//!
//! A body is read as a `request`, which `translate` turns into jobs. `run` runs those, and `writer` makes a `response`
//! of their events.

mod choice;
mod fields;
mod lenient;
mod request;
mod response;
mod run;
#[cfg(test)]
mod tests;
mod translate;
mod writer;

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue};
use joulemux_engine::Cancel;
use tokio::sync::mpsc::unbounded_channel;
use utoipa_axum::routes;

use self::request::ChatCompletionRequest;
pub(crate) use self::request::CompletionRequest;
pub(crate) use self::response::{ChoiceContent, StreamEvent};
use self::response::{Completion, CompletionEvents};
use self::run::CompletionJobs;
use self::translate::Endpoint;
pub(crate) use self::translate::jobs_of;
use self::writer::CompletionWriter;
use super::access::Caller;
use super::cancel::CancelOnDrop;
use super::payload::JsonPayload;
use super::reply::Reply;
use super::service::{Routes, Service};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(create_chat_completion)).routes(routes!(create_completion))
}

/// Answer a conversation
#[utoipa::path(post, path = "/v1/chat/completions", tag = "openai", request_body = ChatCompletionRequest,
    responses((status = 200, description = "The completion, or its chunks under `stream`",
        content((Completion = "application/json"), (CompletionEvents = "text/event-stream")))))]
async fn create_chat_completion(
    State(service): State<Service>,
    caller: Caller,
    headers: HeaderMap,
    body: JsonPayload,
) -> Reply {
    let reply = complete(Endpoint::Chat, service, caller, headers, body).await;
    reply.map_err(|problem| problem.on_openai_route("messages"))
}

/// Continue or score one or more prompts
#[utoipa::path(post, path = "/v1/completions", tag = "openai", request_body = CompletionRequest,
    responses((status = 200, description = "The completion, or its chunks under `stream`",
        content((Completion = "application/json"), (CompletionEvents = "text/event-stream")))))]
async fn create_completion(
    State(service): State<Service>,
    caller: Caller,
    headers: HeaderMap,
    body: JsonPayload,
) -> Reply {
    let reply = complete(Endpoint::Text, service, caller, headers, body).await;
    reply.map_err(|problem| problem.on_openai_route("prompt"))
}

async fn complete(
    endpoint: Endpoint,
    service: Service,
    caller: Caller,
    mut headers: HeaderMap,
    body: JsonPayload,
) -> Reply {
    let key = headers.remove("idempotency-key");
    let cancel = Cancel::default();
    // A client that sent a key will come back for the answer.
    let guard = if key.is_none() { Some(CancelOnDrop(cancel.clone())) } else { None };
    let check = move |service: &Service| {
        let key = key.as_ref().map(HeaderValue::as_bytes);
        body.parse(|json| CompletionJobs::new(service, &caller, endpoint, json, key, cancel))
    };
    let jobs = service.blocking(check).await?;

    // The channel is unbounded because a fabric must never wait for a reader. It holds at most the answer's tokens.
    let (sender, events) = unbounded_channel();
    let writer = CompletionWriter::new(&jobs, events);
    if jobs.format.stream {
        service.spawn(move |service| jobs.run(&service.jobs, &sender))?;
        return writer.stream(guard).await;
    }
    let run = move |service: &Service| {
        jobs.run(&service.jobs, &sender);
        writer.whole()
    };
    service.blocking(run).await
}
