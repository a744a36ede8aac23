//! The data folder as a whole: who holds it, who may read it, its databases, its room on the disk, and its backups.

mod backup;
mod checksum;
pub mod database;
mod disk;
mod error;
mod folder;

pub use backup::{Backup, back_up};
pub use checksum::{Checksum, checksum};
pub use disk::{Disk, DiskFull, DiskReservation, DiskUse};
pub use error::StorageError;
pub use folder::{FolderLock, JOBS_DB, QUEUE, STATE_DB, TENSORS, TOKEN_FILE, URL_FILE, create_private_dir};
