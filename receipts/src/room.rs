//! Whether the disk has room for the receipts of the jobs that are about to start.

use std::path::Path;

/// Enough for every job in flight. A small disk keeps an eighth of itself instead.
#[cfg(unix)]
const RESERVE_BYTES: u64 = 32 << 20;

/// Says what is lacking, if the disk that holds `path` is nearly full.
#[cfg(unix)]
pub(crate) fn shortage(path: &Path) -> Option<String> {
    // A file system that cannot tell is left to fail a commit.
    let disk = rustix::fs::statvfs(path).ok()?;
    let [free, whole] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    let reserve = RESERVE_BYTES.min(whole / 8);
    (free < reserve)
        .then(|| format!("its disk is full: {} KiB are free, and jobs need {} KiB", free >> 10, reserve >> 10))
}

#[cfg(not(unix))]
pub(crate) fn shortage(_: &Path) -> Option<String> {
    None
}
