//! The entries that are no job's receipt.

use joulemux_meter::{Baseline, MeterStatement, Share};
use joulemux_scheduler::{Operation, Power};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::FabricIdentity;
use crate::{Energy, TensorRef, Timestamp};

/// What every entry but a receipt and a key rotation has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct EntryHeader {
    /// The entry's id in the log.
    pub id: String,
    /// The program that signed, and its version.
    pub software: String,
    /// In a cluster, the node that signed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// When the entry was made.
    pub finished_at: Timestamp,
}

/// The predicate of `urn:joulemux:cross_check:v1`: a job computed again, and billed apart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CrossCheckEntry {
    /// What every entry has.
    #[serde(flatten)]
    pub header: EntryHeader,
    /// The job that was checked.
    pub job_id: String,
    /// What was found.
    pub status: CrossCheckStatus,
    /// The second fabric.
    pub fabric: String,
    /// The fabrics of this machine that made the result.
    pub checked: Vec<String>,
    /// The fabrics that the reference showed to be wrong.
    pub quarantined: Vec<String>,
    /// Each fabric that the check used.
    pub fabrics: Vec<FabricIdentity>,
    /// What the check drew.
    pub energy: Energy,
    /// When it began.
    pub started_at: Timestamp,
    /// The node whose job asked for it, if that is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_by: Option<String>,
    /// That job's caller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<String>,
    /// The digest that was checked: the subject of that job's receipt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claimed: Option<TensorRef>,
}

/// What a cross-check found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CrossCheckStatus {
    /// The second fabric got the same result.
    Agreed,
    /// It got another.
    Differed,
    /// It got none.
    Failed,
}

/// The predicate of `urn:joulemux:calibration:v1`: a power, and the trials that give it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CalibrationEntry {
    /// What every entry has.
    #[serde(flatten)]
    pub header: EntryHeader,
    /// The fabric's id.
    pub fabric: String,
    /// That fabric.
    #[schema(value_type = Vec<FabricIdentity>, min_items = 1, max_items = 1)]
    pub fabrics: [FabricIdentity; 1],
    /// What was repeated.
    pub operation: Operation,
    /// Its size, as the cost model counts it.
    pub size: u64,
    /// The host threads that it had.
    pub threads: u32,
    /// The power that was found.
    #[serde(rename = "draw")]
    pub power: Power,
    /// What it follows from.
    #[schema(min_items = 1)]
    pub trials: Vec<CalibrationTrial>,
}

/// Work that was repeated alone until a counter resolved it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CalibrationTrial {
    /// How often it ran.
    pub runs: u64,
    /// Of all the runs, on the clock of the power's `basis`.
    pub time_ns: u64,
    /// The fabric's own part of the share's.
    pub above_idle_uj: u64,
    /// The readings, and their division.
    pub share: Share,
}

/// The predicate of `urn:joulemux:meter:v1`: all that one counter has shown to the process that began at `since_us`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct MeterEntry {
    /// What every entry has.
    #[serde(flatten)]
    pub header: EntryHeader,
    /// The counter's totals.
    #[serde(flatten)]
    pub statement: MeterStatement,
    /// What is counted, such as `package-0 + dram`.
    pub scope: String,
    /// The domain's idle power, if it is known.
    #[schema(required)]
    pub baseline: Option<Baseline>,
    /// The most that the domain can draw.
    #[serde(rename = "most_mw")]
    pub max_power_mw: u64,
}

/// The predicate of `urn:joulemux:admission:v1`: a fabric's verdict on the conformance cases.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AdmissionEntry {
    /// What every entry has.
    #[serde(flatten)]
    pub header: EntryHeader,
    /// The fabric's id.
    pub fabric: String,
    /// That fabric.
    pub fabrics: Vec<FabricIdentity>,
    /// The verdict.
    pub status: AdmissionStatus,
    /// Why it is refused.
    #[schema(required)]
    pub reason: Option<String>,
    /// Whether an operator had it tested after a quarantine.
    pub readmission: bool,
    /// How many cases ran.
    pub cases: usize,
    /// Identifies the cases.
    pub corpus_digest: String,
    /// Names the bits that the cases expect.
    pub arithmetic_version: u32,
}

/// Whether a fabric passed the conformance cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AdmissionStatus {
    /// It passed every one.
    Admitted,
    /// It failed one.
    Refused,
}

/// The predicate of `urn:joulemux:quarantine:v1`: a fabric gave a wrong result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct QuarantineEntry {
    /// What every entry has.
    #[serde(flatten)]
    pub header: EntryHeader,
    /// The fabric's id.
    pub fabric: String,
    /// That fabric.
    pub fabrics: Vec<FabricIdentity>,
    /// The job that showed the fault. It is absent if a test did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job_id: Option<String>,
    /// What was wrong.
    pub reason: String,
    /// When the fabric was last seen to be right.
    pub in_doubt_since: Timestamp,
    /// The latest of the jobs that it has worked on since.
    pub in_doubt: Vec<String>,
}

/// The predicate of `urn:joulemux:settlement:v1`: which of a job's attempts gave its result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SettlementEntry {
    /// What every entry has. Its `node` is the job's owner.
    #[serde(flatten)]
    pub header: EntryHeader,
    /// The job's id.
    pub job_id: String,
    /// Who asked for the job.
    pub caller: String,
    /// In the order in which they began.
    pub attempts: Vec<SettledAttempt>,
}

/// An attempt at a job, as the job's owner saw it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SettledAttempt {
    /// The node that was to run it.
    pub node: String,
    /// Its number, from 1.
    pub attempt: u32,
    /// The node that sent it, if that is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_by: Option<String>,
    /// The fabric that it was routed to.
    pub fabric: String,
    /// What became of it.
    pub ending: AttemptEnding,
}

/// What became of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AttemptEnding {
    /// It gave the job's result.
    Chosen,
    /// Nothing more was heard of it.
    Lost,
    /// Its node did not finish it, and said so.
    Declined,
    /// It left a receipt, but its result was lost.
    #[serde(rename = "spent")]
    ResultLost,
    /// It finished after another.
    #[serde(rename = "beaten")]
    Superseded,
}
