//! Finds a job, active or stored, by its id or its idempotency key, and gives what its caller is told of it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use joulemux_engine::{Engine, log_error};
use joulemux_protocol::{
    ErrorCode, FailedJob, JobError, JobFailure, JobOutput, JobResponse, JobState, JobStatus, JobSummary, OutputForm,
    ReceiptOnlyJob, TensorOutput, TranscriptText,
};
use joulemux_receipts::{Bundle, PublicKeys};
use joulemux_util::Reservation;

use crate::active::{ActiveJobs, JobHandle, JobSnapshot};
use crate::answer::Answer;
use crate::api::{JobFilter, ListedJob};
use crate::bundles;
use crate::error::damaged;
use crate::estimate::result_memory_bytes;
use crate::executor::Executor;
use crate::key::IdempotencyKey;
use crate::limits::Limits;
use crate::memory::JobMemory;
use crate::record::{Ending, JobMetadata};
use crate::store::{JobRow, JobStore, StoredEnding};
use crate::tensors::TensorStore;

/// Every job of one service.
pub(crate) struct JobRegistry {
    pub(crate) active: ActiveJobs,
    pub(crate) store: JobStore,
    /// Held from looking a key up until its job is active.
    key_lock: Mutex<()>,
    tensors: Arc<TensorStore>,
    memory: JobMemory,
    limits: Limits,
    executor: Arc<dyn Executor>,
    /// Declared last, because it holds the lock on the data folder.
    engine: Arc<Engine>,
}

pub(crate) enum FoundJob {
    Unfinished(JobSnapshot),
    Ended(JobRow),
}

pub(crate) enum Registration {
    New(JobHandle),
    /// The job that has the request's key.
    Repeat(FoundJob),
}

impl FoundJob {
    pub(crate) fn metadata(&self) -> &JobMetadata {
        match self {
            Self::Unfinished(job) => &job.metadata,
            Self::Ended(row) => &row.metadata,
        }
    }
}

impl JobRegistry {
    pub(crate) fn new(
        store: JobStore,
        tensors: Arc<TensorStore>,
        memory: JobMemory,
        limits: Limits,
        executor: Arc<dyn Executor>,
        engine: Arc<Engine>,
    ) -> Result<Self, JobError> {
        let active = ActiveJobs::new(store.last_created_us()?);
        Ok(Self { active, store, key_lock: Mutex::default(), tensors, memory, limits, executor, engine })
    }

    /// Calls `add`, unless the key names an earlier job.
    pub(crate) fn register(
        &self,
        caller: &str,
        key: Option<IdempotencyKey>,
        add: impl FnOnce(&ActiveJobs) -> Result<JobHandle, JobError>,
    ) -> Result<Registration, JobError> {
        let Some(key) = key else { return add(&self.active).map(Registration::New) };
        let _lock = self.key_lock.lock().unwrap_or_else(PoisonError::into_inner);
        match self.find_by_key(caller, key)? {
            Some(found) => Ok(Registration::Repeat(found)),
            None => add(&self.active).map(Registration::New),
        }
    }

    /// Refuses a key that another request took.
    pub(crate) fn find_by_key(&self, caller: &str, key: IdempotencyKey) -> Result<Option<FoundJob>, JobError> {
        let active = self.active.find(caller, |job| job.key.is_some_and(|taken| taken.name == key.name));
        let found = self.find(active, || self.store.find_by_key(caller, &key))?;
        if let Some(found) = &found {
            key.check_repeats(found.metadata().key)?;
        }
        Ok(found)
    }

    pub(crate) fn find_by_id(&self, caller: &str, id: &str) -> Result<FoundJob, JobError> {
        let active = self.active.find(caller, |job| job.id == id);
        self.find(active, || self.store.find_by_id(caller, id))?.ok_or_else(|| self.not_found(id))
    }

    pub(crate) fn summary(&self, found: &FoundJob) -> JobSummary {
        match found {
            FoundJob::Unfinished(job) => job.metadata.summary(job.status, None),
            FoundJob::Ended(row) => {
                let lifetime_us = self.limits.job_lifetime().as_micros() as i64;
                row.metadata.summary(row.status, row.ended_us.map(|ended_us| ended_us + lifetime_us))
            }
        }
    }

    /// The newest first.
    pub(crate) fn list(&self, filter: &JobFilter) -> Result<Vec<ListedJob>, JobError> {
        let &JobFilter { ref caller, status, before_us, count } = filter;
        // In this order, a job that ends meanwhile is seen twice and never missed.
        let mut unfinished = self.active.list(caller);
        let ended = self.store.list(caller, status, before_us, count)?;
        unfinished.retain(|job| job.metadata.created_us < before_us && status.is_none_or(|only| only == job.status));

        let mut by_age = BTreeMap::new();
        for found in unfinished.into_iter().map(FoundJob::Unfinished).chain(ended.into_iter().map(FoundJob::Ended)) {
            by_age.insert(found.metadata().created_us, self.summary(&found));
        }
        let newest = by_age.into_iter().rev().take(count);
        Ok(newest.map(|(created_us, summary)| ListedJob { created_us, summary }).collect())
    }

    /// A job as it is polled.
    pub(crate) fn state(&self, caller: &str, id: &str) -> Result<Answer<JobState>, JobError> {
        let found = self.find_by_id(caller, id)?;
        let FoundJob::Ended(JobRow { metadata, .. }) = &found else {
            return Ok(Answer::new(JobState::Summary(self.summary(&found))));
        };
        match self.ending(metadata)? {
            Ending::Answered { response, requested_form } => {
                let answer = self.complete(metadata, *response, requested_form, None)?;
                Ok(answer.map(|response| JobState::Response(Box::new(response))))
            }
            Ending::ReceiptOnly(_) => {
                let bundle = self.receipt(id, Some(caller))?.ok_or_else(|| self.not_found(id))?;
                let job = ReceiptOnlyJob::new(bundles::read_receipt(&bundle)?, bundle);
                Ok(Answer::new(JobState::ReceiptOnly(Box::new(job))))
            }
            Ending::Failed(JobError { code, detail, .. }) => {
                let error = JobFailure { code, detail };
                let job = FailedJob { summary: self.summary(&found), error, receipt: self.own_bundle(id)? };
                Ok(Answer::new(JobState::Failed(Box::new(job))))
            }
        }
    }

    /// What a repeat of a durable job's request gets.
    pub(crate) fn stored_answer(&self, metadata: &JobMetadata) -> Result<Answer<JobResponse>, JobError> {
        match self.ending(metadata)? {
            Ending::Answered { response, requested_form } => self.complete(metadata, *response, requested_form, None),
            Ending::Failed(error) => Err(error),
            Ending::ReceiptOnly(_) => {
                let id = &metadata.id;
                let cause = format!("the job {id} has run with store: false, so only its receipt is kept");
                Err(JobError::new(ErrorCode::Conflict, format!("{cause}: GET /v1/jobs/{id}")))
            }
        }
    }

    pub(crate) fn transcript(&self, caller: &str, id: &str) -> Result<TranscriptText, JobError> {
        let found = self.find_by_id(caller, id)?;
        let metadata = found.metadata();
        if !metadata.has_transcript() {
            return Err(no_transcript(id, &format!("it is a {}", metadata.op)));
        }
        if let FoundJob::Unfinished(_) = found {
            return Err(JobError::new(ErrorCode::Conflict, format!("the job {id} has not ended; poll it first")));
        }
        match self.ending(metadata)? {
            Ending::Answered { response, .. } => response.transcript.ok_or_else(|| damaged("answer", id)),
            Ending::Failed(_) => Err(no_transcript(id, "it ended without a result")),
            Ending::ReceiptOnly(_) => {
                let cause = "only its receipt is kept, as it was sent with store: false or the disk was nearly full";
                Err(no_transcript(id, cause))
            }
        }
    }

    /// Adds what a response lacks: its receipt, and the values of a result that was stored though it was asked for in
    /// `requested_form`. A job that has just run hands on its `memory`, so that it cannot be refused now.
    pub(crate) fn complete(
        &self,
        metadata: &JobMetadata,
        mut response: JobResponse,
        requested_form: Option<OutputForm>,
        mut memory: Option<Reservation>,
    ) -> Result<Answer<JobResponse>, JobError> {
        if let (Some(form), JobOutput::Tensor(output)) = (requested_form, &mut response.output) {
            match self.load_values(&metadata.caller, output, form, &mut memory) {
                // The caller deleted the result, and still gets the rest.
                Err(error) if error.code == ErrorCode::NotFound => {}
                loaded => loaded?,
            }
        }
        if response.receipt.is_none() {
            response.receipt = Some(self.answers_bundle(&metadata.id)?);
        }
        Ok(Answer::reserved(response, memory))
    }

    /// Whether this machine's log has the job's receipt.
    pub(crate) fn has_receipt(&self, id: &str) -> Result<bool, JobError> {
        Ok(self.own_bundle(id)?.is_some())
    }

    /// The bundle of a log entry, or of the attempt that gave a job's result on whichever machine.
    pub(crate) fn receipt(&self, id: &str, caller: Option<&str>) -> Result<Option<Bundle>, JobError> {
        let log = self.engine.log();
        let own = log.bundle_for(id, caller).map_err(log_error)?;
        let mut related = log.bundles_under(id, caller).map_err(log_error)?;
        if own.is_some() && related.is_empty() {
            return Ok(own);
        }
        related.extend(own);
        related.extend(self.executor.find_bundles(id, caller));
        Ok(bundles::choose_receipt(related))
    }

    /// The active jobs are asked first, because a job enters the store before it leaves them.
    fn find(
        &self,
        active: Option<JobSnapshot>,
        find_stored: impl FnOnce() -> Result<Option<JobRow>, JobError>,
    ) -> Result<Option<FoundJob>, JobError> {
        if let Some(job) = active {
            return Ok(Some(FoundJob::Unfinished(job)));
        }
        let Some(row) = find_stored()? else { return Ok(None) };
        if row.ended_us.is_some() || self.has_receipt(&row.metadata.id)? {
            return Ok(Some(FoundJob::Ended(row)));
        }
        // It waits for the next start.
        let job = JobSnapshot { metadata: row.metadata.into(), status: JobStatus::Queued, is_accepted: true };
        Ok(Some(FoundJob::Unfinished(job)))
    }

    fn ending(&self, metadata: &JobMetadata) -> Result<Ending, JobError> {
        let StoredEnding { ending, has_checksum } =
            self.store.ending(metadata)?.ok_or_else(|| self.not_found(&metadata.id))?;
        if let Ending::Answered { response, .. } = &ending
            && !has_checksum
        {
            self.check_against_receipt(&metadata.id, response)?;
        }
        Ok(ending)
    }

    fn check_against_receipt(&self, id: &str, response: &JobResponse) -> Result<(), JobError> {
        let trust = PublicKeys::load(self.engine.data_dir()).map_err(log_error)?.trust();
        let bundle = match &response.receipt {
            Some(bundle) => bundle.clone(),
            None => self.answers_bundle(id)?,
        };
        if bundles::vouches_for(bundle, response, &trust) { Ok(()) } else { Err(damaged("answer", id)) }
    }

    fn load_values(
        &self,
        caller: &str,
        output: &mut TensorOutput,
        form: OutputForm,
        memory: &mut Option<Reservation>,
    ) -> Result<(), JobError> {
        let name = output.info.digest;
        let values = self.tensors.entry(caller, name)?.shape.iter().product::<usize>() as u64;
        if memory.is_none() {
            *memory = Some(self.memory.reserve(result_memory_bytes(values, form))?);
        }
        *output = TensorOutput::new(self.tensors.tensor(caller, name)?, name, form);
        Ok(())
    }

    /// Every answer has a receipt, so only damage to the log can hide it.
    fn answers_bundle(&self, id: &str) -> Result<Bundle, JobError> {
        self.own_bundle(id)?.ok_or_else(|| damaged("receipt", id))
    }

    fn own_bundle(&self, id: &str) -> Result<Option<Bundle>, JobError> {
        self.engine.log().bundle(id).map_err(log_error)
    }

    fn not_found(&self, id: &str) -> JobError {
        let lifetime_s = self.limits.job_lifetime_s;
        let hint = format!(
            "a job is kept for {lifetime_s} s after its end if --max-answers-mib allows, and its receipt for ever"
        );
        JobError::new(ErrorCode::NotFound, format!("you have no job {id:?}; {hint}"))
    }
}

fn no_transcript(id: &str, cause: &str) -> JobError {
    JobError::new(ErrorCode::NotFound, format!("the job {id} has no transcript: {cause}"))
}
