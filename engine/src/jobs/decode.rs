//! A decode job.

use std::cell::Cell;
use std::sync::Arc;

use joulemux_fabrics::{FabricError, RunError, Sequences};
use joulemux_scheduler::{Decision, Situation};
use serde_json::json;

use super::cross_check::{Claim, Witness};
use super::dispatch::{Dispatch, Placement};
use super::job::Job;
use super::journey::Journey;
use super::request::DecodeTask;
use super::response::{Finished, Generated, Output};
use super::served::ServedModel;
use crate::calibration::Workload;
use crate::fleet::Member;
use crate::fleet::work::step_work;
use crate::generation::Generation;
use crate::transcript::Transcript;
use crate::{Cancel, JobError};

pub(crate) struct DecodeJob {
    task: DecodeTask,
    served: Arc<ServedModel>,
    /// Whose prefixes the job may use and add to, if any.
    caller: Option<String>,
    /// The generation of the first attempt. A later one starts again from the task.
    first: Cell<Option<Generation>>,
    warnings: Vec<String>,
}

pub(crate) struct Arrived {
    journey: Journey,
    route: Decision,
    transcript: Transcript,
}

impl DecodeJob {
    /// Tokenizes and checks the prompt.
    pub(crate) fn new(task: DecodeTask, served: Arc<ServedModel>, caller: &str) -> Result<Self, JobError> {
        let mut warnings = Vec::new();
        let first = Cell::new(Some(Generation::new(&task, Arc::clone(&served.model), &mut warnings)?));
        Ok(Self { caller: task.prefix_cache.then(|| caller.into()), task, served, first, warnings })
    }

    fn journey(&self) -> Result<Journey, JobError> {
        let served = Arc::clone(&self.served);
        let Some(generation) = self.first.take() else {
            // Neither the schedule nor earlier rows are trusted after a fault.
            let again = Generation::new(&self.task.without_listener(), Arc::clone(&served.model), &mut Vec::new())?;
            return Ok(Journey::new(served, again));
        };
        let prefixes =
            self.caller.as_ref().map(|caller| served.matching_prefixes(caller, generation.reusable_tokens()));
        let mut journey = Journey::new(served, generation);
        (journey.schedule, journey.prefixes) = (self.task.schedule.clone(), prefixes.unwrap_or_default());
        journey.is_open_ended = self.task.fit_context;
        Ok(journey)
    }
}

impl Job for DecodeJob {
    type Answer = Arrived;

    fn op(&self) -> &'static str {
        "decode"
    }

    fn route(&self, dispatch: &Dispatch<'_>, situation: Situation) -> Result<Placement, JobError> {
        self.journey()?.route(dispatch, situation)
    }

    fn compute(&self, dispatch: &mut Dispatch<'_>, situation: Situation) -> Result<Arrived, JobError> {
        let mut journey = self.journey()?;
        let route = journey.travel(dispatch, situation.clone())?;
        if dispatch.accept_from(&journey.authors) {
            let transcript = journey.generation.lock().transcript()?;
            return Ok(Arrived { journey, route, transcript });
        }
        if self.task.listener.is_some() {
            let detail = "a fabric was quarantined after some of this text was sent; discard the text and try again";
            return Err(JobError::new("unavailable", detail));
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
        self.caller.into_iter().for_each(|caller| journey.keep_prefix(caller));
        let mut claims = json!(journey.itinerary);
        claims["model"] = json!({"name": self.served.name, "sha256": self.served.model.digests()});
        claims["prompt_tokens"] = transcript.prompt.len().into();
        claims["fabric_schedule"] = journey.schedule.clone().into();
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
