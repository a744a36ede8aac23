//! Stores how one job ended, on either side of its receipt.

use joulemux_protocol::{ErrorCode, JobError, JobRequest, JobResponse, JobStatus, OutputForm, Task};
use joulemux_util::fs::Durability;

use crate::active::JobHandle;
use crate::error::{stopping, warn_on_error};
use crate::estimate::ResourceEstimate;
use crate::executor::{EndedJob, ExecuteError, JobMode, SignedJob};
use crate::limits::Limits;
use crate::record::Ending;
use crate::registry::JobRegistry;
use crate::tensors::{EarlyWrite, TensorStore};

/// How a job that has a receipt ended.
pub(crate) type Receipted = Result<JobResponse, JobError>;

pub(crate) struct JobRecorder<'a> {
    registry: &'a JobRegistry,
    tensors: &'a TensorStore,
    handle: &'a JobHandle,
    /// Whether the job is queued or has a key. Otherwise its caller is waiting and will not retry, so its record
    /// follows its receipt and costs no fsync.
    is_durable: bool,
    /// Whether more than the receipt may be stored.
    may_store: bool,
    /// The form that was asked for, if the result is stored instead.
    pub(crate) requested_form: Option<OutputForm>,
}

impl<'a> JobRecorder<'a> {
    pub(crate) fn new(
        registry: &'a JobRegistry,
        tensors: &'a TensorStore,
        handle: &'a JobHandle,
        request: &JobRequest,
        mode: JobMode,
    ) -> Self {
        let is_durable = mode == JobMode::Queued || handle.metadata.key.is_some();
        Self { registry, tensors, handle, is_durable, may_store: request.is_stored(), requested_form: None }
    }

    /// Answers that nobody was promised give way to this one. If that is not enough, no more are promised.
    pub(crate) fn make_room(&mut self, limits: &Limits) -> Result<(), JobError> {
        let metadata = &self.handle.metadata;
        if !self.may_store || !(self.is_durable || metadata.has_transcript()) {
            return Ok(());
        }
        let limit_bytes = limits.answer_bytes;
        let used_bytes = self.registry.store.trim_answers(&metadata.caller, limit_bytes)?;
        // An answer's size is not known before its job, so only the disk's reserve is looked at.
        let disk = self.tensors.reserve_disk(0);
        if !self.is_durable {
            self.may_store = disk.is_ok();
            return Ok(());
        }
        if used_bytes >= limit_bytes {
            let cause = format!("your stored answers take {used_bytes} bytes of {limit_bytes} (--max-answers-mib)");
            let fix = "wait until some expire, or send the job without Idempotency-Key and respond-async";
            return Err(JobError::new(ErrorCode::Overloaded, format!("{cause}; {fix}")));
        }
        disk?;
        Ok(())
    }

    /// Sends a durable job's large result to the tensor store, which keeps it out of the database.
    pub(crate) fn store_large_result(&mut self, task: &mut Task, estimate: &mut ResourceEstimate) {
        if self.is_durable {
            self.requested_form = estimate.store_large_result(task);
        }
    }

    /// Stores what must be on the disk before the receipt: a result that is named by `ref`, and a durable job's answer.
    pub(crate) fn store_answer(&self, job: &mut dyn EndedJob, early: EarlyWrite) -> Result<(), JobError> {
        let Some(unsigned) = job.unsigned() else { return Ok(()) };
        self.tensors.store_result(unsigned, early);
        if !self.is_durable {
            return Ok(());
        }
        let ending = self.ending(unsigned.response());
        self.check_not_interrupted(ending.status())?;
        self.registry.store.write_draft(&self.handle.metadata, &ending)
    }

    /// Records that the job has ended. It fails if a durable job has no receipt, and so has not happened.
    pub(crate) fn confirm(&self, signed: Result<SignedJob, ExecuteError>) -> Result<Receipted, ExecuteError> {
        let signed = match signed {
            Ok(signed) => Ok(signed),
            Err(ExecuteError::Job(error)) => Err(error),
            Err(ExecuteError::HandedOver) => return Err(ExecuteError::HandedOver),
        };
        if self.is_durable {
            self.confirm_durable(&signed)?;
        } else {
            self.record_volatile(&signed);
        }
        Ok(signed.map(SignedJob::into_response))
    }

    fn confirm_durable(&self, signed: &Result<SignedJob, JobError>) -> Result<(), JobError> {
        let metadata = &self.handle.metadata;
        let ending_elsewhere = match signed {
            Ok(SignedJob::Elsewhere(response)) => {
                self.check_not_interrupted(response.status.into())?;
                Ok(response.clone())
            }
            Err(error) if !self.registry.has_receipt(&metadata.id)? => {
                // Only a fabric finds an overflow, so the receipt may be another machine's.
                if !error.code.is_overflow() || self.registry.receipt(&metadata.id, None)?.is_none() {
                    return Err(if self.handle.is_interrupted() { stopping() } else { error.clone() });
                }
                Err(error.clone())
            }
            Ok(SignedJob::Here(_)) | Err(_) => {
                warn_on_error("confirm a job's end", self.registry.store.confirm_draft(metadata));
                return Ok(());
            }
        };
        self.registry.store.end(metadata, &self.ending(ending_elsewhere), Durability::Durable)
    }

    fn record_volatile(&self, signed: &Result<SignedJob, JobError>) {
        let metadata = &self.handle.metadata;
        let ending = match signed {
            Ok(SignedJob::Here(response) | SignedJob::Elsewhere(response)) if !metadata.has_transcript() => {
                Ending::ReceiptOnly(response.status.into())
            }
            Ok(SignedJob::Here(response)) => self.ending(Ok(JobResponse { receipt: None, ..response.clone() })),
            Ok(SignedJob::Elsewhere(response)) => self.ending(Ok(response.clone())),
            Err(error) if self.registry.has_receipt(&metadata.id) == Ok(true) => self.ending(Err(error.clone())),
            Err(_) => return,
        };
        match ending {
            Ending::ReceiptOnly(status) => self.registry.store.end_deferred(metadata, status),
            _ => warn_on_error("record a job", self.registry.store.end(metadata, &ending, Durability::Volatile)),
        }
    }

    fn ending(&self, outcome: Result<JobResponse, JobError>) -> Ending {
        let ending = match outcome {
            Ok(response) => Ending::Answered { response: Box::new(response), requested_form: self.requested_form },
            Err(error) => Ending::Failed(error),
        };
        // Even an error may quote a prompt.
        if self.may_store { ending } else { Ending::ReceiptOnly(ending.status()) }
    }

    /// A durable job that the service's stopping cut short gets no receipt, so that it can run again.
    fn check_not_interrupted(&self, status: JobStatus) -> Result<(), JobError> {
        if status == JobStatus::Cancelled && self.handle.is_interrupted() { Err(stopping()) } else { Ok(()) }
    }
}
