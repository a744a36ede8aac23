//! The side of an engine that a [`Network`] calls.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use super::card::Pulse;
use super::keeper::Watch;
use super::letter::{Letter, Says, read, unpack};
use super::{Network, Nodes, Unreachable};
use crate::{Desk, JobError};

const CHORE_PERIOD: Duration = Duration::from_secs(1);
/// Each has a thread. Beyond this many, a question is answered with `overloaded`.
const MAX_QUESTIONS: usize = 256;
/// How long attempts that were stopped get to leave their receipts.
const LAST_WORDS: Duration = Duration::from_secs(10);

/// One node of a cluster. Its threads end when it is dropped.
pub struct Node {
    pub(super) desk: Arc<Desk>,
    card_keeper: OnceLock<Thread>,
    answering: AtomicUsize,
}

impl Node {
    /// The desk's engine must have been given a [`Config::node`](crate::Config::node), and no other `Node`.
    pub fn new(desk: Arc<Desk>, network: Arc<dyn Network>) -> Arc<Self> {
        let node = Arc::new(Self { desk, card_keeper: OnceLock::new(), answering: AtomicUsize::new(0) });
        assert!(node.nodes().network.set(network).is_ok(), "an engine is one node");
        let (mut published, mut watch) = (None, Watch::default());
        let cards = node.keep("cards", move |node| node.publish_card(&mut published).and_then(|()| node.fetch_cards()));
        node.card_keeper.get_or_init(|| cards);
        node.keep("cosign", Self::cosign);
        node.keep("clean", Self::remove_leftovers);
        node.keep("adopt", move |node| node.watch_over_jobs(&mut watch));
        node
    }

    /// Its name in the cluster.
    pub fn name(&self) -> &str {
        &self.nodes().name
    }

    /// What to write under its name in the registry, every second.
    pub fn pulse(&self) -> Vec<u8> {
        serde_json::to_vec(&Pulse::of(self.desk.engine(), self.nodes())).expect("a pulse is plain data")
    }

    /// Whether this is a pulse of its own, perhaps from before a restart, and not that of a namesake.
    pub fn is_own_pulse(&self, pulse: &[u8]) -> bool {
        read::<Pulse>(pulse).is_ok_and(|pulse| pulse.origin == self.desk.engine().log().public_keys().origin())
    }

    /// Takes another node's pulse, or its removal. It never blocks.
    pub fn hear_pulse(&self, name: &str, pulse: Option<&[u8]>) {
        let pulse = pulse.map(|pulse| read(pulse).unwrap_or_default());
        if name != self.name() && super::is_node_name(name) && self.nodes().peers.hear(name, pulse) {
            self.card_keeper.get().map(Thread::unpark);
        }
    }

    /// Takes the time that its own pulse took, or why it is apart from the others.
    pub fn note_link(&self, round_trip: Result<Duration, Unreachable>) {
        let was_apart = self.nodes().peers.link().is_none();
        self.nodes().peers.note_link(round_trip);
        self.card_keeper.get().filter(|_| was_apart).map(Thread::unpark);
    }

    /// Takes a letter. It never blocks.
    pub fn hear(self: &Arc<Self>, letter: Vec<u8>) {
        let Ok((letter, body)) = unpack::<Letter>(letter) else { return };
        let (nodes, Letter { from, topic, .. }) = (self.nodes(), &letter);
        match letter.says {
            Says::Nudge { heard, is_cancelled } => nodes.hear_nudge(from, topic, heard, is_cancelled),
            Says::Stop => nodes.guests.stop(|running| running == topic),
            Says::Question(_) if *from == nodes.name => {}
            Says::Question(_) | Says::Cosigned => self.attend_to(Letter { body, ..letter }),
            _ => nodes.mailboxes.deliver(Letter { body, ..letter }),
        }
    }

    /// Takes no more orders, and gives those that run `grace` to end. The rest go back to their owners.
    pub fn drain(&self, grace: Duration) {
        let guests = &self.nodes().guests;
        guests.close();
        if !guests.wait_until_idle(grace) {
            guests.stop(|_| true);
            guests.wait_until_idle(LAST_WORDS);
        }
    }

    /// Removes from the broker what the last jobs have left there, before the node leaves.
    pub fn clean_up(&self) {
        if let Err(error) = self.remove_leftovers() {
            tracing::warn!(%error, "the last jobs stay on the broker until they expire");
        }
    }

    pub(super) fn nodes(&self) -> &Nodes {
        self.desk.engine().fleet.nodes.as_ref().expect("a node's engine has a name")
    }

    /// For the letters that need the disk.
    fn attend_to(self: &Arc<Self>, Letter { from, topic, says, body }: Letter) {
        let (node, asker, about) = (Arc::clone(self), from.clone(), topic.clone());
        let attend = move || {
            let nodes = node.nodes();
            if let Says::Question(question) = says {
                let (error, answer) =
                    node.answer(question).map_or_else(|error| (Some(error), Vec::new()), |body| (None, body));
                nodes.tell(Some(&from), &topic, Says::Answer(error), &answer);
            } else {
                let origin = nodes.peers.all().get(&from).map(|peer| peer.pulse.origin.clone()).unwrap_or_default();
                if let Err(error) = nodes.witness.accept(&origin, String::from_utf8_lossy(&body).into()) {
                    tracing::warn!(%error, "cannot keep a cosignature");
                }
            }
            node.answering.fetch_sub(1, SeqCst);
        };
        let has_room = self.answering.fetch_add(1, SeqCst) < MAX_QUESTIONS;
        if !has_room || thread::Builder::new().name("jmx-answer".into()).spawn(attend).is_err() {
            self.answering.fetch_sub(1, SeqCst);
            let busy = JobError::new(ErrorCode::Overloaded, format!("the node {} is busy; try again shortly", self.name()));
            self.nodes().tell(Some(&asker), &about, Says::Answer(Some(busy)), &[]);
        }
    }

    /// Does a chore every second, and when its thread is unparked.
    fn keep(
        self: &Arc<Self>,
        name: &'static str,
        mut chore: impl FnMut(&Self) -> Result<(), Unreachable> + Send + 'static,
    ) -> Thread {
        let (own, mut last_fault) = (Arc::downgrade(self), None);
        let keeper = thread::Builder::new().name(format!("jmx-{name}")).spawn(move || {
            while let Some(fault) =
                own.upgrade().map(|node| chore(&node).err().filter(|_| node.nodes().network().is_ok()))
            {
                if let Some(error) = fault.as_ref().filter(|_| fault != last_fault) {
                    tracing::warn!(chore = name, %error, "a chore of the cluster failed, and will be tried again");
                }
                last_fault = fault;
                thread::park_timeout(CHORE_PERIOD);
            }
        });
        keeper.expect("the system has room for one more thread").thread().clone()
    }
}
