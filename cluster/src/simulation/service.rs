//! A job service without an engine. It calls the protocol in the order that the real one does, and keeps on its disk
//! what the real one keeps.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use joulemux_engine::{Cancel, ClaimedResult, Job, TokenSink};
use joulemux_jobs::{ExecuteError, IdempotencyKey, JobMode, QueuedJob, still_running};
use joulemux_protocol::{
    CrossCheckVerdict, Decision, DecodeOutput, Energy, ErrorCode, FinishReason, JobError, JobOutcome, JobOutput,
    JobRequest, JobResponse, JobState, JobStatus, JobSummary, Method, Objective, Op, Timing, TokenEvent,
    attempt_entry_id,
};
use joulemux_scheduler::{Offer, Prediction, Reason, RoutingContext, route};

use super::clock::{Process, Scheduler};
use super::history::{FinishedAttempt, History};
use super::machine::{COST, FABRIC, SimulatedMachine, StoredJob};
use crate::clock::Monitor;
use crate::context::NodeContext;
use crate::coordinator::{Coordinated, coordinate};
use crate::idempotency::claim_key;
use crate::lookup::ask_elsewhere;
use crate::machine::{LocalJobs, Orphan};
use crate::message::{Attempt, AttemptStart, Question, Reply};
use crate::names::localize_request;
use crate::offers::remote_offers;

const CALLER: &str = "caller";
/// Of every job.
pub(super) const TOKEN_COUNT: u32 = 2;

/// One process on a machine.
pub(super) struct SimulatedService {
    this: Weak<Self>,
    pub(super) process: Arc<Process>,
    scheduler: Arc<Scheduler>,
    machine: Arc<SimulatedMachine>,
    context: Arc<NodeContext>,
    history: Arc<Mutex<History>>,
    /// By id.
    active: Monitor<BTreeMap<String, ActiveJob>>,
}

struct ActiveJob {
    key: Option<IdempotencyKey>,
    cancel: Cancel,
    /// Whether it is queued and on the disk.
    is_accepted: bool,
    skips_queue: bool,
}

impl SimulatedService {
    /// Takes up the queue of the machine's last process.
    pub(super) fn open(
        process: &Arc<Process>,
        scheduler: &Arc<Scheduler>,
        machine: &Arc<SimulatedMachine>,
        context: &Arc<NodeContext>,
        history: &Arc<Mutex<History>>,
    ) -> Arc<Self> {
        let service = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            process: Arc::clone(process),
            scheduler: Arc::clone(scheduler),
            machine: Arc::clone(machine),
            context: Arc::clone(context),
            history: Arc::clone(history),
            active: Monitor::new(&context.network.clock, BTreeMap::new()),
        });
        for (id, stored) in &machine.disk().jobs {
            if stored.ending.is_none() {
                service.activate(id, stored.key);
                service.start_queued(id);
            }
        }
        service
    }

    /// Returns a synchronous job's response, or a queued one's summary.
    pub(super) fn submit(
        &self,
        id: &str,
        json: &[u8],
        key: Option<IdempotencyKey>,
        mode: JobMode,
        sink: Option<TokenSink>,
    ) -> Result<JobState, JobError> {
        if let Some(first) = key.and_then(|key| self.find_by_key(key)) {
            return self.repeat(&first, mode);
        }
        self.activate(id, key);
        let stored = StoredJob { key, mode, json: json.into(), accepted_by: self.machine.name.into(), ending: None };
        let state = self.accept(id, stored, sink);
        self.active.update(|active| active.retain(|active_id, job| active_id != id || job.is_accepted));
        state
    }

    /// As `GET /v1/jobs/{id}`.
    pub(super) fn poll(&self, id: &str) -> Result<JobState, JobError> {
        self.own_state(id).or_else(|not_found| {
            ask_elsewhere(&self.context, Question::Job { caller: CALLER.into(), id: id.into() }, &not_found)?.into_job()
        })
    }

    /// Cuts every job short, as at the end of a drain.
    pub(super) fn interrupt(&self) {
        for job in self.active.lock().values() {
            job.cancel.interrupt();
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.active.lock().is_empty()
    }

    fn accept(&self, id: &str, stored: StoredJob, sink: Option<TokenSink>) -> Result<JobState, JobError> {
        let summary = summary(id, JobStatus::Queued);
        if let Some(key) = stored.key
            && let Some(first) = claim_key(&self.context, CALLER, key, &summary, stored.mode)?
        {
            return Ok(first);
        }
        if stored.mode == JobMode::Synchronous {
            return match self.run(id, stored, sink) {
                Ok(response) => Ok(JobState::Response(Box::new(response))),
                Err(ExecuteError::Job(error)) => Err(error),
                Err(ExecuteError::HandedOver) => unreachable!("a synchronous job is never handed over"),
            };
        }
        self.check_routable(&self.read_request(&stored.json, self.machine.name))?;
        self.machine.disk().jobs.insert(id.into(), stored.clone());
        let queued = QueuedJob {
            summary: &summary,
            caller: CALLER,
            key: stored.key,
            json: &stored.json,
            seed: 0,
            operands: &[],
        };
        // Without its record, the job waits for its own node.
        let _ = self.context.ownership.register(queued);
        self.start_queued(id);
        Ok(JobState::Summary(summary))
    }

    fn activate(&self, id: &str, key: Option<IdempotencyKey>) {
        let job = ActiveJob { key, cancel: Cancel::default(), is_accepted: false, skips_queue: false };
        self.active.lock().insert(id.into(), job);
    }

    fn start_queued(&self, id: &str) {
        self.active.lock().get_mut(id).unwrap().is_accepted = true;
        let service = self.this.upgrade().unwrap();
        let id = id.to_owned();
        self.process.run_after(Duration::ZERO, move || service.run_queued(&id));
    }

    fn run_queued(&self, id: &str) {
        let wait_ms = if self.scheduler.chance(30) { 0..10_000 } else { 0..10 };
        self.active.wait_until(self.scheduler.random_duration(wait_ms), |active| active[id].skips_queue);
        let cancel = self.active.lock()[id].cancel.clone();
        let stored = self.machine.disk().jobs[id].clone();
        if cancel.is_interrupted() {
            return;
        }
        match self.run(id, stored, None) {
            Ok(_) => {}
            Err(_) if cancel.is_interrupted() => return,
            Err(ExecuteError::HandedOver) => {
                self.machine.disk().jobs.remove(id);
                self.history().handovers += 1;
            }
            Err(ExecuteError::Job(error)) => self.machine.disk().jobs.get_mut(id).unwrap().ending = Some(Err(error)),
        }
        self.context.ownership.release(id);
        self.active.lock().remove(id);
    }

    /// Runs a job of this node's own, and stores its answer.
    fn run(&self, id: &str, stored: StoredJob, sink: Option<TokenSink>) -> Result<JobResponse, ExecuteError> {
        let request = self.read_request(&stored.json, &stored.accepted_by);
        let cancel = self.active.lock()[id].cancel.clone();
        let job = Job { id: id.into(), caller: CALLER.into(), request, cancel, sink };
        let registry = &self.context.network.registry;
        registry.wait_for_first_join();
        let connected_since = registry.connection().map(|connection| connection.since);

        let router = |offers: &[Offer], _| self.route(&job.request, offers);
        let response = match coordinate(&self.context, &job, stored.mode, &COST, &router)? {
            Coordinated::Answered(response) => *response,
            Coordinated::RunHere(local, start) => {
                let response = self.compute(&job, &local.attempt, &start, local.sink())?;
                let execution = History::execution_of(&response);
                // The answer is durable before its receipt, and stands if the process dies here.
                self.store_answer(id, &stored, &response);
                let signed = local.commit(Ok(response));
                let is_connected = connected_since.is_some()
                    && connected_since == registry.connection().map(|connection| connection.since);
                self.history().executions[execution].was_cut_off = !is_connected;
                signed?.into_response()
            }
        };
        self.store_answer(id, &stored, &response);
        Ok(response)
    }

    fn store_answer(&self, id: &str, stored: &StoredJob, response: &JobResponse) {
        self.machine.disk().jobs.insert(id.into(), StoredJob { ending: Some(Ok(response.clone())), ..stored.clone() });
    }

    fn read_request(&self, json: &[u8], accepted_by: &str) -> JobRequest {
        let mut request = JobRequest::parse(json, 0).unwrap();
        request.policy.node = Some(accepted_by.into());
        localize_request(&mut request, self.machine.name);
        request
    }

    /// This machine is the best place for about a third of the decisions.
    fn route(&self, request: &JobRequest, offers: &[Offer]) -> Result<Decision, JobError> {
        let energy_uj = if self.scheduler.chance(35) { 1 } else { 1_000_000 };
        let own = Offer::priced(FABRIC, Prediction::new(energy_uj, 1000, Method::Estimated).into(), 0);
        let offers = [own].into_iter().chain(offers.iter().cloned()).collect();
        Ok(route(offers, &request.policy, RoutingContext::default())?)
    }

    fn check_routable(&self, request: &JobRequest) -> Result<(), JobError> {
        let host_power = self.context.machine.host_power();
        self.route(request, &remote_offers(&self.context.network, &host_power, request, &COST, |_| None))?;
        Ok(())
    }

    /// Takes its time, and gives a response that tells this execution from every other.
    fn compute(
        &self,
        job: &Job,
        attempt: &Attempt,
        start: &AttemptStart,
        sink: Option<TokenSink>,
    ) -> Result<JobResponse, JobError> {
        let step_ms = if self.scheduler.chance(40) { 0..2500 } else { 0..20 };
        for token in 0..TOKEN_COUNT {
            self.context.network.clock.sleep(self.scheduler.random_duration(step_ms.clone()));
            if job.cancel.is_cancelled() {
                return Err(JobError::new(ErrorCode::Cancelled, "the job was cancelled"));
            }
            if let Some(sink) = &sink {
                sink.send(TokenEvent { token, text: String::new(), fabric: FABRIC.into(), logprob: None });
            }
        }
        let execution = self.history().record_execution(FinishedAttempt {
            job_id: job.id.clone(),
            attempt: attempt.clone(),
            is_first: start.failures.is_empty(),
            was_cut_off: attempt.sent_by.is_none(),
        });
        Ok(response(&job.id, attempt, execution))
    }

    fn own_state(&self, id: &str) -> Result<JobState, JobError> {
        if self.active.lock().contains_key(id) {
            return Ok(JobState::Summary(summary(id, JobStatus::Running)));
        }
        match self.machine.disk().jobs.get(id).map(|stored| &stored.ending) {
            Some(Some(Ok(response))) => Ok(JobState::Response(Box::new(response.clone()))),
            Some(Some(Err(_))) => Ok(JobState::Summary(summary(id, JobStatus::Failed))),
            Some(None) => Ok(JobState::Summary(summary(id, JobStatus::Queued))),
            None => Err(JobError::new(ErrorCode::NotFound, "there is no such job")),
        }
    }

    /// The id of the job that has this key, or is asking for it.
    fn find_by_key(&self, key: IdempotencyKey) -> Option<String> {
        let active = self.active.lock().iter().find(|(_, job)| job.key == Some(key)).map(|(id, _)| id.clone());
        active
            .or_else(|| self.machine.disk().jobs.iter().find(|(_, job)| job.key == Some(key)).map(|(id, _)| id.clone()))
    }

    fn is_unaccepted(&self, id: &str) -> bool {
        self.active.lock().get(id).is_some_and(|job| !job.is_accepted)
    }

    /// What a request gets whose key this job has.
    fn repeat(&self, id: &str, mode: JobMode) -> Result<JobState, JobError> {
        let state = self.own_state(id)?;
        match (mode, state.status()) {
            _ if self.is_unaccepted(id) => Err(still_running(id)),
            (JobMode::Queued, status) => Ok(JobState::Summary(summary(id, status))),
            (JobMode::Synchronous, JobStatus::Succeeded) => Ok(state),
            (JobMode::Synchronous, JobStatus::Failed) => Err(JobError::new(ErrorCode::Unavailable, "the job failed")),
            (JobMode::Synchronous, _) => Err(still_running(id)),
        }
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }
}

impl LocalJobs for SimulatedService {
    fn reply(&self, _from: &str, question: Question) -> Result<Reply, JobError> {
        match question {
            Question::Job { id, .. } => self.own_state(&id).map(Reply::Job),
            Question::Repeat { key, mode, claimed_by, .. } => match self.find_by_key(key) {
                Some(id) if !self.is_unaccepted(&id) || claimed_by.as_ref() == Some(&id) => {
                    self.repeat(&id, mode).map(Reply::Job)
                }
                _ => Err(JobError::new(ErrorCode::NotFound, "no job here has this key")),
            },
            _ => unreachable!("no simulated node asks this"),
        }
    }

    fn check_model(&self, _job: &Job, _sha256: Option<&BTreeMap<String, Option<String>>>) -> Result<(), JobError> {
        Ok(())
    }

    fn run_attempt(&self, job: Job, attempt: &Attempt, start: AttemptStart) -> Result<JobResponse, JobError> {
        if self.scheduler.chance(5) {
            return Err(JobError::new(ErrorCode::Overloaded, "its node has no memory left"));
        }
        let result = self.compute(&job, attempt, &start, job.sink.clone());
        let is_new = self.machine.disk().log.insert(attempt_entry_id(&job.id, attempt.number));
        assert!(is_new, "{attempt:?} of the job {} has two receipts in one log", job.id);
        result
    }

    fn cross_check(&self, _job: Job, _claimed: &ClaimedResult, _sent_by: &str) -> Result<CrossCheckVerdict, JobError> {
        unreachable!("no simulated job is cross-checked")
    }

    fn has_ended(&self, _caller: &str, id: &str) -> Option<bool> {
        self.own_state(id).ok().map(|state| state.status().is_final())
    }

    fn start_now(&self, _caller: &str, id: &str) {
        self.active.update(|active| {
            if let Some(job) = active.get_mut(id) {
                job.skips_queue = true;
            }
        });
    }

    fn queued_request(&self, id: &str) -> Result<Vec<u8>, JobError> {
        let json = self.machine.disk().jobs.get(id).map(|stored| stored.json.clone());
        json.ok_or_else(|| JobError::new(ErrorCode::NotFound, "it is not queued"))
    }

    fn check_adoptable(&self, orphan: &Orphan<'_>) -> Result<(), JobError> {
        self.check_routable(&self.read_request(orphan.json, orphan.accepted_by))
    }

    fn adopt(&self, orphan: &Orphan<'_>) -> Result<(), JobError> {
        if orphan.key.and_then(|key| self.find_by_key(key)).is_some() {
            return Err(JobError::new(ErrorCode::Conflict, "another job here has its key"));
        }
        let stored = StoredJob {
            key: orphan.key,
            mode: JobMode::Queued,
            json: orphan.json.into(),
            accepted_by: orphan.accepted_by.into(),
            ending: None,
        };
        self.machine.disk().jobs.insert(orphan.id.into(), stored);
        self.activate(orphan.id, orphan.key);
        self.start_queued(orphan.id);
        self.history().adoptions += 1;
        Ok(())
    }
}

fn summary(id: &str, status: JobStatus) -> JobSummary {
    JobSummary { id: id.into(), op: Op::Decode, status, created_at: String::new(), expires_at: None }
}

/// Its `seed` is the number of its execution.
fn response(id: &str, attempt: &Attempt, execution: usize) -> JobResponse {
    JobResponse {
        id: id.into(),
        status: JobOutcome::Succeeded,
        node: Some(attempt.node.clone()),
        attempt: Some(attempt.number),
        sent_by: attempt.sent_by.clone(),
        fabric: FABRIC.into(),
        route: Decision {
            fabric: FABRIC.into(),
            threads: 1,
            objective: Objective::Energy,
            reason: Reason::Cheapest,
            instead_of_uj: None,
            context: RoutingContext::default(),
            candidates: Vec::new(),
        },
        energy: Energy {
            method: Method::Estimated,
            above_idle_uj: 1,
            total_uj: 1,
            uncertainty_uj: 1,
            parts: Vec::new(),
        },
        timing: Timing { queue_us: 0, run_us: 0, prefill_us: None },
        cross_check: None,
        warnings: Vec::new(),
        output: JobOutput::Decode(DecodeOutput {
            text: String::new(),
            tokens: Vec::new(),
            finish_reason: FinishReason::Length,
            digest: String::new(),
            logprobs: Vec::new(),
        }),
        steps: None,
        reroutes: None,
        cached_tokens: None,
        seed: Some(execution.to_string()),
        salt: None,
        transcript: None,
        receipt: None,
    }
}
