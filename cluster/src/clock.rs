//! Time and threads. The protocol gets both only from a [`Clock`], so that a simulation can replace them.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use joulemux_util::spawn_named;

/// No mutex may be held while a thread waits through this, because a simulated clock runs one thread at a time.
pub(crate) trait Clock: Send + Sync {
    fn now(&self) -> Instant;

    fn spawn(&self, name: &str, run: Box<dyn FnOnce() + Send>) -> io::Result<()>;

    /// Blocks until the deadline, or until this thread's waker is woken. It may also return for no reason.
    fn park_until(&self, deadline: Instant);

    /// Ends the calling thread's current or next [`park_until`](Self::park_until).
    fn waker(&self) -> Waker;

    fn elapsed(&self, since: Instant) -> Duration {
        self.now() - since
    }

    fn sleep(&self, duration: Duration) {
        let deadline = self.now() + duration;
        while self.now() < deadline {
            self.park_until(deadline);
        }
    }
}

/// The operating system's time and threads.
pub(crate) struct SystemClock;

struct ThreadWaker(Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn spawn(&self, name: &str, run: Box<dyn FnOnce() + Send>) -> io::Result<()> {
        spawn_named(name, run)?;
        Ok(())
    }

    fn park_until(&self, deadline: Instant) {
        thread::park_timeout(deadline - Instant::now());
    }

    fn waker(&self) -> Waker {
        Arc::new(ThreadWaker(thread::current())).into()
    }
}

/// A mutex and its condition variable, on a [`Clock`].
pub(crate) struct Monitor<T> {
    clock: Arc<dyn Clock>,
    state: Mutex<T>,
    waiters: Mutex<Vec<Waker>>,
}

impl<T> Monitor<T> {
    pub(crate) fn new(clock: &Arc<dyn Clock>, state: T) -> Self {
        Self { clock: Arc::clone(clock), state: Mutex::new(state), waiters: Mutex::default() }
    }

    /// For reading, and for changes that no thread waits for.
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.state.lock().unwrap()
    }

    /// Changes the state, and wakes the threads that wait.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        for waiter in self.waiters.lock().unwrap().drain(..) {
            waiter.wake();
        }
        result
    }

    /// Calls `poll` now and after each update, until it returns something or the time is up.
    pub(crate) fn wait_for<R>(&self, timeout: Duration, mut poll: impl FnMut(&mut T) -> Option<R>) -> Option<R> {
        let deadline = self.clock.now() + timeout;
        loop {
            let mut state = self.lock();
            let found = poll(&mut state);
            if found.is_some() || self.clock.now() >= deadline {
                return found;
            }
            // The waker is listed under the state's lock, so that no update passes unnoticed.
            let waker = self.clock.waker();
            self.waiters.lock().unwrap().push(waker.clone());
            drop(state);
            self.clock.park_until(deadline);
            self.waiters.lock().unwrap().retain(|waiter| !waiter.will_wake(&waker));
        }
    }

    /// Returns whether the condition came to hold in time.
    pub(crate) fn wait_until(&self, timeout: Duration, mut condition: impl FnMut(&mut T) -> bool) -> bool {
        self.wait_for(timeout, |state| condition(state).then_some(())).is_some()
    }
}
