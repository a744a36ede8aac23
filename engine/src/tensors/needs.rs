//! What a GEMM or a softmax will take, worked out from its shapes before any value is read.

use joulemux_kernels::GemmShape;
use serde::{Deserialize, Serialize};

use super::element::check_size;
use super::{Operands, OutputForm, Ref, Store, TensorJson, TensorTask};
use crate::JobError;

/// Every result is int32 or float32.
const RESULT_VALUE_BYTES: u64 = 4;

/// The default is a generation's: nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Needs {
    /// The stored operands.
    pub(super) refs: Vec<Ref>,
    /// The size of those that are not in memory.
    pub(crate) read_bytes: u64,
    result_values: u64,
    pub(crate) form: OutputForm,
}

impl Needs {
    /// Refuses a task beyond the limits.
    pub(crate) fn of(task: &TensorTask, store: &Store, caller: &str) -> Result<Self, JobError> {
        let (mut needs, limits) = (Self::default(), &store.limits);
        let mut outline = |json: &TensorJson| {
            let Some(name) = json.stored_name()? else { return json.inline_shape(limits.tensor_bytes) };
            let (shape, read_bytes) = store.outline(caller, name)?;
            needs.refs.push(name);
            needs.read_bytes += read_bytes;
            Ok(shape)
        };
        let mut outline = |field, json| outline(json).map_err(|error: JobError| error.in_field(field));
        let (result_shape, depth) = match &task.operands {
            Operands::Softmax(x) => (outline("x", x)?, 0),
            Operands::Gemm(operands) => {
                let (a, b) = (outline("a", &operands[0])?, outline("b", &operands[1])?);
                let GemmShape { k, n, .. } = GemmShape::of(&a, &b)?;
                ([&a[..a.len() - 1], &[n]].concat(), k as u64)
            }
        };
        needs.result_values = result_shape.iter().fold(1, |count, &size| count.saturating_mul(size as u64));
        check_size(&result_shape, needs.result_values.saturating_mul(RESULT_VALUE_BYTES), limits.tensor_bytes)
            .map_err(|error| error.in_field("the result"))?;
        let multiply_adds = needs.result_values * depth;
        if multiply_adds > limits.multiply_adds {
            let cause =
                format!("a result of shape {result_shape:?} with K = {depth} takes {multiply_adds} multiply-adds");
            let detail =
                format!("{cause}; the limit is {} (--max-multiply-adds), so split the job", limits.multiply_adds);
            return Err(JobError::new("too_large", detail));
        }
        needs.form = OutputForm::choose(task.output, needs.result_values)?;
        Ok(needs)
    }

    /// The memory of the stored operands, the result and its JSON. The request's own size bounds the rest.
    pub(crate) fn memory_bytes(&self) -> u64 {
        self.read_bytes + self.form.memory_bytes(self.result_values)
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        if self.form == OutputForm::Ref { self.result_values * RESULT_VALUE_BYTES } else { 0 }
    }

    /// Has a large result stored instead of spelled out. Returns the form that was asked for, if it changes.
    pub(crate) fn store_if_large(&mut self) -> Option<OutputForm> {
        let is_changed = self.form != OutputForm::Ref && OutputForm::is_large(self.result_values);
        is_changed.then(|| std::mem::replace(&mut self.form, OutputForm::Ref))
    }
}
