//! The broker's row for each job's result. It is written by compare-and-set, so the first attempt to commit is the answer.

use std::sync::Arc;

use joulemux_protocol::{JobError, JobResponse, TokenEvent};
use serde::Deserialize;

use crate::leftovers::{Leftover, Leftovers};
use crate::message::{Attempt, AttemptResult, decode, encode, unreadable};
use crate::network::Network;
use crate::transfers::{TensorTransfers, tensor_object};
use crate::transport::{ABSENT, Table, TransportError};

/// The row of a job that has ended. It keeps a late attempt from committing the result again.
const TOMBSTONE: &[u8] = &[];

/// What became of an outcome that was offered as a job's result.
pub(crate) enum Commit {
    Won {
        size_bytes: usize,
    },
    /// The job had this result already. It may be the same outcome, if an earlier try took effect.
    Lost {
        winner: Box<AttemptResult>,
        size_bytes: usize,
    },
    /// The job has ended, and its result has been removed.
    TooLate,
}

pub(crate) struct ResultTable {
    network: Arc<Network>,
    transfers: Arc<TensorTransfers>,
    leftovers: Arc<Leftovers>,
}

impl ResultTable {
    pub(crate) fn new(network: &Arc<Network>, transfers: &Arc<TensorTransfers>, leftovers: &Arc<Leftovers>) -> Self {
        Self { network: Arc::clone(network), transfers: Arc::clone(transfers), leftovers: Arc::clone(leftovers) }
    }

    pub(crate) fn read(&self, job_id: &str) -> Result<Option<Box<AttemptResult>>, TransportError> {
        match self.network.broker()?.read(Table::Results, job_id)? {
            Some(row) if row.value != TOMBSTONE => decode_row(&row.value).map(Some),
            _ => Ok(None),
        }
    }

    /// Makes `outcome` the job's result, unless it has one.
    pub(crate) fn commit(&self, job_id: &str, outcome: &AttemptResult) -> Result<Commit, TransportError> {
        if let Some(name) = outcome.stored_output() {
            self.transfers.share_tensor(&outcome.caller, name)?;
        }
        let broker = self.network.broker()?;
        let value = encode(outcome);
        if broker.compare_and_set(Table::Results, job_id, ABSENT, &value)?.is_some() {
            return Ok(Commit::Won { size_bytes: value.len() });
        }
        let row = broker.read(Table::Results, job_id)?;
        let row = row.ok_or_else(|| TransportError("the job's result has just expired".into()))?;
        if row.value == TOMBSTONE {
            self.discard_output(outcome);
            return Ok(Commit::TooLate);
        }
        Ok(Commit::Lost { winner: decode_row(&row.value)?, size_bytes: row.value.len() })
    }

    /// For a stored result that the job's owner has, or no longer wants.
    pub(crate) fn discard_output(&self, outcome: &AttemptResult) {
        if let Some(name) = outcome.stored_output() {
            self.leftovers.add(Leftover::Tensor { object: tensor_object(&outcome.caller, name) });
        }
    }

    pub(crate) fn remove(&self, job_id: &str) -> Result<(), TransportError> {
        self.network.broker()?.remove(Table::Results, job_id)
    }

    /// Removes the result of a job of which an attempt may still be running.
    pub(crate) fn replace_with_tombstone(&self, job_id: &str) -> Result<(), TransportError> {
        // Only a removal frees a large payload.
        self.remove(job_id)?;
        self.network.broker()?.write(Table::Results, job_id, TOMBSTONE)
    }
}

fn decode_row(value: &[u8]) -> Result<Box<AttemptResult>, TransportError> {
    let outcome = decode(value).or_else(|error| decode_protocol_1_row(value).map_err(|_| error));
    outcome.map(Box::new).map_err(|error| TransportError(error.detail))
}

/// Protocol 1 wrote a header, and after it the response.
fn decode_protocol_1_row(value: &[u8]) -> Result<AttemptResult, JobError> {
    #[derive(Deserialize)]
    struct Header {
        attempt: Attempt,
        caller: String,
        error: Option<JobError>,
        #[serde(rename = "pieces")]
        tokens: Vec<TokenEvent>,
    }
    let mut documents = serde_json::Deserializer::from_slice(value);
    let Header { attempt, caller, error, tokens } = Header::deserialize(&mut documents).map_err(unreadable)?;
    let result = match error {
        Some(error) => Err(error),
        None => Ok(JobResponse::deserialize(&mut documents).map_err(unreadable)?),
    };
    Ok(AttemptResult { attempt, caller, result, tokens })
}

#[cfg(test)]
mod tests {
    use joulemux_protocol::ErrorCode;

    use super::*;

    #[test]
    fn a_row_of_protocol_1_is_read() {
        let row =
            br#"{"attempt": {"node": "b", "attempt": 2, "sent_by": "a"}, "caller": "alice", "was_cancelled": false,
        "error": {"code": "non_finite", "detail": "it overflows"}, "stored": null, "pieces": []}
    "#;
        let outcome = decode_row(row).unwrap();
        assert_eq!(outcome.attempt, Attempt { node: "b".into(), number: 2, sent_by: Some("a".into()) });
        assert_eq!(outcome.result.unwrap_err().code, ErrorCode::NonFinite);
    }
}
