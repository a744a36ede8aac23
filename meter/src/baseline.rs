//! Learns a domain's idle power from the stretches in which no job uses it.

use joulemux_util::scale;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Readings;
use crate::clock::{SECOND_US, power_mw};
use crate::poller::CounterSnapshot;
use crate::sensor::SensorSpec;

/// A stretch is evaluated each time that it grows by a shortest window, and begins again after this many.
const MAX_WINDOWS: u64 = 4;
/// Idle power wanders by about this much even when nothing shows it.
const MIN_UNCERTAINTY: f64 = 0.01;
/// It drifts with temperature, by this share in a minute, up to [`MAX_DRIFT`].
const DRIFT_PER_MINUTE: f64 = 0.001;
const MAX_DRIFT: f64 = 0.1;
/// In choosing between stretches, a busy core and a minute of age count as these shares of uncertainty.
const COST_PER_CORE: f64 = 0.25;
const COST_PER_MINUTE: f64 = 0.02;

/// What a domain draws when joulemux gives it no work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Baseline {
    /// The power of the whole domain, including the background load.
    pub idle_mw: u64,
    /// Half the width of a 90% interval around `idle_mw`.
    pub uncertainty_mw: u64,
    /// The load of other processes meanwhile, in thousandths of a core or of a GPU.
    pub background_millicores: u64,
    /// The load of joulemux itself meanwhile, in the same unit.
    pub own_millicores: u64,
    /// What it was learned from.
    pub window: IdleWindow,
}

/// A stretch in which no job used the domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct IdleWindow {
    /// When it began, in microseconds since 1970.
    pub start_us: u64,
    /// When it ended, in microseconds since 1970.
    pub end_us: u64,
    /// The sum over the channels.
    pub energy_uj: u64,
    /// One for each channel.
    pub readings: Vec<Readings>,
}

impl Baseline {
    /// The uncertainty of using it at `at_us`.
    pub(crate) fn uncertainty_at_mw(&self, at_us: u64) -> f64 {
        let drift = (DRIFT_PER_MINUTE * self.age_minutes(at_us)).min(MAX_DRIFT);
        (self.uncertainty_mw as f64).hypot(drift * self.idle_mw as f64)
    }

    pub(crate) fn length_us(&self) -> u64 {
        self.window.end_us.saturating_sub(self.window.start_us).max(1)
    }

    fn age_minutes(&self, at_us: u64) -> f64 {
        at_us.abs_diff(self.window.end_us) as f64 / (60 * SECOND_US) as f64
    }

    fn cost(&self, at_us: u64) -> f64 {
        let cores = (self.background_millicores + self.own_millicores) as f64 / 1e3;
        let uncertainty = self.uncertainty_mw as f64 / self.idle_mw.max(1) as f64;
        uncertainty + COST_PER_CORE * cores + COST_PER_MINUTE * self.age_minutes(at_us)
    }

    /// `snapshots` are at least two, with no fault between them.
    fn over(snapshots: &[CounterSnapshot], spec: &SensorSpec) -> Self {
        let power = |snapshots: &[CounterSnapshot]| {
            let energy_uj = snapshots[1..].iter().flat_map(|snapshot| &snapshot.energy_uj).sum();
            power_mw(energy_uj, snapshots[snapshots.len() - 1].at_us - snapshots[0].at_us) as f64
        };
        let first = &snapshots[0];
        let last = &snapshots[snapshots.len() - 1];
        let middle = snapshots.len() / 2;
        let idle_mw = power(snapshots);
        let length_us = last.at_us - first.at_us;
        let unsteady_mw =
            if snapshots.len() > 2 { (power(&snapshots[..=middle]) - power(&snapshots[middle..])) / 2.0 } else { 0.0 };
        let misalignment = (first.slack_us as f64).hypot(last.slack_us as f64) / 2.0 / length_us as f64;
        let readings = Readings::between(&spec.channels, first, last);
        let energy_uj = readings.iter().map(|readings| readings.energy_uj).sum();
        let load = last.load.since(first.load);
        Self {
            idle_mw: idle_mw as u64,
            uncertainty_mw: unsteady_mw.hypot(idle_mw * misalignment.hypot(MIN_UNCERTAINTY)).ceil() as u64,
            background_millicores: scale(load.others_ns() as u64, 1, length_us),
            own_millicores: scale(load.own_ns, 1, length_us),
            window: IdleWindow { start_us: first.at_us, end_us: last.at_us, energy_uj, readings },
        }
    }
}

#[derive(Default)]
pub(crate) struct BaselineTracker {
    pub(crate) learned: Option<Baseline>,
    /// From an earlier process. It serves only until one is learned.
    pub(crate) stored: Option<Baseline>,
    stretch: Vec<CounterSnapshot>,
    windows_evaluated: u64,
}

impl BaselineTracker {
    pub(crate) fn baseline(&self) -> Option<&Baseline> {
        self.learned.as_ref().or(self.stored.as_ref())
    }

    /// `quiet_since_us` is when the effect of the last job had passed.
    pub(crate) fn add_snapshot(&mut self, snapshot: &CounterSnapshot, quiet_since_us: u64, spec: &SensorSpec) {
        let was_disturbed = self.stretch.first().is_some_and(|first| first.earliest_us < quiet_since_us);
        if was_disturbed || snapshot.energy_uj.is_err() || self.windows_evaluated == MAX_WINDOWS {
            self.stretch.clear();
            self.windows_evaluated = 0;
        }
        if snapshot.earliest_us < quiet_since_us || snapshot.positions.is_empty() {
            return;
        }
        self.stretch.push(snapshot.clone());
        if snapshot.at_us - self.stretch[0].at_us >= (self.windows_evaluated + 1) * spec.shortest_window_us() {
            self.windows_evaluated += 1;
            let fresh = Baseline::over(&self.stretch, spec);
            if self.learned.as_ref().is_none_or(|known| fresh.cost(snapshot.at_us) <= known.cost(snapshot.at_us)) {
                self.learned = Some(fresh);
            }
        }
    }
}
