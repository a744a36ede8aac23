//! All that nodes send each other: messages, work items, and the outcomes that come back.

use std::borrow::Cow;
use std::collections::BTreeMap;

use joulemux_engine::ClaimedResult;
use joulemux_jobs::{IdempotencyKey, JobFilter, JobMode, ListedJob};
use joulemux_protocol::{
    CrossCheckVerdict, Decision, ErrorCode, FabricFailure, JobError, JobOutput, JobRequest, JobResponse, JobState,
    OutputValues, TensorOutput, TensorRef, TokenEvent, TranscriptText,
};
use joulemux_receipts::{Bundle, ConsistencyRequest, ConsistencyResponse};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("what nodes exchange is plain data")
}

pub(crate) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, JobError> {
    serde_json::from_slice(json).map_err(unreadable)
}

pub(crate) fn unreadable(cause: impl std::fmt::Display) -> JobError {
    JobError::new(ErrorCode::Internal, format!("another node's message cannot be read: {cause}"))
}

/// A message may be lost, so each is repeated, or has a twin in a table.
#[derive(Serialize, Deserialize)]
pub(crate) struct NodeMessage {
    pub(crate) from: String,
    /// The work item or the question that it is about.
    pub(crate) topic: String,
    pub(crate) body: MessageBody,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MessageBody {
    /// From a coordinator, every second: the attempt is still wanted.
    KeepAlive(KeepAlive),
    /// From a coordinator: the job has ended without this attempt.
    Stop,
    /// From a worker: asks for a keep-alive, before a work item that may be stale is begun.
    Probe,
    /// From a worker: the answer to a keep-alive, and also sent for each token.
    Progress {
        first_index: usize,
        tokens: Vec<TokenEvent>,
    },
    /// From a worker. A large outcome is left out, to be read from its table.
    Done(Option<WorkResult>),
    /// From a worker: it did not finish the attempt, and another node may.
    Declined(JobError),
    /// From a worker: the attempt has a receipt but no outcome, so its number cannot be used again.
    ResultLost,
    Question(Question),
    Reply(Result<Reply, JobError>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct KeepAlive {
    pub(crate) received_tokens: usize,
    pub(crate) is_cancelled: bool,
}

/// Asks for what only another node has. One that has nothing to say answers `not_found`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Question {
    Job {
        caller: String,
        id: String,
    },
    Jobs(JobFilter),
    Cancel {
        caller: String,
        id: String,
    },
    Transcript {
        caller: String,
        id: String,
    },
    /// What a request with this key would get there.
    Repeat {
        caller: String,
        key: IdempotencyKey,
        mode: JobMode,
        /// The job that the broker has under the key.
        claimed_by: Option<String>,
    },
    /// The bundles of a job's attempts and its settlement. Without a caller, anybody's.
    Bundles {
        caller: Option<String>,
        id: String,
    },
    HasTensor {
        caller: String,
        name: TensorRef,
    },
    /// Asks for a copy in the object store.
    ShareTensor {
        caller: String,
        name: TensorRef,
        object: String,
    },
    DeleteTensor {
        caller: String,
        name: TensorRef,
    },
    /// The latest checkpoint, and the proof that it extends the last one that was cosigned.
    Extension(ConsistencyRequest),
    /// Asks the node to keep this checkpoint of its log, which the sender has cosigned.
    KeepCosigned(String),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Job(JobState),
    Jobs(Vec<ListedJob>),
    Transcript(TranscriptText),
    Bundles(Vec<Bundle>),
    Extension(ConsistencyResponse),
    /// The node has the thing, or has done what was asked.
    Yes,
}

impl Reply {
    pub(crate) fn into_job(self) -> Result<JobState, JobError> {
        match self {
            Self::Job(state) => Ok(state),
            _ => Err(mismatched()),
        }
    }
}

/// For a reply or a result of another kind than was asked for.
pub(crate) fn mismatched() -> JobError {
    unreadable("it answers another question")
}

/// One try at a job, as its receipt names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub(crate) node: String,
    #[serde(rename = "attempt")]
    pub(crate) number: u32,
    /// The job's owner, if that is another node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sent_by: Option<String>,
}

/// What one node asks another to compute.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkItem<'a> {
    pub(crate) job_id: String,
    pub(crate) topic: String,
    pub(crate) sent_by: String,
    pub(crate) caller: String,
    /// As the sender has it: the names of fabrics in it are read on its policy's `node`.
    pub(crate) request: Cow<'a, JobRequest>,
    pub(crate) arithmetic_version: u32,
    /// The files of a generation's model.
    pub(crate) model_sha256: Option<BTreeMap<String, Option<String>>>,
    pub(crate) kind: WorkKind,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WorkKind {
    Attempt {
        number: u32,
        start: AttemptStart,
        /// Whether its tokens are wanted as they come.
        is_streamed: bool,
        /// Whether another node will want the result if the sender is gone.
        is_adoptable: bool,
    },
    CrossCheck {
        fabric: String,
        claimed: ClaimedResult,
    },
}

/// What an attempt takes over from its coordinator.
#[derive(Serialize, Deserialize)]
pub(crate) struct AttemptStart {
    /// Absent if the node that runs the attempt is to decide.
    pub(crate) decision: Option<Box<Decision>>,
    /// The fabrics of earlier attempts, and what became of each.
    pub(crate) failures: Vec<FabricFailure>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WorkResult {
    /// The job's outcome, whichever attempt made it.
    Outcome(Box<AttemptResult>),
    Verdict(CrossCheckVerdict),
}

/// How a job ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct AttemptResult {
    pub(crate) attempt: Attempt,
    pub(crate) caller: String,
    pub(crate) result: Result<JobResponse, JobError>,
    /// Every token of a streamed job, for whoever missed some.
    pub(crate) tokens: Vec<TokenEvent>,
}

impl AttemptResult {
    /// A result that the response only names. It travels through the object store.
    pub(crate) fn stored_output(&self) -> Option<TensorRef> {
        match &self.result.as_ref().ok()?.output {
            JobOutput::Tensor(TensorOutput { info, values: OutputValues::Ref }) => Some(info.digest),
            _ => None,
        }
    }
}
