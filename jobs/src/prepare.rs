//! A job's steps before it runs: estimate, reserve, prepare.

use std::sync::Arc;

use joulemux_engine::{Job, PreparedJob};
use joulemux_protocol::{Decision, JobError, Task};
use joulemux_util::Reservation;

use crate::estimate::ResourceEstimate;
use crate::executor::Executor;
use crate::limits::Limits;
use crate::memory::JobMemory;
use crate::tensors::{TensorLease, TensorStore};

/// Gets jobs ready for the executor, within the limits. Clones share the memory.
#[derive(Clone)]
pub(crate) struct Preparer {
    pub(crate) executor: Arc<dyn Executor>,
    pub(crate) tensors: Arc<TensorStore>,
    pub(crate) memory: JobMemory,
    pub(crate) limits: Limits,
}

/// A job's operands, room for its result, and its memory, until this is dropped.
pub struct JobResources {
    pub(crate) lease: TensorLease,
    pub(crate) memory: Reservation,
}

impl Preparer {
    /// Only its tokens tell a generation's size, so that is prepared here, unless `prepared` holds it already.
    pub(crate) fn estimate(
        &self,
        job: &mut Job,
        prepared: &mut Option<PreparedJob>,
    ) -> Result<ResourceEstimate, JobError> {
        if let Task::Tensor(task) = &job.request.task {
            for name in task.operands.stored_refs() {
                self.executor.fetch_tensor(&job.caller, name)?;
            }
            return ResourceEstimate::of_tensors(task, &job.caller, &self.tensors, &self.limits);
        }
        let generation = self.prepare(job, prepared.take())?;
        let Task::Decode(task) = &mut job.request.task else { unreachable!("preparing keeps a job's operation") };
        ResourceEstimate::of_generation(task, prepared.insert(generation), &self.limits)
    }

    /// `memory_bytes` may be more than the estimate's, since a result that is stored may be spelled out too.
    pub(crate) fn reserve(
        &self,
        caller: &str,
        estimate: &ResourceEstimate,
        memory_bytes: u64,
    ) -> Result<JobResources, JobError> {
        Ok(JobResources { lease: self.lease(caller, estimate)?, memory: self.memory.reserve(memory_bytes)? })
    }

    pub(crate) fn lease(&self, caller: &str, estimate: &ResourceEstimate) -> Result<TensorLease, JobError> {
        self.tensors.lease(caller, &estimate.stored_operands, estimate.stored_bytes())
    }

    /// Reads the operands or tokenizes the prompt, unless that has been done.
    pub(crate) fn prepare(&self, job: &mut Job, prepared: Option<PreparedJob>) -> Result<PreparedJob, JobError> {
        if let Some(prepared) = prepared {
            return Ok(prepared);
        }
        let caller = job.caller.clone();
        self.executor.prepare(job, &|name| self.tensors.operand(&caller, name))
    }

    /// Makes every check that running would. Operands are read for this alone, and are not kept.
    pub(crate) fn route(
        &self,
        job: &mut Job,
        estimate: &ResourceEstimate,
        prepared: Option<&PreparedJob>,
    ) -> Result<Decision, JobError> {
        if let Some(prepared) = prepared {
            return self.executor.route(job, prepared);
        }
        let _memory = self.memory.reserve(estimate.operand_bytes)?;
        let prepared = self.prepare(job, None)?;
        self.executor.route(job, &prepared)
    }
}
