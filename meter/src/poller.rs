//! Decides when a sensor is read, and turns its samples into marks. It reads no clock and no device.
//!
//! A mark is made only just after the counter has moved. So its time is known to within one short poll however slowly
//! the counter ticks, and a frozen counter cannot end a window.

use crate::MeterError;
use crate::clock::{MILLISECOND_US, scale};
use crate::sensor::{Hardware, Load, Sample, Spec};
use crate::tally::{Position, Tally};

const RESTING_SPACING_US: u64 = 250 * MILLISECOND_US;
const WORKING_POLL_US: u64 = 10 * MILLISECOND_US;
/// Reading the machine's CPU time costs more with every core, so a large machine gets fewer marks.
const SPACING_PER_CORE_US: u64 = 500;
/// A counter is read at least this many times per wrap, at its recent peak or at [`ASSUMED_PEAK_MW`].
const POLLS_PER_WRAP: u64 = 5;
const ASSUMED_PEAK_MW: u64 = 40_000;

/// How closely a sensor is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    Resting,
    Working,
    /// Somebody is waiting for the next mark.
    Urgent,
}

/// The state of a domain at one moment.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    /// The best guess of the moment. It rises from mark to mark.
    pub(crate) at_us: u64,
    /// The positions include all that happened before this time.
    pub(crate) earliest_us: u64,
    /// They include nothing that happened after this time.
    pub(crate) latest_us: u64,
    /// The width of the range in which the true moment lies.
    pub(crate) slack_us: u64,
    /// One for each channel, or none while a fault lasts.
    pub(crate) positions: Vec<Position>,
    pub(crate) load: Load,
    /// The energy since the mark before, or why it is unknown.
    pub(crate) energy_uj: Result<u64, MeterError>,
}

pub(crate) struct Poller {
    tallies: Vec<Tally>,
    tick_us: u64,
    lag_us: u64,
    working_spacing_us: u64,
    last: Option<Mark>,
    last_poll_us: u64,
    /// The first fault since the last sound mark.
    fault: Option<MeterError>,
    is_failing: bool,
    /// Whether the wait before the next poll is short enough to time a move.
    is_hunting: bool,
}

impl Poller {
    pub(crate) fn new(spec: &Spec) -> Self {
        Self {
            tallies: spec.channels.iter().cloned().map(Tally::new).collect(),
            tick_us: spec.tick_us,
            lag_us: spec.lag_us(),
            working_spacing_us: match spec.hardware {
                Hardware::Host { cores } => RESTING_SPACING_US.min(cores * SPACING_PER_CORE_US),
                Hardware::Gpu => 0,
            },
            last: None,
            last_poll_us: 0,
            fault: None,
            is_failing: false,
            is_hunting: false,
        }
    }

    /// Takes a sample of each channel, all read by `now_us`. `load` is called only if a mark is made.
    pub(crate) fn poll(
        &mut self,
        samples: Vec<Result<Sample, MeterError>>,
        now_us: u64,
        pace: Pace,
        load: impl FnOnce() -> Result<Load, MeterError>,
    ) -> Option<Mark> {
        let since_poll_us = now_us - std::mem::replace(&mut self.last_poll_us, now_us);
        let mut has_moved = false;
        self.is_failing = false;
        for (tally, sample) in self.tallies.iter_mut().zip(samples) {
            match tally.add(sample) {
                Ok(moved) => has_moved |= moved,
                Err(fault) => {
                    self.is_failing = true;
                    self.fault.get_or_insert(fault);
                }
            }
        }
        if now_us < self.due_us(pace) {
            return None;
        }
        let mark = if self.is_failing {
            self.spoiled_mark(now_us)?
        } else {
            let earliest_us = self.fresh_since_us().filter(|_| has_moved && (self.is_hunting || self.lag_us > 0))?;
            match load() {
                Ok(load) => self.sound_mark(earliest_us, now_us, since_poll_us, load),
                Err(fault) => {
                    self.fault.get_or_insert(fault);
                    self.spoiled_mark(now_us)?
                }
            }
        };
        self.last = Some(mark.clone());
        Some(mark)
    }

    /// How long to wait before the next poll.
    pub(crate) fn wait_us(&mut self, now_us: u64, pace: Pace) -> u64 {
        let short_us = match pace {
            Pace::Urgent => MILLISECOND_US.max(self.tick_us / 10),
            Pace::Resting | Pace::Working => WORKING_POLL_US.max(self.tick_us / 4),
        };
        let wanted_us = match pace {
            Pace::Resting if self.is_failing => RESTING_SPACING_US,
            Pace::Resting => self.due_us(pace).saturating_sub(now_us).max(short_us),
            Pace::Working | Pace::Urgent => short_us,
        };
        let wrap_us = |tally: &Tally| {
            let peak_mw = tally.recent_peak_mw().max(ASSUMED_PEAK_MW);
            Some(scale(tally.range_uj()?, 1_000, peak_mw * POLLS_PER_WRAP).max(MILLISECOND_US))
        };
        let wait_us = self.tallies.iter().filter_map(wrap_us).fold(wanted_us, u64::min);
        self.is_hunting = wait_us <= short_us;
        wait_us
    }

    /// The highest power that the channels have shown, added up.
    pub(crate) fn highest_mw(&self) -> u64 {
        self.tallies.iter().map(Tally::highest_mw).sum()
    }

    fn due_us(&self, pace: Pace) -> u64 {
        let spacing_us = match pace {
            Pace::Resting => RESTING_SPACING_US,
            Pace::Working => self.working_spacing_us,
            Pace::Urgent => 0,
        };
        self.last.as_ref().map_or(0, |last| last.latest_us + spacing_us)
    }

    /// The time up to which every channel is true, if that is news.
    fn fresh_since_us(&self) -> Option<u64> {
        // `None` sorts first, so one channel that is not yet trusted holds back the rest.
        let earliest_us = self.tallies.iter().map(Tally::true_after_us).min()??;
        self.last.as_ref().is_none_or(|last| earliest_us > last.earliest_us).then_some(earliest_us)
    }

    fn sound_mark(&mut self, earliest_us: u64, now_us: u64, since_poll_us: u64, load: Load) -> Mark {
        let (age_us, slack_us) = match self.lag_us {
            0 => ((now_us - earliest_us).min(self.tick_us) / 2, since_poll_us),
            lag_us => (lag_us / 2, 0),
        };
        let earlier = self.last.iter().flat_map(|last| &last.positions);
        let steps_uj =
            self.tallies.iter().zip(earlier).map(|(now, &then)| now.position().energy_since_uj(then, now.range_uj()));
        Mark {
            at_us: self.after_last_us(now_us.saturating_sub(age_us)),
            earliest_us,
            latest_us: now_us,
            slack_us,
            positions: self.tallies.iter().map(Tally::position).collect(),
            load,
            energy_uj: match self.fault.take() {
                Some(fault) => Err(fault),
                None => Ok(steps_uj.sum()),
            },
        }
    }

    fn spoiled_mark(&self, now_us: u64) -> Option<Mark> {
        Some(Mark {
            at_us: self.after_last_us(now_us),
            earliest_us: now_us,
            latest_us: now_us,
            slack_us: 0,
            positions: Vec::new(),
            load: Load::default(),
            energy_uj: Err(self.fault.clone()?),
        })
    }

    fn after_last_us(&self, at_us: u64) -> u64 {
        self.last.as_ref().map_or(at_us, |last| at_us.max(last.at_us + 1))
    }
}
