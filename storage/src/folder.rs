//! The data folder as a whole: who holds it, who may read it, its room on the disk, and its backups.

mod backup;
mod checksum;
pub(crate) mod database;
mod disk;

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

pub use backup::{Backup, back_up};
pub(crate) use checksum::{Checksum, checksum};
pub(crate) use disk::{Disk, DiskClaim, Purpose};

use crate::Error;

/// Where the service that holds a data folder listens.
pub const URL_FILE: &str = "service.url";
/// The token with which commands reach that service.
pub const TOKEN_FILE: &str = "service.token";
const LOCK: &str = "lock";
const LOG_DB: &str = "log.db";
pub(crate) const JOBS_DB: &str = "jobs.db";
pub(crate) const STATE_DB: &str = "state.db";
const KEYS: &str = "keys";
const PEERS: &str = "peers";
pub(crate) const QUEUE: &str = "queue";
pub(crate) const TENSORS: &str = "tensors";

const OTHER_USERS_MODE: u32 = 0o077;

/// One process owns a data folder, so that two never bill one counter. The lock ends with the process.
pub(crate) fn lock(data_dir: &Path) -> Result<File, Error> {
    create_private_dir(data_dir).map_err(Error::file(data_dir))?;
    // First, since another user who can open the lock file can also hold it.
    shut_out_other_users(data_dir)?;
    let path = data_dir.join(LOCK);
    let file = private_file().create(true).open(&path).map_err(Error::file(&path))?;
    match file.try_lock() {
        Ok(()) => remove_old_address(data_dir).map(|()| file),
        Err(TryLockError::WouldBlock) => Err(Error::Locked(data_dir.into())),
        Err(TryLockError::Error(error)) => Err(Error::file(&path)(error)),
    }
}

/// Commands send their jobs to this address while the folder is locked. After a crash, another user may listen there.
fn remove_old_address(data_dir: &Path) -> Result<(), Error> {
    for path in [URL_FILE, TOKEN_FILE].map(|name| data_dir.join(name)) {
        if let Err(error) = fs::remove_file(&path)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(Error::file(&path)(error));
        }
    }
    Ok(())
}

/// The folder itself keeps its mode, because it may hold more than what is ours.
fn shut_out_other_users(data_dir: &Path) -> Result<(), Error> {
    let with_side_files = |database| ["", "-wal", "-shm"].map(|suffix| format!("{database}{suffix}"));
    let databases = [LOG_DB, JOBS_DB, STATE_DB].into_iter().flat_map(with_side_files);
    for name in databases.chain([LOCK, KEYS, PEERS, QUEUE, TENSORS].map(String::from)) {
        let path = data_dir.join(name);
        if let Err(error) = make_private(&path)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(Error::File { path, detail: format!("cannot make it private: {error}") });
        }
    }
    Ok(())
}

fn make_private(path: &Path) -> io::Result<()> {
    let mode = fs::metadata(path)?.permissions().mode();
    if mode & OTHER_USERS_MODE == 0 {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(mode & !OTHER_USERS_MODE))
}

pub(crate) fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn private_file() -> OpenOptions {
    File::options().write(true).mode(0o600).clone()
}
