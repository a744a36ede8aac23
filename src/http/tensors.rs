//! Stored tensors.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use utoipa_axum::routes;

use super::{Answer, Payload, Routes, Service, json};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(upload_tensor)).routes(routes!(download_tensor))
}

/// Store a `.npy` file
#[utoipa::path(post, path = "/v1/tensors", tag = "tensors", responses((status = 200, description = "Its ref")))]
async fn upload_tensor(State(service): State<Service>, body: Payload) -> Answer {
    service.blocking(move |service| Ok(json(&service.engine.upload_tensor(&body)?))).await
}

/// Fetch a tensor as a canonical `.npy` file
#[utoipa::path(get, path = "/v1/tensors/{ref}", tag = "tensors", params(("ref" = String, Path)),
    responses((status = 200, description = "The file", content_type = "application/x-npy")))]
async fn download_tensor(State(service): State<Service>, name: Result<Path<String>, PathRejection>) -> Answer {
    let Path(name) = name?;
    let file = service.blocking(move |service| Ok(service.engine.tensor(&name)?)).await?;
    Ok(([(CONTENT_TYPE, "application/x-npy")], file).into_response())
}
