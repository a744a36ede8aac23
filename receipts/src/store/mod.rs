//! The log's SQLite database. It keeps no state between calls, so a failed one leaves none behind.

mod list;
mod read;
mod write;

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};

pub use list::{Filter, Listed};
pub(crate) use write::{Locked, NewEntry};

use crate::{Error, files};

const LOG_FILE: &str = "log.db";
const SCHEMA_VERSION: i64 = 1;
/// Tells our database from any other that has the same schema version.
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Jlog");
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// One connection to the database.
pub(crate) struct Store {
    connection: Connection,
    path: PathBuf,
}

impl Store {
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
        let connect = || -> Result<Connection, Failure> {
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
        self.connection = Connection::open_in_memory().map_err(|error| Failure::from(error).at(&self.path))?;
        Ok(())
    }

    fn read<T>(&mut self, work: impl FnOnce(&Connection) -> Result<T, Failure>) -> Result<T, Error> {
        self.transact(TransactionBehavior::Deferred, work)
    }

    /// Does `work` under SQLite's write lock, which no other process can share, and commits it.
    pub(crate) fn write<T>(&mut self, work: impl FnOnce(Locked<'_>) -> Result<T, Failure>) -> Result<T, Error> {
        self.transact(TransactionBehavior::Immediate, |db| work(Locked(db)))
    }

    fn transact<T>(
        &mut self,
        behavior: TransactionBehavior,
        work: impl FnOnce(&Connection) -> Result<T, Failure>,
    ) -> Result<T, Error> {
        let attempt = || -> Result<T, Failure> {
            let transaction = self.connection.transaction_with_behavior(behavior)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        };
        attempt().map_err(|failure| failure.at(&self.path))
    }
}

/// Whether the database holds a log. One that this version must not touch is an error.
fn is_started(db: &Connection) -> Result<bool, Failure> {
    let sql = "SELECT * FROM pragma_user_version, pragma_application_id";
    match db.query_one(sql, [], |row| Ok((row.get(0)?, row.get(1)?)))? {
        (0, 0) => Ok(false),
        (found, _) if found > SCHEMA_VERSION => Err(Failure::NewerSchema(found)),
        (SCHEMA_VERSION, APPLICATION_ID) => Ok(true),
        _ => Err(Failure::Corrupt("it is another kind of database".into())),
    }
}

/// An [`Error`] that has yet to learn the database's path.
pub(crate) enum Failure {
    Storage(rusqlite::Error),
    Corrupt(String),
    NewerSchema(i64),
    Other(Error),
}

impl Failure {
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

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        match (&error, error.sqlite_error_code()) {
            (rusqlite::Error::QueryReturnedNoRows, _) => Self::Corrupt("a row is missing".into()),
            (rusqlite::Error::FromSqlConversionFailure(..), _)
            | (_, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) => Self::Corrupt(error.to_string()),
            _ => Self::Storage(error),
        }
    }
}
