//! Copies a data folder, whether or not a service is writing to it.
//!
//! The copy is the folder as a crash would have left it at one instant, which every start can take up.
//! Writes to the log and to the jobs are held up only to fix that instant, and the copying comes
//! before and after.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Cursor, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use joulemux_receipts::{Log, LogReader};
use joulemux_util::fs::{parent_dir, sync_dir};
use rusqlite::backup::StepResult;
use rusqlite::{Connection, OpenFlags};
use serde::Serialize;

use crate::folder::{JOBS_DB, KEYS, LOG_DB, PEERS, QUEUE, STATE_DB, TENSORS, create_private_dir, private_file};
use crate::{StorageError, database};

/// A busy service leaves few gaps between its commits.
const LOG_TIMEOUT: Duration = Duration::from_secs(300);
/// The log is held meanwhile, and its writer gives up after twice as long.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(5);
/// A file up to this size waits for its turn in memory, since open files are limited.
const SMALL_FILE_BYTES: u64 = 256 << 10;

/// What a backup holds.
#[derive(Debug, Serialize)]
pub struct Backup {
    /// The name of the log.
    pub origin: String,
    /// The size of the log.
    pub entries: u64,
}

/// Writes a data folder that can be started. `target` appears whole and durable, or not at all.
pub fn back_up(data_dir: &Path, target: &Path) -> Result<Backup, StorageError> {
    // What has no log is no data folder.
    LogReader::open(data_dir)?;
    let target = &std::path::absolute(target).map_err(StorageError::file(target))?;
    if target.exists() && fs::read_dir(target).map_err(StorageError::file(target))?.next().is_some() {
        return Err(StorageError::File {
            path: target.clone(),
            detail: "it is not empty; back up into a new folder".into(),
        });
    }
    let parent = target.parent().unwrap_or(target);
    create_private_dir(parent).map_err(StorageError::file(parent))?;
    let mut staging = tempfile::Builder::new();
    let staging = staging.prefix(".backup").permissions(Permissions::from_mode(0o700)).tempdir_in(parent);
    let staging = staging.map_err(StorageError::file(parent))?;

    copy_folder(data_dir, staging.path())?;
    // Opening the log checks its tree and its keys.
    let log = Log::open(staging.path()).map_err(|error| {
        // The fault is the original's, and the copy is about to be deleted.
        let [copy, original] = [staging.path(), data_dir].map(Path::to_string_lossy);
        not_copied(data_dir, error.to_string().replace(&*copy, &original))
    })?;
    let backup = Backup { origin: log.public_keys().origin().into(), entries: log.reader().size()? };
    drop(log);
    publish(staging.path(), target, parent).map_err(StorageError::file(target))?;
    Ok(backup)
}

/// Makes a folder durable, and then gives it its name in `parent`.
fn publish(staging: &Path, target: &Path, parent: &Path) -> io::Result<()> {
    sync_tree(staging)?;
    fs::rename(staging, target)?;
    sync_dir(parent)
}

fn copy_folder(source: &Path, target: &Path) -> Result<(), StorageError> {
    // These files never change. The second pass leaves little that came during the first.
    let mut copied = BTreeSet::new();
    for _ in 0..2 {
        for name in &list(source, &[TENSORS, QUEUE])? - &copied {
            if let Some(file) = OpenFile::open(source, &name)? {
                file.copy_to(target)?;
                copied.insert(name);
            }
        }
    }

    let pause =
        [hold_writes(&source.join(LOG_DB), LOG_TIMEOUT)?, hold_writes(&source.join(JOBS_DB), DATABASE_TIMEOUT)?];
    let snapshots = [LOG_DB, JOBS_DB, STATE_DB].map(|name| (name, snapshot(&source.join(name))));
    // Keys change only under the log's write lock, and an unfinished job's files stay until `jobs.db` has its end.
    let present = list(source, &[KEYS, PEERS, TENSORS, QUEUE])?;
    let late_files: Vec<_> = present.difference(&copied).map(|name| OpenFile::open(source, name)).collect();
    drop(pause);

    for (name, snapshot) in snapshots {
        if let Some(snapshot) = snapshot? {
            copy_database(&snapshot, &source.join(name), &target.join(name))?;
        }
    }
    for file in late_files {
        if let Some(file) = file? {
            file.copy_to(target)?;
        }
    }
    for name in copied.difference(&present) {
        let path = target.join(name);
        fs::remove_file(&path).map_err(StorageError::file(&path))?;
    }
    Ok(())
}

/// No other process commits until this is dropped.
fn hold_writes(path: &Path, timeout: Duration) -> Result<Option<Connection>, StorageError> {
    begin(path, timeout, "BEGIN IMMEDIATE")
}

/// The connection sees the database as it is now, whatever is written later.
fn snapshot(path: &Path) -> Result<Option<Connection>, StorageError> {
    begin(path, DATABASE_TIMEOUT, "BEGIN; SELECT 1 FROM sqlite_schema WHERE name = ''")
}

/// `None` if there is no such database. Only a service makes `jobs.db`.
fn begin(path: &Path, timeout: Duration, sql: &str) -> Result<Option<Connection>, StorageError> {
    if !path.exists() {
        return Ok(None);
    }
    let absolute = std::path::absolute(path).map_err(StorageError::file(path))?;
    connect(&absolute, timeout, sql).map(Some).map_err(|error| not_copied(path, error))
}

fn connect(path: &Path, timeout: Duration, sql: &str) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)?;
    connection.busy_timeout(timeout)?;
    connection.execute_batch(sql)?;
    Ok(connection)
}

fn copy_database(snapshot: &Connection, source: &Path, target: &Path) -> Result<(), StorageError> {
    let mut copy = database::open(target).map_err(StorageError::file(target))?;
    let all_pages = -1;
    match rusqlite::backup::Backup::new(snapshot, &mut copy).and_then(|backup| backup.step(all_pages)) {
        Ok(StepResult::Done) => {}
        Ok(_) => return Err(not_copied(source, "it is locked")),
        Err(error) => return Err(not_copied(source, error)),
    }
    match copy.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0)) {
        Ok(verdict) if verdict == "ok" => Ok(()),
        Ok(verdict) => Err(not_copied(source, format!("it is damaged: {verdict}"))),
        Err(error) => Err(not_copied(source, error)),
    }
}

fn not_copied(path: &Path, cause: impl std::fmt::Display) -> StorageError {
    StorageError::File { path: path.into(), detail: format!("cannot back it up: {cause}") }
}

/// A file that can be read even after it has been deleted or replaced.
struct OpenFile {
    /// Relative to the data folder.
    name: PathBuf,
    contents: Box<dyn Read>,
    /// A tensor's lifetime counts from this.
    modified: SystemTime,
}

impl OpenFile {
    /// `None` if it has been deleted since it was listed.
    fn open(source: &Path, name: &Path) -> Result<Option<Self>, StorageError> {
        let path = source.join(name);
        match File::open(&path).and_then(|file| Self::new(name, file)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).map_err(|error| not_copied(&path, error)),
        }
    }

    fn new(name: &Path, mut file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let contents: Box<dyn Read> = if metadata.len() <= SMALL_FILE_BYTES {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            Box::new(Cursor::new(bytes))
        } else {
            Box::new(file)
        };
        Ok(Self { name: name.into(), contents, modified: metadata.modified()? })
    }

    fn copy_to(self, target: &Path) -> Result<(), StorageError> {
        let path = target.join(&self.name);
        self.write(&path).map_err(StorageError::file(&path))
    }

    fn write(mut self, path: &Path) -> io::Result<()> {
        create_private_dir(parent_dir(path))?;
        let mut file = private_file().create_new(true).open(path)?;
        io::copy(&mut self.contents, &mut file)?;
        file.set_modified(self.modified)
    }
}

/// The files under these folders, relative to `root`, except those that are still being written.
fn list(root: &Path, folders: &[&str]) -> Result<BTreeSet<PathBuf>, StorageError> {
    let mut names = BTreeSet::new();
    let mut folders: Vec<PathBuf> = folders.iter().map(PathBuf::from).collect();
    while let Some(folder) = folders.pop() {
        let path = root.join(&folder);
        let entries = match fs::read_dir(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(StorageError::file(&path))?,
        };
        for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
            let name = folder.join(entry.file_name());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(name);
            } else {
                names.insert(name);
            }
        }
    }
    Ok(names)
}

fn sync_tree(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            sync_tree(&entry?.path())?;
        }
    }
    File::open(path)?.sync_all()
}
