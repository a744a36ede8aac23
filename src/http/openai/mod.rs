//! The routes that OpenAI's clients call. Each prompt is a decode job, with a receipt of its own.

mod answer;
mod choice;
mod lenient;
mod request;
mod run;
#[cfg(test)]
mod tests;
mod usage;

use std::sync::LazyLock;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use joulemux_engine::Cancel;
use serde_json::{Value, json};
use tokio::sync::mpsc::unbounded_channel;
use utoipa_axum::routes;

use self::answer::{Writer, now_s};
use self::request::Api;
pub(crate) use self::request::jobs_of;
use self::run::Order;
use super::{Answer, Caller, JsonPayload, Routes, Service, json};

/// A model's files say nothing of when it was made, so this stands in.
static STARTED_S: LazyLock<u64> = LazyLock::new(now_s);

pub(super) fn routes() -> Routes {
    LazyLock::force(&STARTED_S);
    let models = Routes::default().routes(routes!(list_models)).routes(routes!(get_model));
    models.routes(routes!(create_chat_completion)).routes(routes!(create_completion))
}

/// List the served models
#[utoipa::path(get, path = "/v1/models", tag = "openai",
    responses((status = 200, description = "The models", body = ref("#/components/schemas/ModelList"))))]
async fn list_models(State(service): State<Service>) -> Answer {
    let models: Value = service.engine.all_model_names().iter().map(|name| describe_model(&service, name)).collect();
    Ok(json(&json!({"object": "list", "data": models})))
}

/// Describe a served model
#[utoipa::path(get, path = "/v1/models/{*model}", tag = "openai",
    params(("model" = String, Path, description = "Its name", example = "synthetic:tiny")),
    responses((status = 200, description = "The model", body = ref("#/components/schemas/Model"))))]
async fn get_model(State(service): State<Service>, name: Result<Path<String>, PathRejection>) -> Answer {
    let Path(name) = name?;
    service.engine.model_context(&name)?;
    Ok(json(&describe_model(&service, &name)))
}

fn describe_model(service: &Service, name: &str) -> Value {
    let context = service.engine.model_context(name).ok();
    json!({"id": name, "object": "model", "created": *STARTED_S, "owned_by": "joulemux", "max_model_len": context})
}

/// Answer a conversation
#[utoipa::path(post, path = "/v1/chat/completions", tag = "openai",
    request_body = ref("#/components/schemas/ChatCompletionRequest"),
    responses((status = 200, description = "The completion, or its chunks under `stream`", content(
        (ref("#/components/schemas/Completion") = "application/json"),
        (ref("#/components/schemas/CompletionEvents") = "text/event-stream")))))]
async fn create_chat_completion(
    State(service): State<Service>,
    caller: Caller,
    headers: HeaderMap,
    body: JsonPayload,
) -> Answer {
    complete(Api::Chat, service, caller, headers, body).await.map_err(|problem| problem.on_openai_route("messages"))
}

/// Continue or score one or more prompts
#[utoipa::path(post, path = "/v1/completions", tag = "openai",
    request_body = ref("#/components/schemas/CompletionRequest"),
    responses((status = 200, description = "The completion, or its chunks under `stream`", content(
        (ref("#/components/schemas/Completion") = "application/json"),
        (ref("#/components/schemas/CompletionEvents") = "text/event-stream")))))]
async fn create_completion(
    State(service): State<Service>,
    caller: Caller,
    headers: HeaderMap,
    body: JsonPayload,
) -> Answer {
    complete(Api::Text, service, caller, headers, body).await.map_err(|problem| problem.on_openai_route("prompt"))
}

/// Stops the jobs when their client has left.
struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

async fn complete(api: Api, service: Service, caller: Caller, mut headers: HeaderMap, body: JsonPayload) -> Answer {
    let (key, cancel) = (headers.remove("idempotency-key"), Cancel::default());
    // A client that sent a key will come back for the answer.
    let guard = key.is_none().then(|| CancelOnDrop(cancel.clone()));
    let read = move |service: &Service| {
        body.parse(|body| Order::new(service, &caller, api, body, key.as_ref().map(|key| key.as_bytes()), cancel))
    };
    let order = service.blocking(read).await?;
    let (writer, (sender, events)) = (Writer::new(&order), unbounded_channel());
    if order.form.stream {
        let run = move |service: &Service| {
            order.run(&service.desk, &sender);
            Ok(())
        };
        drop(service.spawn(run)?);
        return writer.stream(events, guard).await;
    }
    let run = move |service: &Service| {
        order.run(&service.desk, &sender);
        writer.whole(events)
    };
    service.blocking(run).await
}
