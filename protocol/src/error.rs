//! Why a request has no result.

use std::fmt;

use joulemux_kernels::Refusal;
use joulemux_scheduler::RouteError;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A stable name for a kind of error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// The body or a header cannot be read.
    Malformed,
    /// A field has a value that it may not have.
    Invalid,
    /// Shapes disagree with each other or with the data.
    ShapeMismatch,
    /// The operation is not defined for this element type.
    UnsupportedDtype,
    /// An input or the result holds a NaN or an infinity.
    NonFinite,
    /// A sum could overflow its accumulator.
    AccumulatorBound,
    /// A model's values left the range of the fixed-point arithmetic.
    Saturated,
    /// The prompt and the answer do not fit the model's context.
    ContextLengthExceeded,
    /// The request is beyond a stated limit.
    TooLarge,
    /// No fabric that the job allows can run it.
    FabricUnavailable,
    /// No fabric is expected to meet the deadline.
    DeadlineUnreachable,
    /// The token is missing or unknown.
    Unauthorized,
    /// The caller may not do this.
    Forbidden,
    /// There is no such thing, or it is another caller's.
    NotFound,
    /// The route does not have this method.
    MethodNotAllowed,
    /// The request arrived too slowly.
    Timeout,
    /// The thing is not in a state that allows this.
    Conflict,
    /// The job was stopped before it had a result.
    Cancelled,
    /// A limit on work in flight has been reached. Try again shortly.
    Overloaded,
    /// The service cannot do this now. Try again later.
    Unavailable,
    /// A bug, or damaged storage.
    Internal,
    /// A code of a later version. It is only ever read.
    #[serde(other)]
    Unknown,
}

impl ErrorCode {
    /// Whether computing can find it, so that a sound fabric always does and a faulty one may.
    pub fn is_overflow(self) -> bool {
        matches!(self, Self::NonFinite | Self::Saturated)
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Why a request has no result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct JobError {
    /// The kind of error.
    pub code: ErrorCode,
    /// Names the field, the value and the fix.
    pub detail: String,
    /// The path of the request's field that is at fault, if one is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub param: Option<String>,
}

impl JobError {
    /// An error that is about no one field.
    pub fn new(code: ErrorCode, detail: impl Into<String>) -> Self {
        Self { code, detail: detail.into(), param: None }
    }

    /// The same, with the code `invalid`.
    pub fn invalid(detail: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, detail)
    }

    /// A sentence about a field, such as `top_p` and `is 2; use at most 1`.
    pub fn invalid_field(field: &str, predicate: impl fmt::Display) -> Self {
        Self::invalid(format!("{field} {predicate}")).with_param(field)
    }

    /// Names the field at fault, which the detail already mentions.
    #[must_use]
    pub fn with_param(self, field: &str) -> Self {
        Self { param: Some(field.into()), ..self }
    }

    /// Names the field at fault, and opens the detail with it.
    #[must_use]
    pub fn in_field(self, field: &str) -> Self {
        self.about(field).with_param(field)
    }

    /// Opens the detail with what it is about, which is no field.
    #[must_use]
    pub fn about(self, subject: &str) -> Self {
        Self::new(self.code, format!("{subject}: {}", self.detail))
    }
}

impl From<Refusal> for JobError {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::ShapeMismatch(_) => ErrorCode::ShapeMismatch,
            Refusal::UnsupportedDtype(_) => ErrorCode::UnsupportedDtype,
            Refusal::NonFiniteInput { .. } | Refusal::NonFinite(_) => ErrorCode::NonFinite,
            Refusal::AccumulatorBound(_) => ErrorCode::AccumulatorBound,
            Refusal::Saturated { .. } => ErrorCode::Saturated,
            Refusal::ContextLengthExceeded(_) => ErrorCode::ContextLengthExceeded,
            Refusal::TooLarge(_) => ErrorCode::TooLarge,
            Refusal::Invalid(_) => ErrorCode::Invalid,
        };
        Self::new(code, refusal.to_string())
    }
}

impl From<RouteError> for JobError {
    fn from(error: RouteError) -> Self {
        match error {
            RouteError::Unavailable(_) => Self::new(ErrorCode::FabricUnavailable, error.to_string()),
            RouteError::Deadline { .. } => {
                Self::new(ErrorCode::DeadlineUnreachable, error.to_string()).with_param("deadline_ms")
            }
        }
    }
}
