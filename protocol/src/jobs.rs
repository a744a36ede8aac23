//! What a caller is told of its jobs and its stored tensors.

use joulemux_kernels::Dtype;
use joulemux_receipts::Bundle;
use joulemux_scheduler::Decision;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::{
    CrossCheckVerdict, Energy, ErrorCode, JobOutcome, JobResponse, Op, Receipt, TensorInfo, TensorRef, Timing,
};

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobStatus {
    /// It waits for its turn.
    Queued,
    /// It has begun, or waits for its model or a fabric.
    Running,
    /// It has its result.
    Succeeded,
    /// It ended with an error.
    Failed,
    /// It was stopped before its end.
    Cancelled,
}

impl JobStatus {
    /// Whether it can no longer change.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

impl From<JobOutcome> for JobStatus {
    fn from(outcome: JobOutcome) -> Self {
        match outcome {
            JobOutcome::Succeeded => Self::Succeeded,
            JobOutcome::Failed => Self::Failed,
            JobOutcome::Cancelled => Self::Cancelled,
        }
    }
}

/// A job without its result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobSummary {
    /// The id of the job and of its receipt.
    pub id: String,
    /// What it computes.
    pub op: Op,
    /// Where it stands.
    pub status: JobStatus,
    /// When it was accepted.
    #[schema(format = DateTime)]
    pub created_at: String,
    /// When a job that has ended is forgotten. Its receipt stays.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime, nullable = false)]
    pub expires_at: Option<String>,
}

/// Some of a caller's jobs, the newest first.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobPage {
    /// The jobs.
    pub jobs: Vec<JobSummary>,
    /// The cursor of the next page.
    #[schema(required)]
    pub next_cursor: Option<String>,
}

/// A job as it is polled.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum JobState {
    /// It has ended, and its answer is stored.
    Response(Box<JobResponse>),
    /// It has ended, and only its receipt is stored.
    ReceiptOnly(Box<ReceiptOnlyJob>),
    /// It has ended without a result.
    Failed(Box<FailedJob>),
    /// Its status alone, as of a job that has not ended.
    Summary(JobSummary),
}

impl JobState {
    /// Where the job stands.
    pub fn status(&self) -> JobStatus {
        match self {
            Self::Response(response) => response.status.into(),
            Self::ReceiptOnly(job) => job.status.into(),
            Self::Failed(job) => job.summary.status,
            Self::Summary(summary) => summary.status,
        }
    }
}

impl<'de> Deserialize<'de> for JobState {
    /// An untagged enum cannot hold raw JSON, and would first copy each of a tensor's values into a tree.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Tags {
            warnings: Option<IgnoredAny>,
            error: Option<IgnoredAny>,
            receipt: Option<IgnoredAny>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let state = match Tags::deserialize(&*json).map_err(de::Error::custom)? {
            Tags { warnings: Some(_), .. } => Box::deserialize(&*json).map(Self::Response),
            Tags { error: Some(_), .. } => Box::deserialize(&*json).map(Self::Failed),
            Tags { receipt: Some(_), .. } => Box::deserialize(&*json).map(Self::ReceiptOnly),
            Tags { .. } => JobSummary::deserialize(&*json).map(Self::Summary),
        };
        state.map_err(de::Error::custom)
    }
}

/// The part of a response that its receipt repeats. No more is stored of a job with `store: false`, or of a synchronous
/// GEMM or softmax without an idempotency key.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ReceiptOnlyJob {
    /// The id of the job and of its receipt.
    pub id: String,
    /// How it ended.
    pub status: JobOutcome,
    /// In a cluster, the node that ran it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// In a cluster, its number among the job's attempts, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    /// The node that owns the job, if that is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_by: Option<String>,
    /// The fabric that did most of the work. This and the next three are present if the job ran at all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fabric: Option<String>,
    /// The first decision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub route: Option<Decision>,
    /// What the job drew, failed attempts included.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub energy: Option<Energy>,
    /// How long it waited and ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timing: Option<Timing>,
    /// What the second fabric found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cross_check: Option<CrossCheckVerdict>,
    /// The result of a GEMM or a softmax, without its values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<TensorInfo>,
    /// The signed receipt.
    pub receipt: Bundle,
}

impl ReceiptOnlyJob {
    /// From a receipt and the bundle that holds it.
    pub fn new(receipt: Receipt, bundle: Bundle) -> Self {
        let Receipt { id, status, node, attempt, sent_by, fabric, route, energy, timing, cross_check, output, .. } =
            receipt;
        Self { id, status, node, attempt, sent_by, fabric, route, energy, timing, cross_check, output, receipt: bundle }
    }
}

/// A job that failed, or was cancelled before it had any result.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FailedJob {
    /// Which job.
    #[serde(flatten)]
    pub summary: JobSummary,
    /// Why it has no result.
    pub error: JobFailure,
    /// Present if it had begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Bundle>,
}

/// Why a polled job has no result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobFailure {
    /// The kind of error.
    pub code: ErrorCode,
    /// Names the cause and the fix.
    pub detail: String,
}

/// A stored tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StoredTensor {
    /// Its name, by which a job takes it as an operand.
    pub r#ref: TensorRef,
    /// The element type.
    pub dtype: Dtype,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// When it is deleted. Each use puts this off.
    #[schema(format = DateTime)]
    pub expires_at: String,
}

/// The answer to an upload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UploadedTensor {
    /// What is stored.
    #[serde(flatten)]
    pub tensor: StoredTensor,
    /// What was rounded on the way.
    pub warnings: Vec<String>,
}

/// Some of a caller's tensors, and how much of its quota is in use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TensorPage {
    /// In the order of their refs.
    pub tensors: Vec<StoredTensor>,
    /// The cursor of the next page.
    #[schema(required)]
    pub next_cursor: Option<TensorRef>,
    /// What the caller stores, with the room kept for its unfinished jobs.
    pub used_bytes: u64,
    /// The most that it may store.
    pub quota_bytes: u64,
}

/// A node's name, and whether it is in touch with the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Membership {
    /// This node's name.
    pub node: String,
    /// Whether it reaches the broker.
    pub joined: bool,
    /// Why not.
    #[schema(required)]
    pub reason: Option<String>,
}
