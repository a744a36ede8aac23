//! Cases of WGSL's integer semantics, which some drivers get wrong.

use serde::Deserialize;

use super::{Buffer, Read, Shader, ShaderJob, Target};

/// The cases as text. A verdict holds only for the cases that gave it.
pub const SEMANTICS_TEXT: &str = include_str!("../../corpus/wgsl_semantics.json");

/// One expression, and what the WGSL specification says that it gives.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SemanticsCase {
    /// Unique among the cases.
    pub name: String,
    /// Whether the kernels rely on it. They never use an unguarded form.
    pub required: bool,
    /// Over the operands: `a`, `b` and `c` as `u32`, and the same bits as `x`, `y` and `z` in `i32`.
    expression: String,
    /// The known cause of a difference, and its fix.
    advice: Option<String>,
    /// Three operands and the expected value. Only the low 32 bits of each count.
    rows: Vec<[i64; 4]>,
}

impl SemanticsCase {
    fn difference(&self, results: &[u32]) -> Option<String> {
        let ([a, b, c, expected], actual) = self.rows.iter().zip(results).find(|(row, got)| row[3] as u32 != **got)?;
        let actual = if *expected < 0 { i64::from(actual.cast_signed()) } else { i64::from(*actual) };
        let advice = self.advice.as_ref().map(|advice| format!(": {advice}")).unwrap_or_default();
        Some(format!("`{}` of ({a}, {b}, {c}) is {actual}, expected {expected}{advice}", self.expression))
    }
}

/// Every case, run as one launch.
#[derive(Clone, Debug)]
pub struct Semantics(Vec<SemanticsCase>);

impl Semantics {
    /// The cases of [`SEMANTICS_TEXT`].
    pub fn committed() -> Self {
        Self(serde_json::from_str(SEMANTICS_TEXT).expect("the committed cases parse"))
    }

    /// How many words the job reads.
    pub fn result_len(&self) -> usize {
        self.0.iter().map(|case| case.rows.len()).sum()
    }

    /// Evaluates every row of every case.
    pub fn job(&self, target: Target) -> ShaderJob<'static> {
        let rows = (0..).zip(&self.0).flat_map(|(number, case)| case.rows.iter().map(move |row| (number, row)));
        let words = rows.flat_map(|(number, &[a, b, c, _])| [number, a as u32, b as u32, c as u32]);
        let count = self.result_len();
        let mut job = ShaderJob::default();
        job.fill_scratch(Buffer::Input, words.flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        job.need_scratch(Buffer::Output, 4 * count);
        job.launches.push(target.launch(Shader::Semantics, [count, 1], &[], &[Buffer::Input, Buffer::Output], 0));
        job.reads.push(Read::whole(Buffer::Output, 4 * count));
        job
    }

    /// Each case, with a description of its first wrong result if it has one.
    pub fn compare(&self, mut results: &[u32]) -> Vec<(&SemanticsCase, Option<String>)> {
        assert_eq!(results.len(), self.result_len());
        let mut compared = Vec::new();
        for case in &self.0 {
            compared.push((case, case.difference(results)));
            results = &results[case.rows.len()..];
        }
        compared
    }

    /// The WGSL function that `semantics.wgsl` calls.
    pub(super) fn evaluate_source(&self) -> String {
        let arm = |(number, case): (usize, &SemanticsCase)| {
            format!("        case {number}u: {{ return u32({}); }}\n", case.expression)
        };
        format!(
            "fn evaluate(number: u32, a: u32, b: u32, c: u32, x: i32, y: i32, z: i32) -> u32 {{\n    \
             switch number {{\n{}        default: {{ return 0u; }}\n    }}\n}}\n",
            self.0.iter().enumerate().map(arm).collect::<String>()
        )
    }
}
