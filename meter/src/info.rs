//! What users are told about a domain's meter.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Where a domain's energy figures come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MeterSource {
    /// The CPU's energy counters, through Linux powercap.
    Rapl,
    /// An NVIDIA board's energy counter.
    NvmlEnergy,
    /// An NVIDIA board's power readings, integrated over time.
    NvmlPower,
    /// An Intel card's energy counter, through Linux hwmon.
    HwmonEnergy,
    /// An AMD card's power readings through Linux hwmon, integrated over time.
    HwmonPower,
    /// No sensor: only published or assumed watts.
    Estimate,
}

impl fmt::Display for MeterSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Rapl => "rapl",
            Self::NvmlEnergy => "nvml_energy",
            Self::NvmlPower => "nvml_power",
            Self::HwmonEnergy => "hwmon_energy",
            Self::HwmonPower => "hwmon_power",
            Self::Estimate => "estimate",
        })
    }
}

/// The meter of a power domain: the host, or one GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct MeterInfo {
    /// An id that survives a restart: `host`, or `gpu-` and the card's UUID, PCI address or name.
    pub domain: String,
    /// Where its figures come from.
    pub source: MeterSource,
    /// What is counted, such as `package-0 + dram`.
    pub scope: String,
    /// Why there is no counter, or no better one.
    pub reason: Option<String>,
    /// What to do about `reason`.
    pub fix: Option<String>,
}
