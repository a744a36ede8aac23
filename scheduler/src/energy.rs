//! From time and power to joules. Predictions, receipts and auditors all use [`Power::charge`].

use std::fmt;
use std::iter::Sum;
use std::ops::Add;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Time;

/// No figure exceeds this, so that each is exact in any JSON parser.
pub(crate) const MAX_FIGURE: u64 = 1 << 48;

/// `value × factor ÷ divisor`, rounded up, from 1 to [`MAX_FIGURE`].
fn scale_up(value: u64, factor: u64, divisor: u64) -> u64 {
    // Routing is on every job's path, and 128-bit division is slow.
    match value.checked_mul(factor) {
        Some(product) => product.div_ceil(divisor).clamp(1, MAX_FIGURE),
        None => (u128::from(value) * u128::from(factor)).div_ceil(divisor.into()).min(MAX_FIGURE.into()) as u64,
    }
}

pub(crate) fn capped_sum(a: u64, b: u64) -> u64 {
    a.saturating_add(b).min(MAX_FIGURE)
}

/// Where a figure comes from, strongest first. A sum has the method of its weakest part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// A counter's change while this work alone drew on it.
    Measured,
    /// This work's share of a counter's change.
    Apportioned,
    /// Time at a power that a counter measured earlier on this device.
    Calibrated,
    /// Time at a published or assumed power. No counter was involved.
    Estimated,
}

impl fmt::Display for Method {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Which clock a power applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// The power is per busy core.
    CpuTime,
    /// The power is for the whole device.
    BusyTime,
}

/// The power that work draws from one domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Power {
    /// The power domain: `host`, or a GPU's.
    pub domain: String,
    /// The clock that the powers apply to.
    pub basis: Basis,
    /// Where the powers come from.
    pub method: Method,
    /// The power above idle. The energy is time_ns × active_mw / 1,000,000, rounded up.
    pub active_mw: u64,
    /// The idle power of what the work occupies: a core's share of the host, or the device.
    pub idle_mw: u64,
    /// The half-width of a 90% interval around `active_mw`.
    pub uncertainty_percent: u32,
    /// The digest of the signed calibration entry that the powers come from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(pattern = "^sha256:[0-9a-f]{64}$")]
    pub calibration: Option<String>,
}

impl Power {
    /// The reading of the clock that this power applies to.
    pub fn time_ns(&self, time: Time) -> u64 {
        match self.basis {
            Basis::CpuTime => time.cpu_ns,
            Basis::BusyTime => time.busy_ns,
        }
    }

    /// The energy of `time_ns` at this power. Each figure is rounded up, and is at least 1 µJ.
    pub fn charge(&self, time_ns: u64) -> Charge {
        let above_idle_uj = scale_up(time_ns, self.active_mw, 1_000_000);
        Charge {
            above_idle_uj,
            total_uj: scale_up(time_ns, self.active_mw.saturating_add(self.idle_mw), 1_000_000),
            uncertainty_uj: scale_up(above_idle_uj, self.uncertainty_percent.into(), 100),
        }
    }
}

/// An amount of energy. In a sum the errors are added whole, because parts that share a counter or
/// a rating err together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Charge {
    /// What the work added to the machine's draw.
    pub above_idle_uj: u64,
    /// With the work's share of idle power.
    pub total_uj: u64,
    /// The half-width of a 90% interval around `above_idle_uj`.
    pub uncertainty_uj: u64,
}

impl Add for Charge {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            above_idle_uj: capped_sum(self.above_idle_uj, other.above_idle_uj),
            total_uj: capped_sum(self.total_uj, other.total_uj),
            uncertainty_uj: capped_sum(self.uncertainty_uj, other.uncertainty_uj),
        }
    }
}

impl Sum for Charge {
    fn sum<I: Iterator<Item = Self>>(charges: I) -> Self {
        charges.fold(Self::default(), Add::add)
    }
}
