//! Where a domain's users and the sampler's thread meet.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use crate::MeterError;
use crate::books::Books;
use crate::clock::{SECOND_US, now_us};
use crate::poller::Mark;
use crate::sensor::Spec;

/// A fault makes a mark too, so only a sampler that is stuck in a driver takes this long.
const LONGEST_WAIT_US: u64 = 5 * SECOND_US;

pub(crate) struct Gauge {
    pub(crate) spec: Spec,
    pub(crate) highest_mw: AtomicU64,
    books: Mutex<Books>,
    marked: Condvar,
    sampler: Thread,
    holds: AtomicU64,
    /// Set by every hold, so that the sampler also learns of those that came and went between two polls.
    was_held: AtomicBool,
    /// Threads that wait for the next mark.
    waiters: AtomicU64,
    /// Whether the sampler must be woken to follow a job.
    is_resting: AtomicBool,
    is_stopped: AtomicBool,
}

/// While it lives, the domain is sampled finely and is not taken to be idle.
#[must_use = "the hold ends when it is dropped"]
pub struct ActivityGuard(Option<Arc<Gauge>>);

/// While it lives, a task is running that has not been recorded yet, and nobody else is billed for it.
#[must_use = "the task counts as ended when this is dropped"]
pub struct BusyGuard {
    hold: ActivityGuard,
    since_us: u64,
}

impl Gauge {
    pub(crate) fn new(spec: Spec, rated_core_mw: u64, sampler: Thread) -> Self {
        Self {
            books: Mutex::new(Books::new(spec.clone(), rated_core_mw)),
            spec,
            highest_mw: AtomicU64::new(0),
            marked: Condvar::new(),
            sampler,
            holds: AtomicU64::new(0),
            was_held: AtomicBool::new(false),
            waiters: AtomicU64::new(0),
            is_resting: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
        }
    }

    pub(crate) fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that a job is using the domain.
    pub(crate) fn touch(&self) {
        self.was_held.store(true, SeqCst);
        if self.is_resting.load(SeqCst) && self.is_resting.swap(false, SeqCst) {
            self.sampler.unpark();
        }
    }

    /// Returns the books once a mark includes all that happened before `time_us`, or shows a fault.
    pub(crate) fn books_past(&self, time_us: u64) -> Result<MutexGuard<'_, Books>, MeterError> {
        let is_past = |books: &Books| books.timeline.last().is_some_and(|mark| mark.earliest_us >= time_us);
        let duration = Duration::from_micros(LONGEST_WAIT_US + self.spec.lag_us());
        self.waiters.fetch_add(1, SeqCst);
        self.sampler.unpark();
        let books = self.wait(duration, |books| is_past(books));
        self.waiters.fetch_sub(1, SeqCst);
        if is_past(&books) {
            return Ok(books);
        }
        self.check_running()?;
        Err(MeterError::Gap { counter: self.spec.channels[0].name.clone(), duration })
    }

    /// Returns the books once `is_ready` holds, the sampler has stopped or `longest` has passed.
    pub(crate) fn wait(&self, longest: Duration, is_ready: impl Fn(&Books) -> bool) -> MutexGuard<'_, Books> {
        let must_wait = |books: &mut Books| !is_ready(books) && self.check_running().is_ok();
        self.marked.wait_timeout_while(self.books(), longest, must_wait).unwrap_or_else(PoisonError::into_inner).0
    }

    pub(crate) fn check_running(&self) -> Result<(), MeterError> {
        if self.is_stopped.load(SeqCst) { Err(MeterError::Stopped) } else { Ok(()) }
    }

    /// Whether a job has held the domain since the sampler last asked.
    pub(crate) fn take_held(&self) -> bool {
        self.was_held.swap(false, SeqCst) | (self.holds.load(SeqCst) > 0)
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.waiters.load(SeqCst) > 0
    }

    /// Asks to be woken by the next job. Returns false if one has come already.
    pub(crate) fn try_rest(&self) -> bool {
        self.is_resting.store(true, SeqCst);
        !self.was_held.load(SeqCst)
    }

    pub(crate) fn publish(&self, mark: Mark, last_held_us: u64) {
        self.books().add_mark(mark, last_held_us);
        self.marked.notify_all();
    }

    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        // A waiter that has just looked at the flag holds the lock until it sleeps.
        drop(self.books());
        self.marked.notify_all();
    }
}

impl ActivityGuard {
    pub(crate) fn new(gauge: Option<&Arc<Gauge>>) -> Self {
        if let Some(gauge) = gauge {
            gauge.holds.fetch_add(1, SeqCst);
            gauge.touch();
        }
        Self(gauge.cloned())
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        if let Some(gauge) = &self.0 {
            gauge.touch();
            gauge.holds.fetch_sub(1, SeqCst);
        }
    }
}

impl BusyGuard {
    pub(crate) fn new(hold: ActivityGuard) -> Self {
        let since_us = now_us();
        if let Some(gauge) = &hold.0 {
            gauge.books().begin(since_us);
        }
        Self { hold, since_us }
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        if let Some(gauge) = &self.hold.0 {
            gauge.books().end(self.since_us);
        }
    }
}
