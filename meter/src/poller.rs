//! Decides when a sensor is read, and turns its samples into snapshots. It reads no clock and no device.
//!
//! A snapshot is made only just after the counter has moved. So its time is known to within one short poll however slowly
//! the counter ticks, and a frozen counter cannot end a window.

use joulemux_util::scale;

use crate::MeterError;
use crate::clock::MILLISECOND_US;
use crate::counter_tracker::{CounterPosition, CounterTracker};
use crate::sensor::{ChannelSample, Hardware, LoadCounters, SensorSpec};

const IDLE_SPACING_US: u64 = 250 * MILLISECOND_US;
const ACTIVE_POLL_US: u64 = 10 * MILLISECOND_US;
/// Reading the machine's CPU time costs more with every core, so a large machine gets fewer snapshots.
const SPACING_PER_CORE_US: u64 = 500;
/// A counter is read at least this many times per wrap, at its recent peak or at [`ASSUMED_PEAK_MW`].
const POLLS_PER_WRAP: u64 = 5;
const ASSUMED_PEAK_MW: u64 = 40_000;

/// How closely a sensor is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PollRate {
    Idle,
    Active,
    /// Somebody is waiting for the next snapshot.
    Urgent,
}

/// The state of a domain at one moment.
#[derive(Clone, Debug)]
pub(crate) struct CounterSnapshot {
    /// The best guess of the moment. It rises from snapshot to snapshot.
    pub(crate) at_us: u64,
    /// The positions include all that happened before this time.
    pub(crate) earliest_us: u64,
    /// They include nothing that happened after this time.
    pub(crate) latest_us: u64,
    /// The width of the range in which the true moment lies.
    pub(crate) slack_us: u64,
    /// One for each channel, or none while a fault lasts.
    pub(crate) positions: Vec<CounterPosition>,
    pub(crate) load: LoadCounters,
    /// The energy since the snapshot before, or why it is unknown.
    pub(crate) energy_uj: Result<u64, MeterError>,
}

pub(crate) struct Poller {
    trackers: Vec<CounterTracker>,
    tick_us: u64,
    lag_us: u64,
    active_spacing_us: u64,
    last: Option<CounterSnapshot>,
    last_poll_us: u64,
    /// The first fault since the last valid snapshot.
    fault: Option<MeterError>,
    is_failing: bool,
    /// Whether the wait before the next poll is short enough to time a move.
    is_polling_fast: bool,
}

impl Poller {
    pub(crate) fn new(spec: &SensorSpec) -> Self {
        Self {
            trackers: spec.channels.iter().cloned().map(CounterTracker::new).collect(),
            tick_us: spec.tick_us,
            lag_us: spec.lag_us(),
            active_spacing_us: match spec.hardware {
                Hardware::Host { cores } => IDLE_SPACING_US.min(cores * SPACING_PER_CORE_US),
                Hardware::Gpu => 0,
            },
            last: None,
            last_poll_us: 0,
            fault: None,
            is_failing: false,
            is_polling_fast: false,
        }
    }

    /// Takes a sample of each channel, all read by `now_us`. `load` is called only if a snapshot is made.
    pub(crate) fn poll(
        &mut self,
        samples: Vec<Result<ChannelSample, MeterError>>,
        now_us: u64,
        rate: PollRate,
        load: impl FnOnce() -> Result<LoadCounters, MeterError>,
    ) -> Option<CounterSnapshot> {
        let since_poll_us = now_us - std::mem::replace(&mut self.last_poll_us, now_us);
        let mut has_moved = false;
        self.is_failing = false;
        for (tracker, sample) in self.trackers.iter_mut().zip(samples) {
            match tracker.add(sample) {
                Ok(moved) => has_moved |= moved,
                Err(fault) => {
                    self.is_failing = true;
                    self.fault.get_or_insert(fault);
                }
            }
        }
        if now_us < self.due_us(rate) {
            return None;
        }
        let snapshot = if self.is_failing {
            self.faulty_snapshot(now_us)?
        } else {
            let can_time_move = self.is_polling_fast || self.lag_us > 0;
            if !has_moved || !can_time_move {
                return None;
            }
            let earliest_us = self.fresh_since_us()?;
            match load() {
                Ok(load) => self.valid_snapshot(earliest_us, now_us, since_poll_us, load),
                Err(fault) => {
                    self.fault.get_or_insert(fault);
                    self.faulty_snapshot(now_us)?
                }
            }
        };
        self.last = Some(snapshot.clone());
        Some(snapshot)
    }

    /// How long to wait before the next poll.
    pub(crate) fn wait_us(&mut self, now_us: u64, rate: PollRate) -> u64 {
        let short_us = match rate {
            PollRate::Urgent => MILLISECOND_US.max(self.tick_us / 10),
            PollRate::Idle | PollRate::Active => ACTIVE_POLL_US.max(self.tick_us / 4),
        };
        let wanted_us = match rate {
            PollRate::Idle if self.is_failing => IDLE_SPACING_US,
            PollRate::Idle => self.due_us(rate).saturating_sub(now_us).max(short_us),
            PollRate::Active | PollRate::Urgent => short_us,
        };
        let wrap_us = |tracker: &CounterTracker| {
            let peak_mw = tracker.recent_peak_mw().max(ASSUMED_PEAK_MW);
            Some(scale(tracker.range_uj()?, 1_000, peak_mw * POLLS_PER_WRAP).max(MILLISECOND_US))
        };
        let wait_us = self.trackers.iter().filter_map(wrap_us).fold(wanted_us, u64::min);
        self.is_polling_fast = wait_us <= short_us;
        wait_us
    }

    /// The highest power that the channels have shown, added up.
    pub(crate) fn highest_mw(&self) -> u64 {
        self.trackers.iter().map(CounterTracker::highest_mw).sum()
    }

    fn due_us(&self, rate: PollRate) -> u64 {
        let spacing_us = match rate {
            PollRate::Idle => IDLE_SPACING_US,
            PollRate::Active => self.active_spacing_us,
            PollRate::Urgent => 0,
        };
        self.last.as_ref().map_or(0, |last| last.latest_us + spacing_us)
    }

    /// The time up to which every channel is true, if that is later than the last snapshot.
    fn fresh_since_us(&self) -> Option<u64> {
        // `None` sorts first, so one channel that is not yet trusted holds back the rest.
        let earliest_us = self.trackers.iter().map(CounterTracker::true_after_us).min()??;
        match &self.last {
            Some(last) if earliest_us <= last.earliest_us => None,
            _ => Some(earliest_us),
        }
    }

    fn valid_snapshot(
        &mut self,
        earliest_us: u64,
        now_us: u64,
        since_poll_us: u64,
        load: LoadCounters,
    ) -> CounterSnapshot {
        let (age_us, slack_us) = match self.lag_us {
            0 => ((now_us - earliest_us).min(self.tick_us) / 2, since_poll_us),
            lag_us => (lag_us / 2, 0),
        };
        let earlier = self.last.iter().flat_map(|last| &last.positions);
        let steps_uj =
            self.trackers.iter().zip(earlier).map(|(now, &then)| now.position().energy_since_uj(then, now.range_uj()));
        CounterSnapshot {
            at_us: self.after_last_us(now_us.saturating_sub(age_us)),
            earliest_us,
            latest_us: now_us,
            slack_us,
            positions: self.trackers.iter().map(CounterTracker::position).collect(),
            load,
            energy_uj: match self.fault.take() {
                Some(fault) => Err(fault),
                None => Ok(steps_uj.sum()),
            },
        }
    }

    fn faulty_snapshot(&self, now_us: u64) -> Option<CounterSnapshot> {
        Some(CounterSnapshot {
            at_us: self.after_last_us(now_us),
            earliest_us: now_us,
            latest_us: now_us,
            slack_us: 0,
            positions: Vec::new(),
            load: LoadCounters::default(),
            energy_uj: Err(self.fault.clone()?),
        })
    }

    fn after_last_us(&self, at_us: u64) -> u64 {
        self.last.as_ref().map_or(at_us, |last| at_us.max(last.at_us + 1))
    }
}
