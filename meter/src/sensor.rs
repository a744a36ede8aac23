//! What RAPL and NVML have in common: channels to read, and how fast and how well they follow the truth.

use std::time::{Duration, Instant};

use crate::{MeterError, Source};

/// No package or board draws this much, so a reading above it is a fault.
pub(crate) const IMPOSSIBLE_MW: u64 = 5_000_000;

/// The hardware behind one domain. Its energy is the sum over its channels.
pub(crate) struct Sensor {
    pub(crate) source: Source,
    pub(crate) scope: String,
    pub(crate) channels: Vec<Channel>,
    /// The longest time that a working channel takes to update.
    pub(crate) tick: Duration,
    pub(crate) poll_interval: Duration,
    pub(crate) accuracy_percent: u64,
}

pub(crate) struct Channel {
    pub(crate) name: String,
    pub(crate) quantity: Quantity,
    pub(crate) read: Box<dyn Fn() -> Result<u64, String> + Send + Sync>,
}

#[derive(Clone, Copy)]
pub(crate) enum Quantity {
    /// A running total in µJ, which wraps after `range_uj` if it has one.
    Energy { range_uj: Option<u64> },
    /// Milliwatts, which describe a moment up to `lag` ago.
    Power { lag: Duration },
}

/// A value read at some moment between two instants. They are far apart if the thread was preempted.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) value: u64,
    pub(crate) earliest: Instant,
    pub(crate) latest: Instant,
}

/// Why a domain has no counter or no better one, and what its owner can do about it.
#[derive(Clone)]
pub(crate) struct Shortfall {
    pub(crate) reason: String,
    pub(crate) fix: String,
}

/// The best sensor that a domain has, and what kept it from a better one.
pub(crate) struct Discovery {
    pub(crate) sensor: Option<Sensor>,
    pub(crate) shortfall: Option<Shortfall>,
}

impl Discovery {
    pub(crate) fn nothing(shortfall: Shortfall) -> Self {
        Self { sensor: None, shortfall: Some(shortfall) }
    }
}

impl Sensor {
    /// Never under a second, because finer readings are a power side channel.
    pub(crate) fn shortest_window(&self) -> Duration {
        let outlasting_lag = self.channels.iter().filter_map(|channel| match channel.quantity {
            Quantity::Power { lag } => Some(5 * lag),
            Quantity::Energy { .. } => None,
        });
        outlasting_lag.fold(Duration::from_secs(1).max(20 * self.tick), Duration::max)
    }
}

impl Channel {
    pub(crate) fn sample(&self) -> Result<Sample, MeterError> {
        let earliest = Instant::now();
        let value = (self.read)().map_err(|cause| MeterError::Unreadable { counter: self.name.clone(), cause })?;
        Ok(Sample { value, earliest, latest: Instant::now() })
    }
}
