//! A GEMM or a softmax job.

use std::sync::Arc;

use joulemux_fabrics::run_tensor;
use joulemux_kernels::TensorPlan;
use joulemux_scheduler::{Decision, Work};
use serde_json::json;

use super::dispatch::{Dispatch, Item};
use super::request::{Operands, TensorTask};
use super::response::{Finished, Output};
use crate::JobError;
use crate::fleet::{Member, workload};
use crate::tensors::{OutputForm, Ref, Store, TensorJson, TensorOutput, narrow_to_int8};

pub(crate) struct TensorJob {
    op: &'static str,
    plan: Arc<TensorPlan<'static>>,
    work: Work,
    form: OutputForm,
    warnings: Vec<String>,
}

impl TensorJob {
    /// Reads and checks the operands.
    pub(crate) fn new(task: TensorTask, store: &Store) -> Result<Self, JobError> {
        let mut warnings = Vec::new();
        let mut read = |name: &str, json: &TensorJson| {
            let mut own = Vec::new();
            let tensor = json.resolve(store, &mut own).map_err(|error| error.in_field(name));
            warnings.extend(own.into_iter().map(|warning| format!("{name}: {warning}")));
            tensor
        };
        let (op, plan) = match task.operands {
            Operands::Softmax(x) => ("softmax", TensorPlan::softmax(read("x", &x)?)?),
            Operands::Gemm(operands) => {
                let mut operand = |name, json| narrow_to_int8(read(name, json)?).map_err(|error| error.in_field(name));
                ("gemm", TensorPlan::gemm(operand("a", &operands[0])?, operand("b", &operands[1])?)?)
            }
        };
        let form = OutputForm::choose(task.output, plan.output_len())?;
        Ok(Self { op, work: workload::tensor_work(plan.work()), plan: Arc::new(plan), form, warnings })
    }

    pub(crate) fn route(&self, dispatch: &Dispatch<'_>) -> Result<(Decision, Arc<Member>), JobError> {
        dispatch.decide(&dispatch.next_policy(0), |_| vec![Item::times(self.work, 1)])
    }

    pub(crate) fn run(self, dispatch: &mut Dispatch<'_>, store: &Store) -> Result<Finished, JobError> {
        // Each failure takes one fabric out of the running, so this ends.
        let (route, tensor) = loop {
            let ((route, member), plan) = (self.route(dispatch)?, Arc::clone(&self.plan));
            if let Some(tensor) =
                dispatch.run(&member, self.work, move |station| run_tensor(&*station.fabric, &plan))?
            {
                break (route, tensor);
            }
        };
        let output = TensorOutput::new(tensor, self.form, store)?;
        let describe = |tensor: &joulemux_kernels::Tensor, digest: Ref| json!({"dtype": tensor.dtype(), "shape": tensor.shape(), "digest": digest});
        let inputs =
            self.plan.operands().into_iter().map(|(name, tensor)| (name.into(), describe(tensor, Ref::of(tensor))));
        let claims = json!({
            "op": self.op,
            "inputs": inputs.collect::<serde_json::Map<_, _>>(),
            "output": describe(&output.tensor, output.digest),
        });
        Ok(Finished {
            fabric: route.fabric.clone(),
            route,
            output: Output::Tensor(output),
            claims,
            warnings: self.warnings,
        })
    }
}
