//! Errors as RFC 9457 problems, with the `error` object that OpenAI's clients read.

use axum::Extension;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use joulemux_engine::JobError;
use serde_json::{Value, json};

/// A detail quotes the value at fault, which the caller may have made huge.
const MAX_DETAIL_BYTES: usize = 2000;

#[derive(Clone, Debug)]
pub(super) struct Problem {
    code: &'static str,
    detail: String,
    /// On an OpenAI route, the field that holds the prompt.
    prompt_field: Option<&'static str>,
}

/// Tells the log why a request failed. The detail stays out of the log, since it may quote a prompt.
#[derive(Clone, Copy)]
pub(super) struct Code(pub(super) &'static str);

impl Problem {
    pub(super) fn new(code: &'static str, detail: impl Into<String>) -> Self {
        let mut detail = detail.into();
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL_BYTES));
        Self { code, detail, prompt_field: None }
    }

    /// As OpenAI would report it. Its clients know a prompt that is too long by the status 400.
    pub(super) fn on_openai_route(self, prompt_field: &'static str) -> Self {
        Self { prompt_field: Some(prompt_field), ..self }
    }

    /// The field at fault, if the detail opens with one, as in `a.shape: …` or `top_p is …`.
    fn param(&self) -> Option<&str> {
        if self.code == "context_length_exceeded" {
            return self.prompt_field.or(Some("prompt"));
        }
        let (word, rest) = self.detail.split_once(' ')?;
        let has_verb = ["is ", "has ", "holds ", "names "].iter().any(|verb| rest.starts_with(verb));
        let field = word.strip_suffix(':').or(has_verb.then_some(word))?.trim_matches('`');
        let is_name = field.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'.' | b'[' | b']'));
        let is_about_a_field = matches!(self.status().as_u16(), 400 | 413 | 422) && self.code != "fabric_unavailable";
        (is_about_a_field && is_name && !["there", "this", "that", "it"].contains(&field)).then_some(field)
    }

    fn status(&self) -> StatusCode {
        match self.code {
            "malformed" => StatusCode::BAD_REQUEST,
            "context_length_exceeded" if self.prompt_field.is_some() => StatusCode::BAD_REQUEST,
            "unauthorized" => StatusCode::UNAUTHORIZED,
            "forbidden" => StatusCode::FORBIDDEN,
            "not_found" => StatusCode::NOT_FOUND,
            "method_not_allowed" => StatusCode::METHOD_NOT_ALLOWED,
            "timeout" => StatusCode::REQUEST_TIMEOUT,
            "conflict" | "cancelled" => StatusCode::CONFLICT,
            "too_large" => StatusCode::PAYLOAD_TOO_LARGE,
            "overloaded" => StatusCode::TOO_MANY_REQUESTS,
            "internal" => StatusCode::INTERNAL_SERVER_ERROR,
            "unavailable" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        }
    }

    /// The body of the answer. A stream that has begun sends it as its last event.
    pub(super) fn to_json(&self) -> Value {
        let (Self { code, detail, .. }, status) = (self, self.status());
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
            "error": {"message": detail, "type": kind, "code": code, "param": self.param()},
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
        // These details are the service's own words.
        match self.code {
            "internal" => tracing::error!("{}", self.detail),
            "unavailable" => tracing::debug!("{}", self.detail),
            _ => {}
        }
        let hint = match self.code {
            "overloaded" | "unavailable" => Some([(RETRY_AFTER, "1")]),
            "unauthorized" => Some([(WWW_AUTHENTICATE, "Bearer")]),
            // OpenAI's clients would otherwise run the job twice more.
            "cancelled" | "internal" => Some([(HeaderName::from_static("x-should-retry"), "false")]),
            _ => None,
        };
        let body = format!("{}\n", self.to_json());
        (self.status(), hint, Extension(Code(self.code)), [(CONTENT_TYPE, "application/problem+json")], body)
            .into_response()
    }
}
