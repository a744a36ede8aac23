//! Sending a work item to another node, and waiting for its result.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use joulemux_engine::{Cancel, Job, JobCost, TokenSink};
use joulemux_jobs::JobMode;
use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_protocol::{JobError, TokenEvent};

use crate::context::NodeContext;
use crate::leftovers::Leftover;
use crate::message::{KeepAlive, MessageBody, WorkItem, WorkKind, WorkResult, encode};
use crate::network::Inbox;
use crate::transport::{Recipient, SILENCE_TIMEOUT, TransportError};

const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(1);
/// A node fetches a large work item before it can answer for it, at no less than this rate.
const MIN_FETCH_BYTES_PER_S: u64 = 5 << 20;
/// How soon a cancellation is passed on.
const CANCEL_POLL_PERIOD: Duration = Duration::from_millis(50);

/// Passes each of a job's tokens on once and in order, whichever attempt makes it. All make the same.
#[derive(Clone, Default)]
pub(crate) struct TokenRelay {
    sink: Option<TokenSink>,
    passed: Arc<AtomicUsize>,
}

impl TokenRelay {
    pub(crate) fn new(sink: Option<TokenSink>) -> Self {
        Self { sink, passed: Arc::default() }
    }

    /// Tokens after a gap are dropped, and the next keep-alive asks for them again.
    pub(crate) fn pass(&self, first_index: usize, tokens: impl IntoIterator<Item = TokenEvent>) {
        let Some(sink) = &self.sink else { return };
        for (index, token) in (first_index..).zip(tokens) {
            if self.passed.compare_exchange(index, index + 1, SeqCst, SeqCst).is_ok() {
                sink.send(token);
            }
        }
    }

    /// The sink for an attempt on this node.
    pub(crate) fn local_sink(&self) -> Option<TokenSink> {
        self.sink.as_ref()?;
        let relay = self.clone();
        let next_index = AtomicUsize::new(0);
        Some(TokenSink::new(move |token| relay.pass(next_index.fetch_add(1, SeqCst), [token])))
    }
}

/// Why a work item gave no result.
pub(crate) enum Loss {
    /// The broker did not confirm it, which is no fault of the node. It may have taken it all the same.
    Unsent(String),
    /// It may still be running.
    Silent(String),
    Declined(JobError),
    ResultLost,
    /// This node is stopping, and leaves the attempt to whoever takes the job up.
    Interrupted,
}

/// Follows one work item on another node.
pub(crate) struct Follower<'a> {
    pub(crate) context: &'a NodeContext,
    pub(crate) node: &'a str,
    pub(crate) topic: &'a str,
    /// Under which the outcome is committed. A cross-check's verdict is not.
    pub(crate) result_key: Option<&'a str>,
    pub(crate) cancel: &'a Cancel,
    /// A queued job outlives this process.
    pub(crate) mode: JobMode,
    pub(crate) relay: &'a TokenRelay,
}

impl Follower<'_> {
    pub(crate) fn send_and_wait(&self, job: &Job, cost: &JobCost, kind: WorkKind) -> Result<WorkResult, Loss> {
        let network = &self.context.network;
        let item = encode(&WorkItem {
            job_id: job.id.clone(),
            topic: self.topic.into(),
            sent_by: network.name.clone(),
            caller: job.caller.clone(),
            request: Cow::Borrowed(&job.request),
            arithmetic_version: ARITHMETIC_VERSION,
            model_sha256: match cost {
                JobCost::Generation { model, .. } => Some(model.sha256.clone()),
                JobCost::Tensor { .. } => None,
            },
            kind,
        });
        let fetch_time = Duration::from_secs(item.len() as u64 / MIN_FETCH_BYTES_PER_S);
        let inbox = network.open_inbox(self.topic);
        let sent = network.broker().and_then(|broker| broker.enqueue(self.node, item));
        let item_id = sent.map_err(|TransportError(cause)| Loss::Unsent(cause))?;
        let result = self.wait(&inbox, fetch_time);
        if let Err(Loss::Silent(_)) = result {
            self.context.leftovers.add(Leftover::WorkItem(item_id));
        }
        result
    }

    /// For a work item that an earlier owner of the job sent.
    pub(crate) fn resume(&self) -> Result<WorkResult, Loss> {
        let inbox = self.context.network.open_inbox(self.topic);
        self.send_keep_alive();
        self.wait(&inbox, Duration::ZERO)
    }

    fn wait(&self, inbox: &Inbox<'_>, fetch_time: Duration) -> Result<WorkResult, Loss> {
        let network = &self.context.network;
        let clock = &network.clock;
        let mut heard_at = clock.now();
        let mut sent_at = heard_at;
        let mut has_sent_cancel = false;
        let mut is_probed = false;
        loop {
            if self.mode == JobMode::Queued && self.cancel.is_interrupted() {
                return Err(Loss::Interrupted);
            }
            let is_due = clock.elapsed(sent_at) >= KEEP_ALIVE_PERIOD;
            // The message that announced the outcome may have been lost.
            if is_due
                && heard_at < sent_at
                && let Some(result) = self.read_committed()
            {
                return Ok(result);
            }
            if is_due || is_probed || self.cancel.is_cancelled() != has_sent_cancel {
                has_sent_cancel = self.send_keep_alive().is_cancelled;
                sent_at = clock.now();
                is_probed = false;
            }
            let Some(message) = inbox.receive(CANCEL_POLL_PERIOD).filter(|message| message.from == self.node) else {
                let grace = if network.registry.is_live(self.node) { fetch_time } else { Duration::ZERO };
                if clock.elapsed(heard_at) >= SILENCE_TIMEOUT + grace {
                    return Err(self.silence());
                }
                continue;
            };
            heard_at = clock.now();
            match message.body {
                MessageBody::Done(result) => match result.or_else(|| self.read_committed()) {
                    Some(result) => return Ok(result),
                    None => is_probed = true,
                },
                MessageBody::Declined(error) => return Err(Loss::Declined(error)),
                MessageBody::ResultLost => return Err(Loss::ResultLost),
                MessageBody::Progress { first_index, tokens } => self.relay.pass(first_index, tokens),
                _ => is_probed = true,
            }
        }
    }

    fn send_keep_alive(&self) -> KeepAlive {
        let keep_alive =
            KeepAlive { received_tokens: self.relay.passed.load(SeqCst), is_cancelled: self.cancel.is_cancelled() };
        self.context.network.send(Recipient::Node(self.node), self.topic, MessageBody::KeepAlive(keep_alive));
        keep_alive
    }

    fn read_committed(&self) -> Option<WorkResult> {
        self.context.results.read(self.result_key?).ok()?.map(WorkResult::Outcome)
    }

    fn silence(&self) -> Loss {
        Loss::Silent(match self.context.network.registry.check_joined() {
            Ok(()) => format!("its node was silent for {} s", SILENCE_TIMEOUT.as_secs()),
            Err(TransportError(cause)) => cause,
        })
    }
}
