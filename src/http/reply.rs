//! What handlers return.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::problem::Problem;

pub(super) const JSON: &str = "application/json";
/// Marks the response that an earlier request with the same idempotency key got.
pub(super) const REPLAYED: [(&str, &str); 1] = [("idempotent-replayed", "true")];

pub(super) type Reply = Result<Response, Problem>;

pub(super) fn json(value: &impl Serialize) -> Response {
    let mut body = serde_json::to_vec(value).expect("a response is plain data");
    body.push(b'\n');
    ([(CONTENT_TYPE, JSON)], body).into_response()
}
