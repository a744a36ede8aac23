//! This node's copy of the registry, and whether it is in touch with it.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_scheduler::Policy;
use serde::Serialize;

use super::card::{Card, FabricCard, PROTOCOL, Pulse};
use super::{EXPIRY, Unreachable};
use crate::Status;

/// A node that has gone is listed, with the reason, for this long.
const MOURNING: Duration = Duration::from_secs(600);

/// A node's name, and whether it is in touch with the others.
#[derive(Clone, Debug, Serialize)]
pub struct Membership {
    node: String,
    joined: bool,
    reason: Option<String>,
}

impl Membership {
    /// This node's name.
    pub fn node(&self) -> &str {
        &self.node
    }
}

#[derive(Clone, Default)]
enum Standing {
    /// The first try is under way.
    #[default]
    Joining,
    Joined {
        since: Instant,
        round_trip_us: u64,
    },
    Apart(String),
}

pub(super) struct Peer {
    pub(super) pulse: Pulse,
    pub(super) heard: Instant,
    has_left: bool,
    pub(super) card: Option<Arc<Card>>,
    /// Of the last card that was fetched, whether or not it could be read.
    pub(super) card_digest: String,
    /// Why its card or its log is not accepted.
    pub(super) fault: Option<String>,
    /// The expected time of what this node has sent to each fabric since the last pulse.
    pub(super) sent_us: BTreeMap<String, u64>,
}

/// Why a node gets no work, and what to do about it.
pub(super) struct Exclusion {
    pub(super) status: Status,
    pub(super) reason: String,
    pub(super) fix: &'static str,
}

impl Peer {
    pub(super) fn is_live(&self) -> bool {
        !self.has_left && self.heard.elapsed() < EXPIRY
    }

    /// Whether the card that shows all that it offers is yet to come.
    pub(super) fn is_starting(&self) -> bool {
        self.is_live() && self.card.as_ref().is_none_or(|card| card.ready_since_start_us != Some(self.pulse.started_us))
    }

    /// Whether it can be asked questions.
    pub(super) fn is_understood(&self) -> bool {
        self.is_live() && self.pulse.protocol == PROTOCOL
    }

    pub(super) fn exclusion(&self, link: &Result<(), Unreachable>) -> Option<Exclusion> {
        const UPGRADE: &str = "run the same version of joulemux on every node";
        let (protocol, arithmetic) = (self.pulse.protocol, self.card.as_ref().map(|card| card.arithmetic_version));
        let (status, reason, fix) = if let Err(Unreachable(cause)) = link {
            (Status::Unavailable, cause.clone(), "check the NATS server; this node joins again by itself")
        } else if self.has_left {
            (Status::Unavailable, "its node has left".into(), "start that node")
        } else if !self.is_live() {
            let reason = format!("its node has been silent for {} s", self.heard.elapsed().as_secs());
            (Status::Unavailable, reason, "check that node, and its way to the NATS server")
        } else if protocol != PROTOCOL {
            (Status::Refused, format!("its node has cluster protocol {protocol}, and this one {PROTOCOL}"), UPGRADE)
        } else if let Some(version) = arithmetic.filter(|&version| version != ARITHMETIC_VERSION) {
            let reason = format!("its node has arithmetic version {version}, and this one {ARITHMETIC_VERSION}");
            (Status::Refused, reason, UPGRADE)
        } else if let Some(fault) = &self.fault {
            let fix = "audit that node's log, and start it on an empty data folder";
            (Status::Refused, format!("its node is not trusted: {fault}"), fix)
        } else {
            let starting = || self.is_starting().then(|| "its node is starting".into());
            (Status::Unavailable, self.pulse.closed.clone().or_else(starting)?, "wait for that node")
        };
        Some(Exclusion { status, reason, fix })
    }
}

#[derive(Default)]
pub(super) struct Peers {
    standing: Mutex<Standing>,
    changed: Condvar,
    by_name: RwLock<BTreeMap<String, Peer>>,
}

impl Peers {
    pub(super) fn all(&self) -> RwLockReadGuard<'_, BTreeMap<String, Peer>> {
        self.by_name.read().unwrap()
    }

    pub(super) fn change(&self, name: &str, change: impl FnOnce(&mut Peer)) {
        self.by_name.write().unwrap().get_mut(name).map(change);
    }

    pub(super) fn is_live(&self, name: &str) -> bool {
        self.all().get(name).is_some_and(Peer::is_live)
    }

    /// Whether a node that takes no job for now, but may again, has a fabric for this policy.
    pub(super) fn may_return_for(&self, policy: &Policy) -> bool {
        self.all().iter().any(|(node, peer)| {
            let is_wanted = |fabric: &FabricCard| {
                let id = format!("{node}/{}", fabric.report.id);
                policy.pin.iter().all(|pin| policy.names(pin, &id))
                    && !policy.exclude.iter().any(|name| policy.names(name, &id))
            };
            // One that is starting has not listed all its fabrics.
            let may_have_one = peer.is_starting() || peer.card.iter().any(|card| card.fabrics.iter().any(is_wanted));
            may_have_one && peer.exclusion(&Ok(())).is_some_and(|exclusion| exclusion.status == Status::Unavailable)
        })
    }

    pub(super) fn started_us(&self, name: &str) -> Option<u64> {
        self.all().get(name).map(|peer| peer.pulse.started_us)
    }

    /// Takes a pulse, or its removal. Returns whether there is a new card to fetch.
    pub(super) fn hear(&self, name: &str, pulse: Option<Pulse>) -> bool {
        let Some(pulse) = pulse else {
            self.change(name, |peer| peer.has_left = true);
            return false;
        };
        let mut peers = self.by_name.write().unwrap();
        let old = peers.remove(name).filter(|old| old.pulse.origin == pulse.origin);
        let (card, card_digest, fault) = old.map(|old| (old.card, old.card_digest, old.fault)).unwrap_or_default();
        let (is_news, heard, sent_us) = (card_digest != pulse.card_digest, Instant::now(), BTreeMap::new());
        peers.insert(name.into(), Peer { pulse, heard, has_left: false, card, card_digest, fault, sent_us });
        is_news
    }

    pub(super) fn forget_the_gone(&self) {
        if self.is_settled() {
            self.by_name.write().unwrap().retain(|_, peer| peer.heard.elapsed() < MOURNING);
        }
    }

    /// Notes a pulse of this node's own, which took so long, or why it failed.
    pub(super) fn note_link(&self, round_trip: Result<Duration, Unreachable>) {
        let mut standing = self.standing();
        *standing = match (round_trip.map(|time| time.as_micros() as u64), &*standing) {
            (Err(Unreachable(cause)), _) => Standing::Apart(cause),
            // A slow pulse is mostly a busy host, so the figure rises slowly and falls at once.
            (Ok(new_us), &Standing::Joined { since, round_trip_us }) => {
                Standing::Joined { since, round_trip_us: new_us.min(round_trip_us + round_trip_us / 8 + 1) }
            }
            (Ok(round_trip_us), _) => Standing::Joined { since: Instant::now(), round_trip_us },
        };
        self.changed.notify_all();
    }

    pub(super) fn check_joined(&self) -> Result<(), Unreachable> {
        match &*self.standing() {
            Standing::Joined { .. } => Ok(()),
            Standing::Joining => Err(Unreachable("this node is still joining the others".into())),
            Standing::Apart(cause) => Err(Unreachable(cause.clone())),
        }
    }

    /// Returns once the first try at joining has ended.
    pub(super) fn await_first_try(&self) {
        drop(self.changed.wait_timeout_while(self.standing(), EXPIRY, |now| matches!(now, Standing::Joining)));
    }

    /// When this node last joined, and the time to the broker and back.
    pub(super) fn link(&self) -> Option<(Instant, u64)> {
        let Standing::Joined { since, round_trip_us } = *self.standing() else { return None };
        Some((since, round_trip_us))
    }

    /// Whether every node that runs has had the time to be heard, so that one that was not is really gone.
    pub(super) fn is_settled(&self) -> bool {
        self.link().is_some_and(|(since, _)| since.elapsed() > EXPIRY)
    }

    pub(super) fn membership(&self, node: &str) -> Membership {
        let reason = self.check_joined().err().map(|Unreachable(cause)| cause);
        Membership { node: node.into(), joined: reason.is_none(), reason }
    }

    fn standing(&self) -> MutexGuard<'_, Standing> {
        self.standing.lock().unwrap()
    }
}
