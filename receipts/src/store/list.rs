//! Listing entries by their labels, in a time that does not depend on the log's size.

use std::collections::BinaryHeap;

use rusqlite::{Connection, OptionalExtension, params};
use serde_json::Value;

use super::StoreError;
use super::read::{checked_predicate, envelope_row};
use crate::LogStatement;

/// The columns of the `labels` table, in order.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct EntryLabels(pub(super) [String; 6]);

impl EntryLabels {
    pub(super) fn of(LogStatement { kind, predicate, .. }: &LogStatement) -> Self {
        let [caller, op, fabric, status] = ["caller", "op", "fabric", "status"].map(|field| predicate[field].as_str());
        let labels = [Some(*kind), caller, op, fabric, status, predicate["energy"]["method"].as_str()];
        Self(labels.map(|label| label.unwrap_or_default().to_owned()))
    }
}

/// Which entries to list. Each label that is given must match.
#[derive(Clone, Copy, Debug, Default)]
pub struct EntryFilter<'a> {
    /// The statement's kind.
    pub kind: Option<&'a str>,
    /// The predicate's `caller`.
    pub caller: Option<&'a str>,
    /// The predicate's `op`.
    pub op: Option<&'a str>,
    /// The predicate's `fabric`, or its part before a colon: `cuda` matches `cuda:0`.
    pub fabric: Option<&'a str>,
    /// The predicate's `status`.
    pub status: Option<&'a str>,
    /// The predicate's `energy.method`.
    pub method: Option<&'a str>,
    /// Only entries with a lower index.
    pub before: Option<u64>,
}

/// An entry that matches its leaf. Its signature and its place in the tree have not been verified.
#[derive(Clone, Debug)]
pub struct ListedEntry {
    /// The entry's place in the log.
    pub index: u64,
    /// The statement's kind.
    pub kind: String,
    /// The claim, with its `id`.
    pub predicate: Value,
}

pub(super) fn entry(db: &Connection, index: u64, caller: Option<&str>) -> Result<ListedEntry, StoreError> {
    let sql = "SELECT * FROM entries JOIN labels USING (label_set) WHERE log_index = ?";
    let (kind, envelope) = db.query_one(sql, [index], |row| Ok((row.get("kind")?, envelope_row(row)?)))?;
    Ok(ListedEntry { index, kind, predicate: checked_predicate(&envelope, index, caller)? })
}

/// Merges the entries of the matching label sets, each of which the index holds in order.
pub(super) fn newest(db: &Connection, filter: &EntryFilter<'_>, limit: usize) -> Result<Vec<u64>, StoreError> {
    let EntryFilter { kind, caller, op, fabric, status, method, before } = *filter;
    let mut matching = db.prepare(
        "SELECT label_set FROM labels
         WHERE (kind, caller, op) = (coalesce(?1, kind), coalesce(?2, caller), coalesce(?3, op))
           AND (status, method) = (coalesce(?5, status), coalesce(?6, method))
           AND (?4 IS NULL OR instr(fabric || ':', ?4 || ':') = 1)",
    )?;
    let sql = "SELECT log_index FROM entries WHERE label_set = ? AND log_index < ? ORDER BY log_index DESC LIMIT 1";
    let mut select = db.prepare(sql)?;
    let mut previous = |label_set: i64, before: u64| {
        select.query_one(params![label_set, before], |row| Ok((row.get::<_, u64>(0)?, label_set))).optional()
    };
    let mut heads = BinaryHeap::new();
    for label_set in matching.query_map([kind, caller, op, fabric, status, method], |row| row.get(0))? {
        heads.extend(previous(label_set?, before.unwrap_or(u64::MAX).min(i64::MAX as u64))?);
    }
    let mut indices = Vec::new();
    while indices.len() < limit
        && let Some((index, label_set)) = heads.pop()
    {
        indices.push(index);
        heads.extend(previous(label_set, index)?);
    }
    Ok(indices)
}
