//! The predicates, as far as the checks read them. Other fields are ignored, since later versions add some.

use std::collections::BTreeMap;

use joulemux_meter::{MeterSource, MeterStatement, Share};
use joulemux_scheduler::{Policy, Power};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;

use super::FailedCheck;
use crate::Energy;

/// What an entry of the log is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "`description` says what each is")]
pub enum EntryKind {
    Receipt,
    CrossCheck,
    Calibration,
    Meter,
    Admission,
    Quarantine,
    KeyRotation,
    Settlement,
}

impl EntryKind {
    /// `None` for a type that this version does not know.
    pub(crate) fn of(predicate_type: &str) -> Option<Self> {
        Some(match predicate_type.strip_prefix("urn:joulemux:")?.strip_suffix(":v1")? {
            "receipt" => Self::Receipt,
            "cross_check" => Self::CrossCheck,
            "calibration" => Self::Calibration,
            "meter" => Self::Meter,
            "admission" => Self::Admission,
            "quarantine" => Self::Quarantine,
            "key_rotation" => Self::KeyRotation,
            "settlement" => Self::Settlement,
            _ => return None,
        })
    }

    /// What such an entry is, as a noun phrase.
    pub fn description(self) -> &'static str {
        match self {
            Self::Receipt => "a job's receipt",
            Self::CrossCheck => "a cross-check: a job computed again on a second fabric, and billed apart",
            Self::Calibration => "a calibration: a power that a counter measured, which receipts cite",
            Self::Meter => "a meter statement: all that one counter has shown to one process",
            Self::Admission => "an admission: a fabric's verdict on the conformance cases",
            Self::Quarantine => "a quarantine: a fabric taken out of service for a wrong result",
            Self::KeyRotation => "a key rotation: the end of one receipt key's range, and the start of the next",
            Self::Settlement => "a settlement: which of a job's attempts gave its result",
        }
    }
}

pub(crate) enum Claim {
    Receipt(Box<Receipt>),
    CrossCheck(CrossCheck),
    Calibration(Calibration),
    Meter(Meter),
    Admission(Admission),
    Quarantine(Quarantine),
    Settlement(Settlement),
    /// `joulemux_receipts` checks these.
    KeyRotation,
}

impl Claim {
    pub(crate) fn parse(kind: EntryKind, predicate: &str) -> Result<Self, FailedCheck> {
        match kind {
            EntryKind::Receipt => parse(predicate).map(Self::Receipt),
            EntryKind::CrossCheck => parse(predicate).map(Self::CrossCheck),
            EntryKind::Calibration => parse(predicate).map(Self::Calibration),
            EntryKind::Meter => parse(predicate).map(Self::Meter),
            EntryKind::Admission => parse(predicate).map(Self::Admission),
            EntryKind::Quarantine => parse(predicate).map(Self::Quarantine),
            EntryKind::Settlement => parse(predicate).map(Self::Settlement),
            EntryKind::KeyRotation => Ok(Self::KeyRotation),
        }
        .map_err(|detail| FailedCheck::new("content", &detail))
    }
}

/// The error names the field. Tracking paths is slow, so it is done only after a failure.
pub(super) fn parse<T: de::DeserializeOwned>(json: &str) -> Result<T, String> {
    serde_json::from_str(json)
        .or_else(|_| serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)))
        .map_err(|error| error.to_string())
}

#[derive(Deserialize)]
pub(crate) struct Receipt {
    pub(super) id: String,
    /// Both are present in a cluster.
    pub(super) node: Option<String>,
    pub(super) attempt: Option<u32>,
    pub(super) sent_by: Option<String>,
    pub(super) status: String,
    pub(super) op: String,
    pub(super) caller: String,
    #[serde(rename = "started_at", deserialize_with = "microseconds")]
    pub(super) started_us: u64,
    #[serde(rename = "finished_at", deserialize_with = "microseconds")]
    pub(super) finished_us: u64,
    pub(super) fabrics: Vec<Device>,
    pub(super) failures: Vec<de::IgnoredAny>,
    pub(super) routing_rule_version: u32,
    pub(super) policy: Policy,
    /// Present if the job has no result.
    pub(super) error: Option<de::IgnoredAny>,
    pub(super) fabric: Option<String>,
    /// Read only once the rule is known, since another rule may keep another record.
    pub(super) route: Option<Box<RawValue>>,
    pub(super) energy: Option<Energy>,
    pub(super) timing: Option<Timing>,
    pub(super) cross_check: Option<Verdict>,
    pub(super) output: Option<Tensor>,
    pub(super) model: Option<Model>,
    pub(super) steps: Option<Vec<Run>>,
    #[serde(default)]
    pub(super) reroutes: Vec<Box<RawValue>>,
    #[serde(default)]
    pub(super) fabric_schedule: Vec<String>,
}

/// A fabric, as `Member::describe` gives it.
#[derive(Deserialize)]
pub(super) struct Device {
    pub(super) id: String,
    pub(super) meter: DeviceMeter,
    pub(super) most_mw: BTreeMap<String, u64>,
    pub(super) host_cores: u64,
}

#[derive(Deserialize)]
pub(super) struct DeviceMeter {
    pub(super) domain: String,
    pub(super) source: MeterSource,
}

#[derive(Deserialize)]
pub(super) struct Timing {
    pub(super) queue_us: u64,
    pub(super) run_us: u64,
    pub(super) prefill_us: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct Verdict {
    pub(super) agreed: bool,
}

#[derive(Deserialize)]
pub(super) struct Tensor {
    pub(super) digest: String,
}

#[derive(Deserialize)]
pub(super) struct Model {
    pub(super) name: String,
}

/// Consecutive steps of a generation on one fabric.
#[derive(Deserialize)]
pub(super) struct Run {
    pub(super) fabric: String,
    pub(super) count: u32,
}

#[derive(Deserialize)]
pub(crate) struct CrossCheck {
    pub(super) node: Option<String>,
    /// Present if a job on another node asked for it.
    pub(super) caller: Option<String>,
    #[serde(rename = "started_at", deserialize_with = "microseconds")]
    pub(super) started_us: u64,
    #[serde(rename = "finished_at", deserialize_with = "microseconds")]
    pub(super) finished_us: u64,
    pub(super) fabrics: Vec<Device>,
    pub(super) energy: Energy,
}

#[derive(Deserialize)]
pub(crate) struct Calibration {
    pub(super) node: Option<String>,
    #[serde(rename = "finished_at", deserialize_with = "microseconds")]
    pub(super) finished_us: u64,
    pub(super) fabrics: (Device,),
    pub(super) draw: Power,
    pub(super) trials: Vec<Trial>,
}

#[derive(Deserialize)]
pub(super) struct Trial {
    pub(super) time_ns: u64,
    pub(super) above_idle_uj: u64,
    pub(super) share: Share,
}

#[derive(Deserialize)]
pub(crate) struct Meter {
    #[serde(rename = "finished_at", deserialize_with = "microseconds")]
    pub(super) finished_us: u64,
    pub(super) most_mw: u64,
    #[serde(flatten)]
    pub(super) statement: MeterStatement,
}

#[derive(Deserialize)]
pub(crate) struct Admission {
    #[serde(rename = "finished_at", deserialize_with = "microseconds")]
    pub(super) finished_us: u64,
    pub(super) fabric: String,
    pub(super) status: String,
}

#[derive(Deserialize)]
pub(crate) struct Quarantine {
    #[serde(rename = "in_doubt_since", deserialize_with = "microseconds")]
    pub(super) since_us: u64,
    #[serde(rename = "finished_at", deserialize_with = "microseconds")]
    pub(super) finished_us: u64,
    pub(super) fabric: String,
}

#[derive(Deserialize)]
pub(crate) struct Settlement {
    pub(super) job_id: String,
    #[serde(rename = "finished_at", deserialize_with = "microseconds")]
    pub(super) finished_us: u64,
    pub(super) attempts: Vec<Settled>,
}

#[derive(Deserialize)]
pub(super) struct Settled {
    pub(super) node: String,
    pub(super) attempt: u32,
    pub(super) sent_by: Option<String>,
    pub(super) ending: String,
}

fn microseconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let timestamp: jiff::Timestamp = String::deserialize(deserializer)?.parse().map_err(de::Error::custom)?;
    u64::try_from(timestamp.as_microsecond()).map_err(|_| de::Error::custom("it is before 1970"))
}
