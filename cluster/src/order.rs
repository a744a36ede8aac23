//! An attempt at a job, as it travels to a node, and the outcome that comes back.

use std::sync::Arc;

use joulemux_scheduler::{Decision, Policy};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::leftovers::Leftover;
use super::letter::{pack, unpack};
use super::tensors::object_name;
use super::{Claimed, Nodes, Table, Unreachable};
use crate::tensors::{OutputForm, TensorRef};
use crate::{Engine, JobError, TokenEvent, Response};

/// What a receipt says of its place among a job's attempts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub(crate) node: String,
    #[serde(rename = "attempt")]
    pub(crate) number: u32,
    /// The job's owner, if that is another node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sent_by: Option<String>,
}

impl Attempt {
    /// Its receipt's id in the log. One made for another node leaves the job's own id to its owner.
    pub(crate) fn entry_id(&self, job_id: &str) -> String {
        if self.sent_by.is_some() { format!("{job_id}.{}", self.number) } else { job_id.into() }
    }
}

/// All that another node needs to read a job as this one did.
#[derive(Clone, Debug)]
pub(crate) struct Brief {
    pub(crate) json: Arc<[u8]>,
    /// For a request that names none.
    pub(crate) seed: u64,
}

/// It is followed by the job as its caller wrote it. Its fields replace those of that job.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) id: String,
    pub(super) topic: String,
    pub(super) attempt: Attempt,
    pub(super) caller: String,
    pub(super) seed: u64,
    pub(super) arithmetic_version: u32,
    pub(super) model_sha256: Option<Value>,
    pub(super) policy: Policy,
    pub(super) wishes: Wishes,
    pub(super) decision: Option<Decision>,
    /// The fabrics of earlier attempts, and what became of each.
    pub(super) failures: Vec<(String, String)>,
    /// Present if this is no attempt, but a cross-check of this result.
    pub(super) check: Option<Claimed>,
}

/// What a job's owner has added to its request.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Wishes {
    pub(super) output: Option<OutputForm>,
    pub(super) max_tokens: Option<u32>,
    pub(super) schedule: Vec<String>,
    pub(super) is_heard: bool,
    /// Whether another node will want the result if the owner is gone.
    pub(super) is_held: bool,
}

/// How a job ended. It is followed by the response, if there is one.
#[derive(Serialize, Deserialize)]
pub(super) struct Outcome {
    pub(super) attempt: Attempt,
    pub(super) caller: String,
    pub(super) error: Option<JobError>,
    pub(super) was_cancelled: bool,
    /// A result that the response only names. It is in the object store.
    pub(super) stored: Option<TensorRef>,
    /// Every token of a job that is heard, for whoever missed some.
    pub(super) pieces: Vec<TokenEvent>,
    #[serde(skip)]
    pub(super) response: Vec<u8>,
}

impl Outcome {
    pub(super) fn of(attempt: &Attempt, caller: &str, result: Result<&Response, &JobError>) -> Self {
        Self {
            attempt: attempt.clone(),
            caller: caller.into(),
            error: result.err().cloned(),
            was_cancelled: result.is_ok_and(|response| response.status() == "cancelled"),
            stored: result.ok().and_then(Response::stored_output),
            pieces: Vec::new(),
            response: result.map_or(Vec::new(), |response| serde_json::to_vec(response).expect("it is plain data")),
        }
    }

    pub(super) fn pack(&self) -> Vec<u8> {
        pack(self, &self.response)
    }

    pub(super) fn unpack(bytes: Vec<u8>) -> Result<Self, JobError> {
        unpack(bytes).map(|(outcome, response)| Self { response, ..outcome })
    }
}

impl Nodes {
    pub(super) fn result(&self, job_id: &str) -> Result<Option<Vec<u8>>, Unreachable> {
        Ok(self.network()?.read(Table::Results, job_id)?.map(|row| row.value).filter(|value| !value.is_empty()))
    }

    /// Makes `outcome` the job's result unless it has one, and returns the one that it then has. That is `None` if the
    /// job has ended and its result has been removed.
    pub(super) fn commit(
        &self,
        engine: &Engine,
        job_id: &str,
        outcome: &Outcome,
    ) -> Result<Option<Vec<u8>>, Unreachable> {
        outcome.stored.into_iter().try_for_each(|name| self.share_tensor(engine, &outcome.caller, name))?;
        let (network, own) = (self.network()?, outcome.pack());
        if network.swap(Table::Results, job_id, 0, &own)?.is_some() {
            return Ok(Some(own));
        }
        let row = network.read(Table::Results, job_id)?;
        let winner = row.ok_or_else(|| Unreachable("the job's result has just expired".into()))?.value;
        if winner.is_empty() {
            self.forget_output(outcome);
        }
        Ok(Some(winner).filter(|winner| !winner.is_empty()))
    }

    /// For a stored result that the job's owner has, or no longer wants.
    pub(super) fn forget_output(&self, outcome: &Outcome) {
        if let Some(name) = outcome.stored {
            self.leftovers.add(Leftover::Tensor(object_name(&outcome.caller, name)));
        }
    }
}
