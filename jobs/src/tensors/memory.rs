//! A bound on the memory that small requests can make the service use.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::JobError;

/// Less than this is not counted, so large jobs never keep small ones out. The limit on requests bounds it.
const UNCOUNTED_BYTES: u64 = 256 << 10;

pub(super) struct Memory {
    limit_bytes: u64,
    used_bytes: Arc<AtomicU64>,
}

/// A share of the memory, which returns when this is dropped.
#[derive(Debug, Default)]
pub(crate) struct Hold {
    bytes: u64,
    used_bytes: Option<Arc<AtomicU64>>,
}

impl Memory {
    pub(super) fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, used_bytes: Arc::default() }
    }

    /// What needs more than the whole limit may still run alone.
    pub(super) fn hold(&self, bytes: u64) -> Result<Hold, JobError> {
        if bytes < UNCOUNTED_BYTES {
            return Ok(Hold::default());
        }
        let add = |used: u64| (used == 0 || used + bytes <= self.limit_bytes).then_some(used + bytes);
        match self.used_bytes.fetch_update(Ordering::SeqCst, Ordering::SeqCst, add) {
            Ok(_) => Ok(Hold { bytes, used_bytes: Some(Arc::clone(&self.used_bytes)) }),
            Err(used) => {
                let limit = self.limit_bytes;
                let cause = format!("this needs {bytes} bytes of memory, and others hold {used}");
                Err(JobError::new(
                    ErrorCode::Overloaded,
                    format!("{cause} of {limit} (--max-job-memory-mib); try again shortly"),
                ))
            }
        }
    }
}

impl Hold {
    fn shrink_to(&mut self, bytes: u64) {
        if let Some(used_bytes) = self.used_bytes.as_ref().filter(|_| bytes < self.bytes) {
            used_bytes.fetch_sub(std::mem::replace(&mut self.bytes, bytes) - bytes, Ordering::SeqCst);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Bytes on their way to a caller. They count against `Limits::in_flight_bytes` until dropped.
#[derive(Debug)]
pub struct Outgoing {
    bytes: Vec<u8>,
    _hold: Hold,
}

impl Outgoing {
    pub(crate) fn new(bytes: Vec<u8>, mut hold: Hold) -> Self {
        hold.shrink_to(bytes.len() as u64);
        Self { bytes, _hold: hold }
    }
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_held_until_its_bytes_have_left_and_small_jobs_always_fit() {
        let memory = Memory::new(3 << 20);
        let alone = memory.hold(4 << 20).unwrap();
        assert_eq!(memory.hold(1 << 20).unwrap_err().code, "overloaded");
        memory.hold(1000).unwrap();

        let sending = Outgoing::new(vec![0; 2 << 20], alone);
        memory.hold(1 << 20).unwrap();
        memory.hold(2 << 20).unwrap_err();
        drop(sending);
        assert_eq!(memory.used_bytes.load(Ordering::SeqCst), 0);
    }
}
