//! The calibration that is wanted or under way, and the thread that does it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread::{Thread, park, park_timeout};
use std::time::Duration;

use super::round::{Round, calibrated_devices};
use crate::activity::BackgroundThreads;
use crate::heap;
use crate::machine::Machine;

const RETRY_AFTER: Duration = Duration::from_secs(600);

/// What a round measures.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    /// What is not known, or not known well.
    #[default]
    Missing,
    Everything,
}

#[derive(Default)]
pub(crate) struct CalibrationQueue(Mutex<Requested>);

#[derive(Default)]
struct Requested {
    /// The fabrics that the present round has yet to finish.
    fabrics: BTreeSet<String>,
    /// Of the next round.
    scope: Scope,
    /// Whether the present round began before the last request, and so may miss what that was for.
    is_stale: bool,
    thread: Option<Thread>,
    /// What the last round could not measure.
    faults: Vec<String>,
}

impl CalibrationQueue {
    pub(crate) fn includes(&self, id: &str) -> bool {
        self.0.lock().unwrap().fabrics.contains(id)
    }

    pub(crate) fn faults(&self) -> Vec<String> {
        self.0.lock().unwrap().faults.clone()
    }

    /// Starts the thread, unless it runs, and has it begin a round. `after_timing` is called in each round, once the
    /// times are known.
    pub(crate) fn request(
        self: &Arc<Self>,
        machine: &Arc<Machine>,
        threads: &BackgroundThreads,
        scope: Scope,
        after_timing: impl Fn(&Arc<Machine>) + Send + 'static,
    ) {
        let mut requested = self.0.lock().unwrap();
        requested.scope = requested.scope.max(scope);
        requested.is_stale = true;
        requested.fabrics = calibrated_devices(&machine.devices).iter().map(|device| device.id.clone()).collect();
        if let Some(thread) = &requested.thread {
            thread.unpark();
        } else {
            let queue = Arc::clone(self);
            let machine = Arc::clone(machine);
            requested.thread =
                Some(threads.spawn("calibrate", move || queue.serve(&machine, &|| after_timing(&machine))));
        }
    }

    fn serve(&self, machine: &Machine, after_timing: &dyn Fn()) {
        while !machine.activity.is_stopping() {
            let mut requested = self.0.lock().unwrap();
            let scope = std::mem::take(&mut requested.scope);
            requested.is_stale = false;
            drop(requested);
            let faults = Round::new(machine, scope).run(after_timing);
            for fault in &faults {
                tracing::warn!("{fault}");
            }
            let mut requested = self.0.lock().unwrap();
            if requested.is_stale {
                continue;
            }
            let has_faults = !faults.is_empty();
            requested.fabrics.clear();
            requested.faults = faults;
            drop(requested);
            heap::trim();
            if has_faults && !machine.activity.is_stopping() {
                park_timeout(RETRY_AFTER);
            }
            while !has_faults && !machine.activity.is_stopping() && self.0.lock().unwrap().fabrics.is_empty() {
                park();
            }
        }
    }
}
