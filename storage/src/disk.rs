//! What callers store stops short of the log's reserve, so that one caller cannot stop everyone's jobs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use joulemux_receipts::DiskSpace;

/// What room is wanted for.
#[derive(Clone, Copy, Debug)]
pub enum DiskUse {
    /// Uploads stop first, which leaves room for what the jobs of others store.
    Upload,
    /// A result, an answer or a queued request.
    Job,
}

impl DiskUse {
    /// What must stay free on a disk of this size.
    fn reserve_bytes(self, total_bytes: u64) -> u64 {
        match self {
            Self::Upload => (256 << 20).min(total_bytes / 8 * 3),
            Self::Job => (128 << 20).min(total_bytes / 4),
        }
    }
}

/// Why room was refused.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the disk is too full for {}", match .0 { DiskUse::Upload => "this upload", DiskUse::Job => "what this job would store" })]
pub struct DiskFull(DiskUse);

/// The disk of a data folder.
pub struct Disk {
    data_dir: PathBuf,
    /// Promised, and perhaps not yet written.
    reserved_bytes: Arc<AtomicU64>,
}

/// Room on the disk that nothing else is promised, until this is dropped.
pub struct DiskReservation {
    reserved_bytes: Arc<AtomicU64>,
    own_bytes: u64,
}

impl Disk {
    /// Nothing is reserved at first.
    pub fn new(data_dir: PathBuf) -> Self {
        Self { data_dir, reserved_bytes: Arc::default() }
    }

    /// Reserves room, unless too little would stay free for this use.
    pub fn reserve(&self, bytes: u64, purpose: DiskUse) -> Result<DiskReservation, DiskFull> {
        // Reserved before the disk is looked at, so that of two reservations at once one sees the other.
        let reservation = self.reserve_regardless(bytes);
        let reserved_bytes = self.reserved_bytes.load(Ordering::SeqCst);
        // A file system that cannot tell is left to fail the write.
        let Some(DiskSpace { free_bytes, total_bytes }) = DiskSpace::at(&self.data_dir) else { return Ok(reservation) };
        if free_bytes >= reserved_bytes + purpose.reserve_bytes(total_bytes) {
            return Ok(reservation);
        }
        Err(DiskFull(purpose))
    }

    /// For a job that has been accepted, however full the disk is now.
    pub fn reserve_regardless(&self, bytes: u64) -> DiskReservation {
        self.reserved_bytes.fetch_add(bytes, Ordering::SeqCst);
        DiskReservation { reserved_bytes: Arc::clone(&self.reserved_bytes), own_bytes: bytes }
    }
}

impl Drop for DiskReservation {
    fn drop(&mut self) {
        self.reserved_bytes.fetch_sub(self.own_bytes, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uploads_stop_before_jobs_and_jobs_before_the_log() {
        for total_bytes in (20..50).map(|power| 1 << power) {
            let log_bytes = DiskSpace { free_bytes: 0, total_bytes }.reserve_bytes();
            let [upload_bytes, job_bytes] = [DiskUse::Upload, DiskUse::Job].map(|of| of.reserve_bytes(total_bytes));
            assert!(upload_bytes >= job_bytes + log_bytes && job_bytes >= 2 * log_bytes, "{total_bytes}");
        }
    }

    #[test]
    fn room_that_is_claimed_is_not_given_twice() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::new(folder.path().into());
        let whole = disk.reserve_regardless(DiskSpace::at(folder.path()).unwrap().total_bytes);
        assert!(disk.reserve(1, DiskUse::Job).is_err());
        drop(whole);
        disk.reserve(1, DiskUse::Job).unwrap();
        assert_eq!(disk.reserved_bytes.load(Ordering::SeqCst), 0);
    }
}
