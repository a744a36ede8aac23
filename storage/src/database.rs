//! What `jobs.db` and `state.db` have in common.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use rusqlite::Connection;

use crate::folder::private_file;

/// Far longer than a backup holds up writes.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

/// A new database is private, and SQLite gives its side files the same mode.
pub fn open(path: &Path) -> io::Result<Connection> {
    // An existing file is not opened, since closing it would drop this process's locks on it.
    if let Err(error) = private_file().create_new(true).open(path)
        && error.kind() != ErrorKind::AlreadyExists
    {
        return Err(error);
    }
    // An absolute path cannot be mistaken for a `file:` URI.
    let connection = Connection::open(std::path::absolute(path)?).map_err(io::Error::other)?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(io::Error::other)?;
    Ok(connection)
}

/// Moves the write-ahead log into the database, and empties it. It does not wait for another process
/// that is reading, such as a backup, and then returns `false`.
pub fn empty_journal(connection: &Connection) -> rusqlite::Result<bool> {
    connection.busy_timeout(Duration::ZERO)?;
    let is_blocked = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(!is_blocked?)
}

/// Leaves everything in the database's own file. `connection` then has no tables, so any later use fails.
pub fn close(connection: &mut Connection) -> io::Result<()> {
    let closing = std::mem::replace(connection, Connection::open_in_memory().map_err(io::Error::other)?);
    if empty_journal(&closing).map_err(io::Error::other)? {
        return Ok(());
    }
    Err(io::Error::other("another process is reading it, so its -wal file is still needed"))
}
