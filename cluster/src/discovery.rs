//! Publishing this node's descriptor, and fetching those that the others' heartbeats announce.

use std::sync::Arc;
use std::time::{Duration, Instant};

use joulemux_receipts::WitnessError;
use joulemux_scheduler::Costs;
use sha2::{Digest, Sha256};

use crate::descriptor::NodeDescriptor;
use crate::machine::LocalMachine;
use crate::message::{decode, encode};
use crate::network::Network;
use crate::transport::{Table, TransportError};

/// How often changed costs are published. Any other change is published at once.
const COSTS_PERIOD: Duration = Duration::from_secs(10);
/// Well within the time for which the broker keeps a descriptor.
const REFRESH_PERIOD: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct DescriptorPublisher {
    last: Option<Published>,
}

struct Published {
    /// The start of the connection in which it was written. In a later one, the broker may have lost it.
    connected_since: Instant,
    digest: String,
    digest_without_costs: String,
    written_at: Instant,
    costs_compared_at: Instant,
}

impl DescriptorPublisher {
    /// Returns the descriptor's digest if it has written a new one.
    pub(crate) fn publish(
        &mut self,
        network: &Network,
        machine: &dyn LocalMachine,
    ) -> Result<Option<String>, TransportError> {
        let Some(connection) = network.registry.connection() else { return Ok(None) };
        let now = network.clock.now();
        // Asked first, so that a descriptor that claims to be ready lacks nothing.
        let ready_since_start_us = machine.check_ready().is_ok().then_some(network.started_us);
        let mut descriptor = NodeDescriptor { ready_since_start_us, ..machine.describe() };

        // Costs change with every job, so the descriptor without them shows whether anything else has.
        let costs: Vec<Costs> = descriptor.fabrics.iter_mut().map(|fabric| std::mem::take(&mut fabric.costs)).collect();
        let digest_without_costs = digest_of(&encode(&descriptor));
        let current = self.last.as_mut().filter(|last| {
            last.connected_since == connection.since
                && last.digest_without_costs == digest_without_costs
                && now - last.written_at < REFRESH_PERIOD
        });
        if current.as_ref().is_some_and(|last| now - last.costs_compared_at < COSTS_PERIOD) {
            return Ok(None);
        }
        for (fabric, costs) in descriptor.fabrics.iter_mut().zip(costs) {
            fabric.costs = costs;
        }
        let json = encode(&descriptor);
        let digest = digest_of(&json);
        if let Some(last) = current.filter(|last| last.digest == digest) {
            last.costs_compared_at = now;
            return Ok(None);
        }
        network.broker()?.write(Table::Descriptors, &network.name, &json)?;
        self.last = Some(Published {
            connected_since: connection.since,
            digest: digest.clone(),
            digest_without_costs,
            written_at: now,
            costs_compared_at: now,
        });
        Ok(Some(digest))
    }
}

fn digest_of(json: &[u8]) -> String {
    hex::encode(&Sha256::digest(json)[..16])
}

/// Fetches each descriptor that a heartbeat has announced.
pub(crate) fn fetch_descriptors(network: &Network, machine: &dyn LocalMachine) -> Result<(), TransportError> {
    let now = network.clock.now();
    let mut announced = Vec::new();
    for (name, peer) in network.registry.peers().iter() {
        if peer.is_live(now) && peer.descriptor_digest != peer.heartbeat.descriptor_digest {
            announced.push((name.clone(), peer.heartbeat.clone()));
        }
    }
    for (name, heartbeat) in announced {
        let Some(row) = network.broker()?.read(Table::Descriptors, &name)? else { continue };
        let descriptor = decode::<NodeDescriptor>(&row.value);
        let distrust = match &descriptor {
            // It is still the descriptor of the last node of that name.
            Ok(NodeDescriptor { keys: Some(keys), .. }) if keys.origin() != heartbeat.origin => continue,
            Ok(descriptor) => match machine.meet(descriptor.keys.as_ref()) {
                Ok(()) => None,
                Err(WitnessError::Own(error)) => return Err(TransportError(error.to_string())),
                Err(refusal) => Some(refusal.to_string()),
            },
            Err(error) => Some(error.detail.clone()),
        };
        network.registry.set_distrust(&name, distrust);
        network.registry.update_peer(&name, |peer| {
            if let Ok(descriptor) = descriptor {
                peer.descriptor = Some(Arc::new(descriptor));
            }
            peer.descriptor_digest = heartbeat.descriptor_digest;
        });
    }
    Ok(())
}
