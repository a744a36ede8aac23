//! What every kind of job does, and the order in which it is computed, checked and measured.

use std::sync::Arc;

use joulemux_fabrics::conform::Probe;
use joulemux_scheduler::RoutingContext;

use super::cross_check::{self, REFERENCE, Verdict, Witness};
use super::dispatch::Dispatch;
use super::measure::measure;
use super::response::Finished;
use crate::JobError;
use crate::calibration::Workload;
use crate::fleet::Member;
use crate::nodes::Demand;

const CPU: &str = "cpu";

pub(crate) trait Job {
    /// A result that has yet to be checked and put in the form that was asked for.
    type Answer;

    /// What it would need of another node.
    fn demand(&self) -> Demand;

    /// Runs the job from its start, and moves it when a fabric fails.
    fn compute(&self, dispatch: &mut Dispatch<'_>, situation: RoutingContext) -> Result<Self::Answer, JobError>;

    /// What another fabric needs in order to check the answer.
    fn witness(&self, answer: &Self::Answer) -> Witness;

    /// The fabric that did most of the work, and the job as work to repeat there.
    fn workload(&self, answer: &Self::Answer) -> (Arc<Member>, Workload);

    fn finish(self, answer: Self::Answer) -> Result<Finished, JobError>;
}

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) cross_check: bool,
    pub(crate) measure: bool,
    /// Whether it was drawn for a cross-check after it has been answered.
    pub(crate) is_sampled: bool,
    /// The kind of work that it counts as, if GPUs are checked on a schedule.
    pub(crate) counted_as: Option<Probe>,
}

impl Dispatch<'_> {
    pub(crate) fn execute<J: Job>(&mut self, job: J, options: Options) -> Result<Finished, JobError> {
        self.check_not_cancelled()?;
        // `measure` repeats the whole job on one fabric.
        self.must_stay = options.measure;
        let situation = self.first_situation(!options.measure)?;
        self.counted_as = options.counted_as;
        let computed = job.compute(self, situation);
        // What a cross-check computes is no result.
        self.counted_as = None;
        let (answer, check) = if options.cross_check { self.check(&job, computed)? } else { (computed?, None) };
        // What was cut short is no whole run, and may hold nothing to compare.
        let is_whole = !self.cancel.is_cancelled();
        let measured = (options.measure && is_whole).then(|| measure(self, job.workload(&answer)));
        let is_sampled = options.is_sampled || self.is_check_due;
        let sample = (is_sampled && is_whole && check.is_none()).then(|| job.witness(&answer));
        Ok(Finished { check, measured, sample, ..job.finish(answer)? })
    }

    /// Cross-checks an outcome, and replaces it if it is wrong.
    fn check<J: Job>(
        &mut self,
        job: &J,
        computed: Result<J::Answer, JobError>,
    ) -> Result<(J::Answer, Option<Verdict>), JobError> {
        let redo_on =
            |id: &str| RoutingContext { pin: Some(id.into()), after_failure: true, ..RoutingContext::default() };
        let mut check = Verdict::on_caught(self);
        let mut answer = match (computed, self.used.last().cloned()) {
            // A flipped bit can look like an overflow.
            (Err(error), Some(author)) if error.code == ErrorCode::NonFinite && author.id != REFERENCE => {
                let answer = job.compute(self, redo_on(REFERENCE))?;
                return Ok((answer, Some(Verdict::against(&author, self).after(check))));
            }
            // The job's pin gives way, as it does when a second fabric finds the fault.
            (Err(error), _) if error.code == ErrorCode::FabricUnavailable && check.is_some() => {
                let has_cpu = self.admitted(CPU).is_some()
                    && !self.policy.exclude.iter().any(|name| self.policy.names(name, CPU));
                if !has_cpu {
                    return Ok((job.compute(self, redo_on(REFERENCE))?, check));
                }
                job.compute(self, redo_on(CPU))?
            }
            (computed, _) => computed?,
        };
        // Each difference quarantines a fabric, so this ends.
        while !self.cancel.is_cancelled() {
            let verdict = cross_check::check(self, &job.witness(&answer), job.demand())?;
            let sound = verdict.redo_on.clone();
            check = Some(verdict.after(check));
            let Some(sound) = sound else { break };
            answer = job.compute(self, redo_on(&sound))?;
            if sound == REFERENCE {
                break;
            }
        }
        Ok((answer, check))
    }
}
