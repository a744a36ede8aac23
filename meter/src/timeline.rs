//! A domain's history in bounded memory: the energy and the work between each snapshot and the next.
//!
//! Every share is taken out of the intervals in its window, so no joule is given out twice
//! however the windows overlap.

use std::ops::Range;

use joulemux_util::scale;

use crate::MeterError;
use crate::clock::{SECOND_US, energy_uj};
use crate::poller::CounterSnapshot;
use crate::span::{SpanTotals, WorkSegment, WorkSegments};

/// Intervals are joined while they stay shorter than their age divided by this. A day then takes about 3,000.
const AGE_PER_LENGTH: u64 = 128;
const MAX_AGE_US: u64 = 24 * 3_600 * SECOND_US;
const SNAPSHOTS_BETWEEN_THINNINGS: usize = 1_024;
/// Only a counter that keeps failing and recovering needs more.
const MAX_INTERVALS: usize = 8_192;

/// The time from the snapshot before to `snapshot`.
struct Interval {
    snapshot: CounterSnapshot,
    work: SpanTotals,
    remaining_uj: u64,
    /// How much of what was taken went out as idle energy.
    idle_taken_uj: u64,
}

#[derive(Default)]
pub(crate) struct Timeline {
    /// The first is only a starting point.
    intervals: Vec<Interval>,
    /// Work that no snapshot has yet passed the end of.
    unplaced: WorkSegments<4_096>,
    snapshots_since_thinning: usize,
}

/// The time between two snapshots, with no fault in it.
pub(crate) struct Window {
    intervals: Range<usize>,
    pub(crate) first: CounterSnapshot,
    pub(crate) last: CounterSnapshot,
    pub(crate) work: SpanTotals,
}

impl Timeline {
    pub(crate) fn last(&self) -> Option<&CounterSnapshot> {
        self.intervals.last().map(|interval| &interval.snapshot)
    }

    /// Fails with what is wrong with the counter now.
    pub(crate) fn check_counter(&self) -> Result<(), MeterError> {
        match self.last() {
            Some(CounterSnapshot { positions, energy_uj: Err(fault), .. }) if positions.is_empty() => {
                Err(fault.clone())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn add_work(&mut self, segment: WorkSegment) {
        self.unplaced.push(segment);
    }

    pub(crate) fn add_snapshot(&mut self, snapshot: CounterSnapshot) {
        let remaining_uj = *snapshot.energy_uj.as_ref().unwrap_or(&0);
        self.intervals.push(Interval { snapshot, work: SpanTotals::default(), remaining_uj, idle_taken_uj: 0 });
        self.place_work();
        self.snapshots_since_thinning += 1;
        if self.snapshots_since_thinning == SNAPSHOTS_BETWEEN_THINNINGS {
            self.thin();
        }
    }

    /// The shortest window that surely holds all that happened from `start_us` to `end_us`.
    pub(crate) fn window_around(&mut self, start_us: u64, end_us: u64) -> Result<Window, MeterError> {
        self.place_work();
        let from = self.intervals.partition_point(|interval| interval.snapshot.latest_us <= start_us);
        if from == 0 {
            return Err(MeterError::Unrecorded);
        }
        let closing = self.intervals[from..].iter().position(|interval| interval.snapshot.earliest_us >= end_us);
        let Some(closing) = closing else { return Err(MeterError::Unrecorded) };
        let intervals = from..from + closing + 1;
        let mut work = SpanTotals::default();
        for interval in &self.intervals[intervals.clone()] {
            if let Err(fault) = &interval.snapshot.energy_uj {
                return Err(fault.clone());
            }
            work += interval.work;
        }
        let first = self.intervals[from - 1].snapshot.clone();
        let last = self.intervals[from + closing].snapshot.clone();
        Ok(Window { intervals, first, last, work })
    }

    /// Takes up to `wanted_uj` out of a window, and returns what there was. It is taken first from where the owner's
    /// `segments` ran, so that an owner who paused leaves that time's energy to those who did not.
    pub(crate) fn take_above_idle(&mut self, window: &Window, segments: &[WorkSegment], wanted_uj: u64) -> u64 {
        let whole_uj = segments.iter().fold(0, |sum: u64, segment| sum.saturating_add(segment.work.weight_uj));
        let mut taken_uj = 0;
        for segment in segments {
            spread(&mut self.intervals, &mut segment.clone(), |interval, work| {
                taken_uj += interval.take(scale(wanted_uj, work.weight_uj, whole_uj).min(wanted_uj - taken_uj));
            });
        }
        taken_uj + take_evenly(&mut self.intervals[window.intervals.clone()], wanted_uj - taken_uj, Interval::take)
    }

    /// Takes up to `wanted_uj` of a window's idle energy. All owners together get no more of it than `idle_mw` gives,
    /// so what they may take above idle is left.
    pub(crate) fn take_idle(&mut self, window: &Window, idle_mw: u64, wanted_uj: u64) -> u64 {
        let intervals = &mut self.intervals[window.intervals.clone()];
        let length_us = window.last.at_us - window.first.at_us;
        let already_taken_uj = intervals.iter().map(|interval| interval.idle_taken_uj).sum();
        let wanted_uj = wanted_uj.min(energy_uj(idle_mw, length_us).saturating_sub(already_taken_uj));
        let mut start_us = window.first.at_us;
        let mut taken_uj = 0;
        for interval in intervals.iter_mut() {
            let end_us = interval.snapshot.at_us;
            let due_uj = scale(wanted_uj, end_us - window.first.at_us, length_us) - taken_uj;
            let free_uj = energy_uj(idle_mw, end_us - start_us).saturating_sub(interval.idle_taken_uj);
            taken_uj += interval.take_idle(due_uj.min(free_uj));
            start_us = end_us;
        }
        // A counter's energy does not come evenly, so some intervals have none left while others have more.
        taken_uj + take_evenly(intervals, wanted_uj - taken_uj, Interval::take_idle)
    }

    fn place_work(&mut self) {
        self.unplaced.0.retain_mut(|segment| {
            spread(&mut self.intervals, segment, |interval, work| interval.work += work);
            segment.start_us < segment.end_us
        });
    }

    fn thin(&mut self) {
        let Some(now_us) = self.last().map(|snapshot| snapshot.at_us) else { return };
        let mut kept: Vec<Interval> = Vec::with_capacity(self.intervals.len());
        for mut interval in self.intervals.drain(..) {
            if let [.., before, earlier] = &kept[..]
                && earlier.snapshot.energy_uj.is_ok() == interval.snapshot.energy_uj.is_ok()
                && (interval.snapshot.at_us - before.snapshot.at_us) * AGE_PER_LENGTH
                    <= now_us - interval.snapshot.at_us
            {
                interval.absorb(earlier);
                kept.pop();
            }
            kept.push(interval);
        }
        let too_old = kept.partition_point(|interval| interval.snapshot.at_us + MAX_AGE_US < now_us);
        kept.drain(..too_old.max(kept.len().saturating_sub(MAX_INTERVALS)));
        self.intervals = kept;
        self.snapshots_since_thinning = 0;
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.intervals.len() + self.unplaced.0.len()
    }
}

/// Hands each interval its part of `segment`, which keeps what lies after the last snapshot.
fn spread(intervals: &mut [Interval], segment: &mut WorkSegment, mut visit: impl FnMut(&mut Interval, SpanTotals)) {
    let from = intervals.partition_point(|interval| interval.snapshot.at_us <= segment.start_us);
    for interval in &mut intervals[from..] {
        if segment.start_us == segment.end_us {
            return;
        }
        let work = segment.split_before(interval.snapshot.at_us);
        visit(interval, work);
    }
}

/// Takes the same fraction of what is left in each interval.
fn take_evenly(intervals: &mut [Interval], wanted_uj: u64, take: fn(&mut Interval, u64) -> u64) -> u64 {
    let mut left_uj = intervals.iter().map(|interval| interval.remaining_uj).sum();
    let mut taken_uj = 0;
    for interval in intervals {
        let part_uj = scale(wanted_uj - taken_uj, interval.remaining_uj, left_uj);
        left_uj -= interval.remaining_uj;
        taken_uj += take(interval, part_uj);
    }
    taken_uj
}

impl Interval {
    fn take(&mut self, wanted_uj: u64) -> u64 {
        let taken_uj = wanted_uj.min(self.remaining_uj);
        self.remaining_uj -= taken_uj;
        taken_uj
    }

    fn take_idle(&mut self, wanted_uj: u64) -> u64 {
        let taken_uj = self.take(wanted_uj);
        self.idle_taken_uj += taken_uj;
        taken_uj
    }

    fn absorb(&mut self, earlier: &Self) {
        if let (Ok(energy_uj), Ok(earlier_uj)) = (&mut self.snapshot.energy_uj, &earlier.snapshot.energy_uj) {
            *energy_uj += earlier_uj;
        }
        self.work += earlier.work;
        self.remaining_uj += earlier.remaining_uj;
        self.idle_taken_uj += earlier.idle_taken_uj;
    }
}
