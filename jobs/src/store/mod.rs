//! `jobs.db`: the jobs that have ended, and those that must survive a crash before they do.

mod row;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use joulemux_protocol::{ErrorCode, JobError, JobStatus};
use joulemux_storage::database;
use joulemux_util::fs::Durability;
use rusqlite::{Connection, OptionalExtension, Params, Row, params};

use self::row::{ENDING_COLUMNS, EndingColumns, JOB_COLUMNS, PAGE_BYTES, QUEUE_COLUMNS, execute};
pub(crate) use self::row::{JobRow, StoredEnding};
use crate::error::damaged;
use crate::key::IdempotencyKey;
use crate::record::{Ending, JobMetadata, QueueEntry, now_us};

/// The first script makes a database of [`FIRST_VERSION`], and each later one takes it to the next version.
const SCRIPTS: [&str; 2] = [include_str!("schema.sql"), include_str!("checksums.sql")];
const FIRST_VERSION: i64 = 2;
const SCHEMA_VERSION: i64 = FIRST_VERSION + SCRIPTS.len() as i64 - 1;
/// Expiry lets go of the database after this many rows.
const ROWS_PER_DELETE: i64 = 2000;

pub(crate) struct JobStore {
    connection: Mutex<Connection>,
    /// They are written in groups, and before any read.
    deferred: Mutex<Vec<DeferredRow>>,
    /// Whether the journal may still hold deleted rows.
    is_wipe_due: AtomicBool,
}

/// A job that has only a receipt to show.
struct DeferredRow {
    metadata: Arc<JobMetadata>,
    status: JobStatus,
    ended_us: i64,
}

/// A job that the last process did not see to its end.
pub(crate) struct UnfinishedRow {
    pub(crate) row: JobRow,
    /// Only a queued job has one.
    pub(crate) entry: Result<Option<QueueEntry>, JobError>,
    pub(crate) starts: u32,
}

impl JobStore {
    pub(crate) fn open(path: &Path) -> Result<Self, JobError> {
        let connection = database::open(path).map_err(db_error)?;
        let version = connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(db_error)?;
        let migration = migration_from(version)?;
        let script = format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; {migration}"
        );
        connection.execute_batch(&script).map_err(db_error)?;
        // A crash may have come between a deletion and its wipe.
        let is_wipe_due = AtomicBool::new(true);
        Ok(Self { connection: Mutex::new(connection), deferred: Mutex::default(), is_wipe_due })
    }

    /// Every later call fails.
    pub(crate) fn close(&self) -> io::Result<()> {
        database::close(&mut self.lock())
    }

    pub(crate) fn last_created_us(&self) -> Result<i64, JobError> {
        self.lock().query_row("SELECT ifnull(max(created_us), 0) FROM jobs", [], |row| row.get(0)).map_err(db_error)
    }

    pub(crate) fn insert_queued(&self, metadata: &JobMetadata, entry: &QueueEntry) -> Result<(), JobError> {
        self.write(Durability::Durable, |connection| {
            EndingColumns::of_status(metadata, JobStatus::Queued).write(connection, metadata, None)?;
            row::write_queue_entry(connection, metadata, entry)
        })
    }

    /// Counts a start that no orderly stop has followed, or takes one back.
    pub(crate) fn add_starts(&self, metadata: &JobMetadata, count: i32) -> Result<(), JobError> {
        let update = "UPDATE jobs SET starts = starts + ?2 WHERE created_us = ?1";
        self.write(Durability::Volatile, |connection| execute(connection, update, params![metadata.created_us, count]))
    }

    /// Keeps a job that has no ending yet from running after a restart.
    pub(crate) fn cancel_queued(&self, metadata: &JobMetadata) -> Result<(), JobError> {
        let update = "UPDATE jobs SET status = 'cancelled' WHERE created_us = ?1 AND status = 'queued'";
        self.write(Durability::Durable, |connection| execute(connection, update, [metadata.created_us]))
    }

    /// Stores an ending whose receipt is about to be logged.
    pub(crate) fn write_draft(&self, metadata: &JobMetadata, ending: &Ending) -> Result<(), JobError> {
        let columns = EndingColumns::of_ending(metadata, ending);
        self.write(Durability::Durable, |connection| columns.write(connection, metadata, None))
    }

    /// Makes a draft count. If this write is lost, the next start repeats it.
    pub(crate) fn confirm_draft(&self, metadata: &JobMetadata) -> Result<(), JobError> {
        let update = "UPDATE jobs SET ended_us = ?2 WHERE created_us = ?1";
        self.write(Durability::Volatile, |connection| execute(connection, update, [metadata.created_us, now_us()]))
    }

    /// Drops a draft that has no receipt, since its job will run again.
    pub(crate) fn discard_draft(&self, metadata: &JobMetadata) -> Result<(), JobError> {
        let columns = EndingColumns::of_status(metadata, JobStatus::Queued);
        self.write(Durability::Volatile, |connection| columns.write(connection, metadata, None))
    }

    pub(crate) fn end(&self, metadata: &JobMetadata, ending: &Ending, durability: Durability) -> Result<(), JobError> {
        let columns = EndingColumns::of_ending(metadata, ending);
        self.write(durability, |connection| columns.write(connection, metadata, Some(now_us())))
    }

    /// Records a job that has only its receipt, without waiting for the database.
    pub(crate) fn end_deferred(&self, metadata: &Arc<JobMetadata>, status: JobStatus) {
        let row = DeferredRow { metadata: Arc::clone(metadata), status, ended_us: now_us() };
        self.deferred.lock().unwrap().push(row);
    }

    pub(crate) fn flush(&self) -> Result<(), JobError> {
        self.write_deferred(&mut self.lock())
    }

    /// Forgets a job that left no receipt, which frees its key.
    pub(crate) fn forget(&self, metadata: &JobMetadata) -> Result<(), JobError> {
        if self.delete("DELETE FROM jobs WHERE created_us = ?1", [metadata.created_us])? {
            self.wipe_journal()?;
        }
        Ok(())
    }

    /// Deletes the jobs that ended before then, and leaves none of their bytes in any file.
    pub(crate) fn delete_expired(&self, before_us: i64) -> Result<(), JobError> {
        let delete = "DELETE FROM jobs WHERE created_us IN (SELECT created_us FROM jobs WHERE ended_us < ?1 LIMIT ?2)";
        while self.delete(delete, [before_us, ROWS_PER_DELETE])? {
            self.is_wipe_due.store(true, Ordering::Relaxed);
        }
        if self.is_wipe_due.load(Ordering::Relaxed) {
            self.wipe_journal()?;
        }
        Ok(())
    }

    /// At the limit, deletes the caller's oldest jobs that are not durable. Returns what its answers then take.
    pub(crate) fn trim_answers(&self, caller: &str, limit_bytes: u64) -> Result<u64, JobError> {
        let delete_oldest = "DELETE FROM jobs WHERE created_us = (
            SELECT min(created_us) FROM jobs INDEXED BY jobs_unkept
            WHERE caller = ?1 AND answer IS NOT NULL AND key IS NULL AND queue_order IS NULL)";
        let used_bytes = self.answer_bytes(caller)?;
        if used_bytes < limit_bytes || !self.delete(delete_oldest, [caller])? {
            return Ok(used_bytes);
        }
        // Some slack, so that not every job pays for wiping the journal.
        let target_bytes = limit_bytes - limit_bytes / 256;
        while self.answer_bytes(caller)? >= target_bytes && self.delete(delete_oldest, [caller])? {}
        self.wipe_journal()?;
        self.answer_bytes(caller)
    }

    pub(crate) fn find_by_id(&self, caller: &str, id: &str) -> Result<Option<JobRow>, JobError> {
        let mut connection = self.lock();
        self.write_deferred(&mut connection)?;
        match select(&connection, "id = ?1 AND caller = ?2", [id, caller])?.pop() {
            // A damaged index may lead to another row.
            Some(row) if row.metadata.id != id => Err(damaged("record", id)),
            found => Ok(found),
        }
    }

    pub(crate) fn find_by_key(&self, caller: &str, key: &IdempotencyKey) -> Result<Option<JobRow>, JobError> {
        let connection = self.lock();
        // A damaged index can hide a row, and the job would then run twice.
        for index in ["jobs_by_key", "jobs_by_key_copy"] {
            let condition =
                format!("created_us = (SELECT created_us FROM jobs INDEXED BY {index} WHERE caller = ?1 AND key = ?2)");
            if let Some(row) = select(&connection, &condition, params![caller, key.name])?.pop() {
                if row.metadata.key.is_none_or(|stored| stored.name != key.name) {
                    return Err(damaged("record", &row.metadata.id));
                }
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    /// The newest of the caller's ended jobs that were created before `before_us`.
    pub(crate) fn list(
        &self,
        caller: &str,
        status: Option<JobStatus>,
        before_us: i64,
        limit: usize,
    ) -> Result<Vec<JobRow>, JobError> {
        let of_status = match status {
            None => "?2 IS NULL",
            Some(JobStatus::Succeeded) => "status = ?2",
            Some(_) => "status = ?2 AND status <> 'succeeded'",
        };
        // The plus keeps SQLite from choosing the index of `ended_us`.
        let condition = format!(
            "caller = ?1 AND {of_status} AND created_us < ?3 AND +ended_us IS NOT NULL ORDER BY created_us DESC LIMIT ?4"
        );
        let mut connection = self.lock();
        self.write_deferred(&mut connection)?;
        select(&connection, &condition, params![caller, status.map(row::to_word), before_us, limit as i64])
    }

    /// `None` if the job has expired meanwhile.
    pub(crate) fn ending(&self, metadata: &JobMetadata) -> Result<Option<StoredEnding>, JobError> {
        let query = format!("SELECT {ENDING_COLUMNS} FROM jobs WHERE created_us = ?1");
        let Some(columns) = self.query_row(&query, [metadata.created_us], EndingColumns::read)? else {
            return Ok(None);
        };
        let ending = columns.and_then(|columns| columns.parse(metadata));
        ending.map(Some).map_err(|_| damaged("answer", &metadata.id))
    }

    /// `None` if no queued job has this id.
    pub(crate) fn queue_entry(&self, id: &str) -> Result<Option<QueueEntry>, JobError> {
        let query = format!("SELECT {JOB_COLUMNS}, {QUEUE_COLUMNS} FROM jobs WHERE id = ?1");
        let entry = self.query_row(&query, [id], |row| row::read_queue_entry(row, &JobRow::read(row)?.metadata))?;
        entry.unwrap_or(Ok(None)).map_err(|_| damaged("request", id))
    }

    /// A row that cannot be read does not keep the other jobs from running.
    pub(crate) fn unfinished(&self) -> Result<Vec<UnfinishedRow>, JobError> {
        let query = format!("SELECT {JOB_COLUMNS}, {QUEUE_COLUMNS}, starts FROM jobs WHERE ended_us IS NULL");
        let connection = self.lock();
        let mut query = connection.prepare(&query).map_err(db_error)?;
        let mut rows = query.query([]).map_err(db_error)?;
        let mut unfinished = Vec::new();
        while let Some(row) = rows.next().map_err(db_error)? {
            match read_unfinished(row) {
                Ok(job) => unfinished.push(job),
                Err(error) => tracing::error!(%error, "an unfinished job is damaged, and is lost"),
            }
        }
        Ok(unfinished)
    }

    fn answer_bytes(&self, caller: &str) -> Result<u64, JobError> {
        let query = "SELECT answer_bytes FROM usage WHERE caller = ?1";
        let used_bytes = self.query_row(query, [caller], |row| row.get(0).map(i64::unsigned_abs))?;
        used_bytes.unwrap_or(Ok(0)).map_err(db_error)
    }

    /// The outer error is the database's, and the inner one is the row's.
    fn query_row<T>(
        &self,
        query: &str,
        values: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<rusqlite::Result<T>>, JobError> {
        let connection = self.lock();
        let mut query = connection.prepare_cached(query).map_err(db_error)?;
        query.query_row(values, |row| Ok(read(row))).optional().map_err(db_error)
    }

    /// Returns whether any row was deleted.
    fn delete(&self, statement: &str, values: impl Params) -> Result<bool, JobError> {
        let connection = self.lock();
        let mut statement = connection.prepare_cached(statement).map_err(db_error)?;
        Ok(statement.execute(values).map_err(db_error)? > 0)
    }

    /// The journal holds earlier versions of pages, deleted rows among them. If a backup is reading them, the next
    /// expiry tries again.
    fn wipe_journal(&self) -> Result<(), JobError> {
        let connection = self.lock();
        let is_wiped = database::empty_journal(&connection);
        self.is_wipe_due.store(is_wiped != Ok(true), Ordering::Relaxed);
        is_wiped.map_err(db_error)?;
        Ok(())
    }

    /// Rows that cannot be written are dropped, so that a full disk does not fill the memory too.
    fn write_deferred(&self, connection: &mut Connection) -> Result<(), JobError> {
        let deferred = std::mem::take(&mut *self.deferred.lock().unwrap());
        if deferred.is_empty() {
            return Ok(());
        }
        let written = in_transaction(connection, |connection| {
            for DeferredRow { metadata, status, ended_us } in &deferred {
                EndingColumns::of_status(metadata, *status).write(connection, metadata, Some(*ended_us))?;
            }
            Ok(())
        });
        written.map_err(db_error)
    }

    fn write(
        &self,
        durability: Durability,
        work: impl FnOnce(&Connection) -> rusqlite::Result<()>,
    ) -> Result<(), JobError> {
        let mut connection = self.lock();
        if durability == Durability::Volatile {
            return in_transaction(&mut connection, work).map_err(db_error);
        }
        connection.pragma_update(None, "synchronous", "FULL").map_err(db_error)?;
        let written = in_transaction(&mut connection, work);
        let restored = connection.pragma_update(None, "synchronous", "NORMAL");
        written.and(restored).map_err(db_error)
    }

    /// A panic leaves no transaction open, so the connection is still sound.
    fn lock(&self) -> MutexGuard<'_, Connection> {
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The script that takes a database of this version to [`SCHEMA_VERSION`]. A new one has version 0.
fn migration_from(version: i64) -> Result<String, JobError> {
    let scripts_done = match version {
        0 => 0,
        SCHEMA_VERSION => return Ok(String::new()),
        FIRST_VERSION..SCHEMA_VERSION => (version - FIRST_VERSION + 1) as usize,
        _ => {
            let cause = format!("its format is version {version}, not {FIRST_VERSION} to {SCHEMA_VERSION}");
            let fix = if version > SCHEMA_VERSION { "upgrade joulemux" } else { "delete it, which loses no receipt" };
            return Err(JobError::new(ErrorCode::Unavailable, format!("{cause}; {fix}")));
        }
    };
    Ok(format!("BEGIN; {} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;", SCRIPTS[scripts_done..].concat()))
}

fn read_unfinished(row: &Row<'_>) -> rusqlite::Result<UnfinishedRow> {
    let job = JobRow::read(row)?;
    let entry = row::read_queue_entry(row, &job.metadata).map_err(|_| damaged("request", &job.metadata.id));
    Ok(UnfinishedRow { row: job, entry, starts: row.get("starts")? })
}

fn in_transaction(
    connection: &mut Connection,
    work: impl FnOnce(&Connection) -> rusqlite::Result<()>,
) -> rusqlite::Result<()> {
    let transaction = connection.transaction()?;
    work(&transaction)?;
    transaction.commit()
}

fn select(connection: &Connection, condition: &str, values: impl Params) -> Result<Vec<JobRow>, JobError> {
    let query = format!("SELECT {JOB_COLUMNS} FROM jobs WHERE {condition}");
    let mut query = connection.prepare_cached(&query).map_err(db_error)?;
    query.query_map(values, JobRow::read).and_then(Iterator::collect).map_err(db_error)
}

fn db_error(error: impl std::fmt::Display) -> JobError {
    JobError::new(ErrorCode::Unavailable, format!("the job database failed: {error}"))
}
