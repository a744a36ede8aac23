//! Errors as RFC 9457 problems, with the `error` object that OpenAI's clients read.

use axum::Extension;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use joulemux_protocol::{ErrorCode, JobError, OpenAiError, ProblemDetails};

pub(super) const PROBLEM_JSON: &str = "application/problem+json";
/// An error quotes the field and the value at fault, which the caller may have made huge.
const MAX_TEXT_BYTES: usize = 2000;

/// An error with its HTTP status.
#[derive(Clone, Debug)]
pub(super) struct Problem {
    status: StatusCode,
    error: JobError,
}

impl Problem {
    pub(super) fn new(code: ErrorCode, detail: impl Into<String>) -> Self {
        JobError::new(code, detail).into()
    }

    /// As OpenAI would report it. Its clients know a prompt that is too long by the status 400.
    pub(super) fn on_openai_route(self, prompt_field: &str) -> Self {
        if self.error.code != ErrorCode::ContextLengthExceeded {
            return self;
        }
        Self { status: StatusCode::BAD_REQUEST, error: self.error.with_param(prompt_field) }
    }

    pub(super) fn into_details(self) -> ProblemDetails {
        let JobError { code, detail, param } = self.error;
        ProblemDetails {
            r#type: format!("urn:joulemux:error:{code}"),
            title: self.status.canonical_reason().unwrap_or_default().into(),
            status: self.status.as_u16(),
            code,
            detail: detail.clone(),
            error: OpenAiError { message: detail, r#type: openai_type(self.status).into(), code, param },
        }
    }
}

fn status_of(code: ErrorCode) -> StatusCode {
    match code {
        ErrorCode::Malformed => StatusCode::BAD_REQUEST,
        ErrorCode::Unauthorized => StatusCode::UNAUTHORIZED,
        ErrorCode::Forbidden => StatusCode::FORBIDDEN,
        ErrorCode::NotFound => StatusCode::NOT_FOUND,
        ErrorCode::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        ErrorCode::Timeout => StatusCode::REQUEST_TIMEOUT,
        ErrorCode::Conflict | ErrorCode::Cancelled => StatusCode::CONFLICT,
        ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorCode::Invalid
        | ErrorCode::ShapeMismatch
        | ErrorCode::UnsupportedDtype
        | ErrorCode::NonFinite
        | ErrorCode::AccumulatorBound
        | ErrorCode::Saturated
        | ErrorCode::ContextLengthExceeded
        | ErrorCode::FabricUnavailable
        | ErrorCode::DeadlineUnreachable
        | ErrorCode::Unknown => StatusCode::UNPROCESSABLE_ENTITY,
        ErrorCode::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        ErrorCode::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

fn openai_type(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    }
}

impl From<JobError> for Problem {
    fn from(mut error: JobError) -> Self {
        let status = status_of(error.code);
        // An error may be about a field without being its fault, as when the disk fails under an operand.
        let blames_request = matches!(status.as_u16(), 400 | 413 | 422) && error.code != ErrorCode::FabricUnavailable;
        error.param = error.param.filter(|param| blames_request && param.len() <= MAX_TEXT_BYTES);
        error.detail.truncate(error.detail.floor_char_boundary(MAX_TEXT_BYTES));
        Self { status, error }
    }
}

impl From<PathRejection> for Problem {
    fn from(rejection: PathRejection) -> Self {
        Self::new(ErrorCode::Malformed, rejection.body_text())
    }
}

impl From<QueryRejection> for Problem {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(ErrorCode::Malformed, rejection.body_text())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let code = self.error.code;
        // These details are the service's own words. Any other may quote a prompt, so only its code is logged.
        match code {
            ErrorCode::Internal => tracing::error!("{}", self.error),
            ErrorCode::Unavailable => tracing::debug!("{}", self.error),
            _ => {}
        }
        let hint = match code {
            ErrorCode::Overloaded | ErrorCode::Unavailable => Some([(RETRY_AFTER, "1")]),
            ErrorCode::Unauthorized => Some([(WWW_AUTHENTICATE, "Bearer")]),
            // OpenAI's clients would otherwise run the job twice more.
            ErrorCode::Cancelled | ErrorCode::Internal => Some([(HeaderName::from_static("x-should-retry"), "false")]),
            _ => None,
        };
        let status = self.status;
        let body = serde_json::to_string(&self.into_details()).expect("a problem is plain data") + "\n";
        (status, hint, Extension(code), [(CONTENT_TYPE, PROBLEM_JSON)], body).into_response()
    }
}
