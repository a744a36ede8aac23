//! Computes a result again on a second fabric. If the two differ, the reference decides.

use std::sync::Arc;

use joulemux_fabrics::FabricKind;
use joulemux_fabrics::conform::Probe;
use joulemux_generation::{Divergence, Generation};
use joulemux_protocol::{CrossCheckVerdict, ErrorCode, JobError, TensorRef, TranscriptText};
use joulemux_scheduler::{Decision, Offer, Policy, RoutingContext};
use serde::{Deserialize, Serialize};

use super::computation::{Computation, RunRules};
use super::driver::DecodeDriver;
use super::execution::Execution;
use super::prepare::JobTerms;
use super::router::{Placement, Router};
use super::tensor;
use crate::JobCost;
use crate::device::{Device, SlicedTask};
use crate::health::{self, WrongResult};
use crate::models::ServedModel;

const REFERENCE: &str = "reference";
const CPU: &str = "cpu";

/// Fabrics beyond this engine that can check a result.
pub trait OutsideChecker {
    /// What they ask for computing it again.
    fn offers(&self, cost: &JobCost) -> Vec<Offer>;

    /// The verdict of the one with this id, if it gives any.
    fn check(&self, fabric: &str, cost: &JobCost, claimed: ClaimedResult) -> Option<CrossCheckVerdict>;
}

/// A result that is to be checked by an engine that has its request.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimedResult {
    /// The digest of a GEMM's or a softmax's.
    Tensor(TensorRef),
    /// A generation's.
    Generation(TranscriptText),
}

impl ClaimedResult {
    /// The subject of the job's receipt.
    pub(super) fn subject(&self) -> TensorRef {
        match self {
            Self::Tensor(digest) => *digest,
            Self::Generation(transcript) => TensorRef(transcript.sha256()),
        }
    }
}

/// A result, and the fabrics of this machine that made it.
pub(super) struct ResultToCheck {
    pub(super) authors: Vec<Arc<Device>>,
    pub(super) work: CheckWork,
}

pub(super) enum CheckWork {
    Tensor(SlicedTask, TensorRef),
    /// Checked as one prefill over its tokens, which costs far less than generating them did.
    Generation(Arc<ServedModel>, TranscriptText),
}

/// Which fabrics may check a generation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ModelLoad {
    Allowed,
    /// Only those that have its weights.
    Forbidden,
}

/// The job whose result is checked.
#[derive(Clone, Copy)]
pub(super) struct JobUnderCheck {
    pub(super) started_us: u64,
    /// Whether its caller already has the result.
    pub(super) is_answered: bool,
}

pub(super) struct CheckOutcome {
    pub(super) verdict: CrossCheckVerdict,
    /// Where to compute the job again, if its result was the wrong one.
    redo_on: Option<String>,
}

/// Cross-checks what a job computed before it is answered, and computes it again if that was wrong.
pub(super) fn check_or_replace<C: Computation>(
    execution: &mut Execution<'_>,
    job: &C,
    terms: &JobTerms,
    computed: Result<C::Answer, JobError>,
    outside: Option<&dyn OutsideChecker>,
) -> Result<(C::Answer, Option<CrossCheckVerdict>), JobError> {
    // The job's own pin gives way.
    let redo_on = |execution: &mut Execution<'_>, id: &str| {
        let context = RoutingContext { pin: Some(id.into()), after_failure: true, ..RoutingContext::default() };
        job.run_again(execution, &RunRules { pin: Some(id.into()), ..RunRules::of(terms) }, context)
    };
    let mut verdict = (!execution.found_wrong.is_empty()).then(|| against(execution.found_wrong.clone()));
    let mut answer = match (computed, execution.spent.last_used().cloned()) {
        (Ok(answer), _) => answer,
        // A flipped bit can look like an overflow. If the reference finds none, the fabric is wrong.
        (Err(error), Some(author)) if error.code.is_overflow() && author.id != REFERENCE => {
            let answer = redo_on(execution, REFERENCE)?;
            execution.machine.totals.add_mismatch();
            health::quarantine(execution.machine, &author, WrongResult::against_reference(&execution.job_id));
            return Ok((answer, Some(after(verdict, against(vec![author.id.clone()])))));
        }
        (Err(error), _) if error.code == ErrorCode::FabricUnavailable && verdict.is_some() => {
            let policy = &terms.policy;
            let is_excluded = policy.exclude.iter().any(|name| policy.names(name, CPU));
            if is_excluded || execution.router(policy).admitted(CPU).is_none() {
                return Ok((redo_on(execution, REFERENCE)?, verdict));
            }
            redo_on(execution, CPU)?
        }
        (Err(error), _) => return Err(error),
    };
    // Each difference quarantines a fabric, so this ends.
    while !execution.cancel.is_cancelled() {
        let outcome = job.to_check(&answer).check(execution, &terms.policy, job.cost(), outside)?;
        verdict = Some(after(verdict, outcome.verdict));
        let Some(sound) = outcome.redo_on else { break };
        answer = redo_on(execution, &sound)?;
        if sound == REFERENCE {
            break;
        }
    }
    Ok((answer, verdict))
}

/// The verdict on fabrics that were shown to be wrong with no second fabric.
fn against(quarantined: Vec<String>) -> CrossCheckVerdict {
    CrossCheckVerdict { fabric: REFERENCE.into(), agreed: false, quarantined }
}

/// The verdict on a result that replaced the one that `earlier` was about.
fn after(earlier: Option<CrossCheckVerdict>, latest: CrossCheckVerdict) -> CrossCheckVerdict {
    let Some(earlier) = earlier else { return latest };
    CrossCheckVerdict { agreed: false, quarantined: [earlier.quarantined, latest.quarantined].concat(), ..latest }
}

impl ResultToCheck {
    pub(super) fn kind(&self) -> Probe {
        match &self.work {
            CheckWork::Tensor(task, _) => tensor::kind(task),
            CheckWork::Generation(..) => Probe::Decode,
        }
    }

    /// Checks the result on the cheapest second fabric, here or outside.
    fn check(
        &self,
        execution: &mut Execution<'_>,
        job_policy: &Policy,
        cost: JobCost,
        outside: Option<&dyn OutsideChecker>,
    ) -> Result<CheckOutcome, JobError> {
        let job = JobUnderCheck { started_us: execution.started_us, is_answered: false };
        if let Some(theirs) = outside.and_then(|outside| self.ask_outside(execution, job_policy, cost, outside)) {
            if theirs.agreed {
                for author in &self.authors {
                    author.trust.confirm_until(job.started_us);
                }
                return Ok(CheckOutcome { verdict: theirs, redo_on: None });
            }
            // Each machine's own reference decides over its own fabrics.
            if let Some(reference) = execution.router(job_policy).admitted(REFERENCE) {
                let mut own = self.check_on(execution, &reference, job)?;
                own.verdict.fabric = theirs.fabric.clone();
                return Ok(CheckOutcome { verdict: after(Some(theirs), own.verdict), redo_on: own.redo_on });
            }
        }
        // A second fabric that fails is out of the running, so this ends.
        loop {
            let second = self.second_fabric(execution, job_policy, ModelLoad::Allowed)?.device;
            let outcome = self.check_on(execution, &second, job);
            if outcome.is_ok() || !execution.has_failed(&second) {
                return outcome;
            }
        }
    }

    /// The verdict of an outside fabric, if one is the cheapest and gives any.
    fn ask_outside(
        &self,
        execution: &Execution<'_>,
        job_policy: &Policy,
        mut cost: JobCost,
        outside: &dyn OutsideChecker,
    ) -> Option<CrossCheckVerdict> {
        let claimed = match &self.work {
            CheckWork::Tensor(_, digest) => ClaimedResult::Tensor(*digest),
            CheckWork::Generation(_, transcript) => {
                if let JobCost::Generation { prompt_tokens, steps, .. } = &mut cost {
                    *prompt_tokens += transcript.output.tokens.len() as u32;
                    *steps = 1;
                }
                ClaimedResult::Generation(transcript.clone())
            }
        };
        let policy = self.policy(job_policy);
        match self.route(&execution.router(&policy), &outside.offers(&cost), ModelLoad::Allowed) {
            Ok((decision, None)) => outside.check(&decision.fabric, &cost, claimed),
            _ => None,
        }
    }

    /// The cheapest second fabric of this machine; the reference if there is no other.
    pub(super) fn second_fabric(
        &self,
        execution: &Execution<'_>,
        job_policy: &Policy,
        load: ModelLoad,
    ) -> Result<Placement, JobError> {
        let mut policy = self.policy(job_policy);
        let mut decided = self.route(&execution.router(&policy), &[], load);
        if decided.is_err() {
            policy.pin = Some(REFERENCE.into());
            decided = self.route(&execution.router(&policy), &[], load);
        }
        let (decision, device) = decided
            .map_err(|error| JobError::new(error.code, format!("cross_check needs a second fabric, but {error}")))?;
        Ok(Placement { decision, device: device.expect("only this machine made offers") })
    }

    /// Any fabric that had no part in the result, and that the job does not exclude.
    fn policy(&self, job_policy: &Policy) -> Policy {
        let authors = self.authors.iter().map(|author| &author.id);
        let exclude = authors.chain(&job_policy.exclude).cloned().collect();
        Policy { exclude, node: job_policy.node.clone(), max_slowdown_percent: 0, ..Policy::default() }
    }

    fn route(
        &self,
        router: &Router<'_>,
        outside: &[Offer],
        load: ModelLoad,
    ) -> Result<(Decision, Option<Arc<Device>>), JobError> {
        let context = RoutingContext::default();
        match &self.work {
            CheckWork::Tensor(task, _) => router.decide(context, outside, &|device| tensor::offer(task, device)),
            CheckWork::Generation(served, transcript) => {
                let driver = recomputing(served, transcript)?;
                router.decide(context, outside, &|device| {
                    let offer = driver.pricing(router.failures).first_offer(device)?;
                    if load == ModelLoad::Forbidden && !device.has_model(served.weights.key) {
                        return Some(Offer::unusable(&device.id, "the model is not on it".into()));
                    }
                    Some(offer)
                })
            }
        }
    }

    /// Checks the result on `second`, and quarantines whichever fabric the reference shows to be wrong.
    pub(super) fn check_on(
        &self,
        execution: &mut Execution<'_>,
        second: &Arc<Device>,
        job: JobUnderCheck,
    ) -> Result<CheckOutcome, JobError> {
        let agreed = self.holds_on(execution, &second.id)?;
        let mut verdict = CrossCheckVerdict { fabric: second.id.clone(), agreed, quarantined: Vec::new() };
        if agreed {
            for device in self.authors.iter().chain([second]) {
                device.trust.confirm_until(job.started_us);
            }
            return Ok(CheckOutcome { verdict, redo_on: None });
        }
        if !execution.found_wrong.contains(&second.id) {
            execution.machine.totals.add_mismatch();
        }
        let is_reference = |device: &Arc<Device>| device.kind == FabricKind::Reference;
        // A result from outside has no author here.
        let is_definition = !self.authors.is_empty() && self.authors.iter().all(is_reference);
        let stands = is_definition || (!is_reference(second) && self.holds_on(execution, REFERENCE)?);
        // Any of several authors may have spoiled the rows that the others went on from.
        let wrong = if stands { std::slice::from_ref(second) } else { &self.authors };
        for device in wrong.iter().filter(|device| !is_reference(device)) {
            let was_answered = job.is_answered && !stands;
            let fault = WrongResult { was_answered, ..WrongResult::against_reference(&execution.job_id) };
            health::quarantine(execution.machine, device, fault);
            verdict.quarantined.push(device.id.clone());
        }
        Ok(CheckOutcome { verdict, redo_on: (!stands).then(|| second.id.clone()) })
    }

    /// Whether the fabric gets the same result. It is an error if it fails to get any.
    fn holds_on(&self, execution: &mut Execution<'_>, id: &str) -> Result<bool, JobError> {
        let policy = Policy { pin: Some(id.into()), max_slowdown_percent: 0, ..Policy::default() };
        let rules = RunRules::under(&policy);
        let router = execution.router(&policy);
        match &self.work {
            CheckWork::Tensor(task, digest) => {
                let placed = router.place(RoutingContext::default(), &|device| tensor::offer(task, device));
                match placed.and_then(|placement| tensor::run_with_failover(task, execution, &rules, placement, None)) {
                    Ok(answer) => Ok(answer.digest == *digest),
                    // The first fabric found no overflow.
                    Err(error) if error.code.is_overflow() => Ok(false),
                    Err(_) if execution.found_wrong.iter().any(|wrong| wrong == id) => Ok(false),
                    Err(error) => Err(error),
                }
            }
            CheckWork::Generation(served, transcript) => {
                let mut driver = recomputing(served, transcript)?;
                let placement = driver.pricing(router.failures).place_first(&router, RoutingContext::default())?;
                match driver.run_with_failover(execution, &rules, placement) {
                    Err(error) if error.code.is_overflow() => return Ok(false),
                    result => result?,
                }
                match driver.generation.lock().compare() {
                    // The logits are the same, and the host makes the rest from them, so no device is to blame.
                    Err(divergence @ (Divergence::Ending | Divergence::Text)) => {
                        Err(JobError::new(ErrorCode::Internal, format!("the cross-check failed: {divergence}")))
                    }
                    compared => Ok(compared.is_ok()),
                }
            }
        }
    }
}

fn recomputing(served: &Arc<ServedModel>, transcript: &TranscriptText) -> Result<DecodeDriver, JobError> {
    Ok(DecodeDriver::new(Arc::clone(served), Generation::recomputing(Arc::clone(&served.model), transcript)?))
}
