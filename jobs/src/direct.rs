//! Running one job without a service.

use joulemux_engine::{Engine, ExecuteOptions, Job};
use joulemux_protocol::{ErrorCode, JobError, JobResponse, Task};

use crate::estimate::ResourceEstimate;
use crate::limits::Limits;
use crate::tensors::TensorStore;

/// Runs a job with the stored tensors of the engine's folder, within the limits on tensors. It records nothing but the
/// receipt, starts no queued job, and lets nothing expire.
pub fn run_directly(engine: &Engine, limits: &Limits, job: Job) -> Result<JobResponse, JobError> {
    let Task::Tensor(task) = &job.request.task else { return engine.run(job) };
    let tensors = TensorStore::open(engine.data_dir(), limits)
        .map_err(|error| JobError::new(ErrorCode::Unavailable, error.to_string()))?;
    ResourceEstimate::of_tensors(task, &job.caller, &tensors, limits)?;
    let mut prepared = engine.prepare(&job, &|name| tensors.operand(&job.caller, name))?;
    let early_write = tensors.write_early(&job.caller, &mut prepared);
    drop(job);
    let mut unsigned = engine.execute(prepared, ExecuteOptions::default())?;
    tensors.store_result(&mut unsigned, early_write);
    engine.sign(unsigned)
}
