//! What ended jobs have left on the broker. A background task removes it, so that no caller waits for that, and a broker
//! that is away gets another try.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::clock::Clock;
use crate::transport::WorkItemId;

/// By then the broker has dropped almost everything by itself.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3600);

pub(crate) enum Leftover {
    /// One whose node fell silent.
    WorkItem(WorkItemId),
    /// A job's row of results. While `has_rivals`, an attempt may still be running somewhere.
    Result {
        caller: String,
        job_id: String,
        has_rivals: bool,
    },
    /// The request and the operands of a queued job.
    Inputs {
        job_id: String,
    },
    Tensor {
        object: String,
    },
}

pub(crate) struct Leftovers {
    clock: Arc<dyn Clock>,
    /// Each with the time at which it is given up.
    pending: Mutex<VecDeque<(Leftover, Instant)>>,
    /// The objects that each of this node's queued jobs needs if it is to be adopted, by the job's id.
    operands: Mutex<BTreeMap<String, Vec<String>>>,
}

impl Leftovers {
    pub(crate) fn new(clock: &Arc<dyn Clock>) -> Self {
        Self { clock: Arc::clone(clock), pending: Mutex::default(), operands: Mutex::default() }
    }

    pub(crate) fn add(&self, leftover: Leftover) {
        self.pending.lock().unwrap().push_back((leftover, self.clock.now() + RETRY_TIMEOUT));
    }

    /// Offers each leftover once, and keeps those that `remove` does not confirm.
    pub(crate) fn remove_each(&self, mut remove: impl FnMut(&Leftover) -> bool) {
        let pending = std::mem::take(&mut *self.pending.lock().unwrap());
        for (leftover, deadline) in pending {
            if !remove(&leftover) && self.clock.now() < deadline {
                self.pending.lock().unwrap().push_back((leftover, deadline));
            }
        }
    }

    /// Keeps these objects on the broker for a job.
    pub(crate) fn pin_operands(&self, job_id: &str, objects: Vec<String>) {
        self.operands.lock().unwrap().insert(job_id.into(), objects);
    }

    /// Returns the objects that were kept for the job.
    pub(crate) fn unpin_operands(&self, job_id: &str) -> Vec<String> {
        self.operands.lock().unwrap().remove(job_id).unwrap_or_default()
    }

    pub(crate) fn is_pinned(&self, object: &str) -> bool {
        self.operands.lock().unwrap().values().flatten().any(|pinned| pinned == object)
    }
}
