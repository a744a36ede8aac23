//! This node's copy of the registry of nodes, and whether it is in touch with the broker.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_protocol::{FabricStatus, Policy};

use crate::clock::{Clock, Monitor};
use crate::descriptor::{Heartbeat, NodeDescriptor, PROTOCOL_VERSION};
use crate::transport::{SILENCE_TIMEOUT, TransportError};

/// A node that has gone is listed, with the reason, for this long.
const GONE_PEER_LIFETIME: Duration = Duration::from_secs(600);

/// Another node, as it was last heard.
pub(crate) struct Peer {
    pub(crate) heartbeat: Heartbeat,
    pub(crate) heard_at: Instant,
    has_left: bool,
    pub(crate) descriptor: Option<Arc<NodeDescriptor>>,
    /// Of the last descriptor that was fetched, whether or not it could be read.
    pub(crate) descriptor_digest: String,
    /// Why its descriptor or its log is not accepted.
    distrust: Option<String>,
    /// The expected time of what this node has sent to each fabric since the last heartbeat.
    pub(crate) sent_us: BTreeMap<String, u64>,
}

/// Why a node gets no work, and what to do about it.
pub(crate) struct Exclusion {
    pub(crate) status: FabricStatus,
    pub(crate) reason: String,
    pub(crate) fix: &'static str,
}

impl Exclusion {
    fn unavailable(reason: impl Into<String>, fix: &'static str) -> Self {
        Self { status: FabricStatus::Unavailable, reason: reason.into(), fix }
    }

    fn refused(reason: String, fix: &'static str) -> Self {
        Self { status: FabricStatus::Refused, reason, fix }
    }
}

impl Peer {
    pub(crate) fn is_live(&self, now: Instant) -> bool {
        !self.has_left && now - self.heard_at < SILENCE_TIMEOUT
    }

    /// Whether the descriptor that shows all that it offers is yet to come.
    pub(crate) fn is_starting(&self, now: Instant) -> bool {
        let ready_since_start_us = self.descriptor.as_ref().and_then(|descriptor| descriptor.ready_since_start_us);
        self.is_live(now) && ready_since_start_us != Some(self.heartbeat.started_us)
    }

    pub(crate) fn answers_questions(&self, now: Instant) -> bool {
        self.is_live(now) && self.heartbeat.protocol == PROTOCOL_VERSION
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.descriptor.is_some() && self.distrust.is_none()
    }

    /// `joined` is whether this node itself is in touch with the broker.
    pub(crate) fn exclusion(&self, joined: &Result<(), TransportError>, now: Instant) -> Option<Exclusion> {
        const UPGRADE: &str = "run the same version of joulemux on every node";
        const WAIT: &str = "wait for that node";
        if let Err(TransportError(cause)) = joined {
            return Some(Exclusion::unavailable(cause, "check the NATS server; this node joins again by itself"));
        }
        if self.has_left {
            return Some(Exclusion::unavailable("its node has left", "start that node"));
        }
        if !self.is_live(now) {
            let reason = format!("its node has been silent for {} s", (now - self.heard_at).as_secs());
            return Some(Exclusion::unavailable(reason, "check that node, and its way to the NATS server"));
        }
        let protocol = self.heartbeat.protocol;
        if protocol != PROTOCOL_VERSION {
            let reason = format!("its node has cluster protocol {protocol}, and this one {PROTOCOL_VERSION}");
            return Some(Exclusion::refused(reason, UPGRADE));
        }
        if let Some(version) = self.descriptor.as_ref().map(|descriptor| descriptor.arithmetic_version)
            && version != ARITHMETIC_VERSION
        {
            let reason = format!("its node has arithmetic version {version}, and this one {ARITHMETIC_VERSION}");
            return Some(Exclusion::refused(reason, UPGRADE));
        }
        if let Some(cause) = &self.distrust {
            let fix = "audit that node's log, and start it on an empty data folder";
            return Some(Exclusion::refused(format!("its node is not trusted: {cause}"), fix));
        }
        if let Some(reason) = &self.heartbeat.closed {
            return Some(Exclusion::unavailable(reason, WAIT));
        }
        self.is_starting(now).then(|| Exclusion::unavailable("its node is starting", WAIT))
    }

    fn has_fabric_for(&self, node: &str, policy: &Policy) -> bool {
        self.descriptor.iter().flat_map(|descriptor| &descriptor.fabrics).any(|fabric| {
            let id = format!("{node}/{}", fabric.report.id);
            policy.pin.as_ref().is_none_or(|pin| policy.names(pin, &id))
                && !policy.exclude.iter().any(|name| policy.names(name, &id))
        })
    }
}

/// This node's unbroken contact with the broker.
#[derive(Clone, Copy)]
pub(crate) struct Connection {
    pub(crate) since: Instant,
    /// To the broker and back.
    pub(crate) round_trip_us: u64,
}

enum ConnectionState {
    /// The first try is under way.
    Joining,
    Joined(Connection),
    Disconnected(TransportError),
}

pub(crate) struct Registry {
    clock: Arc<dyn Clock>,
    state: Monitor<ConnectionState>,
    peers: RwLock<BTreeMap<String, Peer>>,
}

impl Registry {
    pub(crate) fn new(clock: &Arc<dyn Clock>) -> Self {
        Self {
            clock: Arc::clone(clock),
            state: Monitor::new(clock, ConnectionState::Joining),
            peers: RwLock::default(),
        }
    }

    pub(crate) fn peers(&self) -> RwLockReadGuard<'_, BTreeMap<String, Peer>> {
        self.peers.read().unwrap()
    }

    pub(crate) fn update_peer(&self, name: &str, change: impl FnOnce(&mut Peer)) {
        if let Some(peer) = self.peers.write().unwrap().get_mut(name) {
            change(peer);
        }
    }

    pub(crate) fn is_live(&self, name: &str) -> bool {
        self.peers().get(name).is_some_and(|peer| peer.is_live(self.clock.now()))
    }

    pub(crate) fn live_peers(&self) -> Vec<String> {
        let now = self.clock.now();
        self.peers().iter().filter(|(_, peer)| peer.is_live(now)).map(|(name, _)| name.clone()).collect()
    }

    pub(crate) fn started_us(&self, name: &str) -> Option<u64> {
        self.peers().get(name).map(|peer| peer.heartbeat.started_us)
    }

    /// Whether a node that takes no job for now, but may again, has a fabric for this policy.
    pub(crate) fn may_return_for(&self, policy: &Policy) -> bool {
        let now = self.clock.now();
        self.peers().iter().any(|(node, peer)| {
            let status = peer.exclusion(&Ok(()), now).map(|exclusion| exclusion.status);
            // One that is starting has not listed all its fabrics.
            status == Some(FabricStatus::Unavailable) && (peer.is_starting(now) || peer.has_fabric_for(node, policy))
        })
    }

    /// Returns whether there is a new descriptor to fetch.
    pub(crate) fn record_heartbeat(&self, name: &str, heartbeat: Heartbeat) -> bool {
        let mut peer = Peer {
            heartbeat,
            heard_at: self.clock.now(),
            has_left: false,
            descriptor: None,
            descriptor_digest: String::new(),
            distrust: None,
            sent_us: BTreeMap::new(),
        };
        let mut peers = self.peers.write().unwrap();
        // With another log, it is a new node that has an old one's name.
        if let Some(known) = peers.remove(name)
            && known.heartbeat.origin == peer.heartbeat.origin
        {
            peer.descriptor = known.descriptor;
            peer.descriptor_digest = known.descriptor_digest;
            peer.distrust = known.distrust;
        }
        let has_new_descriptor = peer.descriptor_digest != peer.heartbeat.descriptor_digest;
        peers.insert(name.into(), peer);
        has_new_descriptor
    }

    pub(crate) fn record_departure(&self, name: &str) {
        self.update_peer(name, |peer| peer.has_left = true);
    }

    /// Sets or clears the reason why a node's descriptor or log is not accepted.
    pub(crate) fn set_distrust(&self, name: &str, distrust: Option<String>) {
        self.update_peer(name, |peer| {
            if let Some(cause) = &distrust
                && peer.distrust != distrust
            {
                tracing::error!(node = name, "a node gets no more work: {cause}");
            }
            peer.distrust = distrust;
        });
    }

    pub(crate) fn forget_gone_peers(&self) {
        if self.is_settled() {
            let now = self.clock.now();
            self.peers.write().unwrap().retain(|_, peer| now - peer.heard_at < GONE_PEER_LIFETIME);
        }
    }

    /// Notes that a heartbeat of this node's own was written in this time.
    pub(crate) fn record_round_trip(&self, round_trip: Duration) {
        let round_trip_us = round_trip.as_micros() as u64;
        self.state.update(|state| match state {
            // A slow heartbeat is mostly a busy host, so the figure rises slowly and falls at once.
            ConnectionState::Joined(connection) => {
                let max_us = connection.round_trip_us + connection.round_trip_us / 8 + 1;
                connection.round_trip_us = round_trip_us.min(max_us);
            }
            _ => *state = ConnectionState::Joined(Connection { since: self.clock.now(), round_trip_us }),
        });
    }

    pub(crate) fn record_disconnection(&self, cause: TransportError) {
        self.state.update(|state| *state = ConnectionState::Disconnected(cause));
    }

    pub(crate) fn check_joined(&self) -> Result<(), TransportError> {
        match &*self.state.lock() {
            ConnectionState::Joined(_) => Ok(()),
            ConnectionState::Joining => Err(TransportError("this node is still joining the others".into())),
            ConnectionState::Disconnected(cause) => Err(cause.clone()),
        }
    }

    /// Returns once the first try at joining has ended.
    pub(crate) fn wait_for_first_join(&self) {
        self.state.wait_until(SILENCE_TIMEOUT, |state| !matches!(state, ConnectionState::Joining));
    }

    pub(crate) fn connection(&self) -> Option<Connection> {
        match *self.state.lock() {
            ConnectionState::Joined(connection) => Some(connection),
            _ => None,
        }
    }

    /// Whether every node that runs has had the time to be heard, so that one that was not is really gone.
    pub(crate) fn is_settled(&self) -> bool {
        self.connection().is_some_and(|connection| self.clock.elapsed(connection.since) > SILENCE_TIMEOUT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::SystemClock;
    use crate::message::decode;

    #[test]
    fn a_node_of_protocol_1_is_left_out_with_its_reason() {
        let heartbeat = br#"{"protocol": 1, "origin": "log", "started_us": 5, "card_digest": "ab", "checkpoint": "",
        "closed": null, "loads": {"cpu": {"queue_us": 0, "long_queue_us": 0, "power_mw": null}}}"#;
        let clock: Arc<dyn Clock> = Arc::new(SystemClock);
        let registry = Registry::new(&clock);
        let has_new_descriptor = registry.record_heartbeat("old", decode(heartbeat).unwrap());
        assert!(has_new_descriptor);

        let peer = &registry.peers()["old"];
        let exclusion = peer.exclusion(&Ok(()), peer.heard_at).unwrap();
        assert_eq!(exclusion.status, FabricStatus::Refused);
        assert_eq!(exclusion.reason, "its node has cluster protocol 1, and this one 2");
        assert!(!peer.answers_questions(peer.heard_at));
    }
}
