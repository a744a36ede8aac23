//! `jobs.db`: the jobs that have ended, and those that must survive a crash before they do.

mod row;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rusqlite::{Connection, OptionalExtension, Params, Row, params};

use self::row::{ENDING_COLUMNS, RECORD_COLUMNS, execute, put, put_order, word};
use super::record::{Ending, Head, Order, now_us};
use super::{IdempotencyKey, JobStatus, damaged};
use crate::JobError;
use crate::data_folder::database;

/// The first script makes a database of [`FIRST_VERSION`], and each later one takes it to the next version.
const SCRIPTS: [&str; 2] = [include_str!("schema.sql"), include_str!("checksums.sql")];
const FIRST_VERSION: i64 = 2;
const SCHEMA_VERSION: i64 = FIRST_VERSION + SCRIPTS.len() as i64 - 1;
const PAGE_BYTES: i32 = 4096;
/// Expiry lets go of the database after this many rows.
const ROWS_PER_DELETE: usize = 2000;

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
    /// Only an asynchronous job has one.
    pub(super) order: Result<Option<Order>, JobError>,
    pub(super) starts: u32,
}

pub(super) struct StoredEnding {
    pub(super) ending: Ending,
    /// A row from before there were checksums has none to be checked against.
    pub(super) is_checked: bool,
}

pub(super) struct Ledger {
    connection: Mutex<Connection>,
    /// Jobs that have only a receipt to show. They are written in groups, and before any read.
    deferred: Mutex<Vec<(Head, JobStatus, i64)>>,
    /// Whether the journal may still hold deleted rows.
    is_wipe_due: AtomicBool,
}

impl Ledger {
    pub(super) fn open(path: &Path) -> Result<Self, JobError> {
        let connection = database::open(path).map_err(fault)?;
        let version: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(fault)?;
        let scripts_done = match version {
            0 => 0,
            FIRST_VERSION..=SCHEMA_VERSION => (version - FIRST_VERSION + 1) as usize,
            _ => {
                let cause = format!("its format is version {version}, not {FIRST_VERSION} to {SCHEMA_VERSION}");
                let fix =
                    if version > SCHEMA_VERSION { "upgrade joulemux" } else { "delete it, which loses no receipt" };
                return Err(JobError::new(ErrorCode::Unavailable, format!("{cause}; {fix}")));
            }
        };
        let mut script = format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"
        );
        if version < SCHEMA_VERSION {
            let steps = SCRIPTS[scripts_done..].concat();
            script += &format!("BEGIN; {steps} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;");
        }
        connection.execute_batch(&script).map_err(fault)?;
        // A crash may have come between a deletion and its wipe.
        let is_wipe_due = AtomicBool::new(true);
        Ok(Self { connection: Mutex::new(connection), deferred: Mutex::default(), is_wipe_due })
    }

    /// Every later call fails.
    pub(super) fn close(&self) -> io::Result<()> {
        database::close(&mut self.lock())
    }

    pub(super) fn last_created_us(&self) -> Result<i64, JobError> {
        self.lock().query_row("SELECT ifnull(max(created_us), 0) FROM jobs", [], |row| row.get(0)).map_err(fault)
    }

    pub(super) fn accept(&self, head: &Head, order: &Order) -> Result<(), JobError> {
        self.write(Survive::PowerCut, |connection| {
            put(connection, head, JobStatus::Queued, None, None)?;
            put_order(connection, head, order)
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
        let rows = self.lock().execute("DELETE FROM jobs WHERE created_us = ?1", [head.created_us]).map_err(fault)?;
        if rows == 0 { Ok(()) } else { self.wipe_journal() }
    }

    /// Deletes the jobs that ended before then, and leaves none of their bytes in any file.
    pub(super) fn expire(&self, before_us: i64) -> Result<(), JobError> {
        let delete = "DELETE FROM jobs WHERE created_us IN (SELECT created_us FROM jobs WHERE ended_us < ?1 LIMIT ?2)";
        let delete_some = || self.lock().prepare_cached(delete)?.execute([before_us, ROWS_PER_DELETE as i64]);
        while delete_some().map_err(fault)? > 0 {
            self.is_wipe_due.store(true, Ordering::Relaxed);
        }
        if self.is_wipe_due.load(Ordering::Relaxed) { self.wipe_journal() } else { Ok(()) }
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
            self.wipe_journal()?;
        }
        used_bytes()
    }

    pub(super) fn find(&self, caller: &str, id: &str) -> Result<Option<Record>, JobError> {
        match select(&*self.flushed()?, "id = ?1 AND caller = ?2", [id, caller])?.pop() {
            // A damaged index may lead to another row.
            Some(record) if record.head.id != id => Err(damaged("record", id)),
            found => Ok(found),
        }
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
    pub(super) fn ending(&self, head: &Head) -> Result<Option<StoredEnding>, JobError> {
        let query = format!("SELECT {ENDING_COLUMNS} FROM jobs WHERE created_us = ?1");
        let read = |row: &Row<'_>| Ok(row::ending(row, head).map_err(|_| damaged("answer", &head.id)));
        let found = self.lock().prepare_cached(&query).and_then(|mut query| query.query_row([head.created_us], read));
        found.optional().map_err(fault)?.transpose()
    }

    /// `None` if no asynchronous job has this id.
    pub(super) fn order(&self, id: &str) -> Result<Option<Order>, JobError> {
        let query = format!("SELECT {RECORD_COLUMNS}, queue_order, order_checksum FROM jobs WHERE id = ?1");
        let read = |row: &Row<'_>| {
            Ok(row::record(row).and_then(|record| row::order(row, &record.head)).map_err(|_| damaged("request", id)))
        };
        let found = self.lock().prepare_cached(&query).and_then(|mut query| query.query_row([id], read));
        found.optional().map_err(fault)?.unwrap_or(Ok(None))
    }

    /// A row that cannot be read does not keep the other jobs from running.
    pub(super) fn unfinished(&self) -> Result<Vec<Unfinished>, JobError> {
        let query =
            format!("SELECT {RECORD_COLUMNS}, queue_order, order_checksum, starts FROM jobs WHERE ended_us IS NULL");
        let read = |row: &Row<'_>| -> rusqlite::Result<Unfinished> {
            let record = row::record(row)?;
            let order = row::order(row, &record.head).map_err(|_| damaged("request", &record.head.id));
            Ok(Unfinished { record, order, starts: row.get("starts")? })
        };
        let read_or_skip = |row: &Row<'_>| {
            Ok(read(row).inspect_err(|error| tracing::error!(%error, "an unfinished job is damaged, and is lost")).ok())
        };
        let connection = self.lock();
        let mut query = connection.prepare(&query).map_err(fault)?;
        let rows = query.query_map([], read_or_skip).map_err(fault)?;
        rows.filter_map(Result::transpose).collect::<Result<_, _>>().map_err(fault)
    }

    /// The journal holds earlier versions of pages, deleted rows among them. If a backup is reading
    /// them, the next expiry tries again.
    fn wipe_journal(&self) -> Result<(), JobError> {
        let connection = self.lock();
        let is_wiped = database::empty_journal(&connection);
        self.is_wipe_due.store(is_wiped != Ok(true), Ordering::Relaxed);
        is_wiped.map(drop).map_err(fault)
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

fn select(connection: &Connection, condition: &str, values: impl Params) -> Result<Vec<Record>, JobError> {
    let query = connection.prepare_cached(&format!("SELECT {RECORD_COLUMNS} FROM jobs WHERE {condition}"));
    query.and_then(|mut query| query.query_map(values, row::record)?.collect()).map_err(fault)
}

fn fault(error: impl std::fmt::Display) -> JobError {
    JobError::new(ErrorCode::Unavailable, format!("the job database failed: {error}"))
}
