//! The log's SQLite database. It keeps no state between calls, so a failed one leaves none behind.

mod list;
mod read;
mod write;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};

pub use list::{EntryFilter, ListedEntry};
pub(crate) use write::{NewEntry, WriteTransaction};

use self::read::subtree_reader;
use crate::bundle::Inclusion;
use crate::checkpoint::Checkpoint;
use crate::envelope::Envelope;
use crate::identity::LogIdentity;
use crate::merkle::{self, Hash, Subtree};
use crate::{Error, consistency, files};

const LOG_FILE: &str = "log.db";
const SCHEMA_VERSION: i64 = 1;
/// Tells our database from any other that has the same schema version.
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Jlog");
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// One connection to the database.
pub(crate) struct LogStore {
    connection: Connection,
    path: PathBuf,
}

impl LogStore {
    /// Makes an empty file if there is none.
    pub(crate) fn open(data_dir: &Path) -> Result<Self, Error> {
        // SQLite gives its side files the mode of this one.
        files::create_private(&data_dir.join(LOG_FILE))?;
        // On macOS a plain fsync stops at the drive's cache; elsewhere `fullfsync` does nothing.
        let pragmas = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = 1";
        Self::connect(data_dir, OpenFlags::default(), pragmas)
    }

    pub(crate) fn open_to_read(data_dir: &Path) -> Result<Self, Error> {
        let no_log = || Error::NoLog { data_dir: data_dir.to_owned() };
        if !data_dir.join(LOG_FILE).exists() {
            return Err(no_log());
        }
        // A connection that is opened read-only leaves its write-ahead files behind.
        let flags = OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE;
        let mut store = Self::connect(data_dir, flags, "PRAGMA query_only = 1")?;
        if store.read(is_started)? { Ok(store) } else { Err(no_log()) }
    }

    fn connect(data_dir: &Path, flags: OpenFlags, pragmas: &str) -> Result<Self, Error> {
        let path = data_dir.join(LOG_FILE);
        // An absolute path cannot be mistaken for a `file:` URI.
        let absolute = std::path::absolute(&path).map_err(Error::io("open", &path))?;
        let connect = || -> Result<Connection, StoreError> {
            let db = Connection::open_with_flags(absolute, flags)?;
            db.busy_timeout(BUSY_TIMEOUT)?;
            // Before any write, so that a newer database is left as it was found.
            is_started(&db)?;
            db.execute_batch(pragmas)?;
            Ok(db)
        };
        Ok(Self { connection: connect().map_err(|failure| failure.at(&path))?, path })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Moves the write-ahead log into the database.
    pub(crate) fn empty_journal(&self) -> Result<(), Error> {
        let sql = "PRAGMA wal_checkpoint(TRUNCATE)";
        let cause = match self.connection.query_one(sql, [], |row| row.get::<_, bool>(0)) {
            Ok(false) => return Ok(()),
            Ok(true) => "another process is reading it".into(),
            Err(error) => error.to_string(),
        };
        Err(Error::Storage { path: self.path.clone(), cause: format!("{cause}, so its -wal file is still needed") })
    }

    /// The connection then has no tables, so any later use fails.
    pub(crate) fn close(&mut self) -> Result<(), Error> {
        self.connection = Connection::open_in_memory().map_err(|error| StoreError::from(error).at(&self.path))?;
        Ok(())
    }

    /// The keys that the log is signed with.
    pub(crate) fn identity(&mut self) -> Result<LogIdentity, Error> {
        self.read(read::identity)
    }

    pub(crate) fn latest_checkpoint(&mut self) -> Result<Checkpoint, Error> {
        self.read(read::latest_checkpoint)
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
        self.read(|db| read::entries(db, "leaf", indices, |row| row.get(0)))
    }

    pub(crate) fn envelopes(&mut self, indices: Range<u64>) -> Result<Vec<Envelope>, Error> {
        self.read(|db| read::entries(db, "*", indices, read::envelope_row))
    }

    /// An entry, proven against the checkpoint that it was committed with.
    pub(crate) fn find(&mut self, id: &str, caller: Option<&str>) -> Result<Option<(Envelope, Inclusion)>, Error> {
        self.read(|db| read::find(db, id, caller))
    }

    /// The indices of the newest matching entries, newest first.
    pub(crate) fn newest(&mut self, filter: &EntryFilter<'_>, limit: usize) -> Result<Vec<u64>, Error> {
        self.read(|db| list::newest(db, filter, limit))
    }

    pub(crate) fn listed(&mut self, index: u64, caller: Option<&str>) -> Result<ListedEntry, Error> {
        self.read(|db| list::entry(db, index, caller))
    }

    fn read<T>(&mut self, work: impl FnOnce(&Connection) -> Result<T, StoreError>) -> Result<T, Error> {
        self.transact(TransactionBehavior::Deferred, work)
    }

    /// Does `work` under SQLite's write lock, which no other process can share, and commits it.
    pub(crate) fn write<T>(
        &mut self,
        work: impl FnOnce(WriteTransaction<'_>) -> Result<T, StoreError>,
    ) -> Result<T, Error> {
        self.transact(TransactionBehavior::Immediate, |db| work(WriteTransaction(db)))
    }

    fn transact<T>(
        &mut self,
        behavior: TransactionBehavior,
        work: impl FnOnce(&Connection) -> Result<T, StoreError>,
    ) -> Result<T, Error> {
        let attempt = || -> Result<T, StoreError> {
            let transaction = self.connection.transaction_with_behavior(behavior)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        };
        attempt().map_err(|failure| failure.at(&self.path))
    }
}

/// Whether the database holds a log. One that this version must not touch is an error.
fn is_started(db: &Connection) -> Result<bool, StoreError> {
    let sql = "SELECT * FROM pragma_user_version, pragma_application_id";
    match db.query_one(sql, [], |row| Ok((row.get(0)?, row.get(1)?)))? {
        (0, 0) => Ok(false),
        (found, _) if found > SCHEMA_VERSION => Err(StoreError::NewerSchema(found)),
        (SCHEMA_VERSION, APPLICATION_ID) => Ok(true),
        _ => Err(StoreError::Corrupt("it is another kind of database".into())),
    }
}

/// An [`Error`] that has yet to learn the database's path.
pub(crate) enum StoreError {
    Storage(rusqlite::Error),
    Corrupt(String),
    NewerSchema(i64),
    Other(Error),
}

impl StoreError {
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

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match (&error, error.sqlite_error_code()) {
            (rusqlite::Error::QueryReturnedNoRows, _) => Self::Corrupt("a row is missing".into()),
            (rusqlite::Error::FromSqlConversionFailure(..), _)
            | (_, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) => Self::Corrupt(error.to_string()),
            _ => Self::Storage(error),
        }
    }
}
