//! The names of fabrics as they cross between nodes: `cpu` on the node `a` is `a/cpu` anywhere else.

use joulemux_protocol::{CrossCheckVerdict, JobRequest, Receipt, Task};
use joulemux_scheduler::{absolute_id, absolute_name};

use crate::message::Attempt;

/// Rewrites a request so that on `node` it means what it meant on its policy's node. One that has none arrived here.
pub(crate) fn localize_request(request: &mut JobRequest, node: &str) {
    let written_on = request.policy.node.get_or_insert_with(|| node.into());
    if written_on == node {
        return;
    }
    if let Task::Decode(task) = &mut request.task {
        for name in &mut task.schedule {
            *name = absolute_name(written_on, name);
        }
    }
    request.policy = request.policy.read_on(node);
}

/// Makes a receipt that of this attempt. If the job is another node's, every fabric is named with its node.
pub(crate) fn label_receipt(receipt: &mut Receipt, attempt: &Attempt) {
    let node = &attempt.node;
    receipt.node = Some(node.clone());
    receipt.attempt = Some(attempt.number);
    receipt.sent_by.clone_from(&attempt.sent_by);
    if attempt.sent_by.is_none() {
        return;
    }
    let ids = (receipt.fabric.iter_mut())
        .chain(receipt.fabrics.iter_mut().map(|fabric| &mut fabric.id))
        .chain(receipt.failures.iter_mut().map(|failure| &mut failure.fabric))
        .chain(receipt.energy.iter_mut().flat_map(|energy| &mut energy.parts).map(|part| &mut part.fabric))
        .chain(receipt.steps.iter_mut().flatten().map(|run| &mut run.fabric));
    for id in ids {
        *id = absolute_id(node, id);
    }
    let reroutes = receipt.reroutes.iter_mut().flatten().map(|reroute| &mut reroute.decision);
    for decision in receipt.route.iter_mut().chain(reroutes) {
        *decision = decision.clone().made_on(node);
    }
    if let Some(verdict) = &mut receipt.cross_check {
        label_verdict(verdict, node);
    }
}

/// Names the fabrics of a verdict that was reached on `node` as every node knows them.
pub(crate) fn label_verdict(verdict: &mut CrossCheckVerdict, node: &str) {
    verdict.fabric = absolute_id(node, &verdict.fabric);
    for id in &mut verdict.quarantined {
        *id = absolute_id(node, id);
    }
}
