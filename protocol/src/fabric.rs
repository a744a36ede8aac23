//! What users are told about the fabrics.

use joulemux_kernels::FabricKind;
use joulemux_meter::MeterInfo;
use joulemux_scheduler::{Method, Operation};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Membership;

/// Every fabric, with the reason and the fix for each that is missing.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FabricList {
    /// This machine's, and then those of the other nodes.
    pub fabrics: Vec<FabricReport>,
    /// What went wrong in measuring their power.
    pub calibration_faults: Vec<String>,
    /// Present on a node of a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Membership>,
}

/// Whether a fabric is given work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FabricStatus {
    /// It is being opened, tested or timed.
    Starting,
    /// It passed the conformance cases.
    Admitted,
    /// It failed one.
    Refused,
    /// It gave a wrong result after it was admitted.
    Quarantined,
    /// It cannot be opened, or was lost.
    Unavailable,
}

/// One entry of `GET /v1/fabrics`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FabricReport {
    /// Such as `cuda:0`. A kind without devices goes by the kind's name.
    pub id: String,
    /// The node that has it, if that is another. The id then begins with its name and a slash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The kind of fabric.
    pub kind: FabricKind,
    /// The device's name, once it is open.
    #[schema(required)]
    pub device: Option<String>,
    /// The driver; on the CPU, the instruction set and the threads.
    #[schema(required)]
    pub driver: Option<String>,
    /// Whether it is given work.
    pub status: FabricStatus,
    /// Why it is not admitted, or why not with its preferred kernels.
    #[schema(required)]
    pub reason: Option<String>,
    /// What to do about that.
    #[schema(required)]
    pub fix: Option<String>,
    /// The meter of the silicon that it computes on.
    #[schema(required)]
    pub meter: Option<MeterInfo>,
    /// The whole of that meter's power over the last second or so, if it has a counter.
    #[schema(required)]
    pub power_mw: Option<u64>,
    /// Whether a counter has measured its power for every operation.
    pub power_measured: bool,
    /// Whether it has calibration left to do, which waits for an idle machine.
    pub calibrating: bool,
    /// The models whose weights are on it.
    pub models: Vec<String>,
    /// How many uploaded weights are packed on it.
    pub resident_weights: usize,
    /// Modules and pipelines compiled in this process.
    #[schema(required)]
    pub compilations: Option<u64>,
}

/// What the router has learned.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CostList {
    /// By fabric, operation, size and thread count.
    pub costs: Vec<CostReport>,
}

/// What the router expects of one size of one operation on one fabric.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CostReport {
    /// The fabric's id.
    pub fabric: String,
    /// What is done.
    pub operation: Operation,
    /// Multiply-adds and values moved; for a softmax, values; for a load or a move, bytes.
    pub size: u64,
    /// Host threads.
    pub threads: u32,
    /// The mean time of a run.
    pub duration_ns: u64,
    /// How much that time varies.
    pub spread_percent: u32,
    /// How many runs it rests on.
    pub samples: u32,
    /// Above idle, host and device together.
    pub energy_uj: u64,
    /// The half-width of a 90% interval, from the power alone.
    pub uncertainty_uj: u64,
    /// Where the power comes from.
    pub method: Method,
}
