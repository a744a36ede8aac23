//! Verdicts and costs that outlive the process. Deleting `state.db` costs the time to learn them again,
//! and ends any quarantine.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rusqlite::{Connection, OptionalExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

const SCHEMA: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS learned (kind TEXT, key TEXT, json TEXT NOT NULL, PRIMARY KEY (kind, key))";

pub(crate) struct State {
    path: PathBuf,
    connection: Mutex<Connection>,
}

impl State {
    pub(crate) fn path(data_dir: &Path) -> PathBuf {
        data_dir.join("state.db")
    }

    pub(crate) fn open(data_dir: &Path) -> Result<Self, Error> {
        let path = Self::path(data_dir);
        match Connection::open(&path).and_then(|connection| connection.execute_batch(SCHEMA).map(|()| connection)) {
            Ok(connection) => Ok(Self { path, connection: Mutex::new(connection) }),
            Err(error) => Err(Error::File { path, detail: format!("{error}; it is only a cache, and can be deleted") }),
        }
    }

    /// What cannot be read counts as not yet learned.
    pub(crate) fn get<T: DeserializeOwned>(&self, kind: &str, key: &str) -> Option<T> {
        let connection = self.connection.lock().unwrap();
        let query = "SELECT json FROM learned WHERE kind = ?1 AND key = ?2";
        let json = connection.query_row(query, [kind, key], |row| row.get::<_, String>(0)).optional();
        serde_json::from_str(&json.ok()??).ok()
    }

    /// A failed write stops no job: the value is still in memory.
    pub(crate) fn put(&self, kind: &str, key: &str, value: &impl Serialize) {
        let json = serde_json::to_string(value).expect("stored values are plain data");
        let insert = "INSERT OR REPLACE INTO learned VALUES (?1, ?2, ?3)";
        if let Err(error) = self.connection.lock().unwrap().execute(insert, [kind, key, &json]) {
            tracing::warn!("cannot store the {kind} in {}: {error}", self.path.display());
        }
    }
}
