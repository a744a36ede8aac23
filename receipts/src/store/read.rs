//! Reading entries, hashes and checkpoints.

use std::ops::Range;

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde_json::Value;

use super::StoreError;
use crate::bundle::Inclusion;
use crate::checkpoint::{Checkpoint, TreeHead};
use crate::envelope::Envelope;
use crate::identity::LogIdentity;
use crate::merkle::{self, Hash, Subtree};
use crate::statement::{ParsedStatement, is_entry_id};

pub(super) fn find(
    db: &Connection,
    id: &str,
    caller: Option<&str>,
) -> Result<Option<(Envelope, Inclusion)>, StoreError> {
    let sql = "SELECT * FROM entries JOIN labels USING (label_set) WHERE id = ?1 AND caller = coalesce(?2, caller)";
    let found = db.query_one(sql, params![id, caller], |row| Ok((row.get("log_index")?, envelope_row(row)?)));
    let Some((index, envelope)) = found.optional()? else {
        return Ok(None);
    };
    if !is_entry_id(id, &checked_predicate(&envelope, index, caller)?) {
        return Err(StoreError::Corrupt(format!("entry {index} is filed under another id")));
    }
    let sql = "SELECT * FROM checkpoints WHERE tree_size > ? ORDER BY tree_size LIMIT 1";
    let checkpoint = db.query_one(sql, [index], checkpoint_row)?;
    let TreeHead { size, root } = checkpoint.head;
    let proof = merkle::inclusion_proof(index, size, subtree_reader(db)?)?;
    let leaf_hash = merkle::leaf_hash(&envelope.leaf);
    if merkle::root_from_proof(leaf_hash, index, size, &proof) != Some(root) {
        return Err(StoreError::Corrupt(format!("entry {index} does not match its checkpoint")));
    }
    Ok(Some((envelope, Inclusion { index, proof, checkpoint })))
}

pub(super) fn identity(db: &Connection) -> Result<LogIdentity, StoreError> {
    let keys: String = db.query_one("SELECT public_keys FROM identity", [], |row| row.get(0))?;
    serde_json::from_str(&keys).map_err(|error| StoreError::Corrupt(format!("its public keys are unreadable: {error}")))
}

pub(super) fn latest_checkpoint(db: &Connection) -> Result<Checkpoint, StoreError> {
    Ok(db.query_one("SELECT * FROM checkpoints ORDER BY tree_size DESC LIMIT 1", [], checkpoint_row)?)
}

pub(super) fn subtree_reader(db: &Connection) -> Result<impl FnMut(Subtree) -> Result<Hash, StoreError>, StoreError> {
    let mut select = db.prepare("SELECT hash FROM subtrees WHERE serial = ?")?;
    Ok(move |subtree: Subtree| Ok(select.query_one([subtree.serial()], |row| row.get(0))?))
}

pub(super) fn entries<T>(
    db: &Connection,
    columns: &str,
    Range { start, end }: Range<u64>,
    read: fn(&Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>, StoreError> {
    let sql = format!("SELECT {columns} FROM entries WHERE log_index >= ? AND log_index < ? ORDER BY log_index");
    let rows = db.prepare(&sql)?.query_map([start, end], read)?.collect::<Result<Vec<_>, _>>()?;
    if rows.len() as u64 != end - start {
        return Err(StoreError::Corrupt(format!("an entry from {start} to {} is missing", end - 1)));
    }
    Ok(rows)
}

/// The labels by which the entry was found may be damaged too, so its `caller` is checked again.
pub(super) fn checked_predicate(envelope: &Envelope, index: u64, caller: Option<&str>) -> Result<Value, StoreError> {
    let corrupt = |cause: &str| StoreError::Corrupt(format!("entry {index}: {cause}"));
    if !envelope.matches_leaf() {
        return Err(corrupt("it does not match its leaf"));
    }
    let predicate = ParsedStatement::parse(&envelope.payload).map_err(|cause| corrupt(&cause))?.predicate;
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
