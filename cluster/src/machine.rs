//! All that the protocol sees of the machine that it runs on.

use std::collections::BTreeMap;
use std::sync::Arc;

use joulemux_engine::{ClaimedResult, FabricQueue, Job};
use joulemux_jobs::IdempotencyKey;
use joulemux_protocol::{CrossCheckVerdict, JobError, JobResponse, SettledAttempt, TensorRef};
use joulemux_receipts::{SignedKeys, WitnessError};
use joulemux_scheduler::Power;

use crate::descriptor::NodeDescriptor;
use crate::message::{Attempt, AttemptStart, Question, Reply};

/// What changes from one heartbeat to the next.
pub(crate) struct MachineStatus {
    /// The name of its log.
    pub(crate) origin: String,
    pub(crate) checkpoint: String,
    pub(crate) queues: BTreeMap<String, FabricQueue>,
}

/// Why a tensor is brought to this node.
#[derive(Clone, Copy)]
pub(crate) enum TensorRole {
    Operand,
    /// Its room has been kept.
    Result,
}

/// The engine, its log and the tensor store.
pub(crate) trait LocalMachine: Send + Sync {
    fn check_ready(&self) -> Result<(), JobError>;

    fn status(&self) -> MachineStatus;

    /// Without `ready_since_start_us`.
    fn describe(&self) -> NodeDescriptor;

    fn host_power(&self) -> Arc<Power>;

    /// Remembers another node's keys, unless they contradict those that it had.
    fn meet(&self, keys: Option<&SignedKeys>) -> Result<(), WitnessError>;

    fn has_log_entry(&self, id: &str) -> Result<bool, JobError>;

    /// Logs which of a job's attempts gave its result.
    fn log_settlement(&self, job_id: &str, caller: &str, attempts: Vec<SettledAttempt>) -> Result<(), JobError>;

    fn has_tensor(&self, caller: &str, name: TensorRef) -> bool;

    /// Its canonical `.npy` file.
    fn read_tensor(&self, caller: &str, name: TensorRef) -> Result<Vec<u8>, JobError>;

    fn import_tensor(&self, caller: &str, file: &[u8], role: TensorRole) -> Result<(), JobError>;
}

/// A queued job of a node that has gone.
pub(crate) struct Orphan<'a> {
    pub(crate) id: &'a str,
    pub(crate) caller: &'a str,
    pub(crate) key: Option<IdempotencyKey>,
    /// The caller's own bytes.
    pub(crate) json: &'a [u8],
    /// The seed, if `json` names none.
    pub(crate) seed: u64,
    pub(crate) accepted_by: &'a str,
}

/// The job service. It is built on the coordinating half of a node, so only the other half sees it.
pub(crate) trait LocalJobs: Send + Sync {
    /// Only from what this node has, so that a question never goes round.
    fn reply(&self, from: &str, question: Question) -> Result<Reply, JobError>;

    /// Fails unless this node serves a job's model with the files that its sender has.
    fn check_model(&self, job: &Job, sha256: Option<&BTreeMap<String, Option<String>>>) -> Result<(), JobError>;

    /// Runs another node's job, and logs its receipt.
    fn run_attempt(&self, job: Job, attempt: &Attempt, start: AttemptStart) -> Result<JobResponse, JobError>;

    /// Checks another node's result on the fabric that the job is pinned to.
    fn cross_check(&self, job: Job, claimed: &ClaimedResult, sent_by: &str) -> Result<CrossCheckVerdict, JobError>;

    /// `None` if this node has no such job.
    fn has_ended(&self, caller: &str, id: &str) -> Option<bool>;

    /// Gives a waiting job its turn, so that it finds that it is another node's.
    fn start_now(&self, caller: &str, id: &str);

    /// The caller's own bytes.
    fn queued_request(&self, id: &str) -> Result<Vec<u8>, JobError>;

    /// Fails if the job cannot run without its node, such as one that is pinned there.
    fn check_adoptable(&self, job: &Orphan<'_>) -> Result<(), JobError>;

    /// Puts the job into this node's queue.
    fn adopt(&self, job: &Orphan<'_>) -> Result<(), JobError>;
}
