//! One spell in touch with the broker: taking the node's name, its pulse, and the others' pulses and letters.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::jetstream::kv::{self, Operation};
use async_nats::{Client, Event, Subscriber};
use futures_util::StreamExt;
use joulemux_engine::{EXPIRY, Node, Unreachable};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Settings;
use crate::broker::{Broker, Session};
use crate::layout::{self, Fault, Layout};
use crate::orders::Queue;

const PULSE_PERIOD: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Well under the time for which the others wait for a node.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
/// Beyond this many waiting letters, more are dropped.
const OUTBOX_LETTERS: usize = 65_536;

/// Returns when the node has left.
pub(crate) async fn keep_joined(
    node: Arc<Node>,
    broker: Arc<Broker>,
    settings: Settings,
    mut is_leaving: watch::Receiver<bool>,
) {
    let sessions = async {
        let (mut pause, mut last_cause) = (FIRST_PAUSE, String::new());
        loop {
            let Err(cause) = session(&node, &broker, &settings).await;
            let cause = format!("NATS at {} {cause}", settings.servers);
            node.note_link(Err(Unreachable(cause.clone())));
            let had_joined = broker.session.send_replace(None).is_some();
            if had_joined || cause != last_cause {
                tracing::warn!("serving with this node's own fabrics, and trying again, because {cause}");
            }
            (pause, last_cause) = (if had_joined { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) }, cause);
            sleep(pause).await;
        }
    };
    tokio::select! {
        () = sessions => {}
        _ = is_leaving.changed() => {}
    }
    node.note_link(Err(Unreachable("this node is stopping".into())));
    if let Some(Session { layout, .. }) = broker.session.send_replace(None) {
        // If this fails, the pulse expires.
        let _ = layout.registry.delete(node.name()).await;
    }
}

/// The error goes on from "NATS at HOST".
async fn session(node: &Arc<Node>, broker: &Broker, settings: &Settings) -> Result<Infallible, String> {
    let lost = Arc::new(Notify::new());
    let client =
        connect(node, settings, Arc::clone(&lost)).await.map_err(|cause| format!("cannot be reached: {cause}"))?;
    let run = async {
        let joined = timeout(JOIN_TIMEOUT, Joined::new(node, client, settings.replicas)).await;
        let joined = joined.map_err(Fault::from).flatten().map_err(|cause| format!("cannot be joined: {cause}"))?;
        tracing::info!(node = node.name(), "joined the cluster");
        joined.run(node, broker).await.map_err(|cause| format!("failed: {cause}"))
    };
    tokio::select! {
        ended = run => ended,
        () = lost.notified() => Err("closed the connection".into()),
    }
}

async fn connect(node: &Node, settings: &Settings, lost: Arc<Notify>) -> Result<Client, Fault> {
    let options = settings.options()?.name(format!("joulemux {}", node.name())).event_callback(move |event| {
        match event {
            Event::Disconnected | Event::Closed => lost.notify_one(),
            Event::ServerError(error) => tracing::warn!("the NATS server says: {error}"),
            _ => {}
        }
        std::future::ready(())
    });
    Ok(options.connect(settings.servers.addresses()).await?)
}

struct Joined {
    layout: Arc<Layout>,
    /// Of the node's own pulse, with the time that it took.
    revision: (u64, Duration),
    pulses: kv::Watch,
    letters: [Subscriber; 2],
    queue: Queue,
}

impl Joined {
    async fn new(node: &Arc<Node>, client: Client, replicas: usize) -> Result<Self, Fault> {
        if !client.server_info().jetstream {
            return Err("it has no JetStream; start it with --jetstream".into());
        }
        let (layout, name) = (Layout::open(client, replicas).await?, node.name());
        // A namesake must get none of the letters and orders of the node that has the name.
        let taken = layout.registry.entry(name).await?;
        if taken.as_ref().is_some_and(|entry| entry.operation == Operation::Put && !node.is_own_pulse(&entry.value)) {
            return Err(format!("another node is named {name}; give each its own --node").into());
        }
        let revision = pulse(&layout, node, taken.map_or(0, |entry| entry.revision)).await?;
        let own = layout.client.subscribe(layout::letters_to(name)).await?;
        let letters = [own, layout.client.subscribe(layout::LETTERS_TO_ALL).await?];
        let mut pulses = layout.registry.watch_with_history(">").await?;
        while !hear_pulse(&mut pulses, node).await? {}
        Ok(Self { queue: Queue::open(&layout, name).await?, layout: Arc::new(layout), revision, pulses, letters })
    }

    async fn run(self, node: &Arc<Node>, broker: &Broker) -> Result<Infallible, Fault> {
        let Self { layout, revision: (mut revision, mut round_trip), mut pulses, letters, queue } = self;
        let (outbox, unsent) = mpsc::channel(OUTBOX_LETTERS);
        broker.session.send_replace(Some(Session { layout: Arc::clone(&layout), outbox }));
        let own_pulses = async {
            loop {
                node.note_link(Ok(round_trip));
                sleep(PULSE_PERIOD).await;
                (revision, round_trip) = timeout(EXPIRY - PULSE_PERIOD, pulse(&layout, node, revision)).await??;
            }
        };
        // The node's own pulses come back too, so a silent watch is a broken one.
        let other_pulses = async {
            loop {
                timeout(EXPIRY, hear_pulse(&mut pulses, node)).await??;
            }
        };
        tokio::select! {
            biased;
            ended = own_pulses => ended,
            ended = other_pulses => ended,
            ended = send_letters(&layout, unsent) => ended,
            ended = hear_letters(&layout, letters, node) => ended,
            ended = queue.serve(&layout, node) => ended,
        }
    }
}

/// Returns the pulse's revision, and the time that it took.
async fn pulse(layout: &Layout, node: &Arc<Node>, revision: u64) -> Result<(u64, Duration), Fault> {
    let own = Arc::clone(node);
    let (pulse, sent) = (spawn_blocking(move || own.pulse()).await?, Instant::now());
    Ok((layout.registry.update(node.name(), pulse.into(), revision).await?, sent.elapsed()))
}

/// Returns whether all that was in the registry has now been heard.
async fn hear_pulse(pulses: &mut kv::Watch, node: &Node) -> Result<bool, Fault> {
    let entry = pulses.next().await.ok_or("the registry was removed")??;
    node.hear_pulse(&entry.key, (entry.operation == Operation::Put).then_some(&entry.value));
    Ok(entry.seen_current)
}

/// A large letter goes its own way, so that it holds up no other.
async fn send_letters(
    layout: &Arc<Layout>,
    mut unsent: mpsc::Receiver<(String, Vec<u8>)>,
) -> Result<Infallible, Fault> {
    loop {
        let (subject, letter) = unsent.recv().await.ok_or("the session has ended")?;
        if layout.fits_inline(&letter) {
            layout.client.publish(subject, letter.into()).await?;
        } else {
            let layout = Arc::clone(layout);
            tokio::spawn(
                async move { Ok::<_, Fault>(layout.client.publish(subject, layout.wrap(&letter).await?).await?) },
            );
        }
    }
}

async fn hear_letters(
    layout: &Arc<Layout>,
    [mut own, mut all]: [Subscriber; 2],
    node: &Arc<Node>,
) -> Result<Infallible, Fault> {
    loop {
        let letter = tokio::select! {
            letter = own.next() => letter,
            letter = all.next() => letter,
        };
        let letter = letter.ok_or("the connection was closed")?.payload;
        if Layout::is_inline(&letter) {
            node.hear(letter.into());
        } else {
            let (layout, node) = (Arc::clone(layout), Arc::clone(node));
            tokio::spawn(async move {
                if let Ok(Some(contents)) = layout.unwrap(&letter).await {
                    node.hear(contents);
                }
                // A parcel that stays expires soon.
                let _ = layout.discard(&letter).await;
            });
        }
    }
}
