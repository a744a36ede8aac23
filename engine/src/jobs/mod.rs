//! One job, from its request to its signed answer.

mod decode;
mod dispatch;
mod generation;
mod request;
mod response;
mod tensor;
mod transcript;

pub(crate) use decode::{DecodeJob, ServedModel};
pub(crate) use dispatch::Dispatch;
pub use request::Request;
pub(crate) use request::Task;
pub(crate) use response::Finished;
pub use response::Response;
pub(crate) use tensor::TensorJob;
pub(crate) use transcript::Transcript;

use crate::JobError;

fn random_bytes<const N: usize>() -> Result<[u8; N], JobError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| JobError::new("internal", format!("no random numbers: {error}")))?;
    Ok(bytes)
}
