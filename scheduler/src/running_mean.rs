//! The running mean and variance of one clock, which tells an outlier from a lasting change.

use serde::{Deserialize, Serialize};

/// The mean is plain up to this many samples, and then forgets at the same rate.
const WINDOW: u32 = 16;
/// A sample this many standard deviations from the mean is an outlier.
const OUTLIER_Z: f64 = 3.0;
/// This many outliers in a row, all on one side, are a drift.
const DRIFT_RUN: usize = 3;
/// The floor on the standard deviation. Without it, a few equal samples would make any other an outlier.
const MIN_SPREAD: f64 = 0.04;
const MIN_SPREAD_NS: f64 = 500.0;
/// The spread assumed of a single sample. Its weight falls as more arrive.
const FIRST_SPREAD: f64 = 0.2;
/// Nine in ten samples of a normal distribution lie within this many standard deviations.
const Z_90: f64 = 1.645;

/// What a sample did to the costs, from the least effect to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observed {
    /// It was averaged in.
    Learned,
    /// It was far from the mean, and is held back until the next ones confirm or refute it.
    Outlier,
    /// It confirmed a change, and the mean started afresh.
    Drifted,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunningMean {
    pub(crate) mean_ns: f64,
    variance: f64,
    pub(crate) samples: u32,
    /// The ratio by which this mean has drifted by itself since its fabric last changed speed.
    drift: f64,
    /// The latest samples, while they are outliers on one side.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    outliers_ns: Vec<f64>,
}

impl RunningMean {
    /// Starts at the median of at least one trial, the quicker of two, since load only adds time.
    pub(crate) fn from_trials(mut trials_ns: Vec<f64>) -> Self {
        let mean_ns = median(&mut trials_ns);
        let mut deviations: Vec<f64> = trials_ns.iter().map(|trial_ns| (trial_ns - mean_ns).abs()).collect();
        // This turns a median deviation into the standard deviation of a normal distribution.
        let spread_ns = 1.4826 * median(&mut deviations);
        let variance = spread_ns * spread_ns;
        let samples = trials_ns.len() as u32;
        Self { mean_ns, variance, samples, drift: 1.0, outliers_ns: Vec::new() }
    }

    /// Starts at the first sample, unless that is over `limit_ns`: a first run may compile a kernel,
    /// and a fabric that looks costly gets no second run to correct it.
    pub(crate) fn from_first(sample_ns: f64, fitted_ns: f64, limit_ns: f64) -> Self {
        if sample_ns <= limit_ns + OUTLIER_Z * MIN_SPREAD_NS {
            Self::from_trials(vec![sample_ns])
        } else {
            Self { samples: 0, outliers_ns: vec![sample_ns], ..Self::from_trials(vec![fitted_ns]) }
        }
    }

    pub(crate) fn observe(&mut self, sample_ns: f64) -> Observed {
        let residual_ns = sample_ns - self.mean_ns;
        let limit_ns = OUTLIER_Z * self.floored_spread_ns();
        let is_outlier = residual_ns.abs() > limit_ns;
        if let Some(&first_ns) = self.outliers_ns.first()
            && (!is_outlier || (first_ns > self.mean_ns) != (residual_ns > 0.0))
        {
            // Lone outliers widen the variance a little, so that a cell with two kinds of run learns both.
            let weight = self.outliers_ns.len() as f64 / f64::from(WINDOW);
            self.variance += weight * (limit_ns * limit_ns - self.variance);
            self.outliers_ns.clear();
        }
        if !is_outlier {
            self.samples = self.samples.saturating_add(1);
            let weight = 1.0 / f64::from(self.samples.min(WINDOW));
            self.mean_ns += weight * residual_ns;
            self.variance = (1.0 - weight) * (self.variance + weight * residual_ns * residual_ns);
            return Observed::Learned;
        }
        self.outliers_ns.push(sample_ns);
        let needed = match self.samples {
            0 | 1 if residual_ns < 0.0 => 1,
            0 | 1 => 2,
            _ => DRIFT_RUN,
        };
        if self.outliers_ns.len() < needed {
            return Observed::Outlier;
        }
        let restarted = Self::from_trials(std::mem::take(&mut self.outliers_ns));
        *self = Self { drift: self.drift * restarted.mean_ns.max(1.0) / self.mean_ns.max(1.0), ..restarted };
        Observed::Drifted
    }

    /// Follows a change of the fabric's speed, as far as it has not already. Returns by what share the
    /// mean may now be too high.
    pub(crate) fn apply_slowdown(&mut self, slowdown: f64) -> f64 {
        let ratio = slowdown / self.drift.clamp(slowdown.min(1.0), slowdown.max(1.0));
        let rise = (self.drift * ratio).max(slowdown);
        self.mean_ns *= ratio;
        self.variance = self.variance * ratio * ratio;
        self.drift = 1.0;
        self.outliers_ns.clear();
        (1.0 - 1.0 / rise).max(0.0)
    }

    /// The standard deviation that was seen, as a share of the mean.
    pub(crate) fn spread(&self) -> f64 {
        self.variance.sqrt() / self.mean_ns.max(1.0)
    }

    fn floored_spread_ns(&self) -> f64 {
        let least = MIN_SPREAD.max(FIRST_SPREAD / f64::from(self.samples.max(1)));
        self.variance.sqrt().max(least * self.mean_ns).max(MIN_SPREAD_NS)
    }

    /// The half-width of a 90% interval for the next sample, as a share of the mean.
    pub(crate) fn error(&self) -> f64 {
        let mean_ns = self.mean_ns.max(1.0);
        let unconfirmed = self.unresolved_outlier_ns().map_or(0.0, |sample_ns| (sample_ns - mean_ns).abs() / mean_ns);
        (Z_90 * self.floored_spread_ns() / mean_ns).max(unconfirmed)
    }

    /// An outlier that load cannot explain, or that no good sample contradicts.
    pub(crate) fn unresolved_outlier_ns(&self) -> Option<f64> {
        self.outliers_ns.last().copied().filter(|&sample_ns| sample_ns < self.mean_ns || self.samples == 0)
    }
}

pub(crate) fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2]
}
