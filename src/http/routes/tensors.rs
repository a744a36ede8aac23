//! Stored tensors.

use std::num::NonZeroUsize;

use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use joulemux_protocol::{TensorPage, UploadedTensor};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::page::page_entries;
use crate::http::access::Caller;
use crate::http::payload::Payload;
use crate::http::reply::{Reply, json};
use crate::http::service::{Routes, Service};

/// What `numpy.save` writes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it only describes a body")]
struct NpyFile(Vec<u8>);

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(upload_tensor, list_tensors)).routes(routes!(download_tensor, delete_tensor))
}

/// Store a `.npy` file
#[utoipa::path(post, path = "/v1/tensors", tag = "tensors",
    request_body(content = inline(NpyFile), content_type = "application/octet-stream"),
    responses((status = 200, description = "Its ref", body = UploadedTensor)))]
async fn upload_tensor(State(service): State<Service>, caller: Caller, body: Payload) -> Reply {
    service.blocking(move |service| Ok(json(&service.jobs.upload_tensor(caller.name(), &body)?))).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct TensorQuery {
    /// The `next_cursor` of the page before
    cursor: Option<String>,
    /// 100 by default, and at most 1,000
    #[param(value_type = Option<usize>, minimum = 1)]
    limit: Option<NonZeroUsize>,
}

/// List your tensors, and see your quota
#[utoipa::path(get, path = "/v1/tensors", tag = "tensors", params(TensorQuery),
    responses((status = 200, description = "A page", body = TensorPage)))]
async fn list_tensors(
    State(service): State<Service>,
    caller: Caller,
    query: Result<Query<TensorQuery>, QueryRejection>,
) -> Reply {
    let Query(TensorQuery { cursor, limit }) = query?;
    let list = move |service: &Service| {
        Ok(json(&service.jobs.tensors(caller.name(), cursor.as_deref(), page_entries(limit))?))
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
) -> Reply {
    let Path(name) = name?;
    let file = service.blocking(move |service| Ok(service.jobs.tensor(caller.name(), &name)?)).await?;
    Ok(([(CONTENT_TYPE, "application/x-npy")], Bytes::from_owner(file)).into_response())
}

/// Delete a tensor
#[utoipa::path(delete, path = "/v1/tensors/{ref}", tag = "tensors", params(("ref" = String, Path)),
    responses((status = 204, description = "It is deleted")))]
async fn delete_tensor(
    State(service): State<Service>,
    caller: Caller,
    name: Result<Path<String>, PathRejection>,
) -> Reply {
    let Path(name) = name?;
    service.blocking(move |service| Ok(service.api.delete_tensor(caller.name(), &name)?)).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
