//! The errors that a command tells apart, and how it ends.

use anyhow::Result;
use joulemux_protocol::JobError;

use super::logging;

/// A wrong flag or setting that the argument parser cannot see. It gives exit code 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct UsageError(pub(super) String);

/// One of the API's errors, from a service or from an engine in this process, shown with its code.
#[derive(Debug, thiserror::Error)]
#[error("{} ({})", .0.detail, .0.code)]
pub(super) struct ApiError(pub(super) JobError);

/// Reports a command's error, flushes the log, and gives the exit code.
pub(crate) fn finish(result: Result<()>) -> u8 {
    if let Err(error) = &result {
        logging::fatal(error);
    }
    logging::flush();
    match result {
        Ok(()) => 0,
        Err(error) if error.is::<UsageError>() => 2,
        Err(_) => 1,
    }
}
