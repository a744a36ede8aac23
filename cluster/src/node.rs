//! One node of a cluster, as its transport sees it: what it does with heartbeats, messages and work items, and its
//! background tasks.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use joulemux_protocol::{ErrorCode, JobError, is_node_name};

use crate::adoption::Adopter;
use crate::cleanup::remove_leftovers;
use crate::clock::Monitor;
use crate::context::NodeContext;
use crate::descriptor::{Heartbeat, PROTOCOL_VERSION};
use crate::discovery::{DescriptorPublisher, fetch_descriptors};
use crate::locks::NamedLocks;
use crate::machine::{LocalJobs, MachineStatus};
use crate::message::{MessageBody, NodeMessage, Question, WorkItem, decode};
use crate::transport::{Delivery, Recipient, TransportError};
use crate::worker::RemoteWorker;

const TASK_PERIOD: Duration = Duration::from_secs(1);
/// Each has a thread. Beyond this many, a question is answered with `overloaded`.
const MAX_OPEN_QUESTIONS: usize = 256;

/// Its background tasks end when it is dropped.
pub(crate) struct Node {
    context: Arc<NodeContext>,
    jobs: Arc<dyn LocalJobs>,
    worker: RemoteWorker,
    /// Names the descriptor that was last published.
    descriptor_digest: Mutex<String>,
    /// Set to have descriptors exchanged at once.
    discovery_is_due: Arc<Monitor<bool>>,
    /// The last cleanup must not pass over what an earlier one is still removing.
    cleanup_lock: NamedLocks,
    open_questions: AtomicUsize,
}

impl Node {
    pub(crate) fn start(context: Arc<NodeContext>, jobs: Arc<dyn LocalJobs>) -> io::Result<Arc<Self>> {
        let clock = &context.network.clock;
        let mut publisher = DescriptorPublisher::default();
        let mut adopter = Adopter::new(&context, &jobs);
        let node = Arc::new(Self {
            worker: RemoteWorker::new(&context, &jobs),
            descriptor_digest: Mutex::default(),
            discovery_is_due: Arc::new(Monitor::new(clock, false)),
            cleanup_lock: NamedLocks::new(clock, 1),
            open_questions: AtomicUsize::new(0),
            context,
            jobs,
        });
        node.spawn_triggered_task("discovery", Arc::clone(&node.discovery_is_due), move |node| {
            node.exchange_descriptors(&mut publisher)
        })?;
        node.spawn_task("cleanup", Self::remove_leftovers)?;
        node.spawn_task("adoption", move |node| {
            node.worker.stop_abandoned();
            node.context.network.registry.forget_gone_peers();
            adopter.tick(&|| node.worker.is_stopping())
        })?;
        Ok(node)
    }

    pub(crate) fn name(&self) -> &str {
        &self.context.network.name
    }

    /// What to write under its name in the registry.
    pub(crate) fn heartbeat(&self) -> Heartbeat {
        let machine = &self.context.machine;
        let MachineStatus { origin, checkpoint, queues } = machine.status();
        let closed = if self.worker.is_stopping() {
            Some("its node is stopping".into())
        } else {
            machine.check_ready().err().map(|error| format!("its node is {}", error.detail))
        };
        Heartbeat {
            protocol: PROTOCOL_VERSION,
            origin,
            started_us: self.context.network.started_us,
            descriptor_digest: self.descriptor_digest.lock().unwrap().clone(),
            checkpoint,
            closed,
            queues,
        }
    }

    /// Whether this is a heartbeat of its own, perhaps from before a restart, and not that of a namesake.
    pub(crate) fn is_own_heartbeat(&self, heartbeat: &Heartbeat) -> bool {
        heartbeat.origin == self.context.machine.status().origin
    }

    pub(crate) fn on_heartbeat_sent(&self, round_trip: Duration) {
        let registry = &self.context.network.registry;
        let has_just_joined = registry.connection().is_none();
        registry.record_round_trip(round_trip);
        if has_just_joined {
            self.discovery_is_due.update(|is_due| *is_due = true);
        }
    }

    pub(crate) fn on_disconnected(&self, cause: TransportError) {
        self.context.network.registry.record_disconnection(cause);
    }

    /// It never blocks.
    pub(crate) fn on_heartbeat(&self, name: &str, heartbeat: Heartbeat) {
        if name != self.name() && is_node_name(name) && self.context.network.registry.record_heartbeat(name, heartbeat)
        {
            self.discovery_is_due.update(|is_due| *is_due = true);
        }
    }

    pub(crate) fn on_departure(&self, name: &str) {
        self.context.network.registry.record_departure(name);
    }

    /// It never blocks. A message of another protocol is dropped.
    pub(crate) fn on_message(self: &Arc<Self>, bytes: &[u8]) {
        let Ok(message) = decode::<NodeMessage>(bytes) else { return };
        match message.body {
            MessageBody::KeepAlive(keep_alive) => self.worker.on_keep_alive(&message.from, &message.topic, keep_alive),
            MessageBody::Stop => self.worker.stop(&message.topic),
            MessageBody::Question(_) if message.from == self.name() => {}
            MessageBody::Question(question) => self.reply_in_background(&message.from, &message.topic, question),
            _ => self.context.network.deliver(message),
        }
    }

    /// Returns once the item may be acknowledged.
    pub(crate) fn run_work_item(&self, bytes: Vec<u8>, delivery: Delivery) {
        let item = decode::<WorkItem<'_>>(&bytes);
        drop(bytes);
        match item {
            Ok(item) => self.worker.run(item, delivery),
            Err(error) => tracing::warn!(%error, "dropped a work item"),
        }
    }

    /// Takes no more work from other nodes, and gives what it has `grace` to end.
    pub(crate) fn drain(&self, grace: Duration) {
        self.worker.drain(grace);
    }

    pub(crate) fn remove_leftovers(&self) -> Result<(), TransportError> {
        let _lock = self.cleanup_lock.lock("cleanup");
        remove_leftovers(&self.context, &*self.jobs)
    }

    /// Runs `task` every second on a thread of its own, so that no task waits for another.
    pub(crate) fn spawn_task(
        self: &Arc<Self>,
        name: &'static str,
        task: impl FnMut(&Self) -> Result<(), TransportError> + Send + 'static,
    ) -> io::Result<()> {
        self.spawn_triggered_task(name, Arc::new(Monitor::new(&self.context.network.clock, false)), task)
    }

    /// The same, and also as soon as `is_due` is set.
    fn spawn_triggered_task(
        self: &Arc<Self>,
        name: &'static str,
        is_due: Arc<Monitor<bool>>,
        mut task: impl FnMut(&Self) -> Result<(), TransportError> + Send + 'static,
    ) -> io::Result<()> {
        let weak_node = Arc::downgrade(self);
        let repeat = move || {
            let mut last_error = None;
            while let Some(node) = weak_node.upgrade() {
                // A lost connection has been reported already.
                let error = task(&node).err().filter(|_| node.context.network.broker().is_ok());
                drop(node);
                if let Some(cause) = &error
                    && error != last_error
                {
                    tracing::warn!(task = name, error = %cause, "a task of the cluster failed, and will be tried again");
                }
                last_error = error;
                is_due.wait_until(TASK_PERIOD, std::mem::take);
            }
        };
        self.context.network.clock.spawn(name, Box::new(repeat))
    }

    fn exchange_descriptors(&self, publisher: &mut DescriptorPublisher) -> Result<(), TransportError> {
        let NodeContext { network, machine, .. } = &*self.context;
        if let Some(digest) = publisher.publish(network, &**machine)? {
            *self.descriptor_digest.lock().unwrap() = digest;
        }
        fetch_descriptors(network, &**machine)
    }

    /// A reply may need the disk.
    fn reply_in_background(self: &Arc<Self>, from: &str, topic: &str, question: Question) {
        let network = &self.context.network;
        let node = Arc::clone(self);
        let asker = from.to_owned();
        let reply_topic = topic.to_owned();
        let reply = move || {
            let reply = node.jobs.reply(&asker, question);
            node.context.network.send(Recipient::Node(&asker), &reply_topic, MessageBody::Reply(reply));
            node.open_questions.fetch_sub(1, SeqCst);
        };
        let has_room = self.open_questions.fetch_add(1, SeqCst) < MAX_OPEN_QUESTIONS;
        if !has_room || network.clock.spawn("reply", Box::new(reply)).is_err() {
            self.open_questions.fetch_sub(1, SeqCst);
            let busy =
                JobError::new(ErrorCode::Overloaded, format!("the node {} is busy; try again shortly", self.name()));
            network.send(Recipient::Node(from), topic, MessageBody::Reply(Err(busy)));
        }
    }
}
