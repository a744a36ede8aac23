//! The digests so far, to catch a statement that was logged twice.
//!
//! They go in a temporary database, which moves to disk once it outgrows its cache. So memory has
//! a bound, whatever the size of the log.

use rusqlite::{Connection, params};

use super::{AuditError, AuditedEntry, LogFaultKind};

pub(super) struct SeenDigests(Connection);

impl SeenDigests {
    pub(super) fn new() -> Result<Self, AuditError> {
        // An empty name asks for a file that is deleted with the connection.
        let db = Connection::open("").map_err(scratch)?;
        let setup = "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32768; BEGIN;
                     CREATE TABLE seen (digest BLOB PRIMARY KEY, log_index INTEGER) WITHOUT ROWID";
        db.execute_batch(setup).map_err(scratch)?;
        Ok(Self(db))
    }

    pub(super) fn insert(&self, AuditedEntry { digest, index, .. }: &AuditedEntry) -> Result<(), AuditError> {
        if self.0.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", params![digest, index]).map_err(scratch)? > 0 {
            return Ok(());
        }
        let first =
            self.0.query_one("SELECT log_index FROM seen WHERE digest = ?", [digest], |row| row.get::<_, u64>(0));
        Err(LogFaultKind::Duplicated
            .at(*index, format!("it is the same statement as entry {}", first.map_err(scratch)?)))
    }
}

fn scratch(error: rusqlite::Error) -> AuditError {
    AuditError::Scratch { cause: error.to_string() }
}
