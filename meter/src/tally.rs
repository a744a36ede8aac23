//! Turns one channel's samples into energy, or says why they cannot be trusted. It reads no clock and no device.

use std::time::{Duration, Instant};

use crate::MeterError;
use crate::sensor::{IMPOSSIBLE_MW, Quantity, Sample};

/// A counter is frozen once it stands still for this many ticks, and for at least [`SHORTEST_FREEZE`].
const FREEZE_TICKS: u32 = 5;
const SHORTEST_FREEZE: Duration = Duration::from_millis(250);
/// A drop is a wrap only if the power that implies is at most this many times the highest seen without a drop.
const WRAP_POWER_MARGIN: u64 = 4;
/// Power is not interpolated across a longer gap.
const LONGEST_POWER_GAP: Duration = Duration::from_secs(1);

pub(crate) struct Tally {
    name: String,
    quantity: Quantity,
    tick: Duration,
    last: Sample,
    /// The counter took its present value after this instant. It is unknown until the counter first moves.
    moved_after: Option<Instant>,
    /// The counter has had its present value since this instant, if not longer.
    still_since: Instant,
    sums: Sums,
}

/// What has been gathered since the window began.
#[derive(Default)]
struct Sums {
    energy_uj: u64,
    peak_mw: u64,
    peak_across_drop_mw: u64,
    longest_step: Duration,
    staleness_at_start: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Total {
    pub(crate) energy_uj: u64,
    /// How much energy may belong on the other side of either end of the window.
    pub(crate) alignment_uj: u64,
}

impl Tally {
    pub(crate) fn new(name: &str, quantity: Quantity, tick: Duration, first: Sample) -> Self {
        let (name, sums) = (name.to_owned(), Sums::default());
        Self { name, quantity, tick, last: first, moved_after: None, still_since: first.latest, sums }
    }

    /// Whether the last sample includes all that happened before `instant`. Steady power gives no sign of an
    /// update to wait for, so its lag goes into the uncertainty instead.
    pub(crate) fn covers(&self, instant: Instant) -> bool {
        matches!(self.quantity, Quantity::Power { .. }) || self.moved_after.is_some_and(|moved| moved >= instant)
    }

    /// Begins the window at the last sample.
    pub(crate) fn begin(&mut self) {
        self.sums = Sums { staleness_at_start: self.staleness(), ..Sums::default() };
    }

    pub(crate) fn add(&mut self, sample: Sample) -> Result<(), MeterError> {
        match self.quantity {
            Quantity::Energy { range_uj } => self.add_energy(sample, range_uj)?,
            Quantity::Power { .. } => self.add_power(sample)?,
        }
        self.last = sample;
        Ok(())
    }

    pub(crate) fn total(&self) -> Result<Total, MeterError> {
        let sums = &self.sums;
        if sums.peak_across_drop_mw > WRAP_POWER_MARGIN * sums.peak_mw {
            return Err(MeterError::Reset { counter: self.name.clone() });
        }
        if let Quantity::Energy { range_uj: Some(range_uj) } = self.quantity
            && energy_uj(sums.peak_mw.max(sums.peak_across_drop_mw), sums.longest_step) >= range_uj
        {
            return Err(MeterError::Gap { counter: self.name.clone(), duration: sums.longest_step });
        }
        // A stale start adds energy and a stale end loses some, so the larger of the two bounds their sum.
        let alignment_uj = energy_uj(sums.peak_mw, sums.staleness_at_start.max(self.staleness()));
        Ok(Total { energy_uj: sums.energy_uj, alignment_uj })
    }

    /// How old the last sample's value could have been when it was read.
    fn staleness(&self) -> Duration {
        match self.quantity {
            Quantity::Energy { .. } => self.moved_after.map_or(self.tick, |moved| self.last.latest - moved),
            Quantity::Power { lag } => lag,
        }
    }

    fn add_energy(&mut self, sample: Sample, range_uj: Option<u64>) -> Result<(), MeterError> {
        if let Some(range_uj) = range_uj.filter(|&range_uj| sample.value.max(self.last.value) > range_uj) {
            return Err(self.absurd(format!("more than its range of {range_uj} µJ")));
        }
        if sample.value == self.last.value {
            let duration = sample.earliest - self.still_since;
            if duration > SHORTEST_FREEZE.max(FREEZE_TICKS * self.tick) {
                return Err(MeterError::Frozen { counter: self.name.clone(), duration });
            }
            return Ok(());
        }
        // The first move is only a starting point. It may be a frozen counter catching up.
        if let Some(moved_after) = self.moved_after {
            self.add_step(sample.value, range_uj, sample.latest - moved_after)?;
        }
        self.moved_after = Some(self.last.earliest);
        self.still_since = sample.latest;
        Ok(())
    }

    /// Adds the move to `value_uj`, which took no longer than `span`.
    fn add_step(&mut self, value_uj: u64, range_uj: Option<u64>, span: Duration) -> Result<(), MeterError> {
        let reset = || MeterError::Reset { counter: self.name.clone() };
        let dropped = value_uj < self.last.value;
        let step_uj = match range_uj {
            _ if !dropped => value_uj - self.last.value,
            Some(range_uj) => range_uj - self.last.value + value_uj,
            None => return Err(reset()),
        };
        let power_mw = power_mw(step_uj, span.max(self.tick));
        if power_mw >= IMPOSSIBLE_MW {
            return Err(if dropped { reset() } else { self.absurd(format!("{step_uj} µJ in {span:.1?}")) });
        }
        let peak_mw = if dropped { &mut self.sums.peak_across_drop_mw } else { &mut self.sums.peak_mw };
        *peak_mw = power_mw.max(*peak_mw);
        self.sums.longest_step = span.max(self.sums.longest_step);
        self.sums.energy_uj += step_uj;
        Ok(())
    }

    fn add_power(&mut self, sample: Sample) -> Result<(), MeterError> {
        let ends_mw = [self.last.value, sample.value];
        if let Some(power_mw) = ends_mw.iter().find(|power_mw| !(1..IMPOSSIBLE_MW).contains(power_mw)) {
            return Err(self.absurd(format!("{power_mw} mW")));
        }
        let duration = sample.latest - self.last.latest;
        if duration > LONGEST_POWER_GAP {
            return Err(MeterError::Gap { counter: self.name.clone(), duration });
        }
        self.sums.energy_uj += energy_uj(self.last.value + sample.value, duration) / 2;
        self.sums.peak_mw = ends_mw.into_iter().fold(self.sums.peak_mw, u64::max);
        Ok(())
    }

    fn absurd(&self, what: String) -> MeterError {
        MeterError::Absurd { counter: self.name.clone(), what }
    }
}

fn energy_uj(power_mw: u64, duration: Duration) -> u64 {
    u64::try_from(u128::from(power_mw) * duration.as_nanos() / 1_000_000).unwrap_or(u64::MAX)
}

fn power_mw(energy_uj: u64, duration: Duration) -> u64 {
    u64::try_from(u128::from(energy_uj) * 1_000_000 / duration.as_nanos().max(1)).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOULE: u64 = 1_000_000;
    const RAPL: Quantity = Quantity::Energy { range_uj: Some(262_143 * JOULE) };
    const SMALL: Quantity = Quantity::Energy { range_uj: Some(100 * JOULE) };
    const NVML: Quantity = Quantity::Energy { range_uj: None };
    const POWER: Quantity = Quantity::Power { lag: Duration::from_millis(100) };

    /// Tallies `(millisecond, value)` pairs. The window begins at the second, as a real one does on its first tick.
    fn tally(quantity: Quantity, samples: impl IntoIterator<Item = (u64, u64)>) -> Result<Total, MeterError> {
        let origin = Instant::now();
        let mut samples = samples.into_iter().map(|(ms, value)| {
            let at = origin + Duration::from_millis(ms);
            Sample { value, earliest: at, latest: at }
        });
        let mut tally = Tally::new("counter", quantity, Duration::from_millis(1), samples.next().unwrap());
        tally.add(samples.next().unwrap())?;
        tally.begin();
        samples.try_for_each(|sample| tally.add(sample))?;
        tally.total()
    }

    /// Tallies whole joules, read every 100 ms.
    fn joules(quantity: Quantity, values: &[u64]) -> Result<u64, MeterError> {
        let samples = (0..).step_by(100).zip(values.iter().map(|value| value * JOULE));
        tally(quantity, samples).map(|total| total.energy_uj / JOULE)
    }

    #[test]
    fn wraps_are_added_back() {
        assert_eq!(joules(RAPL, &[262_120, 262_130, 262_140, 7, 17]), Ok(30));
        assert_eq!(joules(SMALL, &[0, 30, 60, 90, 20, 50, 80, 10]), Ok(180));
    }

    #[test]
    fn a_drop_that_no_wrap_explains_is_a_reset() {
        for (quantity, values) in [
            (RAPL, [5_000, 5_010, 5_020, 0, 10]),
            (NVML, [5_000, 5_010, 5_020, 5_019, 5_030]),
            // As a wrap this would be 120 J in a step: possible, but far above the other steps.
            (RAPL, [262_003, 262_013, 262_023, 0, 10]),
            (SMALL, [20, 22, 24, 0, 2]),
        ] {
            assert!(matches!(joules(quantity, &values), Err(MeterError::Reset { .. })), "{values:?}");
        }
    }

    #[test]
    fn a_pause_is_a_freeze_only_when_it_is_long() {
        assert_eq!(joules(RAPL, &[0, 10, 20, 20, 20, 50]), Ok(40));
        assert!(matches!(joules(RAPL, &[0, 10, 20, 20, 20, 20, 60]), Err(MeterError::Frozen { .. })));
    }

    #[test]
    fn catching_up_before_the_window_is_not_counted() {
        assert_eq!(joules(RAPL, &[0, 90_000, 90_010, 90_020]), Ok(20));
    }

    #[test]
    fn impossible_values_are_refused() {
        for result in [
            joules(RAPL, &[0, 10, 20, 9_000, 9_010]),
            joules(SMALL, &[0, 10, 101]),
            joules(SMALL, &[101, 10, 20]),
            tally(NVML, [(0, 1), (100, 2), (200, u64::MAX)]).map(|total| total.energy_uj),
            tally(POWER, [(0, 9), (50, 9), (100, u32::MAX.into())]).map(|total| total.energy_uj),
            tally(POWER, [(0, 9), (50, 9), (100, 0)]).map(|total| total.energy_uj),
        ] {
            assert!(matches!(result, Err(MeterError::Absurd { .. })), "{result:?}");
        }
    }

    #[test]
    fn a_gap_matters_only_if_it_could_hide_something() {
        let samples = [(0, 0), (100, 10), (200, 20), (3_200, 30)].map(|(ms, joules)| (ms, joules * JOULE));
        assert_eq!(tally(RAPL, samples).unwrap().energy_uj, 20 * JOULE);
        assert!(matches!(tally(SMALL, samples), Err(MeterError::Gap { .. })));
        assert!(matches!(tally(POWER, [(0, 9), (50, 9), (1_100, 9)]), Err(MeterError::Gap { .. })));
    }

    #[test]
    fn power_is_integrated_and_its_lag_is_uncertain() {
        let total = tally(POWER, [(0, 50_000), (0, 50_000), (100, 150_000), (400, 150_000)]);
        assert_eq!(total, Ok(Total { energy_uj: 55 * JOULE, alignment_uj: 15 * JOULE }));
    }
}
