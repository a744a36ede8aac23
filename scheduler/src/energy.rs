//! From time and power to joules, each figure with the method that produced it.

use serde::{Deserialize, Serialize};

use crate::Time;

/// No figure exceeds this, so that sums of them stay exact in any JSON parser.
const MAX_FIGURE: u64 = 1 << 48;

/// Where a figure comes from, strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// Time at a power that a counter measured earlier on this device.
    Calibrated,
    /// Time at a published or assumed power. No counter was involved.
    Estimated,
}

/// Which clock a power applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// The power is per busy core.
    CpuTime,
    /// The power is for the whole device.
    BusyTime,
}

/// The power that work draws from one domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Draw {
    /// The meter's domain.
    pub domain: String,
    /// The clock that the powers apply to.
    pub basis: Basis,
    /// Where the powers come from.
    pub method: Method,
    /// Above idle.
    pub active_mw: u64,
    /// The idle power of what the work occupies: a core's share of the host, or the device.
    pub idle_mw: u64,
    /// The half-width of a 90% interval around `active_mw`.
    pub uncertainty_percent: u32,
}

/// The energy of one fabric's time at one power.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Part {
    fabric: String,
    #[serde(flatten)]
    draw: Draw,
    time_ns: u64,
    above_idle_uj: u64,
    total_uj: u64,
    uncertainty_uj: u64,
}

/// A sum of parts, which carries the method of the weakest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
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
    /// What was summed.
    pub parts: Vec<Part>,
}

/// Collects time by fabric and power, so that rounding happens once per part.
#[derive(Clone, Debug, Default)]
pub struct Bill(Vec<(String, Draw, u64)>);

impl Bill {
    /// Charges `time` on `fabric` at `draw`.
    pub fn charge(&mut self, fabric: &str, draw: &Draw, time: Time) {
        let time_ns = match draw.basis {
            Basis::CpuTime => time.cpu_ns,
            Basis::BusyTime => time.busy_ns,
        };
        match self.0.iter_mut().find(|line| line.0 == fabric && line.1 == *draw) {
            Some((_, _, total_ns)) => *total_ns = total_ns.saturating_add(time_ns),
            None => self.0.push((fabric.into(), draw.clone(), time_ns)),
        }
    }

    /// The sum, or `None` if nothing was charged: no reading is never zero joules.
    pub fn energy(&self) -> Option<Energy> {
        let parts: Vec<Part> = self.0.iter().map(|(fabric, draw, time_ns)| part(fabric, draw, *time_ns)).collect();
        let sum = |figure: fn(&Part) -> u64| parts.iter().map(figure).sum::<u64>().min(MAX_FIGURE);
        Some(Energy {
            method: parts.iter().map(|part| part.draw.method).max()?,
            above_idle_uj: sum(|part| part.above_idle_uj),
            total_uj: sum(|part| part.total_uj),
            uncertainty_uj: sum(|part| part.uncertainty_uj),
            parts,
        })
    }
}

fn part(fabric: &str, draw: &Draw, time_ns: u64) -> Part {
    let scaled = |value: u64, factor: u64, divisor: u128| {
        (u128::from(value) * u128::from(factor)).div_ceil(divisor).clamp(1, MAX_FIGURE.into()) as u64
    };
    let above_idle_uj = scaled(time_ns, draw.active_mw, 1_000_000);
    Part {
        fabric: fabric.into(),
        draw: draw.clone(),
        time_ns,
        above_idle_uj,
        total_uj: scaled(time_ns, draw.active_mw + draw.idle_mw, 1_000_000),
        uncertainty_uj: scaled(above_idle_uj, draw.uncertainty_percent.into(), 100),
    }
}
