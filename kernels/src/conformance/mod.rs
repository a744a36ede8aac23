//! The committed corpus of conformance cases, and the comparison of results with it.
//!
//! `corpus/cases.json` holds the inputs and the expected refusals, and `corpus/expected.json` the
//! bytes that the reference gives for the rest.

mod case;
mod expected;

pub use case::{Case, DecodeCase, DecodeStep, Input, TensorRecipe};
pub use expected::{Expected, first_difference};

use std::collections::HashMap;

const CASES: &str = include_str!("../../corpus/cases.json");
const EXPECTED: &str = include_str!("../../corpus/expected.json");

/// The corpus as text. A verdict holds only for the corpus that gave it.
pub const CORPUS_TEXT: [&str; 2] = [CASES, EXPECTED];

/// Every case.
pub fn cases() -> Vec<Case> {
    serde_json::from_str(CASES).expect("the committed cases parse")
}

/// The expected bytes of each case that is not refused, by its name.
pub fn expected_outputs() -> HashMap<String, Expected> {
    serde_json::from_str(EXPECTED).expect("the committed outputs parse")
}
