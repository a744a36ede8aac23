//! Computes a receipt's job again on the auditor's machine. It needs no data folder, and logs nothing.

mod decode;
mod tensor;

use std::fmt;
use std::time::Duration;

use joulemux_fabrics::{Fabric, FabricKind, Options, RunError, Unavailable, open_reference};
use joulemux_kernels::Arithmetic;
use joulemux_model::Progress;
use joulemux_protocol::{EntryKind, JobBody, JobError, JobOutcome, JobRequest, Op, Receipt, Task};
use joulemux_receipts::{Trust, VerifiedEntry};
use serde::{Deserialize, Serialize};

use crate::entry::{LogEntry, ReceiptVersions};
use crate::verify::{SignedFile, Verification, VerificationError};

/// What the auditor has of a job.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplayFiles<'a> {
    /// The job's response, or its receipt alone.
    pub response: &'a [u8],
    /// What the caller sent.
    pub request: Option<&'a SentRequest>,
    /// A generation's transcript, if the response does not hold it.
    pub transcript: Option<&'a [u8]>,
    /// `.npy` files: the tensors that the request names by `ref`, or without a request the operands in order.
    pub inputs: &'a [Vec<u8>],
    /// The name, folder or GGUF file of the model, in place of the request's.
    pub model: Option<&'a str>,
}

/// What a caller sent.
#[derive(Clone, Debug)]
pub enum SentRequest {
    /// The body of `POST /v1/jobs`.
    Job(Vec<u8>),
    /// The jobs of a completion, one for each of its prompts. Any may be the receipt's.
    Completion(Vec<JobBody>),
}

/// A job that came out as its receipt says.
#[derive(Debug)]
pub struct ReplayReport {
    /// What was signed.
    pub receipt: Receipt,
    /// The fabric that computed it here.
    pub fabric: String,
    /// Of the output.
    pub digest: String,
    /// Of the computation, without loading the model.
    pub duration: Duration,
    /// Present for a generation.
    pub tokens: Option<ReplayedTokens>,
}

/// The length of a generation.
#[derive(Clone, Copy, Debug)]
pub struct ReplayedTokens {
    /// Of its prompt.
    pub prompt: usize,
    /// Of its output.
    pub generated: usize,
}

/// What can differ between a receipt and its replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    /// The request, or a tensor, is not the job's.
    Input,
    /// The model here is not the job's.
    Model,
    /// This build does not have the job's arithmetic.
    ArithmeticVersion,
    /// The same job gives another result.
    Output,
}

impl Difference {
    fn because(self, detail: impl Into<String>) -> ReplayError {
        ReplayError::Differs(self, detail.into())
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Input => "input",
            Self::Model => "model",
            Self::ArithmeticVersion => "arithmetic version",
            Self::Output => "output",
        })
    }
}

/// Why a replay does not bear a receipt out.
#[derive(Debug, thiserror::Error)]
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

/// Verifies the receipt, and computes its job in the arithmetic that it names.
///
/// `open_fabric` gives a fabric and its id. It is called only for a sound receipt that has an output. A generation
/// of an earlier arithmetic runs on the reference instead.
pub fn replay(
    files: ReplayFiles<'_>,
    trust: &Trust,
    open_fabric: impl FnOnce() -> Result<(String, Box<dyn Fabric>), Unavailable>,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<ReplayReport, ReplayError> {
    let file = SignedFile::open(files.response, trust)?;
    let arithmetic = signed_arithmetic(&file.signed)?;
    // A response's own transcript is checked with it, and one given beside it as its output file.
    let own_transcript = file.transcript().map(String::from);
    let transcript = files.transcript.or(own_transcript.as_deref().map(str::as_bytes));
    let Verification { signed, entry, .. } = file.check(transcript)?;
    let LogEntry::Receipt(receipt) = entry else {
        return Err(ReplayError::Impossible(format!("it is a {:?}, not a job's receipt", signed.predicate_type)));
    };
    let has_output = match receipt.op {
        Op::Decode => receipt.status != JobOutcome::Failed,
        Op::Gemm | Op::Softmax => receipt.output.is_some(),
    };
    if !has_output && transcript.is_none() {
        let status = as_json(&receipt.status);
        return Err(ReplayError::Impossible(format!("the job's status is {status}, so it has no output")));
    }

    let (fabric_id, fabric) = match open_fabric()? {
        (_, fabric) if receipt.op == Op::Decode && !fabric.decodes_in(arithmetic) => {
            (FabricKind::Reference.to_string(), open_reference(&Options::default()))
        }
        opened => opened,
    };
    let job =
        JobToReplay { receipt: *receipt, arithmetic, files: ReplayFiles { transcript, ..files }, fabric_id, fabric };
    match job.receipt.op {
        Op::Decode => decode::replay(job, progress),
        Op::Gemm | Op::Softmax => tensor::replay(job),
    }
}

/// It is read before the rest of the receipt, which a later arithmetic may have given another shape.
fn signed_arithmetic(signed: &VerifiedEntry) -> Result<Arithmetic, ReplayError> {
    let is_receipt = EntryKind::of(&signed.predicate_type) == Some(EntryKind::Receipt);
    match ReceiptVersions::deserialize(&signed.predicate) {
        Ok(ReceiptVersions { arithmetic_version, software, .. }) if is_receipt => {
            Arithmetic::from_version(arithmetic_version).ok_or_else(|| {
                Difference::ArithmeticVersion.because(format!(
                    "the receipt has {arithmetic_version} and this build has {}; replay with {}",
                    Arithmetic::CURRENT.version(),
                    as_json(&software)
                ))
            })
        }
        // Such a file is refused next, with its reason.
        _ => Ok(Arithmetic::CURRENT),
    }
}

/// A verified receipt, and the means to compute its job.
struct JobToReplay<'a> {
    receipt: Receipt,
    arithmetic: Arithmetic,
    files: ReplayFiles<'a>,
    fabric_id: String,
    fabric: Box<dyn Fabric>,
}

impl JobToReplay<'_> {
    /// What was asked for, if the request is at hand. `seed` stands in for one that it leaves out.
    fn requested_tasks(&self, seed: u64) -> Result<Vec<Task>, ReplayError> {
        let requests = match self.files.request {
            None => Vec::new(),
            Some(SentRequest::Job(json)) => vec![JobRequest::parse(json, seed)],
            Some(SentRequest::Completion(jobs)) => jobs.iter().map(|job| job.clone().into_request(seed)).collect(),
        };
        let mut tasks = Vec::new();
        for request in requests {
            let request = request.map_err(|error| error.about("the request"))?;
            if request.nonce != self.receipt.nonce {
                return Err(Difference::Input.because("the request's nonce is not the receipt's"));
            }
            tasks.push(request.task);
        }
        Ok(tasks)
    }

    fn op_differs(&self) -> ReplayError {
        Difference::Input.because(format!("the receipt is for a {}, and the request is not", as_json(&self.receipt.op)))
    }

    /// A difference that may be the fault of the fabric here, which no admission has tested.
    fn computed_output_differs(&self, detail: impl fmt::Display) -> ReplayError {
        let id = &self.fabric_id;
        if *id == FabricKind::Reference.to_string() {
            return Difference::Output.because(detail.to_string());
        }
        Difference::Output
            .because(format!("{detail}; it was computed on {id}, and --fabric reference has the last word"))
    }

    fn into_report(self, digest: String, duration: Duration, tokens: Option<ReplayedTokens>) -> ReplayReport {
        ReplayReport { receipt: self.receipt, fabric: self.fabric_id, digest, duration, tokens }
    }
}

/// A value for a message, spelled as in a receipt.
fn as_json(value: &impl Serialize) -> String {
    serde_json::to_value(value).expect("it is plain data").to_string()
}
