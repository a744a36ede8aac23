//! Computes a result again on a second fabric. If the two differ, the reference decides.

use std::sync::Arc;

use joulemux_fabrics::FabricKind;
use joulemux_fabrics::conform::Probe;
use joulemux_scheduler::{Decision, Offer, Policy, RoutingContext, absolute_id};
use serde::{Deserialize, Serialize};

use super::dispatch::{Dispatch, Placement};
use super::journey::Journey;
use super::served::ServedModel;
use super::tensor;
use crate::JobError;
use crate::fleet::{Fault, Member, TensorOrder};
use crate::generation::{Divergence, Generation};
use crate::nodes::{Claimed, Demand};
use crate::tensors::TensorRef;
use crate::transcript::Transcript;

pub(super) const REFERENCE: &str = "reference";

/// A result, and the fabrics that made it.
pub(crate) struct Witness {
    pub(super) authors: Vec<Arc<Member>>,
    pub(super) claim: Claim,
}

pub(super) enum Claim {
    Tensor(TensorOrder, TensorRef),
    /// Checked as one prefill over its tokens, which costs far less than generating them did.
    Generation(Arc<ServedModel>, Box<Transcript>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Verdict {
    /// The second fabric.
    pub(super) fabric: String,
    /// Whether no difference was found at any point.
    pub(super) agreed: bool,
    pub(super) quarantined: Vec<String>,
    /// Where to compute the job again, if its result was the wrong one.
    #[serde(skip)]
    pub(super) redo_on: Option<String>,
}

impl Verdict {
    /// The reference has computed what `author` refused as an overflow, so `author` is wrong.
    pub(super) fn against(author: &Arc<Member>, dispatch: &Dispatch<'_>) -> Self {
        dispatch.fleet.tally.add_mismatch();
        dispatch.fleet.quarantine(author, Fault::against_reference(&dispatch.id, false));
        Self { fabric: REFERENCE.into(), agreed: false, quarantined: vec![author.id.clone()], redo_on: None }
    }

    /// The verdict on the fabrics that were caught before the job had a result, if any were.
    pub(super) fn on_caught(dispatch: &Dispatch<'_>) -> Option<Self> {
        let quarantined = Some(dispatch.caught.clone()).filter(|caught| !caught.is_empty())?;
        Some(Self { fabric: REFERENCE.into(), agreed: false, quarantined, redo_on: None })
    }

    pub(crate) fn made_on(self, node: &str) -> Self {
        let quarantined = self.quarantined.iter().map(|id| absolute_id(node, id)).collect();
        Self { fabric: absolute_id(node, &self.fabric), quarantined, ..self }
    }

    /// This verdict on a result that replaced the one that `earlier` was about.
    pub(super) fn after(self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        Self { agreed: false, quarantined: [earlier.quarantined, self.quarantined].concat(), ..self }
    }
}

fn pinned(id: &str) -> Policy {
    Policy { pin: Some(id.into()), max_slowdown_percent: 0, ..Policy::default() }
}

impl Witness {
    pub(super) fn kind(&self) -> Probe {
        match &self.claim {
            Claim::Tensor(order, _) => tensor::kind(order),
            Claim::Generation(..) => Probe::Decode,
        }
    }

    fn journey(served: &Arc<ServedModel>, transcript: &Transcript) -> Result<Journey, JobError> {
        Ok(Journey::new(Arc::clone(served), Generation::following(Arc::clone(&served.model), transcript)?))
    }

    /// Any fabric that had no part in the result, and that the job does not exclude.
    fn policy(&self, dispatch: &Dispatch<'_>) -> Policy {
        let Policy { exclude, node, .. } = dispatch.policy.clone();
        let exclude = self.authors.iter().map(|author| author.id.clone()).chain(exclude).collect();
        Policy { exclude, node, max_slowdown_percent: 0, ..Policy::default() }
    }

    /// The id of the cheapest fabric under `policy`, and the fabric if it is this node's.
    fn route(
        &self,
        dispatch: &mut Dispatch<'_>,
        policy: Policy,
        abroad: &[Offer],
        may_load: bool,
    ) -> Result<(Decision, Option<Arc<Member>>), JobError> {
        dispatch.under(policy, |dispatch| match &self.claim {
            Claim::Tensor(order, _) => {
                dispatch.decide_among(RoutingContext::default(), abroad, |member| tensor::offer(order, member))
            }
            Claim::Generation(served, transcript) => {
                let mut journey = Self::journey(served, transcript)?;
                journey.may_load = may_load;
                dispatch.decide_among(RoutingContext::default(), abroad, |member| journey.first_offer(dispatch, member))
            }
        })
    }

    /// The cheapest second fabric of this node; the reference if there is no other.
    pub(super) fn second_fabric(&self, dispatch: &mut Dispatch<'_>, may_load: bool) -> Result<Placement, JobError> {
        let policy = self.policy(dispatch);
        let (decision, member) = (self.route(dispatch, policy.clone(), &[], may_load))
            .or_else(|_| self.route(dispatch, Policy { pin: Some(REFERENCE.into()), ..policy }, &[], may_load))
            .map_err(|error| JobError { detail: format!("cross_check needs a second fabric, but {error}"), ..error })?;
        Ok(Placement { decision, member: member.expect("only this node made offers") })
    }

    /// The verdict of another node's fabric, if one is the cheapest and gives any.
    fn ask_abroad(&self, dispatch: &mut Dispatch<'_>, mut demand: Demand) -> Option<Verdict> {
        let (fleet, request_bytes) = (dispatch.fleet, dispatch.brief.as_ref()?.0.json.len() as u64);
        let claimed = match &self.claim {
            Claim::Tensor(_, digest) => Claimed::Tensor(*digest),
            Claim::Generation(_, transcript) => Claimed::Generation(transcript.clone()),
        };
        if let (Demand::Generation { prompt_tokens, steps, .. }, Claimed::Generation(made)) = (&mut demand, &claimed) {
            (*prompt_tokens, *steps) = (*prompt_tokens + made.output.tokens.len() as u32, 1);
        }
        let nodes = fleet.nodes.as_ref()?;
        let abroad = nodes.offers(&fleet.host.draw(), &demand, request_bytes, |_| None);
        let (decision, None) = self.route(dispatch, self.policy(dispatch), &abroad, true).ok()? else { return None };
        nodes.ask_second_opinion(dispatch, &decision.fabric, &demand, claimed)
    }

    /// Whether the fabric gets the same result. It is an error if it fails to get any.
    fn holds_on(&self, dispatch: &mut Dispatch<'_>, id: &str) -> Result<bool, JobError> {
        dispatch.under(pinned(id), |dispatch| match &self.claim {
            Claim::Tensor(order, digest) => match tensor::compute(order, dispatch, RoutingContext::default()) {
                Ok(computed) => Ok(TensorRef::of(&computed.tensor) == *digest),
                // The first fabric found no overflow.
                Err(error) if error.code == ErrorCode::NonFinite => Ok(false),
                Err(_) if dispatch.caught.iter().any(|caught| caught == id) => Ok(false),
                Err(error) => Err(error),
            },
            Claim::Generation(served, transcript) => {
                let mut journey = Self::journey(served, transcript)?;
                journey.travel(dispatch, RoutingContext::default())?;
                let outcome = journey.generation.lock().agrees();
                match outcome {
                    // The logits are the same, and the host makes the rest from them, so no device is to blame.
                    Err(divergence @ (Divergence::Ending | Divergence::Text)) => {
                        Err(JobError::new(ErrorCode::Internal, format!("the cross-check failed: {divergence}")))
                    }
                    outcome => Ok(outcome.is_ok()),
                }
            }
        })
    }

    /// Checks the result on `second`, and quarantines whichever fabric the reference shows to be wrong.
    pub(super) fn check_on(
        &self,
        dispatch: &mut Dispatch<'_>,
        second: &Arc<Member>,
        job: (&str, u64),
        is_answered: bool,
    ) -> Result<Verdict, JobError> {
        let (job_id, started_us) = job;
        let agreed = self.holds_on(dispatch, &second.id)?;
        let mut verdict = Verdict { fabric: second.id.clone(), agreed, quarantined: Vec::new(), redo_on: None };
        if agreed {
            self.authors.iter().chain([second]).for_each(|member| member.vouch_until(started_us));
            return Ok(verdict);
        }
        if !dispatch.caught.contains(&second.id) {
            dispatch.fleet.tally.add_mismatch();
        }
        let is_reference = |member: &Arc<Member>| member.kind == FabricKind::Reference;
        // Another node's result has no author here.
        let is_definition = !self.authors.is_empty() && self.authors.iter().all(is_reference);
        let stands = is_definition || (!is_reference(second) && self.holds_on(dispatch, REFERENCE)?);
        // Any of several authors may have spoiled the rows that the others went on from.
        let wrong = if stands { std::slice::from_ref(second) } else { &self.authors };
        for member in wrong.iter().filter(|member| !is_reference(member)) {
            dispatch.fleet.quarantine(member, Fault::against_reference(job_id, is_answered && !stands));
            verdict.quarantined.push(member.id.clone());
        }
        verdict.redo_on = (!stands).then(|| second.id.clone());
        Ok(verdict)
    }
}

/// Checks a job's result before it is answered.
pub(super) fn check(dispatch: &mut Dispatch<'_>, witness: &Witness, demand: Demand) -> Result<Verdict, JobError> {
    let (id, started_us) = (dispatch.id.clone(), dispatch.started_us);
    match (witness.ask_abroad(dispatch, demand), dispatch.admitted(REFERENCE)) {
        (Some(verdict), _) if verdict.agreed => {
            witness.authors.iter().for_each(|author| author.vouch_until(started_us));
            return Ok(verdict);
        }
        // Each node's own reference decides over its own fabrics.
        (Some(theirs), Some(reference)) => {
            let own = witness.check_on(dispatch, &reference, (&id, started_us), false)?;
            return Ok(Verdict { fabric: theirs.fabric.clone(), ..own }.after(Some(theirs)));
        }
        _ => {}
    }
    // A second fabric that fails is out of the running, so this ends.
    loop {
        let second = witness.second_fabric(dispatch, true)?.member;
        match witness.check_on(dispatch, &second, (&id, started_us), false) {
            Err(_) if dispatch.has_failed(&second) => {}
            verdict => return verdict,
        }
    }
}
