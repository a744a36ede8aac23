//! The operands of a GEMM or a softmax, read and checked.

use std::sync::Arc;

use joulemux_kernels::{Tensor, TensorPlan};
use serde_json::{Map, Value, json};

use super::element::narrow_to_int8;
use super::{OutputForm, Ref, Store, TensorJson, TensorOutput};
use crate::JobError;

#[derive(Debug)]
pub(crate) struct TensorTask {
    pub(crate) operands: Operands,
    pub(crate) output: Option<OutputForm>,
}

#[derive(Debug)]
pub(crate) enum Operands {
    Gemm(Box<[TensorJson; 2]>),
    Softmax(Box<TensorJson>),
}

/// A task that any fabric can run.
pub(crate) struct CheckedTask {
    pub(crate) op: &'static str,
    pub(crate) plan: Arc<TensorPlan<'static>>,
    /// The name of a right operand that was sent by `ref`, and so is worth keeping packed.
    pub(crate) stored_weight: Option<Ref>,
    pub(crate) warnings: Vec<String>,
    form: OutputForm,
}

impl CheckedTask {
    pub(crate) fn new(task: TensorTask, store: &Store, _caller: &str) -> Result<Self, JobError> {
        let mut warnings = Vec::new();
        let mut read = |name: &str, json: &TensorJson| {
            let mut own = Vec::new();
            let tensor = json.resolve(store, &mut own).map_err(|error| error.in_field(name));
            warnings.extend(own.into_iter().map(|warning| format!("{name}: {warning}")));
            tensor
        };
        let (op, plan, stored_weight) = match task.operands {
            Operands::Softmax(x) => ("softmax", TensorPlan::softmax(read("x", &x)?)?, None),
            Operands::Gemm(operands) => {
                let mut operand = |name, json| narrow_to_int8(read(name, json)?).map_err(|error| error.in_field(name));
                let plan = TensorPlan::gemm(operand("a", &operands[0])?, operand("b", &operands[1])?)?;
                ("gemm", plan, operands[1].stored_name())
            }
        };
        let form = OutputForm::choose(task.output, plan.output_len())?;
        Ok(Self { op, plan: Arc::new(plan), stored_weight, form, warnings })
    }

    /// What a receipt says of the operands.
    pub(crate) fn describe_inputs(&self) -> Map<String, Value> {
        let operands = self.plan.operands().into_iter();
        operands.map(|(name, tensor)| (name.into(), describe(tensor, Ref::of(tensor)))).collect()
    }

    /// The result in the form that was asked for, and what a receipt says of it.
    pub(crate) fn output(&self, tensor: Tensor, store: &Store) -> Result<(TensorOutput, Value), JobError> {
        let output = TensorOutput::new(tensor, self.form, store)?;
        let described = describe(&output.tensor, output.digest);
        Ok((output, described))
    }
}

fn describe(tensor: &Tensor, digest: Ref) -> Value {
    json!({"dtype": tensor.dtype(), "shape": tensor.shape(), "digest": digest})
}
