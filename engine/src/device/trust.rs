//! How far a fabric's results are believed: which are unchecked, and when a GPU's next check is due.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use joulemux_fabrics::conform::Probe;
use joulemux_meter::now_us;
use serde::{Deserialize, Serialize};

/// A quarantine names at most this many jobs. Its time covers the older ones.
const MAX_NAMED_JOBS: usize = 4096;
const MIN_GAP: u64 = 2;
const MAX_GAP: u64 = 100;
/// The gap between two checks grows by one for this many results.
const RESULTS_PER_GAP: u64 = 4;

pub(crate) struct DeviceTrust {
    unchecked: Mutex<UncheckedJobs>,
    /// Each kind of work has its own kernels, and so its own count.
    schedules: Mutex<BTreeMap<Probe, CheckSchedule>>,
    /// When it was last quarantined, or 0.
    quarantined_at_us: AtomicU64,
}

/// The jobs that a fabric has worked on since it was last seen to be right.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct UncheckedJobs {
    pub(crate) since_us: u64,
    /// The oldest first, each with when its work there ended.
    pub(crate) jobs: VecDeque<(String, u64)>,
}

impl UncheckedJobs {
    fn starting_now() -> Self {
        Self { since_us: now_us(), jobs: VecDeque::new() }
    }
}

impl DeviceTrust {
    pub(super) fn new(stored: Option<UncheckedJobs>) -> Self {
        let unchecked = Mutex::new(stored.unwrap_or_else(UncheckedJobs::starting_now));
        Self { unchecked, schedules: Mutex::default(), quarantined_at_us: AtomicU64::new(0) }
    }

    pub(crate) fn unchecked(&self) -> UncheckedJobs {
        self.unchecked.lock().unwrap().clone()
    }

    pub(crate) fn note_job(&self, id: &str) {
        let jobs = &mut self.unchecked.lock().unwrap().jobs;
        if jobs.len() == MAX_NAMED_JOBS {
            jobs.pop_front();
        }
        jobs.push_back((id.into(), now_us()));
    }

    /// The fabric was right about a job. A fault is taken to last, so it was right about those that
    /// had ended before that one began.
    pub(crate) fn confirm_until(&self, until_us: u64) {
        let mut unchecked = self.unchecked.lock().unwrap();
        unchecked.since_us = unchecked.since_us.max(until_us);
        unchecked.jobs.retain(|&(_, ended_us)| ended_us >= until_us);
    }

    /// Counts a GPU's result, and returns whether a check is due.
    pub(crate) fn count_result(&self, kind: Probe) -> bool {
        self.schedules.lock().unwrap().entry(kind).or_default().count()
    }

    /// Whether the checks of this kind of work have yet to thin out fully.
    pub(crate) fn is_being_earned(&self, kind: Probe) -> bool {
        self.schedules.lock().unwrap().get(&kind).is_some_and(|schedule| schedule.gap() < MAX_GAP)
    }

    pub(crate) fn note_quarantine(&self) {
        self.quarantined_at_us.store(now_us(), SeqCst);
    }

    /// Whether it has been quarantined since then, whatever has become of it afterwards.
    pub(crate) fn was_quarantined_since(&self, at_us: u64) -> bool {
        self.quarantined_at_us.load(SeqCst) >= at_us
    }

    /// After a readmission, nothing is in doubt and the checks are dense again.
    pub(crate) fn reset(&self) {
        *self.unchecked.lock().unwrap() = UncheckedJobs::starting_now();
        self.schedules.lock().unwrap().clear();
    }
}

/// One kind of a GPU's results. They are checked often at first, and less often as they go on being right.
#[derive(Default)]
struct CheckSchedule {
    results: u64,
    results_at_last_check: u64,
}

impl CheckSchedule {
    fn gap(&self) -> u64 {
        (self.results_at_last_check / RESULTS_PER_GAP).clamp(MIN_GAP, MAX_GAP)
    }

    /// Counts a result, and returns whether a check is due.
    fn count(&mut self) -> bool {
        self.results += 1;
        let is_due = self.results - self.results_at_last_check >= self.gap();
        if is_due {
            self.results_at_last_check = self.results;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many results a GPU signs, if it is wrong after its first `sound` ones.
    fn signed_wrong(sound: u64) -> u64 {
        let mut schedule = CheckSchedule::default();
        for _ in 0..sound {
            schedule.count();
        }
        (0..).take_while(|_| !schedule.count()).count() as u64
    }

    /// These are the figures of `docs/faults.md`.
    #[test]
    fn a_card_that_turns_bad_signs_few_wrong_results() {
        let most = |sound: u64| (0..=sound).map(signed_wrong).max().unwrap();
        assert_eq!([10, 100, 2000].map(most), [1, 23, 99]);
        assert!((8..500).all(|sound| signed_wrong(sound) < sound / 4));
        assert_eq!((1000..2000).map(signed_wrong).sum::<u64>(), 49_500);

        let mut schedule = CheckSchedule::default();
        let checked: Vec<u64> = (1..=600).filter(|_| schedule.count()).collect();
        assert_eq!(checked[..8], [2, 4, 6, 8, 10, 12, 15, 18]);
        assert_eq!(checked[21..], [366, 457, 557]);
    }
}
