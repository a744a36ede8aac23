//! The broker's record of each unfinished queued job, which says who owns it. Ownership changes only by
//! compare-and-set, so that a job whose node is gone gets one new owner.

use std::sync::Arc;

use joulemux_jobs::{ExecuteError, IdempotencyKey, QueuedJob};
use joulemux_protocol::{JobSummary, SettledAttempt, TensorRef};
use serde::{Deserialize, Serialize};

use crate::leftovers::{Leftover, Leftovers};
use crate::message::{decode, encode};
use crate::network::Network;
use crate::transfers::{TensorTransfers, tensor_object};
use crate::transport::{LazyContents, Table, TableRow, TransportError};

/// It is on the broker's disk, so the job's request is kept apart, in memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct Ownership {
    pub(crate) owner: String,
    /// The node on which the names of fabrics in the job are read.
    #[serde(rename = "home")]
    pub(crate) accepted_by: String,
    pub(crate) caller: String,
    pub(crate) key: Option<IdempotencyKey>,
    pub(crate) seed: u64,
    /// Protocol 1 listed none.
    #[serde(default)]
    operands: Vec<TensorRef>,
    pub(crate) summary: JobSummary,
    #[serde(rename = "last_try")]
    pub(crate) last_attempt: Option<SettledAttempt>,
    /// The record of such a job outlives it, to tell its earlier owners not to run it.
    pub(crate) was_adopted: bool,
    /// Its owner has claimed it, and may not have it on disk. So an earlier owner must not delete its own copy.
    #[serde(default)]
    pub(crate) is_only_claimed: bool,
    pub(crate) has_ended: bool,
    /// At which it was last seen.
    #[serde(skip)]
    revision: u64,
}

impl Ownership {
    fn from_row(row: TableRow) -> Option<Self> {
        Some(Self { revision: row.revision, ..decode(&row.value).ok()? })
    }

    pub(crate) fn job_id(&self) -> &str {
        &self.summary.id
    }
}

/// Another node has taken the job over.
pub(crate) struct HandedOver;

impl From<HandedOver> for ExecuteError {
    fn from(HandedOver: HandedOver) -> Self {
        Self::HandedOver
    }
}

pub(crate) struct OwnershipTable {
    network: Arc<Network>,
    transfers: Arc<TensorTransfers>,
    leftovers: Arc<Leftovers>,
}

impl OwnershipTable {
    pub(crate) fn new(network: &Arc<Network>, transfers: &Arc<TensorTransfers>, leftovers: &Arc<Leftovers>) -> Self {
        Self { network: Arc::clone(network), transfers: Arc::clone(transfers), leftovers: Arc::clone(leftovers) }
    }

    pub(crate) fn read(&self, job_id: &str) -> Result<Option<Ownership>, TransportError> {
        Ok(self.network.broker()?.read(Table::Ownership, job_id)?.and_then(Ownership::from_row))
    }

    pub(crate) fn read_all(&self) -> Result<Vec<Ownership>, TransportError> {
        Ok(self.network.broker()?.rows(Table::Ownership)?.into_iter().filter_map(Ownership::from_row).collect())
    }

    /// Writes a changed record. Returns whether it was still as it had been read.
    pub(crate) fn update(&self, record: &mut Ownership) -> Result<bool, TransportError> {
        let broker = self.network.broker()?;
        let written = broker.compare_and_set(Table::Ownership, record.job_id(), record.revision, &encode(record))?;
        if let Some(revision) = written {
            record.revision = revision;
        }
        Ok(written.is_some())
    }

    /// Leaves with the broker all that another node would need to finish a job that has just been accepted.
    pub(crate) fn register(&self, job: QueuedJob<'_>) -> Result<(), TransportError> {
        let record = Ownership {
            owner: self.network.name.clone(),
            accepted_by: self.network.name.clone(),
            caller: job.caller.into(),
            key: job.key,
            seed: job.seed,
            operands: job.operands.into(),
            summary: job.summary.clone(),
            last_attempt: None,
            was_adopted: false,
            is_only_claimed: false,
            has_ended: false,
            revision: 0,
        };
        self.network.broker()?.write(Table::Ownership, record.job_id(), &encode(&record))?;
        self.share_inputs(&record, &|| Ok(job.json.into()))
    }

    /// Makes sure that the broker has the job's request and operands. They expire, and a restart loses the request.
    pub(crate) fn share_inputs(&self, record: &Ownership, json: LazyContents<'_>) -> Result<(), TransportError> {
        self.pin_operands(record);
        for &name in &record.operands {
            self.transfers.share_tensor(&record.caller, name)?;
        }
        self.transfers.share_request(record.job_id(), json)
    }

    /// The record of a job whose turn has come, if the broker has one. A node that cannot find out runs its queue
    /// without records, and an audit shows what then ran twice.
    pub(crate) fn acquire(&self, job_id: &str) -> Result<Option<Ownership>, HandedOver> {
        self.network.registry.wait_for_first_join();
        self.network.retry_through_election(|| self.try_acquire(job_id)).unwrap_or(Ok(None))
    }

    fn try_acquire(&self, job_id: &str) -> Result<Result<Option<Ownership>, HandedOver>, TransportError> {
        let Some(mut record) = self.read(job_id)? else { return Ok(Ok(None)) };
        if record.owner == self.network.name {
            return Ok(Ok(Some(record)));
        }
        if self.is_taken_over(&record) {
            return Ok(Err(HandedOver));
        }
        record.owner.clone_from(&self.network.name);
        record.is_only_claimed = false;
        Ok(if self.update(&mut record)? { Ok(Some(record)) } else { Err(HandedOver) })
    }

    /// Whether another node has finished the job, or is there to finish it.
    pub(crate) fn is_taken_over(&self, record: &Ownership) -> bool {
        let will_finish = !record.is_only_claimed && self.network.registry.is_live(&record.owner);
        record.owner != self.network.name && (record.has_ended || will_finish)
    }

    /// Records the attempt that is about to begin, so that a later owner can wait for it and number the next.
    pub(crate) fn record_attempt(&self, record: &mut Ownership, attempt: &SettledAttempt) -> Result<(), HandedOver> {
        record.last_attempt = Some(attempt.clone());
        record.is_only_claimed = false;
        if self.update(record) != Ok(false) {
            return Ok(());
        }
        // A write of this node's own may have landed after it was given up.
        if let Some(current) = self.acquire(record.job_id())? {
            *record = Ownership { last_attempt: Some(attempt.clone()), is_only_claimed: false, ..current };
            // The attempt can do without its record.
            let _ = self.update(record);
        }
        Ok(())
    }

    /// For a job that has ended here, or has been handed over. What fails here, the next sweep does.
    pub(crate) fn release(&self, job_id: &str) {
        let Ok(record) = self.read(job_id) else { return };
        if let Some(mut record) = record {
            if record.owner != self.network.name {
                // Its new owner cleans up after it.
                self.leftovers.unpin_operands(job_id);
                return;
            }
            self.pin_operands(&record);
            if record.was_adopted {
                record.has_ended = true;
                let _ = self.update(&mut record);
            } else if let Ok(broker) = self.network.broker() {
                let _ = broker.remove_revision(Table::Ownership, record.revision);
            }
        }
        self.leftovers.add(Leftover::Inputs { job_id: job_id.into() });
    }

    fn pin_operands(&self, record: &Ownership) {
        let objects = record.operands.iter().map(|&name| tensor_object(&record.caller, name));
        self.leftovers.pin_operands(record.job_id(), objects.collect());
    }
}

#[cfg(test)]
mod tests {
    use joulemux_protocol::AttemptEnding;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_record_of_protocol_1_is_read() {
        let value = encode(&json!({
            "owner": "b",
            "home": "a",
            "caller": "alice",
            "key": null,
            "seed": 7,
            "request": {"inline": "{}"},
            "summary": {"id": "0a", "op": "decode", "status": "queued", "created_at": "2026-01-01T00:00:00.000Z"},
            "last_try": {"node": "c", "attempt": 2, "sent_by": "b", "fabric": "c/cpu", "ending": "lost"},
            "was_adopted": true,
            "has_ended": false,
        }));
        let record = Ownership::from_row(TableRow { revision: 9, value }).unwrap();
        assert_eq!(record.job_id(), "0a");
        assert_eq!(record.revision, 9);
        assert_eq!(record.accepted_by, "a");
        assert_eq!(record.last_attempt.unwrap().ending, AttemptEnding::Lost);
    }
}
