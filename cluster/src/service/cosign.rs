//! Cosigning the checkpoints of other nodes' logs.

use joulemux_receipts::{Witness, WitnessError};

use crate::descriptor::Heartbeat;
use crate::message::{MessageBody, Question, Reply};
use crate::network::Network;
use crate::transport::{Recipient, TransportError};

/// A node cosigns for this many of those whose names follow its own, so that the work does not grow with the cluster.
const MAX_WITNESSED_NODES: usize = 8;

/// Cosigns each new checkpoint that its node proves to extend the last.
pub(super) fn cosign_checkpoints(network: &Network, witness: &Witness) -> Result<(), TransportError> {
    for (name, Heartbeat { origin, checkpoint, .. }) in witnessed_nodes(network) {
        let to = Recipient::Node(&name);
        let Some(challenge) = witness.challenge(&origin, &checkpoint) else { continue };
        let Some(Ok(Reply::Extension(extension))) = network.ask_first(to, Question::Extension(challenge)) else {
            continue;
        };
        match witness.cosign(&origin, challenge, &extension) {
            // No topic, since the reply is of no use.
            Ok(cosigned) => network.send(to, "", MessageBody::Question(Question::KeepCosigned(cosigned))),
            Err(WitnessError::Own(error)) => return Err(TransportError(error.to_string())),
            Err(refusal) => network.registry.set_distrust(&name, Some(refusal.to_string())),
        }
    }
    Ok(())
}

fn witnessed_nodes(network: &Network) -> Vec<(String, Heartbeat)> {
    let now = network.clock.now();
    let peers = network.registry.peers();
    let ring = peers.range(network.name.clone()..).chain(peers.range(..network.name.clone()));
    ring.filter(|(_, peer)| peer.answers_questions(now) && peer.is_trusted())
        .take(MAX_WITNESSED_NODES)
        .map(|(name, peer)| (name.clone(), peer.heartbeat.clone()))
        .collect()
}
