//! Running one job, and recording how it ended.

use super::answers::{Answer, Found};
use super::ledger::Survive;
use super::record::{Ending, Head};
use super::roster::Place;
use super::{Desk, IdempotencyKey, JobStatus, Shared, stopping, warn_of};
use crate::data_folder::Purpose;
use crate::jobs::Task;
use crate::nodes::Reply;
use crate::tensors::{Hold, Needs, OutputForm};
use crate::{JobError, Request, Response};

pub(super) enum Admission {
    New(Place),
    /// The job that has the request's key.
    Repeat(Found),
}

impl Desk {
    /// Runs a job on this thread. With a key, a repeat gets the first answer, and nothing runs.
    pub fn run(&self, mut request: Request, key: Option<IdempotencyKey>) -> Result<Answer, JobError> {
        let (desk, store) = (&*self.shared, &self.shared.engine.store);
        let place = match desk.admit(&request, key, || desk.roster.attend(&request, key))? {
            Admission::New(place) => place,
            Admission::Repeat(Found::Ended(record)) => return Ok(desk.kept_answer(&record.head, None)?.repeated()),
            Admission::Repeat(Found::Unfinished(job)) => return Err(still_running(&job.head.id)),
        };
        if let Some(json) = desk.repeat_elsewhere(&place.head, key, false)? {
            return Ok(Answer::relayed(json, Hold::default())?.repeated());
        }
        let mut needs = desk.needs(&mut request)?;
        let is_stored = request.is_stored();
        if is_stored && (key.is_some() || place.head.has_transcript()) {
            desk.make_room_for_answer(&request.caller, key.is_some())?;
        }
        // A result that is stored is still spelled out in the answer.
        let memory_bytes = needs.memory_bytes();
        let form = key.and_then(|_| store_large_result(&mut request, &mut needs));
        let _lease = store.lease(&request.caller, &needs)?;
        let memory = store.hold_memory(memory_bytes)?;
        if key.is_none() {
            return Ok(answer_of(desk.run_unkept(&place.head, request)?, memory));
        }
        match desk.run_kept(&place, request, form, false) {
            Ok(_) if is_stored => desk.kept_answer(&place.head, Some(memory)),
            Ok(outcome) => Ok(answer_of(outcome?, memory)),
            Err(error) => {
                warn_of("free an idempotency key", desk.ledger.forget(&place.head));
                Err(error)
            }
        }
    }

    /// Refuses what [`Desk::run`] would on an idle service, and runs nothing. Returns how many such
    /// jobs one request may run at once, which is as many as fit into half of the memory.
    pub fn check(&self, mut request: Request, key: Option<IdempotencyKey>) -> Result<usize, JobError> {
        let desk = &*self.shared;
        let is_repeat = key.map(|key| desk.find_repeat(&request.caller, key)).transpose()?.flatten().is_some();
        let memory_bytes = desk.needs(&mut request)?.memory_bytes();
        if !is_repeat {
            self.route(request)?;
        }
        Ok((desk.engine.store.limits.in_flight_bytes / 2 / memory_bytes.max(1)).max(1) as usize)
    }
}

impl Shared {
    /// Calls `enter`, unless the key names an earlier job.
    pub(super) fn admit(
        &self,
        request: &Request,
        key: Option<IdempotencyKey>,
        enter: impl FnOnce() -> Result<Place, JobError>,
    ) -> Result<Admission, JobError> {
        let Some(key) = key else { return enter().map(Admission::New) };
        let _turn = self.key_turn.lock().unwrap();
        match self.find_repeat(&request.caller, key)? {
            Some(found) => Ok(Admission::Repeat(found)),
            None => enter().map(Admission::New),
        }
    }

    /// The job that has this key. Refuses a key that another request took.
    pub(super) fn find_repeat(&self, caller: &str, key: IdempotencyKey) -> Result<Option<Found>, JobError> {
        let has_key = |head: &Head| head.key.is_some_and(|taken| taken.name == key.name);
        let found = self.find(self.roster.find(caller, has_key), || self.ledger.find_key(caller, &key))?;
        found.map(|found| key.check_repeats(found.head().key).map(|()| found)).transpose()
    }

    /// Answers that nobody was promised give way. If that is not enough, no more are promised.
    pub(super) fn make_room_for_answer(&self, caller: &str, is_kept: bool) -> Result<(), JobError> {
        let limit_bytes = self.engine.store.limits.answer_bytes;
        let used_bytes = self.ledger.trim_answers(caller, limit_bytes)?;
        if is_kept && used_bytes >= limit_bytes {
            let cause = format!("your stored answers take {used_bytes} bytes of {limit_bytes} (--max-answers-mib)");
            let fix = "wait until some expire, or send the job without Idempotency-Key and respond-async";
            return Err(JobError::new(ErrorCode::Overloaded, format!("{cause}; {fix}")));
        }
        if is_kept { self.check_disk() } else { Ok(()) }
    }

    /// An answer's size is not known before its job, so only the reserve is looked at.
    fn check_disk(&self) -> Result<(), JobError> {
        self.engine.store.disk.claim(0, Purpose::Job).map(drop)
    }

    /// The caller is waiting and will not retry, so the record follows the receipt and costs no fsync.
    fn run_unkept(&self, head: &Head, request: Request) -> Result<Reply, JobError> {
        let is_stored = request.is_stored() && (!head.has_transcript() || self.check_disk().is_ok());
        let mut noted = None;
        let result = self.engine.run_anywhere(request, false, &mut |outcome| {
            noted = Some(match outcome {
                Ok(response) if !head.has_transcript() => {
                    Ending::Receipted(status_of(response.status() == "cancelled"))
                }
                outcome => ending_of(outcome, None),
            });
            Ok(())
        });
        if let Ok(Reply::Relayed { json, was_cancelled }) = &result {
            let status = status_of(*was_cancelled);
            let answered = || Ending::Answered { status, json: json.clone(), form: None };
            noted = Some(if head.has_transcript() { answered() } else { Ending::Receipted(status) });
        }
        match noted.map(|ending| stored_part(ending, is_stored)) {
            Some(_) if result.is_err() && !self.has_receipt(&head.id)? => {}
            Some(Ending::Receipted(status)) => self.ledger.end_later(head, status),
            Some(ending) => warn_of("record a job", self.ledger.end(head, &ending, Survive::Crash)),
            None => {}
        }
        result
    }

    /// Returns the job's outcome if it now has a receipt, however it ended. The ledger then has that ending.
    pub(super) fn run_kept(
        &self,
        place: &Place,
        request: Request,
        form: Option<OutputForm>,
        is_queued: bool,
    ) -> Result<Result<Reply, JobError>, JobError> {
        let is_stored = request.is_stored();
        let end = |ending| self.ledger.end(&place.head, &stored_part(ending, is_stored), Survive::PowerCut);
        let outcome = self.engine.run_anywhere(request, is_queued, &mut |outcome| {
            let ending = ending_of(outcome, form);
            if ending.status() == JobStatus::Cancelled && place.is_interrupted() {
                return Err(stopping());
            }
            self.ledger.draft(&place.head, &stored_part(ending, is_stored))
        });
        match &outcome {
            Ok(Reply::Relayed { was_cancelled: true, .. }) if place.is_interrupted() => return Err(stopping()),
            Ok(Reply::Relayed { json, was_cancelled }) => {
                end(Ending::Answered { status: status_of(*was_cancelled), json: json.clone(), form })?;
            }
            Err(error) if !self.has_receipt(&place.head.id)? => {
                // Only a fabric finds an overflow, so the receipt is another node's.
                if error.code != ErrorCode::NonFinite || self.engine.receipt(&place.head.id, None)?.is_none() {
                    return Err(if place.is_interrupted() { stopping() } else { error.clone() });
                }
                end(Ending::Failed(error.clone()))?;
            }
            _ => warn_of("confirm a job's end", self.ledger.confirm(&place.head)),
        }
        Ok(outcome)
    }
}

fn answer_of(reply: Reply, memory: Hold) -> Answer {
    match reply {
        Reply::Own(response) => Answer::of(&response, memory),
        Reply::Relayed { json, .. } => Answer::new(json.into(), memory),
    }
}

/// Even an error may quote a prompt.
fn stored_part(ending: Ending, is_stored: bool) -> Ending {
    if is_stored { ending } else { Ending::Receipted(ending.status()) }
}

/// A kept job's large result goes to the tensor store, under the caller's quota, and is spelled out
/// again when it is fetched. Returns the form for that.
pub(super) fn store_large_result(request: &mut Request, needs: &mut Needs) -> Option<OutputForm> {
    let (Task::Tensor(task), form) = (&mut request.task, needs.store_if_large()?) else { return None };
    task.output = Some(OutputForm::Ref);
    Some(form)
}

pub(super) fn still_running(id: &str) -> JobError {
    let detail = format!("the job {id} has this Idempotency-Key, and is still running; try again shortly");
    JobError::new(ErrorCode::Conflict, detail)
}

fn ending_of(outcome: Result<&Response, &JobError>, form: Option<OutputForm>) -> Ending {
    match outcome {
        Ok(response) => {
            let json = serde_json::to_string(response).expect("a response is plain data");
            Ending::Answered { status: status_of(response.status() == "cancelled"), json, form }
        }
        Err(error) => Ending::Failed(error.clone()),
    }
}

fn status_of(was_cancelled: bool) -> JobStatus {
    if was_cancelled { JobStatus::Cancelled } else { JobStatus::Succeeded }
}
