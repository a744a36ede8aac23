//! A domain's running totals, against which an auditor can hold the sum of all shares.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::clock::{SECOND_US, power_mw};
use crate::poller::CounterSnapshot;
use crate::sensor::Channel;
use crate::{MeterInfo, MeterSource};

/// All that a domain's counter has shown to the process that began to read it at `since_us`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct MeterStatement {
    /// The domain's id.
    pub domain: String,
    /// What was read.
    pub source: MeterSource,
    /// The time of the first reading, in microseconds since 1970.
    pub since_us: u64,
    /// The time of the latest reading. `covered_us + uncovered_us` lies between the two.
    pub at_us: u64,
    /// The energy in the covered time, idle power and other processes included.
    pub energy_uj: u64,
    /// The time for which the counter worked.
    pub covered_us: u64,
    /// The time for which it did not. Its energy is unknown, and no share was taken from it.
    pub uncovered_us: u64,
    /// One for each channel.
    pub counters: Vec<CounterValue>,
}

/// Where a channel stood at a statement's `at_us`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct CounterValue {
    /// The file or NVML query.
    pub channel: String,
    /// In µJ, as a decimal string. It is missing during a fault.
    #[schema(required, pattern = "^[0-9]+$")]
    pub value: Option<String>,
    /// The value after which it starts again from 0, if it has one.
    #[schema(required, pattern = "^[0-9]+$")]
    pub range_uj: Option<String>,
    /// How often it has done so. While `uncovered_us` stands still, `energy_uj` grows as the channels' sum of
    /// `value + wraps × range_uj` does.
    pub wraps: u64,
}

#[derive(Default)]
pub(crate) struct StatementTotals {
    energy_uj: u64,
    covered_us: u64,
    uncovered_us: u64,
    /// `energy_uj` and `covered_us` when the present second began.
    second_began: (u64, u64),
    /// It changes once a second, as a sliding average would give finer readings away.
    pub(crate) recent_mw: Option<u64>,
}

impl StatementTotals {
    pub(crate) fn add_snapshot(&mut self, earlier: &CounterSnapshot, snapshot: &CounterSnapshot) {
        let length_us = snapshot.at_us - earlier.at_us;
        let Ok(energy_uj) = snapshot.energy_uj else {
            self.uncovered_us += length_us;
            self.second_began = (self.energy_uj, self.covered_us);
            self.recent_mw = None;
            return;
        };
        self.energy_uj += energy_uj;
        self.covered_us += length_us;
        let (began_uj, began_us) = self.second_began;
        if self.covered_us - began_us >= SECOND_US {
            self.recent_mw = Some(power_mw(self.energy_uj - began_uj, self.covered_us - began_us));
            self.second_began = (self.energy_uj, self.covered_us);
        }
    }

    pub(crate) fn statement(&self, info: &MeterInfo, channels: &[Channel], last: &CounterSnapshot) -> MeterStatement {
        let counter = |(index, channel): (usize, &Channel)| CounterValue {
            channel: channel.name.clone(),
            value: last.positions.get(index).map(|position| position.value.to_string()),
            range_uj: channel.quantity.range_uj().map(|range_uj| range_uj.to_string()),
            wraps: last.positions.get(index).map_or(0, |position| position.wraps),
        };
        MeterStatement {
            domain: info.domain.clone(),
            source: info.source,
            since_us: last.at_us - self.covered_us - self.uncovered_us,
            at_us: last.at_us,
            energy_uj: self.energy_uj,
            covered_us: self.covered_us,
            uncovered_us: self.uncovered_us,
            counters: channels.iter().enumerate().map(counter).collect(),
        }
    }
}
