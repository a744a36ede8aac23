//! Runs the conformance corpus on a fabric.

use std::sync::Arc;

use joulemux_kernels::TensorPlan;
use joulemux_kernels::conformance::{self, Case, DecodeCase, DecodeStep, Expected, Input};
use joulemux_kernels::decode::Slot;
use serde::{Deserialize, Serialize};

use crate::fabric::kernel_digest;
use crate::{Fabric, FabricError, RunError, Sequences, run_tensor};

/// The result of one case.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// The case's name.
    pub name: String,
    /// Whether a difference refuses the fabric. Behaviour that no kernel relies on is only reported.
    pub required: bool,
    /// How the result differed from the expected one, if it did.
    pub difference: Option<String>,
}

impl Outcome {
    /// Whether this outcome keeps the fabric from being admitted.
    pub fn refuses(&self) -> bool {
        self.required && self.difference.is_some()
    }
}

/// Changes whenever the common cases do.
pub fn corpus_digest() -> String {
    kernel_digest(conformance::CORPUS_TEXT)
}

/// Runs the fabric's own cases and, unless one of those refuses it, the common ones.
pub fn run(fabric: &dyn Fabric) -> Result<Vec<Outcome>, FabricError> {
    let mut outcomes = fabric.own_cases()?;
    if outcomes.iter().any(Outcome::refuses) {
        return Ok(outcomes);
    }
    let expected = conformance::expected_outputs();
    for case in conformance::cases() {
        let difference = judge(fabric, &case, expected.get(&case.name))?;
        outcomes.push(Outcome { name: case.name, required: true, difference });
    }
    Ok(outcomes)
}

fn judge(fabric: &dyn Fabric, case: &Case, expected: Option<&Expected>) -> Result<Option<String>, FabricError> {
    Ok(match (output(fabric, &case.input), &case.refusal) {
        (Err(RunError::Fabric(error)), _) => return Err(error),
        (Err(RunError::Refused(refusal)), Some(code)) if refusal.code() == code => None,
        (Err(RunError::Refused(refusal)), _) => Some(format!("was refused as {}: {refusal}", refusal.code())),
        (Ok(_), Some(code)) => Some(format!("gave an output, expected the refusal {code}")),
        (Ok(output), None) => match expected {
            Some(expected) => expected.difference(&output),
            None => Some("the corpus holds no expected output".into()),
        },
    })
}

/// The bytes that a fabric gives for a case's input.
pub fn output(fabric: &dyn Fabric, input: &Input) -> Result<Vec<u8>, RunError> {
    match input {
        Input::Gemm(a, b) => Ok(run_tensor(fabric, &TensorPlan::gemm(&a.build()?, &b.build()?)?)?.bytes().to_vec()),
        Input::Softmax(x) => Ok(run_tensor(fabric, &TensorPlan::softmax(&x.build()?)?)?.bytes().to_vec()),
        Input::Decode(case) => decode_output(fabric, case),
    }
}

fn decode_output(fabric: &dyn Fabric, case: &DecodeCase) -> Result<Vec<u8>, RunError> {
    let mut sequences = Sequences::load(fabric, &Arc::new(case.plan()?))?;
    let mut output = Vec::new();
    for step in &case.steps {
        match step {
            DecodeStep::Run(runs) => output.extend_from_slice(bytemuck::cast_slice(&sequences.step(&case.rows(runs))?)),
            &DecodeStep::Copy(from, to, [first, end]) => {
                let rows = sequences.read_kv(Slot(from), first..end)?;
                sequences.write_kv(Slot(to), &rows)?;
                output.extend_from_slice(bytemuck::cast_slice(&[rows.keys, rows.values].concat()));
                output.extend([rows.key_exponents, rows.value_exponents].concat());
            }
        }
    }
    Ok(output)
}
