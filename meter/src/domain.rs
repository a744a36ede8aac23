//! A power domain: its meter, if it has one, and its rated watts.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::clock::{SECOND_US, now_us};
use crate::gauge::Gauge;
use crate::rating::Rated;
use crate::sampler::Sampler;
use crate::sensor::{Discovery, Shortfall};
use crate::{ActivityGuard, Baseline, BusyGuard, MeterError, MeterStatement, Rating, Share, Span};

/// Hardware overshoots its power limit, and a short kernel the average that a counter shows, by less than this factor.
const OVERSHOOT: u64 = 2;
/// How often a thread that waits for a baseline asks whether to give up.
const PATIENCE: Duration = Duration::from_millis(20);
/// It waits out a fault for this many shortest windows.
const FAULTY_WINDOWS: u64 = 2;

/// Where a domain's energy figures come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MeterSource {
    /// The CPU's energy counters, through Linux powercap.
    Rapl,
    /// An NVIDIA board's energy counter.
    NvmlEnergy,
    /// An NVIDIA board's power readings, integrated over time.
    NvmlPower,
    /// An Intel card's energy counter, through Linux hwmon.
    HwmonEnergy,
    /// An AMD card's power readings through Linux hwmon, integrated over time.
    HwmonPower,
    /// No sensor: only the domain's [`Rating`].
    Estimate,
}

impl fmt::Display for MeterSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Rapl => "rapl",
            Self::NvmlEnergy => "nvml_energy",
            Self::NvmlPower => "nvml_power",
            Self::HwmonEnergy => "hwmon_energy",
            Self::HwmonPower => "hwmon_power",
            Self::Estimate => "estimate",
        })
    }
}

/// What a user is told about a domain's meter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct MeterInfo {
    /// An id that survives a restart: `host`, or `gpu-` and the card's UUID, PCI address or name.
    pub domain: String,
    /// Where its figures come from.
    pub source: MeterSource,
    /// What is counted, such as `package-0 + dram`.
    pub scope: String,
    /// Why there is no counter, or no better one.
    pub reason: Option<String>,
    /// What to do about `reason`.
    pub fix: Option<String>,
}

/// Hardware that is metered as a whole: the host, or one GPU board.
///
/// Without a counter, every call is still allowed, and does nothing or gives [`MeterError::NoCounter`].
pub struct Domain {
    info: MeterInfo,
    rating: Rating,
    /// The power limit, or a generous rating.
    ceiling_mw: u64,
    gauge: Option<Arc<Gauge>>,
}

impl Domain {
    pub(crate) fn new(id: String, discovery: Discovery, rated: Rated, sampler: &mut Sampler) -> Self {
        let Discovery { sensor, mut shortfall, limit_mw } = discovery;
        let (mut source, mut scope, mut gauge) = (MeterSource::Estimate, rated.scope.to_owned(), None);
        if let Some(sensor) = sensor {
            let found = (sensor.source, sensor.scope.clone());
            match sampler.watch(sensor, rated.rating.active_mw) {
                Ok(watched) => ((source, scope), gauge) = (found, Some(watched)),
                Err(error) => {
                    let reason = format!("cannot start the thread that reads the counter: {error}");
                    shortfall = Some(Shortfall { reason, fix: "raise the limit on threads, then restart".to_owned() });
                }
            }
        }
        let (reason, fix) = shortfall.map(|shortfall| (shortfall.reason, shortfall.fix)).unzip();
        let ceiling_mw = limit_mw.unwrap_or(0).max(rated.full_load_mw);
        Self { info: MeterInfo { domain: id, source, scope, reason, fix }, rating: rated.rating, ceiling_mw, gauge }
    }

    /// What the meter is and what it counts.
    pub fn info(&self) -> &MeterInfo {
        &self.info
    }

    /// Watts to estimate with. Every domain has them, since a counter can fail at any time.
    pub fn rating(&self) -> &Rating {
        &self.rating
    }

    /// Whether discovery found a sensor, so that spans can be settled.
    pub fn has_counter(&self) -> bool {
        self.gauge.is_some()
    }

    /// How far an owner's spans must reach to be settled: at least 20 of the sensor's ticks, and at least a second.
    pub fn shortest_window(&self) -> Duration {
        Duration::from_micros(self.gauge.as_ref().map_or(SECOND_US, |gauge| gauge.spec.shortest_window_us()))
    }

    /// Keeps the domain finely sampled, and out of the baseline. Take one for any work that draws on it.
    pub fn hold(&self) -> ActivityGuard {
        ActivityGuard::new(self.gauge.as_ref())
    }

    /// Says that a task starts now. Drop the guard once its spans are recorded. It is also a [`hold`](Self::hold).
    pub fn begin(&self) -> BusyGuard {
        BusyGuard::new(self.hold())
    }

    /// Notes finished work. Record all of it, or it is billed to whoever settles.
    pub fn record(&self, span: Span) {
        if let Some(gauge) = &self.gauge {
            gauge.touch();
            gauge.books().record(span);
        }
    }

    /// Says that an owner will not settle. Its spans still count in the windows of others.
    pub fn forget(&self, owner: u64) {
        if let Some(gauge) = &self.gauge {
            gauge.books().forget(owner);
        }
    }

    /// Waits for the counter's next tick, and gives an owner its share of the window around its spans. The owner is
    /// forgotten whatever the result. Spans that are too short are refused without a wait.
    pub fn settle(&self, owner: u64) -> Result<Share, MeterError> {
        let gauge = self.gauge()?;
        let claim = gauge.books().claim(owner)?;
        gauge.books_past(claim.end_us())?.settle(&claim)
    }

    /// Waits for the counter's next tick. The window of a span that starts afterwards holds no earlier work.
    pub fn wait_for_tick(&self) -> Result<(), MeterError> {
        let books = self.gauge()?.books_past(now_us())?;
        books.timeline.fault().map_or(Ok(()), Err)
    }

    /// The idle power that shares are measured from.
    pub fn baseline(&self) -> Option<Baseline> {
        self.gauge.as_ref()?.books().idle.baseline().cloned()
    }

    /// Supplies a baseline from an earlier process, which serves until this one has learned its own.
    pub fn set_baseline(&self, baseline: Baseline) {
        if let Some(gauge) = &self.gauge {
            gauge.books().idle.stored = Some(baseline);
        }
    }

    /// Waits until this process has learned a baseline, which takes a shortest window in which nobody holds the
    /// domain. It ends early if `give_up` says so, or if the counter keeps failing.
    pub fn wait_for_baseline(&self, give_up: impl Fn() -> bool) -> Result<Baseline, MeterError> {
        let gauge = self.gauge()?;
        let lenient_until_us = now_us() + FAULTY_WINDOWS * gauge.spec.shortest_window_us();
        loop {
            let books = gauge.wait(PATIENCE, |books| books.idle.learned.is_some());
            if let Some(baseline) = &books.idle.learned {
                return Ok(baseline.clone());
            }
            if let Some(mark) = books.timeline.last().filter(|mark| mark.at_us > lenient_until_us) {
                mark.energy_uj.clone()?;
            }
            drop(books);
            gauge.check_running()?;
            if give_up() {
                return Err(MeterError::Interrupted);
            }
        }
    }

    /// The running totals, up to the counter's next tick. They cover every share that has been settled.
    pub fn statement(&self) -> Option<MeterStatement> {
        let gauge = self.gauge.as_ref()?;
        gauge.books_past(now_us()).unwrap_or_else(|_| gauge.books()).statement(&self.info)
    }

    /// The most that the domain can plausibly draw. It is never below what the counter has shown.
    pub fn most_mw(&self) -> u64 {
        let shown_mw = self.gauge.as_ref().map_or(0, |gauge| gauge.highest_mw.load(Relaxed));
        OVERSHOOT * self.ceiling_mw.max(shown_mw)
    }

    /// The whole domain's power over the last whole second or so. There is none during a fault.
    pub fn recent_mw(&self) -> Option<u64> {
        let gauge = self.gauge.as_ref().filter(|gauge| gauge.check_running().is_ok())?;
        gauge.books().totals.recent_mw
    }

    fn gauge(&self) -> Result<&Arc<Gauge>, MeterError> {
        self.gauge.as_ref().ok_or_else(|| MeterError::NoCounter {
            domain: self.info.domain.clone(),
            reason: self.info.reason.clone().unwrap_or_default(),
        })
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Domain").field("info", &self.info).field("rating", &self.rating).finish_non_exhaustive()
    }
}
