//! A node's way to the others: its transport, its copy of the registry, and messages with their replies.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use joulemux_protocol::{ErrorCode, JobError};

use crate::clock::{Clock, Monitor};
use crate::message::{MessageBody, NodeMessage, Question, Reply, encode};
use crate::registry::Registry;
use crate::transport::{ELECTION_TIMEOUT, Recipient, Transport, TransportError};

/// How often a call that the broker has refused is repeated.
pub(crate) const RETRY_PERIOD: Duration = Duration::from_millis(250);
/// How soon a question notices that a node has gone.
const REPLY_POLL_PERIOD: Duration = Duration::from_millis(200);

type MessageQueue = Monitor<VecDeque<NodeMessage>>;

pub(crate) struct Network {
    /// This node's.
    pub(crate) name: String,
    /// Tells this process from the node's earlier ones.
    pub(crate) started_us: u64,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) registry: Registry,
    transport: Arc<dyn Transport>,
    /// By topic.
    inboxes: Mutex<BTreeMap<String, Arc<MessageQueue>>>,
    next_id: AtomicU64,
}

/// Gets the messages of one topic until it is dropped.
pub(crate) struct Inbox<'a> {
    network: &'a Network,
    topic: &'a str,
    messages: Arc<MessageQueue>,
}

pub(crate) struct NodeReply {
    pub(crate) node: String,
    pub(crate) result: Result<Reply, JobError>,
}

impl NodeReply {
    /// Whether the node had anything to say, be it an error.
    pub(crate) fn is_found(&self) -> bool {
        !self.result.as_ref().is_err_and(|error| error.code == ErrorCode::NotFound)
    }
}

impl Network {
    pub(crate) fn new(name: &str, started_us: u64, clock: Arc<dyn Clock>, transport: Arc<dyn Transport>) -> Self {
        Self {
            name: name.into(),
            started_us,
            registry: Registry::new(&clock),
            clock,
            transport,
            inboxes: Mutex::default(),
            next_id: AtomicU64::new(0),
        }
    }

    /// Fails at once while this node is disconnected, so that no job waits for a broker that is not there.
    pub(crate) fn broker(&self) -> Result<&dyn Transport, TransportError> {
        self.registry.check_joined()?;
        Ok(&*self.transport)
    }

    /// Repeats a call for as long as an election takes, unless this node is disconnected.
    pub(crate) fn retry_through_election<T>(
        &self,
        mut call: impl FnMut() -> Result<T, TransportError>,
    ) -> Result<T, TransportError> {
        let deadline = self.clock.now() + ELECTION_TIMEOUT;
        loop {
            match call() {
                Err(_) if self.broker().is_ok() && self.clock.now() < deadline => self.clock.sleep(RETRY_PERIOD),
                result => return result,
            }
        }
    }

    /// An id that no node and no process has used.
    pub(crate) fn unique_id(&self) -> String {
        format!("{}-{}-{}", self.name, self.started_us, self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    /// It never blocks.
    pub(crate) fn send(&self, to: Recipient<'_>, topic: &str, body: MessageBody) {
        if let Ok(broker) = self.broker() {
            broker.send(to, encode(&NodeMessage { from: self.name.clone(), topic: topic.into(), body }));
        }
    }

    pub(crate) fn open_inbox<'a>(&'a self, topic: &'a str) -> Inbox<'a> {
        let messages = Arc::new(Monitor::new(&self.clock, VecDeque::new()));
        self.inboxes.lock().unwrap().insert(topic.into(), Arc::clone(&messages));
        Inbox { network: self, topic, messages }
    }

    /// A message that nobody waits for is dropped.
    pub(crate) fn deliver(&self, message: NodeMessage) {
        if let Some(inbox) = self.inboxes.lock().unwrap().get(&message.topic) {
            inbox.update(|messages| messages.push_back(message));
        }
    }

    /// The replies of all nodes that give one in time.
    pub(crate) fn ask_all(&self, question: Question) -> Vec<NodeReply> {
        self.ask_until(Recipient::All, question, |_| false)
    }

    /// The first reply that is not `not_found`.
    pub(crate) fn ask_first(&self, to: Recipient<'_>, question: Question) -> Option<Result<Reply, JobError>> {
        let last = self.ask_until(to, question, NodeReply::is_found).pop()?;
        last.is_found().then_some(last.result)
    }

    /// Collects replies until each node has replied or gone, or one reply `is_enough`. That one is then the last.
    pub(crate) fn ask_until(
        &self,
        to: Recipient<'_>,
        question: Question,
        is_enough: impl Fn(&NodeReply) -> bool,
    ) -> Vec<NodeReply> {
        let mut awaited: BTreeSet<String> = match to {
            Recipient::Node(node) => [node.into()].into(),
            Recipient::All => self.registry.peers().keys().cloned().collect(),
        };
        let topic = self.unique_id();
        let inbox = self.open_inbox(&topic);
        let deadline = self.clock.now() + reply_timeout(&question);
        self.send(to, &topic, MessageBody::Question(question));
        let mut replies = Vec::new();
        loop {
            let now = self.clock.now();
            awaited.retain(|node| self.registry.peers().get(node).is_some_and(|peer| peer.answers_questions(now)));
            if awaited.is_empty() || self.registry.check_joined().is_err() || now > deadline {
                return replies;
            }
            if let Some(NodeMessage { from, body: MessageBody::Reply(result), .. }) = inbox.receive(REPLY_POLL_PERIOD) {
                awaited.remove(&from);
                let reply = NodeReply { node: from, result };
                if is_enough(&reply) {
                    awaited.clear();
                }
                replies.push(reply);
            }
        }
    }
}

fn reply_timeout(question: &Question) -> Duration {
    match question {
        Question::ShareTensor { .. } => Duration::from_secs(300),
        // A reply may hold a large result, or wait for a step to end.
        Question::Job { .. } | Question::Cancel { .. } | Question::Repeat { claimed_by: Some(_), .. } => {
            Duration::from_secs(30)
        }
        _ => Duration::from_secs(5),
    }
}

impl Inbox<'_> {
    pub(crate) fn receive(&self, timeout: Duration) -> Option<NodeMessage> {
        self.messages.wait_for(timeout, VecDeque::pop_front)
    }
}

impl Drop for Inbox<'_> {
    fn drop(&mut self) {
        self.network.inboxes.lock().unwrap().remove(self.topic);
    }
}
