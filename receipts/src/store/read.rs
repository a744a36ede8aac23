//! Reading entries, hashes and checkpoints.

use std::ops::Range;

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde_json::Value;

use super::{Failure, Store};
use crate::bundle::Inclusion;
use crate::checkpoint::{Checkpoint, TreeHead};
use crate::envelope::Envelope;
use crate::merkle::{self, Hash, Subtree};
use crate::public_keys::LogIdentity;
use crate::statement::{Claim, is_entry_id};
use crate::{Error, consistency};

impl Store {
    /// The keys that the log is signed with.
    pub(crate) fn identity(&mut self) -> Result<LogIdentity, Error> {
        self.read(identity)
    }

    pub(crate) fn latest_checkpoint(&mut self) -> Result<Checkpoint, Error> {
        self.read(latest_checkpoint)
    }

    /// The root of the first `size` entries.
    pub(crate) fn root(&mut self, size: u64) -> Result<Hash, Error> {
        self.read(|db| merkle::root(size, subtree_reader(db)?))
    }

    pub(crate) fn consistency_proof(&mut self, old_size: u64, size: u64) -> Result<Vec<Hash>, Error> {
        self.read(|db| consistency::prove(old_size, size, subtree_reader(db)?))
    }

    pub(crate) fn ids_under(&mut self, id: &str) -> Result<Vec<String>, Error> {
        // The slash is the character after the dot.
        let sql = "SELECT id FROM entries WHERE id > ?1 || '.' AND id < ?1 || '/' ORDER BY +log_index";
        self.read(|db| Ok(db.prepare(sql)?.query_map([id], |row| row.get(0))?.collect::<Result<_, _>>()?))
    }

    pub(crate) fn hashes(&mut self, level: u32, positions: Range<u64>) -> Result<Vec<Hash>, Error> {
        self.read(|db| positions.map(|position| Subtree { level, position }).map(subtree_reader(db)?).collect())
    }

    pub(crate) fn leaves(&mut self, indices: Range<u64>) -> Result<Vec<Vec<u8>>, Error> {
        self.read(|db| entries(db, "leaf", indices, |row| row.get(0)))
    }

    pub(crate) fn envelopes(&mut self, indices: Range<u64>) -> Result<Vec<Envelope>, Error> {
        self.read(|db| entries(db, "*", indices, envelope_row))
    }

    /// An entry, proven against the checkpoint that it was committed with.
    pub(crate) fn find(&mut self, id: &str, caller: Option<&str>) -> Result<Option<(Envelope, Inclusion)>, Error> {
        self.read(|db| {
            let sql =
                "SELECT * FROM entries JOIN labels USING (label_set) WHERE id = ?1 AND caller = coalesce(?2, caller)";
            let entry_row = |row: &Row<'_>| Ok((row.get("log_index")?, envelope_row(row)?));
            let Some((index, envelope)) = db.query_one(sql, params![id, caller], entry_row).optional()? else {
                return Ok(None);
            };
            if !is_entry_id(id, &checked_predicate(&envelope, index, caller)?) {
                return Err(Failure::Corrupt(format!("entry {index} is filed under another id")));
            }
            let sql = "SELECT * FROM checkpoints WHERE tree_size > ? ORDER BY tree_size LIMIT 1";
            let checkpoint = db.query_one(sql, [index], checkpoint_row)?;
            let TreeHead { size, root } = checkpoint.head;
            let proof = merkle::inclusion_proof(index, size, subtree_reader(db)?)?;
            let leaf_hash = merkle::leaf_hash(&envelope.leaf);
            if merkle::root_from_proof(leaf_hash, index, size, &proof) != Some(root) {
                return Err(Failure::Corrupt(format!("entry {index} does not match its checkpoint")));
            }
            Ok(Some((envelope, Inclusion { index, proof, checkpoint })))
        })
    }
}

pub(super) fn identity(db: &Connection) -> Result<LogIdentity, Failure> {
    let keys: String = db.query_one("SELECT public_keys FROM identity", [], |row| row.get(0))?;
    serde_json::from_str(&keys).map_err(|error| Failure::Corrupt(format!("its public keys are unreadable: {error}")))
}

pub(super) fn latest_checkpoint(db: &Connection) -> Result<Checkpoint, Failure> {
    Ok(db.query_one("SELECT * FROM checkpoints ORDER BY tree_size DESC LIMIT 1", [], checkpoint_row)?)
}

pub(super) fn subtree_reader(db: &Connection) -> Result<impl FnMut(Subtree) -> Result<Hash, Failure>, Failure> {
    let mut select = db.prepare("SELECT hash FROM subtrees WHERE serial = ?")?;
    Ok(move |subtree: Subtree| Ok(select.query_one([subtree.serial()], |row| row.get(0))?))
}

fn entries<T>(
    db: &Connection,
    columns: &str,
    Range { start, end }: Range<u64>,
    read: fn(&Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>, Failure> {
    let sql = format!("SELECT {columns} FROM entries WHERE log_index >= ? AND log_index < ? ORDER BY log_index");
    let rows = db.prepare(&sql)?.query_map([start, end], read)?.collect::<Result<Vec<_>, _>>()?;
    if rows.len() as u64 != end - start {
        return Err(Failure::Corrupt(format!("an entry from {start} to {} is missing", end - 1)));
    }
    Ok(rows)
}

/// The labels by which the entry was found may be damaged too, so its `caller` is checked again.
pub(super) fn checked_predicate(envelope: &Envelope, index: u64, caller: Option<&str>) -> Result<Value, Failure> {
    let corrupt = |cause: &str| Failure::Corrupt(format!("entry {index}: {cause}"));
    if !envelope.matches_leaf() {
        return Err(corrupt("it does not match its leaf"));
    }
    let predicate = Claim::parse(&envelope.payload).map_err(|cause| corrupt(&cause))?.predicate;
    if caller.is_some_and(|caller| predicate["caller"].as_str().unwrap_or_default() != caller) {
        return Err(corrupt("it is filed under another caller"));
    }
    Ok(predicate)
}

pub(super) fn envelope_row(row: &Row<'_>) -> rusqlite::Result<Envelope> {
    Ok(Envelope {
        payload: row.get("payload")?,
        signature: row.get("signature")?,
        key_id: row.get("key_id")?,
        leaf: row.get("leaf")?,
    })
}

fn checkpoint_row(row: &Row<'_>) -> rusqlite::Result<Checkpoint> {
    let head = TreeHead { size: row.get("tree_size")?, root: row.get("root")? };
    Ok(Checkpoint { head, note: row.get("note")? })
}
