//! Asynchronous jobs: accepting them, running them in turn, and taking them up after a restart.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::answers::{Answer, Found, read};
use super::ledger::{Record, Survive, Unfinished};
use super::record::{Ending, Head, Order};
use super::roster::{Place, Turn};
use super::run::{Admission, still_running, store_large_result};
use super::{CANCEL_WAIT, Desk, IdempotencyKey, JobStatus, JobSummary, Shared, cancelled, warn_of};
use crate::data_folder::Purpose;
use crate::jobs::Task;
use crate::nodes::{Accepted, HANDED_OVER, Question};
use crate::tensors::Hold;
use crate::{JobError, Request};

/// A job that was running at this many crashes may be their cause, and is not started again.
const MAX_STARTS: u32 = 10;
/// How often a job looks whether the model, memory or disk space that it waits for is there.
const RETRY_PERIOD: Duration = Duration::from_millis(50);

impl Desk {
    /// Checks a job, which was parsed from `json`, and returns once it is durably queued. With a
    /// key, a repeat gets the first job.
    pub fn enqueue(&self, request: Request, json: &[u8], key: Option<IdempotencyKey>) -> Result<JobSummary, JobError> {
        self.accept(request, json, key, None)
    }

    /// Queues a job that the node `home` accepted.
    pub(crate) fn adopt(
        &self,
        request: Request,
        json: &[u8],
        key: Option<IdempotencyKey>,
        home: &str,
    ) -> Result<(), JobError> {
        let id = request.id.clone();
        let is_queued = self.accept(request, json, key, Some(home))?.id == id;
        if is_queued { Ok(()) } else { Err(JobError::new(ErrorCode::Conflict, "another job here has its key")) }
    }

    fn accept(
        &self,
        mut request: Request,
        json: &[u8],
        key: Option<IdempotencyKey>,
        home: Option<&str>,
    ) -> Result<JobSummary, JobError> {
        if !request.is_stored() {
            let cause = "store is false, but a queued job must be stored until it is fetched";
            return Err(JobError::invalid(format!("{cause}; leave out one of the two")));
        }
        let (desk, store, request_bytes) = (&self.shared, &self.shared.engine.store, json.len() as u64);
        let place = match desk
            .admit(&request, key, || desk.roster.reserve(&request, key, request_bytes, &store.limits))?
        {
            Admission::New(place) => place,
            Admission::Repeat(Found::Unfinished(job)) if !job.is_accepted => return Err(still_running(&job.head.id)),
            Admission::Repeat(found) => return Ok(desk.summary(&found)),
        };
        if let Some(summary) = desk.repeat_elsewhere(&place.head, key.filter(|_| home.is_none()), true)? {
            return read(&summary);
        }
        let (seed, mut needs) = (request.seed, desk.needs(&mut request)?);
        desk.make_room_for_answer(&request.caller, true)?;
        needs.store_if_large();
        let lease = store.lease(&request.caller, &needs)?;
        // Routing makes every check that running would.
        self.route(request)?;

        let _room = store.disk.claim(request_bytes, Purpose::Job)?;
        let request_checksum = Some(desk.spool.put(&place.head.id, json)?);
        let order = Order { seed, request_bytes, request_checksum, needs, home: home.map(String::from) };
        if let Err(error) = desk.ledger.accept(&place.head, &order) {
            warn_of("remove a request", desk.spool.remove(&place.head.id));
            return Err(error);
        }
        let summary = place.head.summary(JobStatus::Queued, None);
        if let Some(nodes) = desk.nodes().filter(|_| home.is_none()) {
            let (caller, operands) = (&place.head.caller, &order.needs.refs);
            if let Err(error) =
                nodes.hold(&desk.engine, &Accepted { summary: &summary, caller, key, seed, json, operands })
            {
                tracing::info!(%error, "no other node can take this job over");
            }
        }
        place.queue(order, lease);
        desk.start_queued();
        Ok(summary)
    }

    /// Stops a job, and returns it as [`Desk::job`] would. One that has ended stays as it is.
    pub fn cancel(&self, caller: &str, id: &str) -> Result<Answer, JobError> {
        let question = Question::Cancel { caller: caller.into(), id: id.into() };
        self.shared.or_elsewhere(self.cancel_own(caller, id), question, |json| Answer::relayed(json, Hold::default()))
    }

    pub(crate) fn cancel_own(&self, caller: &str, id: &str) -> Result<Answer, JobError> {
        let desk = &self.shared;
        if let Found::Unfinished(job) = desk.find_id(caller, id)? {
            desk.ledger.withdraw(&job.head)?;
            desk.roster.withdraw(&job.head);
            desk.start_queued();
            desk.roster.wait_for_end(&job.head, CANCEL_WAIT);
        }
        self.own_job(caller, id)
    }
}

impl Shared {
    pub(super) fn recover(&self) -> Result<(), JobError> {
        let mut queued = Vec::new();
        for Unfinished { record: Record { head, status, .. }, order, starts } in self.ledger.unfinished()? {
            let end = |error| self.ledger.end(&head, &Ending::Failed(error), Survive::PowerCut);
            match order {
                _ if self.has_receipt(&head.id)? => self.ledger.confirm(&head)?,
                Err(damage) => end(damage)?,
                // Its caller has had no answer, and sends it again.
                Ok(None) => self.ledger.forget(&head)?,
                Ok(Some(_)) if status == JobStatus::Cancelled => end(cancelled())?,
                Ok(Some(_)) if starts >= MAX_STARTS => {
                    end(JobError::new(
                        ErrorCode::Internal,
                        format!("the service crashed {starts} times while it ran this job"),
                    ))?;
                }
                Ok(Some(order)) => {
                    if status != JobStatus::Queued {
                        self.ledger.requeue(&head)?;
                    }
                    let lease = self.engine.store.restore_lease(&head.caller, &order.needs)?;
                    queued.push(head.id.clone());
                    self.roster.restore(head, order, lease);
                }
            }
        }
        if !queued.is_empty() {
            tracing::info!(jobs = queued.len(), "taking up the queue of the last process");
        }
        self.spool.keep_only(&queued)
    }

    /// Gives a thread to each job whose turn has come.
    pub(super) fn start_queued(self: &Arc<Self>) {
        let mut runners = self.runners.lock().unwrap();
        runners.retain(|runner| !runner.is_finished());
        while let Some(turn) = self.roster.next_turn(self.engine.store.limits.running_jobs) {
            let desk = Arc::clone(self);
            let run = move || {
                desk.take_turn(turn);
                desk.start_queued();
            };
            match thread::Builder::new().name("queued-job".into()).spawn(run) {
                Ok(runner) => runners.push(runner),
                Err(error) => return tracing::error!(%error, "no thread for a job, so it waits for the next start"),
            }
        }
    }

    fn take_turn(&self, turn: Turn) {
        let (place, head) = (&turn.place, &*turn.place.head);
        let _span = tracing::info_span!("job", job_id = head.id).entered();
        let result = catch_unwind(AssertUnwindSafe(|| self.run_order(place, &turn.order)));
        let bug = || Err(JobError::new(ErrorCode::Internal, "the job hit a bug; the service's log has the details"));
        let ended = match result.unwrap_or_else(|_| bug()) {
            Ok(()) => Ok(()),
            Err(_) if place.is_interrupted() => return,
            Err(error) if error.code == HANDED_OVER => self.ledger.forget(head),
            Err(error) => {
                tracing::info!(code = error.code, "a queued job ended without running");
                self.ledger.end(head, &Ending::Failed(error), Survive::PowerCut)
            }
        };
        warn_of("record a job's end", ended.and_then(|()| self.spool.remove(&head.id)));
        self.nodes().into_iter().for_each(|nodes| nodes.release(&head.id));
    }

    /// The request of an unfinished asynchronous job, checked against its checksum.
    pub(super) fn queued_request(&self, id: &str) -> Result<Vec<u8>, JobError> {
        let order = self.ledger.order(id)?.ok_or_else(|| JobError::new(ErrorCode::NotFound, format!("{id} is not queued")))?;
        self.spool.read(id, &order)
    }

    fn run_order(&self, place: &Place, order: &Order) -> Result<(), JobError> {
        let head: &Head = &place.head;
        self.nodes().map_or(Ok(()), |nodes| nodes.check_owned(&head.id))?;
        let memory_bytes = order.request_bytes + order.needs.memory_bytes();
        let _memory = retry_while("overloaded", place, || self.engine.store.hold_memory(memory_bytes))?;
        let request = self.engine.parse_seeded(&self.queued_request(&head.id)?, order.seed)?;
        let request = order.home.iter().fold(request, |request, home| request.accepted_on(home));
        let mut request =
            request.with_id(head.id.clone()).with_caller(head.caller.clone()).with_cancel(place.cancel.clone());
        let mut needs = match request.task {
            // Its model may still be loading, or on a node that is away.
            Task::Decode(_) => retry_while("unavailable", place, || self.needs(&mut request))?,
            Task::Tensor(_) => self.needs(&mut request)?,
        };
        let form = store_large_result(&mut request, &mut needs);
        // A full disk would otherwise fail the whole queue, one job after another.
        retry_while("unavailable", place, || Ok(self.engine.log().check_writable()?))?;

        self.ledger.add_starts(head, 1)?;
        self.run_kept(place, request, form, true)
            .map(drop)
            .inspect_err(|_| warn_of("note a stop", self.ledger.add_starts(head, -1)))
    }
}

fn retry_while<T>(code: &str, place: &Place, mut attempt: impl FnMut() -> Result<T, JobError>) -> Result<T, JobError> {
    while !place.cancel.is_cancelled() {
        match attempt() {
            Err(error) if error.code == code => thread::sleep(RETRY_PERIOD),
            result => return result,
        }
    }
    Err(cancelled())
}
