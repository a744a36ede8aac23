//! Computes a receipt's job again on the auditor's machine. It needs no data folder, and logs nothing.

mod decode;
mod tensor;

use std::fmt;
use std::time::Duration;

use joulemux_fabrics::{Fabric, FabricKind, RunError, Unavailable};
use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_model::Progress;
use joulemux_receipts::{Trust, Verified};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Config, JobError, Request, VerificationError, verify_receipt};

/// What the auditor has of a job.
#[derive(Clone, Copy, Debug, Default)]
pub struct Evidence<'a> {
    /// The job's response, or its receipt alone.
    pub response: &'a [u8],
    /// The job as it was sent. Of several, such as the prompts of one completion, any may be the one.
    pub requests: &'a [Vec<u8>],
    /// A generation's transcript, if the response does not hold it.
    pub transcript: Option<&'a [u8]>,
    /// `.npy` files: the tensors that the request names by `ref`, or without a request the operands in order.
    pub inputs: &'a [Vec<u8>],
    /// The name or folder of the model, in place of the request's.
    pub model: Option<&'a str>,
}

/// A job that came out as its receipt says.
#[derive(Debug)]
pub struct Replayed {
    /// The receipt's claims.
    pub predicate: Value,
    /// The fabric that computed it here.
    pub fabric: String,
    /// Of the output.
    pub digest: String,
    /// Of the computation, without loading the model.
    pub duration: Duration,
    /// A generation's counts of prompt tokens and generated ones.
    pub tokens: Option<(usize, usize)>,
}

/// What can differ between a receipt and its replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    /// The request, or a tensor, is not the job's.
    Input,
    /// The model here is not the job's.
    Model,
    /// This build defines the operations otherwise.
    ArithmeticVersion,
    /// The same job gives another result.
    Output,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Input => "input",
            Self::Model => "model",
            Self::ArithmeticVersion => "arithmetic version",
            Self::Output => "output",
        })
    }
}

/// Why a replay does not bear a receipt out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The receipt itself is not sound.
    #[error(transparent)]
    Receipt(#[from] VerificationError),
    /// The receipt is sound, and something is not as it says.
    #[error("the {0} differs: {1}")]
    Differs(Difference, String),
    /// Something is missing, so there is no verdict.
    #[error("cannot replay: {0}")]
    Impossible(String),
}

impl From<JobError> for ReplayError {
    fn from(error: JobError) -> Self {
        Self::Impossible(error.detail)
    }
}

impl From<RunError> for ReplayError {
    fn from(error: RunError) -> Self {
        Self::Impossible(error.to_string())
    }
}

impl From<Unavailable> for ReplayError {
    fn from(Unavailable { reason, fix }: Unavailable) -> Self {
        Self::Impossible(format!("{reason}; {fix}"))
    }
}

/// Verifies the receipt, and computes its job on the fabric that `config` names, or else on `cpu`.
pub fn replay(
    evidence: Evidence<'_>,
    trust: &Trust,
    config: &Config,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<Replayed, ReplayError> {
    #[derive(Deserialize)]
    struct Response {
        transcript: String,
    }
    // A response's own transcript is checked with it, and one given beside it as its output file.
    let own_transcript = serde_json::from_slice(evidence.response).ok().map(|Response { transcript }| transcript);
    let transcript = evidence.transcript.or(own_transcript.as_deref().map(str::as_bytes));
    let Verified { predicate_type, predicate, .. } = verify_receipt(evidence.response, trust, transcript)?.receipt;
    if predicate_type != "urn:joulemux:receipt:v1" {
        return Err(ReplayError::Impossible(format!("it is a {predicate_type:?}, not a job's receipt")));
    }
    if predicate["arithmetic_version"] != ARITHMETIC_VERSION {
        let detail = format!(
            "the receipt has {} and this build has {ARITHMETIC_VERSION}; replay with {}",
            predicate["arithmetic_version"], predicate["software"]
        );
        return Err(ReplayError::Differs(Difference::ArithmeticVersion, detail));
    }
    let has_output =
        if predicate["op"] == "decode" { predicate["status"] != "failed" } else { predicate["output"].is_object() };
    if !has_output && transcript.is_none() {
        return Err(ReplayError::Impossible(format!(
            "the job's status is {}, so it has no output",
            predicate["status"]
        )));
    }
    let (fabric_id, fabric) = open_fabric(config)?;
    let case = Case { evidence: Evidence { transcript, ..evidence }, predicate, fabric_id, fabric };
    if case.predicate["op"] == "decode" { case.replay_decode(progress) } else { case.replay_tensor() }
}

/// A verified receipt, and the means to test it.
struct Case<'a> {
    evidence: Evidence<'a>,
    predicate: Value,
    fabric_id: String,
    fabric: Box<dyn Fabric>,
}

impl Case<'_> {
    /// Reads a request, and checks what every job has. `seed` stands in for one that it leaves out.
    fn request(&self, json: &[u8], seed: u64) -> Result<Request, ReplayError> {
        let request = Request::parse_seeded(json, seed).map_err(|error| error.in_field("the request"))?;
        if request.nonce.as_deref() != self.predicate["nonce"].as_str() && !self.evidence.requests.is_empty() {
            return Err(other_input("the request's nonce is not the receipt's"));
        }
        Ok(request)
    }

    fn other_op(&self) -> ReplayError {
        other_input(format!("the receipt is for a {}, and the request is not", self.predicate["op"]))
    }

    fn other_output(&self, detail: impl fmt::Display) -> ReplayError {
        // No admission has tested the fabric here.
        let doubt = match &*self.fabric_id {
            "reference" => String::new(),
            id => format!("; it was computed on {id}, and --fabric reference has the last word"),
        };
        ReplayError::Differs(Difference::Output, format!("{detail}{doubt}"))
    }

    fn agreed(self, digest: String, duration: Duration, tokens: Option<(usize, usize)>) -> Replayed {
        Replayed { predicate: self.predicate, fabric: self.fabric_id, digest, duration, tokens }
    }
}

fn other_input(detail: impl Into<String>) -> ReplayError {
    ReplayError::Differs(Difference::Input, detail.into())
}

fn open_fabric(config: &Config) -> Result<(String, Box<dyn Fabric>), Unavailable> {
    let named = FabricKind::ALL.into_iter().find(|&kind| config.fabric.is_some() && config.wants(kind));
    let (id, open) = config.devices(named.unwrap_or(FabricKind::Cpu))?.swap_remove(0);
    Ok((id, open()?))
}
