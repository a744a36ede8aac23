//! A job in its owner's hands: one attempt after another, here or elsewhere, until it has a result.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_scheduler::{Decision, RoutingContext, absolute_name, split_node};

use super::follow::{Follower, Loss, Relay};
use super::held::{HANDED_OVER, Hold};
use super::leftovers::Leftover;
use super::letter::{Says, pack};
use super::network::ELECTION;
use super::order::{Order, Outcome, Wishes};
use super::settlement::{Ending, Try};
use super::{Attempt, Brief, Demand, Nodes};
use crate::jobs::{BeforeReceipt, Run, Task};
use crate::{Engine, JobError, Request, Response};

/// How often a job looks whether a node that it waits for is back.
const RETRY_PERIOD: Duration = Duration::from_millis(250);
/// How long a caller who is waiting is kept for that.
const PATIENCE: Duration = Duration::from_secs(30);
/// After the broker has refused an order, the job runs on this node or waits for this long.
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);
/// A job that has been lost this often may be what kills the nodes.
const MAX_LOSSES: usize = 5;

/// A job's answer, which has its receipt.
pub(crate) enum Reply {
    Own(Box<Response>),
    /// Another node's response, as that node wrote it.
    Relayed {
        json: String,
        was_cancelled: bool,
    },
}

struct Errand<'a> {
    engine: &'a Engine,
    nodes: &'a Nodes,
    brief: Brief,
    wishes: Wishes,
    relay: Relay,
    is_queued: bool,
    hold: Option<Hold>,
    tries: Vec<Try>,
    /// The nodes that have let the job down, with when and how.
    setbacks: BTreeMap<String, (Instant, JobError)>,
    first_setback: Option<Instant>,
    /// The last order that the broker refused.
    refusal: Option<(Instant, JobError)>,
    losses: Vec<Instant>,
    /// Whether the broker may have, or yet get, a result of this job.
    may_have_committed: bool,
}

impl Engine {
    /// Runs a job on the best fabric of any node. `before_receipt` is called only for an attempt on this one.
    pub(crate) fn run_anywhere(
        &self,
        mut request: Request,
        is_queued: bool,
        before_receipt: BeforeReceipt<'_>,
    ) -> Result<Reply, JobError> {
        let Some((nodes, brief)) = self.fleet.nodes.as_ref().zip(request.brief.clone()) else {
            return Ok(Reply::Own(Box::new(Run::new(self, request)?.finish(before_receipt)?)));
        };
        let hold = if is_queued { nodes.take_hold(&request.id)? } else { None };
        let (mut wishes, mut relay) = (Wishes { is_held: hold.is_some(), ..Wishes::default() }, Relay::default());
        match &mut request.task {
            Task::Tensor(task) => wishes.output = task.output,
            Task::Decode(task) => {
                relay = Relay::to(task.listener.take());
                task.listener = relay.listener();
                (wishes.is_heard, wishes.max_tokens) = (task.listener.is_some(), Some(task.max_tokens));
                wishes.schedule = task.schedule.iter().map(|name| absolute_name(&nodes.name, name)).collect();
            }
        }
        let (id, caller) = (request.id.clone(), request.caller.clone());
        let (tries, setbacks) = (hold.iter().flat_map(Hold::last_try).collect(), BTreeMap::new());
        let mut errand = Errand {
            engine: self,
            nodes,
            brief,
            wishes,
            relay,
            is_queued,
            hold,
            tries,
            setbacks,
            first_setback: None,
            refusal: None,
            losses: Vec::new(),
            may_have_committed: is_queued,
        };
        let run = Run::new(self, request)?;
        let cancel = run.dispatch.cancel.clone();
        let reply = errand.run(run, before_receipt);
        let goes_on =
            reply.as_ref().is_err_and(|error| error.code == HANDED_OVER || (is_queued && cancel.is_interrupted()));
        if !goes_on {
            for lost in errand.tries.iter().filter(|attempt| attempt.ending == Ending::Lost) {
                nodes.tell(Some(&lost.node), &topic(&id, lost.number), Says::Stop, &[]);
            }
            self.log_settlement(&id, &caller, &errand.tries);
            if errand.may_have_committed {
                let has_rivals = errand.tries.iter().any(|attempt| attempt.ending == Ending::Lost);
                nodes.leftovers.add(Leftover::Result { caller, id, has_rivals });
            }
        }
        reply
    }
}

fn topic(job_id: &str, number: u32) -> String {
    format!("{job_id}/{number}")
}

impl Errand<'_> {
    fn run(&mut self, run: Run<'_>, before_receipt: BeforeReceipt<'_>) -> Result<Reply, JobError> {
        let (id, demand) = (run.dispatch.id.clone(), run.demand());
        // What an earlier owner began may still be running.
        let mut is_resumed = self.tries.last().is_some_and(|last| last.sent_by.is_some());
        loop {
            if let Some(Ok(Some(outcome))) = (self.is_queued || !self.tries.is_empty()).then(|| self.nodes.result(&id))
            {
                return self.accept(Outcome::unpack(outcome)?);
            }
            let order = if std::mem::take(&mut is_resumed) {
                None
            } else if run.dispatch.cancel.is_cancelled() {
                return self.run_here(run, None, before_receipt);
            } else {
                let Some(decision) = self.place(&run, &demand)? else {
                    std::thread::sleep(RETRY_PERIOD);
                    continue;
                };
                if split_node(&decision.fabric).0.is_none() {
                    return self.run_here(run, Some(decision), before_receipt);
                }
                Some(self.order(&run, &demand, decision)?)
            };
            let last = self.tries.last().expect("an order is for a try");
            let (node, topic, cancel) = (&last.node, &topic(&id, last.number), &run.dispatch.cancel);
            let follower =
                Follower { node, topic, job_id: Some(&id), cancel, is_queued: self.is_queued, relay: &self.relay };
            match self.nodes.follow(&follower, order) {
                Ok(outcome) => return self.accept(Outcome::unpack(outcome)?),
                Err(loss) => self.note_loss(loss)?,
            }
        }
    }

    /// `None` if the job should wait for a node.
    fn place(&mut self, run: &Run<'_>, demand: &Demand) -> Result<Option<Decision>, JobError> {
        let peers = &self.nodes.peers;
        let may_return = || !peers.is_settled() || (self.is_queued && peers.may_return_for(&run.dispatch.policy));
        // Asked before the offers and after, since a node may come or go in between.
        let was_awaited = may_return();
        let refusal = self.refusal.as_ref().filter(|(at, _)| at.elapsed() < REFUSAL_PAUSE);
        let avoid =
            |node: &str| self.setbacks.get(node).or(refusal).map(|(_, error)| format!("it failed this job: {error}"));
        let abroad = self.nodes.offers(&self.engine.fleet.host.draw(), demand, self.brief.json.len() as u64, avoid);
        let situation = match self.tries.is_empty() {
            true => run.first_situation()?,
            false => run.dispatch.later_situation(&RoutingContext::default(), true),
        };
        let error = match run.choose(abroad, situation) {
            Err(error) if error.code == ErrorCode::FabricUnavailable => error,
            chosen => return chosen.map(Some),
        };
        // No other fabric may run it, so a node that is heard from again gets another chance.
        let is_passing = |code| code == "unavailable" || (self.is_queued && code == "overloaded");
        let (before, peers) = (self.setbacks.len(), self.nodes.peers.all());
        let latest = self.setbacks.values().chain(&self.refusal).max_by_key(|(at, _)| *at).cloned();
        let may_wait = self.is_queued || self.first_setback.is_some_and(|at| at.elapsed() < PATIENCE);
        if may_wait && latest.as_ref().is_none_or(|(_, cause)| is_passing(cause.code)) {
            let is_back = |node: &String, at: Instant| peers.get(node).is_some_and(|peer| peer.heard > at);
            self.setbacks.retain(|node, (at, cause)| !(is_passing(cause.code) && is_back(node, *at)));
            let is_awaited = |(node, (_, cause)): (&String, &(_, JobError))| {
                is_passing(cause.code) && peers.get(node).is_some_and(|peer| peer.is_live())
            };
            let has_hope = refusal.is_some() || self.setbacks.len() < before || self.setbacks.iter().any(is_awaited);
            drop(peers);
            if has_hope || was_awaited || may_return() {
                return Ok(None);
            }
        }
        Err(latest.map_or(error.clone(), |(_, cause)| JobError { detail: error.detail, ..cause }))
    }

    /// Notes the next attempt. One that may still be running on that very node is taken up again.
    fn begin(&mut self, node: &str, fabric: &str) -> Result<Attempt, JobError> {
        let sent_by = (node != self.nodes.name).then(|| self.nodes.name.clone());
        let node_started_us = self.nodes.peers.started_us(node);
        let is_same_process =
            |last: &Try| last.node == node && node_started_us.is_some() && last.node_started_us == node_started_us;
        let again = self.tries.pop_if(|last| is_same_process(last) && last.ending != Ending::Spent);
        let number = again.map_or(self.tries.last().map_or(1, |last| last.number + 1), |again| again.number);
        let attempt = Attempt { node: node.into(), number, sent_by };
        self.tries.push(Try { node_started_us, ..Try::new(&attempt, fabric) });
        if let Some(hold) = &mut self.hold {
            self.nodes.note_try(hold, self.tries.last().cloned())?;
        }
        Ok(attempt)
    }

    fn order(&mut self, run: &Run<'_>, demand: &Demand, decision: Decision) -> Result<Vec<u8>, JobError> {
        let (Some(node), fabric) = split_node(&decision.fabric) else { unreachable!("the fabric is remote") };
        let (failures, expected_us) = (self.failures(), decision.prediction().map_or(0, |won| won.duration_us));
        let attempt = self.begin(node, &decision.fabric)?;
        self.may_have_committed = true;
        if demand.model().is_none() {
            self.nodes.peers.change(node, |peer| *peer.sent_us.entry(fabric.into()).or_default() += expected_us);
        }
        let order = Order {
            id: run.dispatch.id.clone(),
            topic: topic(&run.dispatch.id, attempt.number),
            caller: run.identity.caller.clone(),
            seed: self.brief.seed,
            arithmetic_version: ARITHMETIC_VERSION,
            model_sha256: demand.model().map(|model| model.sha256.clone()),
            policy: run.dispatch.policy.read_on(node),
            wishes: self.wishes.clone(),
            // A schedule is priced by the node that runs it.
            decision: self.wishes.schedule.is_empty().then(|| decision.clone().made_on(&self.nodes.name)),
            check: None,
            attempt,
            failures,
        };
        Ok(pack(&order, &self.brief.json))
    }

    fn failures(&self) -> Vec<(String, String)> {
        self.tries.iter().map(|attempt| (attempt.fabric.clone(), attempt.ending.cause().into())).collect()
    }

    fn note_loss(&mut self, loss: Loss) -> Result<(), JobError> {
        let (now, is_unsent) = (Instant::now(), matches!(loss, Loss::Unsent(_)));
        let (ending, error) = match loss {
            Loss::Interrupted => return Err(JobError::new(ErrorCode::Cancelled, "this node is stopping")),
            Loss::Declined(error) => (Ending::Declined, error),
            Loss::Silent(cause) | Loss::Unsent(cause) => (Ending::Lost, JobError::new(ErrorCode::Unavailable, cause)),
            Loss::Spent => (Ending::Spent, JobError::new(ErrorCode::Unavailable, "its node lost the result")),
        };
        let last = self.tries.last_mut().expect("only a try is lost");
        tracing::warn!(node = last.node, attempt = last.number, code = error.code, "an attempt gave no result");
        last.ending = ending;
        let is_same_fault = is_unsent && self.losses.last().is_some_and(|at| at.elapsed() < ELECTION);
        if ending != Ending::Declined && !is_same_fault && self.nodes.peers.is_settled() {
            self.losses.push(now);
        }
        if self.losses.len() == MAX_LOSSES {
            return Err(JobError::new(ErrorCode::Unavailable, format!("{MAX_LOSSES} attempts at the job were lost: {error}")));
        }
        if is_unsent {
            self.refusal = Some((now, error));
        } else {
            self.setbacks.insert(last.node.clone(), (now, error));
        }
        self.first_setback.get_or_insert(now);
        Ok(())
    }

    fn run_here(
        &mut self,
        mut run: Run<'_>,
        decision: Option<Decision>,
        before_receipt: BeforeReceipt<'_>,
    ) -> Result<Reply, JobError> {
        let (id, caller, cancel) = (run.dispatch.id.clone(), run.identity.caller.clone(), run.dispatch.cancel.clone());
        let (has_rivals, failures) = (self.hold.is_some() || !self.tries.is_empty(), self.failures());
        let fabric = decision.as_ref().map_or("*", |decision| &decision.fabric);
        let attempt = self.begin(&self.nodes.name, &format!("{}/{fabric}", self.nodes.name))?;
        run.dispatch.take_up(attempt.clone(), decision, failures);
        let result = run.finish(before_receipt);
        // Without the broker this result stands. What the service's stopping cut short is no result.
        if has_rivals && !cancel.is_interrupted() {
            let own = Outcome::of(&attempt, &caller, result.as_ref());
            let winner =
                self.nodes.commit(self.engine, &id, &own).ok().flatten().and_then(|won| Outcome::unpack(won).ok());
            self.nodes.forget_output(&own);
            if let Some(winner) = winner.filter(|winner| winner.attempt != attempt) {
                self.tries.last_mut().expect("it was just begun").ending = Ending::Beaten;
                return self.accept(winner);
            }
        }
        self.tries.last_mut().expect("it was just begun").ending = Ending::Chosen;
        result.map(|response| Reply::Own(Box::new(response)))
    }

    fn accept(&mut self, outcome: Outcome) -> Result<Reply, JobError> {
        let fetch = |name| self.nodes.fetch_tensor(self.engine, &outcome.caller, name, true);
        if let Some(Err(error)) = outcome.stored.map(fetch) {
            tracing::warn!(%error, "a result stays on the node that made it until it is asked for");
        }
        self.nodes.forget_output(&outcome);
        let Outcome { attempt, error, was_cancelled, pieces, response, .. } = outcome;
        let place = (&attempt.node, attempt.number, attempt.sent_by.is_some());
        match self.tries.iter_mut().find(|made| (&made.node, made.number, made.sent_by.is_some()) == place) {
            Some(made) => (made.ending, made.sent_by) = (Ending::Chosen, attempt.sent_by),
            None => {
                self.tries.push(Try { ending: Ending::Chosen, ..Try::new(&attempt, &format!("{}/*", attempt.node)) })
            }
        }
        error.map_or(Ok(()), Err)?;
        self.relay.pass(0, pieces);
        let json = String::from_utf8(response).map_err(|_| JobError::new(ErrorCode::Internal, "a node's answer is not text"))?;
        Ok(Reply::Relayed { json, was_cancelled })
    }
}
