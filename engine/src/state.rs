//! Verdicts, costs and quarantines that outlive the process. Deleting `state.db` costs the time to
//! learn them again, and ends any quarantine.

use std::error::Error as StdError;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use joulemux_storage::{Checksum, STATE_DB, StorageError, checksum, database};
use rusqlite::{Connection, Row, TransactionBehavior, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A quarantine must survive a power cut, and writes are rare.
const SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS learned (kind TEXT, key TEXT, json TEXT NOT NULL, PRIMARY KEY (kind, key))";
/// Version 0 had no checksums.
const SCHEMA_VERSION: i64 = 1;
const SELECT: &str = "SELECT rowid, kind, key, json, checksum FROM learned";
/// The one kind of value that cannot be learned again.
const QUARANTINE: &[u8] = b"quarantine";

pub(crate) struct StateStore {
    path: PathBuf,
    connection: Mutex<Connection>,
}

/// A row as it is stored, which may be anything.
struct StoredRow {
    rowid: i64,
    kind: Vec<u8>,
    key: Vec<u8>,
    json: Vec<u8>,
    checksum: Vec<u8>,
}

impl StateStore {
    pub(crate) fn path(data_dir: &Path) -> PathBuf {
        data_dir.join(STATE_DB)
    }

    pub(crate) fn open(data_dir: &Path) -> Result<Self, StorageError> {
        let path = Self::path(data_dir);
        match open_checked(&path) {
            Ok(connection) => Ok(Self { path, connection: Mutex::new(connection) }),
            Err(error) => {
                let fix = "it can be deleted, which ends any quarantine and has the fabrics tested again";
                Err(StorageError::File { path, detail: format!("{error}; {fix}") })
            }
        }
    }

    /// What cannot be read counts as not yet learned.
    pub(crate) fn get<T: DeserializeOwned>(&self, kind: &str, key: &str) -> Option<T> {
        let query = format!("{SELECT} WHERE kind = ?1 AND key = ?2");
        let stored = self.connection.lock().unwrap().query_row(&query, [kind, key], StoredRow::read).ok()?;
        serde_json::from_slice(&stored.json).ok().filter(|_| stored.is_intact_as(kind.as_bytes()))
    }

    /// Returns once the value is durable. A failed write stops no job: the value is still in memory.
    pub(crate) fn put(&self, kind: &str, key: &str, value: &impl Serialize) {
        let json = serde_json::to_string(value).expect("stored values are plain data");
        let checksum = row_checksum(kind.as_bytes(), key.as_bytes(), json.as_bytes());
        let insert = "INSERT OR REPLACE INTO learned VALUES (?1, ?2, ?3, ?4)";
        if let Err(error) = self.connection.lock().unwrap().execute(insert, params![kind, key, json, checksum]) {
            tracing::warn!("cannot store the {kind} in {}: {error}", self.path.display());
        }
    }

    pub(crate) fn close(&self) -> Result<(), StorageError> {
        database::close(&mut self.connection.lock().unwrap()).map_err(StorageError::file(&self.path))
    }
}

/// Brings the schema up to date, and drops the damaged values, which are then learned again.
fn open_checked(path: &Path) -> Result<Connection, Box<dyn StdError>> {
    let mut connection = database::open(path)?;
    connection.execute_batch(SETUP)?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let version: i64 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version > SCHEMA_VERSION {
        return Err(format!("its format is version {version}, which needs a newer joulemux").into());
    }
    if version < SCHEMA_VERSION {
        transaction.execute_batch("ALTER TABLE learned ADD COLUMN checksum BLOB")?;
        transaction.pragma_update(None, "user_version", SCHEMA_VERSION)?;
    }
    let rows = transaction.prepare(SELECT)?.query_map([], StoredRow::read)?.collect::<Result<Vec<_>, _>>()?;
    for row in rows.iter().filter(|row| !row.is_intact_as(&row.kind)) {
        if version < SCHEMA_VERSION {
            let checksum = row_checksum(&row.kind, &row.key, &row.json);
            transaction.execute("UPDATE learned SET checksum = ?2 WHERE rowid = ?1", params![row.rowid, checksum])?;
        } else if row.kind == QUARANTINE || row.is_intact_as(QUARANTINE) {
            return Err("the record of a quarantine is damaged".into());
        } else {
            tracing::warn!("a value in {} is damaged, and will be learned again", path.display());
            transaction.execute("DELETE FROM learned WHERE rowid = ?1", [row.rowid])?;
        }
    }
    transaction.commit()?;
    Ok(connection)
}

impl StoredRow {
    fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let bytes = |index: usize| row.get_ref(index).map(|value| value.as_bytes().unwrap_or_default().to_vec());
        Ok(Self { rowid: row.get(0)?, kind: bytes(1)?, key: bytes(2)?, json: bytes(3)?, checksum: bytes(4)? })
    }

    fn is_intact_as(&self, kind: &[u8]) -> bool {
        self.checksum == row_checksum(kind, &self.key, &self.json)
    }
}

fn row_checksum(kind: &[u8], key: &[u8], json: &[u8]) -> Checksum {
    checksum([kind, key, json].map(Some))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn damaged(sql: &str) -> (StateStore, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let state = StateStore::open(folder.path()).unwrap();
        state.put("host power", "cpu", &1000);
        state.put("quarantine", "card", &"it was wrong");
        state.connection.lock().unwrap().execute_batch(sql).unwrap();
        (state, folder)
    }

    #[test]
    fn a_damaged_value_is_learned_again() {
        let (running, folder) = damaged("UPDATE learned SET json = '9000' WHERE key = 'cpu'");
        for state in [running, StateStore::open(folder.path()).unwrap()] {
            assert_eq!(state.get::<u64>("host power", "cpu"), None);
            assert_eq!(state.get::<String>("quarantine", "card").unwrap(), "it was wrong");
        }
    }

    #[test]
    fn damage_does_not_end_a_quarantine() {
        for change in ["kind = 'quarantind'", "key = 'care'", "json = 'null'", "checksum = NULL"] {
            let (_, folder) = damaged(&format!("UPDATE learned SET {change} WHERE key = 'card'"));
            assert!(StateStore::open(folder.path()).err().unwrap().to_string().contains("quarantine is damaged"));
        }
    }

    #[test]
    fn values_from_before_checksums_are_kept_and_every_write_is_synced() {
        let (_, folder) = damaged("ALTER TABLE learned DROP COLUMN checksum; PRAGMA user_version = 0");
        let state = StateStore::open(folder.path()).unwrap();
        assert_eq!(state.get::<String>("quarantine", "card").unwrap(), "it was wrong");
        let level = state.connection.lock().unwrap().pragma_query_value(None, "synchronous", |row| row.get(0));
        assert_eq!(level, Ok(2), "2 is FULL");
    }
}
