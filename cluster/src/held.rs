//! The broker's record of each unfinished asynchronous job, which says who owns it. Ownership changes only by
//! compare-and-set, so that a job whose node is gone gets one new owner.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::leftovers::Leftover;
use super::letter::read;
use super::settlement::Try;
use super::tensors::object_name;
use super::{Bucket, Nodes, Row, Table, Unreachable};
use crate::tensors::TensorRef;
use crate::{Engine, IdempotencyKey, JobError, JobSummary};

/// The code of a job that another node has taken over. No caller sees it.
pub(crate) const HANDED_OVER: &str = "handed_over";

/// It is on the broker's disk, so the job's request is kept apart, in [`Bucket::Requests`].
#[derive(Serialize, Deserialize)]
pub(super) struct Held {
    pub(super) owner: String,
    /// The node that accepted the job, on which the names of fabrics in it are read.
    pub(super) home: String,
    pub(super) caller: String,
    pub(super) key: Option<IdempotencyKey>,
    pub(super) seed: u64,
    #[serde(default)]
    operands: Vec<TensorRef>,
    summary: JobSummary,
    last_try: Option<Try>,
    /// The record of such a job outlives it, to tell its earlier owners not to run it.
    pub(super) was_adopted: bool,
    pub(super) has_ended: bool,
}

/// A record, at the revision that was last seen.
pub(super) struct Hold {
    pub(super) id: String,
    revision: u64,
    pub(super) record: Held,
}

impl Hold {
    pub(super) fn of(Row { key, revision, value }: Row) -> Option<Self> {
        Some(Self { id: key, revision, record: read(&value).ok()? })
    }

    pub(super) fn last_try(&self) -> Option<Try> {
        self.record.last_try.clone()
    }
}

/// A job that has just been accepted.
pub(crate) struct Accepted<'a> {
    pub(crate) summary: &'a JobSummary,
    pub(crate) caller: &'a str,
    pub(crate) key: Option<IdempotencyKey>,
    pub(crate) seed: u64,
    pub(crate) json: &'a [u8],
    pub(crate) operands: &'a [TensorRef],
}

fn handed_over() -> JobError {
    JobError::new(HANDED_OVER, "another node has taken the job over")
}

impl Nodes {
    /// Leaves with the broker all that another node would need to finish the job.
    pub(crate) fn hold(&self, engine: &Engine, job: &Accepted<'_>) -> Result<(), Unreachable> {
        let &Accepted { summary, caller, key, seed, json, operands } = job;
        let network = self.network()?;
        let record = Held {
            owner: self.name.clone(),
            home: self.name.clone(),
            caller: caller.into(),
            key,
            seed,
            operands: operands.into(),
            summary: summary.clone(),
            last_try: None,
            was_adopted: false,
            has_ended: false,
        };
        network.write(Table::Held, summary.id(), json!(record).to_string().as_bytes())?;
        self.share_inputs(engine, &record, &|| Ok(json.into()))
    }

    /// Makes sure that the broker has the job's request and operands. They expire, and a restart loses the request.
    pub(super) fn share_inputs(
        &self,
        engine: &Engine,
        record: &Held,
        json: &dyn Fn() -> Result<Vec<u8>, Unreachable>,
    ) -> Result<(), Unreachable> {
        let id = record.summary.id();
        self.keep_operands(record);
        record.operands.iter().try_for_each(|&name| self.share_tensor(engine, &record.caller, name))?;
        let _transfer = self.storing.begin(id);
        self.network()?.put_object(Bucket::Requests, id, json)
    }

    fn keep_operands(&self, record: &Held) {
        let objects = record.operands.iter().map(|&name| object_name(&record.caller, name));
        self.leftovers.keep_operands(record.summary.id(), objects.collect());
    }

    pub(super) fn read_hold(&self, id: &str) -> Result<Option<Hold>, Unreachable> {
        Ok(self.network()?.read(Table::Held, id)?.and_then(Hold::of))
    }

    /// Returns whether the record was as it had been read.
    pub(super) fn rewrite(&self, hold: &mut Hold) -> Result<bool, Unreachable> {
        let value = json!(hold.record).to_string();
        let revision = self.network()?.swap(Table::Held, &hold.id, hold.revision, value.as_bytes())?;
        Ok(revision.map(|revision| hold.revision = revision).is_some())
    }

    /// The record of a job whose turn has come, if the broker has one. Fails if the job is another node's now.
    /// A node that cannot find out runs its queue without records, and an audit shows what then ran twice.
    pub(super) fn take_hold(&self, id: &str) -> Result<Option<Hold>, JobError> {
        self.peers.await_first_try();
        let take = || {
            let Some(mut hold) = self.read_hold(id)? else { return Ok(Ok(None)) };
            let Held { owner, has_ended, .. } = &mut hold.record;
            if *owner == self.name {
                return Ok(Ok(Some(hold)));
            }
            if *has_ended || self.peers.is_live(owner) {
                return Ok(Err(handed_over()));
            }
            owner.clone_from(&self.name);
            Ok(if self.rewrite(&mut hold)? { Ok(Some(hold)) } else { Err(handed_over()) })
        };
        self.through_election(take).unwrap_or(Ok(None))
    }

    /// Fails if the job is another node's now.
    pub(crate) fn check_owned(&self, id: &str) -> Result<(), JobError> {
        self.take_hold(id).map(drop)
    }

    /// Records the attempt that is about to begin, so that a later owner can wait for it and number the next.
    pub(super) fn note_try(&self, hold: &mut Hold, attempt: Option<Try>) -> Result<(), JobError> {
        hold.record.last_try.clone_from(&attempt);
        if self.rewrite(hold) != Ok(false) {
            return Ok(());
        }
        // A write of this node's own may have landed after it was given up.
        if let Some(mut current) = self.take_hold(&hold.id)? {
            current.record.last_try = attempt;
            *hold = current;
            let _ = self.rewrite(hold);
        }
        Ok(())
    }

    /// For a job that has ended here. If this fails, the next sweep does it.
    pub(crate) fn release(&self, id: &str) {
        let Ok(hold) = self.read_hold(id) else { return };
        match hold {
            Some(hold) if hold.record.owner != self.name => return self.leftovers.forget_operands(id),
            Some(mut hold) if hold.record.was_adopted => {
                self.keep_operands(&hold.record);
                hold.record.has_ended = true;
                let _ = self.rewrite(&mut hold);
            }
            Some(hold) => {
                self.keep_operands(&hold.record);
                let _ = self.network().and_then(|network| network.erase(Table::Held, hold.revision));
            }
            None => {}
        }
        self.leftovers.add(Leftover::Held(id.into()));
    }

    pub(super) fn held_summary(&self, caller: &str, id: &str) -> Result<Option<Vec<u8>>, Unreachable> {
        let hold = self.read_hold(id)?.filter(|hold| hold.record.caller == caller && !hold.record.has_ended);
        Ok(hold.map(|hold| json!(hold.record.summary).to_string().into()))
    }
}
