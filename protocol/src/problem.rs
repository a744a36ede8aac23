//! An error as the API reports it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ErrorCode, JobError};

/// An RFC 9457 problem.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ProblemDetails {
    /// `urn:joulemux:error:` and the code.
    pub r#type: String,
    /// The name of the HTTP status.
    pub title: String,
    /// The HTTP status.
    pub status: u16,
    /// The kind of error.
    pub code: ErrorCode,
    /// Names the field, the value and the fix.
    pub detail: String,
    /// The same, as OpenAI's clients read it.
    pub error: OpenAiError,
}

/// An error in OpenAI's form.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct OpenAiError {
    /// Names the field, the value and the fix.
    pub message: String,
    /// OpenAI's name for the class of its HTTP status.
    #[schema(examples("invalid_request_error"))]
    pub r#type: String,
    /// The kind of error.
    pub code: ErrorCode,
    /// The path of the request's field that is at fault, if one is.
    #[schema(required, examples("messages[0].role"))]
    pub param: Option<String>,
}

impl From<OpenAiError> for JobError {
    fn from(error: OpenAiError) -> Self {
        Self { code: error.code, detail: error.message, param: error.param }
    }
}
