//! Faults of the engine as a whole.

use joulemux_protocol::{ErrorCode, JobError};
use joulemux_storage::StorageError;

/// Why an engine cannot start, or cannot load a model.
#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    /// The data folder cannot be used.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// A model cannot be loaded.
    #[error("cannot load the model {name}: {error}")]
    Model {
        /// The model's name.
        name: String,
        /// Why not.
        error: joulemux_model::Error,
    },
    /// No fabric takes a model's weights.
    #[error("cannot load the model {name}: {error}")]
    Placement {
        /// The model's id.
        name: String,
        /// Why not.
        error: JobError,
    },
    /// A model was unloaded or replaced before it was ready.
    #[error("the model {0} was unloaded or replaced while it was being loaded")]
    Withdrawn(String),
}

impl From<EngineError> for JobError {
    fn from(error: EngineError) -> Self {
        let code = match &error {
            EngineError::Storage(_) => ErrorCode::Unavailable,
            EngineError::Model { error: joulemux_model::Error::NotFound(_), .. } => ErrorCode::NotFound,
            EngineError::Model { error: joulemux_model::Error::TooLarge { .. }, .. } => ErrorCode::TooLarge,
            EngineError::Model { .. } => ErrorCode::Invalid,
            EngineError::Placement { error, .. } => error.code,
            EngineError::Withdrawn(_) => ErrorCode::Conflict,
        };
        Self::new(code, error.to_string())
    }
}

/// A fault of the log, as a job's caller is told it.
pub fn log_error(error: joulemux_receipts::Error) -> JobError {
    let code = match error {
        joulemux_receipts::Error::Storage { .. } => ErrorCode::Unavailable,
        _ => ErrorCode::Internal,
    };
    JobError::new(code, format!("the receipt log failed: {error}"))
}
