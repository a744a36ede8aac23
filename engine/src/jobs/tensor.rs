//! A GEMM or a softmax job.

use std::sync::Arc;

use joulemux_fabrics::conform::Probe;
use joulemux_kernels::{Tensor, TensorWork};
use joulemux_scheduler::{Decision, Item, Offer, RoutingContext};
use serde_json::json;

use super::cross_check::{Claim, Witness};
use super::dispatch::{Dispatch, Placement};
use super::job::Job;
use super::response::{Finished, Output};
use crate::calibration::Workload;
use crate::fleet::work::tensor_work;
use crate::fleet::{Member, SLICE_NS, TensorOrder};
use crate::nodes::Demand;
use crate::tensors::{CheckedTask, TensorRef, Store, TensorTask};
use crate::{Cancel, JobError};

pub(crate) struct TensorJob<'a> {
    task: CheckedTask,
    order: TensorOrder,
    store: &'a Store,
}

pub(crate) struct Computed {
    pub(super) tensor: Tensor,
    route: Decision,
    member: Arc<Member>,
}

impl<'a> TensorJob<'a> {
    /// Reads and checks the operands.
    pub(crate) fn new(task: TensorTask, store: &'a Store, caller: &str, cancel: Cancel) -> Result<Self, JobError> {
        let task = CheckedTask::new(task, store, caller)?;
        let order = TensorOrder { plan: Arc::clone(&task.plan), weight: task.stored_weight, cancel };
        Ok(Self { task, order, store })
    }

    pub(super) fn offer(&self, member: &Member) -> Option<Offer> {
        offer(&self.order, member)
    }

    pub(super) fn kind(&self) -> Probe {
        kind(&self.order)
    }

    /// The job as work that a second fabric repeats. It does not keep a weight that it only checks.
    pub(super) fn order_to_check(&self) -> TensorOrder {
        TensorOrder { plan: Arc::clone(&self.order.plan), weight: None, cancel: Cancel::default() }
    }
}

pub(super) fn kind(order: &TensorOrder) -> Probe {
    match order.plan.work() {
        TensorWork::GemmI8 { .. } => Probe::GemmI8,
        TensorWork::GemmF32 { .. } => Probe::GemmF32,
        TensorWork::Softmax { .. } => Probe::Softmax,
    }
}

pub(super) fn offer(order: &TensorOrder, member: &Member) -> Option<Offer> {
    let quote = member.quote(&[Item::times(order.work_on(member), 1)])?;
    let is_long = quote.with_all_threads().duration_us > SLICE_NS / 1000;
    Some(Offer::priced(&member.id, quote, member.queue_us(is_long)))
}

pub(super) fn compute(
    order: &TensorOrder,
    dispatch: &mut Dispatch<'_>,
    first: RoutingContext,
) -> Result<Computed, JobError> {
    let mut situation = first.clone();
    // Each failure takes one fabric out of the running, so this ends.
    loop {
        let Placement { decision, member } = dispatch.decide(situation, |member| offer(order, member))?;
        dispatch.follow(&decision);
        let ticket = dispatch.ticket(&member, decision.threads);
        match dispatch.account(&member, member.compute(ticket, order.clone()))? {
            Some(Some(tensor)) if dispatch.accept_from(std::slice::from_ref(&member)) => {
                return Ok(Computed { tensor, route: decision, member });
            }
            _ => dispatch.check_not_cancelled()?,
        }
        situation = dispatch.later_situation(&first, true);
    }
}

impl Job for TensorJob<'_> {
    type Answer = Computed;

    fn demand(&self) -> Demand {
        let (work, [left_bytes, weight_bytes]) = (self.order.plan.work(), self.task.stored_bytes);
        let weight = self.order.weight.map(|key| (key, weight_bytes, tensor_work(work, true)));
        Demand::Tensor { work: tensor_work(work, false), moved_bytes: left_bytes + self.task.result_bytes, weight }
    }

    fn compute(&self, dispatch: &mut Dispatch<'_>, situation: RoutingContext) -> Result<Computed, JobError> {
        compute(&self.order, dispatch, situation)
    }

    fn witness(&self, answer: &Computed) -> Witness {
        let claim = Claim::Tensor(self.order_to_check(), TensorRef::of(&answer.tensor));
        Witness { authors: vec![Arc::clone(&answer.member)], claim }
    }

    fn workload(&self, answer: &Computed) -> (Arc<Member>, Workload) {
        let (plan, member) = (Arc::clone(&self.order.plan), Arc::clone(&answer.member));
        let workload =
            if self.order.is_resident_on(&member) { Workload::packed_job(plan) } else { Workload::jobs(vec![plan]) };
        (member, workload)
    }

    fn finish(self, Computed { tensor, route, member }: Computed) -> Result<Finished, JobError> {
        let (output, described) = self.task.output(tensor, self.store)?;
        let claims = json!({"inputs": self.task.describe_inputs(), "output": described});
        Ok(Finished::new(member.id.clone(), route, Output::Tensor(output), claims, self.task.warnings))
    }
}
