//! The answer to a job.

use joulemux_scheduler::{Decision, absolute_id};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::cross_check::{Verdict, Witness};
use super::journey::Itinerary;
use crate::Energy;
use crate::nodes::Attempt;
use crate::tensors::{OutputForm, Ref, TensorOutput};
use crate::transcript::{DecodeOutput, Transcript};

/// A job's result, where it ran and why, its energy, and its receipt. It serializes as the API's JSON.
#[derive(Debug, Serialize)]
pub struct Response {
    #[serde(flatten)]
    pub(super) signed: Signed,
    pub(super) warnings: Vec<String>,
    #[serde(flatten)]
    pub(super) output: Output,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) receipt: Option<Box<RawValue>>,
}

impl Response {
    /// `succeeded`, or `cancelled` if the job was stopped before its end.
    pub fn status(&self) -> &'static str {
        self.signed.status
    }

    /// A result that is named, and not spelled out.
    pub(crate) fn stored_output(&self) -> Option<Ref> {
        let Output::Tensor(TensorOutput { digest, form: OutputForm::Ref, .. }) = self.output else { return None };
        Some(digest)
    }

    /// Puts `node` into the id of each of its fabrics.
    pub(super) fn name_node(&mut self, node: &str) {
        let Signed { fabric, route, energy, cross_check, .. } = &mut self.signed;
        (*fabric, *route) = (absolute_id(node, fabric), route.clone().made_on(node));
        *cross_check = cross_check.take().map(|verdict| verdict.made_on(node));
        energy.name_node(node);
        if let Output::Generated(generated) = &mut self.output {
            generated.itinerary.name_node(node);
        }
    }
}

/// The fields that the response and the receipt's predicate share.
#[derive(Debug, Serialize)]
pub(super) struct Signed {
    pub(super) id: String,
    pub(super) status: &'static str,
    #[serde(flatten)]
    pub(super) attempt: Option<Attempt>,
    pub(super) fabric: String,
    pub(super) route: Decision,
    pub(super) energy: Energy,
    pub(super) timing: Timing,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cross_check: Option<Verdict>,
}

#[derive(Debug, Serialize)]
pub(super) struct Timing {
    pub(super) queue_us: u64,
    pub(super) run_us: u64,
    /// The part of `run_us` up to the first token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) prefill_us: Option<u64>,
}

#[derive(Debug, Serialize)]
pub(super) enum Output {
    #[serde(rename = "output")]
    Tensor(TensorOutput),
    #[serde(untagged)]
    Generated(Generated),
}

#[derive(Debug, Serialize)]
pub(super) struct Generated {
    output: DecodeOutput,
    #[serde(flatten)]
    pub(super) itinerary: Itinerary,
    seed: String,
    salt: String,
    /// As text, because these exact bytes are the receipt's subject.
    pub(super) transcript: String,
}

impl Generated {
    pub(super) fn new(transcript: Transcript, itinerary: Itinerary) -> Self {
        let text = serde_json::to_string(&transcript).expect("a transcript is plain data");
        let Transcript { output, sampling, salt, .. } = transcript;
        Self { output, itinerary, seed: sampling.seed, salt, transcript: text }
    }
}

/// A job that has its result, but no receipt yet.
pub(crate) struct Finished {
    pub(super) fabric: String,
    pub(super) route: Decision,
    pub(super) output: Output,
    /// What the receipt says of this kind of job: a JSON object.
    pub(super) claims: Value,
    pub(super) warnings: Vec<String>,
    pub(super) was_cancelled: bool,
    pub(super) check: Option<Verdict>,
    /// What `measure` found.
    pub(super) measured: Option<Energy>,
    /// Present if the job is to be cross-checked later.
    pub(super) sample: Option<Witness>,
}

impl Finished {
    pub(super) fn new(fabric: String, route: Decision, output: Output, claims: Value, warnings: Vec<String>) -> Self {
        Self {
            fabric,
            route,
            output,
            claims,
            warnings,
            was_cancelled: false,
            check: None,
            measured: None,
            sample: None,
        }
    }
}
