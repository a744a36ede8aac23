//! Follows one channel from sample to sample, and says when a step cannot be trusted. It reads no clock and no device.

use std::time::Duration;

use crate::MeterError;
use crate::clock::{MILLISECOND_US, SECOND_US, energy_uj, power_mw};
use crate::sensor::{Channel, ChannelSample, IMPOSSIBLE_MW, Quantity};

/// A counter is frozen once it stands still for this long, which is five ticks of the slowest.
const FREEZE_US: u64 = 500 * MILLISECOND_US;
/// A step is believed if its power is at most this many times the recent peak.
const PEAK_MARGIN: u64 = 4;
/// What a drop may imply beyond that margin and still be a wrap, since work can start at any moment.
const WRAP_MARGIN_MW: u64 = 20_000;
/// A counter may move in bursts, so a step is spread over at least this long before it is checked.
const MIN_STEP_US: u64 = 25 * MILLISECOND_US;
/// The peak is the highest average over this long.
const PEAK_WINDOW_US: u64 = 100 * MILLISECOND_US;
/// The recent peak fades with this time constant.
const PEAK_MEMORY_US: u64 = 60 * SECOND_US;
/// Power is not interpolated across a longer gap.
const MAX_POWER_GAP_US: u64 = SECOND_US;

/// Where a counter stands. A power channel's value is its running integral in µJ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CounterPosition {
    pub(crate) value: u64,
    pub(crate) wraps: u64,
}

impl CounterPosition {
    /// It holds only if no fault came between the two.
    pub(crate) fn energy_since_uj(self, earlier: Self, range_uj: Option<u64>) -> u64 {
        let wrapped_uj = i128::from(self.wraps - earlier.wraps) * i128::from(range_uj.unwrap_or(0));
        (wrapped_uj + i128::from(self.value) - i128::from(earlier.value)) as u64
    }
}

pub(crate) struct CounterTracker {
    channel: Channel,
    last: Option<ChannelSample>,
    position: CounterPosition,
    /// The position became true after this time. It is unknown at first and after a fault, until the counter moves.
    true_after_us: Option<u64>,
    /// When the present value was first seen.
    seen_us: u64,
    /// Energy and time gathered toward the next update of the peaks.
    gathered_uj: u64,
    gathered_us: u64,
    recent_peak_mw: u64,
    highest_mw: u64,
}

impl CounterTracker {
    pub(crate) fn new(channel: Channel) -> Self {
        Self {
            channel,
            last: None,
            position: CounterPosition::default(),
            true_after_us: None,
            seen_us: 0,
            gathered_uj: 0,
            gathered_us: 0,
            recent_peak_mw: 0,
            highest_mw: 0,
        }
    }

    pub(crate) fn position(&self) -> CounterPosition {
        self.position
    }

    pub(crate) fn range_uj(&self) -> Option<u64> {
        self.channel.quantity.range_uj()
    }

    pub(crate) fn true_after_us(&self) -> Option<u64> {
        self.true_after_us
    }

    pub(crate) fn recent_peak_mw(&self) -> u64 {
        self.recent_peak_mw
    }

    pub(crate) fn highest_mw(&self) -> u64 {
        self.highest_mw
    }

    /// Returns whether the position moved. After an error, the next move is only a new starting point, since it may
    /// be a frozen counter catching up.
    pub(crate) fn add(&mut self, sample: Result<ChannelSample, MeterError>) -> Result<bool, MeterError> {
        let last = self.last.take();
        let moved = sample.and_then(|sample| match self.channel.quantity {
            Quantity::Energy { range_uj } => self.add_energy(last, sample, range_uj),
            Quantity::Power { lag_us } => self.add_power(last, sample, lag_us),
        });
        if moved.is_err() {
            self.true_after_us = None;
        }
        moved
    }

    fn add_energy(
        &mut self,
        last: Option<ChannelSample>,
        sample: ChannelSample,
        range_uj: Option<u64>,
    ) -> Result<bool, MeterError> {
        if let Some(range_uj) = range_uj
            && sample.value > range_uj
        {
            return Err(self.absurd(format!("more than its range of {range_uj} µJ")));
        }
        self.last = Some(sample);
        self.position.value = sample.value;
        if last.is_some_and(|last| last.value == sample.value) {
            let still_us = sample.earliest_us - self.seen_us;
            if still_us > FREEZE_US {
                let duration = Duration::from_micros(still_us);
                return Err(MeterError::Frozen { counter: self.channel.name.clone(), duration });
            }
            return Ok(false);
        }
        let elapsed_us = sample.latest_us - std::mem::replace(&mut self.seen_us, sample.latest_us);
        let Some(last) = last else { return Ok(false) };
        if let Some(true_after_us) = self.true_after_us {
            let step_uj = self.check_step(last.value, sample.value, sample.latest_us - true_after_us)?;
            self.position.wraps += u64::from(sample.value < last.value);
            self.gather(step_uj, elapsed_us);
        }
        self.true_after_us = Some(last.earliest_us);
        Ok(true)
    }

    /// The energy of a move that took no longer than `longest_us`.
    fn check_step(&self, from_uj: u64, to_uj: u64, longest_us: u64) -> Result<u64, MeterError> {
        let counter = || self.channel.name.clone();
        let duration = Duration::from_micros(longest_us);
        if self.range_uj().is_some_and(|range_uj| energy_uj(self.recent_peak_mw, longest_us) >= range_uj) {
            return Err(MeterError::Gap { counter: counter(), duration });
        }
        let exceeds = |step_uj, limit_mw| power_mw(step_uj, longest_us.max(MIN_STEP_US)) > limit_mw;
        let believable_mw = PEAK_MARGIN * self.recent_peak_mw;
        if let Some(step_uj) = to_uj.checked_sub(from_uj) {
            if exceeds(step_uj, believable_mw.max(IMPOSSIBLE_MW)) {
                return Err(self.absurd(format!("{step_uj} µJ in {duration:.1?}")));
            }
            return Ok(step_uj);
        }
        let wrap_limit_mw = if self.highest_mw == 0 { IMPOSSIBLE_MW } else { believable_mw + WRAP_MARGIN_MW };
        match self.range_uj().map(|range_uj| range_uj - from_uj + to_uj) {
            Some(step_uj) if !exceeds(step_uj, wrap_limit_mw) => Ok(step_uj),
            _ => Err(MeterError::Reset { counter: counter() }),
        }
    }

    fn add_power(
        &mut self,
        last: Option<ChannelSample>,
        sample: ChannelSample,
        lag_us: u64,
    ) -> Result<bool, MeterError> {
        if !(1..IMPOSSIBLE_MW).contains(&sample.value) {
            return Err(self.absurd(format!("{} mW", sample.value)));
        }
        self.last = Some(sample);
        if let Some(last) = last {
            let elapsed_us = sample.latest_us - last.latest_us;
            if elapsed_us > MAX_POWER_GAP_US {
                let duration = Duration::from_micros(elapsed_us);
                return Err(MeterError::Gap { counter: self.channel.name.clone(), duration });
            }
            let step_uj = energy_uj(last.value + sample.value, elapsed_us) / 2;
            self.position.value += step_uj;
            self.gather(step_uj, elapsed_us);
        }
        self.true_after_us = Some(sample.earliest_us.saturating_sub(lag_us));
        Ok(true)
    }

    fn gather(&mut self, step_uj: u64, elapsed_us: u64) {
        self.gathered_uj += step_uj;
        self.gathered_us += elapsed_us;
        if self.gathered_us >= PEAK_WINDOW_US {
            let faded_mw = self.recent_peak_mw * PEAK_MEMORY_US / (PEAK_MEMORY_US + self.gathered_us);
            self.recent_peak_mw = power_mw(self.gathered_uj, self.gathered_us).max(faded_mw);
            self.highest_mw = self.highest_mw.max(self.recent_peak_mw);
            self.gathered_uj = 0;
            self.gathered_us = 0;
        }
    }

    fn absurd(&self, what: String) -> MeterError {
        MeterError::Absurd { counter: self.channel.name.clone(), what }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOULE: u64 = 1_000_000;
    const RAPL: Quantity = Quantity::Energy { range_uj: Some(262_143 * JOULE) };
    const SMALL: Quantity = Quantity::Energy { range_uj: Some(100 * JOULE) };
    const NVML: Quantity = Quantity::Energy { range_uj: None };
    const POWER: Quantity = Quantity::Power { lag_us: 100_000 };

    /// The energy in `(millisecond, value)` pairs from the second on, as a window begins on a tick.
    fn track(quantity: Quantity, samples: impl IntoIterator<Item = (u64, u64)>) -> Result<u64, MeterError> {
        let mut tracker = CounterTracker::new(Channel { name: "counter".to_owned(), quantity });
        let mut positions = Vec::new();
        for (ms, value) in samples {
            tracker.add(Ok(ChannelSample { value, earliest_us: ms * 1_000, latest_us: ms * 1_000 }))?;
            positions.push(tracker.position());
        }
        Ok(tracker.position().energy_since_uj(positions[1], quantity.range_uj()))
    }

    /// Tracks whole joules, read every 100 ms.
    fn joules(quantity: Quantity, values: &[u64]) -> Result<u64, MeterError> {
        let samples = (0..).step_by(100).zip(values.iter().map(|value| value * JOULE));
        track(quantity, samples).map(|energy_uj| energy_uj / JOULE)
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
        assert!(matches!(joules(RAPL, &[0, 10, 20, 20, 20, 20, 20, 20, 20, 90]), Err(MeterError::Frozen { .. })));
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
            track(NVML, [(0, 1), (100, 2), (200, u64::MAX)]),
            track(POWER, [(0, 9), (50, 9), (100, u32::MAX.into())]),
            track(POWER, [(0, 9), (50, 9), (100, 0)]),
        ] {
            assert!(matches!(result, Err(MeterError::Absurd { .. })), "{result:?}");
        }
    }

    #[test]
    fn a_gap_matters_only_if_it_could_hide_something() {
        let samples = [(0, 0), (100, 10), (200, 20), (3_200, 30)].map(|(ms, joules)| (ms, joules * JOULE));
        assert_eq!(track(RAPL, samples), Ok(20 * JOULE));
        assert!(matches!(track(SMALL, samples), Err(MeterError::Gap { .. })));
        assert!(matches!(track(POWER, [(0, 9), (50, 9), (1_100, 9)]), Err(MeterError::Gap { .. })));
    }

    #[test]
    fn power_is_integrated() {
        assert_eq!(track(POWER, [(0, 50_000), (0, 50_000), (100, 150_000), (400, 150_000)]), Ok(55 * JOULE));
    }
}
