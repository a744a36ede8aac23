//! Running an attempt for another node.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use joulemux_kernels::ARITHMETIC_VERSION;

use super::card::ModelCard;
use super::letter::{Says, unpack};
use super::network::ELECTION;
use super::order::{Order, Outcome};
use super::{Node, Nodes};
use crate::jobs::{Run, Task};
use crate::{Cancel, JobError, TokenEvent, Request};

/// Each has a thread. Beyond this many, orders are declined.
const MAX_GUESTS: usize = 512;
/// How long an order that may be stale waits for its owner to want it.
const KNOCK_PATIENCE: Duration = Duration::from_secs(3);
/// An attempt whose owner has been silent for this long is stopped, unless another node may take the job up.
const OWNER_PATIENCE: Duration = Duration::from_secs(60);
/// How long a result waits for the broker.
const COMMIT_PATIENCE: Duration = Duration::from_secs(600);
const COMMIT_PERIOD: Duration = Duration::from_millis(250);
const MAX_LETTER_BYTES: usize = 128 << 10;
/// These would be the same on any node. After any other error the job may go elsewhere.
const FINAL_CODES: [&str; 4] = ["non_finite", "context_length_exceeded", "invalid", "cancelled"];

struct Guest {
    cancel: Cancel,
    is_held: bool,
    state: Mutex<State>,
    nudged: Condvar,
}

struct State {
    /// The node that last asked after it.
    owner: String,
    heard: Instant,
    is_wanted: bool,
    pieces: Vec<TokenEvent>,
}

/// The attempts that run here for other nodes, by topic.
#[derive(Default)]
pub(super) struct Guests {
    running: Mutex<HashMap<String, Arc<Guest>>>,
    left: Condvar,
    is_closed: AtomicBool,
}

/// A guest's place, which it leaves when this is dropped.
struct Stay<'a>(&'a Guests, &'a str);

impl Drop for Stay<'_> {
    fn drop(&mut self) {
        self.0.running.lock().unwrap().remove(self.1);
        self.0.left.notify_all();
    }
}

impl Guests {
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    /// Returns whether none is left.
    pub(super) fn wait_until_idle(&self, patience: Duration) -> bool {
        let waited = self.left.wait_timeout_while(self.running.lock().unwrap(), patience, |all| !all.is_empty());
        waited.unwrap().0.is_empty()
    }

    pub(super) fn stop(&self, is_stopped: impl Fn(&str) -> bool) {
        let running = self.running.lock().unwrap();
        running.iter().filter(|(topic, _)| is_stopped(topic)).for_each(|(_, guest)| guest.cancel.interrupt());
    }

    pub(super) fn stop_the_forgotten(&self) {
        let is_forgotten =
            |guest: &&Arc<Guest>| !guest.is_held && guest.state.lock().unwrap().heard.elapsed() > OWNER_PATIENCE;
        self.running.lock().unwrap().values().filter(is_forgotten).for_each(|guest| guest.cancel.interrupt());
    }
}

impl Nodes {
    pub(super) fn hear_nudge(&self, from: &str, topic: &str, heard: usize, is_cancelled: bool) {
        let Some(guest) = self.guests.running.lock().unwrap().get(topic).cloned() else { return };
        if is_cancelled {
            guest.cancel.cancel();
        }
        let mut state = guest.state.lock().unwrap();
        (state.owner, state.heard, state.is_wanted) = (from.into(), Instant::now(), true);
        let pieces = state.pieces.get(heard..).unwrap_or_default().into();
        self.tell(Some(from), topic, Says::Progress { first: heard, pieces }, &[]);
        guest.nudged.notify_all();
    }
}

impl Node {
    /// Runs an order, and returns once its outcome is committed or no longer wanted. Only then may the order
    /// be acknowledged. One that has been delivered before, or has waited for this node, is not `is_fresh`.
    pub fn host(&self, order: Vec<u8>, is_fresh: bool) {
        let (order, json) = match unpack::<Order>(order) {
            Ok(parts) => parts,
            Err(error) => return tracing::warn!(%error, "dropped an order"),
        };
        let (nodes, topic, _span) =
            (self.nodes(), &order.topic, tracing::info_span!("job", job_id = order.id).entered());
        let owner = order.attempt.sent_by.clone().unwrap_or_default();
        let state = Mutex::new(State { owner, heard: Instant::now(), is_wanted: is_fresh, pieces: Vec::new() });
        let guest =
            Arc::new(Guest { cancel: Cancel::default(), is_held: order.wishes.is_held, state, nudged: Condvar::new() });
        let reply = |says, body: &[u8]| nodes.tell(Some(&guest.state.lock().unwrap().owner), topic, says, body);

        let mut running = nodes.guests.running.lock().unwrap();
        let is_full = running.len() >= MAX_GUESTS;
        // The first copy of the order answers for both.
        let Entry::Vacant(place) = running.entry(topic.clone()) else { return };
        place.insert(Arc::clone(&guest));
        drop(running);
        let _stay = Stay(&nodes.guests, topic);

        if !is_fresh {
            reply(Says::Knock, &[]);
            let waited =
                guest.nudged.wait_timeout_while(guest.state.lock().unwrap(), KNOCK_PATIENCE, |now| !now.is_wanted);
            if waited.unwrap().1.timed_out() {
                return;
            }
        }
        let ending = match is_full {
            true => Err(JobError::new(ErrorCode::Overloaded, format!("its node runs {MAX_GUESTS} jobs for others"))),
            false => self.carry_out(&order, &json, &guest),
        };
        match ending {
            Ok(Some(outcome)) if outcome.len() > MAX_LETTER_BYTES => reply(Says::Done, &[]),
            Ok(Some(outcome)) => reply(Says::Done, &outcome),
            Ok(None) => reply(Says::Spent, &[]),
            Err(error) => reply(Says::Declined(error), &[]),
        }
    }

    /// Returns the job's outcome, or `None` if this attempt has run and there is none.
    fn carry_out(&self, order: &Order, json: &[u8], guest: &Arc<Guest>) -> Result<Option<Vec<u8>>, JobError> {
        let (nodes, engine) = (self.nodes(), self.desk.engine());
        if order.check.is_none() && engine.log().bundle(&order.attempt.entry_id(&order.id))?.is_some() {
            return Ok(nodes.result(&order.id).ok().flatten());
        }
        let mut request = self.request(order, json, guest)?;
        let _room = self.desk.make_room(&mut request)?;
        if let Some(claimed) = &order.check {
            return engine.give_second_opinion(request, claimed, &order.attempt).map(Some);
        }
        let result = Run::new(engine, request).and_then(|mut run| {
            run.dispatch.take_up(order.attempt.clone(), order.decision.clone(), order.failures.clone());
            run.finish(&mut |_| Ok(()))
        });
        let mut outcome = Outcome::of(&order.attempt, &order.caller, result.as_ref());
        match &outcome.error {
            Some(error) if !FINAL_CODES.contains(&error.code) => return Err(error.clone()),
            error if guest.cancel.is_interrupted() && (error.is_some() || outcome.was_cancelled) => {
                return Err(JobError::new(ErrorCode::Unavailable, "its node stopped the attempt"));
            }
            _ => outcome.pieces = guest.state.lock().unwrap().pieces.clone(),
        }
        drop(result);
        let finished = Instant::now();
        loop {
            match nodes.commit(engine, &order.id, &outcome) {
                Ok(winner) => return Ok(winner),
                Err(_) if guest.cancel.is_interrupted() || finished.elapsed() > COMMIT_PATIENCE => return Ok(None),
                // A broker that has been there all along, and still refuses, is likely to be full.
                Err(error) if nodes.peers.link().is_some_and(|(since, _)| since.max(finished).elapsed() > ELECTION) => {
                    tracing::warn!(%error, "a result is lost, because the broker does not take it");
                    return Ok(None);
                }
                Err(_) => std::thread::sleep(COMMIT_PERIOD),
            }
        }
    }

    /// The job as its owner has it.
    fn request(&self, order: &Order, json: &[u8], guest: &Arc<Guest>) -> Result<Request, JobError> {
        let (engine, unfit) = (self.desk.engine(), |detail: &str| Err(JobError::new(ErrorCode::FabricUnavailable, detail)));
        if self.nodes().guests.is_closed() {
            return Err(JobError::new(ErrorCode::Unavailable, "its node is stopping"));
        }
        // The node may have been restarted since its owner read its card.
        if order.arithmetic_version != ARITHMETIC_VERSION {
            return unfit("its node has another arithmetic version");
        }
        let request = engine.parse_seeded(json, order.seed)?.with_id(order.id.clone());
        let mut request = request.with_caller(order.caller.clone()).with_cancel(guest.cancel.clone());
        request.policy = order.policy.clone();
        match &mut request.task {
            Task::Tensor(task) => task.output = order.wishes.output,
            Task::Decode(task) => {
                if order.model_sha256 != Some(ModelCard::of(&*engine.model(&task.model)?).sha256) {
                    return unfit("its node has another model of that name");
                }
                task.max_tokens = order.wishes.max_tokens.unwrap_or(task.max_tokens);
                task.schedule = order.wishes.schedule.clone();
            }
        }
        if !order.wishes.is_heard {
            return Ok(request);
        }
        let (fleet, guest, topic) = (Arc::clone(&engine.fleet), Arc::clone(guest), order.topic.clone());
        Ok(request.with_listener(move |piece| {
            let (nodes, mut state) = (fleet.nodes.as_ref().expect("it is a node"), guest.state.lock().unwrap());
            let piece = TokenEvent { fabric: format!("{}/{}", nodes.name, piece.fabric).into(), ..piece };
            let progress = Says::Progress { first: state.pieces.len(), pieces: vec![piece.clone()] };
            nodes.tell(Some(&state.owner), &topic, progress, &[]);
            state.pieces.push(piece);
        }))
    }
}
