//! Small helpers that several crates share. Nothing here knows of jobs, devices or receipts.

pub mod buffers;
pub mod fs;
mod lru;
mod memory;
pub mod text;
pub mod thread;

pub use lru::LruCache;
pub use memory::{MemoryBudget, OverBudget, Reservation};
pub use thread::{spawn_named, spawn_named_scoped};

/// `value * by / per`, rounded down and saturating. A `per` of 0 counts as 1.
#[inline]
pub fn scale(value: u64, by: u64, per: u64) -> u64 {
    let scaled = u128::from(value) * u128::from(by) / u128::from(per.max(1));
    u64::try_from(scaled).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scaling_rounds_down_and_never_overflows() {
        assert_eq!(scale(10, 2, 3), 6);
        assert_eq!(scale(u64::MAX, 6, 6), u64::MAX);
        assert_eq!(scale(u64::MAX, 2, 1), u64::MAX);
        assert_eq!(scale(5, 2, 0), 10);
    }
}
