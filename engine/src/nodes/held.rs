//! The broker's record of each unfinished asynchronous job, which says who owns it. Ownership changes only by
//! compare-and-set, so that a job whose node is gone gets one new owner.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::letter::read;
use super::settlement::Try;
use super::{Nodes, Row, Table, Unreachable};
use crate::tensors::Ref;
use crate::{Engine, IdempotencyKey, JobError, JobSummary};

/// The code of a job that another node has taken over. No caller sees it.
pub(crate) const HANDED_OVER: &str = "handed_over";
/// Every node reads all records now and then, so a larger request is an object.
const MAX_INLINE_BYTES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub(super) struct Held {
    pub(super) owner: String,
    /// The node that accepted the job, on which the names of fabrics in it are read.
    pub(super) home: String,
    pub(super) caller: String,
    pub(super) key: Option<IdempotencyKey>,
    pub(super) seed: u64,
    pub(super) request: Source,
    summary: JobSummary,
    last_try: Option<Try>,
    /// The record of such a job outlives it, to tell its earlier owners not to run it.
    pub(super) was_adopted: bool,
    pub(super) has_ended: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Source {
    Inline(String),
    Object(String),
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
    pub(crate) operands: &'a [Ref],
}

fn handed_over() -> JobError {
    JobError::new(HANDED_OVER, "another node has taken the job over")
}

impl Nodes {
    /// Leaves with the broker all that another node would need to finish the job.
    pub(crate) fn hold(&self, engine: &Engine, job: &Accepted<'_>) -> Result<(), Unreachable> {
        let &Accepted { summary, caller, key, seed, json, operands } = job;
        let network = self.network()?;
        operands.iter().try_for_each(|&name| self.share_tensor(engine, caller, name))?;
        let request = match str::from_utf8(json) {
            Ok(text) if text.len() <= MAX_INLINE_BYTES => Source::Inline(text.into()),
            _ => {
                let name =
                    format!("request-{}", hex::encode(Sha256::new_with_prefix(caller).chain_update(json).finalize()));
                self.put_object(&name, &|| Ok(json.into())).map(|()| Source::Object(name))?
            }
        };
        let (owner, home, caller, summary) = (self.name.clone(), self.name.clone(), caller.into(), summary.clone());
        let record = Held {
            owner,
            home,
            caller,
            key,
            seed,
            request,
            summary,
            last_try: None,
            was_adopted: false,
            has_ended: false,
        };
        network.write(Table::Held, record.summary.id(), json!(record).to_string().as_bytes())
    }

    pub(super) fn read_hold(&self, id: &str) -> Option<Hold> {
        Hold::of(self.network().ok()?.read(Table::Held, id).ok()??)
    }

    /// Returns whether the record was as it had been read.
    pub(super) fn rewrite(&self, hold: &mut Hold) -> Result<bool, Unreachable> {
        let value = json!(hold.record).to_string();
        let revision = self.network()?.swap(Table::Held, &hold.id, hold.revision, value.as_bytes())?;
        Ok(revision.map(|revision| hold.revision = revision).is_some())
    }

    /// The record of a job whose turn has come, if the broker has one. Fails if the job is another node's now.
    pub(super) fn take_hold(&self, id: &str) -> Result<Option<Hold>, JobError> {
        self.peers.await_first_try();
        let Some(mut hold) = self.read_hold(id) else { return Ok(None) };
        let Held { owner, has_ended, .. } = &mut hold.record;
        if *owner == self.name {
            return Ok(Some(hold));
        }
        if *has_ended || self.peers.is_live(owner) {
            return Err(handed_over());
        }
        owner.clone_from(&self.name);
        if self.rewrite(&mut hold) == Ok(false) { Err(handed_over()) } else { Ok(Some(hold)) }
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
        let Some(mut hold) = self.read_hold(id).filter(|hold| hold.record.owner == self.name) else { return };
        if hold.record.was_adopted {
            (hold.record.has_ended, hold.record.request) = (true, Source::Inline(String::new()));
            let _ = self.rewrite(&mut hold);
        } else {
            let _ = self.network().and_then(|network| network.erase(Table::Held, hold.revision));
        }
    }

    pub(super) fn held_summary(&self, caller: &str, id: &str) -> Option<Vec<u8>> {
        let hold = self.read_hold(id).filter(|hold| hold.record.caller == caller && !hold.record.has_ended)?;
        Some(json!(hold.record.summary).to_string().into())
    }
}
