//! Whether the machine is idle, and the threads that run until the engine stops.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{JoinHandle, Thread};

use joulemux_meter::{ActivityGuard, Domain};
use joulemux_util::spawn_named;

/// Counts the work that calibration gives way to.
pub(crate) struct ActivityTracker {
    host: Arc<Domain>,
    begun: AtomicU64,
    ended: AtomicU64,
    is_stopping: AtomicBool,
}

/// While one of these lives, the machine is not idle.
pub struct Activity {
    tracker: Arc<ActivityTracker>,
    _host: Option<ActivityGuard>,
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.tracker.ended.fetch_add(1, SeqCst);
    }
}

impl ActivityTracker {
    pub(crate) fn new(host: Arc<Domain>) -> Arc<Self> {
        Arc::new(Self { host, begun: AtomicU64::new(0), ended: AtomicU64::new(0), is_stopping: AtomicBool::new(false) })
    }

    /// Calibration gives way while this lives, and the host's power is not taken for idle power.
    pub(crate) fn begin(self: &Arc<Self>) -> Activity {
        self.begun.fetch_add(1, SeqCst);
        Activity { tracker: Arc::clone(self), _host: Some(self.host.hold()) }
    }

    /// Calibration gives way while this lives, so that the machine is truly idle.
    pub(crate) fn pause_calibration(self: &Arc<Self>) -> Activity {
        self.begun.fetch_add(1, SeqCst);
        Activity { tracker: Arc::clone(self), _host: None }
    }

    /// While the machine is idle, a number that changes as soon as it no longer is.
    pub(crate) fn idle_epoch(&self) -> Option<u64> {
        let ended = self.ended.load(SeqCst);
        (ended == self.begun.load(SeqCst) && !self.is_stopping()).then_some(ended)
    }

    pub(crate) fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }
}

/// Threads that end by themselves once the engine is stopping.
#[derive(Default)]
pub(crate) struct BackgroundThreads(Mutex<Vec<JoinHandle<()>>>);

impl BackgroundThreads {
    pub(crate) fn spawn(&self, name: &str, run: impl FnOnce() + Send + 'static) -> Thread {
        let mut handles = self.0.lock().unwrap();
        let handle = spawn_named(name, run).expect("the system has room for one more thread");
        let thread = handle.thread().clone();
        handles.push(handle);
        thread
    }

    /// Wakes each thread, and waits for it.
    pub(crate) fn join(&self) {
        let handles = std::mem::take(&mut *self.0.lock().unwrap());
        for handle in handles {
            handle.thread().unpark();
            // A panic was printed when it happened.
            _ = handle.join();
        }
    }
}
