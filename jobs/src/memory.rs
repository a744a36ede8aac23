//! A bound on the memory that small requests can make the service use.

use joulemux_protocol::{ErrorCode, JobError};
use joulemux_util::{MemoryBudget, OverBudget, Reservation};

/// So little is not counted, so that large jobs never keep small ones out. The limit on requests bounds it.
const UNCOUNTED_BYTES: u64 = 256 << 10;

/// The memory of all jobs and downloads in flight. Clones share it.
#[derive(Clone)]
pub(crate) struct JobMemory(MemoryBudget);

impl JobMemory {
    pub(crate) fn new(limit_bytes: u64) -> Self {
        Self(MemoryBudget::new(limit_bytes, UNCOUNTED_BYTES))
    }

    /// What needs more than the whole limit may still run alone.
    pub(crate) fn reserve(&self, bytes: u64) -> Result<Reservation, JobError> {
        self.0.reserve(bytes).map_err(|OverBudget { needed_bytes, others_bytes, limit_bytes }| {
            let cause = format!("this needs {needed_bytes} bytes of memory, and others hold {others_bytes}");
            let detail = format!("{cause} of {limit_bytes} (--max-job-memory-mib); try again shortly");
            JobError::new(ErrorCode::Overloaded, detail)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::answer::ReservedBytes;

    #[test]
    fn memory_is_reserved_until_its_bytes_have_left_and_small_jobs_always_fit() {
        let memory = JobMemory::new(3 << 20);
        let alone = memory.reserve(4 << 20).unwrap();
        assert_eq!(memory.reserve(1 << 20).unwrap_err().code, ErrorCode::Overloaded);
        memory.reserve(1000).unwrap();

        let sending = ReservedBytes::new(vec![0; 2 << 20], Some(alone));
        memory.reserve(1 << 20).unwrap();
        memory.reserve(2 << 20).unwrap_err();
        drop(sending);
        assert_eq!(memory.0.used_bytes(), 0);
    }
}
