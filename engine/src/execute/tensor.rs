//! A GEMM or a softmax job.

use std::sync::Arc;

use joulemux_fabrics::conform::Probe;
use joulemux_kernels::{Tensor, TensorWork};
use joulemux_protocol::{JobError, Operand, OutputForm, TensorInputs, TensorRef, TensorTask};
use joulemux_scheduler::{Decision, Item, Offer, RoutingContext};

use super::computation::{Computation, Run, RunRules};
use super::cross_check::{CheckWork, ResultToCheck};
use super::execution::Execution;
use super::receipt::{Finished, FinishedWork};
use super::router::{Placement, Router};
use crate::cost::is_long;
use crate::device::{Device, SlicedTask};
use crate::work::{Weight, tensor_work};
use crate::workload::Workload;
use crate::{Cancel, Job, JobCost, StoredWeight};

/// Every result is int32 or float32.
const RESULT_VALUE_BYTES: u64 = 4;

pub(super) type ResultSink = Box<dyn Fn(&Tensor) + Send + Sync>;

pub(super) struct TensorJob {
    inputs: TensorInputs,
    task: SlicedTask,
    pub(super) form: OutputForm,
    pub(super) sink: Option<ResultSink>,
    cost: JobCost,
}

pub(super) struct TensorAnswer {
    pub(super) tensor: Tensor,
    pub(super) digest: TensorRef,
    route: Decision,
    device: Arc<Device>,
}

impl TensorJob {
    /// Reads and checks the operands.
    pub(super) fn new(
        job: &Job,
        task: &TensorTask,
        find: &dyn Fn(TensorRef) -> Result<Arc<Operand>, JobError>,
    ) -> Result<Self, JobError> {
        let inputs = task.operands.read(find)?;
        let plan = Arc::clone(&inputs.plan);
        let result_values = plan.output_len() as u64;
        let mut moved_bytes = result_values * RESULT_VALUE_BYTES;
        let mut weight = None;
        for ((field, json), (_, operand)) in task.operands.fields().into_iter().zip(&inputs.operands) {
            let Some(name) = json.stored_ref()? else { continue };
            let size_bytes = operand.tensor.bytes().len() as u64;
            if field == "b" {
                // The key differs between callers, so that a weight's being resident tells nothing of another's tensors.
                let key = name.private_to(&job.caller);
                weight =
                    Some(StoredWeight { key, size_bytes, work_if_resident: tensor_work(plan.work(), Weight::Packed) });
            } else {
                moved_bytes += size_bytes;
            }
        }
        Ok(Self {
            cost: JobCost::Tensor { work: tensor_work(plan.work(), Weight::Unpacked), moved_bytes, weight },
            form: OutputForm::choose(task.output, result_values)?,
            task: SlicedTask { plan, weight: weight.map(|weight| weight.key), cancel: job.cancel.clone() },
            sink: None,
            inputs,
        })
    }

    pub(super) fn offer(&self, device: &Device) -> Option<Offer> {
        offer(&self.task, device)
    }

    /// The job as work that a second fabric repeats. It does not keep a weight that it only checks.
    pub(super) fn task_to_check(&self) -> SlicedTask {
        SlicedTask { plan: Arc::clone(&self.task.plan), weight: None, cancel: Cancel::default() }
    }
}

pub(super) fn kind(task: &SlicedTask) -> Probe {
    match task.plan.work() {
        TensorWork::GemmI8 { .. } => Probe::GemmI8,
        TensorWork::GemmF32 { .. } => Probe::GemmF32,
        TensorWork::Softmax { .. } => Probe::Softmax,
    }
}

pub(super) fn offer(task: &SlicedTask, device: &Device) -> Option<Offer> {
    let quote = device.quote(&[Item::times(task.work_on(device), 1)])?;
    let queue_us = if is_long(&quote) { device.long_queue_us() } else { device.queue_us() };
    Some(Offer::priced(&device.id, quote, queue_us))
}

/// Each failure takes one fabric out of the running, so this ends.
pub(super) fn run_with_failover(
    task: &SlicedTask,
    execution: &mut Execution<'_>,
    rules: &RunRules<'_>,
    mut placement: Placement,
    sink: Option<&ResultSink>,
) -> Result<TensorAnswer, JobError> {
    loop {
        let Placement { decision, device } = placement;
        let account = execution.spent.account(&device);
        let computed = execution.charge(&device, device.compute(account, decision.threads, task.clone()))?;
        if let Some(Some(tensor)) = computed
            && execution.accept_from(std::slice::from_ref(&device), rules.counted_as)
        {
            if let Some(sink) = sink {
                sink(&tensor);
            }
            return Ok(TensorAnswer { digest: TensorRef::of(&tensor), tensor, route: decision, device });
        }
        execution.check_not_cancelled()?;
        let context = rules.context_after_failure(execution);
        placement = execution.router(rules.policy).place(context, &|device| offer(task, device))?;
    }
}

impl Computation for TensorJob {
    type Answer = TensorAnswer;

    fn kind(&self) -> Probe {
        kind(&self.task)
    }

    fn cost(&self) -> JobCost {
        self.cost.clone()
    }

    fn route(&self, router: &Router<'_>, context: RoutingContext, _: Run) -> Result<Placement, JobError> {
        router.place(context, &|device| self.offer(device))
    }

    fn run(
        &self,
        execution: &mut Execution<'_>,
        rules: &RunRules<'_>,
        first: Placement,
        _: Run,
    ) -> Result<TensorAnswer, JobError> {
        run_with_failover(&self.task, execution, rules, first, self.sink.as_ref())
    }

    fn to_check(&self, answer: &TensorAnswer) -> ResultToCheck {
        let work = CheckWork::Tensor(self.task_to_check(), answer.digest);
        ResultToCheck { authors: vec![Arc::clone(&answer.device)], work }
    }

    fn workload(&self, answer: &TensorAnswer) -> (Arc<Device>, Workload) {
        let plan = Arc::clone(&self.task.plan);
        let is_resident = self.task.is_resident_on(&answer.device);
        let workload = if is_resident { Workload::packed_job(plan) } else { Workload::jobs(vec![plan]) };
        (Arc::clone(&answer.device), workload)
    }

    fn finish(self, TensorAnswer { tensor, digest, route, device }: TensorAnswer) -> Finished {
        Finished {
            fabric: device.id.clone(),
            route,
            arithmetic: self.task.plan.arithmetic(),
            work: FinishedWork::Tensor { inputs: self.inputs.describe(), tensor, digest, form: self.form },
            warnings: self.inputs.warnings,
        }
    }
}
