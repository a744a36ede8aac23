//! A job in its owner's hands: one attempt after another, here or elsewhere, until it has a result.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use joulemux_engine::{Cancel, Job, JobCost, TokenSink};
use joulemux_jobs::{ExecuteError, JobMode, SignedJob};
use joulemux_protocol::{AttemptEnding, Decision, ErrorCode, JobError, JobRequest, JobResponse, Policy, Task};
use joulemux_scheduler::{Offer, split_node};

use crate::attempts::{AttemptHistory, attempt_topic};
use crate::context::NodeContext;
use crate::follow::{Follower, Loss, TokenRelay};
use crate::leftovers::Leftover;
use crate::machine::TensorRole;
use crate::message::{Attempt, AttemptResult, AttemptStart, MessageBody, WorkKind, WorkResult, mismatched};
use crate::offers::remote_offers;
use crate::ownership::{HandedOver, Ownership};
use crate::results::Commit;
use crate::transport::{ELECTION_TIMEOUT, Recipient};

/// How often a job looks whether a node that it waits for is back.
const NODE_POLL_PERIOD: Duration = Duration::from_millis(250);
/// How long a caller who is waiting is kept for that.
const SYNCHRONOUS_WAIT_TIMEOUT: Duration = Duration::from_secs(30);
/// After the broker has refused a work item, the job runs on this node or waits for this long.
const REFUSAL_BACKOFF: Duration = Duration::from_secs(1);
/// A job that has been lost this often may be what kills the nodes.
const MAX_LOSSES: usize = 5;

#[derive(Clone, Copy)]
pub(crate) enum RoutingRound {
    First,
    AfterFailure,
}

/// Routes one job among this machine's fabrics and the offers of others.
pub(crate) type Router<'a> = &'a dyn Fn(&[Offer], RoutingRound) -> Result<Decision, JobError>;

/// How far a coordinator gets by itself.
pub(crate) enum Coordinated<'a> {
    /// An attempt that has been committed gave this.
    Answered(Box<JobResponse>),
    /// The job is to run on this machine.
    RunHere(Box<LocalAttempt<'a>>, AttemptStart),
}

/// Tries a job on other nodes until it has a result, or until this machine is its best place.
pub(crate) fn coordinate<'a>(
    context: &'a NodeContext,
    job: &Job,
    mode: JobMode,
    cost: &JobCost,
    router: Router<'_>,
) -> Result<Coordinated<'a>, ExecuteError> {
    let mut coordinator = Coordinator::new(context, job, mode)?;
    // What an earlier owner began may still be running.
    let mut must_resume = coordinator.history.last().is_some_and(|last| last.sent_by.is_some());
    loop {
        if let Some(outcome) = coordinator.read_committed() {
            return Ok(Coordinated::Answered(coordinator.accept(*outcome)?));
        }
        let followed = if must_resume {
            must_resume = false;
            coordinator.follow_last(|follower| follower.resume())
        } else if job.cancel.is_cancelled() {
            return coordinator.run_here(&job.request, None);
        } else {
            let Some(decision) = coordinator.place(&job.request, cost, router)? else {
                context.network.clock.sleep(NODE_POLL_PERIOD);
                continue;
            };
            if split_node(&decision.fabric).0.is_none() {
                return coordinator.run_here(&job.request, Some(decision));
            }
            let kind = coordinator.begin_remote(job, cost, decision)?;
            coordinator.follow_last(|follower| follower.send_and_wait(job, cost, kind))
        };
        match followed {
            Ok(WorkResult::Outcome(outcome)) => return Ok(Coordinated::Answered(coordinator.accept(*outcome)?)),
            Ok(WorkResult::Verdict(_)) => return Err(mismatched().into()),
            Err(loss) => coordinator.record_loss(loss)?,
        }
    }
}

/// Settles the job when it is dropped, unless the job goes on elsewhere or after a restart.
struct Coordinator<'a> {
    context: &'a NodeContext,
    job_id: String,
    caller: String,
    cancel: Cancel,
    mode: JobMode,
    relay: TokenRelay,
    ownership: Option<Ownership>,
    history: AttemptHistory,
    setbacks: Setbacks,
    /// Whether the broker may have, or yet get, a result of this job.
    may_have_committed: bool,
    progress: AttemptProgress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AttemptProgress {
    Unanswered,
    Answered,
    HandedOver,
}

/// What has gone wrong for a job so far.
#[derive(Default)]
struct Setbacks {
    first_at: Option<Instant>,
    by_node: BTreeMap<String, Setback>,
    /// The last work item that the broker refused.
    refusal: Option<Setback>,
    /// When attempts were lost.
    losses: Vec<Instant>,
}

#[derive(Clone)]
struct Setback {
    at: Instant,
    error: JobError,
}

impl Setbacks {
    fn recent_refusal(&self, now: Instant) -> Option<&Setback> {
        self.refusal.as_ref().filter(|refusal| now - refusal.at < REFUSAL_BACKOFF)
    }

    fn latest(&self) -> Option<&Setback> {
        self.by_node.values().chain(&self.refusal).max_by_key(|setback| setback.at)
    }
}

impl Setback {
    /// Whether the same node may do better later, within the time that such a job can wait.
    fn is_transient(&self, mode: JobMode) -> bool {
        self.error.code == ErrorCode::Unavailable
            || (mode == JobMode::Queued && self.error.code == ErrorCode::Overloaded)
    }
}

impl<'a> Coordinator<'a> {
    fn new(context: &'a NodeContext, job: &Job, mode: JobMode) -> Result<Self, HandedOver> {
        let ownership = match mode {
            JobMode::Queued => context.ownership.acquire(&job.id)?,
            JobMode::Synchronous => None,
        };
        Ok(Self {
            context,
            job_id: job.id.clone(),
            caller: job.caller.clone(),
            cancel: job.cancel.clone(),
            mode,
            relay: TokenRelay::new(job.sink.clone()),
            history: AttemptHistory::new(ownership.as_ref().and_then(|record| record.last_attempt.clone())),
            ownership,
            setbacks: Setbacks::default(),
            may_have_committed: mode == JobMode::Queued,
            progress: AttemptProgress::Unanswered,
        })
    }

    fn read_committed(&self) -> Option<Box<AttemptResult>> {
        if !self.may_have_committed {
            return None;
        }
        self.context.results.read(&self.job_id).ok()?
    }

    /// `None` if the job should wait for a node.
    fn place(
        &mut self,
        request: &JobRequest,
        cost: &JobCost,
        router: Router<'_>,
    ) -> Result<Option<Decision>, JobError> {
        let NodeContext { network, machine, .. } = self.context;
        // Asked before the offers and after, since a node may come or go in between.
        let node_was_expected = self.expects_node(&request.policy);
        let refusal = self.setbacks.recent_refusal(network.clock.now());
        let offers = remote_offers(network, &machine.host_power(), request, cost, |node| {
            let setback = self.setbacks.by_node.get(node).or(refusal)?;
            Some(format!("it failed this job: {}", setback.error))
        });
        let is_backing_off = refusal.is_some();
        let round = if self.history.is_empty() { RoutingRound::First } else { RoutingRound::AfterFailure };
        let error = match router(&offers, round) {
            Err(error) if error.code == ErrorCode::FabricUnavailable => error,
            decided => return decided.map(Some),
        };

        let latest = self.setbacks.latest().cloned();
        if self.may_wait() && latest.as_ref().is_none_or(|setback| setback.is_transient(self.mode)) {
            let may_retry_node = self.forgive_nodes();
            if may_retry_node || is_backing_off || node_was_expected || self.expects_node(&request.policy) {
                return Ok(None);
            }
        }
        Err(match latest {
            Some(setback) => JobError::new(setback.error.code, error.detail),
            None => error,
        })
    }

    fn may_wait(&self) -> bool {
        let clock = &self.context.network.clock;
        self.mode == JobMode::Queued
            || self.setbacks.first_at.is_some_and(|at| clock.elapsed(at) < SYNCHRONOUS_WAIT_TIMEOUT)
    }

    /// Whether a node that cannot take the job now may yet do so.
    fn expects_node(&self, policy: &Policy) -> bool {
        let registry = &self.context.network.registry;
        !registry.is_settled() || (self.mode == JobMode::Queued && registry.may_return_for(policy))
    }

    /// Gives another chance to each node that has been heard from since its transient setback. Returns whether there
    /// was such a node, or may be at its next heartbeat.
    fn forgive_nodes(&mut self) -> bool {
        let network = &self.context.network;
        let peers = network.registry.peers();
        let mut has_candidate = false;
        self.setbacks.by_node.retain(|node, setback| {
            let Some(peer) = peers.get(node).filter(|_| setback.is_transient(self.mode)) else { return true };
            let is_back = peer.heard_at > setback.at;
            has_candidate |= is_back || peer.is_live(network.clock.now());
            !is_back
        });
        has_candidate
    }

    fn begin(&mut self, node: &str, fabric: String) -> Result<Attempt, HandedOver> {
        let network = &self.context.network;
        let sent_by = (node != network.name).then(|| network.name.clone());
        let begun = self.history.begin(node, network.registry.started_us(node), sent_by.clone(), fabric);
        if let Some(record) = &mut self.ownership
            && self.context.ownership.record_attempt(record, begun).is_err()
        {
            self.progress = AttemptProgress::HandedOver;
            return Err(HandedOver);
        }
        Ok(Attempt { node: node.into(), number: begun.attempt, sent_by })
    }

    fn begin_remote(&mut self, job: &Job, cost: &JobCost, decision: Decision) -> Result<WorkKind, HandedOver> {
        let network = &self.context.network;
        let (Some(node), fabric) = split_node(&decision.fabric) else { unreachable!("the fabric is remote") };
        let failures = self.history.failures();
        let attempt = self.begin(node, decision.fabric.clone())?;
        self.may_have_committed = true;
        if let JobCost::Tensor { .. } = cost {
            let expected_us = decision.prediction().map_or(0, |prediction| prediction.duration_us);
            network.registry.update_peer(node, |peer| *peer.sent_us.entry(fabric.into()).or_default() += expected_us);
        }
        Ok(WorkKind::Attempt {
            number: attempt.number,
            start: AttemptStart { decision: binding_decision(&job.request, decision.made_on(&network.name)), failures },
            is_streamed: job.sink.is_some(),
            is_adoptable: self.ownership.is_some(),
        })
    }

    fn follow_last(&self, follow: impl FnOnce(&Follower<'_>) -> Result<WorkResult, Loss>) -> Result<WorkResult, Loss> {
        let attempt = self.history.last().expect("an attempt has begun");
        follow(&Follower {
            context: self.context,
            node: &attempt.node,
            topic: &attempt_topic(&self.job_id, attempt.attempt),
            result_key: Some(&self.job_id),
            cancel: &self.cancel,
            mode: self.mode,
            relay: &self.relay,
        })
    }

    /// Fails if the job should not be tried again.
    fn record_loss(&mut self, loss: Loss) -> Result<(), JobError> {
        let network = &self.context.network;
        let now = network.clock.now();
        let is_unsent = matches!(loss, Loss::Unsent(_));
        let (ending, error) = match loss {
            Loss::Interrupted => return Err(JobError::new(ErrorCode::Cancelled, "this node is stopping")),
            Loss::Declined(error) => (AttemptEnding::Declined, error),
            Loss::Silent(cause) | Loss::Unsent(cause) => {
                (AttemptEnding::Lost, JobError::new(ErrorCode::Unavailable, cause))
            }
            Loss::ResultLost => {
                (AttemptEnding::ResultLost, JobError::new(ErrorCode::Unavailable, "its node lost the result"))
            }
        };
        self.history.end_last(ending);
        let attempt = self.history.last().expect("an attempt has begun");
        tracing::warn!(
            node = attempt.node,
            attempt = attempt.attempt,
            code = error.code.to_string(),
            "an attempt gave no result"
        );

        let setbacks = &mut self.setbacks;
        let is_same_election = is_unsent && setbacks.losses.last().is_some_and(|&at| now - at < ELECTION_TIMEOUT);
        if ending != AttemptEnding::Declined && !is_same_election && network.registry.is_settled() {
            setbacks.losses.push(now);
        }
        if setbacks.losses.len() == MAX_LOSSES {
            let detail = format!("{MAX_LOSSES} attempts at the job were lost: {error}");
            return Err(JobError::new(ErrorCode::Unavailable, detail));
        }
        setbacks.first_at.get_or_insert(now);
        if is_unsent {
            setbacks.refusal = Some(Setback { at: now, error });
        } else {
            setbacks.by_node.insert(attempt.node.clone(), Setback { at: now, error });
        }
        Ok(())
    }

    fn run_here(mut self, request: &JobRequest, decision: Option<Decision>) -> Result<Coordinated<'a>, ExecuteError> {
        let name = &self.context.network.name;
        let rivals = match &self.ownership {
            _ if !self.history.is_empty() => Rivals::Known,
            Some(record) if record.was_adopted => Rivals::Known,
            Some(_) => Rivals::Possible,
            None => Rivals::None,
        };
        let failures = self.history.failures();
        let fabric = decision.as_ref().map_or("*", |decision| &decision.fabric);
        let attempt = self.begin(name, format!("{name}/{fabric}"))?;
        // It stands unless a rival is found to have been first.
        self.history.end_last(AttemptEnding::Chosen);
        let start =
            AttemptStart { decision: decision.and_then(|decision| binding_decision(request, decision)), failures };
        Ok(Coordinated::RunHere(Box::new(LocalAttempt { coordinator: self, attempt, rivals }), start))
    }

    /// Makes a committed outcome the job's answer.
    fn accept(&mut self, outcome: AttemptResult) -> Result<Box<JobResponse>, JobError> {
        if let Some(name) = outcome.stored_output()
            && let Err(error) = self.context.transfers.fetch_tensor(&outcome.caller, name, TensorRole::Result)
        {
            tracing::warn!(%error, "a result stays on the node that made it until it is asked for");
        }
        self.context.results.discard_output(&outcome);
        self.history.choose(outcome.attempt);
        let response = outcome.result?;
        self.relay.pass(0, outcome.tokens);
        self.progress = AttemptProgress::Answered;
        Ok(Box::new(response))
    }

    fn settle(&self) {
        let NodeContext { network, machine, leftovers, .. } = self.context;
        for lost in self.history.lost() {
            network.send(Recipient::Node(&lost.node), &attempt_topic(&self.job_id, lost.attempt), MessageBody::Stop);
        }
        if let Some(attempts) = self.history.settlement()
            && let Err(error) = machine.log_settlement(&self.job_id, &self.caller, attempts)
        {
            tracing::warn!(%error, "cannot log which attempt gave a job's result");
        }
        if self.may_have_committed {
            let has_rivals = self.history.has_unchosen();
            leftovers.add(Leftover::Result { caller: self.caller.clone(), job_id: self.job_id.clone(), has_rivals });
        }
    }
}

impl Drop for Coordinator<'_> {
    fn drop(&mut self) {
        let goes_on = match self.progress {
            AttemptProgress::Unanswered => self.mode == JobMode::Queued && self.cancel.is_interrupted(),
            AttemptProgress::Answered => false,
            AttemptProgress::HandedOver => true,
        };
        if !goes_on {
            self.settle();
        }
    }
}

/// A schedule is priced by the node that runs it, so its first decision is not passed on.
fn binding_decision(request: &JobRequest, decision: Decision) -> Option<Box<Decision>> {
    match &request.task {
        Task::Decode(task) if !task.schedule.is_empty() => None,
        _ => Some(Box::new(decision)),
    }
}

/// An attempt on the job's own node.
pub(crate) struct LocalAttempt<'a> {
    coordinator: Coordinator<'a>,
    pub(crate) attempt: Attempt,
    rivals: Rivals,
}

/// Who else may have a result of the job.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rivals {
    None,
    /// A node that adopts it, should this one fall silent.
    Possible,
    /// An earlier attempt, or an earlier owner.
    Known,
}

impl LocalAttempt<'_> {
    /// Leaves out the tokens that earlier attempts have streamed.
    pub(crate) fn sink(&self) -> Option<TokenSink> {
        self.coordinator.relay.local_sink()
    }

    /// Offers the attempt's signed result as the job's, and returns the one that stands.
    pub(crate) fn commit(self, result: Result<JobResponse, JobError>) -> Result<SignedJob, JobError> {
        let Self { mut coordinator, attempt, rivals } = self;
        let NodeContext { network, results, .. } = coordinator.context;
        let own = AttemptResult { attempt, caller: coordinator.caller.clone(), result, tokens: Vec::new() };
        // What the service's stopping cut short is no result.
        if rivals != Rivals::None && !coordinator.cancel.is_interrupted() {
            let commit = || results.commit(&coordinator.job_id, &own);
            let committed = if rivals == Rivals::Known { network.retry_through_election(commit) } else { commit() };
            results.discard_output(&own);
            // Without the broker this result stands.
            if let Ok(Commit::Lost { winner, .. }) = committed
                && winner.attempt != own.attempt
            {
                coordinator.history.end_last(AttemptEnding::Superseded);
                return Ok(SignedJob::Elsewhere(*coordinator.accept(*winner)?));
            }
        }
        let response = own.result?;
        coordinator.progress = AttemptProgress::Answered;
        Ok(SignedJob::Here(response))
    }
}
