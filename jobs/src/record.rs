//! What is remembered of a job.

use joulemux_protocol::{ErrorCode, JobError, JobResponse, JobStatus, JobSummary, Op, OutputForm};
use joulemux_storage::Checksum;
use serde::{Deserialize, Serialize};

use crate::estimate::ResourceEstimate;
use crate::key::IdempotencyKey;

/// What is known of a job from its start.
#[derive(Clone)]
pub(crate) struct JobMetadata {
    /// Unique in one service, and so the job's place in lists.
    pub(crate) created_us: i64,
    pub(crate) id: String,
    pub(crate) caller: String,
    pub(crate) op: Op,
    pub(crate) key: Option<IdempotencyKey>,
}

impl JobMetadata {
    /// Whether the job's answer holds a prompt.
    pub(crate) fn has_transcript(&self) -> bool {
        self.op == Op::Decode
    }

    pub(crate) fn summary(&self, status: JobStatus, expires_us: Option<i64>) -> JobSummary {
        JobSummary {
            id: self.id.clone(),
            op: self.op,
            status,
            created_at: format_time(self.created_us),
            expires_at: expires_us.map(format_time),
        }
    }
}

/// What a queued job needs, beside its request, to run in a later process.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct QueueEntry {
    /// For a request that has none.
    pub(crate) seed: u64,
    pub(crate) request_bytes: u64,
    /// A job that was queued before there were checksums has none.
    #[serde(default)]
    pub(crate) request_checksum: Option<Checksum>,
    #[serde(rename = "needs")]
    pub(crate) estimate: ResourceEstimate,
    /// The machine that accepted it, if it was adopted.
    #[serde(rename = "home", default, skip_serializing_if = "Option::is_none")]
    pub(crate) accepted_by: Option<String>,
}

/// How a job ended.
pub(crate) enum Ending {
    Answered {
        /// Its receipt is left out if that is in this machine's log.
        response: Box<JobResponse>,
        /// The form that was asked for, if the result was stored instead.
        requested_form: Option<OutputForm>,
    },
    /// Of a synchronous GEMM or softmax without a key, and of a job with `store: false`.
    ReceiptOnly(JobStatus),
    Failed(JobError),
}

impl Ending {
    pub(crate) fn status(&self) -> JobStatus {
        match self {
            Self::Answered { response, .. } => response.status.into(),
            Self::ReceiptOnly(status) => *status,
            Self::Failed(error) if error.code == ErrorCode::Cancelled => JobStatus::Cancelled,
            Self::Failed(_) => JobStatus::Failed,
        }
    }
}

pub(crate) fn now_us() -> i64 {
    jiff::Timestamp::now().as_microsecond()
}

fn format_time(at_us: i64) -> String {
    format!("{:.3}", jiff::Timestamp::from_microsecond(at_us).unwrap_or(jiff::Timestamp::MAX))
}
