//! An owner's part of a counter's change, with the evidence for it.
//!
//! These types go into signed receipts. Their numbers stay below 2^53, so that every JSON parser reads them alike,
//! and raw counter values are decimal strings.

use joulemux_util::scale;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::clock::{SECOND_US, energy_uj};
use crate::counter_tracker::CounterPosition;
use crate::poller::CounterSnapshot;
use crate::sensor::Channel;

/// Whether the work had a window on the counter to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Attribution {
    /// No other job drew on the window, and next to no other load.
    Measured,
    /// Others drew on it too.
    Apportioned,
}

/// The part of a counter's change that belongs to one job or trial.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Share {
    /// Whether the work was alone.
    pub method: Attribution,
    /// What the work added to the domain's draw. Never 0.
    pub above_idle_uj: u64,
    /// With the work's part, by weight, of the window's idle energy.
    pub total_uj: u64,
    /// Half the width of a 90% interval around `above_idle_uj`.
    pub uncertainty_uj: u64,
    /// What the figures follow from.
    pub window: Division,
}

/// A window on a counter, and how its energy was divided: `energy_uj` is `idle_uj`, `unexplained_uj` and the rest,
/// which belongs to the jobs in it by weight.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Division {
    /// The counter's last tick before the work began, in microseconds since 1970.
    pub start_us: u64,
    /// Its first tick after the work ended.
    pub end_us: u64,
    /// One for each channel.
    #[schema(min_items = 1)]
    pub readings: Vec<Readings>,
    /// The sum over the channels.
    pub energy_uj: u64,
    /// The idle power, lowered if it included load that had since stopped.
    pub idle_mw: u64,
    /// `idle_mw` over the window.
    pub idle_uj: u64,
    /// The CPU time of other processes, beyond a quiet machine's background. It is 0 for a GPU.
    pub other_load_cpu_ns: u64,
    /// The energy of other processes, and of joulemux's own work outside any finished task.
    pub unexplained_uj: u64,
    /// The energy that this work was expected to use.
    pub weight_uj: u64,
    /// The energy that all work in the window was expected to use.
    pub total_weight_uj: u64,
    /// What `total_uj` falls short by, because jobs with overlapping windows had already been given it.
    pub withheld_uj: u64,
}

/// One counter at both ends of a window, in µJ. A power sensor shows its running integral.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Readings {
    /// The file or NVML query.
    pub channel: String,
    /// The value at the start, as a decimal string.
    #[schema(pattern = "^[0-9]+$")]
    pub start: String,
    /// The value at the end, as a decimal string.
    #[schema(pattern = "^[0-9]+$")]
    pub end: String,
    /// The value after which it starts again from 0, if it has one.
    #[schema(required, pattern = "^[0-9]+$")]
    pub range_uj: Option<String>,
    /// How often it did so.
    pub wraps: u64,
    /// `end + wraps × range_uj − start`.
    pub energy_uj: u64,
}

impl Share {
    /// Confirms that the figures follow from the readings, or names the first that does not. It cannot show that the
    /// readings, the baseline or the weights are true.
    pub fn check(&self) -> Result<(), String> {
        let window = &self.window;
        window.check()?;
        let (above_idle_uj, idle_uj) = window.entitlement_uj();
        let total_uj = (above_idle_uj + idle_uj).checked_sub(window.withheld_uj).filter(|&total_uj| total_uj > 0);
        let total_uj = total_uj.ok_or("withheld_uj leaves nothing of the share")?;
        check_equal("total_uj", self.total_uj, total_uj)?;
        check_equal("above_idle_uj", self.above_idle_uj, above_idle_uj.min(total_uj))?;
        if self.method == Attribution::Measured && window.weight_uj != window.total_weight_uj {
            return Err("the share is called measured, but others had weight in its window".to_owned());
        }
        if self.uncertainty_uj == 0 {
            return Err("uncertainty_uj is 0, which no counter allows".to_owned());
        }
        Ok(())
    }
}

impl Division {
    /// The owner's energy above idle and its idle energy, before any is withheld.
    pub(crate) fn entitlement_uj(&self) -> (u64, u64) {
        let part = |whole_uj| scale(whole_uj, self.weight_uj, self.total_weight_uj);
        (part(self.energy_uj - self.idle_uj - self.unexplained_uj).max(1), part(self.idle_uj))
    }

    fn check(&self) -> Result<(), String> {
        let length_us = self.end_us.saturating_sub(self.start_us);
        if length_us < SECOND_US {
            return Err(format!("the window is {length_us} µs long, and must be at least a second"));
        }
        let mut counted_uj: u64 = 0;
        for (index, readings) in self.readings.iter().enumerate() {
            if self.readings[..index].iter().any(|earlier| earlier.channel == readings.channel) {
                return Err(format!("{} is counted twice", readings.channel));
            }
            readings.check()?;
            counted_uj = counted_uj.checked_add(readings.energy_uj).ok_or("the channels' sum overflows")?;
        }
        check_equal("energy_uj", self.energy_uj, counted_uj)?;
        check_equal("idle_uj", self.idle_uj, energy_uj(self.idle_mw, length_us))?;
        if self.idle_uj.saturating_add(self.unexplained_uj) >= self.energy_uj {
            return Err("idle_uj and unexplained_uj leave nothing of energy_uj".to_owned());
        }
        if !(1..=self.total_weight_uj).contains(&self.weight_uj) {
            return Err(format!("weight_uj is {}, not from 1 to {}", self.weight_uj, self.total_weight_uj));
        }
        Ok(())
    }
}

impl Readings {
    /// The readings at two snapshots with no fault between them.
    pub(crate) fn between(channels: &[Channel], first: &CounterSnapshot, last: &CounterSnapshot) -> Vec<Self> {
        let readings = |(channel, (&start, &end)): (&Channel, (&CounterPosition, &CounterPosition))| Self {
            channel: channel.name.clone(),
            start: start.value.to_string(),
            end: end.value.to_string(),
            range_uj: channel.quantity.range_uj().map(|range_uj| range_uj.to_string()),
            wraps: end.wraps - start.wraps,
            energy_uj: end.energy_since_uj(start, channel.quantity.range_uj()),
        };
        channels.iter().zip(first.positions.iter().zip(&last.positions)).map(readings).collect()
    }

    fn check(&self) -> Result<(), String> {
        let channel = &self.channel;
        let number = |text: &str| {
            text.parse::<u64>().map(u128::from).map_err(|_| format!("{text:?} is not a value of {channel}"))
        };
        let start = number(&self.start)?;
        let end = number(&self.end)?;
        let range = self.range_uj.as_deref().map(number).transpose()?;
        if range.map_or(self.wraps > 0, |range| start.max(end) > range) {
            return Err(format!("the readings of {channel} do not fit its range"));
        }
        if end + u128::from(self.wraps) * range.unwrap_or(0) != start + u128::from(self.energy_uj) {
            return Err(format!("{} µJ does not follow from the readings of {channel}", self.energy_uj));
        }
        Ok(())
    }
}

fn check_equal(name: &str, stated: u64, computed: u64) -> Result<(), String> {
    if stated == computed { Ok(()) } else { Err(format!("{name} is {stated}, but the readings give {computed}")) }
}
