//! One job, from its prepared request to its signed answer.

mod computation;
mod cross_check;
mod decode;
mod driver;
mod execution;
mod loading;
mod measure;
mod prepare;
mod pricing;
mod receipt;
mod router;
mod spot_check;
mod tensor;

use std::sync::Arc;

use joulemux_fabrics::conform::Probe;
use joulemux_protocol::{FabricFailure, JobError};
use joulemux_scheduler::Decision;

use self::computation::{Computation, Run, RunRules};
pub use self::cross_check::{ClaimedResult, OutsideChecker};
use self::execution::Execution;
pub(crate) use self::loading::preload;
pub use self::prepare::{GenerationSize, PreparedJob, UnrunnableWork};
use self::prepare::{JobTerms, PreparedWork};
use self::receipt::Success;
pub use self::receipt::UnsignedJob;
pub(crate) use self::receipt::sign;
use self::router::Placement;
pub(crate) use self::router::first_context;
pub(crate) use self::spot_check::{SpotChecks, check_outside_result};
use crate::machine::Machine;
use crate::{TokenSink, calibration, log_error};

/// What the sender of a job adds when it has the job executed.
#[derive(Default)]
pub struct ExecuteOptions<'a> {
    /// Is sent each token, unless the job has `cross_check`, whose answer may yet be replaced.
    pub sink: Option<TokenSink>,
    /// A decision that has already been made for the job. It is followed if its fabric is still admitted.
    pub first_decision: Option<Decision>,
    /// Those of earlier attempts, which the receipt repeats.
    pub earlier_failures: Vec<FabricFailure>,
    /// Whether some other router chose where the job runs. It then never explores, and is not in the predicted savings.
    pub is_already_routed: bool,
    /// Offers more fabrics for `cross_check`.
    pub outside_checker: Option<&'a dyn OutsideChecker>,
}

/// Runs a job to its end. It is an error only if the job was refused before any fabric saw it, and so gets no receipt.
pub(crate) fn execute(
    machine: &Arc<Machine>,
    job: PreparedJob,
    mut options: ExecuteOptions<'_>,
) -> Result<UnsignedJob, JobError> {
    let PreparedJob { terms, work, .. } = job;
    // No energy is spent on a job that could get no receipt.
    machine.journal.log.check_writable().map_err(log_error)?;
    if terms.measure {
        calibration::learn_baselines(&machine.activity, &machine.devices.admitted());
    }
    let mut execution = Execution::begin(machine, &terms.id, terms.cancel.clone());
    execution.failures = std::mem::take(&mut options.earlier_failures);
    let outcome = execution.check_not_cancelled().and_then(|()| match work {
        PreparedWork::Tensor(tensor) => compute(&mut execution, *tensor, &terms, &options),
        PreparedWork::Decode(mut decode) => {
            decode.sink = options.sink.take().filter(|_| !terms.cross_check);
            compute(&mut execution, *decode, &terms, &options)
        }
        PreparedWork::Unrunnable(work) => Err(work.error),
    });
    UnsignedJob::settle(execution, terms, outcome, &options)
}

/// Routes the job, runs it with failover, and cross-checks and measures it if it asks for that.
fn compute<C: Computation>(
    execution: &mut Execution<'_>,
    job: C,
    terms: &JobTerms,
    options: &ExecuteOptions<'_>,
) -> Result<Success, JobError> {
    let placement = first_placement(execution, &job, terms, options)?;
    execution.act_on(&placement.decision);

    // Each of a GPU's int8 products is checked as it is made.
    let is_counted = job.kind() != Probe::GemmI8 && execution.machine.config.cross_check_ppm > 0;
    let rules = RunRules { counted_as: is_counted.then(|| job.kind()), ..RunRules::of(terms) };
    let computed = job.run(execution, &rules, placement, Run::First);

    let (answer, verdict) = if terms.cross_check {
        cross_check::check_or_replace(execution, &job, terms, computed, options.outside_checker)?
    } else {
        (computed?, None)
    };

    // What was cut short is no whole run, and may hold nothing to compare.
    let is_whole = !execution.cancel.is_cancelled();
    let measured =
        (terms.measure && is_whole).then(|| measure::measure(execution, &terms.policy, job.workload(&answer)));
    let is_sampled = is_whole && verdict.is_none() && spot_check::is_drawn(execution)?;
    let sample = is_sampled.then(|| job.to_check(&answer));
    Ok(Success { finished: job.finish(answer), verdict, measured, sample })
}

fn first_placement(
    execution: &Execution<'_>,
    job: &impl Computation,
    terms: &JobTerms,
    options: &ExecuteOptions<'_>,
) -> Result<Placement, JobError> {
    let router = execution.router(&terms.policy);
    if let Some(decision) = &options.first_decision
        && !job.has_schedule()
        && let Some(placement) = router.follow(decision)
    {
        return Ok(placement);
    }
    let may_explore = !terms.measure && !options.is_already_routed;
    let context = if may_explore { first_context(&execution.machine.budget)? } else { Default::default() };
    job.route(&router, context, Run::First)
}
