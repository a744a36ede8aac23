//! The state of a sensor that a domain's users share with the sampler's thread.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use crate::MeterError;
use crate::clock::{SECOND_US, now_us};
use crate::history::DomainHistory;
use crate::poller::CounterSnapshot;
use crate::sensor::SensorSpec;

/// A fault makes a snapshot too, so only a sampler that is stuck in a driver takes this long.
const SNAPSHOT_TIMEOUT_US: u64 = 5 * SECOND_US;

pub(crate) struct SensorState {
    pub(crate) spec: SensorSpec,
    pub(crate) highest_mw: AtomicU64,
    history: Mutex<DomainHistory>,
    snapshot_added: Condvar,
    sampler: Thread,
    activity_guards: AtomicU64,
    /// Set by all activity, so that the sampler also learns of those that came and went between two polls.
    was_active: AtomicBool,
    /// Threads that wait for the next snapshot.
    waiters: AtomicU64,
    /// Whether the sampler must be woken to follow a job.
    is_asleep: AtomicBool,
    is_stopped: AtomicBool,
}

/// While it lives, the domain is sampled finely and is not taken to be idle.
#[must_use = "the activity ends when it is dropped"]
pub struct ActivityGuard(Option<Arc<SensorState>>);

/// While it lives, a task is running that has not been recorded yet, and nobody else is billed for it.
#[must_use = "the task counts as ended when this is dropped"]
pub struct BusyGuard {
    activity: ActivityGuard,
    since_us: u64,
}

impl SensorState {
    pub(crate) fn new(spec: SensorSpec, rated_core_mw: u64, sampler: Thread) -> Self {
        Self {
            history: Mutex::new(DomainHistory::new(spec.clone(), rated_core_mw)),
            spec,
            highest_mw: AtomicU64::new(0),
            snapshot_added: Condvar::new(),
            sampler,
            activity_guards: AtomicU64::new(0),
            was_active: AtomicBool::new(false),
            waiters: AtomicU64::new(0),
            is_asleep: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
        }
    }

    pub(crate) fn history(&self) -> MutexGuard<'_, DomainHistory> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that a job is using the domain.
    pub(crate) fn touch(&self) {
        self.was_active.store(true, SeqCst);
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            self.sampler.unpark();
        }
    }

    /// Returns the history once a snapshot includes all that happened before `time_us`, or shows a fault.
    pub(crate) fn history_past(&self, time_us: u64) -> Result<MutexGuard<'_, DomainHistory>, MeterError> {
        let is_past =
            |history: &DomainHistory| history.timeline.last().is_some_and(|snapshot| snapshot.earliest_us >= time_us);
        let duration = Duration::from_micros(SNAPSHOT_TIMEOUT_US + self.spec.lag_us());
        self.waiters.fetch_add(1, SeqCst);
        self.sampler.unpark();
        let history = self.wait(duration, |history| is_past(history));
        self.waiters.fetch_sub(1, SeqCst);
        if is_past(&history) {
            return Ok(history);
        }
        self.check_running()?;
        Err(MeterError::Gap { counter: self.spec.channels[0].name.clone(), duration })
    }

    /// Returns the history once `is_ready` holds, the sampler has stopped or `timeout` has passed.
    pub(crate) fn wait(
        &self,
        timeout: Duration,
        is_ready: impl Fn(&DomainHistory) -> bool,
    ) -> MutexGuard<'_, DomainHistory> {
        let must_wait = |history: &mut DomainHistory| !is_ready(history) && self.check_running().is_ok();
        self.snapshot_added
            .wait_timeout_while(self.history(), timeout, must_wait)
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }

    pub(crate) fn check_running(&self) -> Result<(), MeterError> {
        if self.is_stopped.load(SeqCst) { Err(MeterError::Stopped) } else { Ok(()) }
    }

    /// Whether a job has used the domain since the sampler last asked.
    pub(crate) fn take_activity(&self) -> bool {
        self.was_active.swap(false, SeqCst) | (self.activity_guards.load(SeqCst) > 0)
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.waiters.load(SeqCst) > 0
    }

    /// Asks to be woken by the next job. Returns false if one has come already.
    pub(crate) fn try_sleep(&self) -> bool {
        self.is_asleep.store(true, SeqCst);
        !self.was_active.load(SeqCst)
    }

    pub(crate) fn publish(&self, snapshot: CounterSnapshot, last_active_us: u64) {
        self.history().add_snapshot(snapshot, last_active_us);
        self.snapshot_added.notify_all();
    }

    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        // A waiter that has just looked at the flag holds the lock until it sleeps.
        drop(self.history());
        self.snapshot_added.notify_all();
    }
}

impl ActivityGuard {
    pub(crate) fn new(state: Option<&Arc<SensorState>>) -> Self {
        if let Some(state) = state {
            state.activity_guards.fetch_add(1, SeqCst);
            state.touch();
        }
        Self(state.cloned())
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        if let Some(state) = &self.0 {
            state.touch();
            state.activity_guards.fetch_sub(1, SeqCst);
        }
    }
}

impl BusyGuard {
    pub(crate) fn new(activity: ActivityGuard) -> Self {
        let since_us = now_us();
        if let Some(state) = &activity.0 {
            state.history().begin(since_us);
        }
        Self { activity, since_us }
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        if let Some(state) = &self.activity.0 {
            state.history().end(self.since_us);
        }
    }
}
