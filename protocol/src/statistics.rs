//! Running totals since a service started.

use std::collections::BTreeMap;
use std::fmt;

use joulemux_scheduler::Method;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{JobOutcome, Op};

/// What a service has done since it started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Statistics {
    /// The energy of jobs, and apart from them that of `cross_check` and `calibration`.
    pub energy: Vec<EnergyTotal>,
    /// Receipts.
    pub jobs: Vec<JobCount>,
    /// The admitted fabrics.
    pub fabrics: Vec<FabricLoad>,
    /// Cross-checks that found a difference.
    pub mismatches: u64,
    /// What routing is expected to have saved. These are the router's predictions, and no measurement.
    pub predicted: PredictedEnergy,
    /// The totals at intervals over the last hour, the oldest first.
    pub history: Vec<TotalsSample>,
}

/// What energy was spent on: the jobs of an operation, or work that is no job's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EnergyUse {
    /// Measuring a fabric's power, or repeating a job for `measure`.
    Calibration,
    /// Probes, and cross-checks that no job of this machine asked for.
    CrossCheck,
    /// Generations.
    Decode,
    /// GEMMs.
    Gemm,
    /// Softmaxes.
    Softmax,
}

impl EnergyUse {
    /// Whether callers asked for it.
    pub fn is_job(self) -> bool {
        !matches!(self, Self::Calibration | Self::CrossCheck)
    }
}

impl From<Op> for EnergyUse {
    fn from(op: Op) -> Self {
        match op {
            Op::Gemm => Self::Gemm,
            Op::Softmax => Self::Softmax,
            Op::Decode => Self::Decode,
        }
    }
}

impl fmt::Display for EnergyUse {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The energy of one fabric, use and method.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct EnergyTotal {
    /// The fabric's id.
    pub fabric: String,
    /// What it was spent on.
    pub operation: EnergyUse,
    /// Where the figures come from.
    pub method: Method,
    /// What the work added to the machine's draw.
    pub above_idle_uj: u64,
    /// With its share of idle power.
    pub total_uj: u64,
}

/// The jobs of one operation that ended in one way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobCount {
    /// What they computed.
    pub operation: Op,
    /// How they ended.
    pub status: JobOutcome,
    /// How many.
    pub count: u64,
}

/// What a fabric is holding now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FabricLoad {
    /// The fabric's id.
    pub fabric: String,
    /// Jobs that are waiting or running there.
    pub queue_depth: u64,
    /// Positions in its KV caches.
    pub kv_tokens: u64,
}

/// The predicted energy of the jobs that were free to go to any fabric.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PredictedEnergy {
    /// How many.
    pub jobs: u64,
    /// Where they went.
    pub chosen_uj: u64,
    /// Had they all gone to one fabric.
    pub fixed: Vec<FixedFabricEnergy>,
}

/// The predicted energy on one fabric, over the jobs that it could have run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct FixedFabricEnergy {
    /// The fabric's id.
    pub fabric: String,
    /// How many jobs it could have run.
    pub jobs: u64,
    /// Had they gone there.
    pub energy_uj: u64,
    /// Where they went.
    pub chosen_uj: u64,
}

/// The running totals at one time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TotalsSample {
    /// Microseconds since 1970.
    pub at_us: u64,
    /// Receipts.
    pub jobs: u64,
    /// Of the jobs alone.
    pub above_idle_uj: u64,
    /// The part of that which no counter stands behind.
    pub estimated_uj: u64,
    /// The whole power of each domain that has a reading.
    pub power_mw: BTreeMap<String, u64>,
}
