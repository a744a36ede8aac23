//! Divides a window's energy into idle, unexplained and the owners' shares. It is a pure function.

use crate::background_load::{FitInput, LoadFit, Z_90, fit_background_load};
use crate::clock::{SECOND_US, energy_uj, power_mw};
use crate::other_processes::CorePower;
use crate::sensor::{Hardware, LoadCounters, SensorSpec};
use crate::span::SpanTotals;
use crate::timeline::Window;
use crate::{Attribution, Baseline, Division, MeterError, Readings, Share};

/// The standard deviation of a second's reading of the CPU time of two cores. The kernel counts in steps of 10 ms.
const CPU_TIME_DEVIATION_NS: f64 = 10e6;
/// Background load beyond this many cores, or this share of them, counts as other load even if it is steady.
const QUIET_CORES: f64 = 0.3;
const QUIET_SHARE: f64 = 0.02;
/// A job is still alone if other processes used this share of its CPU time, and this one this share of its energy.
const NEGLIGIBLE_OTHERS: f64 = 0.05;
const NEGLIGIBLE_OWN: f64 = 0.1;
/// No calibration is trusted further, whatever it claims.
const MIN_CALIBRATION_DEVIATION: f64 = 0.02;
/// Rated watts are far off, but by much the same factor for every owner, so their ratio is known to this share.
const RATED_WEIGHT_ERROR: f64 = 0.5;
/// A GPU's utilisation lags by up to a second, so it places another process's work only to this share of the gaps.
const GAP_DEVIATION: f64 = 0.5;
/// A process that shares a GPU can take every other time slice inside our own spans.
const TIME_SLICE_ERROR: f64 = 0.5;

/// A window, and all that is known of the domain around it.
pub(crate) struct WindowContext<'a> {
    pub(crate) spec: &'a SensorSpec,
    pub(crate) window: &'a Window,
    pub(crate) baseline: &'a Baseline,
    /// How much of the window was taken by tasks that have not ended.
    pub(crate) open_us: u64,
    pub(crate) others_core: Option<CorePower>,
    /// Stands in for the spans' power per core if they used no CPU time.
    pub(crate) rated_core_mw: u64,
}

/// The load in a window that no span accounts for, in time on a core or on the GPU.
struct UntrackedLoad {
    own_ns: f64,
    others_ns: f64,
    others_deviation_ns: f64,
    /// The spans' expected power while they use a core or the GPU.
    expected_mw: f64,
}

/// The share of the owner of `work`, before what other owners have taken is withheld.
pub(crate) fn attribute(context: &WindowContext, work: SpanTotals) -> Result<Share, MeterError> {
    let window = context.window;
    let length_us = context.length_us();
    let readings = Readings::between(&context.spec.channels, &window.first, &window.last);
    let counted_uj: u64 = readings.iter().map(|readings| readings.energy_uj).sum();
    let fit = fit_background_load(&context.fit_input(counted_uj)).ok_or(MeterError::Unresolved)?;

    let rest_uj = counted_uj.saturating_sub(fit.spans_uj.round() as u64);
    let has_full_idle = rest_uj >= energy_uj(context.baseline.idle_mw, length_us);
    let idle_mw = if has_full_idle { context.baseline.idle_mw } else { power_mw(rest_uj, length_us) };
    let idle_uj = energy_uj(idle_mw, length_us);
    let division = Division {
        start_us: window.first.at_us,
        end_us: window.last.at_us,
        readings,
        energy_uj: counted_uj,
        idle_mw,
        idle_uj,
        other_load_cpu_ns: context.other_load_cpu_ns() as u64,
        unexplained_uj: rest_uj - idle_uj,
        weight_uj: work.weight_uj,
        total_weight_uj: window.work.weight_uj.max(work.weight_uj),
        withheld_uj: 0,
    };
    let (above_idle_uj, own_idle_uj) = division.entitlement_uj();
    let is_alone = division.weight_uj == division.total_weight_uj && context.is_undisturbed(&fit);
    Ok(Share {
        method: if is_alone { Attribution::Measured } else { Attribution::Apportioned },
        above_idle_uj,
        total_uj: above_idle_uj + own_idle_uj,
        uncertainty_uj: (above_idle_uj as f64 * context.relative_uncertainty(&fit, work)).ceil() as u64,
        window: division,
    })
}

impl WindowContext<'_> {
    fn length_us(&self) -> u64 {
        self.window.last.at_us - self.window.first.at_us
    }

    fn length_ns(&self) -> f64 {
        self.length_us() as f64 * 1e3
    }

    fn load(&self) -> LoadCounters {
        self.window.last.load.since(self.window.first.load)
    }

    /// The time that a load of the baseline's would take in this window.
    fn steady_ns(&self, millicores: u64) -> f64 {
        millicores as f64 * self.length_us() as f64
    }

    /// The standard deviation of other processes' CPU time, were it read over `read_us` and scaled to this window.
    fn cpu_time_deviation_ns(&self, read_us: u64) -> f64 {
        let Hardware::Host { cores } = self.spec.hardware else { return 0.0 };
        let deviation_ns = CPU_TIME_DEVIATION_NS * (cores as f64 / 2.0 * read_us as f64 / SECOND_US as f64).sqrt();
        deviation_ns * self.length_us() as f64 / read_us as f64
    }

    fn untracked_load(&self) -> UntrackedLoad {
        let work = self.window.work;
        let load = self.load();
        let mw = |energy_uj: u64, time_ns: f64| energy_uj as f64 * 1e6 / time_ns;
        if self.spec.hardware != Hardware::Gpu {
            let deviation_ns = |read_us| self.cpu_time_deviation_ns(read_us);
            let has_cpu_time = work.cpu_ns > 0 && work.cpu_weight_uj > 0;
            return UntrackedLoad {
                own_ns: load.own_ns.saturating_sub(work.cpu_ns) as f64,
                others_ns: load.others_ns(),
                others_deviation_ns: deviation_ns(self.length_us()).hypot(deviation_ns(self.baseline.length_us())),
                expected_mw: if has_cpu_time {
                    mw(work.cpu_weight_uj, work.cpu_ns as f64)
                } else {
                    self.rated_core_mw as f64
                },
            };
        }
        let busy_ns = (work.busy_us as f64 * 1e3).clamp(1.0, self.length_ns());
        let own_ns = self.open_us as f64 * 1e3;
        let gaps_ns = (self.length_ns() - busy_ns - own_ns).clamp(0.0, load.shared_ns as f64);
        UntrackedLoad {
            own_ns,
            others_ns: (load.others_ns() - busy_ns - own_ns).clamp(0.0, gaps_ns),
            others_deviation_ns: GAP_DEVIATION * gaps_ns,
            expected_mw: mw(work.weight_uj, busy_ns),
        }
    }

    fn fit_input(&self, counted_uj: u64) -> FitInput {
        let baseline = self.baseline;
        let window = self.window;
        let untracked_load = self.untracked_load();
        let expected_uj = |time_ns: f64| time_ns * untracked_load.expected_mw / 1e6;
        let own_idle_ns = self.steady_ns(baseline.own_millicores);
        let others_idle_ns = self.steady_ns(baseline.background_millicores);
        let idle_uj = energy_uj(baseline.idle_mw, self.length_us()) as f64;
        let misalignment_us = (window.first.slack_us as f64).hypot(window.last.slack_us as f64) / 2.0;
        let idle_uncertainty_uj = (baseline.uncertainty_at_mw(window.last.at_us) * self.length_us() as f64 / 1e3)
            .hypot(baseline.idle_mw as f64 * misalignment_us / 1e3);
        let weight_uj = window.work.weight_uj.max(1) as f64;
        let calibration_deviation =
            (window.work.uncertainty_uj as f64 / weight_uj / Z_90).max(MIN_CALIBRATION_DEVIATION);
        FitInput {
            above_idle_uj: counted_uj as f64 - idle_uj,
            idle_deviation_uj: idle_uncertainty_uj / Z_90,
            idle_uj,
            expected_uj: weight_uj,
            calibration_deviation: if window.work.is_calibrated() { Some(calibration_deviation) } else { None },
            own_uj: expected_uj(untracked_load.own_ns - own_idle_ns),
            others_uj: expected_uj(untracked_load.others_ns - others_idle_ns),
            others_deviation_uj: expected_uj(untracked_load.others_deviation_ns),
            own_in_idle_uj: expected_uj(own_idle_ns),
            others_in_idle_uj: expected_uj(others_idle_ns - 2.0 * self.cpu_time_deviation_ns(baseline.length_us()))
                .max(0.0),
            expected_core_mw: untracked_load.expected_mw,
            others_core: self.others_core,
        }
    }

    fn other_load_cpu_ns(&self) -> f64 {
        let Hardware::Host { cores } = self.spec.hardware else { return 0.0 };
        let quiet_ns = QUIET_CORES.max(QUIET_SHARE * cores as f64) * self.length_ns();
        (self.load().others_ns() - self.steady_ns(self.baseline.background_millicores).min(quiet_ns)).max(0.0)
    }

    fn is_undisturbed(&self, fit: &LoadFit) -> bool {
        let negligible_ns = NEGLIGIBLE_OTHERS * self.length_ns().max(self.window.work.cpu_ns as f64)
            + 2.0 * self.cpu_time_deviation_ns(self.length_us());
        self.open_us == 0
            && self.load().shared_ns == 0
            && self.other_load_cpu_ns() <= negligible_ns
            && fit.own_uj <= NEGLIGIBLE_OWN * fit.spans_uj
    }

    /// The errors of the sensor, of the fit and of the weights, which are taken to be independent.
    fn relative_uncertainty(&self, fit: &LoadFit, work: SpanTotals) -> f64 {
        let all = self.window.work;
        let max_error = if all.uncalibrated_us == all.length_us { RATED_WEIGHT_ERROR } else { f64::INFINITY };
        let error =
            |uncertainty_uj: u64, weight_uj: u64| (uncertainty_uj as f64 / weight_uj.max(1) as f64).min(max_error);
        let others_uj = all.weight_uj.saturating_sub(work.weight_uj);
        let weights = error(work.uncertainty_uj, work.weight_uj)
            .hypot(error(all.uncertainty_uj.saturating_sub(work.uncertainty_uj), others_uj));
        (self.spec.accuracy_percent as f64 / 100.0)
            .hypot(fit.uncertainty_uj / fit.spans_uj)
            .hypot(weights * others_uj as f64 / all.weight_uj.max(1) as f64)
            .hypot(TIME_SLICE_ERROR * (self.load().shared_ns as f64 / self.length_ns()).min(1.0))
    }
}
