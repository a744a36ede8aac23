//! What an audit must look at again in order of time.
//!
//! A log is in order of completion, and a long job's entry bears on periods long past. So the few numbers
//! that matter go in a temporary database, which sorts on disk. Memory then has a bound, whatever the log's size.

use rusqlite::{Connection, Params, Result};

const SETUP: &str = "
    CREATE TABLE jobs (id TEXT, attempt, is_sent, entry, PRIMARY KEY (id, attempt, is_sent)) WITHOUT ROWID;
    CREATE TABLE results (fabric, started_us, finished_us, entry, job_id);
    CREATE TABLE statements (domain, since_us, at_us, entry, predicate);
    CREATE TABLE periods (domain, end_us, entry, energy_uj, unknown_uj, process_start_us);
    -- `window_uj` is NULL for a calibrated charge, and the energy of the whole window for a counter's share.
    CREATE TABLE charges (domain, start_us, end_us, entry, total_uj, uncertainty_uj, window_uj, is_measured)";

pub(super) struct Scratch(pub(super) Connection);

impl Scratch {
    pub(super) fn new() -> Result<Self> {
        Self::with_tables(SETUP)
    }

    pub(super) fn with_tables(setup: &str) -> Result<Self> {
        // An empty name asks for a file that is deleted with the connection.
        let db = Connection::open("")?;
        db.execute_batch(&format!("PRAGMA journal_mode = OFF; PRAGMA cache_size = -16384; BEGIN; {setup}"))?;
        Ok(Self(db))
    }

    /// Returns the number of rows that changed.
    pub(super) fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.0.prepare_cached(sql)?.execute(params)
    }
}

/// SQLite's integers are signed. No figure that passes the checks for its size comes near their limit.
pub(super) fn stored(figure: u64) -> i64 {
    i64::try_from(figure).unwrap_or(i64::MAX)
}
