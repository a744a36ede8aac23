//! Finds how much of a window's energy above idle the spans drew, when something else was running too.
//!
//! The time of the other load is known, but its power is not. It usually draws what the spans draw per second of CPU
//! time, but on a chip at its power limit, or for a thread that only waits, it adds nothing. So a few ratios are
//! tried, each with and without trust in the spans' calibration, and weighed by Bayes' rule. The likeliest gives the
//! figure, and the rest widen its uncertainty. With no other load they all agree on the counter's own figure.

use crate::other_processes::CorePower;

/// Standard deviations in half of a 90% interval.
pub(crate) const Z_90: f64 = 1.645;

/// The other load's power as a multiple of the spans', and the chance of that before any evidence.
const OWN_RATIOS: [(f64, f64); 4] = [(0.0, 0.08), (0.5, 0.12), (1.0, 0.74), (1.5, 0.06)];
const OTHERS_RATIOS: [(f64, f64); 7] =
    [(0.0, 0.15), (0.25, 0.03), (0.5, 0.07), (0.75, 0.12), (1.0, 0.5), (1.25, 0.08), (1.5, 0.05)];
/// Each ratio stands for its neighbourhood.
const RATIO_DEVIATION: f64 = 0.12;
const ZERO_RATIO_DEVIATION: f64 = 0.03;
/// The chance that a calibration no longer holds.
const STALE_CHANCE: f64 = 0.05;
/// Without a calibration, the true power is equally likely anywhere in a range of this natural logarithm.
const UNKNOWN_LOG_RANGE: f64 = 4.0;
/// How far the processes running now may be from those whose power was learned.
const OTHER_PROCESS_VARIETY: f64 = 0.3;
/// What is left of a fit's weight if it has the baseline's load drawing more than the whole baseline.
const IMPOSSIBLE_WEIGHT: f64 = 1e-4;

/// What is known of a window. Loads are in µJ at the spans' expected power, and are negative if the baseline had more.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FitInput {
    /// The counter's change less the baseline, and its standard deviation.
    pub(crate) above_idle_uj: f64,
    pub(crate) idle_deviation_uj: f64,
    pub(crate) idle_uj: f64,
    pub(crate) expected_uj: f64,
    /// The standard deviation of the calibration as a share of `expected_uj`, if there is one.
    pub(crate) calibration_deviation: Option<f64>,
    /// This process's load outside any span.
    pub(crate) own_uj: f64,
    pub(crate) others_uj: f64,
    pub(crate) others_deviation_uj: f64,
    /// The load that `idle_uj` surely includes.
    pub(crate) own_in_idle_uj: f64,
    pub(crate) others_in_idle_uj: f64,
    /// The spans' expected power per busy core, and what was learned of other processes'.
    pub(crate) expected_core_mw: f64,
    pub(crate) others_core: Option<CorePower>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LoadFit {
    /// What all the spans drew.
    pub(crate) spans_uj: f64,
    /// Half the width of a 90% interval around it.
    pub(crate) uncertainty_uj: f64,
    /// What this process drew outside them.
    pub(crate) own_uj: f64,
}

/// One hypothesis about the power of the other load.
struct Hypothesis {
    own_ratio: f64,
    others_ratio: f64,
    /// The energy above idle that follows if the spans drew just what was expected, and its standard deviation.
    predicted_uj: f64,
    deviation_uj: f64,
}

/// A hypothesis fitted to the counter.
struct HypothesisFit {
    likelihood: f64,
    /// The true power as a multiple of the expected.
    gain: f64,
    /// The lowest gain that would also fit.
    min_gain: f64,
    spans_uj: f64,
    deviation_uj: f64,
}

/// Returns nothing if the counter does not show the spans' energy.
pub(crate) fn fit_background_load(input: &FitInput) -> Option<LoadFit> {
    let mut candidates = Vec::new();
    for (own_ratio, own_chance) in OWN_RATIOS {
        for (others_ratio, others_chance) in OTHERS_RATIOS {
            let hypothesis = Hypothesis::new(input, own_ratio, others_ratio);
            for fit in [hypothesis.fit_freely(input), hypothesis.fit_calibration(input)].into_iter().flatten() {
                let weight = own_chance * others_chance * fit.likelihood * hypothesis.plausibility(input, &fit);
                let own_uj = fit.gain * own_ratio * input.own_uj;
                let uncertainty_uj = Z_90 * fit.deviation_uj;
                candidates.push((weight, LoadFit { spans_uj: fit.spans_uj, uncertainty_uj, own_uj }));
            }
        }
    }
    let (_, best) = *candidates.iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let reach_uj = |other: &LoadFit| other.uncertainty_uj.hypot(other.spans_uj - best.spans_uj);
    candidates.sort_by(|a, b| reach_uj(&a.1).total_cmp(&reach_uj(&b.1)));
    let mut uncovered = 0.9 * candidates.iter().map(|(weight, _)| weight).sum::<f64>();
    if best.spans_uj >= 1.0 && best.uncertainty_uj < best.spans_uj {
        for (weight, candidate) in &candidates {
            uncovered -= weight;
            if uncovered <= 0.0 {
                return Some(LoadFit { uncertainty_uj: reach_uj(candidate).max(best.uncertainty_uj), ..best });
            }
        }
    }
    None
}

impl Hypothesis {
    fn new(input: &FitInput, own_ratio: f64, others_ratio: f64) -> Self {
        let deviation = |ratio: f64| if ratio > 0.0 { RATIO_DEVIATION } else { ZERO_RATIO_DEVIATION };
        let deviation_uj = (deviation(own_ratio) * input.own_uj)
            .hypot(deviation(others_ratio) * input.others_uj)
            .hypot(others_ratio * input.others_deviation_uj);
        let predicted_uj = input.expected_uj + own_ratio * input.own_uj + others_ratio * input.others_uj;
        Self { own_ratio, others_ratio, predicted_uj, deviation_uj }
    }

    /// Scales all the loads alike until they add up to the counter.
    fn fit_freely(&self, input: &FitInput) -> Option<HypothesisFit> {
        let counted_uj = input.above_idle_uj;
        let noise_uj = input.idle_deviation_uj;
        // If the spans only took the place of other load, the counter shows no change at any power.
        let is_hidden = self.predicted_uj.abs() <= 2.0 * self.deviation_uj;
        let gain =
            if is_hidden { counted_uj.abs() / (2.0 * self.deviation_uj) } else { counted_uj / self.predicted_uj };
        if !(gain > 0.0 && gain.is_finite()) {
            return None;
        }
        let spans_uj = gain * input.expected_uj;
        let relative_error = (noise_uj / counted_uj).hypot(self.deviation_uj / self.predicted_uj);
        let chance = if input.calibration_deviation.is_some() { STALE_CHANCE } else { 1.0 };
        Some(HypothesisFit {
            likelihood: chance / (UNKNOWN_LOG_RANGE * counted_uj.abs().hypot(noise_uj)),
            gain,
            min_gain: (counted_uj.abs() - 2.0 * noise_uj) / (self.predicted_uj.abs() + 2.0 * self.deviation_uj),
            spans_uj,
            deviation_uj: spans_uj * if is_hidden { 1.0 } else { relative_error },
        })
    }

    /// Shares the difference from the prediction between the calibration and the other load, by their variances.
    fn fit_calibration(&self, input: &FitInput) -> Option<HypothesisFit> {
        let gain_variance = input.calibration_deviation?.powi(2);
        let load_variance = self.deviation_uj.powi(2);
        let idle_variance = input.idle_deviation_uj.powi(2);
        let variance = gain_variance * self.predicted_uj.powi(2) + load_variance + idle_variance;
        let residual_uj = input.above_idle_uj - self.predicted_uj;
        let gain = 1.0 + gain_variance * self.predicted_uj * residual_uj / variance;
        let gain_deviation = (gain_variance * (load_variance + idle_variance) / variance).sqrt();
        // On a quiet machine the baseline's error stays with the spans, so that they get the counter's own figure.
        // On a busy one it comes from the load.
        let load_uj = input.own_uj.abs() + input.others_uj.abs() + input.others_in_idle_uj;
        let quietness = input.expected_uj / (input.expected_uj + load_uj);
        let idle_error_uj = quietness * idle_variance * residual_uj / variance;
        let density = (-residual_uj.powi(2) / (2.0 * variance)).exp() / (std::f64::consts::TAU * variance).sqrt();
        if gain.is_nan() || gain <= 0.0 {
            return None;
        }
        Some(HypothesisFit {
            likelihood: (1.0 - STALE_CHANCE) * density,
            gain,
            min_gain: gain - 2.0 * gain_deviation,
            spans_uj: gain * input.expected_uj + idle_error_uj,
            deviation_uj: (gain_deviation * input.expected_uj).hypot(idle_error_uj),
        })
    }

    /// How well a fit agrees with what the domain has shown at other times.
    fn plausibility(&self, input: &FitInput, fit: &HypothesisFit) -> f64 {
        let in_idle_uj = self.own_ratio * input.own_in_idle_uj + self.others_ratio * input.others_in_idle_uj;
        let possible = if fit.min_gain * in_idle_uj > input.idle_uj { IMPOSSIBLE_WEIGHT } else { 1.0 };
        let Some(seen) = input.others_core else { return possible };
        let core_mw = fit.gain * input.expected_core_mw;
        let width_mw =
            seen.deviation_mw.hypot(core_mw * ZERO_RATIO_DEVIATION.hypot(OTHER_PROCESS_VARIETY * self.others_ratio));
        // Student's distribution, whose long tails let other evidence overrule a few bad readings.
        let misfit = (seen.mean_mw - self.others_ratio * core_mw) / width_mw;
        possible * (1.0 + misfit.powi(2) / 4.0).powf(-2.5) / width_mw
    }
}
