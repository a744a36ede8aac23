//! Waiting for an attempt on another node.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::leftovers::Leftover;
use super::letter::{Letter, Says};
use super::{EXPIRY, Nodes, Unreachable};
use crate::generation::TokenSink;
use crate::{Cancel, JobError, TokenEvent};

const NUDGE_PERIOD: Duration = Duration::from_secs(1);
/// A node fetches a large order before it can answer for it, at no less than this rate.
const SLOWEST_BYTES_PER_S: u64 = 5 << 20;
/// How soon a cancellation is passed on.
const TICK: Duration = Duration::from_millis(50);

/// Passes each of a job's tokens on once and in order, whichever attempt makes it. All make the same.
#[derive(Clone, Default)]
pub(super) struct Relay {
    listener: Option<TokenSink>,
    heard: Arc<AtomicUsize>,
}

impl Relay {
    pub(super) fn to(listener: Option<TokenSink>) -> Self {
        Self { listener, heard: Arc::default() }
    }

    /// Pieces after a gap are dropped, and the next nudge asks for them again.
    pub(super) fn pass(&self, first: usize, pieces: impl IntoIterator<Item = TokenEvent>) {
        let Some(listener) = &self.listener else { return };
        for (index, piece) in (first..).zip(pieces) {
            if self.heard.compare_exchange(index, index + 1, SeqCst, SeqCst).is_ok() {
                listener.tell(piece);
            }
        }
    }

    /// The listener for an attempt on this node.
    pub(super) fn listener(&self) -> Option<TokenSink> {
        let (relay, made) = (self.clone(), AtomicUsize::new(0));
        self.listener.as_ref().map(|_| TokenSink::new(move |piece| relay.pass(made.fetch_add(1, SeqCst), [piece])))
    }
}

/// Why an attempt gave no outcome.
pub(super) enum Loss {
    /// The broker did not confirm the order, which is no fault of the node. It may have taken it all the same.
    Unsent(String),
    /// It may still be running.
    Silent(String),
    Declined(JobError),
    Spent,
    /// This node is stopping, and leaves the attempt to whoever takes the job up.
    Interrupted,
}

pub(super) struct Follower<'a> {
    pub(super) node: &'a str,
    pub(super) topic: &'a str,
    /// Under which the outcome is committed. A cross-check's is not.
    pub(super) job_id: Option<&'a str>,
    pub(super) cancel: &'a Cancel,
    /// Whether the job outlives this process.
    pub(super) is_queued: bool,
    pub(super) relay: &'a Relay,
}

impl Nodes {
    /// Sends the order, unless an earlier owner has, and returns the outcome.
    pub(super) fn follow(&self, follower: &Follower<'_>, order: Option<Vec<u8>>) -> Result<Vec<u8>, Loss> {
        let &Follower { node, topic, job_id, cancel, is_queued, relay } = follower;
        let (mailbox, mut must_nudge) = (self.mailboxes.open(topic), order.is_none());
        let fetching = Duration::from_secs(order.as_ref().map_or(0, Vec::len) as u64 / SLOWEST_BYTES_PER_S);
        let ticket = order.map(|order| self.network()?.enqueue(node, order)).transpose();
        let ticket = ticket.map_err(|Unreachable(cause)| Loss::Unsent(cause))?;
        let (mut heard_at, mut nudged_at, mut was_cancelled) = (Instant::now(), Instant::now(), false);
        loop {
            if is_queued && cancel.is_interrupted() {
                return Err(Loss::Interrupted);
            }
            let (is_cancelled, is_due) = (cancel.is_cancelled(), nudged_at.elapsed() >= NUDGE_PERIOD);
            // The letter that announced the outcome may have been lost.
            if let Some(Ok(Some(outcome))) = job_id.filter(|_| is_due && heard_at < nudged_at).map(|id| self.result(id))
            {
                return Ok(outcome);
            }
            if is_due || must_nudge || is_cancelled != was_cancelled {
                self.tell(Some(node), topic, Says::Nudge { heard: relay.heard.load(SeqCst), is_cancelled }, &[]);
                (nudged_at, must_nudge, was_cancelled) = (Instant::now(), false, is_cancelled);
            }
            let Some(Letter { says, body, .. }) = mailbox.next(TICK).filter(|letter| letter.from == node) else {
                if heard_at.elapsed() < EXPIRY + if self.peers.is_live(node) { fetching } else { Duration::ZERO } {
                    continue;
                }
                ticket.into_iter().for_each(|ticket| self.leftovers.add(Leftover::Order(ticket)));
                let silence = || format!("its node was silent for {} s", EXPIRY.as_secs());
                return Err(Loss::Silent(self.peers.check_joined().err().map_or_else(silence, |cause| cause.0)));
            };
            heard_at = Instant::now();
            match says {
                Says::Done if !body.is_empty() => return Ok(body),
                Says::Done => match job_id.map(|id| self.result(id)) {
                    Some(Ok(Some(outcome))) => return Ok(outcome),
                    _ => must_nudge = true,
                },
                Says::Declined(error) => return Err(Loss::Declined(error)),
                Says::Spent => return Err(Loss::Spent),
                Says::Progress { first, pieces } => relay.pass(first, pieces),
                _ => must_nudge = true,
            }
        }
    }
}
