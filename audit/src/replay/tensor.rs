//! Replaying a GEMM or a softmax.

use std::time::Instant;

use joulemux_fabrics::{RunError, run_tensor};
use serde_json::json;

use super::{Case, ReplayError, Replayed, other_input};
use crate::jobs::Task;
use crate::npy_to_operand;
use crate::tensors::{CheckedTask, TensorRef};

impl Case<'_> {
    pub(super) fn replay_tensor(self) -> Result<Replayed, ReplayError> {
        let request = match self.evidence.requests.first() {
            Some(json) => self.request(json, 0)?,
            None => self.request(self.request_of_files()?.as_bytes(), 0)?,
        };
        let Task::Tensor(task) = request.task else { return Err(self.other_op()) };
        let task = CheckedTask::offline(task, self.evidence.inputs)?;
        if self.predicate["op"] != task.op {
            return Err(self.other_op());
        }
        for (name, given) in task.describe_inputs() {
            let signed = &self.predicate["inputs"][&name];
            if ["dtype", "shape", "digest"].iter().any(|field| given[field] != signed[field]) {
                return Err(other_input(format!("{name} is {given}, but the receipt has {signed}")));
            }
        }

        let started = Instant::now();
        let tensor = run_tensor(&*self.fabric, &task.plan).map_err(|error| match error {
            RunError::Refused(refusal) => self.other_output(format!("these inputs have no result: {refusal}")),
            fault => fault.into(),
        })?;
        let (duration, digest) = (started.elapsed(), TensorRef::of(&tensor).to_string());
        let signed = &self.predicate["output"]["digest"];
        if *signed != digest {
            return Err(self.other_output(format!("the result is \"{digest}\", but the receipt has {signed}")));
        }
        Ok(self.agreed(digest, duration, None))
    }

    /// A job of `joulemux run` has files, and no request.
    fn request_of_files(&self) -> Result<String, ReplayError> {
        let op = &self.predicate["op"];
        let names: &[&str] = if op == "gemm" { &["a", "b"] } else { &["x"] };
        if names.len() != self.evidence.inputs.len() {
            let files: Vec<_> = names.iter().map(|name| format!("--input {}.npy", name.to_uppercase())).collect();
            return Err(ReplayError::Impossible(format!("give the job's request, or {}", files.join(" "))));
        }
        let mut job = json!({"op": op});
        for (name, file) in names.iter().zip(self.evidence.inputs) {
            job[name] = npy_to_operand(file).map_err(|error| error.in_field(name))?;
        }
        Ok(job.to_string())
    }
}
