//! A GEMM or a softmax job.

use std::sync::Arc;

use joulemux_fabrics::run_tensor;
use joulemux_scheduler::{Decision, Work};
use serde_json::json;

use super::dispatch::{Dispatch, Item};
use super::response::{Finished, Output};
use crate::JobError;
use crate::fleet::{Member, workload};
use crate::tensors::{CheckedTask, Store, TensorTask};

pub(crate) struct TensorJob {
    task: CheckedTask,
    work: Work,
}

impl TensorJob {
    /// Reads and checks the operands.
    pub(crate) fn new(task: TensorTask, store: &Store, caller: &str) -> Result<Self, JobError> {
        let task = CheckedTask::new(task, store, caller)?;
        Ok(Self { work: workload::tensor_work(task.plan.work()), task })
    }

    pub(crate) fn route(&self, dispatch: &Dispatch<'_>) -> Result<(Decision, Arc<Member>), JobError> {
        dispatch.decide(&dispatch.next_policy(0), |_| vec![Item::times(self.work, 1)])
    }

    pub(crate) fn run(self, dispatch: &mut Dispatch<'_>, store: &Store) -> Result<Finished, JobError> {
        // Each failure takes one fabric out of the running, so this ends.
        let (route, tensor) = loop {
            let ((route, member), plan) = (self.route(dispatch)?, Arc::clone(&self.task.plan));
            if let Some(tensor) =
                dispatch.run(&member, self.work, move |station| run_tensor(&*station.fabric, &plan))?
            {
                break (route, tensor);
            }
        };
        let (output, described) = self.task.output(tensor, store)?;
        let claims = json!({"op": self.task.op, "inputs": self.task.describe_inputs(), "output": described});
        Ok(Finished {
            fabric: route.fabric.clone(),
            route,
            output: Output::Tensor(output),
            claims,
            warnings: self.task.warnings,
        })
    }
}
