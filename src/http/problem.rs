//! Errors as RFC 9457 problems, with the `error` object that OpenAI's clients read.

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use joulemux_engine::JobError;
use serde_json::{Value, json};

/// A detail quotes the value at fault, which the caller may have made huge.
const MAX_DETAIL_BYTES: usize = 2000;

#[derive(Debug)]
pub(super) struct Problem {
    code: &'static str,
    detail: String,
    param: Option<String>,
}

impl Problem {
    /// A detail that opens with `field: ` names the field at fault.
    pub(super) fn new(code: &'static str, detail: impl Into<String>) -> Self {
        let mut detail = detail.into();
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL_BYTES));
        let is_field = |text: &&str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.[]".contains(&byte));
        let param = detail.split_once(": ").map(|(field, _)| field).filter(is_field).map(Into::into);
        Self { code, detail, param }
    }

    fn status(&self) -> StatusCode {
        match self.code {
            "malformed" => StatusCode::BAD_REQUEST,
            "unauthorized" => StatusCode::UNAUTHORIZED,
            "forbidden" => StatusCode::FORBIDDEN,
            "not_found" => StatusCode::NOT_FOUND,
            "method_not_allowed" => StatusCode::METHOD_NOT_ALLOWED,
            "timeout" => StatusCode::REQUEST_TIMEOUT,
            "conflict" => StatusCode::CONFLICT,
            "too_large" => StatusCode::PAYLOAD_TOO_LARGE,
            "overloaded" => StatusCode::TOO_MANY_REQUESTS,
            "internal" => StatusCode::INTERNAL_SERVER_ERROR,
            "unavailable" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        }
    }

    /// The body of the answer. A stream that has begun sends it as its last event.
    pub(super) fn to_json(&self) -> Value {
        let (Self { code, detail, param }, status) = (self, self.status());
        let kind = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({
            "type": format!("urn:joulemux:error:{code}"),
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": code,
            "detail": detail,
            "error": {"message": detail, "type": kind, "code": code, "param": param},
        })
    }
}

impl From<JobError> for Problem {
    fn from(error: JobError) -> Self {
        Self::new(error.code, error.detail)
    }
}

impl From<PathRejection> for Problem {
    fn from(rejection: PathRejection) -> Self {
        Self::new("malformed", rejection.body_text())
    }
}

impl From<QueryRejection> for Problem {
    fn from(rejection: QueryRejection) -> Self {
        Self::new("malformed", rejection.body_text())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let hint = match self.code {
            "overloaded" | "unavailable" => Some([(RETRY_AFTER, "1")]),
            "unauthorized" => Some([(WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        let body = format!("{}\n", self.to_json());
        (self.status(), hint, [(CONTENT_TYPE, "application/problem+json")], body).into_response()
    }
}
