//! Which job has an idempotency key, among all nodes.
//!
//! A job runs under a key only after the broker has confirmed its claim. A claim is replaced only after the nodes that
//! could have its job have said that they do not. Silence and errors decide nothing, and the caller gets 503.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::letter::read;
use super::questions::{Answered, is_found};
use super::{Nodes, Question, Table, Unreachable};
use crate::{IdempotencyKey, JobError, JobSummary};

/// Each lost round means that another request with this key has come further.
const MAX_ROUNDS: usize = 16;

/// The job that took an idempotency key.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeyClaim {
    pub(crate) key: IdempotencyKey,
    pub(crate) job: JobSummary,
    /// The node that accepted the job. The claims of cluster protocol 1 name none.
    node: Option<String>,
    /// Whether a caller was given the job's result from the broker, so that the job counts even if its node forgets it.
    #[serde(default)]
    was_answered: bool,
}

/// What the broker has of a claim's job, as a repeat is to be told it.
pub(crate) enum Traced {
    Unfinished(Answered),
    Succeeded(Answered),
}

impl Nodes {
    /// Takes an idempotency key for this node's job, and returns `None`. If an earlier job has it, returns what that
    /// job's node answers, or else what `trace` finds.
    pub(crate) fn claim_key(
        &self,
        caller: &str,
        key: IdempotencyKey,
        job: JobSummary,
        is_async: bool,
        trace: impl Fn(&KeyClaim) -> Result<Option<Traced>, Unreachable>,
    ) -> Result<Option<Vec<u8>>, JobError> {
        self.peers.await_first_try();
        let name = hex::encode(Sha256::new_with_prefix(key.name).chain_update(caller).finalize());
        let own = KeyClaim { key, job, node: Some(self.name.clone()), was_answered: false };
        let swap = |revision, claim: &KeyClaim| {
            let written = self.network()?.swap(Table::Keys, &name, revision, json!(claim).to_string().as_bytes())?;
            Ok::<_, Unreachable>(written.is_some())
        };
        for _ in 0..MAX_ROUNDS {
            let row = self.network().and_then(|network| network.read(Table::Keys, &name)).map_err(unknown)?;
            let revision = row.as_ref().map_or(0, |row| row.revision);
            let first: Option<KeyClaim> = row.map(|row| read(&row.value)).transpose()?;

            // All are asked: the job may have been adopted, or its claim may have expired or been lost with the broker.
            let claimed_by = first.as_ref().map(|first| first.job.id().into());
            let question = Question::Repeat { caller: caller.into(), key, is_async, claimed_by };
            let mut answers = self.ask(None, &question, is_found);
            if let Some((_, answer)) = answers.pop_if(|(_, answer)| is_found(answer)) {
                return answer.map(Some);
            }
            if let Some(first) = first {
                match trace(&first).map_err(unknown)? {
                    Some(Traced::Unfinished(answer)) => return answer.map(Some),
                    Some(Traced::Succeeded(answer)) => {
                        if first.was_answered
                            || swap(revision, &KeyClaim { was_answered: true, ..first }).map_err(unknown)?
                        {
                            return answer.map(Some);
                        }
                        continue;
                    }
                    None => self.check_free(&first, |node| answers.iter().any(|(from, _)| from == node))?,
                }
            }
            if swap(revision, &own).map_err(unknown)? {
                return Ok(None);
            }
        }
        Err(unknown(Unreachable("other requests keep taking it".into())))
    }

    /// Fails unless the claim's job was refused, cut short or has expired. A node `has_denied` having it.
    fn check_free(&self, first: &KeyClaim, has_denied: impl Fn(&str) -> bool) -> Result<(), JobError> {
        let id = first.job.id();
        let owner = self.read_hold(id).map_err(unknown)?.map(|hold| hold.record.owner);
        let mut possible_owners = match &first.node {
            Some(node) => vec![node.clone()],
            None => self.peers.all().keys().cloned().collect(),
        };
        possible_owners.extend(owner);
        if let Some(node) = possible_owners.iter().find(|&node| *node != self.name && !has_denied(node)) {
            let cause =
                format!("the job {id} has this Idempotency-Key, and the node {node}, which has that job, is away");
            return Err(JobError::new(ErrorCode::Unavailable, format!("{cause}; try again once it is back, or use a new key")));
        }
        if first.was_answered {
            let cause =
                format!("the job {id} has this Idempotency-Key and has been answered, but its node lost the answer");
            return Err(JobError::new(ErrorCode::Conflict, format!("{cause}; its receipt is at /v1/receipts/{id}")));
        }
        Ok(())
    }
}

fn unknown(Unreachable(cause): Unreachable) -> JobError {
    let detail = format!("another node may have a job with this Idempotency-Key, and {cause}; try again shortly");
    JobError::new(ErrorCode::Unavailable, detail)
}
