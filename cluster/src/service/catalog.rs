//! The models and fabrics of the other nodes, as a caller is told of them.

use std::collections::{BTreeMap, BTreeSet};

use joulemux_engine::ModelDescriptor;
use joulemux_protocol::{ErrorCode, FabricReport, FabricStatus, JobError};

use crate::network::Network;
use crate::transport::TransportError;

/// A model that this node lacks for the reason in `error`.
pub(super) fn find_remote_model(network: &Network, name: &str, error: JobError) -> Result<ModelDescriptor, JobError> {
    if error.code != ErrorCode::NotFound {
        return Err(error);
    }
    if let Some(model) = most_served_version(network, name) {
        return Ok(model);
    }
    let registry = &network.registry;
    let now = network.clock.now();
    // One view answers both, or a node that became ready in between would be missed by each.
    let peers = registry.peers();
    let is_listed = peers.values().flat_map(|peer| &peer.descriptor).any(|node| node.models.contains_key(name));
    let is_one_starting = peers.values().any(|peer| peer.is_starting(now));
    drop(peers);
    let cause = match registry.check_joined() {
        Err(TransportError(cause)) => cause,
        Ok(()) if is_listed => "no node that serves it takes jobs now".into(),
        Ok(()) if is_one_starting => "another node is still starting".into(),
        Ok(()) if !registry.is_settled() => "the other nodes may not all have been heard yet".into(),
        Ok(()) => return Err(error),
    };
    Err(JobError::new(ErrorCode::Unavailable, format!("the model {name:?} is not served on this node, and {cause}")))
}

/// A model as most of the nodes that take jobs have it.
fn most_served_version(network: &Network, name: &str) -> Option<ModelDescriptor> {
    let now = network.clock.now();
    let joined = network.registry.check_joined();
    let peers = network.registry.peers();
    let usable = peers.values().filter(|peer| peer.exclusion(&joined, now).is_none());
    let mut versions: Vec<(&ModelDescriptor, usize)> = Vec::new();
    for model in usable.filter_map(|peer| peer.descriptor.as_ref()?.models.get(name)) {
        match versions.iter_mut().find(|(known, _)| *known == model) {
            Some((_, count)) => *count += 1,
            None => versions.push((model, 1)),
        }
    }
    versions.into_iter().rev().max_by_key(|&(_, count)| count).map(|(model, _)| model.clone())
}

/// The models that other nodes can run now.
pub(super) fn remote_model_names(network: &Network) -> BTreeSet<String> {
    let now = network.clock.now();
    let joined = network.registry.check_joined();
    let peers = network.registry.peers();
    let usable = peers.values().filter(|peer| peer.exclusion(&joined, now).is_none());
    usable.flat_map(|peer| &peer.descriptor).flat_map(|node| node.models.keys().cloned()).collect()
}

/// The open fabrics of the other nodes.
pub(super) fn remote_fabrics(network: &Network, own_models: &BTreeMap<String, ModelDescriptor>) -> Vec<FabricReport> {
    let now = network.clock.now();
    let joined = network.registry.check_joined();
    let mut reports = Vec::new();
    for (node, peer) in network.registry.peers().iter() {
        let Some(descriptor) = &peer.descriptor else { continue };
        let mut shared_models = own_models.iter().filter(|(name, _)| descriptor.models.contains_key(*name));
        let model_difference = shared_models.find_map(|(name, model)| descriptor.check_model(name, model).err());
        for fabric in &descriptor.fabrics {
            let mut report = fabric.report.clone();
            report.power_mw = peer.heartbeat.queues.get(&report.id).and_then(|queue| queue.power_mw);
            report.id = format!("{node}/{}", report.id);
            report.node = Some(node.clone());
            if let Some(meter) = &mut report.meter {
                meter.domain = format!("{node}/{}", meter.domain);
            }
            if let Some(exclusion) = peer.exclusion(&joined, now) {
                report.status = exclusion.status;
                report.power_mw = None;
                report.reason = Some(exclusion.reason);
                report.fix = Some(exclusion.fix.into());
            } else if let (Some(difference), FabricStatus::Admitted) = (&model_difference, report.status) {
                report.reason = Some(format!("it gets no job for one model, because {difference}"));
                report.fix = Some("serve the same files under that name on every node".into());
            }
            reports.push(report);
        }
    }
    reports
}
