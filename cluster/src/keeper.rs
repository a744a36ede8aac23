//! A node's chores, each on a thread of its own so that none waits for another: cards, cosigning and adoption.

use std::sync::Arc;
use std::time::{Duration, Instant};

use joulemux_receipts::WitnessError;
use sha2::{Digest, Sha256};

use super::card::{Card, Pulse};
use super::letter::{Says, read};
use super::{Node, Question, Table, Unreachable};

/// How often changed costs are published. Any other change is published at once.
const COSTS_PERIOD: Duration = Duration::from_secs(10);
/// Well within the time for which the broker keeps a card.
const CARD_REFRESH: Duration = Duration::from_secs(600);
const SWEEP_PERIOD: Duration = Duration::from_secs(30);
/// A node cosigns for this many of those whose names follow its own, so that the work does not grow with the cluster.
const MAX_WITNESSED: usize = 8;

fn digest(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..16])
}

/// The card that was last published.
pub(super) struct Published {
    /// When the node had joined. The broker may have lost the card since.
    joined: Instant,
    digest_without_costs: String,
    written: Instant,
    compared: Instant,
}

#[derive(Default)]
pub(super) struct Watch {
    /// The time of joining for which this node has let go of what others adopted.
    joined: Option<Instant>,
    /// When the jobs of others were last looked at, and which nodes were there.
    swept: Option<(Instant, Vec<String>)>,
}

impl Node {
    pub(super) fn publish_card(&self, last: &mut Option<Published>) -> Result<(), Unreachable> {
        let (nodes, now) = (self.nodes(), Instant::now());
        let Some((joined, _)) = nodes.peers.link() else { return Ok(()) };
        let json = |with_costs| {
            serde_json::to_vec(&Card::of(self.desk.engine(), nodes, with_costs)).expect("it is plain data")
        };
        let digest_without_costs = digest(&json(false));
        let is_current = |last: &&mut Published| {
            last.joined == joined
                && last.digest_without_costs == digest_without_costs
                && now - last.written < CARD_REFRESH
        };
        let current = last.as_mut().filter(is_current);
        if current.as_ref().is_some_and(|last| now - last.compared < COSTS_PERIOD) {
            return Ok(());
        }
        let card = json(true);
        if let Some(last) = current.filter(|_| *nodes.card_digest.lock().unwrap() == digest(&card)) {
            last.compared = now;
            return Ok(());
        }
        nodes.network()?.write(Table::Cards, &nodes.name, &card)?;
        *nodes.card_digest.lock().unwrap() = digest(&card);
        *last = Some(Published { joined, digest_without_costs, written: now, compared: now });
        Ok(())
    }

    /// Fetches each card that a pulse has announced.
    pub(super) fn fetch_cards(&self) -> Result<(), Unreachable> {
        let nodes = self.nodes();
        let peers = nodes.peers.all();
        let changed = peers.iter().filter(|(_, peer)| peer.is_live() && peer.card_digest != peer.pulse.card_digest);
        let changed: Vec<_> = changed.map(|(name, peer)| (name.clone(), peer.pulse.clone())).collect();
        drop(peers);
        for (name, pulse) in changed {
            let Some(row) = nodes.network()?.read(Table::Cards, &name)? else { continue };
            let card = read::<Card>(&row.value);
            let fault = match card
                .as_ref()
                .map(|card| (card.keys.origin() == pulse.origin).then(|| nodes.witness.meet(&card.keys)))
            {
                Ok(Some(Ok(()))) => None,
                // It is still the card of the last node of that name.
                Ok(None) => continue,
                Ok(Some(Err(WitnessError::Own(error)))) => return Err(Unreachable(error.to_string())),
                Ok(Some(Err(refusal))) => Some(refusal.to_string()),
                Err(error) => Some(error.detail.clone()),
            };
            self.note_fault(&name, fault);
            nodes.peers.change(&name, |peer| {
                peer.card = card.ok().map(Arc::new).or(peer.card.take());
                peer.card_digest = pulse.card_digest;
            });
        }
        Ok(())
    }

    /// Cosigns each new checkpoint that its node proves to extend the last.
    pub(super) fn cosign(&self) -> Result<(), Unreachable> {
        let nodes = self.nodes();
        let peers = nodes.peers.all();
        let ring = peers.range(nodes.name.clone()..).chain(peers.range(..nodes.name.clone()));
        let sound = ring.filter(|(_, peer)| peer.is_understood() && peer.card.is_some() && peer.fault.is_none());
        let watched = sound.take(MAX_WITNESSED);
        let watched: Vec<_> = watched.map(|(name, peer)| (name.clone(), peer.pulse.clone())).collect();
        drop(peers);
        for (name, Pulse { origin, checkpoint, .. }) in watched {
            let Some(challenge) = nodes.witness.challenge(&origin, &checkpoint) else { continue };
            let answer = nodes.ask_first(Some(&name), &Question::Extension(challenge));
            let Some(Ok(extension)) = answer.map(|answer| read(&answer?)) else { continue };
            match nodes.witness.cosign(&origin, challenge, &extension) {
                Ok(cosigned) => nodes.tell(Some(&name), "", Says::Cosigned, cosigned.as_bytes()),
                Err(WitnessError::Own(error)) => return Err(Unreachable(error.to_string())),
                Err(refusal) => self.note_fault(&name, Some(refusal.to_string())),
            }
        }
        Ok(())
    }

    fn note_fault(&self, name: &str, fault: Option<String>) {
        self.nodes().peers.change(name, |peer| {
            if let Some(fault) = fault.as_ref().filter(|_| peer.fault != fault) {
                tracing::error!(node = name, "a node gets no more work: {fault}");
            }
            peer.fault = fault;
        });
    }

    /// Sweeps when a node has come or gone, and now and then.
    pub(super) fn watch_over_jobs(&self, Watch { joined, swept: last }: &mut Watch) -> Result<(), Unreachable> {
        let nodes = self.nodes();
        nodes.guests.stop_the_forgotten();
        nodes.peers.forget_the_gone();
        if let Some((since, _)) = nodes.peers.link().filter(|&(since, _)| Some(since) != *joined) {
            self.let_go()?;
            *joined = Some(since);
        }
        if !nodes.peers.is_settled() || self.desk.engine().check_ready().is_err() {
            *last = None;
            return Ok(());
        }
        let live: Vec<_> =
            nodes.peers.all().iter().filter(|(_, peer)| peer.is_live()).map(|(name, _)| name.clone()).collect();
        if last.as_ref().is_none_or(|(at, were_live)| at.elapsed() > SWEEP_PERIOD || *were_live != live) {
            self.sweep()?;
            *last = Some((Instant::now(), live));
        }
        Ok(())
    }
}
