//! A power domain: its meter, if it has one, and its rated watts.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::sensor::{Discovery, Sensor};
use crate::{MeterError, Rating, Window};

/// Where a domain's energy figures come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The CPU's energy counters, through Linux powercap.
    Rapl,
    /// An NVIDIA board's energy counter.
    NvmlEnergy,
    /// An NVIDIA board's power readings, integrated over time.
    NvmlPower,
    /// No sensor: only the domain's [`Rating`].
    Estimate,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Rapl => "rapl",
            Self::NvmlEnergy => "nvml_energy",
            Self::NvmlPower => "nvml_power",
            Self::Estimate => "estimate",
        })
    }
}

/// What a user is told about a domain's meter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeterInfo {
    /// An id that survives a restart: `host`, or `gpu-` and the card's UUID, PCI address or name.
    pub domain: String,
    /// Where its figures come from.
    pub source: Source,
    /// What is counted, such as `package-0 + dram`.
    pub scope: String,
    /// Why there is no counter, or no better one.
    pub reason: Option<String>,
    /// What to do about `reason`.
    pub fix: Option<String>,
}

/// Hardware that is metered as a whole: the host, or one GPU board.
pub struct Domain {
    info: MeterInfo,
    rating: Rating,
    sensor: Option<Arc<Sensor>>,
}

impl Domain {
    pub(crate) fn new(id: String, discovery: Discovery, rating: Rating, estimate_scope: &str) -> Self {
        let Discovery { sensor, shortfall } = discovery;
        let (source, scope) = match &sensor {
            Some(sensor) => (sensor.source, sensor.scope.clone()),
            None => (Source::Estimate, estimate_scope.to_owned()),
        };
        let (reason, fix) = shortfall.map(|shortfall| (shortfall.reason, shortfall.fix)).unzip();
        Self { info: MeterInfo { domain: id, source, scope, reason, fix }, rating, sensor: sensor.map(Arc::new) }
    }

    /// What the meter is and what it counts.
    pub fn info(&self) -> &MeterInfo {
        &self.info
    }

    /// Watts to estimate with. Every domain has them, since a counter can fail at any time.
    pub fn rating(&self) -> &Rating {
        &self.rating
    }

    /// Whether discovery found a sensor, so that windows can be measured.
    pub fn has_counter(&self) -> bool {
        self.sensor.is_some()
    }

    /// How long a window must stay open: at least 20 of the sensor's ticks, and at least a second.
    pub fn shortest_window(&self) -> Duration {
        self.sensor.as_ref().map_or(Duration::from_secs(1), |sensor| sensor.shortest_window())
    }

    /// Starts to measure. It blocks until the counter's next tick, so start the work after it returns.
    pub fn start_window(&self) -> Result<Window, MeterError> {
        let sensor = self.sensor.clone().ok_or_else(|| MeterError::NoCounter {
            domain: self.info.domain.clone(),
            reason: self.info.reason.clone().unwrap_or_default(),
        })?;
        Window::start(sensor)
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Domain").field("info", &self.info).field("rating", &self.rating).finish_non_exhaustive()
    }
}
