//! Replaying a GEMM or a softmax.

use std::sync::Arc;
use std::time::Instant;

use joulemux_fabrics::{RunError, run_tensor};
use joulemux_protocol::{
    ErrorCode, JobError, Op, Operand, Task, TensorInputs, TensorJson, TensorOperands, TensorRef, npy,
};

use super::{Difference, JobToReplay, ReplayError, ReplayReport, as_json};

pub(super) fn replay(job: JobToReplay<'_>) -> Result<ReplayReport, ReplayError> {
    let receipt = &job.receipt;
    let operands = match job.requested_tasks(0)?.into_iter().next() {
        Some(Task::Tensor(task)) => task.operands,
        Some(Task::Decode(_)) => return Err(job.op_differs()),
        None => operands_of_files(receipt.op, job.files.inputs)?,
    };
    let inputs = read_operands(&operands, job.files.inputs)?;
    if operands.op() != receipt.op {
        return Err(job.op_differs());
    }
    for (field, given) in inputs.describe() {
        let signed = receipt.inputs.as_ref().and_then(|signed| signed.get(&field));
        if signed != Some(&given) {
            let detail = format!("{field} is {}, but the receipt has {}", as_json(&given), as_json(&signed));
            return Err(Difference::Input.because(detail));
        }
    }

    let plan = Arc::unwrap_or_clone(inputs.plan).with_arithmetic(job.arithmetic);
    let started = Instant::now();
    let tensor = run_tensor(&*job.fabric, &plan).map_err(|error| match error {
        RunError::Refused(refusal) => job.computed_output_differs(format!("these inputs have no result: {refusal}")),
        fault => fault.into(),
    })?;
    let duration = started.elapsed();

    let digest = TensorRef::of(&tensor);
    let signed = receipt.output.as_ref().map(|output| output.digest);
    if signed != Some(digest) {
        let detail = format!("the result is {}, but the receipt has {}", as_json(&digest), as_json(&signed));
        return Err(job.computed_output_differs(detail));
    }
    Ok(job.into_report(digest.to_string(), duration, None))
}

/// A job of `joulemux run` has files, and no request.
fn operands_of_files(op: Op, files: &[Vec<u8>]) -> Result<TensorOperands, ReplayError> {
    let operand = |field, file| TensorJson::from_npy(file).map_err(|error| error.in_field(field));
    let flags = match (op, files) {
        (Op::Gemm, [a, b]) => return Ok(TensorOperands::Gemm(Box::new([operand("a", a)?, operand("b", b)?]))),
        (Op::Gemm, _) => "--input A.npy --input B.npy",
        (_, [x]) => return Ok(TensorOperands::Softmax(Box::new(operand("x", x)?))),
        _ => "--input X.npy",
    };
    Err(ReplayError::Impossible(format!("give the job's request, or {flags}")))
}

/// The files stand in for the caller's stored tensors.
fn read_operands(operands: &TensorOperands, files: &[Vec<u8>]) -> Result<TensorInputs, JobError> {
    let mut stored = Vec::new();
    for file in files {
        stored.push(Operand::new(npy::read(file, &mut Vec::new())?, None));
    }
    operands.read(&|name| match stored.iter().find(|operand| operand.digest() == name) {
        Some(operand) => Ok(Arc::clone(operand)),
        None => Err(JobError::new(ErrorCode::NotFound, format!("no file holds the tensor {name}; add --input FILE"))),
    })
}
