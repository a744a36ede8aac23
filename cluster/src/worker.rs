//! The remote worker: runs the work items that other nodes send to this one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use joulemux_engine::{Cancel, Job, TokenSink};
use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_protocol::{ErrorCode, JobError, JobOutcome, JobResponse, Policy, TokenEvent, attempt_entry_id};

use crate::clock::Monitor;
use crate::context::NodeContext;
use crate::machine::LocalJobs;
use crate::message::{Attempt, AttemptResult, KeepAlive, MessageBody, WorkItem, WorkKind, WorkResult};
use crate::network::{Network, RETRY_PERIOD};
use crate::results::Commit;
use crate::transport::{Delivery, ELECTION_TIMEOUT, Recipient};

/// Each has a thread. Beyond this many, work items are declined.
const MAX_RUNNING_ITEMS: usize = 512;
/// How long a work item that may be stale waits for its owner to want it.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// An attempt whose owner has been silent for this long is stopped, unless another node may take the job up.
const OWNER_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a result waits for a broker that is away.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(600);
/// How long attempts that were stopped get to leave their receipts.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// A larger outcome is only announced.
const MAX_SENT_OUTCOME_BYTES: usize = 128 << 10;
/// These would be the same on any node. After any other error the job may go elsewhere.
const FINAL_CODES: [ErrorCode; 5] = [
    ErrorCode::NonFinite,
    ErrorCode::Saturated,
    ErrorCode::ContextLengthExceeded,
    ErrorCode::Invalid,
    ErrorCode::Cancelled,
];

pub(crate) struct RemoteWorker {
    context: Arc<NodeContext>,
    jobs: Arc<dyn LocalJobs>,
    /// By topic.
    running: Monitor<BTreeMap<String, Arc<RunningItem>>>,
    is_stopping: AtomicBool,
}

struct RunningItem {
    topic: String,
    cancel: Cancel,
    is_adoptable: bool,
    state: Monitor<RunningState>,
}

struct RunningState {
    /// The node that last asked after it.
    owner: String,
    heard_at: Instant,
    is_wanted: bool,
    tokens: Vec<TokenEvent>,
}

/// Keeps a work item listed as running until it is dropped.
struct CancelRegistration<'a> {
    worker: &'a RemoteWorker,
    topic: &'a str,
    /// Whether the worker had no room for it.
    is_surplus: bool,
}

impl RemoteWorker {
    pub(crate) fn new(context: &Arc<NodeContext>, jobs: &Arc<dyn LocalJobs>) -> Self {
        Self {
            context: Arc::clone(context),
            jobs: Arc::clone(jobs),
            running: Monitor::new(&context.network.clock, BTreeMap::new()),
            is_stopping: AtomicBool::new(false),
        }
    }

    /// Returns once the item's outcome is committed or no longer wanted. Only then may it be acknowledged.
    pub(crate) fn run(&self, item: WorkItem<'_>, delivery: Delivery) {
        let network = &self.context.network;
        let _span = tracing::info_span!("job", job_id = item.job_id).entered();
        let running = Arc::new(RunningItem::new(network, &item, delivery));
        // If the item is running already, that copy answers for both.
        let Some(registration) = self.register(&running) else { return };
        if delivery == Delivery::PossiblyStale {
            running.tell_owner(network, MessageBody::Probe);
            if !running.state.wait_until(PROBE_TIMEOUT, |state| state.is_wanted) {
                return;
            }
        }
        let report = if registration.is_surplus {
            Err(JobError::new(ErrorCode::Overloaded, format!("its node runs {MAX_RUNNING_ITEMS} jobs for others")))
        } else {
            self.execute(item, &running)
        };
        running.tell_owner(network, report.unwrap_or_else(MessageBody::Declined));
    }

    pub(crate) fn on_keep_alive(&self, from: &str, topic: &str, keep_alive: KeepAlive) {
        let Some(running) = self.running.lock().get(topic).cloned() else { return };
        if keep_alive.is_cancelled {
            running.cancel.cancel();
        }
        let network = &self.context.network;
        running.state.update(|state| {
            state.owner = from.into();
            state.heard_at = network.clock.now();
            state.is_wanted = true;
            let first_index = keep_alive.received_tokens;
            let tokens = state.tokens.get(first_index..).unwrap_or_default().into();
            network.send(Recipient::Node(from), topic, MessageBody::Progress { first_index, tokens });
        });
    }

    pub(crate) fn stop(&self, topic: &str) {
        if let Some(running) = self.running.lock().get(topic) {
            running.cancel.interrupt();
        }
    }

    /// Stops the attempts that nobody will ask for again.
    pub(crate) fn stop_abandoned(&self) {
        let clock = &self.context.network.clock;
        for running in self.running.lock().values() {
            if !running.is_adoptable && clock.elapsed(running.state.lock().heard_at) > OWNER_TIMEOUT {
                running.cancel.interrupt();
            }
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    /// Takes no more work items, and gives those that run `grace` to end. The rest go back to their owners.
    pub(crate) fn drain(&self, grace: Duration) {
        self.is_stopping.store(true, SeqCst);
        if self.running.wait_until(grace, |running| running.is_empty()) {
            return;
        }
        for running in self.running.lock().values() {
            running.cancel.interrupt();
        }
        self.running.wait_until(STOP_TIMEOUT, |running| running.is_empty());
    }

    /// `None` if an item of this topic is running.
    fn register<'a>(&'a self, item: &'a Arc<RunningItem>) -> Option<CancelRegistration<'a>> {
        let mut running = self.running.lock();
        if running.contains_key(&item.topic) {
            return None;
        }
        let is_surplus = running.len() >= MAX_RUNNING_ITEMS;
        running.insert(item.topic.clone(), Arc::clone(item));
        Some(CancelRegistration { worker: self, topic: &item.topic, is_surplus })
    }

    /// Returns the report to the item's owner, or the reason to decline it.
    fn execute(&self, item: WorkItem<'_>, running: &Arc<RunningItem>) -> Result<MessageBody, JobError> {
        let NodeContext { network, machine, results, .. } = &*self.context;
        let WorkItem { job_id, sent_by, caller, request, arithmetic_version, model_sha256, kind, .. } = item;
        if let WorkKind::Attempt { number, .. } = kind
            && machine.has_log_entry(&attempt_entry_id(&job_id, number))?
        {
            return Ok(match results.read(&job_id) {
                Ok(Some(outcome)) => MessageBody::Done(Some(WorkResult::Outcome(outcome))),
                _ => MessageBody::ResultLost,
            });
        }
        if self.is_stopping() {
            return Err(JobError::new(ErrorCode::Unavailable, "its node is stopping"));
        }
        // The node may have been restarted since the owner read its descriptor.
        if arithmetic_version != ARITHMETIC_VERSION {
            return Err(JobError::new(ErrorCode::FabricUnavailable, "its node has another arithmetic version"));
        }
        let mut job = Job {
            id: job_id.clone(),
            caller: caller.clone(),
            request: request.into_owned(),
            cancel: running.cancel.clone(),
            sink: None,
        };
        self.jobs.check_model(&job, model_sha256.as_ref())?;

        match kind {
            WorkKind::CrossCheck { fabric, claimed } => {
                let pinned = Policy { pin: Some(fabric), max_slowdown_percent: 0, ..Policy::default() };
                job.request.policy = pinned.read_on(&network.name);
                let verdict = self.jobs.cross_check(job, &claimed, &sent_by)?;
                Ok(MessageBody::Done(Some(WorkResult::Verdict(verdict))))
            }
            WorkKind::Attempt { number, start, is_streamed, .. } => {
                if is_streamed {
                    job.sink = Some(token_sink(Arc::clone(network), Arc::clone(running)));
                }
                let attempt = Attempt { node: network.name.clone(), number, sent_by: Some(sent_by) };
                let result = self.jobs.run_attempt(job, &attempt, start);
                check_final(&result, &running.cancel)?;
                let tokens = running.state.lock().tokens.clone();
                Ok(self.commit(&job_id, AttemptResult { attempt, caller, result, tokens }, &running.cancel))
            }
        }
    }

    /// Returns the report to the job's owner.
    fn commit(&self, job_id: &str, outcome: AttemptResult, cancel: &Cancel) -> MessageBody {
        let NodeContext { network, results, .. } = &*self.context;
        let finished_at = network.clock.now();
        loop {
            let error = match results.commit(job_id, &outcome) {
                Ok(Commit::Won { size_bytes }) => return report_outcome(Box::new(outcome), size_bytes),
                Ok(Commit::Lost { winner, size_bytes }) => return report_outcome(winner, size_bytes),
                Ok(Commit::TooLate) => return MessageBody::ResultLost,
                Err(error) => error,
            };
            if cancel.is_interrupted() || network.clock.elapsed(finished_at) > COMMIT_TIMEOUT {
                return MessageBody::ResultLost;
            }
            // A broker that has been there all along, and still refuses, is likely to be full.
            if let Some(connection) = network.registry.connection()
                && network.clock.elapsed(connection.since.max(finished_at)) > ELECTION_TIMEOUT
            {
                tracing::warn!(%error, "a result is lost, because the broker does not take it");
                return MessageBody::ResultLost;
            }
            network.clock.sleep(RETRY_PERIOD);
        }
    }
}

impl RunningItem {
    fn new(network: &Network, item: &WorkItem<'_>, delivery: Delivery) -> Self {
        let state = RunningState {
            owner: item.sent_by.clone(),
            heard_at: network.clock.now(),
            is_wanted: delivery == Delivery::Fresh,
            tokens: Vec::new(),
        };
        Self {
            topic: item.topic.clone(),
            cancel: Cancel::default(),
            is_adoptable: matches!(item.kind, WorkKind::Attempt { is_adoptable: true, .. }),
            state: Monitor::new(&network.clock, state),
        }
    }

    fn tell_owner(&self, network: &Network, body: MessageBody) {
        let owner = self.state.lock().owner.clone();
        network.send(Recipient::Node(&owner), &self.topic, body);
    }
}

impl Drop for CancelRegistration<'_> {
    fn drop(&mut self) {
        self.worker.running.update(|running| running.remove(self.topic));
    }
}

/// Sends each token to the job's owner, and keeps it for an owner who has missed it.
fn token_sink(network: Arc<Network>, running: Arc<RunningItem>) -> TokenSink {
    TokenSink::new(move |token| {
        let token = TokenEvent { fabric: format!("{}/{}", network.name, token.fabric).into(), ..token };
        let mut state = running.state.lock();
        let progress = MessageBody::Progress { first_index: state.tokens.len(), tokens: vec![token.clone()] };
        network.send(Recipient::Node(&state.owner), &running.topic, progress);
        state.tokens.push(token);
    })
}

/// Fails, with the reason to decline, unless an attempt's result may stand as its job's.
fn check_final(result: &Result<JobResponse, JobError>, cancel: &Cancel) -> Result<(), JobError> {
    match result {
        Err(error) if !FINAL_CODES.contains(&error.code) => Err(error.clone()),
        Ok(response) if response.status == JobOutcome::Succeeded => Ok(()),
        _ if cancel.is_interrupted() => Err(JobError::new(ErrorCode::Unavailable, "its node stopped the attempt")),
        _ => Ok(()),
    }
}

fn report_outcome(outcome: Box<AttemptResult>, size_bytes: usize) -> MessageBody {
    MessageBody::Done((size_bytes <= MAX_SENT_OUTCOME_BYTES).then_some(WorkResult::Outcome(outcome)))
}
