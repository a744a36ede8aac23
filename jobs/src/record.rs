//! What is remembered of a job.

use serde::{Deserialize, Serialize};

use super::IdempotencyKey;
use crate::data_folder::Checksum;
use crate::jobs::Task;
use crate::tensors::{Needs, OutputForm};
use crate::{JobError, Request};

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

/// A job without its result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSummary {
    pub(super) id: String,
    op: String,
    pub(super) status: JobStatus,
    created_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<String>,
}

impl JobSummary {
    /// The id of the job and of its receipt.
    pub fn id(&self) -> &str {
        &self.id
    }
}

/// What is known of a job from its start.
#[derive(Clone)]
pub(super) struct Head {
    /// Unique at one desk, and so the job's place in lists.
    pub(super) created_us: i64,
    pub(super) id: String,
    pub(super) caller: String,
    pub(super) op: String,
    pub(super) key: Option<IdempotencyKey>,
}

impl Head {
    pub(super) fn new(request: &Request, key: Option<IdempotencyKey>, created_us: i64) -> Self {
        let op = match &request.task {
            Task::Tensor(task) => task.operands.op(),
            Task::Decode(_) => "decode",
        };
        Self { created_us, id: request.id.clone(), caller: request.caller.clone(), op: op.into(), key }
    }

    /// Whether the job's answer holds a prompt.
    pub(super) fn has_transcript(&self) -> bool {
        self.op == "decode"
    }

    pub(super) fn summary(&self, status: JobStatus, expires_us: Option<i64>) -> JobSummary {
        let date = |us| format!("{:.3}", jiff::Timestamp::from_microsecond(us).unwrap_or(jiff::Timestamp::MAX));
        let (created_at, expires_at) = (date(self.created_us), expires_us.map(date));
        JobSummary { id: self.id.clone(), op: self.op.clone(), status, created_at, expires_at }
    }
}

/// What an asynchronous job needs, beside its request, to run in a later process.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Order {
    /// For a request that has none.
    pub(super) seed: u64,
    pub(super) request_bytes: u64,
    /// A job that was queued before there were checksums has none.
    #[serde(default)]
    pub(super) request_checksum: Option<Checksum>,
    pub(super) needs: Needs,
    /// The node that accepted it, if it was adopted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) home: Option<String>,
}

/// How a job ended.
#[derive(Clone)]
pub(super) enum Ending {
    /// The response. Its receipt is left out if that is in this node's log.
    Answered {
        status: JobStatus,
        json: String,
        /// The form that was asked for, if the result was stored instead.
        form: Option<OutputForm>,
    },
    /// Only the receipt is kept: of a synchronous GEMM or softmax without a key, and with `store: false`.
    Receipted(JobStatus),
    Failed(JobError),
}

impl Ending {
    pub(super) fn status(&self) -> JobStatus {
        match self {
            Self::Answered { status, .. } | Self::Receipted(status) => *status,
            Self::Failed(error) if error.code == ErrorCode::Cancelled => JobStatus::Cancelled,
            Self::Failed(_) => JobStatus::Failed,
        }
    }
}

pub(super) fn now_us() -> i64 {
    jiff::Timestamp::now().as_microsecond()
}
