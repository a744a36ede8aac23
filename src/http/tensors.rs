//! Stored tensors.

use std::num::NonZeroUsize;

use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Deserialize;
use utoipa_axum::routes;

use super::jobs::page_entries;
use super::{Answer, Caller, Payload, Routes, Service, json};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(upload_tensor, list_tensors)).routes(routes!(download_tensor, delete_tensor))
}

/// Store a `.npy` file
#[utoipa::path(post, path = "/v1/tensors", tag = "tensors",
    request_body(content = ref("#/components/schemas/NpyFile"), content_type = "application/octet-stream"),
    responses((status = 200, description = "Its ref", body = ref("#/components/schemas/StoredTensor"))))]
async fn upload_tensor(State(service): State<Service>, caller: Caller, body: Payload) -> Answer {
    service.blocking(move |service| Ok(json(&service.engine.upload_tensor(caller.name(), &body)?))).await
}

#[derive(Deserialize)]
struct TensorQuery {
    cursor: Option<String>,
    limit: Option<NonZeroUsize>,
}

/// List your tensors, and see your quota
#[utoipa::path(get, path = "/v1/tensors", tag = "tensors",
    params(
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the page before"),
        ("limit" = Option<usize>, Query, minimum = 1, description = "100 by default, and at most 1,000")),
    responses((status = 200, description = "A page", body = ref("#/components/schemas/TensorPage"))))]
async fn list_tensors(
    State(service): State<Service>,
    caller: Caller,
    query: Result<Query<TensorQuery>, QueryRejection>,
) -> Answer {
    let Query(TensorQuery { cursor, limit }) = query?;
    let list = move |service: &Service| {
        Ok(json(&service.engine.tensors(caller.name(), cursor.as_deref(), page_entries(limit))?))
    };
    service.blocking(list).await
}

/// Fetch a tensor as a canonical `.npy` file
#[utoipa::path(get, path = "/v1/tensors/{ref}", tag = "tensors", params(("ref" = String, Path)),
    responses((status = 200, description = "The file", content_type = "application/x-npy")))]
async fn download_tensor(
    State(service): State<Service>,
    caller: Caller,
    name: Result<Path<String>, PathRejection>,
) -> Answer {
    let Path(name) = name?;
    let file = service.blocking(move |service| Ok(service.engine.tensor(caller.name(), &name)?)).await?;
    Ok(([(CONTENT_TYPE, "application/x-npy")], Bytes::from_owner(file)).into_response())
}

/// Delete a tensor
#[utoipa::path(delete, path = "/v1/tensors/{ref}", tag = "tensors", params(("ref" = String, Path)),
    responses((status = 204, description = "It is deleted")))]
async fn delete_tensor(
    State(service): State<Service>,
    caller: Caller,
    name: Result<Path<String>, PathRejection>,
) -> Answer {
    let Path(name) = name?;
    service.blocking(move |service| Ok(service.engine.delete_tensor(caller.name(), &name)?)).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
