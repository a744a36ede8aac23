//! A job whose operands or prompt have been read and checked, from then until its receipt.

use joulemux_fabrics::conform::Probe;
use joulemux_meter::now_us;
use joulemux_scheduler::{Decision, Offer, Policy, RoutingContext, split_node};

use super::decode::DecodeJob;
use super::dispatch::Dispatch;
use super::job::{Job, Options};
use super::receipt::{BeforeReceipt, Identity};
use super::request::{DecodeTask, Task};
use super::tensor::TensorJob;
use crate::nodes::{Demand, ModelCard};
use crate::{Engine, JobError, Request, Response};

pub(crate) struct Run<'a> {
    pub(crate) dispatch: Dispatch<'a>,
    pub(crate) identity: Identity,
    engine: &'a Engine,
    job: Prepared<'a>,
    schedule: Vec<String>,
    cross_check: bool,
    measure: bool,
}

enum Prepared<'a> {
    Tensor(TensorJob<'a>),
    Decode(Box<DecodeJob>),
    /// Only other nodes have its model.
    Elsewhere(Box<DecodeTask>, ModelCard),
}

impl<'a> Run<'a> {
    pub(crate) fn new(engine: &'a Engine, request: Request) -> Result<Self, JobError> {
        let Request { id, task, policy, nonce, caller, cancel, cross_check, measure, brief, remote_model, .. } =
            request;
        let policy = match &engine.fleet.config.node {
            Some(node) if policy.node.is_some() => policy.read_on(node),
            node => Policy { node: node.clone(), ..policy },
        };
        let (_busy, mut dispatch) = (engine.fleet.activity(), Dispatch::new(&engine.fleet, id, policy, cancel.clone()));
        dispatch.brief = brief.map(|brief| (brief, caller.clone()));
        let schedule = if let Task::Decode(task) = &task { task.schedule.clone() } else { Vec::new() };
        if measure && !schedule.is_empty() {
            return Err(JobError::invalid("measure repeats a job on one fabric; leave out fabric_schedule"));
        }
        let (op, job) = match task {
            Task::Tensor(task) => {
                (task.operands.op(), Prepared::Tensor(TensorJob::new(task, &engine.store, &caller, cancel)?))
            }
            Task::Decode(task) => match engine.model(&task.model) {
                Ok(served) => ("decode", Prepared::Decode(Box::new(DecodeJob::new(*task, served, &caller)?))),
                Err(error) => {
                    let model = remote_model.map_or_else(|| engine.model_elsewhere(&task.model, error), Ok)?;
                    ("decode", Prepared::Elsewhere(task, model))
                }
            },
        };
        Ok(Self { dispatch, identity: Identity { op, caller, nonce }, engine, job, schedule, cross_check, measure })
    }

    pub(crate) fn demand(&self) -> Demand {
        match &self.job {
            Prepared::Tensor(job) => job.demand(),
            Prepared::Decode(job) => job.demand(),
            Prepared::Elsewhere(task, model) => Demand::Generation {
                name: task.model.clone(),
                model: model.clone(),
                prompt_tokens: task.prompt.guess_tokens().clamp(1, model.shape.context) as u32,
                steps: task.expected_steps().min(model.shape.context as u32),
            },
        }
    }

    pub(crate) fn first_situation(&self) -> Result<RoutingContext, JobError> {
        self.dispatch.first_situation(!self.measure)
    }

    /// Where the job would start, on this node or among the offers from `abroad`.
    pub(crate) fn choose(&self, abroad: Vec<Offer>, mut situation: RoutingContext) -> Result<Decision, JobError> {
        let (_busy, dispatch, is_abroad) = (self.engine.fleet.activity(), &self.dispatch, self.is_scheduled_abroad()?);
        situation.pin = self.schedule.first().cloned();
        let chosen = match &self.job {
            Prepared::Tensor(job) => dispatch.decide_among(situation, &abroad, |member| job.offer(member)),
            Prepared::Decode(job) if self.schedule.is_empty() || is_abroad => {
                dispatch.decide_among(situation, &abroad, |member| job.offer(dispatch, member))
            }
            Prepared::Decode(job) => return job.route_schedule(dispatch),
            Prepared::Elsewhere(..) => dispatch.decide_among(situation, &abroad, |member| {
                Some(Offer::unusable(&member.id, "this node does not serve the model".into()))
            }),
        };
        Ok(chosen?.0)
    }

    /// Runs the job on this node, and logs its receipt.
    pub(crate) fn finish(self, before_receipt: BeforeReceipt<'_>) -> Result<Response, JobError> {
        let Self { mut dispatch, identity, engine, job, schedule, cross_check, measure } = self;
        // No energy is spent on a job that could get no receipt.
        engine.log().check_writable()?;
        if measure {
            engine.fleet.learn_baselines(&engine.fleet.admitted());
            dispatch.started_us = now_us();
        }
        if !schedule.is_empty() {
            dispatch.given.take();
        }
        let _busy = engine.fleet.activity();
        let kind = if let Prepared::Tensor(job) = &job { job.kind() } else { Probe::Decode };
        // Each of a GPU's int8 products is checked as it is made.
        let counted_as = (kind != Probe::GemmI8 && engine.fleet.config.cross_check_ppm > 0).then_some(kind);
        let options = Options { cross_check, measure, is_sampled: engine.spot_checks.draw()?, counted_as };
        let outcome = match job {
            Prepared::Tensor(job) => dispatch.execute(job, options),
            Prepared::Decode(job) => dispatch.execute(*job, options),
            Prepared::Elsewhere(task, _) => dispatch.check_not_cancelled().and(Err(engine.not_served(&task.model))),
        };
        dispatch.conclude(outcome, identity, &engine.spot_checks, before_receipt)
    }

    fn is_scheduled_abroad(&self) -> Result<bool, JobError> {
        let Some(home) = self.dispatch.policy.node.as_deref() else { return Ok(false) };
        let mut nodes = self.schedule.iter().map(|name| split_node(name).0.filter(|&node| node != "*").unwrap_or(home));
        let first = nodes.next().unwrap_or(home);
        match nodes.find(|&node| node != first) {
            Some(other) => Err(JobError::invalid(format!(
                "fabric_schedule names fabrics of {first} and of {other}, but KV rows stay on one node; name one node's"
            ))),
            None => Ok(first != home),
        }
    }
}
