//! Stopping a job from another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

const WANTED: u8 = 0;
const INTERRUPTED: u8 = 1;
const WITHDRAWN: u8 = 2;

/// Asks a job to stop. A job that has begun stops within a step, and still leaves a receipt.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicU8>);

impl Cancel {
    /// Does nothing to a job that has ended.
    pub fn cancel(&self) {
        self.0.store(WITHDRAWN, SeqCst);
    }

    /// Whether the job has been asked to stop.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(SeqCst) != WANTED
    }

    /// Stops a job that its caller still wants, as when the service stops.
    pub(crate) fn interrupt(&self) {
        self.0.fetch_max(INTERRUPTED, SeqCst);
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.0.load(SeqCst) == INTERRUPTED
    }
}
