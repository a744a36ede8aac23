//! The log's SQLite database. It keeps no state between calls, so a failed one leaves none behind.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::TransactionBehavior::{self, Deferred, Immediate};
use rusqlite::{Connection, ErrorCode, OptionalExtension, Row, params};

use crate::bundle::Inclusion;
use crate::checkpoint::{Checkpoint, LogSigner, TreeHead};
use crate::envelope::Envelope;
use crate::merkle::{self, Frontier, Hash, Subtree};
use crate::public_keys::Node;
use crate::{Error, json};

const LOG_FILE: &str = "log.db";
const SCHEMA_VERSION: i64 = 1;
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// A signed statement on its way into the log.
pub(crate) struct Entry {
    pub(crate) id: String,
    pub(crate) kind: &'static str,
    pub(crate) envelope: Envelope,
}

/// One connection to the database.
pub(crate) struct Store {
    connection: Connection,
    path: PathBuf,
}

impl Store {
    pub(crate) fn open(data_dir: &Path) -> Result<Self, Error> {
        let path = data_dir.join(LOG_FILE);
        let connection = connect(&path).map_err(|fault| fault.at(&path))?;
        Ok(Self { connection, path })
    }

    /// The keys that the log is signed with. A new log is created with those from `make_keys`.
    pub(crate) fn identity(&mut self, make_keys: impl FnOnce() -> Result<Node, Error>) -> Result<Node, Error> {
        self.transact(Immediate, |db| {
            if schema_version(db)? == 0 {
                let keys = json::compact(&make_keys().map_err(Fault::Other)?);
                db.execute_batch(include_str!("schema.sql"))?;
                db.execute("INSERT INTO identity VALUES (?)", [keys])?;
                db.pragma_update(None, "user_version", SCHEMA_VERSION)?;
            }
            load_frontier(db)?;
            let keys: String = db.query_one("SELECT public_keys FROM identity", [], |r| r.get(0))?;
            serde_json::from_str(&keys)
                .map_err(|error| Fault::Corrupt(format!("its public keys are unreadable: {error}")))
        })
    }

    /// Commits entries under one checkpoint. An entry whose id is taken gets `None`.
    pub(crate) fn append(&mut self, entries: &[Entry], signer: &LogSigner) -> Result<Vec<Option<Inclusion>>, Error> {
        // The tree is read under the write lock, so even a second process cannot fork it.
        self.transact(Immediate, |db| {
            let mut frontier = load_frontier(db)?;
            let indices = insert_entries(db, entries, &mut frontier)?;
            let checkpoint = signer.sign(TreeHead { size: frontier.size(), root: frontier.root() });
            if indices.iter().any(Option::is_some) {
                let Checkpoint { head, note } = &checkpoint;
                let row = params![head.size, head.root, note];
                db.execute("INSERT INTO checkpoints VALUES (?, ?, ?)", row)?;
            }
            let include = |index| Inclusion { index, proof: frontier.prove(index), checkpoint: checkpoint.clone() };
            Ok(indices.into_iter().map(|index| index.map(include)).collect())
        })
    }

    /// An entry, proven against the checkpoint that it was committed with.
    pub(crate) fn find(&mut self, id: &str) -> Result<Option<(Envelope, Inclusion)>, Error> {
        self.transact(Deferred, |db| {
            let sql = "SELECT log_index, key_id, leaf, signature, payload FROM entries WHERE id = ?";
            let Some((index, envelope)) = db.query_one(sql, [id], entry_row).optional()? else {
                return Ok(None);
            };
            let sql = "SELECT * FROM checkpoints WHERE tree_size > ? ORDER BY tree_size LIMIT 1";
            let checkpoint = db.query_one(sql, [index], checkpoint_row)?;
            let TreeHead { size, root } = checkpoint.head;
            let proof = merkle::inclusion_proof(index, size, subtree_reader(db)?)?;
            let leaf_hash = merkle::leaf_hash(&envelope.leaf);
            if merkle::root_from_proof(leaf_hash, index, size, &proof) != Some(root) {
                return Err(Fault::Corrupt(format!("entry {index} does not match its checkpoint")));
            }
            Ok(Some((envelope, Inclusion { index, proof, checkpoint })))
        })
    }

    fn transact<T>(
        &mut self,
        behavior: TransactionBehavior,
        work: impl FnOnce(&Connection) -> Result<T, Fault>,
    ) -> Result<T, Error> {
        let attempt = || -> Result<T, Fault> {
            let transaction = self.connection.transaction_with_behavior(behavior)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        };
        attempt().map_err(|fault| fault.at(&self.path))
    }
}

fn connect(path: &Path) -> Result<Connection, Fault> {
    // An absolute path cannot be mistaken for a `file:` URI.
    let absolute = std::path::absolute(path).map_err(Error::io("open", path));
    let db = Connection::open(absolute.map_err(Fault::Other)?)?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    // Before any write, so that a newer database is left as it was found.
    schema_version(&db)?;
    // On macOS a plain fsync stops at the drive's cache; elsewhere `fullfsync` does nothing.
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = 1")?;
    Ok(db)
}

fn schema_version(db: &Connection) -> Result<i64, Fault> {
    match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        found if found > SCHEMA_VERSION => Err(Fault::NewerSchema(found)),
        found => Ok(found),
    }
}

/// The tree under the latest checkpoint. Building on a damaged one would sign a fork.
fn load_frontier(db: &Connection) -> Result<Frontier, Fault> {
    let sql = "SELECT * FROM checkpoints ORDER BY tree_size DESC LIMIT 1";
    let head = db.query_one(sql, [], checkpoint_row).optional()?.map(|latest| latest.head);
    let sql = "SELECT coalesce(max(log_index) + 1, 0) FROM entries";
    let size = db.query_one(sql, [], |row| row.get(0))?;
    let frontier = Frontier::load(size, subtree_reader(db)?)?;
    if head != (size > 0).then(|| TreeHead { size, root: frontier.root() }) {
        return Err(Fault::Corrupt(format!("its {size} entries do not match its last checkpoint")));
    }
    Ok(frontier)
}

/// Adds entries to the database and to `frontier`, and returns the index of each new one.
fn insert_entries(db: &Connection, entries: &[Entry], frontier: &mut Frontier) -> Result<Vec<Option<u64>>, Fault> {
    let mut insert_entry =
        db.prepare("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING")?;
    let mut insert_subtree = db.prepare("INSERT INTO subtrees VALUES (?, ?, ?)")?;
    let mut insert = |Entry { id, kind, envelope }: &Entry| {
        let Envelope { payload, signature, key_id, leaf } = envelope;
        let index = frontier.size();
        if insert_entry.execute(params![index, id, kind, key_id, leaf, signature, payload])? == 0 {
            return Ok(None);
        }
        for (subtree, hash) in frontier.push(merkle::leaf_hash(leaf)) {
            insert_subtree.execute(params![subtree.level, subtree.position, hash])?;
        }
        Ok(Some(index))
    };
    entries.iter().map(&mut insert).collect()
}

fn subtree_reader(db: &Connection) -> Result<impl FnMut(Subtree) -> Result<Hash, Fault>, Fault> {
    let mut select = db.prepare("SELECT hash FROM subtrees WHERE level = ? AND position = ?")?;
    Ok(move |Subtree { level, position }| Ok(select.query_one(params![level, position], |row| row.get(0))?))
}

fn entry_row(row: &Row<'_>) -> rusqlite::Result<(u64, Envelope)> {
    let envelope = Envelope {
        payload: row.get("payload")?,
        signature: row.get("signature")?,
        key_id: row.get("key_id")?,
        leaf: row.get("leaf")?,
    };
    Ok((row.get("log_index")?, envelope))
}

fn checkpoint_row(row: &Row<'_>) -> rusqlite::Result<Checkpoint> {
    let head = TreeHead { size: row.get("tree_size")?, root: row.get("root")? };
    Ok(Checkpoint { head, note: row.get("note")? })
}

/// An [`Error`] that has yet to learn the database's path.
enum Fault {
    Storage(rusqlite::Error),
    Corrupt(String),
    NewerSchema(i64),
    Other(Error),
}

impl Fault {
    fn at(self, path: &Path) -> Error {
        let path = path.to_owned();
        match self {
            Self::Storage(cause) => Error::Storage { path, cause: cause.to_string() },
            Self::Corrupt(detail) => Error::Corrupt { path, detail },
            Self::NewerSchema(found) => Error::NewerSchema { path, found, supported: SCHEMA_VERSION },
            Self::Other(error) => error,
        }
    }
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        match (&error, error.sqlite_error_code()) {
            (rusqlite::Error::QueryReturnedNoRows, _) => Self::Corrupt("a row is missing".into()),
            (rusqlite::Error::FromSqlConversionFailure(..), _)
            | (_, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) => Self::Corrupt(error.to_string()),
            _ => Self::Storage(error),
        }
    }
}
