//! One job, from its request to its signed answer.

mod cross_check;
mod decode;
mod dispatch;
mod job;
mod journey;
mod measure;
mod pricing;
mod probe;
mod receipt;
mod request;
mod response;
mod run;
mod served;
mod spot_check;
mod tensor;

pub(crate) use cross_check::Verdict;
pub(crate) use dispatch::Dispatch;
pub(crate) use pricing::prefill_items;
pub(crate) use receipt::{BeforeReceipt, SOFTWARE};
pub use request::*;
pub use response::Response;
pub(crate) use run::Run;
pub(crate) use served::ServedModel;
pub(crate) use spot_check::{SpotChecks, check_for_peer};

use crate::JobError;

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N], JobError> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| JobError::new(ErrorCode::Internal, format!("no random numbers: {error}")))?;
    Ok(bytes)
}
