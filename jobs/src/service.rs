//! The job service, which joins this crate's parts.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use joulemux_engine::{Engine, Job, PreparedJob, TokenSink, log_error};
use joulemux_generation::Vocabulary;
use joulemux_protocol::{
    Decision, ErrorCode, FabricReport, JobError, JobResponse, JobState, JobStatus, JobSummary, Membership, TensorPage,
    TensorRef, TranscriptText, UploadedTensor,
};
use joulemux_receipts::{Bundle, PublicKeys};
use joulemux_storage::{JOBS_DB, QUEUE, StorageError};
use joulemux_util::spawn_named;

use crate::active::{JobCounts, JobHandle};
use crate::answer::{Answer, ReservedBytes};
use crate::api::{JobApi, JobFilter, ListedJob};
use crate::error::{still_running, warn_on_error};
use crate::executor::{ExecuteError, Executor, JobMode, LocalExecutor};
use crate::key::IdempotencyKey;
use crate::limits::Limits;
use crate::memory::JobMemory;
use crate::prepare::{JobResources, Preparer};
use crate::queue::{JobQueue, Submission};
use crate::record::now_us;
use crate::registry::{FoundJob, JobRegistry, Registration};
use crate::run::{FinishedJob, run_job};
use crate::spool::RequestSpool;
use crate::store::JobStore;
use crate::tensors::TensorStore;

/// How often deferred records are written, and what has expired is deleted.
const MAINTENANCE_PERIOD: Duration = Duration::from_secs(1);
/// How long a cancelled job is given to end. It needs one step, or the rest of one kernel.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// Takes jobs from callers that may leave, retry or come back later. Its calls block, and may come from any number of
/// threads. Dropping it cancels the jobs that run, and waits for its threads.
pub struct JobService {
    maintenance: Mutex<Option<MaintenanceThread>>,
    queue: Arc<JobQueue>,
    registry: Arc<JobRegistry>,
    preparer: Preparer,
    engine: Arc<Engine>,
}

struct MaintenanceThread {
    /// Dropping it ends the thread.
    stop: Sender<()>,
    thread: JoinHandle<()>,
}

/// A job that has passed every check, and has not taken its key.
pub struct CheckedJob {
    job: Job,
    key: Option<IdempotencyKey>,
    /// A generation's tokens.
    prepared: Option<PreparedJob>,
    max_parallel: usize,
}

impl CheckedJob {
    /// The job.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// How many such jobs one request may run at once, which is as many as fit into half of the memory.
    pub fn max_parallel(&self) -> usize {
        self.max_parallel
    }

    /// Has each token sent to `sink` as it is made.
    pub fn set_sink(&mut self, sink: TokenSink) {
        self.job.sink = Some(sink);
    }
}

impl JobService {
    /// Takes up the jobs that the last process left in the engine's data folder. Each starts once its model is loaded.
    pub fn open(
        engine: Arc<Engine>,
        tensors: Arc<TensorStore>,
        executor: Arc<dyn Executor>,
        limits: Limits,
    ) -> Result<Self, StorageError> {
        let path = engine.data_dir().join(JOBS_DB);
        let store = JobStore::open(&path).map_err(unusable(&path))?;
        let spool = RequestSpool::open(engine.data_dir().join(QUEUE))?;
        let preparer = Preparer { executor, tensors, memory: JobMemory::new(limits.in_flight_bytes), limits };
        let Preparer { executor, tensors, memory, limits } = preparer.clone();
        let registry = JobRegistry::new(store, tensors, memory, limits, executor, Arc::clone(&engine));
        let registry = Arc::new(registry.map_err(unusable(&path))?);
        let queue = Arc::new(JobQueue::new(spool, Arc::clone(&registry), preparer.clone(), Arc::clone(&engine)));

        // Queued jobs get their operands back before anything can expire.
        queue.recover().map_err(unusable(&path))?;
        let maintenance = MaintenanceThread::start(Arc::clone(&registry), preparer.clone(), Arc::clone(&queue));
        let maintenance = Mutex::new(Some(maintenance.map_err(StorageError::file(&path))?));
        Ok(Self { maintenance, queue, registry, preparer, engine })
    }

    /// A service that runs every job on `engine`.
    pub fn open_local(engine: Arc<Engine>, limits: Limits) -> Result<Self, StorageError> {
        let tensors = Arc::new(TensorStore::open(engine.data_dir(), &limits)?);
        let executor = Arc::new(LocalExecutor(Arc::clone(&engine)));
        Self::open(engine, tensors, executor, limits)
    }

    /// This machine's engine.
    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// This machine's stored tensors.
    pub fn tensor_store(&self) -> &Arc<TensorStore> {
        &self.preparer.tensors
    }

    /// How many jobs are unfinished.
    pub fn counts(&self) -> JobCounts {
        self.registry.active.counts()
    }

    /// Runs a job on this thread. With a key, a repeat gets the first answer, and nothing runs.
    pub fn run(&self, job: Job, key: Option<IdempotencyKey>) -> Result<Answer<JobResponse>, JobError> {
        self.run_synchronously(job, key, None)
    }

    /// Refuses what [`JobService::run`] would on an idle service, and runs nothing.
    pub fn check(&self, mut job: Job, key: Option<IdempotencyKey>) -> Result<CheckedJob, JobError> {
        let is_repeat = match key {
            Some(key) => self.registry.find_by_key(&job.caller, key)?.is_some(),
            None => false,
        };
        let mut prepared = None;
        let estimate = self.preparer.estimate(&mut job, &mut prepared)?;
        if !is_repeat {
            self.preparer.route(&mut job, &estimate, prepared.as_ref())?;
        }
        let max_parallel = (self.preparer.limits.in_flight_bytes / 2 / estimate.memory_bytes().max(1)).max(1) as usize;
        Ok(CheckedJob { job, key, prepared, max_parallel })
    }

    /// [`JobService::run`], without tokenizing the prompt again.
    pub fn run_checked(&self, checked: CheckedJob) -> Result<Answer<JobResponse>, JobError> {
        let CheckedJob { job, key, mut prepared, .. } = checked;
        if let Some(prepared) = &mut prepared {
            prepared.restart_clock();
        }
        self.run_synchronously(job, key, prepared)
    }

    fn run_synchronously(
        &self,
        job: Job,
        key: Option<IdempotencyKey>,
        prepared: Option<PreparedJob>,
    ) -> Result<Answer<JobResponse>, JobError> {
        let key = if job.request.is_stored() { key } else { key.map(IdempotencyKey::without_fingerprint) };
        let handle = match self.claim_key(&job, key)? {
            ControlFlow::Continue(handle) => handle,
            ControlFlow::Break(first_answer) => return Ok(first_answer.repeated()),
        };
        let FinishedJob { outcome, requested_form, resources } =
            run_job(&self.preparer, &self.registry, &handle, JobMode::Synchronous, job, prepared)
                .map_err(|cause| self.release_key(&handle, cause))?;
        let (_lease, memory) = resources.map(|resources| (resources.lease, resources.memory)).unzip();
        self.registry.complete(&handle.metadata, outcome?, requested_form, memory)
    }

    /// Makes the job active, or else gives the answer of the job that has its key.
    fn claim_key(
        &self,
        job: &Job,
        key: Option<IdempotencyKey>,
    ) -> Result<ControlFlow<Answer<JobResponse>, JobHandle>, JobError> {
        let handle = match self.registry.register(&job.caller, key, |active| active.add_synchronous(job, key))? {
            Registration::New(handle) => handle,
            Registration::Repeat(FoundJob::Unfinished(first)) => return Err(still_running(&first.metadata.id)),
            Registration::Repeat(FoundJob::Ended(first)) => {
                return self.registry.stored_answer(&first.metadata).map(ControlFlow::Break);
            }
        };
        let Some(key) = key else { return Ok(ControlFlow::Continue(handle)) };
        let summary = handle.metadata.summary(JobStatus::Queued, None);
        match self.preparer.executor.claim_key(&job.caller, key, &summary, JobMode::Synchronous)? {
            None => Ok(ControlFlow::Continue(handle)),
            Some(JobState::Response(first)) => Ok(ControlFlow::Break(Answer::new(*first))),
            Some(_) => Err(JobError::new(ErrorCode::Internal, "a synchronous job's repeat got no response")),
        }
    }

    /// Forgets a job that left no receipt, so that its request can be sent again. Returns what its caller is told.
    fn release_key(&self, handle: &JobHandle, cause: ExecuteError) -> JobError {
        warn_on_error("free an idempotency key", self.registry.store.forget(&handle.metadata));
        match cause {
            ExecuteError::Job(error) => error,
            ExecuteError::HandedOver => JobError::new(ErrorCode::Internal, "a synchronous job was handed over"),
        }
    }

    /// Where a job would run now.
    pub fn route(&self, mut job: Job) -> Result<Decision, JobError> {
        let mut prepared = None;
        let estimate = self.preparer.estimate(&mut job, &mut prepared)?;
        self.preparer.route(&mut job, &estimate, prepared.as_ref())
    }

    /// Checks a job, and returns once it is durably queued.
    pub fn enqueue(&self, submission: Submission<'_>) -> Result<JobSummary, JobError> {
        self.queue.accept(submission, None)
    }

    /// The bundle of a log entry, or of the attempt that gave a job's result on whichever machine. If `caller` is
    /// given, only what names it is found.
    pub fn receipt(&self, id: &str, caller: Option<&str>) -> Result<Option<Bundle>, JobError> {
        self.registry.receipt(id, caller)
    }

    /// Converts a `.npy` file, and stores it for `caller` alone.
    pub fn upload_tensor(&self, caller: &str, file: &[u8]) -> Result<UploadedTensor, JobError> {
        let _activity = self.engine.activity();
        self.preparer.tensors.upload(caller, file)
    }

    /// The canonical `.npy` file of a stored tensor.
    pub fn tensor(&self, caller: &str, reference: &str) -> Result<ReservedBytes, JobError> {
        let Preparer { executor, tensors, memory, .. } = &self.preparer;
        let _activity = self.engine.activity();
        let name = TensorStore::parse_name(reference)?;
        executor.fetch_tensor(caller, name)?;
        let memory = memory.reserve(tensors.entry(caller, name)?.size_bytes())?;
        Ok(ReservedBytes::new(tensors.file(caller, name)?, Some(memory)))
    }

    /// Up to `limit` of the caller's tensors, in the order of their refs, from a page's `next_cursor` on.
    pub fn tensors(&self, caller: &str, cursor: Option<&str>, limit: usize) -> Result<TensorPage, JobError> {
        let after = cursor.map(str::parse::<TensorRef>).transpose().map_err(|error| error.in_field("cursor"))?;
        Ok(self.preparer.tensors.list(caller, after, limit))
    }

    /// Refuses new jobs, starts no queued one, and gives those that run `grace` to end. The rest are cancelled, except
    /// that a durable job leaves no receipt, so that it can run again after a restart.
    pub fn drain(&self, grace: Duration) {
        let active = &self.registry.active;
        active.close();
        if !active.wait_until_idle(grace) {
            active.interrupt_all();
            active.wait_until_idle(CANCEL_TIMEOUT);
        }
        warn_on_error("write the last jobs", self.registry.store.flush());
    }

    /// Closes the databases, the engine's too, so that none leaves anything in a side file. It is for a process that
    /// ends without dropping the service. To a job that still runs, this is a crash.
    pub fn close(&self) -> Result<(), StorageError> {
        self.registry.active.close();
        self.stop_maintenance();
        let store = &self.registry.store;
        warn_on_error("write the last jobs", store.flush());
        // The job store goes first, or it would record such a job as failed.
        let store_closed = store.close().map_err(StorageError::file(&self.engine.data_dir().join(JOBS_DB)));
        self.engine.close().and(store_closed)
    }

    fn stop_maintenance(&self) {
        if let Some(MaintenanceThread { stop, thread }) = self.maintenance.lock().unwrap().take() {
            drop(stop);
            // A panic there has already been printed.
            _ = thread.join();
        }
    }
}

/// What a service does for the others that it shares its jobs with. None of it asks another machine for a job.
impl JobService {
    /// Gets ready a job that another service owns. It is not among this one's jobs.
    pub fn prepare_delegated(&self, job: &mut Job) -> Result<(PreparedJob, JobResources), JobError> {
        let mut prepared = None;
        let estimate = self.preparer.estimate(job, &mut prepared)?;
        let resources = self.preparer.reserve(&job.caller, &estimate, estimate.memory_bytes())?;
        Ok((self.preparer.prepare(job, prepared)?, resources))
    }

    /// Queues, under its own id, a job that another machine accepted.
    pub fn adopt(&self, submission: Submission<'_>, accepted_by: &str) -> Result<(), JobError> {
        let id = submission.job.id.clone();
        if self.queue.accept(submission, Some(accepted_by))?.id != id {
            return Err(JobError::new(ErrorCode::Conflict, "another job here has its key"));
        }
        Ok(())
    }

    /// What a request with this key would get here: a response if it is synchronous, and a summary if it is queued.
    /// `claimed_by` is the job that is known to have won the key.
    pub fn find_repeat(
        &self,
        caller: &str,
        key: IdempotencyKey,
        mode: JobMode,
        claimed_by: Option<&str>,
    ) -> Result<Answer<JobState>, JobError> {
        let found = self.registry.find_by_key(caller, key)?.filter(|found| match found {
            // Any other unfinished job is still asking for the key itself.
            FoundJob::Unfinished(job) => job.is_accepted || claimed_by == Some(&job.metadata.id),
            FoundJob::Ended(_) => true,
        });
        let found = found.ok_or_else(|| JobError::new(ErrorCode::NotFound, "no job here has this key"))?;
        match (&found, mode) {
            (FoundJob::Unfinished(job), _) if mode == JobMode::Synchronous || !job.is_accepted => {
                Err(still_running(&job.metadata.id))
            }
            (_, JobMode::Queued) => Ok(Answer::new(JobState::Summary(self.registry.summary(&found)))),
            (_, JobMode::Synchronous) => {
                let answer = self.registry.stored_answer(found.metadata())?;
                Ok(answer.map(|response| JobState::Response(Box::new(response))))
            }
        }
    }

    /// `None` if there is no such job here. One that cannot be looked up counts as unfinished.
    pub fn has_ended(&self, caller: &str, id: &str) -> Option<bool> {
        match self.registry.find_by_id(caller, id) {
            Err(error) if error.code == ErrorCode::NotFound => None,
            found => Some(matches!(found, Ok(FoundJob::Ended(_)))),
        }
    }

    /// Starts a waiting job out of turn, so that it finds that it has been handed over.
    pub fn start_now(&self, caller: &str, id: &str) {
        if let Some(job) = self.registry.active.find(caller, |job| job.id == id) {
            self.registry.active.skip_lane(&job.metadata);
            self.queue.start_ready_jobs();
        }
    }

    /// The caller's own bytes of an unfinished queued job.
    pub fn queued_request(&self, id: &str) -> Result<Vec<u8>, JobError> {
        self.queue.request(id)
    }

    /// The bundles of a job's attempts and its settlement in this machine's log. If `caller` is given, only those that
    /// name it.
    pub fn bundles(&self, id: &str, caller: Option<&str>) -> Result<Vec<Bundle>, JobError> {
        let log = self.engine.log();
        let mut bundles = Vec::from_iter(log.bundle_for(id, caller).map_err(log_error)?);
        bundles.extend(log.bundles_under(id, caller).map_err(log_error)?);
        Ok(bundles)
    }
}

impl JobApi for JobService {
    fn job(&self, caller: &str, id: &str) -> Result<Answer<JobState>, JobError> {
        self.registry.state(caller, id)
    }

    fn list_jobs(&self, filter: &JobFilter) -> Result<Vec<ListedJob>, JobError> {
        self.registry.list(filter)
    }

    fn cancel(&self, caller: &str, id: &str) -> Result<Answer<JobState>, JobError> {
        if let FoundJob::Unfinished(job) = self.registry.find_by_id(caller, id)? {
            self.registry.store.cancel_queued(&job.metadata)?;
            self.registry.active.cancel(&job.metadata);
            self.queue.start_ready_jobs();
            self.registry.active.wait_for_end(&job.metadata, CANCEL_TIMEOUT);
        }
        self.registry.state(caller, id)
    }

    fn transcript(&self, caller: &str, id: &str) -> Result<TranscriptText, JobError> {
        self.registry.transcript(caller, id)
    }

    fn delete_tensor(&self, caller: &str, reference: &str) -> Result<(), JobError> {
        self.preparer.tensors.delete(caller, TensorStore::parse_name(reference)?)
    }

    fn public_keys(&self) -> PublicKeys {
        self.engine.log().public_keys().clone()
    }

    fn fabrics(&self) -> Vec<FabricReport> {
        self.engine.fabrics()
    }

    fn model_names(&self) -> Vec<String> {
        self.engine.model_names()
    }

    fn model_context(&self, model: &str) -> Result<usize, JobError> {
        Ok(self.engine.model(model)?.shape.context)
    }

    fn vocabulary(&self, model: &str) -> Result<Vocabulary, JobError> {
        self.engine.vocabulary(model)
    }

    fn membership(&self) -> Option<Membership> {
        None
    }
}

impl Drop for JobService {
    fn drop(&mut self) {
        self.drain(Duration::ZERO);
        self.stop_maintenance();
        self.queue.join();
    }
}

impl MaintenanceThread {
    /// The first round is over when this returns.
    fn start(registry: Arc<JobRegistry>, preparer: Preparer, queue: Arc<JobQueue>) -> std::io::Result<Self> {
        let Preparer { tensors, limits, .. } = preparer;
        maintain(&registry.store, &tensors, &queue, &limits);
        let (stop, stopped) = mpsc::channel();
        let thread = spawn_named("maintenance", move || {
            while stopped.recv_timeout(MAINTENANCE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                maintain(&registry.store, &tensors, &queue, &limits);
            }
        })?;
        Ok(Self { stop, thread })
    }
}

fn maintain(store: &JobStore, tensors: &TensorStore, queue: &Arc<JobQueue>, limits: &Limits) {
    warn_on_error("write the latest jobs", store.flush());
    warn_on_error("delete expired jobs", store.delete_expired(now_us() - limits.job_lifetime().as_micros() as i64));
    warn_on_error("delete expired tensors", tensors.delete_expired());
    queue.start_ready_jobs();
}

fn unusable(path: &Path) -> impl Fn(JobError) -> StorageError {
    |error| StorageError::File { path: path.into(), detail: error.detail }
}
