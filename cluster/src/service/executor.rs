//! The job service's [`Executor`] in a cluster: it runs each job on the best fabric of any node.

use std::sync::Arc;

use joulemux_engine::{Engine, ExecuteOptions, Job, JobCost, PreparedJob, TokenSink, UnrunnableWork, UnsignedJob};
use joulemux_jobs::{EndedJob, ExecuteError, Executor, FindTensor, IdempotencyKey, JobMode, QueuedJob, SignedJob};
use joulemux_protocol::{Decision, JobError, JobRequest, JobResponse, JobState, JobSummary, Task, TensorRef};
use joulemux_receipts::Bundle;
use joulemux_scheduler::{Offer, RoutingContext, split_node};

use super::catalog::find_remote_model;
use super::cross_check::RemoteChecker;
use crate::context::NodeContext;
use crate::coordinator::{Coordinated, LocalAttempt, RoutingRound, coordinate};
use crate::idempotency::claim_key;
use crate::machine::TensorRole;
use crate::message::{Attempt, AttemptStart, Question, Reply};
use crate::names::{label_receipt, localize_request};
use crate::offers::remote_offers;

pub(super) struct ClusterExecutor {
    pub(super) engine: Arc<Engine>,
    pub(super) context: Arc<NodeContext>,
}

impl ClusterExecutor {
    /// Runs one attempt on this machine, for whichever node.
    pub(super) fn execute_here(
        &self,
        job: &Job,
        prepared: PreparedJob,
        attempt: &Attempt,
        start: AttemptStart,
        sink: Option<TokenSink>,
    ) -> Result<UnsignedJob, JobError> {
        let options = ExecuteOptions {
            sink,
            first_decision: start.decision.map(|decision| *decision),
            earlier_failures: start.failures,
            is_already_routed: attempt.sent_by.is_some(),
            outside_checker: Some(&RemoteChecker { context: &self.context, job }),
        };
        let mut unsigned = self.engine.execute(prepared, options)?;
        label_receipt(&mut unsigned.receipt, attempt);
        Ok(unsigned)
    }

    /// Where the job would start, on this node or among the offers of the others.
    fn route_among(
        &self,
        request: &JobRequest,
        prepared: &PreparedJob,
        offers: &[Offer],
        mut routing: RoutingContext,
    ) -> Result<Decision, JobError> {
        if let Task::Decode(task) = &request.task
            && let Some(first) = task.schedule.first()
        {
            let name = &self.context.network.name;
            let is_served_here = prepared.generation_size().is_some();
            if scheduled_node(&task.schedule, name)? == name && is_served_here {
                return self.engine.route(prepared, routing);
            }
            routing.pin = Some(first.clone());
        }
        self.engine.route_among(prepared, routing, offers)
    }
}

/// The one node whose fabrics a schedule names, when it is read on `own_node`.
fn scheduled_node<'a>(schedule: &'a [String], own_node: &'a str) -> Result<&'a str, JobError> {
    let mut nodes = schedule.iter().map(|name| split_node(name).0.filter(|&node| node != "*").unwrap_or(own_node));
    let first = nodes.next().unwrap_or(own_node);
    if let Some(other) = nodes.find(|&node| node != first) {
        let fault = format!("names fabrics of {first} and of {other}, but KV rows stay on one node; name one node's");
        return Err(JobError::invalid_field("fabric_schedule", fault));
    }
    Ok(first)
}

impl Executor for ClusterExecutor {
    fn prepare(&self, job: &mut Job, find: &FindTensor<'_>) -> Result<PreparedJob, JobError> {
        let network = &self.context.network;
        localize_request(&mut job.request, &network.name);
        if let Task::Decode(task) = &job.request.task
            && let Err(error) = self.engine.model(&task.model)
        {
            let cost = JobCost::guess(task, find_remote_model(network, &task.model, error.clone())?);
            let work = UnrunnableWork { cost, reason: "this node does not serve the model", error };
            return Ok(self.engine.prepare_unrunnable(job, work));
        }
        self.engine.prepare(job, find)
    }

    fn route(&self, job: &Job, prepared: &PreparedJob) -> Result<Decision, JobError> {
        let host_power = self.engine.host_power();
        let offers = remote_offers(&self.context.network, &host_power, &job.request, &prepared.cost(), |_| None);
        self.route_among(&job.request, prepared, &offers, RoutingContext::default())
    }

    fn execute(&self, job: Job, prepared: PreparedJob, mode: JobMode) -> Result<Box<dyn EndedJob + '_>, ExecuteError> {
        let coordinated = coordinate(&self.context, &job, mode, &prepared.cost(), &|offers, round| {
            let routing = match round {
                RoutingRound::First => self.engine.first_context(&prepared)?,
                RoutingRound::AfterFailure => {
                    RoutingContext { after_failure: true, elapsed_us: prepared.elapsed_us(), ..Default::default() }
                }
            };
            self.route_among(&job.request, &prepared, offers, routing)
        });
        match coordinated? {
            Coordinated::Answered(response) => Ok(Box::new(EndedElsewhere(response))),
            Coordinated::RunHere(local, start) => {
                match self.execute_here(&job, prepared, &local.attempt, start, local.sink()) {
                    Ok(unsigned) => Ok(Box::new(EndedHere { engine: &self.engine, local, unsigned })),
                    // A rival may have the result that this machine refused to make.
                    Err(refusal) => Ok(Box::new(EndedElsewhere(Box::new(local.commit(Err(refusal))?.into_response())))),
                }
            }
        }
    }

    fn fetch_tensor(&self, caller: &str, name: TensorRef) -> Result<(), JobError> {
        self.context.transfers.fetch_tensor(caller, name, TensorRole::Operand)
    }

    fn claim_key(
        &self,
        caller: &str,
        key: IdempotencyKey,
        job: &JobSummary,
        mode: JobMode,
    ) -> Result<Option<JobState>, JobError> {
        claim_key(&self.context, caller, key, job, mode)
    }

    fn job_queued(&self, job: QueuedJob<'_>) {
        if let Err(error) = self.context.ownership.register(job) {
            tracing::info!(%error, "no other node can take this job over");
        }
    }

    fn check_owned(&self, id: &str) -> Result<(), ExecuteError> {
        self.context.ownership.acquire(id)?;
        Ok(())
    }

    fn restore_adopted(&self, job: &mut Job, accepted_by: &str) {
        job.request.policy.node = Some(accepted_by.into());
    }

    fn job_ended(&self, id: &str) {
        self.context.ownership.release(id);
    }

    fn find_bundles(&self, id: &str, caller: Option<&str>) -> Vec<Bundle> {
        let mut bundles = Vec::new();
        for reply in self.context.network.ask_all(Question::Bundles { caller: caller.map(String::from), id: id.into() })
        {
            if let Ok(Reply::Bundles(found)) = reply.result {
                bundles.extend(found);
            }
        }
        bundles
    }
}

struct EndedHere<'a> {
    engine: &'a Engine,
    local: Box<LocalAttempt<'a>>,
    unsigned: UnsignedJob,
}

impl EndedJob for EndedHere<'_> {
    fn unsigned(&mut self) -> Option<&mut UnsignedJob> {
        Some(&mut self.unsigned)
    }

    fn sign(self: Box<Self>) -> Result<SignedJob, JobError> {
        self.local.commit(self.engine.sign(self.unsigned))
    }
}

struct EndedElsewhere(Box<JobResponse>);

impl EndedJob for EndedElsewhere {
    fn unsigned(&mut self) -> Option<&mut UnsignedJob> {
        None
    }

    fn sign(self: Box<Self>) -> Result<SignedJob, JobError> {
        Ok(SignedJob::Elsewhere(*self.0))
    }
}
