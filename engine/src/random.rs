//! The system's random numbers.

use joulemux_protocol::{ErrorCode, JobError};

/// Bytes that nobody can guess.
pub fn random_bytes<const N: usize>() -> Result<[u8; N], JobError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| JobError::new(ErrorCode::Internal, format!("no random numbers: {error}")))?;
    Ok(bytes)
}

/// The seed of a generation that names none.
pub fn random_seed() -> Result<u64, JobError> {
    random_bytes().map(u64::from_le_bytes)
}
