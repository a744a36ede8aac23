//! Cross-checks on an account of their own: a sample of the jobs that have been answered, and results from outside.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use joulemux_protocol::{
    CrossCheckEntry, CrossCheckStatus, CrossCheckVerdict, EnergyUse, ErrorCode, JobError, Timestamp,
};
use joulemux_scheduler::Policy;
use joulemux_util::spawn_named;

use super::cross_check::{CheckWork, JobUnderCheck, ModelLoad, ResultToCheck};
use super::execution::Execution;
use super::prepare::PreparedWork;
use super::{ClaimedResult, PreparedJob};
use crate::device::Device;
use crate::machine::Machine;
use crate::{Cancel, log_error, random_bytes};

/// A waiting check holds its job's operands. Beyond this many, samples are dropped.
const MAX_WAITING: usize = 4;
/// A higher rate cannot fit the budget, so whoever sets one has chosen to go beyond it.
const MAX_BUDGETED_PPM: u32 = 10_000;
/// A GPU that is earning trust has few checks in all, and the budget may be empty, so short ones go beyond it.
const MAX_UNBUDGETED_US: u64 = 200_000;

/// An answered job that is to be checked.
pub(super) struct SampledJob {
    pub(super) id: String,
    pub(super) started_us: u64,
    pub(super) policy: Policy,
    pub(super) result: ResultToCheck,
}

/// The thread that checks them.
pub(crate) struct SpotChecks {
    queue: Option<SyncSender<SampledJob>>,
    thread: Option<JoinHandle<()>>,
}

impl SpotChecks {
    pub(crate) fn start(machine: Arc<Machine>) -> Self {
        let (queue, samples) = mpsc::sync_channel(MAX_WAITING);
        let thread = spawn_named("check", move || {
            for sample in samples {
                // A sample that has no second fabric is skipped.
                _ = check_sample(&machine, sample);
            }
        });
        Self { queue: Some(queue), thread: Some(thread.expect("the system has room for one more thread")) }
    }

    pub(super) fn submit(&self, sample: SampledJob) {
        if let Some(queue) = &self.queue {
            _ = queue.try_send(sample);
        }
    }

    /// Waits for the checks that have been drawn.
    pub(crate) fn stop(&mut self) {
        self.queue = None;
        if let Some(thread) = self.thread.take() {
            // A panic was printed when it happened.
            _ = thread.join();
        }
    }
}

/// Whether a job is to be checked after it has been answered.
pub(super) fn is_drawn(execution: &Execution<'_>) -> Result<bool, JobError> {
    let draw = u32::from_le_bytes(random_bytes()?) % 1_000_000;
    Ok(execution.is_check_due || draw < execution.machine.config.cross_check_ppm)
}

fn check_sample(machine: &Arc<Machine>, sample: SampledJob) -> Result<(), JobError> {
    let SampledJob { id, started_us, policy, result } = sample;
    let mut execution = Execution::begin(machine, &id, Cancel::default());
    let second = result.second_fabric(&execution, &policy, ModelLoad::Forbidden)?;
    let prediction = second.decision.prediction();
    let is_short = prediction.is_some_and(|cost| cost.duration_us <= MAX_UNBUDGETED_US);
    let is_early = result.authors.iter().any(|author| author.trust.is_being_earned(result.kind()));
    if machine.config.cross_check_ppm <= MAX_BUDGETED_PPM && !(is_early && is_short) {
        let expected_uj = prediction.map_or(u64::MAX, |cost| cost.energy_uj + cost.uncertainty_uj);
        execution.spent.grant = machine.budget.lock().unwrap().ask_cross_check(expected_uj);
        if execution.spent.grant.is_none() {
            return Ok(());
        }
    }
    check_and_log(execution, &result, &second.device, started_us, &|_| ())?;
    Ok(())
}

/// Checks a result that was made elsewhere, on the fabric that the job is pinned to.
pub(crate) fn check_outside_result(
    machine: &Arc<Machine>,
    job: PreparedJob,
    claimed: &ClaimedResult,
    amend: &dyn Fn(&mut CrossCheckEntry),
) -> Result<CrossCheckVerdict, JobError> {
    machine.journal.log.check_writable().map_err(log_error)?;
    let work = match (job.work, claimed) {
        (PreparedWork::Tensor(job), ClaimedResult::Tensor(digest)) => CheckWork::Tensor(job.task_to_check(), *digest),
        (PreparedWork::Decode(job), ClaimedResult::Generation(made)) => CheckWork::Generation(job.served, made.clone()),
        (PreparedWork::Unrunnable(work), _) => return Err(work.error),
        _ => return Err(JobError::invalid("the result is not of this kind of job")),
    };
    let terms = job.terms;
    let execution = Execution::begin(machine, &terms.id, terms.cancel);
    let second = terms.policy.pin.as_ref().and_then(|pin| execution.router(&terms.policy).admitted(pin));
    let second =
        second.ok_or_else(|| JobError::new(ErrorCode::FabricUnavailable, "the fabric is no longer admitted"))?;
    // No receipt of this log covers the result, so the entry says whose it is.
    let name_result = |entry: &mut CrossCheckEntry| {
        entry.caller = Some(terms.caller.clone());
        entry.claimed = Some(claimed.subject());
        amend(entry);
    };
    let started_us = execution.started_us;
    check_and_log(execution, &ResultToCheck { authors: Vec::new(), work }, &second, started_us, &name_result)
}

fn check_and_log(
    mut execution: Execution<'_>,
    result: &ResultToCheck,
    second: &Arc<Device>,
    job_started_us: u64,
    amend: &dyn Fn(&mut CrossCheckEntry),
) -> Result<CrossCheckVerdict, JobError> {
    let job = JobUnderCheck { started_us: job_started_us, is_answered: true };
    let verdict = result.check_on(&mut execution, second, job).map(|outcome| outcome.verdict);
    let Some(energy) = execution.settle() else { return verdict };
    execution.machine.totals.add_energy(EnergyUse::CrossCheck, &energy, 1);
    execution.machine.journal.record(&execution.job_id, |header| {
        let mut entry = CrossCheckEntry {
            header,
            job_id: execution.job_id.clone(),
            status: match &verdict {
                Ok(verdict) if verdict.agreed => CrossCheckStatus::Agreed,
                Ok(_) => CrossCheckStatus::Differed,
                Err(_) => CrossCheckStatus::Failed,
            },
            fabric: second.id.clone(),
            checked: result.authors.iter().map(|author| author.id.clone()).collect(),
            quarantined: verdict.as_ref().map_or(Vec::new(), |verdict| verdict.quarantined.clone()),
            fabrics: execution.spent.identities(),
            energy,
            started_at: Timestamp::from_us(execution.started_us),
            sent_by: None,
            caller: None,
            claimed: None,
        };
        amend(&mut entry);
        entry
    })?;
    verdict
}
