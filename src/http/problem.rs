//! Errors as RFC 9457 problems, with the `error` object that OpenAI's clients read.

use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use joulemux_engine::JobError;
use serde_json::json;

/// A detail quotes the value at fault, which the caller may have made huge.
const MAX_DETAIL_BYTES: usize = 2000;

pub(super) struct Problem(JobError);

impl Problem {
    pub(super) fn new(code: &'static str, detail: impl Into<String>) -> Self {
        Self(JobError::new(code, detail))
    }
}

impl From<JobError> for Problem {
    fn from(error: JobError) -> Self {
        Self(error)
    }
}

impl From<PathRejection> for Problem {
    fn from(rejection: PathRejection) -> Self {
        Self::new("malformed", rejection.body_text())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let JobError { code, mut detail } = self.0;
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL_BYTES));
        let status = match code {
            "malformed" => StatusCode::BAD_REQUEST,
            "not_found" => StatusCode::NOT_FOUND,
            "method_not_allowed" => StatusCode::METHOD_NOT_ALLOWED,
            "too_large" => StatusCode::PAYLOAD_TOO_LARGE,
            "overloaded" => StatusCode::TOO_MANY_REQUESTS,
            "internal" => StatusCode::INTERNAL_SERVER_ERROR,
            "unavailable" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        let kind = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
        let body = json!({
            "type": format!("urn:joulemux:error:{code}"),
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": code,
            "detail": detail,
            "error": {"message": detail, "type": kind, "code": code, "param": null},
        });
        let retry_after = matches!(code, "overloaded" | "unavailable").then_some([(RETRY_AFTER, "1")]);
        (status, retry_after, [(CONTENT_TYPE, "application/problem+json")], format!("{body}\n")).into_response()
    }
}
