//! Which job has an idempotency key, among all nodes.
//!
//! A job runs under a key only after the broker has confirmed its claim. A claim is replaced only after the nodes that
//! could have its job have said that they do not. Silence and errors decide nothing, and the caller gets 503.

use joulemux_jobs::{IdempotencyKey, JobMode, still_running};
use joulemux_protocol::{ErrorCode, JobError, JobState, JobStatus, JobSummary};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::context::NodeContext;
use crate::lookup::find_on_broker;
use crate::message::{Question, decode, encode};
use crate::network::{Network, NodeReply};
use crate::transport::{ABSENT, Recipient, Table, TransportError};

/// Each lost round means that another request with this key has come further.
const MAX_ROUNDS: usize = 16;

/// The job that took an idempotency key.
#[derive(Serialize, Deserialize)]
struct KeyClaim {
    key: IdempotencyKey,
    job: JobSummary,
    /// The node that accepted the job. The claims of protocol 1 name none.
    node: Option<String>,
    /// Whether a caller was given the job's result from the broker, so that the job counts even if its node forgets it.
    #[serde(default)]
    was_answered: bool,
}

/// Takes an idempotency key for this node's `job`, and returns `None`. If an earlier job has it, returns what that
/// job's node answers, or else what the broker has of it.
pub(crate) fn claim_key(
    context: &NodeContext,
    caller: &str,
    key: IdempotencyKey,
    job: &JobSummary,
    mode: JobMode,
) -> Result<Option<JobState>, JobError> {
    let network = &*context.network;
    network.registry.wait_for_first_join();
    let row_key = hex::encode(Sha256::new_with_prefix(key.name()).chain_update(caller).finalize());
    let own_claim = KeyClaim { key, job: job.clone(), node: Some(network.name.clone()), was_answered: false };
    for _ in 0..MAX_ROUNDS {
        let row = network.broker().and_then(|broker| broker.read(Table::Keys, &row_key)).map_err(undecided)?;
        let revision = row.as_ref().map_or(ABSENT, |row| row.revision);
        let earlier: Option<KeyClaim> = row.map(|row| decode(&row.value)).transpose()?;

        // All are asked: the job may have been adopted, or its claim may have expired or been lost with the broker.
        let claimed_by = earlier.as_ref().map(|claim| claim.job.id.clone());
        let question = Question::Repeat { caller: caller.into(), key, mode, claimed_by };
        let mut replies = network.ask_until(Recipient::All, question, NodeReply::is_found);
        if let Some(reply) = replies.pop_if(|reply| reply.is_found()) {
            return reply.result?.into_job().map(Some);
        }

        if let Some(mut earlier) = earlier {
            // Its node may be gone, and no other may have adopted its job yet.
            let state = find_on_broker(context, caller, &earlier.job.id).map_err(undecided)?;
            if let Some(state) = state.filter(|state| holds_key(state, mode)) {
                if state.status() == JobStatus::Succeeded && !earlier.was_answered {
                    earlier.was_answered = true;
                    if !replace_claim(network, &row_key, revision, &earlier)? {
                        continue;
                    }
                }
                key.check_repeats(Some(earlier.key))?;
                return answer_repeat(earlier.job, state, mode).map(Some);
            }
            check_abandoned(context, &earlier, &replies)?;
        }
        if replace_claim(network, &row_key, revision, &own_claim)? {
            return Ok(None);
        }
    }
    Err(undecided(TransportError("other requests keep taking it".into())))
}

/// A synchronous job that was cancelled may have been cut short by its node's stopping, and is then sent again.
fn holds_key(state: &JobState, mode: JobMode) -> bool {
    mode == JobMode::Queued || !matches!(state.status(), JobStatus::Cancelled | JobStatus::Failed)
}

fn answer_repeat(job: JobSummary, state: JobState, mode: JobMode) -> Result<JobState, JobError> {
    match mode {
        JobMode::Queued => Ok(JobState::Summary(job)),
        JobMode::Synchronous if state.status() == JobStatus::Succeeded => Ok(state),
        JobMode::Synchronous => Err(still_running(&job.id)),
    }
}

/// Returns whether the row was still at `revision`.
fn replace_claim(network: &Network, row_key: &str, revision: u64, claim: &KeyClaim) -> Result<bool, JobError> {
    let broker = network.broker().map_err(undecided)?;
    Ok(broker.compare_and_set(Table::Keys, row_key, revision, &encode(claim)).map_err(undecided)?.is_some())
}

/// Fails unless the claim's job was refused, cut short or has expired. The nodes of `denials` do not have it.
fn check_abandoned(context: &NodeContext, claim: &KeyClaim, denials: &[NodeReply]) -> Result<(), JobError> {
    let network = &context.network;
    let id = &claim.job.id;
    let ownership = context.ownership.read(id).map_err(undecided)?;
    let mut possible_owners = match &claim.node {
        Some(node) => vec![node.clone()],
        None => network.registry.peers().keys().cloned().collect(),
    };
    possible_owners.extend(ownership.map(|record| record.owner));
    for node in possible_owners {
        if node != network.name && !denials.iter().any(|denial| denial.node == node) {
            let cause =
                format!("the job {id} has this Idempotency-Key, and the node {node}, which has that job, is away");
            let fix = "try again once it is back, or use a new key";
            return Err(JobError::new(ErrorCode::Unavailable, format!("{cause}; {fix}")));
        }
    }
    if claim.was_answered {
        let cause =
            format!("the job {id} has this Idempotency-Key and has been answered, but its node lost the answer");
        return Err(JobError::new(ErrorCode::Conflict, format!("{cause}; its receipt is at /v1/receipts/{id}")));
    }
    Ok(())
}

fn undecided(TransportError(cause): TransportError) -> JobError {
    let detail = format!("another node may have a job with this Idempotency-Key, and {cause}; try again shortly");
    JobError::new(ErrorCode::Unavailable, detail)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_of_protocol_1_names_no_node() {
        let key = json!({"name": vec![1; 32], "fingerprint": vec![2; 32]});
        let job = json!({"id": "0a", "op": "gemm", "status": "queued", "created_at": "2026-01-01T00:00:00.000Z"});
        let claim: KeyClaim = decode(&encode(&json!({"key": key, "job": job}))).unwrap();
        assert_eq!(claim.key.name(), [1; 32]);
        assert_eq!(claim.job.id, "0a");
        assert_eq!(claim.node, None);
        assert!(!claim.was_answered);
    }
}
