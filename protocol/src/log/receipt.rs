//! A job's receipt.

use std::collections::BTreeMap;
use std::fmt;

use joulemux_meter::MeterSource;
use joulemux_scheduler::{Decision, Policy};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Energy, ErrorCode, Op, TensorInfo, Timestamp};

/// The predicate of `urn:joulemux:receipt:v1`: what a job computed, where, why there, and for how much energy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    /// The job's id.
    pub id: String,
    /// How the job ended.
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
    /// What was asked for.
    pub op: Op,
    /// Who asked.
    pub caller: String,
    /// The caller's own text.
    #[schema(required)]
    pub nonce: Option<String>,
    /// When the job began.
    pub started_at: Timestamp,
    /// When its receipt was made.
    pub finished_at: Timestamp,
    /// The program that signed, and its version.
    pub software: String,
    /// Names the bits that every operation gives.
    pub arithmetic_version: u32,
    /// Names the rule that made `route`.
    pub routing_rule_version: u32,
    /// What the job asked of the router.
    pub policy: Policy,
    /// Each fabric that was used.
    pub fabrics: Vec<FabricIdentity>,
    /// The fabrics that failed the job, so that it moved.
    pub failures: Vec<FabricFailure>,

    /// Present if the job has no result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<ReceiptError>,

    /// The fabric that did most of the work. Like `route`, `energy` and `timing`, it is present if the job ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fabric: Option<String>,
    /// The first decision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub route: Option<Decision>,
    /// What the job drew, failed attempts included.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub energy: Option<Energy>,
    /// How long it waited and ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timing: Option<Timing>,

    /// Why the result is believed. It is present if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bit_identity: Option<BitIdentity>,
    /// What the second fabric found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cross_check: Option<CrossCheckVerdict>,

    /// The operands of a GEMM or a softmax, by their fields.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inputs: Option<BTreeMap<String, TensorInfo>>,
    /// The result of a GEMM or a softmax.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<TensorInfo>,

    /// A generation's model. It is present, with the fields about tokens and steps, if the generation has a result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<ModelIdentity>,
    /// The length of its prompt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_tokens: Option<u32>,
    /// The prompt tokens whose KV rows came from an earlier job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cached_tokens: Option<u32>,
    /// Where its steps ran, in order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<StepRun>>,
    /// The later decisions that moved it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reroutes: Option<Vec<Reroute>>,
    /// The fabrics that it was told to take in turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fabric_schedule: Option<Vec<String>>,
}

impl Receipt {
    /// Its id in the log. An attempt for another node leaves the job's own id to the job's owner.
    pub fn entry_id(&self) -> String {
        match (&self.sent_by, self.attempt) {
            (Some(_), Some(attempt)) => attempt_entry_id(&self.id, attempt),
            _ => self.id.clone(),
        }
    }
}

/// The id under which a node logs an attempt that it made for another.
pub fn attempt_entry_id(job_id: &str, attempt: u32) -> String {
    format!("{job_id}.{attempt}")
}

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobOutcome {
    /// It was stopped before its end.
    Cancelled,
    /// It ended with an error.
    Failed,
    /// It has its result.
    Succeeded,
}

impl fmt::Display for JobOutcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// An error without its detail, which may quote the caller's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ReceiptError {
    /// The kind of error.
    #[schema(value_type = String)]
    pub code: ErrorCode,
}

/// What a signed entry says of a fabric.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FabricIdentity {
    /// Such as `cuda:0`.
    pub id: String,
    /// The device's name.
    pub device: String,
    /// The driver; on the CPU, the instruction set and the threads.
    pub driver: String,
    /// Identifies the code of its kernels.
    pub kernel_digest: String,
    /// The meter of the silicon that computes.
    pub meter: MeterIdentity,
    /// The most that each of its domains can draw.
    #[serde(rename = "most_mw")]
    pub max_power_mw: BTreeMap<String, u64>,
    /// How many cores its machine has.
    pub host_cores: u64,
}

/// What a signed entry says of a meter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct MeterIdentity {
    /// The hardware that is metered as a whole.
    pub domain: String,
    /// Where its figures come from.
    pub source: MeterSource,
    /// What is counted, such as `package-0 + dram`.
    pub scope: String,
}

/// A fabric that failed a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FabricFailure {
    /// The fabric's id.
    pub fabric: String,
    /// How it failed.
    pub error: String,
}

/// How long a job waited and ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Timing {
    /// The wait for its fabrics.
    pub queue_us: u64,
    /// The time on them.
    pub run_us: u64,
    /// The part of `run_us` up to a generation's first token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefill_us: Option<u64>,
}

/// Why a result is believed to have the defined bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BitIdentity {
    /// It was computed once, on fabrics that passed the conformance cases.
    Admission,
    /// It was computed on a second fabric too.
    CrossCheck,
}

/// What computing a result on a second fabric showed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CrossCheckVerdict {
    /// The second fabric.
    pub fabric: String,
    /// Whether no difference was found at any point.
    pub agreed: bool,
    /// The fabrics that the reference showed to be wrong.
    pub quarantined: Vec<String>,
}

/// What a receipt says of a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ModelIdentity {
    /// Of a local model, the last component of its path.
    pub name: String,
    /// The digests of its files, null for those that it lacks, and as `commit` the hub's commit id.
    pub sha256: BTreeMap<String, Option<String>>,
    /// What was computed with: `int8`, or GGUF's quantised types, as in `Q4_K+Q6_K`. Arithmetic 1 had only `int8`, and omits it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub weight_format: Option<String>,
}

/// Consecutive steps of a generation on one fabric.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StepRun {
    /// The fabric's id.
    pub fabric: String,
    /// How many steps. The prefill is one.
    pub count: u32,
}

/// A later decision that moved a generation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Reroute {
    /// The steps done before it.
    pub step: u32,
    /// The decision.
    #[serde(flatten)]
    pub decision: Decision,
}
