//! The conformance corpus as launch lists, for a WebGPU driver outside this process, such as a browser.
//!
//! A case runs through the usual checks on a fabric that records its jobs instead of running them.
//! The other driver therefore needs to know nothing of GEMMs, models or their layouts.

mod recorder;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use joulemux_fabrics::{RunError, conform};
use joulemux_kernels::conformance::{self, Case, Expected, Input};
use joulemux_kernels::wgsl::{KernelSet, SEMANTICS_TEXT, Semantics, Shader, Target};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::recorder::{Recorder, Recording};
use crate::JobError;

/// The corpus, lowered for one set of WGSL kernels.
#[derive(Clone, Copy, Debug)]
pub struct LaunchLists(Target);

/// Jobs that fill an output, and what that output must be. It serializes as the API's JSON.
#[derive(Debug, Serialize)]
pub struct LaunchList {
    #[serde(flatten)]
    recording: Recording,
    /// The code with which the input was refused, before any device could see it.
    refused: Option<&'static str>,
    checks: Vec<Check>,
}

/// One case, which judges a range of the output.
#[derive(Debug, Serialize)]
struct Check {
    name: String,
    required: bool,
    offset: usize,
    size_bytes: usize,
    expected: Expectation,
    /// Helps to read a difference.
    note: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Expectation {
    Refusal(String),
    #[serde(untagged)]
    Output(Expected),
}

#[derive(Deserialize)]
struct SemanticsCase {
    name: String,
    required: bool,
    expression: String,
    advice: Option<String>,
    rows: Vec<[i64; 4]>,
}

impl LaunchLists {
    /// For the set of kernels that has this name.
    pub fn new(kernels: &str) -> Result<Self, JobError> {
        let set = KernelSet::ALL.into_iter().find(|set| set.name() == kernels).ok_or_else(|| {
            let names = KernelSet::ALL.map(KernelSet::name).join(" or ");
            JobError::new(ErrorCode::NotFound, format!("there are no kernels named {kernels:?}; use {names}"))
        })?;
        Ok(Self(Target::new(set)))
    }

    /// The source of each shader, and the group of each list.
    pub fn index(self) -> Value {
        let shaders = Shader::ALL.map(|shader| json!({"name": shader, "source": shader.source(self.0.set)}));
        let group = |case: Case| match case.input {
            _ if case.refusal.is_some() => "refusal",
            Input::Gemm(..) => "gemm",
            Input::Softmax(_) => "softmax",
            Input::Decode(_) => "decode",
        };
        let groups: Vec<_> = ["semantics"].into_iter().chain(conformance::cases().into_iter().map(group)).collect();
        json!({"kernels": self.0.set, "corpus_digest": conform::corpus_digest(), "shaders": shaders, "lists": groups})
    }

    /// Number 0 holds all the cases of WGSL's integer semantics. Each later one holds one common case.
    pub fn list(self, number: usize) -> Result<LaunchList, JobError> {
        let Some(index) = number.checked_sub(1) else { return Ok(self.semantics()) };
        let cases = conformance::cases();
        let case = cases.get(index).ok_or_else(|| {
            JobError::new(ErrorCode::NotFound, format!("there is no list {number}; the last is {}", cases.len()))
        })?;
        self.common(case)
    }

    fn common(self, case: &Case) -> Result<LaunchList, JobError> {
        let internal = |detail| JobError::new(ErrorCode::Internal, format!("cannot lower the case {:?}: {detail}", case.name));
        let recorder = Recorder::new(self.0);
        let (recording, refused) = match conform::output(&recorder, &case.input) {
            Ok(_) => (recorder.finish(), None),
            Err(RunError::Refused(refusal)) => (Recording::default(), Some(refusal.code())),
            Err(RunError::Fabric(error)) => return Err(internal(error.to_string())),
        };
        let expected = match (&case.refusal, conformance::expected_outputs().remove(&case.name)) {
            (Some(code), _) => Expectation::Refusal(code.clone()),
            (None, Some(output)) => Expectation::Output(output),
            (None, None) => return Err(internal("the corpus holds no expected output".into())),
        };
        let (name, size_bytes) = (case.name.clone(), recording.output_bytes);
        let check = Check { name, required: true, offset: 0, size_bytes, expected, note: None };
        Ok(LaunchList { recording, refused, checks: vec![check] })
    }

    fn semantics(self) -> LaunchList {
        let (semantics, recorder) = (Semantics::committed(), Recorder::new(self.0));
        recorder.record([semantics.job(self.0)], 4 * semantics.result_len());
        let cases: Vec<SemanticsCase> = serde_json::from_str(SEMANTICS_TEXT).expect("the committed cases parse");
        let mut end = 0;
        let check = |SemanticsCase { name, required, expression, advice, rows }| {
            let bytes: Vec<u8> = rows.iter().flat_map(|row| (row[3] as u32).to_le_bytes()).collect();
            let advice = advice.map(|advice| format!("; {advice}")).unwrap_or_default();
            end += bytes.len();
            Check {
                name,
                required,
                offset: end - bytes.len(),
                size_bytes: bytes.len(),
                expected: Expectation::Output(Expected::Base64(BASE64_STANDARD.encode(&bytes))),
                note: Some(format!("each word is `{expression}` of one row of operands{advice}")),
            }
        };
        LaunchList { recording: recorder.finish(), refused: None, checks: cases.into_iter().map(check).collect() }
    }
}
