//! Bounds the memory that large bodies hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Problem;

/// A body this small is never refused for want of memory: the limit on connections bounds their sum.
const UNCOUNTED_BYTES: u64 = 64 << 10;

pub(super) struct BodyMemory {
    used_bytes: AtomicU64,
    limit_bytes: u64,
}

/// Gives its share back when dropped.
pub(super) struct Reservation {
    memory: Arc<BodyMemory>,
    bytes: u64,
}

impl BodyMemory {
    pub(super) fn new(limit_bytes: u64) -> Self {
        Self { used_bytes: AtomicU64::new(0), limit_bytes }
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Ordering::Relaxed)
    }

    /// Reserves nothing, so that a client cannot hold memory by announcing a body and not sending it.
    pub(super) fn check_room(&self, bytes: u64) -> Result<(), Problem> {
        self.check(bytes, self.used_bytes())
    }

    fn check(&self, bytes: u64, others_bytes: u64) -> Result<(), Problem> {
        if bytes <= UNCOUNTED_BYTES || others_bytes == 0 || others_bytes + bytes <= self.limit_bytes {
            return Ok(());
        }
        let cause = format!("bodies in transit may hold {} MiB together", self.limit_bytes >> 20);
        Err(Problem::new("overloaded", format!("{cause}, and there is no room for this one; try again shortly")))
    }
}

impl Reservation {
    pub(super) fn new(memory: &Arc<BodyMemory>) -> Self {
        Self { memory: Arc::clone(memory), bytes: 0 }
    }

    /// The bytes count from now on, even if they are over the limit.
    pub(super) fn grow_to(&mut self, bytes: u64) -> Result<(), Problem> {
        if bytes <= self.bytes.max(UNCOUNTED_BYTES) {
            return Ok(());
        }
        let others_bytes = self.memory.used_bytes.fetch_add(bytes - self.bytes, Ordering::Relaxed) - self.bytes;
        self.bytes = bytes;
        self.memory.check(bytes, others_bytes)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.used_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
