//! The answer to a job.

use joulemux_receipts::Bundle;
use joulemux_scheduler::Decision;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::{
    CrossCheckVerdict, DecodeOutput, Energy, JobOutcome, Receipt, Reroute, StepRun, TensorOutput, Timing,
    TranscriptText,
};

/// A job's result, where it ran and why, its energy, and its receipt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobResponse {
    /// The id of the job and of its receipt.
    pub id: String,
    /// `succeeded`, or `cancelled` if a generation was stopped before its end.
    pub status: JobOutcome,
    /// In a cluster, the node that ran it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// In a cluster, its number among the job's attempts, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    /// The node that owns the job, if that is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_by: Option<String>,
    /// The fabric that did most of the work.
    pub fabric: String,
    /// The first decision.
    pub route: Decision,
    /// What the job drew, failed attempts included.
    pub energy: Energy,
    /// How long it waited and ran.
    pub timing: Timing,
    /// What the second fabric found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cross_check: Option<CrossCheckVerdict>,
    /// What was rounded, moved or left out. They are not signed.
    pub warnings: Vec<String>,
    /// The result.
    pub output: JobOutput,
    /// Where a generation's steps ran, in order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<StepRun>>,
    /// The later decisions that moved a generation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reroutes: Option<Vec<Reroute>>,
    /// The prompt tokens whose KV rows came from an earlier job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cached_tokens: Option<u32>,
    /// A generation's seed, in decimal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seed: Option<String>,
    /// The salt of its transcript.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub salt: Option<String>,
    /// The subject of its receipt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transcript: Option<TranscriptText>,
    /// The signed receipt. Every response that leaves the service has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Bundle>,
}

/// What a job computed, before it is put into a response.
#[derive(Clone, Debug)]
pub enum JobResult {
    /// Of a GEMM or a softmax.
    Tensor(TensorOutput),
    /// Of a generation.
    Generation(TranscriptText),
}

impl JobResponse {
    /// The response that repeats this receipt, which is not yet signed. `None` if the receipt is of a job that never ran.
    pub fn new(receipt: &Receipt, result: JobResult, mut warnings: Vec<String>) -> Option<Self> {
        for failure in &receipt.failures {
            warnings.push(format!("{} failed, so the job moved: {}", failure.fabric, failure.error));
        }
        for fabric in receipt.cross_check.iter().flat_map(|verdict| &verdict.quarantined) {
            warnings.push(format!("{fabric} gave a wrong result, which was discarded, and is quarantined"));
        }
        let (output, transcript) = match result {
            JobResult::Tensor(tensor) => (JobOutput::Tensor(tensor), None),
            JobResult::Generation(transcript) => (JobOutput::Decode(transcript.output.clone()), Some(transcript)),
        };
        Some(Self {
            id: receipt.id.clone(),
            status: receipt.status,
            node: receipt.node.clone(),
            attempt: receipt.attempt,
            sent_by: receipt.sent_by.clone(),
            fabric: receipt.fabric.clone()?,
            route: receipt.route.clone()?,
            energy: receipt.energy.clone()?,
            timing: receipt.timing?,
            cross_check: receipt.cross_check.clone(),
            warnings,
            output,
            steps: receipt.steps.clone(),
            reroutes: receipt.reroutes.clone(),
            cached_tokens: receipt.cached_tokens,
            seed: transcript.as_ref().map(|transcript| transcript.sampling.seed.clone()),
            salt: transcript.as_ref().map(|transcript| transcript.salt.clone()),
            transcript,
            receipt: None,
        })
    }
}

/// The `output` of a response.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
pub enum JobOutput {
    /// Of a GEMM or a softmax.
    Tensor(TensorOutput),
    /// Of a generation.
    Decode(DecodeOutput),
}

impl<'de> Deserialize<'de> for JobOutput {
    /// An untagged enum would first copy each of a tensor's values into a tree.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Tag {
            dtype: Option<de::IgnoredAny>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let output = match Tag::deserialize(&*json).map_err(de::Error::custom)?.dtype {
            Some(_) => TensorOutput::deserialize(&*json).map(Self::Tensor),
            None => DecodeOutput::deserialize(&*json).map(Self::Decode),
        };
        output.map_err(de::Error::custom)
    }
}

/// Where a job would run now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RouteResponse {
    /// The winner.
    pub fabric: String,
    /// The decision.
    pub route: Decision,
}

impl From<Decision> for RouteResponse {
    fn from(route: Decision) -> Self {
        Self { fabric: route.fabric.clone(), route }
    }
}
