//! Receipts, keys and the log.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use utoipa_axum::routes;

use super::{Answer, JSON, Routes, Service, json};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(receipt)).routes(routes!(keys))
}

/// Fetch the receipt of a job
#[utoipa::path(get, path = "/v1/receipts/{id}", tag = "log", params(("id" = String, Path)),
    responses((status = 200, description = "A Sigstore bundle")))]
async fn receipt(State(service): State<Service>, id: Result<Path<String>, PathRejection>) -> Answer {
    let Path(id) = id?;
    let bundle = service.blocking(move |service| Ok(service.engine.receipt(&id)?)).await?;
    Ok(([(CONTENT_TYPE, JSON)], bundle).into_response())
}

/// Fetch the keys that receipts are checked with
#[utoipa::path(get, path = "/v1/keys", tag = "log", responses((status = 200, description = "The public keys")))]
async fn keys(State(service): State<Service>) -> Response {
    json(&service.engine.public_keys())
}
