//! What all meters have in common: channels to read, and how fast and how well they follow the truth.

use std::path::Path;
use std::{fs, io};

use crate::clock::{SECOND_US, now_us};
use crate::{MeterError, MeterSource};

/// No package or board draws this much, so a reading that leaps above it is a fault.
pub(crate) const IMPOSSIBLE_MW: u64 = 5_000_000;

/// The hardware behind one domain. Its energy is the sum over its channels.
pub(crate) struct Sensor {
    pub(crate) source: MeterSource,
    pub(crate) scope: String,
    pub(crate) spec: SensorSpec,
    /// One for each of the spec's channels.
    pub(crate) readers: Vec<ChannelReader>,
    pub(crate) load: LoadReader,
}

pub(crate) type ChannelReader = Box<dyn Fn() -> Result<u64, String> + Send>;
pub(crate) type LoadReader = Box<dyn FnMut() -> Result<LoadCounters, MeterError> + Send>;

/// All that the arithmetic knows of a sensor.
#[derive(Clone)]
pub(crate) struct SensorSpec {
    pub(crate) channels: Vec<Channel>,
    /// The longest time that a working channel takes to update.
    pub(crate) tick_us: u64,
    pub(crate) accuracy_percent: u64,
    pub(crate) hardware: Hardware,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hardware {
    Host { cores: u64 },
    Gpu,
}

#[derive(Clone)]
pub(crate) struct Channel {
    pub(crate) name: String,
    pub(crate) quantity: Quantity,
}

#[derive(Clone, Copy)]
pub(crate) enum Quantity {
    /// A running total in µJ, which wraps after `range_uj` if it has one.
    Energy { range_uj: Option<u64> },
    /// Milliwatts, which describe a moment up to `lag_us` ago.
    Power { lag_us: u64 },
}

/// A value read at some moment between two times. They are far apart if the thread was preempted.
#[derive(Clone, Copy)]
pub(crate) struct ChannelSample {
    pub(crate) value: u64,
    pub(crate) earliest_us: u64,
    pub(crate) latest_us: u64,
}

/// Running totals of who has used the hardware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LoadCounters {
    /// The CPU time of all processes, or a GPU's busy time while it was shared.
    pub(crate) everyone_ns: u64,
    /// This process's CPU time. It is 0 for a GPU.
    pub(crate) own_ns: u64,
    /// The time for which another process had a GPU open.
    pub(crate) shared_ns: u64,
}

/// Why a domain has no counter or no better one, and what its owner can do about it.
#[derive(Clone)]
pub(crate) struct Limitation {
    pub(crate) reason: String,
    pub(crate) fix: String,
}

/// The best sensor that a domain has, and what kept it from a better one.
pub(crate) struct Discovery {
    pub(crate) sensor: Option<Sensor>,
    pub(crate) limitation: Option<Limitation>,
    /// The power that the hardware holds itself to.
    pub(crate) limit_mw: Option<u64>,
}

impl Discovery {
    pub(crate) fn nothing(limitation: Limitation) -> Self {
        Self { sensor: None, limitation: Some(limitation), limit_mw: None }
    }
}

impl Sensor {
    pub(crate) fn sample(&self) -> Vec<Result<ChannelSample, MeterError>> {
        let sample = |(read, channel): (&ChannelReader, &Channel)| {
            let earliest_us = now_us();
            let value = read().map_err(|cause| MeterError::Unreadable { counter: channel.name.clone(), cause })?;
            Ok(ChannelSample { value, earliest_us, latest_us: now_us() })
        };
        self.readers.iter().zip(&self.spec.channels).map(sample).collect()
    }
}

impl SensorSpec {
    /// Never under a second, because finer readings are a power side channel.
    pub(crate) fn shortest_window_us(&self) -> u64 {
        SECOND_US.max(20 * self.tick_us).max(5 * self.lag_us())
    }

    pub(crate) fn lag_us(&self) -> u64 {
        let lag_us = |channel: &Channel| match channel.quantity {
            Quantity::Power { lag_us } => lag_us,
            Quantity::Energy { .. } => 0,
        };
        self.channels.iter().map(lag_us).max().unwrap_or(0)
    }
}

impl Quantity {
    pub(crate) fn range_uj(self) -> Option<u64> {
        match self {
            Self::Energy { range_uj } => range_uj,
            Self::Power { .. } => None,
        }
    }
}

impl LoadCounters {
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            everyone_ns: self.everyone_ns.saturating_sub(earlier.everyone_ns),
            own_ns: self.own_ns.saturating_sub(earlier.own_ns),
            shared_ns: self.shared_ns.saturating_sub(earlier.shared_ns),
        }
    }

    /// It can be a little below zero, because the kernel counts everyone's time in coarser steps than ours.
    pub(crate) fn others_ns(self) -> f64 {
        self.everyone_ns as f64 - self.own_ns as f64
    }
}

pub(crate) fn read_number(file: &Path) -> io::Result<u64> {
    fs::read_to_string(file)?.trim().parse().map_err(|_| io::Error::other("it does not hold a number"))
}

/// A power limit from a sysfs file in µW, if it is there and believable.
pub(crate) fn read_limit_mw(file: &Path) -> Option<u64> {
    read_number(file).ok().map(|limit_uw| limit_uw / 1_000).filter(|limit_mw| (1_000..IMPOSSIBLE_MW).contains(limit_mw))
}
