//! Cross-checks on an account of their own: a sample of the jobs that have been answered, and other nodes' results.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use joulemux_scheduler::Policy;
use serde_json::{Value, json};

use super::cross_check::{Claim, Verdict, Witness};
use super::dispatch::Dispatch;
use super::random_bytes;
use super::request::Task;
use super::tensor::TensorJob;
use crate::fleet::{Fleet, Member, time_text};
use crate::nodes::Claimed;
use crate::statistics::CROSS_CHECK;
use crate::{Cancel, Engine, JobError, Request};

/// A waiting check holds its job's operands. Beyond this many, samples are dropped.
const MAX_WAITING: usize = 4;
/// A higher rate cannot fit the allowance, so whoever sets one has chosen to go beyond it.
const MAX_BUDGETED_PPM: u32 = 10_000;
/// A GPU that is earning trust has few checks in all, and the allowance may be empty, so short ones go beyond it.
const LONGEST_UNBUDGETED_US: u64 = 200_000;

pub(super) struct Sample {
    pub(super) job_id: String,
    pub(super) started_us: u64,
    pub(super) exclude: Vec<String>,
    pub(super) witness: Witness,
}

pub(crate) struct SpotChecks {
    rate_ppm: u32,
    queue: Option<SyncSender<Sample>>,
    thread: Option<JoinHandle<()>>,
}

impl SpotChecks {
    pub(crate) fn start(fleet: &Arc<Fleet>) -> Self {
        let ((queue, samples), own) = (mpsc::sync_channel::<Sample>(MAX_WAITING), Arc::clone(fleet));
        let thread = std::thread::Builder::new().name("jmx-check".into()).spawn(move || {
            // A sample that has no second fabric, or that the allowance cannot pay for, is skipped.
            samples.into_iter().for_each(|sample| drop(check(&own, sample)));
        });
        let thread = Some(thread.expect("the system has room for one more thread"));
        Self { rate_ppm: fleet.config.cross_check_ppm, queue: Some(queue), thread }
    }

    pub(crate) fn draw(&self) -> Result<bool, JobError> {
        Ok(u32::from_le_bytes(random_bytes()?) % 1_000_000 < self.rate_ppm)
    }

    pub(super) fn submit(&self, sample: Sample) {
        self.queue.iter().zip([sample]).for_each(|(queue, sample)| drop(queue.try_send(sample)));
    }

    /// Waits for the checks that have been drawn.
    pub(crate) fn stop(&mut self) {
        self.queue = None;
        // A panic was printed when it happened.
        self.thread.take().map(JoinHandle::join);
    }
}

fn check(fleet: &Arc<Fleet>, Sample { job_id, started_us, exclude, witness }: Sample) -> Result<(), JobError> {
    let (_busy, policy) = (fleet.activity(), Policy { exclude, node: fleet.config.node.clone(), ..Policy::default() });
    let mut dispatch = Dispatch::new(fleet, job_id, policy, Cancel::default());
    let second = witness.second_fabric(&mut dispatch, false)?;
    let is_short = second.decision.prediction().is_some_and(|cost| cost.duration_us <= LONGEST_UNBUDGETED_US);
    let is_early = witness.authors.iter().any(|author| author.is_earning_trust(witness.kind()));
    if fleet.config.cross_check_ppm <= MAX_BUDGETED_PPM && !(is_early && is_short) {
        let expected_uj = second.decision.prediction().map_or(u64::MAX, |cost| cost.energy_uj + cost.uncertainty_uj);
        dispatch.grant = fleet.allowance.lock().unwrap().ask_cross_check(expected_uj);
        if dispatch.grant.is_none() {
            return Ok(());
        }
    }
    check_and_log(&mut dispatch, &witness, &second.member, started_us, json!({})).map(drop)
}

/// Checks another node's result on the fabric that the request is pinned to.
pub(crate) fn check_for_peer(
    engine: &Engine,
    request: Request,
    claimed: &Claimed,
    sent_by: Option<&str>,
) -> Result<Verdict, JobError> {
    let Request { id, task, policy, caller, cancel, .. } = request;
    engine.log().check_writable()?;
    let (_busy, mut dispatch) = (engine.fleet.activity(), Dispatch::new(&engine.fleet, id, policy, cancel.clone()));
    let claim = match (task, claimed) {
        (Task::Tensor(task), Claimed::Tensor(digest)) => {
            Claim::Tensor(TensorJob::new(task, &engine.store, &caller, cancel)?.order_to_check(), *digest)
        }
        (Task::Decode(task), Claimed::Generation(made)) => Claim::Generation(engine.model(&task.model)?, made.clone()),
        _ => return Err(JobError::invalid("the result is not of this kind of job")),
    };
    let second = dispatch.policy.pin.as_ref().and_then(|pin| dispatch.admitted(pin));
    let second = second.ok_or_else(|| JobError::new(ErrorCode::FabricUnavailable, "the fabric is no longer admitted"))?;
    let started_us = dispatch.started_us;
    let entry = json!({"caller": caller, "sent_by": sent_by, "claimed": claimed.subject()});
    check_and_log(&mut dispatch, &Witness { authors: Vec::new(), claim }, &second, started_us, entry)
}

fn check_and_log(
    dispatch: &mut Dispatch<'_>,
    witness: &Witness,
    second: &Arc<Member>,
    job_started_us: u64,
    more_claims: Value,
) -> Result<Verdict, JobError> {
    let (fleet, job_id) = (dispatch.fleet, dispatch.id.clone());
    let verdict = witness.check_on(dispatch, second, (&job_id, job_started_us), true);
    let Some(energy) = dispatch.settle() else { return verdict };
    fleet.tally.add_energy(CROSS_CHECK, &energy, 1);
    let mut entry = json!({
        "job_id": job_id,
        "status": match &verdict { Ok(verdict) if verdict.agreed => "agreed", Ok(_) => "differed", Err(_) => "failed" },
        "fabric": second.id,
        "checked": witness.authors.iter().map(|author| &author.id).collect::<Vec<_>>(),
        "quarantined": verdict.as_ref().map_or(&[][..], |verdict| &verdict.quarantined),
        "fabrics": dispatch.used.iter().map(|member| member.describe()).collect::<Vec<_>>(),
        "energy": energy,
        "started_at": time_text(dispatch.started_us),
    });
    more_claims.as_object().into_iter().flatten().for_each(|(name, value)| entry[name] = value.clone());
    fleet.record("cross_check", &job_id, entry).and(verdict)
}
