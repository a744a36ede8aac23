//! Whether the disk has room for the receipts of the jobs that are about to start.

use std::path::Path;

/// Enough for every job in flight. A small disk keeps an eighth of itself instead.
const RESERVE_BYTES: u64 = 32 << 20;

/// The size of a file system, and what is left of it.
#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    /// What a user other than root may still write.
    pub free_bytes: u64,
    /// The whole.
    pub total_bytes: u64,
}

impl DiskSpace {
    /// Of the file system that holds `path`, if it can tell.
    #[cfg(unix)]
    pub fn at(path: &Path) -> Option<Self> {
        let disk = rustix::fs::statvfs(path).ok()?;
        let free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
        let total_bytes = disk.f_blocks.saturating_mul(disk.f_frsize);
        (total_bytes > 0).then_some(Self { free_bytes, total_bytes })
    }

    /// Only Unix can tell.
    #[cfg(not(unix))]
    pub fn at(_: &Path) -> Option<Self> {
        None
    }

    /// With less than this free, the log lets no job start.
    pub fn reserve_bytes(self) -> u64 {
        RESERVE_BYTES.min(self.total_bytes / 8)
    }
}

/// Says what is lacking, if the disk that holds `path` is nearly full.
pub(crate) fn shortage(path: &Path) -> Option<String> {
    // A file system that cannot tell is left to fail a commit.
    let disk = DiskSpace::at(path)?;
    if disk.free_bytes >= disk.reserve_bytes() {
        return None;
    }
    let free_kib = disk.free_bytes >> 10;
    let reserve_kib = disk.reserve_bytes() >> 10;
    Some(format!("its disk is full: {free_kib} KiB are free, and jobs need {reserve_kib} KiB"))
}
