//! The receipt that is logged before a job is answered, however the job ended.

use std::collections::BTreeMap;

use joulemux_kernels::{Arithmetic, Tensor};
use joulemux_meter::now_us;
use joulemux_protocol::{
    BitIdentity, CrossCheckVerdict, Energy, ErrorCode, FinishReason, JobError, JobOutcome, JobResponse, JobResult,
    ModelIdentity, OutputForm, Receipt, ReceiptError, SOFTWARE, TensorInfo, TensorOutput, TensorRef, Timestamp, Timing,
    TranscriptText,
};
use joulemux_scheduler::{Decision, RULE_VERSION};
use sha2::{Digest, Sha256};

use super::cross_check::ResultToCheck;
use super::driver::StepPlacements;
use super::execution::Execution;
use super::measure::MeasuredEnergy;
use super::prepare::JobTerms;
use super::spot_check::SampledJob;
use super::{ExecuteOptions, SpotChecks};
use crate::activity::Activity;
use crate::machine::Machine;

/// A job that has its result, with what was done about it afterwards.
pub(super) struct Success {
    pub(super) finished: Finished,
    pub(super) verdict: Option<CrossCheckVerdict>,
    pub(super) measured: Option<MeasuredEnergy>,
    /// Present if the job is to be cross-checked later.
    pub(super) sample: Option<ResultToCheck>,
}

/// What a computation hands in.
pub(super) struct Finished {
    /// The one that did most of the work.
    pub(super) fabric: String,
    pub(super) route: Decision,
    pub(super) arithmetic: Arithmetic,
    pub(super) work: FinishedWork,
    pub(super) warnings: Vec<String>,
}

pub(super) enum FinishedWork {
    Tensor { inputs: BTreeMap<String, TensorInfo>, tensor: Tensor, digest: TensorRef, form: OutputForm },
    Generation { transcript: TranscriptText, model: ModelIdentity, placements: StepPlacements, schedule: Vec<String> },
}

/// A job that has ended, well or not. It has happened only once it is signed.
pub struct UnsignedJob {
    /// What will be signed. The response and the entry's id follow from it.
    pub receipt: Receipt,
    /// What the totals count, whatever names the receipt is given before it is signed.
    energy: Option<Energy>,
    result: Result<JobResult, JobError>,
    warnings: Vec<String>,
    tensor_to_store: Option<(Tensor, TensorRef)>,
    sample: Option<SampledJob>,
    /// Whether this machine's router was free to choose.
    is_routed_freely: bool,
    _busy: Activity,
}

impl UnsignedJob {
    /// Closes the job's accounts. One that was refused before any fabric saw it has no receipt.
    pub(super) fn settle(
        mut execution: Execution<'_>,
        terms: JobTerms,
        outcome: Result<Success, JobError>,
        options: &ExecuteOptions<'_>,
    ) -> Result<Self, JobError> {
        if let Err(error) = &outcome
            && error.code != ErrorCode::Cancelled
            && execution.spent.last_used().is_none()
        {
            return Err(error.clone());
        }
        let mut receipt = common_fields(&mut execution, terms);
        let _busy = execution.machine.activity.begin();
        let Success { finished, verdict, measured, sample } = match outcome {
            Ok(success) => success,
            Err(error) => {
                set_error(&mut receipt, &error);
                let result = Err(error);
                let warnings = Vec::new();
                return Ok(Self {
                    energy: receipt.energy.clone(),
                    receipt,
                    result,
                    warnings,
                    tensor_to_store: None,
                    sample: None,
                    is_routed_freely: false,
                    _busy,
                });
            }
        };

        let mut warnings = finished.warnings;
        if let Some(MeasuredEnergy { energy, warning }) = measured {
            receipt.energy = Some(energy);
            warnings.extend(warning);
        }
        let is_pinned = receipt.policy.pin.is_some() || finished.route.context.pin.is_some();
        receipt.arithmetic_version = finished.arithmetic.version();
        receipt.fabric = Some(finished.fabric);
        receipt.route = Some(finished.route);
        receipt.timing = Some(execution.spent.timing());
        receipt.bit_identity = Some(if verdict.is_some() { BitIdentity::CrossCheck } else { BitIdentity::Admission });
        receipt.cross_check = verdict;
        let tensor_to_store = match &finished.work {
            FinishedWork::Tensor { tensor, digest, form: OutputForm::Ref, .. } => Some((tensor.clone(), *digest)),
            _ => None,
        };
        let result = Ok(set_result(&mut receipt, finished.work));
        let sample = sample.map(|result| SampledJob {
            id: receipt.id.clone(),
            started_us: execution.started_us,
            policy: receipt.policy.clone(),
            result,
        });
        let is_routed_freely = !is_pinned && !options.is_already_routed;
        Ok(Self {
            energy: receipt.energy.clone(),
            receipt,
            result,
            warnings,
            tensor_to_store,
            sample,
            is_routed_freely,
            _busy,
        })
    }

    /// The response without its receipt, or the job's own error.
    pub fn response(&self) -> Result<JobResponse, JobError> {
        let response = JobResponse::new(&self.receipt, self.result.clone()?, self.warnings.clone());
        Ok(response.expect("a job with a result has run on a fabric"))
    }

    /// A result that the response only names. It must be stored before the job is signed.
    pub fn tensor_to_store(&self) -> Option<(&Tensor, TensorRef)> {
        self.tensor_to_store.as_ref().map(|(tensor, digest)| (tensor, *digest))
    }

    /// Discards the result. The receipt still bills what the job spent.
    pub fn fail(&mut self, error: JobError) {
        set_error(&mut self.receipt, &error);
        self.result = Err(error);
        self.tensor_to_store = None;
        self.sample = None;
        self.is_routed_freely = false;
    }
}

/// Returns once the receipt is durable.
pub(crate) fn sign(machine: &Machine, spot_checks: &SpotChecks, mut job: UnsignedJob) -> Result<JobResponse, JobError> {
    job.receipt.finished_at = Timestamp::from_us(now_us());
    let receipt = &job.receipt;
    let (subject_name, subject_sha256) = match &job.result {
        Ok(JobResult::Tensor(output)) => ("output.npy", output.info.digest.0),
        Ok(JobResult::Generation(transcript)) => ("transcript.json", transcript.sha256()),
        Err(_) => ("job-id", Sha256::digest(&receipt.id).into()),
    };
    let bundle = machine.journal.append(&receipt.entry_id(), subject_name, subject_sha256, receipt)?;

    machine.totals.add_job(receipt.op, receipt.status);
    if let Some(energy) = &job.energy {
        machine.totals.add_energy(receipt.op.into(), energy, 1);
        machine.budget.lock().unwrap().earn(energy.above_idle_uj);
    }
    if job.is_routed_freely
        && let Some(route) = &receipt.route
    {
        machine.totals.add_decision(route);
    }
    if let Some(sample) = job.sample.take() {
        spot_checks.submit(sample);
    }
    Ok(JobResponse { receipt: Some(bundle), ..job.response()? })
}

/// What a receipt says whether or not the job has a result.
fn common_fields(execution: &mut Execution<'_>, terms: JobTerms) -> Receipt {
    let energy = execution.settle();
    let route = execution.route.take().filter(|_| energy.is_some());
    Receipt {
        id: terms.id,
        status: JobOutcome::Succeeded,
        node: None,
        attempt: None,
        sent_by: None,
        op: terms.op,
        caller: terms.caller,
        nonce: terms.nonce,
        started_at: Timestamp::from_us(execution.started_us),
        finished_at: Timestamp::from_us(now_us()),
        software: SOFTWARE.into(),
        arithmetic_version: Arithmetic::CURRENT.version(),
        routing_rule_version: RULE_VERSION,
        policy: terms.policy,
        fabrics: execution.spent.identities(),
        failures: std::mem::take(&mut execution.failures),
        error: None,
        fabric: route.as_ref().map(|route| route.fabric.clone()),
        timing: route.as_ref().map(|_| execution.spent.timing()),
        route,
        energy,
        bit_identity: None,
        cross_check: None,
        inputs: None,
        output: None,
        model: None,
        prompt_tokens: None,
        cached_tokens: None,
        steps: None,
        reroutes: None,
        fabric_schedule: None,
    }
}

fn set_result(receipt: &mut Receipt, work: FinishedWork) -> JobResult {
    match work {
        FinishedWork::Tensor { inputs, tensor, digest, form } => {
            let output = TensorOutput::new(tensor, digest, form);
            receipt.inputs = Some(inputs);
            receipt.output = Some(output.info.clone());
            JobResult::Tensor(output)
        }
        FinishedWork::Generation { transcript, model, placements, schedule } => {
            if transcript.output.finish_reason == FinishReason::Cancelled {
                receipt.status = JobOutcome::Cancelled;
            }
            receipt.timing = receipt.timing.map(|timing| Timing { prefill_us: Some(placements.prefill_us), ..timing });
            receipt.model = Some(model);
            receipt.prompt_tokens = Some(transcript.prompt.len() as u32);
            receipt.cached_tokens = Some(placements.cached_tokens);
            receipt.steps = Some(placements.steps);
            receipt.reroutes = Some(placements.reroutes);
            receipt.fabric_schedule = Some(schedule);
            JobResult::Generation(transcript)
        }
    }
}

/// The error's detail stays out of the receipt, since it may quote the caller's data.
fn set_error(receipt: &mut Receipt, error: &JobError) {
    receipt.status = if error.code == ErrorCode::Cancelled { JobOutcome::Cancelled } else { JobOutcome::Failed };
    receipt.error = Some(ReceiptError { code: error.code });
    receipt.timing = receipt.timing.map(|timing| Timing { prefill_us: None, ..timing });
    receipt.bit_identity = None;
    receipt.cross_check = None;
    receipt.inputs = None;
    receipt.output = None;
    receipt.model = None;
    receipt.prompt_tokens = None;
    receipt.cached_tokens = None;
    receipt.steps = None;
    receipt.reroutes = None;
    receipt.fabric_schedule = None;
}
