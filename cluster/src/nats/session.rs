//! One unbroken contact with the broker: taking the node's name, its heartbeat, and the others' heartbeats and messages.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::jetstream::kv::{self, Operation};
use async_nats::{Client, Event, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::layout::{self, BrokerLayout};
use super::queue::WorkQueue;
use super::transport::{NatsTransport, OutgoingMessage, Session};
use super::{NatsError, NatsSettings, objects};
use crate::descriptor::Heartbeat;
use crate::message::{decode, encode};
use crate::node::Node;
use crate::transport::{ABSENT, HEARTBEAT_PERIOD, Recipient, SILENCE_TIMEOUT, TransportError};

const MIN_BACKOFF: Duration = Duration::from_millis(100);
/// Well under the time for which the others wait for a node.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
/// Beyond this many waiting messages, more are dropped.
const MAX_OUTBOX_MESSAGES: usize = 65_536;

/// Returns when the node has left.
pub(super) async fn stay_joined(
    node: Arc<Node>,
    transport: Arc<NatsTransport>,
    settings: NatsSettings,
    mut is_leaving: watch::Receiver<bool>,
) {
    tokio::select! {
        () = run_sessions(&node, &transport, &settings) => {}
        _ = is_leaving.changed() => {}
    }
    node.on_disconnected(TransportError("this node is stopping".into()));
    if let Some(session) = transport.session.send_replace(None) {
        // If this fails, the heartbeat expires.
        let _ = session.layout.registry.delete(node.name()).await;
    }
}

async fn run_sessions(node: &Arc<Node>, transport: &NatsTransport, settings: &NatsSettings) {
    let mut backoff = MIN_BACKOFF;
    let mut last_cause = String::new();
    loop {
        let Err(cause) = run_session(node, transport, settings).await;
        let cause = format!("NATS at {} {cause}", settings.servers);
        node.on_disconnected(TransportError(cause.clone()));
        let had_joined = transport.session.send_replace(None).is_some();
        if had_joined || cause != last_cause {
            tracing::warn!("serving with this node's own fabrics, and trying again, because {cause}");
        }
        last_cause = cause;
        backoff = if had_joined { MIN_BACKOFF } else { MAX_BACKOFF.min(2 * backoff) };
        sleep(backoff).await;
    }
}

/// The error goes on from "NATS at HOST".
async fn run_session(
    node: &Arc<Node>,
    transport: &NatsTransport,
    settings: &NatsSettings,
) -> Result<Infallible, String> {
    let closed = Arc::new(Notify::new());
    let client = connect(node.name(), settings, Arc::clone(&closed)).await;
    let client = client.map_err(|cause| format!("cannot be reached: {cause}"))?;
    let session = async {
        let joined = timeout(JOIN_TIMEOUT, JoinedSession::join(node, client, settings.replicas)).await;
        let joined = joined.map_err(NatsError::from).flatten().map_err(|cause| format!("cannot be joined: {cause}"))?;
        tracing::info!(node = node.name(), "joined the cluster");
        joined.run(node, transport).await.map_err(|cause| format!("failed: {cause}"))
    };
    tokio::select! {
        ended = session => ended,
        () = closed.notified() => Err("closed the connection".into()),
    }
}

async fn connect(node: &str, settings: &NatsSettings, closed: Arc<Notify>) -> Result<Client, NatsError> {
    let options = settings.options()?.name(format!("joulemux {node}")).event_callback(move |event| {
        match event {
            Event::Disconnected | Event::Closed => closed.notify_one(),
            Event::ServerError(error) => tracing::warn!("the NATS server says: {error}"),
            _ => {}
        }
        std::future::ready(())
    });
    Ok(options.connect(settings.servers.addresses()).await?)
}

struct JoinedSession {
    layout: Arc<BrokerLayout>,
    first_heartbeat: SentHeartbeat,
    heartbeats: kv::Watch,
    direct_messages: Subscriber,
    broadcasts: Subscriber,
    queue: WorkQueue,
}

struct SentHeartbeat {
    revision: u64,
    round_trip: Duration,
}

impl JoinedSession {
    async fn join(node: &Arc<Node>, client: Client, replicas: usize) -> Result<Self, NatsError> {
        if !client.server_info().jetstream {
            return Err("it has no JetStream; start it with --jetstream".into());
        }
        let layout = BrokerLayout::open(client, replicas).await?;
        let name = node.name();
        // A namesake must get none of the messages and work items of the node that has the name.
        let entry = layout.registry.entry(name).await?;
        if entry.as_ref().and_then(read_heartbeat).is_some_and(|heartbeat| !node.is_own_heartbeat(&heartbeat)) {
            return Err(format!("another node is named {name}; give each its own --node").into());
        }
        let first_heartbeat = send_heartbeat(&layout, node, entry.map_or(ABSENT, |entry| entry.revision)).await?;
        let direct_messages = layout.client.subscribe(layout::message_subject(Recipient::Node(name))).await?;
        let broadcasts = layout.client.subscribe(layout::message_subject(Recipient::All)).await?;
        let mut heartbeats = layout.registry.watch_with_history(">").await?;
        while !receive_heartbeat(&mut heartbeats, node).await? {}
        let queue = WorkQueue::open(&layout, name).await?;
        Ok(Self { layout: Arc::new(layout), first_heartbeat, heartbeats, direct_messages, broadcasts, queue })
    }

    async fn run(self, node: &Arc<Node>, transport: &NatsTransport) -> Result<Infallible, NatsError> {
        let Self { layout, first_heartbeat, heartbeats, direct_messages, broadcasts, queue } = self;
        let (outbox, unsent) = mpsc::channel(MAX_OUTBOX_MESSAGES);
        transport.session.send_replace(Some(Session { layout: Arc::clone(&layout), outbox }));
        tokio::select! {
            biased;
            ended = send_heartbeats(&layout, node, first_heartbeat) => ended,
            ended = receive_heartbeats(heartbeats, node) => ended,
            ended = send_messages(&layout, unsent) => ended,
            ended = receive_messages(&layout, direct_messages, broadcasts, node) => ended,
            ended = queue.serve(&layout, node) => ended,
        }
    }
}

async fn send_heartbeats(
    layout: &BrokerLayout,
    node: &Arc<Node>,
    mut last: SentHeartbeat,
) -> Result<Infallible, NatsError> {
    loop {
        node.on_heartbeat_sent(last.round_trip);
        sleep(HEARTBEAT_PERIOD).await;
        last = timeout(SILENCE_TIMEOUT - HEARTBEAT_PERIOD, send_heartbeat(layout, node, last.revision)).await??;
    }
}

async fn send_heartbeat(
    layout: &BrokerLayout,
    node: &Arc<Node>,
    last_revision: u64,
) -> Result<SentHeartbeat, NatsError> {
    let sender = Arc::clone(node);
    let heartbeat = spawn_blocking(move || encode(&sender.heartbeat())).await?;
    let sent_at = Instant::now();
    let revision = layout.registry.update(node.name(), heartbeat.into(), last_revision).await?;
    Ok(SentHeartbeat { revision, round_trip: sent_at.elapsed() })
}

/// The node's own heartbeats come back too, so a silent watch is a broken one.
async fn receive_heartbeats(mut heartbeats: kv::Watch, node: &Node) -> Result<Infallible, NatsError> {
    loop {
        timeout(SILENCE_TIMEOUT, receive_heartbeat(&mut heartbeats, node)).await??;
    }
}

/// Returns whether all that was in the registry has been received.
async fn receive_heartbeat(heartbeats: &mut kv::Watch, node: &Node) -> Result<bool, NatsError> {
    let entry = heartbeats.next().await.ok_or("the registry was removed")??;
    match read_heartbeat(&entry) {
        Some(heartbeat) => node.on_heartbeat(&entry.key, heartbeat),
        None => node.on_departure(&entry.key),
    }
    Ok(entry.seen_current)
}

/// `None` if the entry was deleted. One that cannot be read is of no known protocol.
fn read_heartbeat(entry: &kv::Entry) -> Option<Heartbeat> {
    (entry.operation == Operation::Put).then(|| decode(&entry.value).unwrap_or_default())
}

/// A large message gets a task of its own, so that it holds up no other.
async fn send_messages(
    layout: &Arc<BrokerLayout>,
    mut unsent: mpsc::Receiver<OutgoingMessage>,
) -> Result<Infallible, NatsError> {
    loop {
        let message = unsent.recv().await.ok_or("the session has ended")?;
        if layout.payloads.fits_inline(&message.bytes) {
            layout.client.publish(message.subject, message.bytes.into()).await?;
        } else {
            tokio::spawn(send_large_message(Arc::clone(layout), message));
        }
    }
}

async fn send_large_message(layout: Arc<BrokerLayout>, message: OutgoingMessage) -> Result<(), NatsError> {
    let reference = layout.payloads.wrap(&message.bytes).await?;
    Ok(layout.client.publish(message.subject, reference).await?)
}

async fn receive_messages(
    layout: &Arc<BrokerLayout>,
    mut direct_messages: Subscriber,
    mut broadcasts: Subscriber,
    node: &Arc<Node>,
) -> Result<Infallible, NatsError> {
    loop {
        let message = tokio::select! {
            message = direct_messages.next() => message,
            message = broadcasts.next() => message,
        };
        let message = message.ok_or("the connection was closed")?.payload;
        if objects::is_inline(&message) {
            node.on_message(&message);
        } else {
            tokio::spawn(receive_large_message(Arc::clone(layout), Arc::clone(node), message));
        }
    }
}

async fn receive_large_message(layout: Arc<BrokerLayout>, node: Arc<Node>, reference: Bytes) {
    if let Ok(Some(message)) = layout.payloads.resolve(&reference).await {
        // Reading it here would hold up the heartbeats.
        spawn_blocking(move || node.on_message(&message));
    }
    // A payload that stays expires soon.
    let _ = layout.payloads.discard(&reference).await;
}
