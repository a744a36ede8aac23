//! How the service gets a job run.

use std::sync::Arc;

use joulemux_engine::{Engine, ExecuteOptions, Job, PreparedJob, UnsignedJob};
use joulemux_protocol::{Decision, JobError, JobResponse, JobState, JobSummary, Operand, TensorRef};
use joulemux_receipts::Bundle;
use joulemux_scheduler::RoutingContext;

use crate::key::IdempotencyKey;

/// Gives one of the caller's stored tensors.
pub type FindTensor<'a> = dyn Fn(TensorRef) -> Result<Arc<Operand>, JobError> + 'a;

/// Whether a job's caller waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobMode {
    /// It runs on its caller's thread.
    Synchronous,
    /// It is durable, and waits for its turn.
    Queued,
}

/// Why an executor ends no job.
#[derive(Debug)]
pub enum ExecuteError {
    /// It was refused, or another machine ran it and it failed there.
    Job(JobError),
    /// Another service has taken the queued job over, so this one forgets it.
    HandedOver,
}

impl From<JobError> for ExecuteError {
    fn from(error: JobError) -> Self {
        Self::Job(error)
    }
}

/// A job that has just been made durable in the queue: all that another service would need to finish it.
#[derive(Clone, Copy)]
pub struct QueuedJob<'a> {
    /// What its caller is told.
    pub summary: &'a JobSummary,
    /// Who sent it.
    pub caller: &'a str,
    /// Its idempotency key.
    pub key: Option<IdempotencyKey>,
    /// The caller's own bytes.
    pub json: &'a [u8],
    /// The seed, if `json` names none.
    pub seed: u64,
    /// The stored tensors that it reads.
    pub operands: &'a [TensorRef],
}

/// Runs the service's jobs. The methods with defaults are for an executor that shares them with other machines.
pub trait Executor: Send + Sync {
    /// Reads the operands, or tokenizes the prompt.
    fn prepare(&self, job: &mut Job, find: &FindTensor<'_>) -> Result<PreparedJob, JobError>;

    /// Where the job would run now. It refuses whatever running would.
    fn route(&self, job: &Job, prepared: &PreparedJob) -> Result<Decision, JobError>;

    /// Returns when the job has ended. The service then stores its answer, and has it signed.
    fn execute(&self, job: Job, prepared: PreparedJob, mode: JobMode) -> Result<Box<dyn EndedJob + '_>, ExecuteError>;

    /// Puts a tensor into the store, if it is not there and another machine has it.
    fn fetch_tensor(&self, _caller: &str, _name: TensorRef) -> Result<(), JobError> {
        Ok(())
    }

    /// Takes an idempotency key for `job`, or returns the job that took it elsewhere: its response to a synchronous
    /// request, and its summary to a queued one.
    fn claim_key(
        &self,
        _caller: &str,
        _key: IdempotencyKey,
        _job: &JobSummary,
        _mode: JobMode,
    ) -> Result<Option<JobState>, JobError> {
        Ok(None)
    }

    /// Is told of a job that this service has accepted from its caller, before the job can start.
    fn job_queued(&self, _job: QueuedJob<'_>) {}

    /// Fails if a queued job whose turn has come is no longer this service's.
    fn check_owned(&self, _id: &str) -> Result<(), ExecuteError> {
        Ok(())
    }

    /// Makes an adopted job, just read from its caller's bytes, mean what it meant on the machine that accepted it.
    fn restore_adopted(&self, _job: &mut Job, _accepted_by: &str) {}

    /// Is told that a queued job has ended or has been handed over.
    fn job_ended(&self, _id: &str) {}

    /// The bundles that other machines have logged for a job. If `caller` is given, only those that name it.
    fn find_bundles(&self, _id: &str, _caller: Option<&str>) -> Vec<Bundle> {
        Vec::new()
    }
}

/// A job that has ended. It is dropped unsigned if its answer cannot be stored, or the service's stopping cut it short.
pub trait EndedJob {
    /// The job, unless it has been signed already.
    fn unsigned(&mut self) -> Option<&mut UnsignedJob>;

    /// Logs the receipt. The error is the job's own, or the log's.
    fn sign(self: Box<Self>) -> Result<SignedJob, JobError>;
}

/// A response with its receipt.
#[derive(Debug)]
pub enum SignedJob {
    /// That of [`EndedJob::unsigned`], whose receipt is now in this machine's log.
    Here(JobResponse),
    /// That of another attempt, which stands in its place.
    Elsewhere(JobResponse),
}

impl SignedJob {
    /// The response, whoever signed it.
    pub fn into_response(self) -> JobResponse {
        match self {
            Self::Here(response) | Self::Elsewhere(response) => response,
        }
    }
}

/// Runs every job on one machine's engine.
pub struct LocalExecutor(pub Arc<Engine>);

impl Executor for LocalExecutor {
    fn prepare(&self, job: &mut Job, find: &FindTensor<'_>) -> Result<PreparedJob, JobError> {
        self.0.prepare(job, find)
    }

    fn route(&self, _job: &Job, prepared: &PreparedJob) -> Result<Decision, JobError> {
        self.0.route(prepared, RoutingContext::default())
    }

    fn execute(&self, job: Job, prepared: PreparedJob, _mode: JobMode) -> Result<Box<dyn EndedJob + '_>, ExecuteError> {
        // The operands' text is no longer needed, and may be large.
        drop(job.request);
        let unsigned = self.0.execute(prepared, ExecuteOptions { sink: job.sink, ..ExecuteOptions::default() })?;
        Ok(Box::new(LocalEndedJob { engine: &self.0, unsigned }))
    }
}

struct LocalEndedJob<'a> {
    engine: &'a Engine,
    unsigned: UnsignedJob,
}

impl EndedJob for LocalEndedJob<'_> {
    fn unsigned(&mut self) -> Option<&mut UnsignedJob> {
        Some(&mut self.unsigned)
    }

    fn sign(self: Box<Self>) -> Result<SignedJob, JobError> {
        self.engine.sign(self.unsigned).map(SignedJob::Here)
    }
}
