//! A job's whole way, whether its caller waits for it or it was queued.

use joulemux_engine::{Job, PreparedJob};
use joulemux_protocol::OutputForm;

use crate::active::JobHandle;
use crate::executor::{ExecuteError, JobMode};
use crate::prepare::{JobResources, Preparer};
use crate::recorder::{JobRecorder, Receipted};
use crate::registry::JobRegistry;

/// A job that has a receipt.
pub(crate) struct FinishedJob {
    pub(crate) outcome: Receipted,
    /// The form that was asked for, if the result was stored instead.
    pub(crate) requested_form: Option<OutputForm>,
    /// What was reserved for it here.
    pub(crate) resources: Option<JobResources>,
}

/// It fails if the job leaves no receipt. `prepared` holds a prompt that has already been tokenized.
pub(crate) fn run_job(
    preparer: &Preparer,
    registry: &JobRegistry,
    handle: &JobHandle,
    mode: JobMode,
    mut job: Job,
    mut prepared: Option<PreparedJob>,
) -> Result<FinishedJob, ExecuteError> {
    // Estimate what the job takes.
    let mut estimate = preparer.estimate(&mut job, &mut prepared)?;
    let memory_bytes = estimate.memory_bytes();
    let mut recorder = JobRecorder::new(registry, &preparer.tensors, handle, &job.request, mode);
    recorder.store_large_result(&mut job.request.task, &mut estimate);

    // Reserve that before any of it is spent. The queue has done so for its jobs.
    let mut resources = None;
    if mode == JobMode::Synchronous {
        recorder.make_room(&preparer.limits)?;
        resources = Some(preparer.reserve(&job.caller, &estimate, memory_bytes)?);
    }

    // Read the operands, or tokenize the prompt.
    let mut prepared = preparer.prepare(&mut job, prepared)?;
    let early_write = preparer.tensors.write_early(&job.caller, &mut prepared);

    // Route it, run it with failover, and cross-check it.
    let ended = preparer.executor.execute(job, prepared, mode);

    // Store the answer before it is signed, so that no receipt lacks its answer.
    let signed = ended.and_then(|mut ended| {
        recorder.store_answer(&mut *ended, early_write)?;
        Ok(ended.sign()?)
    });

    // The answer counts once it has a receipt.
    let outcome = recorder.confirm(signed)?;
    Ok(FinishedJob { outcome, requested_form: recorder.requested_form, resources })
}
