//! Queued jobs: accepting them, running them in turn, and taking them up after a restart.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use joulemux_engine::{Engine, Job, PreparedJob, log_error};
use joulemux_protocol::{ErrorCode, JobError, JobRequest, JobState, JobStatus, JobSummary, Task};
use joulemux_util::fs::Durability;
use joulemux_util::{LruCache, spawn_named};

use crate::active::{DequeuedJob, JobHandle};
use crate::error::{cancelled, still_running, warn_on_error};
use crate::executor::{ExecuteError, JobMode, QueuedJob};
use crate::key::IdempotencyKey;
use crate::prepare::Preparer;
use crate::record::{Ending, JobMetadata, QueueEntry};
use crate::recorder::JobRecorder;
use crate::registry::{FoundJob, JobRegistry, Registration};
use crate::run::run_job;
use crate::spool::RequestSpool;
use crate::store::UnfinishedRow;

/// A job that was running at this many crashes may be their cause, and is not started again.
const MAX_STARTS: u32 = 10;
/// How often a job looks whether the model, memory or disk space that it waits for is there.
const RETRY_PERIOD: Duration = Duration::from_millis(50);
/// The memory of generations that wait with their prompts tokenized. Beyond it, the oldest are prepared again.
const PREPARED_BYTES: u64 = 16 << 20;
/// Counted for each of those beside its request and its tokens.
const PREPARED_ENTRY_BYTES: u64 = 2048;

/// A job to be queued. Only its caller's bytes and the seed are stored.
#[derive(Debug)]
pub struct Submission<'a> {
    /// What `json` and `seed` were parsed to.
    pub job: Job,
    /// The caller's own bytes.
    pub json: &'a [u8],
    /// The seed, if `json` names none.
    pub seed: u64,
    /// With a key, a repeat gets the first job.
    pub key: Option<IdempotencyKey>,
}

/// Gives each queued job a thread when its turn comes.
pub(crate) struct JobQueue {
    spool: RequestSpool,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// By id.
    prepared: Mutex<LruCache<String, (Job, PreparedJob)>>,
    registry: Arc<JobRegistry>,
    preparer: Preparer,
    engine: Arc<Engine>,
}

impl JobQueue {
    pub(crate) fn new(
        spool: RequestSpool,
        registry: Arc<JobRegistry>,
        preparer: Preparer,
        engine: Arc<Engine>,
    ) -> Self {
        let prepared = Mutex::new(LruCache::new(PREPARED_BYTES));
        Self { spool, threads: Mutex::default(), prepared, registry, preparer, engine }
    }

    /// Checks a job, and returns once it is durably queued. `accepted_by` is the machine that it is adopted from.
    pub(crate) fn accept(
        self: &Arc<Self>,
        Submission { mut job, json, seed, key }: Submission<'_>,
        accepted_by: Option<&str>,
    ) -> Result<JobSummary, JobError> {
        let Preparer { executor, tensors, limits, .. } = &self.preparer;
        if !job.request.is_stored() {
            let fault = "is false, but a queued job must be stored until it is fetched; leave out one of the two";
            return Err(JobError::invalid_field("store", fault));
        }
        let request_bytes = json.len() as u64;
        let registration =
            self.registry.register(&job.caller, key, |active| active.add_to_queue(&job, key, request_bytes, limits))?;
        let handle = match registration {
            Registration::New(handle) => handle,
            Registration::Repeat(FoundJob::Unfinished(first)) if !first.is_accepted => {
                return Err(still_running(&first.metadata.id));
            }
            Registration::Repeat(first) => return Ok(self.registry.summary(&first)),
        };
        let metadata = &handle.metadata;
        let summary = metadata.summary(JobStatus::Queued, None);
        if let (Some(key), None) = (key, accepted_by) {
            match executor.claim_key(&metadata.caller, key, &summary, JobMode::Queued)? {
                None => {}
                Some(JobState::Summary(first)) => return Ok(first),
                Some(_) => return Err(JobError::new(ErrorCode::Internal, "a queued job's repeat got no summary")),
            }
        }

        job.cancel = handle.cancel.clone();
        let mut prepared = None;
        let mut estimate = self.preparer.estimate(&mut job, &mut prepared)?;
        let mut recorder = JobRecorder::new(&self.registry, tensors, &handle, &job.request, JobMode::Queued);
        recorder.make_room(limits)?;
        recorder.store_large_result(&mut job.request.task, &mut estimate);
        let lease = self.preparer.lease(&metadata.caller, &estimate)?;
        self.preparer.route(&mut job, &estimate, prepared.as_ref())?;
        self.keep_if_tokenized(job, prepared, request_bytes);

        let _disk = tensors.reserve_disk(request_bytes)?;
        let request_checksum = Some(self.spool.write(&metadata.id, json)?);
        let entry =
            QueueEntry { seed, request_bytes, request_checksum, estimate, accepted_by: accepted_by.map(String::from) };
        if let Err(error) = self.registry.store.insert_queued(metadata, &entry) {
            warn_on_error("remove a request", self.spool.remove(&metadata.id));
            return Err(error);
        }
        if accepted_by.is_none() {
            let operands = &entry.estimate.stored_operands;
            executor.job_queued(QueuedJob { summary: &summary, caller: &metadata.caller, key, json, seed, operands });
        }
        handle.enqueue(entry, lease);
        self.start_ready_jobs();
        Ok(summary)
    }

    fn keep_if_tokenized(&self, job: Job, prepared: Option<PreparedJob>, request_bytes: u64) {
        if let Some(prepared) = prepared
            && let Some(size) = prepared.generation_size()
        {
            let token_bytes = 2 * u64::from(size.prompt_tokens) * size_of::<u32>() as u64;
            let size_bytes = PREPARED_ENTRY_BYTES + request_bytes + token_bytes;
            self.prepared.lock().unwrap().insert(job.id.clone(), (job, prepared), size_bytes);
        }
    }

    /// Settles each job that the last process left unfinished, or queues it again.
    pub(crate) fn recover(&self) -> Result<(), JobError> {
        let store = &self.registry.store;
        let mut queued_ids = Vec::new();
        for UnfinishedRow { row, entry, starts } in store.unfinished()? {
            let metadata = row.metadata;
            match entry {
                _ if self.registry.has_receipt(&metadata.id)? => store.confirm_draft(&metadata)?,
                Err(damage) => self.fail(&metadata, damage)?,
                // It was synchronous. Its caller has had no answer, and sends it again.
                Ok(None) => store.forget(&metadata)?,
                Ok(Some(_)) if row.status == JobStatus::Cancelled => self.fail(&metadata, cancelled())?,
                Ok(Some(_)) if starts >= MAX_STARTS => {
                    let detail = format!("the service crashed {starts} times while it ran this job");
                    self.fail(&metadata, JobError::new(ErrorCode::Internal, detail))?;
                }
                Ok(Some(entry)) => {
                    if row.status != JobStatus::Queued {
                        store.discard_draft(&metadata)?;
                    }
                    let operands = &entry.estimate.stored_operands;
                    let lease = self.preparer.tensors.restore_lease(
                        &metadata.caller,
                        operands,
                        entry.estimate.stored_bytes(),
                    )?;
                    queued_ids.push(metadata.id.clone());
                    self.registry.active.restore(metadata, entry, lease);
                }
            }
        }
        if !queued_ids.is_empty() {
            tracing::info!(jobs = queued_ids.len(), "taking up the queue of the last process");
        }
        self.spool.keep_only(&queued_ids)
    }

    /// Gives a thread to each job whose turn has come.
    pub(crate) fn start_ready_jobs(self: &Arc<Self>) {
        let mut threads = self.threads.lock().unwrap();
        threads.retain(|thread| !thread.is_finished());
        while let Some(job) = self.registry.active.dequeue(self.preparer.limits.running_jobs) {
            let queue = Arc::clone(self);
            let spawned = spawn_named("queued-job", move || {
                queue.run_to_end(job);
                queue.start_ready_jobs();
            });
            match spawned {
                Ok(thread) => threads.push(thread),
                Err(error) => {
                    tracing::error!(%error, "no thread for a job, so it waits for the next start");
                    return;
                }
            }
        }
    }

    /// Waits for the jobs that have started. The active jobs must be closed, so that no other starts.
    pub(crate) fn join(&self) {
        let threads = std::mem::take(&mut *self.threads.lock().unwrap());
        for thread in threads {
            // A panic there has already been printed.
            _ = thread.join();
        }
    }

    /// The request of an unfinished job, checked against its checksum.
    pub(crate) fn request(&self, id: &str) -> Result<Vec<u8>, JobError> {
        let entry = self.registry.store.queue_entry(id)?;
        self.spool.read(id, &entry.ok_or_else(|| JobError::new(ErrorCode::NotFound, format!("{id} is not queued")))?)
    }

    /// However the job ends, it leaves the queue, unless the service's stopping cut it short.
    fn run_to_end(&self, job: DequeuedJob) {
        let metadata = &job.handle.metadata;
        let _span = tracing::info_span!("job", job_id = metadata.id).entered();
        let result = catch_unwind(AssertUnwindSafe(|| self.run(&job.handle, &job.entry))).unwrap_or_else(|_| {
            Err(JobError::new(ErrorCode::Internal, "the job hit a bug; the service's log has the details").into())
        });
        let recorded = match result {
            Ok(()) => Ok(()),
            Err(_) if job.handle.is_interrupted() => return,
            Err(ExecuteError::HandedOver) => self.registry.store.forget(metadata),
            Err(ExecuteError::Job(error)) => {
                tracing::info!(code = %error.code, "a queued job ended without running");
                self.fail(metadata, error)
            }
        };
        warn_on_error("record a job's end", recorded.and_then(|()| self.spool.remove(&metadata.id)));
        self.preparer.executor.job_ended(&metadata.id);
    }

    /// Waits for what a synchronous job would be refused without, and runs the job. It fails if there is no receipt.
    fn run(&self, handle: &JobHandle, entry: &QueueEntry) -> Result<(), ExecuteError> {
        let Preparer { executor, memory, .. } = &self.preparer;
        let metadata = &handle.metadata;
        let kept = self.prepared.lock().unwrap().remove(&metadata.id);
        executor.check_owned(&metadata.id)?;
        let memory_bytes = entry.request_bytes + entry.estimate.memory_bytes();
        let _memory = retry_while(ErrorCode::Overloaded, handle, || memory.reserve(memory_bytes))?;
        let (mut job, mut prepared) = match kept {
            Some((job, prepared)) => (job, Some(prepared)),
            None => (self.read_job(handle, entry)?, None),
        };
        // A full disk would otherwise fail the whole queue, one job after another.
        retry_while(ErrorCode::Unavailable, handle, || self.engine.log().check_writable().map_err(log_error))?;

        if let Some(prepared) = &mut prepared {
            prepared.restart_clock();
        }
        if let Task::Decode(task) = &job.request.task {
            let model = task.model.clone();
            // Its model may still be loading, or on a machine that is away, or be loaded at a second try.
            retry_while(ErrorCode::Unavailable, handle, || match self.preparer.estimate(&mut job, &mut prepared) {
                Err(error) if error.code == ErrorCode::NotFound && self.engine.expects_model(&model) => {
                    Err(JobError { code: ErrorCode::Unavailable, ..error })
                }
                estimate => estimate,
            })?;
        }

        self.registry.store.add_starts(metadata, 1)?;
        if let Err(error) = run_job(&self.preparer, &self.registry, handle, JobMode::Queued, job, prepared) {
            warn_on_error("note a stop", self.registry.store.add_starts(metadata, -1));
            return Err(error);
        }
        Ok(())
    }

    fn read_job(&self, handle: &JobHandle, entry: &QueueEntry) -> Result<Job, JobError> {
        let JobMetadata { id, caller, .. } = &*handle.metadata;
        let request = JobRequest::parse(&self.request(id)?, entry.seed)?;
        let mut job =
            Job { id: id.clone(), caller: caller.clone(), request, cancel: handle.cancel.clone(), sink: None };
        if let Some(machine) = &entry.accepted_by {
            self.preparer.executor.restore_adopted(&mut job, machine);
        }
        Ok(job)
    }

    fn fail(&self, metadata: &JobMetadata, error: JobError) -> Result<(), JobError> {
        self.registry.store.end(metadata, &Ending::Failed(error), Durability::Durable)
    }
}

fn retry_while<T>(
    code: ErrorCode,
    handle: &JobHandle,
    mut attempt: impl FnMut() -> Result<T, JobError>,
) -> Result<T, JobError> {
    while !handle.cancel.is_cancelled() {
        match attempt() {
            Err(error) if error.code == code => thread::sleep(RETRY_PERIOD),
            result => return result,
        }
    }
    Err(cancelled())
}
