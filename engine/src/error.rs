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
}

/// A fault of the log, as a job's caller is told it.
pub fn log_error(error: joulemux_receipts::Error) -> JobError {
    let code = match error {
        joulemux_receipts::Error::Storage { .. } => ErrorCode::Unavailable,
        _ => ErrorCode::Internal,
    };
    JobError::new(code, format!("the receipt log failed: {error}"))
}
