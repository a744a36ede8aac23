//! What every kind of job does, and the order in which it is computed, checked and measured.

use std::sync::Arc;

use joulemux_scheduler::Situation;

use super::cross_check::{self, REFERENCE, Witness};
use super::dispatch::{Dispatch, Placement};
use super::measure::measure;
use super::response::Finished;
use crate::JobError;
use crate::calibration::Workload;
use crate::fleet::Member;

pub(crate) trait Job {
    /// A result that has yet to be checked and put in the form that was asked for.
    type Answer;

    fn op(&self) -> &'static str;

    /// Where the job would start.
    fn route(&self, dispatch: &Dispatch<'_>, situation: Situation) -> Result<Placement, JobError>;

    /// Runs the job from its start, and moves it when a fabric fails.
    fn compute(&self, dispatch: &mut Dispatch<'_>, situation: Situation) -> Result<Self::Answer, JobError>;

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
}

impl Dispatch<'_> {
    pub(crate) fn execute<J: Job>(&mut self, job: J, options: Options) -> Result<Finished, JobError> {
        self.check_not_cancelled()?;
        let situation = self.first_situation(!options.measure)?;
        let mut answer = job.compute(self, situation)?;
        let mut check = None;
        // Each difference quarantines a fabric, so this ends.
        while options.cross_check && !self.cancel.is_cancelled() {
            let verdict = cross_check::check(self, &job.witness(&answer))?;
            let redo_on = verdict.redo_on.clone();
            check = Some(verdict.after(check));
            let Some(sound) = redo_on else { break };
            let is_definition = sound == REFERENCE;
            answer = job.compute(self, Situation { pin: Some(sound), after_failure: true, ..Situation::default() })?;
            if is_definition {
                break;
            }
        }
        let measured = match options.measure && !self.cancel.is_cancelled() {
            true => Some(measure(self, job.workload(&answer))?),
            false => None,
        };
        let sample = (options.is_sampled && check.is_none()).then(|| job.witness(&answer));
        Ok(Finished { check, measured, sample, ..job.finish(answer)? })
    }
}
