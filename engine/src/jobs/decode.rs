//! A decode job.

use std::cell::RefCell;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::Offset;
use joulemux_fabrics::{FabricError, RunError, Sequences};
use joulemux_scheduler::{Decision, Offer, RoutingContext};
use serde_json::json;

use super::cross_check::{Claim, Witness};
use super::dispatch::Dispatch;
use super::job::Job;
use super::journey::Journey;
use super::request::DecodeTask;
use super::response::{Finished, Generated, Output};
use super::served::{CacheOwner, ServedModel};
use crate::calibration::Workload;
use crate::fleet::Member;
use crate::fleet::work::step_work;
use crate::generation::Generation;
use crate::nodes::{Demand, ModelCard};
use crate::transcript::Transcript;
use crate::{Cancel, JobError};

pub(crate) struct DecodeJob {
    task: DecodeTask,
    served: Arc<ServedModel>,
    /// Whose prefixes the job may use and add to, if any.
    owner: Option<CacheOwner>,
    /// The first way over the fabrics, until it is taken. A later one starts again from the task.
    first: RefCell<Option<Journey>>,
    prompt_tokens: u32,
    warnings: Vec<String>,
}

pub(crate) struct Arrived {
    journey: Journey,
    route: Decision,
    transcript: Transcript,
}

impl DecodeJob {
    /// Tokenizes and checks the prompt.
    pub(crate) fn new(mut task: DecodeTask, served: Arc<ServedModel>, caller: &str) -> Result<Self, JobError> {
        // A job that starts again after midnight must have the same prompt.
        task.prompt.set_date_if_absent(&Offset::UTC.to_datetime(Timestamp::now()).date().to_string());
        let mut warnings = Vec::new();
        let generation = Generation::new(&task, Arc::clone(&served.model), &mut warnings)?;
        let owner = task.prefix_cache.then(|| CacheOwner { caller: caller.into(), salt: task.cache_salt.clone() });
        let prefixes = owner.as_ref().map(|owner| served.matching_prefixes(owner, generation.reusable_tokens()));
        let prompt_tokens = generation.len();
        let mut journey = Journey::new(Arc::clone(&served), generation);
        (journey.schedule, journey.prefixes) = (task.schedule.clone(), prefixes.unwrap_or_default());
        journey.is_open_ended = task.fit_context;
        Ok(Self { owner, task, served, first: RefCell::new(Some(journey)), prompt_tokens, warnings })
    }

    pub(super) fn offer(&self, dispatch: &Dispatch<'_>, member: &Member) -> Option<Offer> {
        self.first.borrow().as_ref()?.first_offer(dispatch, member)
    }

    pub(super) fn route_schedule(&self, dispatch: &Dispatch<'_>) -> Result<Decision, JobError> {
        Ok(self.first.borrow().as_ref().expect("it has not begun").route_schedule(dispatch)?.decision)
    }

    fn journey(&self) -> Result<Journey, JobError> {
        if let Some(first) = self.first.take() {
            return Ok(first);
        }
        // Neither the schedule nor earlier rows are trusted after a fault.
        let again = Generation::new(&self.task.without_listener(), Arc::clone(&self.served.model), &mut Vec::new())?;
        Ok(Journey::new(Arc::clone(&self.served), again))
    }
}

impl Job for DecodeJob {
    type Answer = Arrived;

    fn demand(&self) -> Demand {
        let (name, model) = (self.served.name.clone(), ModelCard::of(&self.served));
        Demand::Generation { name, model, prompt_tokens: self.prompt_tokens, steps: self.task.expected_steps() }
    }

    fn compute(&self, dispatch: &mut Dispatch<'_>, situation: RoutingContext) -> Result<Arrived, JobError> {
        let mut journey = self.journey()?;
        let route = journey.travel(dispatch, situation.clone())?;
        if dispatch.accept_from(&journey.authors) {
            let transcript = journey.generation.lock().transcript()?;
            return Ok(Arrived { journey, route, transcript });
        }
        if self.task.listener.is_some() {
            let detail = "a fabric was quarantined after some of this text was sent; discard the text and try again";
            return Err(JobError::new(ErrorCode::Unavailable, detail));
        }
        self.compute(dispatch, dispatch.later_situation(&situation, true))
    }

    fn witness(&self, answer: &Arrived) -> Witness {
        let claim = Claim::Generation(Arc::clone(&self.served), Box::new(answer.transcript.clone()));
        Witness { authors: answer.journey.authors.clone(), claim }
    }

    fn workload(&self, answer: &Arrived) -> (Arc<Member>, Workload) {
        // A repeat that was cut short would count as a whole run.
        let task = DecodeTask { cancel: Cancel::default(), ..self.task.without_listener() };
        let model = Arc::clone(&self.served.model);
        let work = step_work(self.served.shape(), answer.transcript.prompt.len() as u32, 1);
        let workload = Workload::new(work, move |_, resident| {
            let sequences = resident.ok_or(FabricError::Driver("the model is no longer on the fabric".into()))?;
            let (task, model) = (task.clone(), Arc::clone(&model));
            Ok(Box::new(move || {
                let generation = Generation::new(&task, Arc::clone(&model), &mut Vec::new());
                generate(generation.expect("the job has run once"), sequences)
            }))
        });
        (answer.journey.busiest(), Workload { model: Some(self.served.name.clone()), ..workload })
    }

    fn finish(self, Arrived { mut journey, route, transcript }: Arrived) -> Result<Finished, JobError> {
        self.owner.into_iter().for_each(|owner| journey.keep_prefix(owner));
        let claims = json!({
            "model": {"name": self.served.signed_name, "sha256": self.served.model.digests()},
            "prompt_tokens": transcript.prompt.len(),
            "fabric_schedule": journey.schedule,
        });
        let (fabric, was_cancelled) = (journey.busiest().id.clone(), journey.generation.lock().was_cancelled());
        let output = Output::Generated(Generated::new(transcript, journey.itinerary));
        Ok(Finished { was_cancelled, ..Finished::new(fabric, route, output, claims, self.warnings) })
    }
}

/// Runs a whole generation alone.
fn generate(mut generation: Generation, sequences: &mut Sequences) -> Result<(), RunError> {
    // A step that fails releases the slot itself.
    while generation.steps_left() > 0 {
        let rows = generation.next_rows(sequences);
        generation.take(&rows, &sequences.step(&rows)?);
    }
    sequences.release(generation.slot);
    Ok(())
}
