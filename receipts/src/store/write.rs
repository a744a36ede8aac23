//! What may be done under the write lock. The tree is read under it too, so even a second process
//! cannot fork the log.

use std::collections::HashMap;

use rusqlite::{Connection, OptionalExtension, params, params_from_iter};

use super::list::EntryLabels;
use super::read::{self, subtree_reader};
use super::{APPLICATION_ID, SCHEMA_VERSION, StoreError};
use crate::bundle::Inclusion;
use crate::checkpoint::{Checkpoint, LogSigner, TreeHead};
use crate::envelope::{Envelope, ReceiptSigner};
use crate::identity::LogIdentity;
use crate::merkle::{self, Frontier, Hash};
use crate::{Error, LogStatement, json};

/// As much as a few dozen receipts.
const PROBE_BYTES: u32 = 256 << 10;

/// A signed statement on its way into the log. All the work that needs no lock has been done.
pub(crate) struct NewEntry {
    pub(crate) id: String,
    pub(crate) envelope: Envelope,
    labels: EntryLabels,
    leaf_hash: Hash,
}

impl NewEntry {
    pub(crate) fn sign(statement: LogStatement, signer: &ReceiptSigner) -> Result<Self, Error> {
        let envelope = signer.sign(statement.payload()?);
        let labels = EntryLabels::of(&statement);
        Ok(Self { id: statement.id, labels, leaf_hash: merkle::leaf_hash(&envelope.leaf), envelope })
    }

    /// Signs again if a rotation has overtaken this entry.
    pub(crate) fn ensure_signed_by(&mut self, signer: &ReceiptSigner) {
        if self.envelope.key_id != signer.public.id() {
            self.envelope = signer.sign(std::mem::take(&mut self.envelope.payload));
            self.leaf_hash = merkle::leaf_hash(&self.envelope.leaf);
        }
    }
}

/// The database inside a write transaction.
#[derive(Clone, Copy)]
pub(crate) struct WriteTransaction<'a>(pub(super) &'a Connection);

impl WriteTransaction<'_> {
    pub(crate) fn is_started(self) -> Result<bool, StoreError> {
        super::is_started(self.0)
    }

    /// Makes an empty log.
    pub(crate) fn start(self, identity: &LogIdentity, signer: &LogSigner) -> Result<(), StoreError> {
        self.0.execute_batch(include_str!("schema.sql"))?;
        self.0.pragma_update(None, "user_version", SCHEMA_VERSION)?;
        self.0.pragma_update(None, "application_id", APPLICATION_ID)?;
        self.set_identity(identity)?;
        self.insert_checkpoint(&signer.sign(TreeHead { size: 0, root: merkle::sha256(&[]) }))
    }

    pub(crate) fn identity(self) -> Result<LogIdentity, StoreError> {
        read::identity(self.0)
    }

    /// The id of the receipt key that is in use.
    pub(crate) fn key_id(self) -> Result<String, StoreError> {
        Ok(self.0.query_one("SELECT key_id FROM identity", [], |row| row.get(0))?)
    }

    pub(crate) fn set_identity(self, identity: &LogIdentity) -> Result<(), StoreError> {
        let sql = "REPLACE INTO identity (rowid, key_id, public_keys) VALUES (1, ?, ?)";
        self.0.execute(sql, [identity.receipt_key.key.id(), &json::compact(identity)])?;
        Ok(())
    }

    /// The tree under the latest checkpoint. Building on a damaged one would sign a fork.
    pub(crate) fn frontier(self) -> Result<Frontier, StoreError> {
        let size = self.0.query_one("SELECT coalesce(max(log_index) + 1, 0) FROM entries", [], |row| row.get(0))?;
        let frontier = Frontier::load(size, subtree_reader(self.0)?)?;
        if read::latest_checkpoint(self.0)?.head != (TreeHead { size, root: frontier.root() }) {
            return Err(StoreError::Corrupt(format!("its {size} entries do not match its last checkpoint")));
        }
        Ok(frontier)
    }

    /// Adds entries under one checkpoint. An entry whose id is taken gets `None`.
    pub(crate) fn append(self, entries: &[NewEntry], signer: &LogSigner) -> Result<Vec<Option<Inclusion>>, StoreError> {
        let mut frontier = self.frontier()?;
        let indices = self.insert_entries(entries, &mut frontier)?;
        let checkpoint = signer.sign(TreeHead { size: frontier.size(), root: frontier.root() });
        if indices.iter().any(Option::is_some) {
            self.insert_checkpoint(&checkpoint)?;
        }
        let include = |index| Inclusion { index, proof: frontier.prove(index), checkpoint: checkpoint.clone() };
        Ok(indices.into_iter().map(|index| index.map(include)).collect())
    }

    /// Gives the commit something to write that leaves the log as it is. The bytes are random
    /// because SQLite skips a page that would not change.
    pub(crate) fn probe(self) -> Result<(), StoreError> {
        self.frontier()?;
        self.0.execute("REPLACE INTO probe (rowid, filler) VALUES (1, randomblob(?))", [PROBE_BYTES])?;
        Ok(())
    }

    /// Adds entries to the database and to `frontier`, and returns the index of each new one.
    fn insert_entries(self, entries: &[NewEntry], frontier: &mut Frontier) -> Result<Vec<Option<u64>>, StoreError> {
        let mut insert_entry =
            self.0.prepare("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING")?;
        let mut insert_subtree = self.0.prepare("INSERT INTO subtrees VALUES (?, ?)")?;
        let mut label_sets = HashMap::new();
        let mut indices = Vec::new();
        for NewEntry { id, envelope, labels, leaf_hash } in entries {
            if !label_sets.contains_key(labels) {
                label_sets.insert(labels, self.label_set(labels)?);
            }
            let index = frontier.size();
            let Envelope { payload, signature, key_id, leaf } = envelope;
            let is_new =
                insert_entry.execute(params![index, id, label_sets[labels], key_id, leaf, signature, payload])? > 0;
            if is_new {
                for (subtree, hash) in frontier.push(*leaf_hash) {
                    insert_subtree.execute(params![subtree.serial(), hash])?;
                }
            }
            indices.push(is_new.then_some(index));
        }
        Ok(indices)
    }

    fn label_set(self, EntryLabels(labels): &EntryLabels) -> Result<i64, StoreError> {
        let sql = "SELECT label_set FROM labels WHERE (kind, caller, op, fabric, status, method) = (?, ?, ?, ?, ?, ?)";
        if let Some(known) = self.0.query_one(sql, params_from_iter(labels), |row| row.get(0)).optional()? {
            return Ok(known);
        }
        self.0.execute("INSERT INTO labels VALUES (NULL, ?, ?, ?, ?, ?, ?)", params_from_iter(labels))?;
        Ok(self.0.last_insert_rowid())
    }

    fn insert_checkpoint(self, Checkpoint { head, note }: &Checkpoint) -> Result<(), StoreError> {
        self.0.execute("INSERT INTO checkpoints VALUES (?, ?, ?)", params![head.size, head.root, note])?;
        Ok(())
    }
}
