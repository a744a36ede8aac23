//! A job's joules: its parts, each with the method and the evidence that produced it.

use joulemux_meter::{Attribution, Share};
use joulemux_scheduler::{Basis, Charge, Method, Power};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A sum of parts, which carries the method of the weakest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Energy {
    /// The weakest part's method.
    pub method: Method,
    /// What the work added to the machine's draw. At least 1.
    pub above_idle_uj: u64,
    /// With the work's share of idle power.
    pub total_uj: u64,
    /// The half-width of a 90% interval around `above_idle_uj`. The parts' errors are added whole,
    /// because parts that share a counter or a rating err together.
    pub uncertainty_uj: u64,
    /// One for each fabric, domain and power.
    #[schema(min_items = 1)]
    pub parts: Vec<EnergyPart>,
}

/// The figures of some energy, without its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct EnergySummary {
    /// The weakest part's method.
    pub method: Method,
    /// What the work added to the machine's draw.
    pub above_idle_uj: u64,
    /// With the work's share of idle power.
    pub total_uj: u64,
    /// The half-width of a 90% interval around `above_idle_uj`.
    pub uncertainty_uj: u64,
}

/// What one fabric drew from one domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct EnergyPart {
    /// The fabric's id.
    pub fabric: String,
    /// What the figures follow from.
    #[serde(flatten)]
    pub evidence: EnergyEvidence,
    /// The work's time, on the clock of its `basis`.
    pub time_ns: u64,
    /// The figures.
    #[serde(flatten)]
    pub charge: Charge,
}

/// What the figures of a part follow from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum EnergyEvidence {
    /// A share of a counter's window.
    Counter {
        /// The counter's domain.
        domain: String,
        /// The clock of `time_ns`.
        basis: Basis,
        /// `measured` or `apportioned`, as the share is.
        method: Method,
        /// The domain's idle power in the window.
        idle_mw: u64,
        /// The share is for this many runs, and the part for one.
        repeats: u64,
        /// The readings, and their division.
        share: Box<Share>,
    },
    /// The power at which the time is charged.
    Power(Power),
}

impl Energy {
    /// `None` if there is no part: no reading is never zero joules.
    pub fn of(parts: Vec<EnergyPart>) -> Option<Self> {
        let method = parts.iter().map(EnergyPart::method).max()?;
        let Charge { above_idle_uj, total_uj, uncertainty_uj } = parts.iter().map(|part| part.charge).sum();
        Some(Self { method, above_idle_uj, total_uj, uncertainty_uj, parts })
    }
}

impl EnergyPart {
    /// A time that is charged at a known power.
    pub fn at_power(fabric: &str, power: Power, time_ns: u64) -> Self {
        Self { fabric: fabric.into(), charge: power.charge(time_ns), evidence: EnergyEvidence::Power(power), time_ns }
    }

    /// Where its figures come from.
    pub fn method(&self) -> Method {
        match &self.evidence {
            EnergyEvidence::Counter { method, .. } | EnergyEvidence::Power(Power { method, .. }) => *method,
        }
    }

    /// The hardware that it was drawn from.
    pub fn domain(&self) -> &str {
        match &self.evidence {
            EnergyEvidence::Counter { domain, .. } | EnergyEvidence::Power(Power { domain, .. }) => domain,
        }
    }

    /// The clock of its time.
    pub fn basis(&self) -> Basis {
        match &self.evidence {
            EnergyEvidence::Counter { basis, .. } | EnergyEvidence::Power(Power { basis, .. }) => *basis,
        }
    }
}

/// The method of a part that rests on this share.
pub fn counter_method(share: &Share) -> Method {
    match share.method {
        Attribution::Measured => Method::Measured,
        Attribution::Apportioned => Method::Apportioned,
    }
}

/// One run's charge, from the counter's share for `repeats` of them.
pub fn counter_charge(share: &Share, repeats: u64) -> Charge {
    Charge {
        above_idle_uj: share.above_idle_uj.div_ceil(repeats),
        total_uj: share.total_uj.div_ceil(repeats),
        uncertainty_uj: share.uncertainty_uj.div_ceil(repeats),
    }
}
