//! A domain's history in bounded memory: the energy and the work between each mark and the next.
//!
//! It is also the ledger. Every share is taken out of the intervals in its window, so no joule is given out twice
//! however the windows overlap.

use std::ops::Range;

use crate::MeterError;
use crate::clock::{SECOND_US, energy_uj, scale};
use crate::poller::Mark;
use crate::work::{Piece, Pieces, Work};

/// Intervals are joined while they stay shorter than their age divided by this. A day then takes about 3,000.
const AGE_PER_LENGTH: u64 = 128;
const LONGEST_MEMORY_US: u64 = 24 * 3_600 * SECOND_US;
const MARKS_BETWEEN_THINNINGS: usize = 1_024;
/// Only a counter that keeps failing and recovering needs more.
const MAX_INTERVALS: usize = 8_192;

/// The time from the mark before to `mark`.
struct Interval {
    mark: Mark,
    work: Work,
    unclaimed_uj: u64,
    /// How much of what was claimed went out as idle energy.
    idle_claimed_uj: u64,
}

#[derive(Default)]
pub(crate) struct Timeline {
    /// The first is only a starting point.
    intervals: Vec<Interval>,
    /// Work that no mark has yet passed the end of.
    unplaced: Pieces<4_096>,
    marks_since_thinning: usize,
}

/// The time between two marks, with no fault in it.
pub(crate) struct Bracket {
    intervals: Range<usize>,
    pub(crate) first: Mark,
    pub(crate) last: Mark,
    pub(crate) work: Work,
}

impl Timeline {
    pub(crate) fn last(&self) -> Option<&Mark> {
        self.intervals.last().map(|interval| &interval.mark)
    }

    /// What is wrong with the counter now.
    pub(crate) fn fault(&self) -> Option<MeterError> {
        self.last().filter(|mark| mark.positions.is_empty())?.energy_uj.clone().err()
    }

    pub(crate) fn add_work(&mut self, piece: Piece) {
        self.unplaced.push(piece);
    }

    pub(crate) fn add_mark(&mut self, mark: Mark) {
        let unclaimed_uj = *mark.energy_uj.as_ref().unwrap_or(&0);
        self.intervals.push(Interval { mark, work: Work::default(), unclaimed_uj, idle_claimed_uj: 0 });
        self.place_work();
        self.marks_since_thinning += 1;
        if self.marks_since_thinning == MARKS_BETWEEN_THINNINGS {
            self.thin();
        }
    }

    /// The shortest window that surely holds all that happened from `start_us` to `end_us`.
    pub(crate) fn bracket(&mut self, start_us: u64, end_us: u64) -> Result<Bracket, MeterError> {
        self.place_work();
        let from = self.intervals.partition_point(|interval| interval.mark.latest_us <= start_us);
        let closing = self.intervals[from..].iter().position(|interval| interval.mark.earliest_us >= end_us);
        let closing = closing.filter(|_| from > 0).ok_or(MeterError::Unrecorded)?;
        let intervals = from..from + closing + 1;
        let mut work = Work::default();
        for interval in &self.intervals[intervals.clone()] {
            interval.mark.energy_uj.clone()?;
            work += interval.work;
        }
        let (first, last) = (self.intervals[from - 1].mark.clone(), self.intervals[from + closing].mark.clone());
        Ok(Bracket { intervals, first, last, work })
    }

    /// Takes up to `wanted_uj` out of a window, and returns what there was. It is taken first from where the owner's
    /// `pieces` ran, so that an owner who paused leaves that time's energy to those who did not.
    pub(crate) fn claim_above_idle(&mut self, window: &Bracket, pieces: &[Piece], wanted_uj: u64) -> u64 {
        let whole_uj = pieces.iter().fold(0, |sum: u64, piece| sum.saturating_add(piece.work.weight_uj));
        let mut taken_uj = 0;
        for piece in pieces {
            spread(&mut self.intervals, &mut piece.clone(), |interval, work| {
                taken_uj += interval.take(scale(wanted_uj, work.weight_uj, whole_uj).min(wanted_uj - taken_uj));
            });
        }
        taken_uj + take_evenly(&mut self.intervals[window.intervals.clone()], wanted_uj - taken_uj, Interval::take)
    }

    /// Takes up to `wanted_uj` of a window's idle energy. All owners together get no more of it than `idle_mw` gives,
    /// so what they may claim above idle is left.
    pub(crate) fn claim_idle(&mut self, window: &Bracket, idle_mw: u64, wanted_uj: u64) -> u64 {
        let intervals = &mut self.intervals[window.intervals.clone()];
        let length_us = window.last.at_us - window.first.at_us;
        let claimed_uj = intervals.iter().map(|interval| interval.idle_claimed_uj).sum();
        let wanted_uj = wanted_uj.min(energy_uj(idle_mw, length_us).saturating_sub(claimed_uj));
        let (mut start_us, mut taken_uj) = (window.first.at_us, 0);
        for interval in intervals.iter_mut() {
            let end_us = interval.mark.at_us;
            let due_uj = scale(wanted_uj, end_us - window.first.at_us, length_us) - taken_uj;
            let free_uj = energy_uj(idle_mw, end_us - start_us).saturating_sub(interval.idle_claimed_uj);
            taken_uj += interval.take_idle(due_uj.min(free_uj));
            start_us = end_us;
        }
        // A counter's energy does not come evenly, so some intervals have run dry while others have more.
        taken_uj + take_evenly(intervals, wanted_uj - taken_uj, Interval::take_idle)
    }

    fn place_work(&mut self) {
        self.unplaced.0.retain_mut(|piece| {
            spread(&mut self.intervals, piece, |interval, work| interval.work += work);
            piece.start_us < piece.end_us
        });
    }

    fn thin(&mut self) {
        let Some(now_us) = self.last().map(|mark| mark.at_us) else { return };
        let mut kept: Vec<Interval> = Vec::with_capacity(self.intervals.len());
        for mut interval in self.intervals.drain(..) {
            if let [.., before, earlier] = &kept[..]
                && earlier.mark.energy_uj.is_ok() == interval.mark.energy_uj.is_ok()
                && (interval.mark.at_us - before.mark.at_us) * AGE_PER_LENGTH <= now_us - interval.mark.at_us
            {
                interval.absorb(earlier);
                kept.pop();
            }
            kept.push(interval);
        }
        let too_old = kept.partition_point(|interval| interval.mark.at_us + LONGEST_MEMORY_US < now_us);
        kept.drain(..too_old.max(kept.len().saturating_sub(MAX_INTERVALS)));
        (self.intervals, self.marks_since_thinning) = (kept, 0);
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.intervals.len() + self.unplaced.0.len()
    }
}

/// Hands each interval its part of `piece`, which keeps what lies after the last mark.
fn spread(intervals: &mut [Interval], piece: &mut Piece, mut hand: impl FnMut(&mut Interval, Work)) {
    let from = intervals.partition_point(|interval| interval.mark.at_us <= piece.start_us);
    for interval in &mut intervals[from..] {
        if piece.start_us == piece.end_us {
            return;
        }
        let work = piece.split_before(interval.mark.at_us);
        hand(interval, work);
    }
}

/// Takes the same fraction of what is left in each interval.
fn take_evenly(intervals: &mut [Interval], wanted_uj: u64, take: fn(&mut Interval, u64) -> u64) -> u64 {
    let (mut left_uj, mut taken_uj) = (intervals.iter().map(|interval| interval.unclaimed_uj).sum(), 0);
    for interval in intervals {
        let part_uj = scale(wanted_uj - taken_uj, interval.unclaimed_uj, left_uj);
        left_uj -= interval.unclaimed_uj;
        taken_uj += take(interval, part_uj);
    }
    taken_uj
}

impl Interval {
    fn take(&mut self, wanted_uj: u64) -> u64 {
        let taken_uj = wanted_uj.min(self.unclaimed_uj);
        self.unclaimed_uj -= taken_uj;
        taken_uj
    }

    fn take_idle(&mut self, wanted_uj: u64) -> u64 {
        let taken_uj = self.take(wanted_uj);
        self.idle_claimed_uj += taken_uj;
        taken_uj
    }

    fn absorb(&mut self, earlier: &Self) {
        if let (Ok(energy_uj), Ok(earlier_uj)) = (&mut self.mark.energy_uj, &earlier.mark.energy_uj) {
            *energy_uj += earlier_uj;
        }
        self.work += earlier.work;
        self.unclaimed_uj += earlier.unclaimed_uj;
        self.idle_claimed_uj += earlier.idle_claimed_uj;
    }
}
