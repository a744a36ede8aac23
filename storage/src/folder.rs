//! What a data folder holds, who holds it, and who may read it.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use crate::StorageError;

/// Where the service that holds a data folder listens.
pub const URL_FILE: &str = "service.url";
/// The token with which commands reach that service.
pub const TOKEN_FILE: &str = "service.token";
const LOCK: &str = "lock";
pub(crate) const LOG_DB: &str = "log.db";
/// Answers, transcripts and idempotency keys.
pub const JOBS_DB: &str = "jobs.db";
/// Verdicts, costs, idle baselines and quarantines.
pub const STATE_DB: &str = "state.db";
pub(crate) const KEYS: &str = "keys";
pub(crate) const PEERS: &str = "peers";
/// The requests of waiting jobs.
pub const QUEUE: &str = "queue";
/// Each caller's uploads and large results.
pub const TENSORS: &str = "tensors";

const OTHER_USERS_MODE: u32 = 0o077;

/// One process owns a data folder, so that two never bill one counter. The lock ends when this is dropped.
#[derive(Debug)]
pub struct FolderLock {
    _file: File,
}

impl FolderLock {
    /// Takes the folder, making it if need be.
    pub fn acquire(data_dir: &Path) -> Result<Self, StorageError> {
        create_private_dir(data_dir).map_err(StorageError::file(data_dir))?;
        // First, since another user who can open the lock file can also hold it.
        shut_out_other_users(data_dir)?;
        let path = data_dir.join(LOCK);
        let file = private_file().create(true).open(&path).map_err(StorageError::file(&path))?;
        match file.try_lock() {
            Ok(()) => remove_old_address(data_dir)?,
            Err(TryLockError::WouldBlock) => return Err(StorageError::Locked(data_dir.into())),
            Err(TryLockError::Error(error)) => return Err(StorageError::file(&path)(error)),
        }
        Ok(Self { _file: file })
    }
}

/// Commands send their jobs to this address while the folder is locked. After a crash, another user may listen there.
fn remove_old_address(data_dir: &Path) -> Result<(), StorageError> {
    for path in [URL_FILE, TOKEN_FILE].map(|name| data_dir.join(name)) {
        if let Err(error) = fs::remove_file(&path)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(StorageError::file(&path)(error));
        }
    }
    Ok(())
}

/// The folder itself keeps its mode, because it may hold more than what is ours.
fn shut_out_other_users(data_dir: &Path) -> Result<(), StorageError> {
    let databases = [LOG_DB, JOBS_DB, STATE_DB].into_iter().flat_map(with_side_files);
    for name in databases.chain([LOCK, KEYS, PEERS, QUEUE, TENSORS].map(String::from)) {
        let path = data_dir.join(name);
        if let Err(error) = make_private(&path)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(StorageError::File { path, detail: format!("cannot make it private: {error}") });
        }
    }
    Ok(())
}

fn with_side_files(database: &str) -> [String; 3] {
    ["", "-wal", "-shm"].map(|suffix| format!("{database}{suffix}"))
}

fn make_private(path: &Path) -> io::Result<()> {
    let mode = fs::metadata(path)?.permissions().mode();
    if mode & OTHER_USERS_MODE == 0 {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(mode & !OTHER_USERS_MODE))
}

/// Makes a folder, and those above it, that only this user can open.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub(crate) fn private_file() -> OpenOptions {
    File::options().write(true).mode(0o600).clone()
}
