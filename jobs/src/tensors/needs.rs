//! What a job will take, worked out from its shapes before any value is read.

use joulemux_kernels::GemmShape;
use joulemux_model::Model;
use serde::{Deserialize, Serialize};

use super::element::check_size;
use super::{Operands, OutputForm, TensorRef, Store, TensorJson, TensorTask};
use crate::jobs::DecodeTask;
use crate::{JobError, Limits};

/// Every result is int32 or float32.
const RESULT_VALUE_BYTES: u64 = 4;
/// The tokens that a generation without a set length adds may take one of this many shares of the memory.
const OPEN_ENDED_SHARES: u64 = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Needs {
    /// The stored operands.
    pub(crate) refs: Vec<TensorRef>,
    /// The memory of the inline operands, and of the stored ones that must be read.
    pub(crate) read_bytes: u64,
    #[serde(default)]
    kv_bytes: u64,
    result_values: u64,
    pub(crate) form: OutputForm,
}

impl Needs {
    /// Refuses a task beyond the limits.
    pub(crate) fn of(task: &TensorTask, store: &Store, caller: &str) -> Result<Self, JobError> {
        let (mut needs, limits) = (Self::default(), &store.limits);
        let mut outline = |json: &TensorJson| {
            let Some(name) = json.stored_name()? else {
                return json
                    .inline_shape(limits.tensor_bytes)
                    .inspect(|shape| needs.read_bytes += json.inline_bytes(shape));
            };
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
            return Err(JobError::new(ErrorCode::TooLarge, detail));
        }
        needs.form = OutputForm::choose(task.output, needs.result_values)?;
        Ok(needs)
    }

    /// Shortens a generation that has no set length, whatever the load, and refuses one that could never fit.
    pub(crate) fn of_generation(task: &mut DecodeTask, model: &Model, limits: &Limits) -> Result<Self, JobError> {
        let (shape, limit_bytes) = (model.plan().shape(), limits.in_flight_bytes);
        let (prompt, position_bytes) =
            (task.prompt.tokens(model, &mut Vec::new())?.len() as u64, shape.kv_bytes_per_position());
        let most_positions = limit_bytes / position_bytes;
        if task.fit_context {
            let room = most_positions.min(shape.context as u64).saturating_sub(prompt);
            task.max_tokens = task.max_tokens.min(room.min(most_positions / OPEN_ENDED_SHARES).max(1) as u32);
        }
        let positions = prompt + u64::from(task.max_tokens);
        if positions > shape.context as u64 {
            // The engine refuses it, and names the context.
            return Ok(Self::default());
        }
        if positions > most_positions {
            let cause = format!("prompt has {prompt} tokens and max_tokens is {}", task.max_tokens);
            let limit = format!("{limit_bytes} bytes (--max-job-memory-mib) hold the KV rows of {most_positions}");
            return Err(JobError::new(ErrorCode::TooLarge, format!("{cause}, but {limit}; ask for less")));
        }
        Ok(Self { kv_bytes: positions * position_bytes, ..Self::default() })
    }

    /// The memory of the operands, the KV rows, the result and its JSON.
    pub(crate) fn memory_bytes(&self) -> u64 {
        self.read_bytes + self.kv_bytes + self.form.memory_bytes(self.result_values)
    }

    pub(super) fn stored_bytes(&self) -> u64 {
        if self.form == OutputForm::Ref { self.result_bytes() } else { 0 }
    }

    pub(super) fn result_bytes(&self) -> u64 {
        self.result_values * RESULT_VALUE_BYTES
    }

    /// Has a large result stored instead of spelled out. Returns the form that was asked for, if it changes.
    pub(crate) fn store_if_large(&mut self) -> Option<OutputForm> {
        let is_changed = self.form != OutputForm::Ref && OutputForm::is_large(self.result_values);
        is_changed.then(|| std::mem::replace(&mut self.form, OutputForm::Ref))
    }
}
