//! The conformance corpus as launch lists, for a WebGPU driver outside this process, such as a browser.
//!
//! A case runs through the usual checks on a fabric that records its jobs instead of running them.
//! The other driver therefore needs to know nothing of GEMMs, models or their layouts.

mod recorder;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use joulemux_fabrics::{RunError, conform};
use joulemux_kernels::conformance::{self, Case, Expected, Input};
use joulemux_kernels::wgsl::{KernelSet, SEMANTICS_TEXT, Semantics, Shader, Target};
use joulemux_protocol::{ErrorCode, JobError};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::recorder::{Recorder, Recording};

/// The corpus, lowered for one set of WGSL kernels.
#[derive(Clone, Copy, Debug)]
pub struct LaunchLists(Target);

/// A set of WGSL kernels, and the lists that test it.
#[derive(Debug, Serialize, ToSchema)]
pub struct LaunchListIndex {
    /// `invocation` or `workgroup`.
    #[schema(value_type = String)]
    kernels: KernelSet,
    /// Identifies the cases.
    corpus_digest: String,
    /// Every shader that a list launches.
    shaders: Vec<ShaderSource>,
    /// The group of each list, by its number.
    lists: Vec<CaseGroup>,
}

/// One shader.
#[derive(Debug, Serialize, ToSchema)]
struct ShaderSource {
    /// What launches call it.
    #[schema(value_type = String)]
    name: Shader,
    /// WGSL, with the entry point `main`.
    source: String,
}

/// What a list tests.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum CaseGroup {
    Semantics,
    Gemm,
    Softmax,
    Decode,
    Refusal,
}

/// Jobs that fill an output, and what that output must be. It is made for the web UI of the same version, and its steps
/// change with the kernels.
#[derive(Debug, Serialize, ToSchema)]
pub struct LaunchList {
    #[serde(flatten)]
    recording: Recording,
    /// The code with which the input was refused, before any device could see it.
    #[schema(required)]
    refused: Option<&'static str>,
    /// The cases that it holds.
    checks: Vec<OutputCheck>,
}

/// One case, which judges a range of the output.
#[derive(Debug, Serialize, ToSchema)]
struct OutputCheck {
    name: String,
    /// Whether the kernels rely on it.
    required: bool,
    offset: usize,
    size_bytes: usize,
    /// It has one of `base64`, `sha256` and `refusal`.
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    expected: Expectation,
    /// Helps to read a difference.
    #[schema(required)]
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
struct SemanticsRows {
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
    pub fn index(self) -> LaunchListIndex {
        let kernels = self.0.set;
        let shaders = Shader::ALL.map(|name| ShaderSource { name, source: name.source(kernels) });
        let mut lists = vec![CaseGroup::Semantics];
        lists.extend(conformance::cases().iter().map(|case| match case.input {
            _ if case.refusal.is_some() => CaseGroup::Refusal,
            Input::Gemm(..) => CaseGroup::Gemm,
            Input::Softmax(_) => CaseGroup::Softmax,
            Input::Decode(_) => CaseGroup::Decode,
        }));
        LaunchListIndex { kernels, corpus_digest: conform::corpus_digest(), shaders: shaders.into(), lists }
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
        let internal =
            |detail| JobError::new(ErrorCode::Internal, format!("cannot lower the case {:?}: {detail}", case.name));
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
        let size_bytes = recording.output_bytes;
        let check =
            OutputCheck { name: case.name.clone(), required: true, offset: 0, size_bytes, expected, note: None };
        Ok(LaunchList { recording, refused, checks: vec![check] })
    }

    fn semantics(self) -> LaunchList {
        let semantics = Semantics::committed();
        let recorder = Recorder::new(self.0);
        recorder.record([semantics.job(self.0)], 4 * semantics.result_len());
        let cases: Vec<SemanticsRows> = serde_json::from_str(SEMANTICS_TEXT).expect("the committed cases parse");
        let mut end = 0;
        let check = |SemanticsRows { name, required, expression, advice, rows }| {
            let bytes: Vec<u8> = rows.iter().flat_map(|row| (row[3] as u32).to_le_bytes()).collect();
            let advice = advice.map(|advice| format!("; {advice}")).unwrap_or_default();
            end += bytes.len();
            OutputCheck {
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
