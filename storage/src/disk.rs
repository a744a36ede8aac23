//! What callers store stops short of the log's reserve, so that one caller cannot stop everyone's jobs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use joulemux_receipts::DiskSpace;

use crate::JobError;

/// What room is wanted for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// Uploads stop first, which leaves room for what the jobs of others store.
    Upload,
    /// A result, an answer or a queued request.
    Job,
}

impl Purpose {
    /// What must stay free on a disk of this size.
    fn reserve_bytes(self, total_bytes: u64) -> u64 {
        match self {
            Self::Upload => (256 << 20).min(total_bytes / 8 * 3),
            Self::Job => (128 << 20).min(total_bytes / 4),
        }
    }
}

pub(crate) struct Disk {
    data_dir: PathBuf,
    /// Promised, and perhaps not yet written.
    claimed_bytes: Arc<AtomicU64>,
}

/// Room on the disk that nothing else is promised, until this is dropped.
pub(crate) struct DiskClaim {
    claimed_bytes: Arc<AtomicU64>,
    own_bytes: u64,
}

impl Disk {
    pub(crate) fn new(data_dir: PathBuf) -> Self {
        Self { data_dir, claimed_bytes: Arc::default() }
    }

    pub(crate) fn claim(&self, bytes: u64, purpose: Purpose) -> Result<DiskClaim, JobError> {
        // Claimed before the disk is looked at, so that of two claims at once one sees the other.
        let claim = self.claim_regardless(bytes);
        let claimed_bytes = self.claimed_bytes.load(Ordering::SeqCst);
        // A file system that cannot tell is left to fail the write.
        let Some(DiskSpace { free_bytes, total_bytes }) = DiskSpace::at(&self.data_dir) else { return Ok(claim) };
        if free_bytes >= claimed_bytes + purpose.reserve_bytes(total_bytes) {
            return Ok(claim);
        }
        let cause = match purpose {
            Purpose::Upload => "the disk is too full for this upload",
            Purpose::Job => "the disk is too full for what this job would store",
        };
        let fix = "free some room with DELETE /v1/tensors/{ref}, or try again later";
        Err(JobError::new("unavailable", format!("{cause}; {fix}")))
    }

    /// For a job that has been accepted, however full the disk is now.
    pub(crate) fn claim_regardless(&self, bytes: u64) -> DiskClaim {
        self.claimed_bytes.fetch_add(bytes, Ordering::SeqCst);
        DiskClaim { claimed_bytes: Arc::clone(&self.claimed_bytes), own_bytes: bytes }
    }
}

impl Drop for DiskClaim {
    fn drop(&mut self) {
        self.claimed_bytes.fetch_sub(self.own_bytes, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uploads_stop_before_jobs_and_jobs_before_the_log() {
        for total_bytes in (20..50).map(|power| 1 << power) {
            let log_bytes = DiskSpace { free_bytes: 0, total_bytes }.reserve_bytes();
            let [upload_bytes, job_bytes] = [Purpose::Upload, Purpose::Job].map(|of| of.reserve_bytes(total_bytes));
            assert!(upload_bytes >= job_bytes + log_bytes && job_bytes >= 2 * log_bytes, "{total_bytes}");
        }
    }

    #[test]
    fn room_that_is_claimed_is_not_given_twice() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::new(folder.path().into());
        let whole = disk.claim_regardless(DiskSpace::at(folder.path()).unwrap().total_bytes);
        assert!(disk.claim(1, Purpose::Job).is_err());
        drop(whole);
        disk.claim(1, Purpose::Job).unwrap();
        assert_eq!(disk.claimed_bytes.load(Ordering::SeqCst), 0);
    }
}
