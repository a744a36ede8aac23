//! Where an audit keeps what it must look at again in order of time.
//!
//! A log is in order of completion, and a long job's entry bears on periods long past. So the few numbers
//! that matter go in a temporary database, which sorts on disk. Memory then has a bound, whatever the log's size.

use rusqlite::{Connection, Params, Result, Statement};

pub(super) struct TempDb(Connection);

impl TempDb {
    /// Each of `tables` is the SQL that creates some.
    pub(super) fn create(tables: &[&str]) -> Result<Self> {
        // An empty name asks for a file that is deleted with the connection.
        let connection = Connection::open("")?;
        connection.execute_batch("PRAGMA journal_mode = OFF; PRAGMA cache_size = -16384; BEGIN")?;
        for sql in tables {
            connection.execute_batch(sql)?;
        }
        Ok(Self(connection))
    }

    /// Returns the number of rows that changed.
    pub(super) fn execute(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.0.prepare_cached(sql)?.execute(params)
    }

    pub(super) fn prepare(&self, sql: &str) -> Result<Statement<'_>> {
        self.0.prepare(sql)
    }
}

/// SQLite's integers are signed. No figure that passes the checks for its size comes near their limit.
pub(super) fn saturating_i64(figure: u64) -> i64 {
    i64::try_from(figure).unwrap_or(i64::MAX)
}
