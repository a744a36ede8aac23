//! When a GPU's results are checked: often at first, and less often as it goes on being right.

use joulemux_fabrics::conform::Probe;

use super::Member;

const SHORTEST_GAP: u64 = 2;
const LONGEST_GAP: u64 = 100;
/// The gap between two checks grows by one for this many results.
const RESULTS_PER_GAP: u64 = 4;

/// One kind of a GPU's results, since the process started or the GPU was readmitted.
#[derive(Default)]
pub(super) struct Schedule {
    results: u64,
    results_at_last_check: u64,
}

impl Schedule {
    fn gap(&self) -> u64 {
        (self.results_at_last_check / RESULTS_PER_GAP).clamp(SHORTEST_GAP, LONGEST_GAP)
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

impl Member {
    /// Counts a result, and returns whether a check is due. Each kind of work has its own kernels, and so its own count.
    pub(crate) fn count_result(&self, kind: Probe) -> bool {
        self.is_gpu() && self.schedules.lock().unwrap().entry(kind).or_default().count()
    }

    /// Whether the checks of this kind of work have yet to thin out fully.
    pub(crate) fn is_earning_trust(&self, kind: Probe) -> bool {
        self.schedules.lock().unwrap().get(&kind).is_some_and(|schedule| schedule.gap() < LONGEST_GAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many results a GPU signs, if it is wrong after its first `sound` ones.
    fn signed_wrong(sound: u64) -> u64 {
        let mut schedule = Schedule::default();
        (0..sound).for_each(|_| _ = schedule.count());
        (0..).take_while(|_| !schedule.count()).count() as u64
    }

    /// These are the figures of `docs/faults.md`.
    #[test]
    fn a_card_that_turns_bad_signs_few_wrong_results() {
        let most = |sound: u64| (0..=sound).map(signed_wrong).max().unwrap();
        assert_eq!([10, 100, 2000].map(most), [1, 23, 99]);
        assert!((8..500).all(|sound| signed_wrong(sound) < sound / 4));
        assert_eq!((1000..2000).map(signed_wrong).sum::<u64>(), 49_500);

        let mut schedule = Schedule::default();
        let checked: Vec<u64> = (1..=600).filter(|_| schedule.count()).collect();
        assert_eq!(checked[..8], [2, 4, 6, 8, 10, 12, 15, 18]);
        assert_eq!(checked[21..], [366, 457, 557]);
    }
}
