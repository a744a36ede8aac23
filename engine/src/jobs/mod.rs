//! One job, from its request to its signed answer.

mod decode;
mod dispatch;
mod request;
mod response;
mod served;
mod tensor;

pub(crate) use decode::DecodeJob;
pub(crate) use dispatch::Dispatch;
pub use request::*;

pub(crate) use response::Finished;
pub use response::Response;
pub(crate) use served::ServedModel;
pub(crate) use tensor::TensorJob;

use crate::JobError;

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N], JobError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| JobError::new("internal", format!("no random numbers: {error}")))?;
    Ok(bytes)
}
