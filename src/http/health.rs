//! What a supervisor or a load balancer asks. Neither route takes a thread or a token.

use axum::extract::State;
use axum::response::Response;
use serde_json::json;
use utoipa_axum::routes;

use super::{Answer, Routes, Service, json};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(alive)).routes(routes!(ready))
}

/// Whether the process answers
#[utoipa::path(get, path = "/healthz", tag = "service",
    responses((status = 200, description = "It is alive", body = ref("#/components/schemas/Health"))))]
async fn alive() -> Response {
    json(&json!({"status": "alive"}))
}

/// Whether a fabric is admitted and the models are loaded
#[utoipa::path(get, path = "/readyz", tag = "service",
    responses((status = 200, description = "It is ready for jobs", body = ref("#/components/schemas/Health"))))]
async fn ready(State(service): State<Service>) -> Answer {
    service.engine.check_ready()?;
    Ok(json(&json!({"status": "ready"})))
}
