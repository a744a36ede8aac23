//! A power domain: its meter, if it has one, and its rated watts.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::clock::{SECOND_US, now_us};
use crate::rating::Rated;
use crate::sampler::SamplerThread;
use crate::sensor::{Discovery, Limitation};
use crate::sensor_state::SensorState;
use crate::{
    ActivityGuard, Baseline, BusyGuard, MeterError, MeterInfo, MeterSource, MeterStatement, Rating, Share, Span,
};

/// Hardware overshoots its power limit, and a short kernel the average that a counter shows, by less than this factor.
const OVERSHOOT: u64 = 2;
/// How often a thread that waits for a baseline asks whether to give up.
const GIVE_UP_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// It waits out a fault for this many shortest windows.
const FAULTY_WINDOWS: u64 = 2;

/// Hardware that is metered as a whole: the host, or one GPU board.
///
/// Without a counter, every call is still allowed, and does nothing or gives [`MeterError::NoCounter`].
pub struct Domain {
    info: MeterInfo,
    rating: Rating,
    /// The power limit, or a generous rating.
    ceiling_mw: u64,
    state: Option<Arc<SensorState>>,
}

impl Domain {
    pub(crate) fn new(id: String, discovery: Discovery, rated: Rated, sampler: &mut SamplerThread) -> Self {
        let Discovery { sensor, mut limitation, limit_mw } = discovery;
        let mut source = MeterSource::Estimate;
        let mut scope = rated.scope.to_owned();
        let mut state = None;
        if let Some(sensor) = sensor {
            let sensor_source = sensor.source;
            let sensor_scope = sensor.scope.clone();
            match sampler.watch(sensor, rated.rating.active_mw) {
                Ok(watched) => {
                    source = sensor_source;
                    scope = sensor_scope;
                    state = Some(watched);
                }
                Err(error) => {
                    let reason = format!("cannot start the thread that reads the counter: {error}");
                    limitation =
                        Some(Limitation { reason, fix: "raise the limit on threads, then restart".to_owned() });
                }
            }
        }
        let (reason, fix) = limitation.map(|limitation| (limitation.reason, limitation.fix)).unzip();
        let ceiling_mw = limit_mw.unwrap_or(0).max(rated.full_load_mw);
        Self { info: MeterInfo { domain: id, source, scope, reason, fix }, rating: rated.rating, ceiling_mw, state }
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
        self.state.is_some()
    }

    /// How far an owner's spans must reach to be settled: at least 20 of the sensor's ticks, and at least a second.
    pub fn shortest_window(&self) -> Duration {
        Duration::from_micros(self.state.as_ref().map_or(SECOND_US, |state| state.spec.shortest_window_us()))
    }

    /// Keeps the domain finely sampled, and out of the baseline. Take one for any work that draws on it.
    pub fn hold(&self) -> ActivityGuard {
        ActivityGuard::new(self.state.as_ref())
    }

    /// Says that a task starts now. Drop the guard once its spans are recorded. It counts as activity too.
    pub fn begin(&self) -> BusyGuard {
        BusyGuard::new(self.hold())
    }

    /// Notes finished work. Record all of it, or it is billed to whoever settles.
    pub fn record(&self, span: Span) {
        if let Some(state) = &self.state {
            state.touch();
            state.history().record(span);
        }
    }

    /// Says that an owner will not settle. Its spans still count in the windows of others.
    pub fn forget(&self, owner: u64) {
        if let Some(state) = &self.state {
            state.history().forget(owner);
        }
    }

    /// Waits for the counter's next tick, and gives an owner its share of the window around its spans. The owner is
    /// forgotten whatever the result. Spans that are too short are refused without a wait.
    pub fn settle(&self, owner: u64) -> Result<Share, MeterError> {
        let state = self.require_sensor()?;
        let spans = state.history().take_spans(owner)?;
        state.history_past(spans.end_us())?.settle(&spans)
    }

    /// Waits for the counter's next tick. The window of a span that starts afterwards holds no earlier work.
    pub fn wait_for_tick(&self) -> Result<(), MeterError> {
        let history = self.require_sensor()?.history_past(now_us())?;
        history.timeline.check_counter()
    }

    /// The idle power that shares are measured from.
    pub fn baseline(&self) -> Option<Baseline> {
        self.state.as_ref()?.history().idle.baseline().cloned()
    }

    /// Supplies a baseline from an earlier process, which serves until this one has learned its own.
    pub fn set_baseline(&self, baseline: Baseline) {
        if let Some(state) = &self.state {
            state.history().idle.stored = Some(baseline);
        }
    }

    /// Waits until this process has learned a baseline, which takes a shortest window with no activity on the
    /// domain. It ends early if `give_up` says so, or if the counter keeps failing.
    pub fn wait_for_baseline(&self, give_up: impl Fn() -> bool) -> Result<Baseline, MeterError> {
        let state = self.require_sensor()?;
        let lenient_until_us = now_us() + FAULTY_WINDOWS * state.spec.shortest_window_us();
        loop {
            let history = state.wait(GIVE_UP_CHECK_INTERVAL, |history| history.idle.learned.is_some());
            if let Some(baseline) = &history.idle.learned {
                return Ok(baseline.clone());
            }
            if let Some(snapshot) = history.timeline.last()
                && snapshot.at_us > lenient_until_us
                && let Err(fault) = &snapshot.energy_uj
            {
                return Err(fault.clone());
            }
            drop(history);
            state.check_running()?;
            if give_up() {
                return Err(MeterError::Interrupted);
            }
        }
    }

    /// The running totals, up to the counter's next tick. They cover every share that has been settled.
    pub fn statement(&self) -> Option<MeterStatement> {
        let state = self.state.as_ref()?;
        state.history_past(now_us()).unwrap_or_else(|_| state.history()).statement(&self.info)
    }

    /// The most that the domain can plausibly draw. It is never below what the counter has shown.
    pub fn most_mw(&self) -> u64 {
        let shown_mw = self.state.as_ref().map_or(0, |state| state.highest_mw.load(Relaxed));
        OVERSHOOT * self.ceiling_mw.max(shown_mw)
    }

    /// The whole domain's power over the last whole second or so. There is none during a fault.
    pub fn recent_mw(&self) -> Option<u64> {
        let state = self.state.as_ref()?;
        state.check_running().ok()?;
        state.history().totals.recent_mw
    }

    fn require_sensor(&self) -> Result<&Arc<SensorState>, MeterError> {
        self.state.as_ref().ok_or_else(|| MeterError::NoCounter {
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
