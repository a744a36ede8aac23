//! The unfinished jobs, and which of the queued ones starts next.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use joulemux_engine::{Cancel, Job};
use joulemux_protocol::{ErrorCode, JobError, JobStatus, Op};

use crate::error::stopping;
use crate::key::IdempotencyKey;
use crate::limits::Limits;
use crate::record::{JobMetadata, QueueEntry, now_us};
use crate::tensors::TensorLease;

/// How many jobs are unfinished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobCounts {
    /// Those that wait for their turn.
    pub queued: usize,
    /// The rest, synchronous jobs included.
    pub running: usize,
}

/// Clones share the jobs.
#[derive(Clone)]
pub(crate) struct ActiveJobs(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// By `created_us`.
    jobs: BTreeMap<i64, ActiveJob>,
    last_created_us: i64,
    is_closed: bool,
}

struct ActiveJob {
    metadata: Arc<JobMetadata>,
    cancel: Cancel,
    /// Whether it has only its ending to write, so that it waits for no lane.
    skips_lane: bool,
    phase: Phase,
}

enum Phase {
    /// Runs on its caller's thread.
    Synchronous,
    /// Has a place in the queue, and is being checked and made durable.
    Accepting {
        request_bytes: u64,
    },
    Queued(QueueEntry, TensorLease),
    /// Runs on a thread of the queue.
    Dequeued,
}

/// An unfinished job at one moment.
pub(crate) struct JobSnapshot {
    pub(crate) metadata: Arc<JobMetadata>,
    pub(crate) status: JobStatus,
    /// Whether it has been made durable in the queue.
    pub(crate) is_accepted: bool,
}

/// Keeps a job active until it is dropped.
pub(crate) struct JobHandle {
    jobs: ActiveJobs,
    pub(crate) metadata: Arc<JobMetadata>,
    pub(crate) cancel: Cancel,
    is_queued: bool,
}

/// A queued job whose turn has come.
pub(crate) struct DequeuedJob {
    pub(crate) entry: QueueEntry,
    /// Declared before the handle, so that the operands of a job that is seen to have ended are free.
    _lease: TensorLease,
    pub(crate) handle: JobHandle,
}

impl ActiveJobs {
    pub(crate) fn new(last_created_us: i64) -> Self {
        let state = State { jobs: BTreeMap::new(), last_created_us, is_closed: false };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() }))
    }

    /// Adds a job that runs on its caller's thread.
    pub(crate) fn add_synchronous(&self, job: &Job, key: Option<IdempotencyKey>) -> Result<JobHandle, JobError> {
        self.add(self.lock(), job, key, Phase::Synchronous)
    }

    /// Holds a place in the caller's queue, if there is room.
    pub(crate) fn add_to_queue(
        &self,
        job: &Job,
        key: Option<IdempotencyKey>,
        request_bytes: u64,
        limits: &Limits,
    ) -> Result<JobHandle, JobError> {
        let Limits { queued_jobs, queued_bytes, .. } = *limits;
        if request_bytes > queued_bytes {
            let cause =
                format!("the request has {request_bytes} bytes, and a queue holds {queued_bytes} (--max-queued-mib)");
            let fix = "upload its tensors, and name them by ref";
            return Err(JobError::new(ErrorCode::TooLarge, format!("{cause}; {fix}")));
        }
        let state = self.lock();
        let mut jobs = 0;
        let mut bytes = 0;
        let callers_jobs = state.jobs.values().filter(|active| active.metadata.caller == job.caller);
        for waiting_bytes in callers_jobs.filter_map(ActiveJob::waiting_bytes) {
            jobs += 1;
            bytes += waiting_bytes;
        }
        if jobs >= queued_jobs || bytes + request_bytes > queued_bytes {
            let cause = format!("your queue is full, with {jobs} jobs of {bytes} bytes");
            let limit = format!("it holds {queued_jobs} (--max-queued-jobs) of {queued_bytes} (--max-queued-mib)");
            return Err(JobError::new(ErrorCode::Overloaded, format!("{cause}; {limit}, so try again shortly")));
        }
        self.add(state, job, key, Phase::Accepting { request_bytes })
    }

    /// Queues a job that an earlier process accepted.
    pub(crate) fn restore(&self, metadata: JobMetadata, entry: QueueEntry, lease: TensorLease) {
        let job = ActiveJob {
            metadata: Arc::new(metadata),
            cancel: Cancel::default(),
            skips_lane: false,
            phase: Phase::Queued(entry, lease),
        };
        self.lock().jobs.insert(job.metadata.created_us, job);
    }

    /// Takes the oldest job whose lane has room. Each caller has a lane for each operation, so that neither another
    /// caller's jobs nor long generations keep short ones waiting.
    pub(crate) fn dequeue(&self, jobs_per_lane: u64) -> Option<DequeuedJob> {
        let mut state = self.lock();
        if state.is_closed {
            return None;
        }
        let mut running = HashMap::<_, u64>::new();
        for job in state.jobs.values().filter(|job| matches!(job.phase, Phase::Dequeued)) {
            *running.entry(job.lane()).or_default() += 1;
        }
        let mut queued = state.jobs.values().filter(|job| matches!(job.phase, Phase::Queued(..)));
        let next = queued.find(|job| job.skips_lane || running.get(&job.lane()).is_none_or(|&n| n < jobs_per_lane))?;
        let created_us = next.metadata.created_us;
        let job = state.jobs.get_mut(&created_us)?;
        let Phase::Queued(entry, lease) = std::mem::replace(&mut job.phase, Phase::Dequeued) else {
            unreachable!("it was found among the queued jobs")
        };
        Some(DequeuedJob { entry, _lease: lease, handle: self.handle(job) })
    }

    pub(crate) fn find(&self, caller: &str, is_wanted: impl Fn(&JobMetadata) -> bool) -> Option<JobSnapshot> {
        let state = self.lock();
        let job = state.jobs.values().find(|job| job.metadata.caller == caller && is_wanted(&job.metadata))?;
        Some(job.snapshot())
    }

    /// The caller's jobs, but for those that may yet be refused a place in the queue.
    pub(crate) fn list(&self, caller: &str) -> Vec<JobSnapshot> {
        let state = self.lock();
        let callers_jobs = state.jobs.values().filter(|job| job.metadata.caller == caller);
        callers_jobs.filter(|job| !matches!(job.phase, Phase::Accepting { .. })).map(ActiveJob::snapshot).collect()
    }

    pub(crate) fn counts(&self) -> JobCounts {
        let state = self.lock();
        let queued = state.jobs.values().filter_map(ActiveJob::waiting_bytes).count();
        JobCounts { queued, running: state.jobs.len() - queued }
    }

    pub(crate) fn cancel(&self, metadata: &JobMetadata) {
        if let Some(job) = self.lock().jobs.get_mut(&metadata.created_us) {
            job.skips_lane = true;
            job.cancel.cancel();
        }
    }

    /// Lets a queued job start though its lane is full.
    pub(crate) fn skip_lane(&self, metadata: &JobMetadata) {
        if let Some(job) = self.lock().jobs.get_mut(&metadata.created_us) {
            job.skips_lane = true;
        }
    }

    /// No job is added or dequeued afterwards.
    pub(crate) fn close(&self) {
        self.lock().is_closed = true;
    }

    pub(crate) fn interrupt_all(&self) {
        for job in self.lock().jobs.values() {
            job.cancel.interrupt();
        }
    }

    /// Returns whether only queued jobs are left.
    pub(crate) fn wait_until_idle(&self, timeout: Duration) -> bool {
        self.wait_until(timeout, |state| state.jobs.values().all(|job| matches!(job.phase, Phase::Queued(..))))
    }

    pub(crate) fn wait_for_end(&self, metadata: &JobMetadata, timeout: Duration) {
        self.wait_until(timeout, |state| !state.jobs.contains_key(&metadata.created_us));
    }

    fn add(
        &self,
        mut state: MutexGuard<'_, State>,
        job: &Job,
        key: Option<IdempotencyKey>,
        phase: Phase,
    ) -> Result<JobHandle, JobError> {
        if state.is_closed {
            return Err(stopping());
        }
        let created_us = now_us().max(state.last_created_us + 1);
        state.last_created_us = created_us;
        let metadata =
            JobMetadata { created_us, id: job.id.clone(), caller: job.caller.clone(), op: job.request.task.op(), key };
        let job = ActiveJob { metadata: Arc::new(metadata), cancel: job.cancel.clone(), skips_lane: false, phase };
        let handle = self.handle(&job);
        state.jobs.insert(created_us, job);
        Ok(handle)
    }

    fn wait_until(&self, timeout: Duration, is_done: impl Fn(&State) -> bool) -> bool {
        let waited = self.0.changed.wait_timeout_while(self.lock(), timeout, |state| !is_done(state));
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        is_done(&state)
    }

    fn handle(&self, job: &ActiveJob) -> JobHandle {
        JobHandle {
            jobs: self.clone(),
            metadata: Arc::clone(&job.metadata),
            cancel: job.cancel.clone(),
            is_queued: false,
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ActiveJob {
    fn lane(&self) -> (&str, Op) {
        (&self.metadata.caller, self.metadata.op)
    }

    /// The size of its request, if it has a place in the queue.
    fn waiting_bytes(&self) -> Option<u64> {
        match &self.phase {
            Phase::Accepting { request_bytes } => Some(*request_bytes),
            Phase::Queued(entry, _) => Some(entry.request_bytes),
            Phase::Synchronous | Phase::Dequeued => None,
        }
    }

    fn snapshot(&self) -> JobSnapshot {
        JobSnapshot {
            metadata: Arc::clone(&self.metadata),
            status: if self.waiting_bytes().is_some() { JobStatus::Queued } else { JobStatus::Running },
            is_accepted: matches!(self.phase, Phase::Queued(..) | Phase::Dequeued),
        }
    }
}

impl JobHandle {
    /// Leaves the job active, to wait for its turn.
    pub(crate) fn enqueue(mut self, entry: QueueEntry, lease: TensorLease) {
        if let Some(job) = self.jobs.lock().jobs.get_mut(&self.metadata.created_us) {
            job.phase = Phase::Queued(entry, lease);
        }
        self.is_queued = true;
    }

    /// Whether the job was cancelled by the service's stopping, and not by its caller.
    pub(crate) fn is_interrupted(&self) -> bool {
        self.cancel.is_interrupted()
    }
}

impl Drop for JobHandle {
    fn drop(&mut self) {
        if !self.is_queued {
            self.jobs.lock().jobs.remove(&self.metadata.created_us);
        }
        self.jobs.0.changed.notify_all();
    }
}
