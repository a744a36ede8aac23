//! The unfinished jobs, and whose turn it is.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::record::{Head, Order, now_us};
use super::{IdempotencyKey, JobStatus, stopping};
use crate::tensors::Lease;
use crate::{Cancel, JobError, Limits, Request};

/// How many jobs are unfinished.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Asynchronous jobs that wait for their turn.
    pub queued: usize,
    /// The rest, synchronous jobs included.
    pub running: usize,
}

#[derive(Clone)]
pub(super) struct Roster(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    /// By `created_us`.
    jobs: BTreeMap<i64, Job>,
    last_created_us: i64,
    is_closed: bool,
}

struct Job {
    head: Arc<Head>,
    cancel: Cancel,
    /// Whether it has only its ending to write, so that it waits for no lane.
    is_withdrawn: bool,
    phase: Phase,
}

enum Phase {
    /// Runs on its caller's thread.
    Attended,
    /// Has a place in the queue, and is being checked and made durable.
    Arriving {
        request_bytes: u64,
    },
    Queued(Order, Lease),
    /// Runs on a thread of the desk.
    Started,
}

/// An unfinished job, as others see it.
pub(super) struct Sighting {
    pub(super) head: Arc<Head>,
    pub(super) status: JobStatus,
    /// Whether it is an asynchronous job that is durable.
    pub(super) is_accepted: bool,
}

/// A job's place on the roster, which it leaves when this is dropped.
pub(super) struct Place {
    roster: Roster,
    pub(super) head: Arc<Head>,
    pub(super) cancel: Cancel,
    stays: bool,
}

/// A queued job whose turn has come.
pub(super) struct Turn {
    pub(super) order: Order,
    /// Declared before the place, so that the operands of a job that is seen to have ended are free.
    pub(super) _lease: Lease,
    pub(super) place: Place,
}

impl Roster {
    pub(super) fn new(last_created_us: i64) -> Self {
        Self(Arc::new((Mutex::new(State { last_created_us, ..State::default() }), Condvar::new())))
    }

    /// Enters a job that runs on its caller's thread.
    pub(super) fn attend(&self, request: &Request, key: Option<IdempotencyKey>) -> Result<Place, JobError> {
        self.enter(self.lock(), request, key, Phase::Attended)
    }

    /// Holds a place in the caller's queue, if there is room.
    pub(super) fn reserve(
        &self,
        request: &Request,
        key: Option<IdempotencyKey>,
        request_bytes: u64,
        limits: &Limits,
    ) -> Result<Place, JobError> {
        let state = self.lock();
        let own = state.jobs.values().filter(|job| job.head.caller == request.caller);
        let (jobs, bytes) =
            own.filter_map(Job::waiting_bytes).fold((0, 0), |(jobs, sum), bytes| (jobs + 1, sum + bytes));
        let Limits { queued_jobs, queued_bytes, .. } = *limits;
        if request_bytes > queued_bytes {
            let cause =
                format!("the request has {request_bytes} bytes, and a queue holds {queued_bytes} (--max-queued-mib)");
            return Err(JobError::new(ErrorCode::TooLarge, format!("{cause}; upload its tensors, and name them by ref")));
        }
        if jobs >= queued_jobs || bytes + request_bytes > queued_bytes {
            let cause = format!("your queue is full, with {jobs} jobs of {bytes} bytes");
            let limit = format!("it holds {queued_jobs} (--max-queued-jobs) of {queued_bytes} (--max-queued-mib)");
            return Err(JobError::new(ErrorCode::Overloaded, format!("{cause}; {limit}, so try again shortly")));
        }
        self.enter(state, request, key, Phase::Arriving { request_bytes })
    }

    fn enter(
        &self,
        mut state: MutexGuard<'_, State>,
        request: &Request,
        key: Option<IdempotencyKey>,
        phase: Phase,
    ) -> Result<Place, JobError> {
        if state.is_closed {
            return Err(stopping());
        }
        state.last_created_us = now_us().max(state.last_created_us + 1);
        let head = Arc::new(Head::new(request, key, state.last_created_us));
        let job = Job { head, cancel: request.cancel_handle(), is_withdrawn: false, phase };
        let place = self.place_of(&job);
        state.jobs.insert(job.head.created_us, job);
        Ok(place)
    }

    /// Queues a job that an earlier process accepted.
    pub(super) fn restore(&self, head: Head, order: Order, lease: Lease) {
        let (head, phase) = (Arc::new(head), Phase::Queued(order, lease));
        self.lock().jobs.insert(head.created_us, Job { head, cancel: Cancel::default(), is_withdrawn: false, phase });
    }

    /// Starts the oldest job whose lane has room. Each caller has a lane for each operation, so that
    /// neither another caller's jobs nor long generations keep short ones waiting.
    pub(super) fn next_turn(&self, jobs_per_lane: u64) -> Option<Turn> {
        let mut state = self.lock();
        let mut started = HashMap::<_, u64>::new();
        for job in state.jobs.values().filter(|job| matches!(job.phase, Phase::Started)) {
            *started.entry(job.lane()).or_default() += 1;
        }
        let has_room = |job: &Job| started.get(&job.lane()).is_none_or(|&count| count < jobs_per_lane);
        let mut queued = state.jobs.values().filter(|job| matches!(job.phase, Phase::Queued(..)));
        let created_us = queued.find(|job| !state.is_closed && (job.is_withdrawn || has_room(job)))?.head.created_us;
        let job = state.jobs.get_mut(&created_us)?;
        let Phase::Queued(order, lease) = std::mem::replace(&mut job.phase, Phase::Started) else { return None };
        Some(Turn { order, _lease: lease, place: self.place_of(job) })
    }

    pub(super) fn find(&self, caller: &str, is_wanted: impl Fn(&Head) -> bool) -> Option<Sighting> {
        self.lock().jobs.values().find(|job| job.head.caller == caller && is_wanted(&job.head)).map(Job::sighting)
    }

    /// The caller's jobs, but for those that may yet be refused a place in the queue.
    pub(super) fn list(&self, caller: &str) -> Vec<Sighting> {
        let is_listed = |job: &&Job| job.head.caller == caller && !matches!(job.phase, Phase::Arriving { .. });
        self.lock().jobs.values().filter(is_listed).map(Job::sighting).collect()
    }

    pub(super) fn load(&self) -> Load {
        let state = self.lock();
        let queued = state.jobs.values().filter_map(Job::waiting_bytes).count();
        Load { queued, running: state.jobs.len() - queued }
    }

    pub(super) fn withdraw(&self, head: &Head) {
        if let Some(job) = self.lock().jobs.get_mut(&head.created_us) {
            job.is_withdrawn = true;
            job.cancel.cancel();
        }
    }

    pub(super) fn hurry(&self, head: &Head) {
        self.lock().jobs.get_mut(&head.created_us).into_iter().for_each(|job| job.is_withdrawn = true);
    }

    /// No job enters or starts from now on.
    pub(super) fn close(&self) {
        self.lock().is_closed = true;
    }

    pub(super) fn interrupt(&self) {
        self.lock().jobs.values().for_each(|job| job.cancel.interrupt());
    }

    /// Returns whether only queued jobs are left.
    pub(super) fn wait_until_idle(&self, patience: Duration) -> bool {
        self.wait(patience, |state| state.jobs.values().all(|job| matches!(job.phase, Phase::Queued(..))))
    }

    pub(super) fn wait_for_end(&self, head: &Head, patience: Duration) {
        self.wait(patience, |state| !state.jobs.contains_key(&head.created_us));
    }

    fn wait(&self, patience: Duration, is_done: impl Fn(&State) -> bool) -> bool {
        let waited = self.0.1.wait_timeout_while(self.lock(), patience, |state| !is_done(state));
        is_done(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    fn place_of(&self, job: &Job) -> Place {
        Place { roster: self.clone(), head: Arc::clone(&job.head), cancel: job.cancel.clone(), stays: false }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Job {
    fn lane(&self) -> (&str, &str) {
        (&self.head.caller, &self.head.op)
    }

    /// The size of its request, if it has a place in the queue.
    fn waiting_bytes(&self) -> Option<u64> {
        match self.phase {
            Phase::Arriving { request_bytes } | Phase::Queued(Order { request_bytes, .. }, _) => Some(request_bytes),
            Phase::Attended | Phase::Started => None,
        }
    }

    fn sighting(&self) -> Sighting {
        let status = if self.waiting_bytes().is_some() { JobStatus::Queued } else { JobStatus::Running };
        let is_accepted = matches!(self.phase, Phase::Queued(..) | Phase::Started);
        Sighting { head: Arc::clone(&self.head), status, is_accepted }
    }
}

impl Place {
    /// Leaves the job on the roster, to wait for its turn.
    pub(super) fn queue(mut self, order: Order, lease: Lease) {
        if let Some(job) = self.roster.lock().jobs.get_mut(&self.head.created_us) {
            job.phase = Phase::Queued(order, lease);
        }
        self.stays = true;
    }

    /// Whether the job was cancelled by the service's stopping, and not by its caller.
    pub(super) fn is_interrupted(&self) -> bool {
        self.cancel.is_interrupted()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if !self.stays {
            self.roster.lock().jobs.remove(&self.head.created_us);
        }
        self.roster.0.1.notify_all();
    }
}
