//! Trying a request again.

use std::time::Duration;

use crate::Error;

/// In a row, and not counting those that brought a download further.
const MAX_FAILURES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The hub counts its rate limits over five minutes.
const MAX_PAUSE: Duration = Duration::from_secs(300);

/// Why one try failed.
pub(super) enum RequestError {
    /// Another try may succeed, after the pause that the hub asked for, if it did.
    Transient(Error, Option<Duration>),
    /// More of the file has arrived than ever before, so the next try starts at once.
    Interrupted,
    Permanent(Error),
}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

pub(super) fn retry<T>(mut attempt: impl FnMut() -> Result<T, RequestError>) -> Result<T, Error> {
    let mut failures = 0;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(RequestError::Interrupted) => failures = 0,
            Err(RequestError::Permanent(error)) => return Err(error),
            Err(RequestError::Transient(error, asked_pause)) => {
                let pause = asked_pause.unwrap_or(FIRST_PAUSE * (1 << failures));
                failures += 1;
                if failures == MAX_FAILURES || pause > MAX_PAUSE {
                    return Err(error);
                }
                std::thread::sleep(pause);
            }
        }
    }
}
