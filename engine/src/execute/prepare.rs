//! A job whose operands have been read, or whose prompt has been tokenized.

use std::sync::Arc;

use joulemux_kernels::Tensor;
use joulemux_meter::now_us;
use joulemux_protocol::{JobError, Op, Operand, OutputForm, Task, TensorRef};
use joulemux_scheduler::{Decision, Offer, Policy, RoutingContext};

use super::computation::{Computation, Run};
use super::decode::DecodeJob;
use super::router::Router;
use super::tensor::TensorJob;
use crate::device::DevicePool;
use crate::models::ServedModels;
use crate::{Cancel, Config, Job, JobCost};

/// A job that any fabric can run. It can be routed any number of times, and executed once.
pub struct PreparedJob {
    pub(super) terms: JobTerms,
    pub(super) work: PreparedWork,
    prepared_us: u64,
}

/// Who asked for a job, and on what terms.
pub(super) struct JobTerms {
    pub(super) id: String,
    pub(super) caller: String,
    pub(super) op: Op,
    pub(super) nonce: Option<String>,
    pub(super) policy: Policy,
    pub(super) cross_check: bool,
    pub(super) measure: bool,
    pub(super) cancel: Cancel,
}

pub(super) enum PreparedWork {
    Tensor(Box<TensorJob>),
    Decode(Box<DecodeJob>),
    Unrunnable(UnrunnableWork),
}

/// Work that no fabric of an engine can do, and that can still be routed among outside offers.
pub struct UnrunnableWork {
    /// What it needs of whichever fabric runs it.
    pub cost: JobCost,
    /// What a decision says of each of the engine's fabrics.
    pub reason: &'static str,
    /// What executing it gives, unless it has been cancelled.
    pub error: JobError,
}

/// What decides the memory that a generation may take.
#[derive(Clone, Copy, Debug)]
pub struct GenerationSize {
    /// The length of its prompt.
    pub prompt_tokens: u32,
    /// The most that it will generate.
    pub max_tokens: u32,
    /// The size of one position's KV rows.
    pub kv_bytes_per_position: u64,
}

impl PreparedJob {
    pub(crate) fn new(
        job: &Job,
        config: &Config,
        models: &ServedModels,
        find: &dyn Fn(TensorRef) -> Result<Arc<Operand>, JobError>,
    ) -> Result<Self, JobError> {
        let work = match &job.request.task {
            Task::Tensor(task) => PreparedWork::Tensor(Box::new(TensorJob::new(job, task, find)?)),
            Task::Decode(task) if job.request.measure && !task.schedule.is_empty() => {
                return Err(JobError::invalid("measure repeats a job on one fabric; leave out fabric_schedule"));
            }
            Task::Decode(task) => PreparedWork::Decode(Box::new(DecodeJob::new(job, task, &models.get(&task.model)?)?)),
        };
        Ok(Self::of(job, config, work))
    }

    pub(crate) fn unrunnable(job: &Job, config: &Config, work: UnrunnableWork) -> Self {
        Self::of(job, config, PreparedWork::Unrunnable(work))
    }

    fn of(job: &Job, config: &Config, work: PreparedWork) -> Self {
        let mut policy = job.request.policy.clone();
        policy.pin = policy.pin.or_else(|| config.default_pin());
        let terms = JobTerms {
            id: job.id.clone(),
            caller: job.caller.clone(),
            op: job.request.task.op(),
            nonce: job.request.nonce.clone(),
            policy,
            cross_check: job.request.cross_check,
            measure: job.request.measure,
            cancel: job.cancel.clone(),
        };
        Self { terms, work, prepared_us: now_us() }
    }

    /// What it needs of whichever fabric runs it.
    pub fn cost(&self) -> JobCost {
        match &self.work {
            PreparedWork::Tensor(job) => job.cost(),
            PreparedWork::Decode(job) => job.cost(),
            PreparedWork::Unrunnable(work) => work.cost.clone(),
        }
    }

    /// What it asks of the router. It is the request's, with this machine's default pin.
    pub fn policy(&self) -> &Policy {
        &self.terms.policy
    }

    /// The time since it was prepared.
    pub fn elapsed_us(&self) -> u64 {
        now_us() - self.prepared_us
    }

    /// Has the job begin now, for one that was prepared ahead of its turn.
    pub fn restart_clock(&mut self) {
        self.prepared_us = now_us();
    }

    /// `None` unless it is a generation whose model this machine serves.
    pub fn generation_size(&self) -> Option<GenerationSize> {
        let PreparedWork::Decode(job) = &self.work else { return None };
        Some(GenerationSize {
            prompt_tokens: job.spec.prompt.len() as u32,
            max_tokens: job.spec.max_tokens,
            kv_bytes_per_position: job.served.shape().kv_bytes_per_position(),
        })
    }

    /// Has a generation end after this many tokens at the latest.
    pub fn lower_max_tokens(&mut self, max_tokens: u32) {
        if let PreparedWork::Decode(job) = &mut self.work {
            job.spec.max_tokens = job.spec.max_tokens.min(max_tokens);
        }
    }

    /// Shows `sink` a result that is to be stored, before it is hashed. A cross-check may yet replace it.
    pub fn on_result_to_store(&mut self, sink: impl Fn(&Tensor) + Send + Sync + 'static) {
        // The repeats of `measure` want the machine alone.
        if let PreparedWork::Tensor(job) = &mut self.work
            && job.form == OutputForm::Ref
            && !self.terms.measure
        {
            job.sink = Some(Box::new(sink));
        }
    }

    /// `measure` needs the fabric that the job would usually get.
    pub(crate) fn may_explore(&self) -> bool {
        !self.terms.measure
    }

    pub(crate) fn route(&self, devices: &DevicePool, context: RoutingContext) -> Result<Decision, JobError> {
        match &self.work {
            PreparedWork::Decode(job) if job.has_schedule() => {
                Ok(job.route(&self.router(devices), context, Run::First)?.decision)
            }
            _ => self.route_among(devices, context, &[]),
        }
    }

    pub(crate) fn route_among(
        &self,
        devices: &DevicePool,
        context: RoutingContext,
        outside: &[Offer],
    ) -> Result<Decision, JobError> {
        let router = self.router(devices);
        let (decision, _) = match &self.work {
            PreparedWork::Tensor(job) => router.decide(context, outside, &|device| job.offer(device))?,
            PreparedWork::Decode(job) => {
                let driver = job.driver(Run::First);
                router.decide(context, outside, &|device| driver.pricing(&[]).first_offer(device))?
            }
            PreparedWork::Unrunnable(work) => {
                router.decide(context, outside, &|device| Some(Offer::unusable(&device.id, work.reason.into())))?
            }
        };
        Ok(decision)
    }

    fn router<'a>(&'a self, devices: &'a DevicePool) -> Router<'a> {
        Router { devices, policy: &self.terms.policy, failures: &[] }
    }
}
