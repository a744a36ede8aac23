//! Runs the conformance corpus on a fabric.

use std::sync::{Arc, LazyLock};

use joulemux_kernels::TensorPlan;
use joulemux_kernels::conformance::{self, Case, DecodeCase, DecodeStep, Expected, Input};
use joulemux_kernels::decode::Slot;

pub use crate::fabric::CaseOutcome;
use crate::fabric::kernel_digest;
use crate::{Fabric, FabricError, RunError, Sequences, StepOutput, run_tensor};

/// Changes whenever the common cases do.
pub fn corpus_digest() -> String {
    kernel_digest(conformance::CORPUS_TEXT)
}

/// Runs the fabric's own cases and, unless one of those refuses it, the common ones.
pub fn run(fabric: &dyn Fabric) -> Result<Vec<CaseOutcome>, FabricError> {
    let mut outcomes = fabric.own_cases()?;
    if outcomes.iter().any(CaseOutcome::refuses) {
        return Ok(outcomes);
    }
    let expected = conformance::expected_outputs();
    for case in conformance::cases() {
        let difference = check_case(fabric, &case, expected.get(&case.name))?;
        outcomes.push(CaseOutcome { name: case.name, required: true, difference });
    }
    Ok(outcomes)
}

/// A few small cases that between them run the kernels of one kind of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "each is named for its operation")]
pub enum Probe {
    GemmI8,
    GemmF32,
    Softmax,
    Decode,
}

impl Probe {
    /// Every kind of work.
    pub const ALL: [Self; 4] = [Self::GemmI8, Self::GemmF32, Self::Softmax, Self::Decode];

    fn case_names(self) -> &'static [&'static str] {
        match self {
            Self::GemmI8 => &["int8 extremes 1x65", "int8 extremes in tables"],
            Self::GemmF32 => &["f32 fused", "f32 subnormal inputs"],
            Self::Softmax => &["softmax rows of 257"],
            Self::Decode => &["decode heads of 80", "decode 4-bit and 6-bit weights"],
        }
    }
}

/// Runs a probe's cases. A difference is a [`FabricError::WrongResult`].
pub fn probe(fabric: &dyn Fabric, probe: Probe) -> Result<(), FabricError> {
    static CASES: LazyLock<Vec<(Probe, Case, Expected)>> = LazyLock::new(|| {
        let cases = conformance::cases();
        let mut expected = conformance::expected_outputs();
        let mut found = Vec::new();
        for probe in Probe::ALL {
            for &name in probe.case_names() {
                let case = cases.iter().find(|case| case.name == name).expect("the corpus has each probe's cases");
                found.push((probe, case.clone(), expected.remove(name).expect("no probe's case is refused")));
            }
        }
        found
    });
    for (_, case, expected) in CASES.iter().filter(|(of, ..)| *of == probe) {
        if let Some(difference) = check_case(fabric, case, Some(expected))? {
            return Err(FabricError::WrongResult(format!("it failed the probe \"{}\": {difference}", case.name)));
        }
    }
    Ok(())
}

fn check_case(fabric: &dyn Fabric, case: &Case, expected: Option<&Expected>) -> Result<Option<String>, FabricError> {
    Ok(match (output(fabric, &case.input), &case.refusal) {
        (Err(RunError::Fabric(FabricError::WrongResult(difference))), _) => Some(difference),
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
            DecodeStep::Run(runs) => {
                let StepOutput { logits, flags } = sequences.step_unchecked(&case.rows(runs))?;
                output.extend_from_slice(bytemuck::cast_slice(&[logits, flags].concat()));
            }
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
