//! The served models. Only an operator changes them, since a load reads the machine's files and fills its disk.

use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use joulemux_protocol::{JobError, LoadModelRequest, ModelCard, ModelList, UnloadedModel};
use utoipa_axum::routes;

use crate::http::access::{Caller, Role};
use crate::http::payload::JsonPayload;
use crate::http::reply::{Reply, json};
use crate::http::service::{Routes, Service};

/// Linux's limit on a path.
const MAX_NAME_BYTES: usize = 4096;

/// A model's files say nothing of when it was made, so this stands in.
static STARTED_S: LazyLock<u64> =
    LazyLock::new(|| SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());

pub(super) fn routes() -> Routes {
    LazyLock::force(&STARTED_S);
    Routes::default().routes(routes!(list_models, load_model)).routes(routes!(get_model, unload_model))
}

/// List the served models
#[utoipa::path(get, path = "/v1/models", tag = "openai",
    responses((status = 200, description = "The models", body = ModelList)))]
async fn list_models(State(service): State<Service>) -> Response {
    let mut data = Vec::new();
    for name in service.api.model_names() {
        let context = service.api.model_context(&name).ok();
        data.push(model_card(name, context));
    }
    json(&ModelList { object: "list".into(), data })
}

/// Describe a served model
#[utoipa::path(get, path = "/v1/models/{*model}", tag = "openai",
    params(("model" = String, Path, description = "Its name", example = "synthetic:tiny")),
    responses((status = 200, description = "The model", body = ModelCard)))]
async fn get_model(State(service): State<Service>, name: Result<Path<String>, PathRejection>) -> Reply {
    let Path(name) = name?;
    let context = service.api.model_context(&name)?;
    Ok(json(&model_card(name, Some(context))))
}

/// Download, convert and serve a model on this machine (operators)
#[utoipa::path(post, path = "/v1/models", tag = "models", request_body = LoadModelRequest,
    responses((status = 200, description = "It is ready for jobs", body = ModelCard)))]
async fn load_model(State(service): State<Service>, caller: Caller, body: JsonPayload) -> Reply {
    caller.require(Role::Operator)?;
    let load = move |service: &Service| {
        let LoadModelRequest { model } = body.parse_as("model to load")?;
        if !(1..=MAX_NAME_BYTES).contains(&model.len()) || model.contains(char::is_control) {
            let fault = format!("must have 1 to {MAX_NAME_BYTES} bytes, and no control character");
            return Err(JobError::invalid_field("model", fault).into());
        }
        let id = service.engine.load_model(&model, &|_| ()).map_err(JobError::from)?;
        let context = service.engine.model(&id)?.shape.context;
        Ok(json(&model_card(id, Some(context))))
    };
    service.blocking(load).await
}

/// Stop serving a model on this machine, and let the jobs that have it finish (operators)
#[utoipa::path(delete, path = "/v1/models/{*model}", tag = "models",
    params(("model" = String, Path, description = "Its name")),
    responses((status = 200, description = "New jobs cannot name it", body = UnloadedModel)))]
async fn unload_model(
    State(service): State<Service>,
    caller: Caller,
    name: Result<Path<String>, PathRejection>,
) -> Reply {
    caller.require(Role::Operator)?;
    let Path(id) = name?;
    let unload = move |service: &Service| {
        service.engine.unload_model(&id)?;
        Ok(json(&UnloadedModel { id, object: "model".into(), deleted: true }))
    };
    service.blocking(unload).await
}

fn model_card(id: String, max_model_len: Option<usize>) -> ModelCard {
    ModelCard { id, object: "model".into(), created: *STARTED_S, owned_by: "joulemux".into(), max_model_len }
}
