//! What every kind of job does.

use std::sync::Arc;

use joulemux_fabrics::conform::Probe;
use joulemux_protocol::JobError;
use joulemux_scheduler::{Policy, RoutingContext};

use super::cross_check::ResultToCheck;
use super::execution::Execution;
use super::prepare::JobTerms;
use super::receipt::Finished;
use super::router::{Placement, Router};
use crate::JobCost;
use crate::device::Device;
use crate::workload::Workload;

pub(super) trait Computation: Sized {
    /// A result that has yet to be checked and put in the form that was asked for.
    type Answer;

    /// The kernels that it uses.
    fn kind(&self) -> Probe;

    fn cost(&self) -> JobCost;

    /// Whether the job names the fabric of each step itself.
    fn has_schedule(&self) -> bool {
        false
    }

    /// Where it would start.
    fn route(&self, router: &Router<'_>, context: RoutingContext, run: Run) -> Result<Placement, JobError>;

    /// Runs the job from its start, and moves it when a fabric fails.
    fn run(
        &self,
        execution: &mut Execution<'_>,
        rules: &RunRules<'_>,
        first: Placement,
        run: Run,
    ) -> Result<Self::Answer, JobError>;

    /// What another fabric needs in order to check the answer.
    fn to_check(&self, answer: &Self::Answer) -> ResultToCheck;

    /// The fabric that did most of the work, and the job as work to repeat there.
    fn workload(&self, answer: &Self::Answer) -> (Arc<Device>, Workload);

    fn finish(self, answer: Self::Answer) -> Finished;

    /// Routes and runs the job once more, because an earlier result cannot be trusted.
    fn run_again(
        &self,
        execution: &mut Execution<'_>,
        rules: &RunRules<'_>,
        context: RoutingContext,
    ) -> Result<Self::Answer, JobError> {
        let placement = self.route(&execution.router(rules.policy), context, Run::AfterFault)?;
        self.run(execution, rules, placement, Run::AfterFault)
    }
}

/// Which of a job's runs this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Run {
    First,
    /// Neither the schedule nor earlier KV rows are trusted, and no token is streamed.
    AfterFault,
}

/// What binds the decisions of one run.
pub(super) struct RunRules<'a> {
    pub(super) policy: &'a Policy,
    /// Takes the place of the policy's pin.
    pub(super) pin: Option<String>,
    /// The kind of work that the result counts as, in its fabrics' schedules of checks.
    pub(super) counted_as: Option<Probe>,
    /// Whether a generation keeps its first fabric unless that fails.
    pub(super) must_stay: bool,
}

impl<'a> RunRules<'a> {
    pub(super) fn under(policy: &'a Policy) -> Self {
        Self { policy, pin: None, counted_as: None, must_stay: false }
    }

    /// `measure` repeats the whole job on one fabric.
    pub(super) fn of(terms: &'a JobTerms) -> Self {
        Self { must_stay: terms.measure, ..Self::under(&terms.policy) }
    }

    /// The context of a decision after the first.
    pub(super) fn later_context(&self, execution: &Execution<'_>) -> RoutingContext {
        RoutingContext { pin: self.pin.clone(), elapsed_us: execution.elapsed_us(), ..RoutingContext::default() }
    }

    pub(super) fn context_after_failure(&self, execution: &Execution<'_>) -> RoutingContext {
        RoutingContext { after_failure: true, ..self.later_context(execution) }
    }
}
