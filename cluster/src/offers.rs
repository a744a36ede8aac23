//! What the fabrics of other nodes ask for a job, worked out from their descriptors and heartbeats.

use joulemux_engine::{FabricDescriptor, JobCost};
use joulemux_protocol::{FabricStatus, JobRequest, Prompt, Task};
use joulemux_scheduler::{Link, Offer, Power, Quote};

use crate::descriptor::NodeDescriptor;
use crate::network::Network;
use crate::registry::Peer;

/// A token's part of a response and its transcript.
const RESPONSE_BYTES_PER_TOKEN: u64 = 24;
/// An id of five digits and a comma.
const REQUEST_BYTES_PER_TOKEN: u64 = 6;
/// A request without its operands or its prompt.
const REQUEST_FIELD_BYTES: u64 = 100;

/// An offer for each fabric of each other node. `avoid` may give a reason to leave a node out.
pub(crate) fn remote_offers(
    network: &Network,
    host_power: &Power,
    request: &JobRequest,
    cost: &JobCost,
    avoid: impl Fn(&str) -> Option<String>,
) -> Vec<Offer> {
    let registry = &network.registry;
    let now = network.clock.now();
    let joined = registry.check_joined();
    let round_trip_us = registry.connection().map_or(0, |connection| connection.round_trip_us);
    let link = Link { host: host_power, round_trip_us };
    let request_bytes = request_bytes(request);
    let mut offers = Vec::new();
    for (node, peer) in registry.peers().iter() {
        let Some(descriptor) = &peer.descriptor else { continue };
        let excluded = peer.exclusion(&joined, now).map(|exclusion| exclusion.reason).or_else(|| avoid(node));
        let transfer = link.quote(request_bytes + moved_bytes(cost, descriptor));
        for fabric in &descriptor.fabrics {
            let id = format!("{node}/{}", fabric.report.id);
            let quoted = match &excluded {
                Some(reason) => Err(reason.clone()),
                None => quote(cost, peer, descriptor, fabric),
            };
            offers.push(match quoted {
                Ok((quote, queue_us)) => Offer::priced(&id, quote.plus(&transfer), queue_us),
                Err(reason) => Offer::unusable(&id, reason),
            });
        }
    }
    offers
}

/// The price on a fabric, and the time that the job would wait there.
fn quote(
    cost: &JobCost,
    peer: &Peer,
    descriptor: &NodeDescriptor,
    fabric: &FabricDescriptor,
) -> Result<(Quote, u64), String> {
    let report = &fabric.report;
    let (Some(&queue), FabricStatus::Admitted) = (peer.heartbeat.queues.get(&report.id), report.status) else {
        return Err(report.reason.clone().unwrap_or("it is not admitted".into()));
    };
    if let JobCost::Generation { name, model, .. } = cost {
        descriptor.check_model(name, model)?;
    }
    let (quote, queue_us) = cost.quote(&descriptor.host_power, fabric, queue).ok_or("it is not calibrated for this")?;
    Ok((quote, queue_us + peer.sent_us.get(&report.id).unwrap_or(&0)))
}

/// About the size of the request's JSON.
fn request_bytes(request: &JobRequest) -> u64 {
    let content_bytes = match &request.task {
        Task::Tensor(task) => task.operands.fields().iter().map(|(_, operand)| operand.text_bytes()).sum(),
        Task::Decode(task) => match &task.prompt {
            Prompt::Text(text) => text.len() as u64,
            Prompt::Tokens(tokens) => tokens.len() as u64 * REQUEST_BYTES_PER_TOKEN,
            Prompt::Chat { messages, .. } => messages.iter().map(|message| message.content.len() as u64).sum(),
        },
    };
    REQUEST_FIELD_BYTES + content_bytes
}

/// What travels beside the request: the result, and the stored operands that the node lacks.
fn moved_bytes(cost: &JobCost, descriptor: &NodeDescriptor) -> u64 {
    match cost {
        JobCost::Tensor { moved_bytes, weight: Some(weight), .. }
            if !descriptor.fabrics.iter().any(|fabric| fabric.weights.contains(&weight.key)) =>
        {
            moved_bytes + weight.size_bytes
        }
        JobCost::Tensor { moved_bytes, .. } => *moved_bytes,
        JobCost::Generation { prompt_tokens, steps, .. } => {
            (u64::from(*prompt_tokens) + u64::from(*steps)) * RESPONSE_BYTES_PER_TOKEN
        }
    }
}
