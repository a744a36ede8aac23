//! The errors that several parts of the service give.

use joulemux_protocol::{ErrorCode, JobError};
use joulemux_storage::DiskFull;

/// What a synchronous request gets when the job `id` has its idempotency key, and has not ended.
pub fn still_running(id: &str) -> JobError {
    let detail = format!("the job {id} has this Idempotency-Key, and is still running; try again shortly");
    JobError::new(ErrorCode::Conflict, detail)
}

/// `what` is the part of the job that no longer matches its checksum or its receipt.
pub(crate) fn damaged(what: &str, id: &str) -> JobError {
    tracing::error!(job_id = id, "a stored {what} is damaged; check the disk");
    let detail = format!("the stored {what} of the job {id} is damaged; send the job again as a new one");
    JobError::new(ErrorCode::Internal, detail)
}

pub(crate) fn stopping() -> JobError {
    JobError::new(ErrorCode::Unavailable, "the service is stopping; send the job again once it is back")
}

pub(crate) fn cancelled() -> JobError {
    JobError::new(ErrorCode::Cancelled, "the job was cancelled before it began")
}

pub(crate) fn disk_full(cause: DiskFull) -> JobError {
    let fix = "free some room with DELETE /v1/tensors/{ref}, or try again later";
    JobError::new(ErrorCode::Unavailable, format!("{cause}; {fix}"))
}

/// For faults of the disk that no caller waits to hear of.
pub(crate) fn warn_on_error(action: &str, result: Result<(), JobError>) {
    if let Err(error) = result {
        tracing::warn!(%error, "cannot {action}");
    }
}
