//! The costs of one operation at one thread count: a cell for each size class that has run, and a
//! fit for the others.

use serde::{Deserialize, Serialize};

use crate::prediction::is_default;
use crate::running_mean::{Observed, RunningMean};
use crate::{Operation, Power, Time};

/// A slope is taken only between sizes this far apart, or noise would decide it.
const SLOPE_BASE_RATIO: u64 = 4;
/// Beyond the largest cell, at least this share of its time is taken to grow with size. Two tiny
/// sizes can take the same time, and would otherwise make huge work free.
const MIN_GROWING_SHARE: f64 = 0.25;
/// What a fit adds to the error of the cells that it rests on: once, and per doubling beyond the largest.
const FIT_ERROR: f64 = 0.15;
/// A first sample is held back if it is this many times the most that the fit allows.
const FIRST_OUTLIER_RATIO: f64 = 2.0;
/// Shorter runs are mostly fixed costs, which say little about the speed of other work.
const MIN_SLOWDOWN_RUN_NS: f64 = 500_000.0;
/// A time is out of date once fewer threads have worked this long in its place.
const MAX_UNUSED_NS: u64 = 10_000_000_000;

/// Two classes per doubling.
pub(crate) fn size_class(size: u64) -> u32 {
    let size = size.max(2);
    let octave = size.ilog2();
    2 * octave + (size >> (octave - 1) & 1) as u32
}

/// Wall time, then CPU time.
fn clocks(time: Time) -> [f64; 2] {
    [time.busy_ns as f64, time.cpu_ns as f64]
}

/// One clock's expected reading.
#[derive(Clone, Copy)]
pub(crate) struct ClockEstimate {
    pub(crate) ns: f64,
    /// The half-width of a 90% interval, as a share of `ns`.
    pub(crate) error: f64,
}

/// The expected time of one run.
#[derive(Clone, Copy)]
pub(crate) struct TimeEstimate {
    /// Wall time, then CPU time.
    pub(crate) clocks: [ClockEstimate; 2],
    /// The runs that it rests on: none if it is fitted, or in doubt.
    pub(crate) samples: u32,
}

impl TimeEstimate {
    pub(crate) fn time(&self) -> Time {
        let [busy_ns, cpu_ns] = self.clocks.map(|clock| (clock.ns + 0.5) as u64);
        Time { busy_ns: busy_ns.max(1), cpu_ns }
    }
}

/// One size class. Samples are scaled to the size that it began with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Point {
    pub(crate) size: u64,
    pub(crate) clocks: [RunningMean; 2],
    /// By what share its time may be too high, going by other cells since it last ran.
    doubt: f64,
    /// Whether a live run has borne out its time.
    is_confirmed: bool,
    /// How long fewer threads have worked at this size since it last ran.
    #[serde(default, skip_serializing_if = "is_default")]
    unused_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Curve {
    pub(crate) operation: Operation,
    pub(crate) threads: u32,
    /// In order of size.
    pub(crate) points: Vec<Point>,
    /// The measured powers, in order of their size class.
    #[serde(rename = "draws")]
    pub(crate) powers: Vec<(u32, Power)>,
}

impl Curve {
    fn find(&self, size: u64) -> Result<usize, usize> {
        let above = self.points.partition_point(|point| point.size < size);
        let is_alike =
            |index: &usize| self.points.get(*index).is_some_and(|point| size_class(point.size) == size_class(size));
        [above.wrapping_sub(1), above].into_iter().find(is_alike).ok_or(above)
    }

    /// The nearest measured power, and how many size classes away it is.
    pub(crate) fn nearest_power(&self, size: u64) -> Option<(u32, &Power)> {
        let class = size_class(size);
        self.powers.iter().map(|(other, power)| (other.abs_diff(class), power)).min_by_key(|(distance, _)| *distance)
    }

    /// Replaces a size class by at least one trial.
    pub(crate) fn calibrate(&mut self, size: u64, trials: &[Time]) {
        let clocks =
            [0, 1].map(|clock| RunningMean::from_trials(trials.iter().map(|&time| clocks(time)[clock]).collect()));
        let point = Point { size: size.max(1), clocks, doubt: 0.0, is_confirmed: false, unused_ns: 0 };
        match self.find(size) {
            Ok(index) => self.points[index] = point,
            Err(index) => self.points.insert(index, point),
        }
    }

    pub(crate) fn observe(&mut self, size: u64, time: Time) -> Observed {
        let index = match self.find(size) {
            Ok(index) => index,
            Err(index) => return self.observe_first(index, size, time),
        };
        let mut outcome = Observed::Learned;
        let mut speed_up = 0.0_f64;
        for (clock, sample_ns) in clocks(time).into_iter().enumerate() {
            let scale = self.scale(index, clock, size, 0.0);
            let running = &mut self.points[index].clocks[clock];
            let before_ns = running.mean_ns;
            let was_settled = running.samples > 1;
            let observed = running.observe(sample_ns / scale);
            if observed == Observed::Drifted && was_settled {
                speed_up = speed_up.max(1.0 - running.mean_ns / before_ns.max(1.0));
            }
            outcome = outcome.max(observed);
        }
        // A slowdown shows itself wherever the fabric is used. A speed-up matters most at the sizes
        // where it is not, so those are put in doubt, which has them explored.
        if speed_up > 0.0 {
            for point in self.points.iter_mut() {
                point.doubt = point.doubt.max(speed_up);
            }
        }
        self.points[index].doubt = 0.0;
        self.points[index].unused_ns = 0;
        self.points[index].is_confirmed |= outcome == Observed::Learned;
        outcome
    }

    /// Notes a run of this size with fewer threads.
    pub(crate) fn note_unused(&mut self, size: u64, busy_ns: u64) {
        if let Ok(index) = self.find(size) {
            self.points[index].unused_ns = self.points[index].unused_ns.saturating_add(busy_ns);
        }
    }

    /// Whether recent live runs of this size bear its time out.
    pub(crate) fn is_current(&self, size: u64) -> bool {
        self.find(size).is_ok_and(|index| {
            let point = &self.points[index];
            point.is_confirmed && point.trusted_samples() > 0 && point.unused_ns < MAX_UNUSED_NS
        })
    }

    /// On each clock, how many times its cell's mean a run took, if that is evidence of the fabric's speed.
    pub(crate) fn slowdowns(&self, size: u64, time: Time) -> [Option<f64>; 2] {
        let index = match self.find(size) {
            Ok(index) if self.points[index].is_confirmed => index,
            _ => return [None; 2],
        };
        [0, 1].map(|clock| {
            let expected_ns = self.points[index].clocks[clock].mean_ns * self.scale(index, clock, size, 0.0);
            if expected_ns >= MIN_SLOWDOWN_RUN_NS { Some(clocks(time)[clock].max(1.0) / expected_ns) } else { None }
        })
    }

    pub(crate) fn apply_slowdown(&mut self, clock: usize, slowdown: f64) {
        for point in &mut self.points {
            point.doubt = point.clocks[clock].apply_slowdown(slowdown);
        }
    }

    fn observe_first(&mut self, index: usize, size: u64, time: Time) -> Observed {
        let fit = self.estimate(size);
        let samples_ns = clocks(time);
        let clocks = [0, 1].map(|clock| match fit.map(|fit| fit.clocks[clock]) {
            Some(ClockEstimate { ns, error }) => {
                RunningMean::from_first(samples_ns[clock], ns, FIRST_OUTLIER_RATIO * ns * (1.0 + error))
            }
            None => RunningMean::from_trials(vec![samples_ns[clock]]),
        });
        let is_held_back = clocks.iter().any(|running| running.samples == 0);
        self.points.insert(index, Point { size: size.max(1), clocks, doubt: 0.0, is_confirmed: false, unused_ns: 0 });
        if is_held_back { Observed::Outlier } else { Observed::Learned }
    }

    pub(crate) fn estimate(&self, size: u64) -> Option<TimeEstimate> {
        let last = self.points.len().checked_sub(1)?;
        let place = self.find(size);
        let clocks = [0, 1].map(|clock| match place {
            Ok(index) => {
                let cell = self.points[index].estimate(clock);
                ClockEstimate { ns: cell.ns * self.scale(index, clock, size, 0.0), ..cell }
            }
            // The smallest cell may be all fixed cost, or have none.
            Err(0) => {
                let smallest = self.points[0].estimate(clock);
                ClockEstimate { error: smallest.error + 1.0 - size as f64 / self.points[0].size as f64, ..smallest }
            }
            Err(above) if above <= last => self.interpolate(above, clock, size),
            Err(_) => self.extrapolate(last, clock, size),
        });
        Some(TimeEstimate { clocks, samples: place.map_or(0, |index| self.points[index].trusted_samples()) })
    }

    fn interpolate(&self, above: usize, clock: usize, size: u64) -> ClockEstimate {
        let smaller = &self.points[above - 1];
        let larger = &self.points[above];
        let low = smaller.estimate(clock);
        let high = larger.estimate(clock);
        let along = (size - smaller.size) as f64 / (larger.size - smaller.size) as f64;
        ClockEstimate { ns: low.ns + along * (high.ns - low.ns), error: low.error.max(high.error) + FIT_ERROR }
    }

    fn extrapolate(&self, last: usize, clock: usize, size: u64) -> ClockEstimate {
        let largest = self.points[last].estimate(clock);
        let doublings = f64::from(size_class(size) - size_class(self.points[last].size)) / 2.0;
        let ns = largest.ns * self.scale(last, clock, size, MIN_GROWING_SHARE);
        ClockEstimate { ns, error: largest.error + FIT_ERROR * (1.0 + doublings) }
    }

    /// How many times a cell's time `size` takes, if that time is a fixed cost plus a cost per unit.
    fn scale(&self, index: usize, clock: usize, size: u64, min_growing_share: f64) -> f64 {
        let point = &self.points[index];
        let smaller = self.points[..index].iter().rfind(|other| other.size <= point.size / SLOPE_BASE_RATIO);
        let larger = || self.points[index..].iter().find(|other| other.size / SLOPE_BASE_RATIO >= point.size);
        let growing_share = smaller.or_else(larger).map_or(1.0, |other| {
            let own_ns = point.clocks[clock].mean_ns;
            let other_ns = other.clocks[clock].mean_ns;
            let rise_ns = own_ns - other_ns;
            let run = point.size as f64 - other.size as f64;
            (rise_ns * point.size as f64 / (run * own_ns.max(1.0))).clamp(min_growing_share, 1.0)
        });
        1.0 + growing_share * (size.max(1) as f64 / point.size as f64 - 1.0)
    }
}

impl Point {
    fn estimate(&self, clock: usize) -> ClockEstimate {
        ClockEstimate { ns: self.clocks[clock].mean_ns, error: self.clocks[clock].error() + self.doubt }
    }

    fn trusted_samples(&self) -> u32 {
        let [busy, cpu] = &self.clocks;
        let is_in_doubt =
            self.doubt > 0.0 || busy.unresolved_outlier_ns().is_some() || cpu.unresolved_outlier_ns().is_some();
        if is_in_doubt { 0 } else { busy.samples.min(cpu.samples) }
    }
}
