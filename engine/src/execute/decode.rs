//! A decode job.

use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::Offset;
use joulemux_fabrics::conform::Probe;
use joulemux_fabrics::{FabricError, RunError, Sequences};
use joulemux_generation::{Generation, GenerationSpec, set_date_if_absent};
use joulemux_protocol::{DecodeTask, ErrorCode, JobError, TranscriptText};
use joulemux_scheduler::{Decision, RoutingContext};

use super::computation::{Computation, Run, RunRules};
use super::cross_check::{CheckWork, ResultToCheck};
use super::driver::DecodeDriver;
use super::execution::Execution;
use super::receipt::{Finished, FinishedWork};
use super::router::{Placement, Router};
use crate::device::Device;
use crate::models::{PrefixOwner, ServedModel};
use crate::work::{expected_steps, step_work};
use crate::workload::Workload;
use crate::{Cancel, Job, JobCost, TokenSink, random_bytes};

pub(super) struct DecodeJob {
    pub(super) served: Arc<ServedModel>,
    pub(super) spec: GenerationSpec,
    pub(super) sink: Option<TokenSink>,
    schedule: Vec<String>,
    /// Whether its token limit is only what there is room for, and says nothing of its length.
    is_open_ended: bool,
    /// Whose prefixes the job may use and add to, if any.
    owner: Option<PrefixOwner>,
    cancel: Cancel,
    warnings: Vec<String>,
}

pub(super) struct DecodeAnswer {
    driver: DecodeDriver,
    route: Decision,
    transcript: TranscriptText,
}

impl DecodeJob {
    /// Tokenizes and checks the prompt.
    pub(super) fn new(job: &Job, task: &DecodeTask, served: &Arc<ServedModel>) -> Result<Self, JobError> {
        let mut dated = task.clone();
        set_date_if_absent(&mut dated.prompt, &Offset::UTC.to_datetime(Timestamp::now()).date().to_string());
        let mut warnings = Vec::new();
        Ok(Self {
            served: Arc::clone(served),
            spec: GenerationSpec::new(&dated, &served.model, &mut warnings)?,
            sink: None,
            schedule: dated.schedule,
            is_open_ended: task.fit_context,
            owner: task.prefix_cache.then(|| PrefixOwner { caller: job.caller.clone(), salt: dated.cache_salt }),
            cancel: job.cancel.clone(),
            warnings,
        })
    }

    pub(super) fn driver(&self, run: Run) -> DecodeDriver {
        let generation = Generation::new(Arc::clone(&self.served.model), self.spec.clone());
        let mut driver = DecodeDriver::new(Arc::clone(&self.served), generation);
        driver.cancel = self.cancel.clone();
        driver.is_open_ended = self.is_open_ended;
        if run == Run::First {
            driver.sink = self.sink.clone();
            driver.schedule = self.schedule.clone();
            if let Some(owner) = &self.owner {
                driver.prefixes = self.served.prefixes.matching(owner, self.spec.reusable_tokens());
            }
        }
        driver
    }
}

impl Computation for DecodeJob {
    type Answer = DecodeAnswer;

    fn kind(&self) -> Probe {
        Probe::Decode
    }

    fn cost(&self) -> JobCost {
        JobCost::Generation {
            name: self.served.weights.name.clone(),
            model: self.served.descriptor(),
            prompt_tokens: self.spec.prompt.len() as u32,
            steps: expected_steps(self.spec.max_tokens, self.is_open_ended),
        }
    }

    fn has_schedule(&self) -> bool {
        !self.schedule.is_empty()
    }

    fn route(&self, router: &Router<'_>, context: RoutingContext, run: Run) -> Result<Placement, JobError> {
        self.driver(run).pricing(router.failures).place_first(router, context)
    }

    fn run(
        &self,
        execution: &mut Execution<'_>,
        rules: &RunRules<'_>,
        first: Placement,
        run: Run,
    ) -> Result<DecodeAnswer, JobError> {
        let route = first.decision.clone();
        let mut driver = self.driver(run);
        driver.run_with_failover(execution, rules, first)?;
        if execution.accept_from(&driver.authors, rules.counted_as) {
            let transcript = TranscriptText::new(driver.generation.lock().transcript(random_bytes()?));
            return Ok(DecodeAnswer { driver, route, transcript });
        }
        if self.sink.is_some() {
            let detail = "a fabric was quarantined after some of this text was sent; discard the text and try again";
            return Err(JobError::new(ErrorCode::Unavailable, detail));
        }
        self.run_again(execution, rules, rules.context_after_failure(execution))
    }

    fn to_check(&self, answer: &DecodeAnswer) -> ResultToCheck {
        let work = CheckWork::Generation(Arc::clone(&self.served), answer.transcript.clone());
        ResultToCheck { authors: answer.driver.authors.clone(), work }
    }

    fn workload(&self, answer: &DecodeAnswer) -> (Arc<Device>, Workload) {
        let model = Arc::clone(&self.served.model);
        let spec = self.spec.clone();
        let work = step_work(self.served.shape(), spec.prompt.len() as u32, 1);
        let workload = Workload::new(work, move |_, resident| {
            let sequences = resident.ok_or(FabricError::Driver("the model is no longer on the fabric".into()))?;
            let model = Arc::clone(&model);
            let spec = spec.clone();
            Ok(Box::new(move || generate_alone(Generation::new(Arc::clone(&model), spec.clone()), sequences)))
        });
        (answer.driver.busiest(), Workload { model: Some(self.served.weights.key), ..workload })
    }

    fn finish(self, DecodeAnswer { mut driver, route, transcript }: DecodeAnswer) -> Finished {
        if let Some(owner) = self.owner {
            driver.keep_prefix(owner);
        }
        Finished {
            fabric: driver.busiest().id.clone(),
            route,
            arithmetic: self.served.model.plan().arithmetic(),
            work: FinishedWork::Generation {
                transcript,
                model: self.served.identity.clone(),
                placements: driver.placements,
                schedule: driver.schedule,
            },
            warnings: self.warnings,
        }
    }
}

fn generate_alone(mut generation: Generation, sequences: &mut Sequences) -> Result<(), RunError> {
    // A step that fails releases the slot itself.
    while generation.steps_left() > 0 {
        let rows = sequences.rows_to_run(generation.slot(), |held| generation.next_rows(held));
        generation.accept_logits(&rows, &sequences.step(&rows)?);
    }
    sequences.release(generation.slot());
    Ok(())
}
