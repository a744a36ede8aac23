//! What a job will take, worked out before any of it is spent.

use joulemux_engine::PreparedJob;
use joulemux_kernels::{GemmShape, Tensor};
use joulemux_protocol::{
    DecodeTask, ErrorCode, JobError, OutputForm, Task, TensorJson, TensorOperands, TensorRef, TensorTask,
    check_tensor_size,
};
use serde::{Deserialize, Serialize};

use crate::limits::Limits;
use crate::tensors::TensorStore;

/// Every result is int32 or float32.
const RESULT_VALUE_BYTES: u64 = 4;
/// The tokens that a generation without a set length adds may take one of this many shares of the memory.
const OPEN_ENDED_SHARES: u64 = 16;

/// The memory and the stored tensors of one job. `jobs.db` holds it for a queued job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ResourceEstimate {
    #[serde(rename = "refs")]
    pub(crate) stored_operands: Vec<TensorRef>,
    /// The memory of the inline operands, and of the stored ones that must be read.
    #[serde(rename = "read_bytes")]
    pub(crate) operand_bytes: u64,
    #[serde(default)]
    kv_bytes: u64,
    result_values: u64,
    form: OutputForm,
}

impl ResourceEstimate {
    /// From shapes alone, before any value is read. Refuses a task beyond the limits.
    pub(crate) fn of_tensors(
        task: &TensorTask,
        caller: &str,
        tensors: &TensorStore,
        limits: &Limits,
    ) -> Result<Self, JobError> {
        let mut estimate = Self::default();
        let mut shapes = Vec::new();
        for (field, operand) in task.operands.fields() {
            let shape = estimate.add_operand(operand, caller, tensors, limits);
            shapes.push(shape.map_err(|error| error.in_field(field))?);
        }
        let mut result_shape = shapes[0].clone();
        let mut depth = 0;
        if let TensorOperands::Gemm(_) = task.operands {
            if let Some(empty) = shapes.iter().find(|shape| shape.contains(&0)) {
                Tensor::element_count(empty)?;
            }
            let gemm = GemmShape::of(&shapes[0], &shapes[1]).map_err(|refusal| task.operands.blame(refusal))?;
            result_shape.pop();
            result_shape.push(gemm.n);
            depth = gemm.k as u64;
        }

        let values = result_shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size as u64));
        check_tensor_size(&result_shape, values.saturating_mul(RESULT_VALUE_BYTES), limits.tensor_bytes)
            .map_err(|error| error.about("the result"))?;
        let multiply_adds = values * depth;
        if multiply_adds > limits.multiply_adds {
            let cause =
                format!("a result of shape {result_shape:?} with K = {depth} takes {multiply_adds} multiply-adds");
            let fix = format!("the limit is {} (--max-multiply-adds), so split the job", limits.multiply_adds);
            return Err(JobError::new(ErrorCode::TooLarge, format!("{cause}; {fix}")));
        }
        Ok(Self { result_values: values, form: OutputForm::choose(task.output, values)?, ..estimate })
    }

    /// Shortens a generation that has no set length, whatever the load, and refuses one that could never fit.
    pub(crate) fn of_generation(
        task: &mut DecodeTask,
        prepared: &mut PreparedJob,
        limits: &Limits,
    ) -> Result<Self, JobError> {
        // Without its model, this machine holds none of its KV rows.
        let Some(size) = prepared.generation_size() else { return Ok(Self::default()) };
        let limit_bytes = limits.in_flight_bytes;
        let max_positions = limit_bytes / size.kv_bytes_per_position;
        let prompt_tokens = u64::from(size.prompt_tokens);
        if task.fit_context {
            let room = max_positions.saturating_sub(prompt_tokens).min(max_positions / OPEN_ENDED_SHARES).max(1);
            task.max_tokens = size.max_tokens.min(room.try_into().unwrap_or(u32::MAX));
            prepared.lower_max_tokens(task.max_tokens);
        }
        let positions = prompt_tokens + u64::from(task.max_tokens);
        if positions > max_positions {
            let cause = format!("prompt has {prompt_tokens} tokens and max_tokens is {}", task.max_tokens);
            let limit = format!("{limit_bytes} bytes (--max-job-memory-mib) hold the KV rows of {max_positions}");
            let error = JobError::new(ErrorCode::TooLarge, format!("{cause}, but {limit}; ask for less"));
            return Err(error.with_param("prompt"));
        }
        Ok(Self { kv_bytes: positions * size.kv_bytes_per_position, ..Self::default() })
    }

    /// The memory of the operands, the KV rows, the result and its JSON.
    pub(crate) fn memory_bytes(&self) -> u64 {
        self.operand_bytes + self.kv_bytes + result_memory_bytes(self.result_values, self.form)
    }

    /// What its result adds to the tensor store.
    pub(crate) fn stored_bytes(&self) -> u64 {
        if self.form == OutputForm::Ref { self.result_values * RESULT_VALUE_BYTES } else { 0 }
    }

    /// A durable job's large result goes to the tensor store, under the caller's quota, and is spelled out again when
    /// it is fetched. Returns the form for that, if the task now has another.
    pub(crate) fn store_large_result(&mut self, task: &mut Task) -> Option<OutputForm> {
        let Task::Tensor(task) = task else { return None };
        if self.form == OutputForm::Ref || !OutputForm::is_large(self.result_values) {
            return None;
        }
        task.output = Some(OutputForm::Ref);
        Some(std::mem::replace(&mut self.form, OutputForm::Ref))
    }

    /// Returns the operand's shape.
    fn add_operand(
        &mut self,
        operand: &TensorJson,
        caller: &str,
        tensors: &TensorStore,
        limits: &Limits,
    ) -> Result<Vec<usize>, JobError> {
        let Some(name) = operand.stored_ref()? else {
            let shape = operand.inline_shape(limits.tensor_bytes)?;
            self.operand_bytes += operand.inline_bytes(&shape);
            return Ok(shape);
        };
        let entry = tensors.entry(caller, name)?;
        self.stored_operands.push(name);
        if !tensors.is_cached(caller, name) {
            self.operand_bytes += entry.size_bytes();
        }
        Ok(entry.shape)
    }
}

/// The most memory that a result of this many values takes, with its JSON.
pub(crate) fn result_memory_bytes(values: u64, form: OutputForm) -> u64 {
    let json_bytes_per_value = match form {
        OutputForm::Data => 25,
        OutputForm::Base64 => 6,
        OutputForm::Ref => 0,
    };
    values * (RESULT_VALUE_BYTES + json_bytes_per_value)
}
