//! Cross-checks a sample of the jobs after they have been answered, on an account of their own.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use joulemux_scheduler::Policy;
use serde_json::json;

use super::cross_check::Witness;
use super::dispatch::Dispatch;
use super::random_bytes;
use crate::fleet::{Fleet, time_text};
use crate::statistics::CROSS_CHECK;
use crate::{Cancel, JobError};

/// A waiting check holds its job's operands. Beyond this many, samples are dropped.
const MOST_WAITING: usize = 4;
/// A higher rate cannot fit the allowance, so whoever sets one has chosen to go beyond it.
const MOST_BUDGETED_PPM: u32 = 10_000;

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
        let ((queue, samples), own) = (mpsc::sync_channel::<Sample>(MOST_WAITING), Arc::clone(fleet));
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
    let _busy = fleet.activity();
    let mut dispatch = Dispatch::new(fleet, job_id.clone(), Policy { exclude, ..Policy::default() }, Cancel::default());
    let second = witness.second_fabric(&mut dispatch, false)?;
    if fleet.config.cross_check_ppm <= MOST_BUDGETED_PPM {
        let expected_uj = second.decision.prediction().map_or(u64::MAX, |cost| cost.energy_uj + cost.uncertainty_uj);
        dispatch.grant = fleet.allowance.lock().unwrap().ask_cross_check(expected_uj);
        if dispatch.grant.is_none() {
            return Ok(());
        }
    }
    let verdict = witness.check_on(&mut dispatch, &second.member, (&job_id, started_us), true);
    let Some(energy) = dispatch.settle() else { return Ok(()) };
    fleet.tally.add_energy(CROSS_CHECK, &energy, 1);
    let entry = json!({
        "job_id": job_id,
        "status": match &verdict { Ok(verdict) if verdict.agreed => "agreed", Ok(_) => "differed", Err(_) => "failed" },
        "fabric": second.member.id,
        "checked": witness.authors.iter().map(|author| &author.id).collect::<Vec<_>>(),
        "quarantined": verdict.map(|verdict| verdict.quarantined).unwrap_or_default(),
        "fabrics": dispatch.used.iter().map(|member| member.describe()).collect::<Vec<_>>(),
        "energy": energy,
        "started_at": time_text(dispatch.started_us),
    });
    fleet.record("cross_check", &job_id, entry).map(drop)
}
