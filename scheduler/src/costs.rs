//! All that is known of one fabric's time and power.

use serde::{Deserialize, Serialize};

use crate::curve::{ClockEstimate, Curve, Point, TimeEstimate, size_class};
use crate::drift::DriftDetector;
use crate::{Observed, Operation, Power, Time, Work};

/// What is added to the error of a time that is borrowed from another thread count.
const BORROWED_TIME_ERROR: f64 = 1.0;
/// Shorter work may not repay waking more threads.
const MIN_PARALLEL_NS: f64 = 2_000_000.0;
/// Until runs show otherwise, more threads are taken to need at most this share of the time of fewer.
const MAX_UNTRIED_TIME_RATIO: f64 = 0.9;

/// One fabric's times and measured powers, by operation, thread count and size class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Costs {
    /// In order of operation and thread count.
    curves: Vec<Curve>,
    /// Of wall time, then of CPU time.
    #[serde(rename = "paces")]
    drift_detectors: [DriftDetector; 2],
}

/// What has been learned of one size class of one operation at one thread count.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cell {
    /// The operation.
    pub operation: Operation,
    /// The size that `time` is for.
    pub size: u64,
    /// The thread count.
    pub threads: u32,
    /// The mean time of one run.
    pub time: Time,
    /// The standard deviation of its wall time.
    pub spread_percent: u32,
    /// The runs since it was calibrated or last drifted, without outliers.
    pub samples: u32,
    /// The power that a counter saw while it was repeated, if one has yet.
    pub draw: Option<Power>,
}

impl Costs {
    /// Learns from one run that succeeded.
    pub fn observe(&mut self, work: Work, threads: u32, time: Time) -> Observed {
        let slowdowns = self.curve_mut(work.operation, threads).slowdowns(work.size, time);
        let cell = (work.operation, threads, size_class(work.size));
        let mut observed = Observed::Learned;
        for (clock, slowdown) in slowdowns.into_iter().enumerate() {
            if let Some(slowdown) = slowdown
                && let Some(fabric_slowdown) = self.drift_detectors[clock].observe(cell, slowdown)
            {
                for curve in &mut self.curves {
                    curve.apply_slowdown(clock, fabric_slowdown);
                }
                observed = Observed::Drifted;
            }
        }
        for curve in self.curves.iter_mut().filter(|curve| curve.operation == work.operation && curve.threads > threads)
        {
            curve.note_unused(work.size, time.busy_ns);
        }
        observed.max(self.curve_mut(work.operation, threads).observe(work.size, time))
    }

    /// Replaces a cell's time by the median of `trials`, if there are any. Its power stays.
    pub fn calibrate(&mut self, work: Work, threads: u32, trials: &[Time]) {
        if !trials.is_empty() {
            self.curve_mut(work.operation, threads).calibrate(work.size, trials);
        }
    }

    /// Adds or replaces a cell's power.
    pub fn set_draw(&mut self, work: Work, threads: u32, power: Power) {
        let powers = &mut self.curve_mut(work.operation, threads).powers;
        let class = size_class(work.size);
        match powers.binary_search_by_key(&class, |(class, _)| *class) {
            Ok(index) => powers[index].1 = power,
            Err(index) => powers.insert(index, (class, power)),
        }
    }

    /// Whether the operation has been timed at this thread count.
    pub fn covers(&self, operation: Operation, threads: u32) -> bool {
        self.curve(operation, threads).is_some_and(|curve| !curve.points.is_empty())
    }

    /// The time of one run. An operation that never ran has no time, and never a time of zero.
    pub fn time(&self, work: Work, threads: u32) -> Option<Time> {
        Some(self.estimate(work, threads)?.time())
    }

    /// The measured power that is nearest in thread count, then in operation, then in size.
    pub fn draw(&self, work: Work, threads: u32) -> Option<&Power> {
        Some(self.nearest_power(work, threads)?.0)
    }

    /// The power that was measured for this very cell.
    pub fn own_draw(&self, work: Work, threads: u32) -> Option<&Power> {
        let (distance, power) = self.curve(work.operation, threads)?.nearest_power(work.size)?;
        if distance == 0 { Some(power) } else { None }
    }

    /// Every cell, in order of operation, thread count and size.
    pub fn cells(&self) -> impl Iterator<Item = Cell> {
        self.curves.iter().flat_map(move |&Curve { operation, threads, ref points, .. }| {
            points.iter().map(move |&Point { size, clocks: [ref busy, ref cpu], .. }| Cell {
                operation,
                size,
                threads,
                time: Time { busy_ns: busy.mean_ns.round() as u64, cpu_ns: cpu.mean_ns.round() as u64 },
                spread_percent: (100.0 * busy.spread()).round() as u32,
                samples: busy.samples,
                draw: self.own_draw(Work { operation, size }, threads).cloned(),
            })
        })
    }

    /// An untimed thread count borrows from the nearest, as if fewer threads were slower in
    /// proportion, more were no faster, and neither saved CPU time.
    pub(crate) fn estimate(&self, work: Work, threads: u32) -> Option<TimeEstimate> {
        if let Some(curve) = self.curve(work.operation, threads)
            && let Some(own) = curve.estimate(work.size)
        {
            return Some(if curve.is_current(work.size) {
                own
            } else {
                self.bounded_by_fewer_threads(own, work, threads)
            });
        }
        let timed = self.curves.iter().filter(|curve| curve.operation == work.operation && !curve.points.is_empty());
        let nearest = timed.min_by_key(|curve| curve.threads.abs_diff(threads))?;
        let [busy, cpu] = nearest.estimate(work.size)?.clocks;
        let borrow = |clock: ClockEstimate, ratio: f64| ClockEstimate {
            ns: clock.ns * ratio,
            error: clock.error + BORROWED_TIME_ERROR,
        };
        let slowdown = (f64::from(nearest.threads) / f64::from(threads.max(1))).max(1.0);
        Some(TimeEstimate { clocks: [borrow(busy, slowdown), borrow(cpu, 1.0)], samples: 0 })
    }

    /// Other load slows many threads far more than few. A time that was taken then must not keep them out of use for
    /// good, because only a run corrects it.
    fn bounded_by_fewer_threads(&self, own: TimeEstimate, work: Work, threads: u32) -> TimeEstimate {
        let fewer = self.curves.iter().rfind(|curve| curve.operation == work.operation && curve.threads < threads);
        let Some(fewer_threads) = fewer.map(|curve| curve.threads) else { return own };
        let Some(TimeEstimate { clocks: [fewer_busy, fewer_cpu], .. }) = self.estimate(work, fewer_threads) else {
            return own;
        };
        let [busy, cpu] = own.clocks;
        if fewer_busy.ns < MIN_PARALLEL_NS || busy.ns < fewer_busy.ns {
            return own;
        }
        let max_cpu_ns = fewer_cpu.ns * MAX_UNTRIED_TIME_RATIO * f64::from(threads) / f64::from(fewer_threads);
        let bounded = |ns: f64, fewer: ClockEstimate| ClockEstimate { ns, error: fewer.error + BORROWED_TIME_ERROR };
        let busy = bounded(fewer_busy.ns * MAX_UNTRIED_TIME_RATIO, fewer_busy);
        TimeEstimate { clocks: [busy, bounded(cpu.ns.min(max_cpu_ns), fewer_cpu)], samples: 0 }
    }

    /// The nearest power, and whether it was measured at this thread count.
    pub(crate) fn nearest_power(&self, work: Work, threads: u32) -> Option<(&Power, bool)> {
        if let Some((_, own)) = self.curve(work.operation, threads).and_then(|curve| curve.nearest_power(work.size)) {
            return Some((own, true));
        }
        let measured = self.curves.iter().filter(|curve| !curve.powers.is_empty());
        let nearest =
            measured.min_by_key(|curve| (curve.threads.abs_diff(threads), curve.operation != work.operation))?;
        Some((nearest.nearest_power(work.size)?.1, nearest.threads == threads))
    }

    fn curve(&self, operation: Operation, threads: u32) -> Option<&Curve> {
        Some(&self.curves[self.find_curve(operation, threads).ok()?])
    }

    fn find_curve(&self, operation: Operation, threads: u32) -> Result<usize, usize> {
        self.curves.binary_search_by_key(&(operation, threads), |curve| (curve.operation, curve.threads))
    }

    fn curve_mut(&mut self, operation: Operation, threads: u32) -> &mut Curve {
        let index = self.find_curve(operation, threads).unwrap_or_else(|index| {
            self.curves.insert(index, Curve { operation, threads, points: Vec::new(), powers: Vec::new() });
            index
        });
        &mut self.curves[index]
    }
}
