//! `jobs.db`: the jobs that have ended, and those that must survive a crash before they do.

use std::fs::File;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Params, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::record::{Ending, Head, Order, now_us};
use super::{IdempotencyKey, JobStatus};
use crate::JobError;

/// Each takes the database from the version that is its index to the next.
const MIGRATIONS: [&str; 2] = [include_str!("schema.sql"), include_str!("quota.sql")];
const SCHEMA_VERSION: i64 = MIGRATIONS.len() as i64;
const PAGE_BYTES: i32 = 4096;
/// Expiry lets go of the database after this many rows.
const ROWS_PER_DELETE: usize = 2000;
const RECORD_COLUMNS: &str = "created_us, id, caller, op, key, fingerprint, ended_us, status";

/// What a write must survive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Survive {
    /// The end of the process. This costs no fsync.
    Crash,
    PowerCut,
}

/// A job's row, without its answer.
pub(super) struct Record {
    pub(super) head: Head,
    pub(super) ended_us: Option<i64>,
    pub(super) status: JobStatus,
}

/// A job that the last process did not see to its end.
pub(super) struct Unfinished {
    pub(super) record: Record,
    pub(super) order: Option<Order>,
    pub(super) starts: u32,
}

pub(super) struct Ledger {
    connection: Mutex<Connection>,
    /// Jobs that have only a receipt to show. They are written in groups, and before any read.
    deferred: Mutex<Vec<(Head, JobStatus, i64)>>,
}

impl Ledger {
    pub(super) fn open(path: &Path) -> Result<Self, JobError> {
        // SQLite gives its side files the mode of this one.
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.append(true).create(true).open(path).map_err(fault)?;

        let connection = Connection::open(path).map_err(fault)?;
        let version: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(fault)?;
        if version > SCHEMA_VERSION {
            let cause = format!("its format is version {version}, and this joulemux reads up to {SCHEMA_VERSION}");
            return Err(JobError::new("unavailable", format!("{cause}; upgrade joulemux")));
        }
        let mut script = format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"
        );
        if version < SCHEMA_VERSION {
            let steps = MIGRATIONS[version.max(0) as usize..].concat();
            script += &format!("BEGIN; {steps} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;");
        }
        connection.execute_batch(&script).and_then(|()| wipe_journal(&connection)).map_err(fault)?;
        Ok(Self { connection: Mutex::new(connection), deferred: Mutex::default() })
    }

    pub(super) fn last_created_us(&self) -> Result<i64, JobError> {
        self.lock().query_row("SELECT ifnull(max(created_us), 0) FROM jobs", [], |row| row.get(0)).map_err(fault)
    }

    pub(super) fn accept(&self, head: &Head, order: &Order) -> Result<(), JobError> {
        let order = serde_json::to_string(order).expect("an order is plain data");
        self.write(Survive::PowerCut, |connection| {
            put(connection, head, JobStatus::Queued, None, None)?;
            execute(
                connection,
                "UPDATE jobs SET queue_order = ?2 WHERE created_us = ?1",
                params![head.created_us, order],
            )
        })
    }

    /// Counts a start that no orderly stop has followed, or takes one back.
    pub(super) fn add_starts(&self, head: &Head, count: i32) -> Result<(), JobError> {
        let update = "UPDATE jobs SET starts = starts + ?2 WHERE created_us = ?1";
        self.write(Survive::Crash, |connection| execute(connection, update, params![head.created_us, count]))
    }

    /// Keeps a job that has no ending yet from running after a restart.
    pub(super) fn withdraw(&self, head: &Head) -> Result<(), JobError> {
        let update = "UPDATE jobs SET status = 'cancelled' WHERE created_us = ?1 AND status = 'queued'";
        self.write(Survive::PowerCut, |connection| execute(connection, update, [head.created_us]))
    }

    /// Stores an ending whose receipt is about to be logged.
    pub(super) fn draft(&self, head: &Head, ending: &Ending) -> Result<(), JobError> {
        self.write(Survive::PowerCut, |connection| put(connection, head, ending.status(), Some(ending), None))
    }

    /// Makes a draft count. If this write is lost, the next start repeats it.
    pub(super) fn confirm(&self, head: &Head) -> Result<(), JobError> {
        let update = "UPDATE jobs SET ended_us = ?2 WHERE created_us = ?1";
        self.write(Survive::Crash, |connection| execute(connection, update, [head.created_us, now_us()]))
    }

    /// Drops a draft that has no receipt, since its job will run again.
    pub(super) fn requeue(&self, head: &Head) -> Result<(), JobError> {
        self.write(Survive::Crash, |connection| put(connection, head, JobStatus::Queued, None, None))
    }

    pub(super) fn end(&self, head: &Head, ending: &Ending, survive: Survive) -> Result<(), JobError> {
        self.write(survive, |connection| put(connection, head, ending.status(), Some(ending), Some(now_us())))
    }

    /// Records a job that has only its receipt, without waiting for the database.
    pub(super) fn end_later(&self, head: &Head, status: JobStatus) {
        self.deferred.lock().unwrap().push((head.clone(), status, now_us()));
    }

    pub(super) fn flush(&self) -> Result<(), JobError> {
        self.flushed().map(drop)
    }

    /// Forgets a job that left no receipt, which frees its key.
    pub(super) fn forget(&self, head: &Head) -> Result<(), JobError> {
        let connection = self.lock();
        let rows = connection.execute("DELETE FROM jobs WHERE created_us = ?1", [head.created_us]).map_err(fault)?;
        if rows == 0 { Ok(()) } else { wipe_journal(&connection).map_err(fault) }
    }

    /// Deletes the jobs that ended before then, and leaves none of their bytes in any file.
    pub(super) fn expire(&self, before_us: i64) -> Result<(), JobError> {
        let delete = "DELETE FROM jobs WHERE created_us IN (SELECT created_us FROM jobs WHERE ended_us < ?1 LIMIT ?2)";
        let delete_some = || self.lock().prepare_cached(delete)?.execute([before_us, ROWS_PER_DELETE as i64]);
        if delete_some().map_err(fault)? > 0 {
            while delete_some().map_err(fault)? > 0 {}
            wipe_journal(&self.lock()).map_err(fault)?;
        }
        Ok(())
    }

    /// At the limit, deletes the caller's oldest synchronous jobs without a key. Returns what its answers then take.
    pub(super) fn trim_answers(&self, caller: &str, limit_bytes: u64) -> Result<u64, JobError> {
        let used_bytes = || {
            let query = "SELECT ifnull(max(answer_bytes), 0) FROM usage WHERE caller = ?1";
            let read = |row: &Row<'_>| row.get(0).map(i64::unsigned_abs);
            self.lock().prepare_cached(query).and_then(|mut query| query.query_row([caller], read)).map_err(fault)
        };
        let delete = "DELETE FROM jobs WHERE created_us = (SELECT min(created_us) FROM jobs INDEXED BY jobs_unkept
                      WHERE caller = ?1 AND answer IS NOT NULL AND key IS NULL AND queue_order IS NULL)";
        let delete_oldest = || self.lock().prepare_cached(delete)?.execute([caller]);
        if used_bytes()? >= limit_bytes && delete_oldest().map_err(fault)? > 0 {
            // Some slack, so that not every job pays for wiping the journal.
            while used_bytes()? >= limit_bytes - limit_bytes / 256 && delete_oldest().map_err(fault)? > 0 {}
            wipe_journal(&self.lock()).map_err(fault)?;
        }
        used_bytes()
    }

    pub(super) fn find(&self, caller: &str, id: &str) -> Result<Option<Record>, JobError> {
        Ok(select(&*self.flushed()?, "id = ?1 AND caller = ?2", [id, caller])?.pop())
    }

    pub(super) fn find_key(&self, caller: &str, key: &IdempotencyKey) -> Result<Option<Record>, JobError> {
        Ok(select(&self.lock(), "caller = ?1 AND key = ?2", params![caller, key.name])?.pop())
    }

    /// The newest of the caller's ended jobs that were created before `before_us`.
    pub(super) fn list(
        &self,
        caller: &str,
        status: Option<JobStatus>,
        before_us: i64,
        limit: usize,
    ) -> Result<Vec<Record>, JobError> {
        let of_status = match status {
            None => "?2 IS NULL",
            Some(JobStatus::Succeeded) => "status = ?2",
            Some(_) => "status = ?2 AND status <> 'succeeded'",
        };
        // The plus keeps SQLite from choosing the index of `ended_us`.
        let condition = format!(
            "caller = ?1 AND {of_status} AND created_us < ?3 AND +ended_us IS NOT NULL ORDER BY created_us DESC LIMIT ?4"
        );
        select(&*self.flushed()?, &condition, params![caller, status.map(word), before_us, limit as i64])
    }

    /// `None` if the job has expired meanwhile.
    pub(super) fn ending(&self, head: &Head) -> Result<Option<Ending>, JobError> {
        let query = "SELECT status, answer, form, error_code, error_detail FROM jobs WHERE created_us = ?1";
        let read = |row: &Row<'_>| {
            let status = from_word(row.get(0)?)?;
            Ok(match (row.get(1)?, row.get::<_, Option<String>>(3)?) {
                (Some(json), _) => {
                    Ending::Answered { status, json, form: row.get::<_, Option<_>>(2)?.map(from_word).transpose()? }
                }
                (None, Some(code)) => Ending::Failed(JobError::restore(&code, row.get(4)?)),
                (None, None) => Ending::Receipted(status),
            })
        };
        let connection = self.lock();
        connection
            .prepare_cached(query)
            .and_then(|mut query| query.query_row([head.created_us], read))
            .optional()
            .map_err(fault)
    }

    pub(super) fn unfinished(&self) -> Result<Vec<Unfinished>, JobError> {
        let query = format!("SELECT {RECORD_COLUMNS}, queue_order, starts FROM jobs WHERE ended_us IS NULL");
        let read = |row: &Row<'_>| {
            let order = row.get::<_, Option<String>>("queue_order")?.map(|json| serde_json::from_str(&json));
            Ok(Unfinished {
                record: record(row)?,
                order: order.transpose().map_err(unreadable)?,
                starts: row.get("starts")?,
            })
        };
        self.lock().prepare(&query).and_then(|mut query| query.query_map([], read)?.collect()).map_err(fault)
    }

    /// A panic leaves no transaction open, so the connection is still sound.
    fn lock(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Rows that cannot be written are dropped, so that a full disk does not fill the memory too.
    fn flushed(&self) -> Result<MutexGuard<'_, Connection>, JobError> {
        let mut connection = self.lock();
        let deferred = std::mem::take(&mut *self.deferred.lock().unwrap());
        if !deferred.is_empty() {
            let write_all = |connection: &Connection| {
                deferred
                    .iter()
                    .try_for_each(|(head, status, ended_us)| put(connection, head, *status, None, Some(*ended_us)))
            };
            transact(&mut connection, write_all).map_err(fault)?;
        }
        Ok(connection)
    }

    fn write(&self, survive: Survive, work: impl FnOnce(&Connection) -> rusqlite::Result<()>) -> Result<(), JobError> {
        let mut connection = self.lock();
        if survive == Survive::Crash {
            return transact(&mut connection, work).map_err(fault);
        }
        connection.pragma_update(None, "synchronous", "FULL").map_err(fault)?;
        let written = transact(&mut connection, work);
        written.and(connection.pragma_update(None, "synchronous", "NORMAL")).map_err(fault)
    }
}

fn transact(
    connection: &mut Connection,
    work: impl FnOnce(&Connection) -> rusqlite::Result<()>,
) -> rusqlite::Result<()> {
    let transaction = connection.transaction()?;
    work(&transaction)?;
    transaction.commit()
}

fn execute(connection: &Connection, statement: &str, values: impl Params) -> rusqlite::Result<()> {
    connection.prepare_cached(statement)?.execute(values).map(drop)
}

/// The journal holds earlier versions of pages, deleted rows among them.
fn wipe_journal(connection: &Connection) -> rusqlite::Result<()> {
    connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))
}

/// Adds a job's row, or replaces what it says of the job's ending.
fn put(
    connection: &Connection,
    head: &Head,
    status: JobStatus,
    ending: Option<&Ending>,
    ended_us: Option<i64>,
) -> rusqlite::Result<()> {
    let (answer, form, error) = match ending {
        Some(Ending::Answered { json, form, .. }) => (Some(json), form.map(word), None),
        Some(Ending::Failed(error)) => (None, None, Some(error)),
        Some(Ending::Receipted(_)) | None => (None, None, None),
    };
    let padding = (ending.is_some() && head.has_transcript()).then_some(PAGE_BYTES);
    execute(
        connection,
        "INSERT INTO jobs (created_us, id, caller, op, key, fingerprint,
                           ended_us, status, padding, answer, form, error_code, error_detail)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, zeroblob(?9), ?10, ?11, ?12, ?13)
         ON CONFLICT (created_us) DO UPDATE SET ended_us = ?7, status = ?8, padding = zeroblob(?9),
                           answer = ?10, form = ?11, error_code = ?12, error_detail = ?13",
        params![
            head.created_us,
            head.id,
            head.caller,
            head.op,
            head.key.map(|key| key.name),
            head.key.map(|key| key.fingerprint),
            ended_us,
            word(status),
            padding,
            answer,
            form,
            error.map(|error| error.code),
            error.map(|error| &error.detail),
        ],
    )
}

fn select(connection: &Connection, condition: &str, values: impl Params) -> Result<Vec<Record>, JobError> {
    let query = connection.prepare_cached(&format!("SELECT {RECORD_COLUMNS} FROM jobs WHERE {condition}"));
    query.and_then(|mut query| query.query_map(values, record)?.collect()).map_err(fault)
}

fn record(row: &Row<'_>) -> rusqlite::Result<Record> {
    let key = Option::zip(row.get(4)?, row.get(5)?).map(|(name, fingerprint)| IdempotencyKey { name, fingerprint });
    let head = Head { created_us: row.get(0)?, id: row.get(1)?, caller: row.get(2)?, op: row.get(3)?, key };
    Ok(Record { head, ended_us: row.get(6)?, status: from_word(row.get(7)?)? })
}

/// An enum is stored as the API spells it.
fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().expect("a variant without fields is a string").into()
}

fn from_word<T: DeserializeOwned>(word: String) -> rusqlite::Result<T> {
    serde_json::from_value(word.into()).map_err(unreadable)
}

fn unreadable(error: serde_json::Error) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into())
}

fn fault(error: impl std::fmt::Display) -> JobError {
    JobError::new("unavailable", format!("the job database failed: {error}"))
}
