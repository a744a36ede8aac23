//! A bound on the memory that many requests hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Counts reservations against a limit. Clones share the count.
///
/// A request for more than the whole limit is granted if it is alone.
#[derive(Clone, Debug)]
pub struct MemoryBudget {
    limit_bytes: u64,
    uncounted_bytes: u64,
    used_bytes: Arc<AtomicU64>,
}

/// Why a reservation was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverBudget {
    /// What was asked for.
    pub needed_bytes: u64,
    /// What other reservations held.
    pub others_bytes: u64,
    /// The budget's limit.
    pub limit_bytes: u64,
}

/// A share of a [`MemoryBudget`], which returns when this is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: MemoryBudget,
    bytes: u64,
}

impl MemoryBudget {
    /// Requests of at most `uncounted_bytes` are always granted, so that large ones never keep small ones out.
    /// The caller bounds their number.
    pub fn new(limit_bytes: u64, uncounted_bytes: u64) -> Self {
        Self { limit_bytes, uncounted_bytes, used_bytes: Arc::default() }
    }

    /// What all reservations hold.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Ordering::Relaxed)
    }

    /// Whether `bytes` would be granted. Reserves nothing.
    pub fn check(&self, bytes: u64) -> Result<(), OverBudget> {
        self.check_beside(bytes, self.used_bytes())
    }

    /// Reserves `bytes`, or nothing.
    pub fn reserve(&self, bytes: u64) -> Result<Reservation, OverBudget> {
        let mut reservation = self.empty_reservation();
        if bytes <= self.uncounted_bytes {
            return Ok(reservation);
        }
        let mut others_bytes = self.used_bytes();
        loop {
            self.check_beside(bytes, others_bytes)?;
            let total_bytes = others_bytes + bytes;
            match self.used_bytes.compare_exchange(others_bytes, total_bytes, Ordering::Relaxed, Ordering::Relaxed) {
                Ok(_) => break,
                Err(changed_bytes) => others_bytes = changed_bytes,
            }
        }
        reservation.bytes = bytes;
        Ok(reservation)
    }

    /// A reservation of nothing, which may grow.
    pub fn empty_reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }

    fn check_beside(&self, bytes: u64, others_bytes: u64) -> Result<(), OverBudget> {
        if bytes <= self.uncounted_bytes || others_bytes == 0 || others_bytes.saturating_add(bytes) <= self.limit_bytes
        {
            return Ok(());
        }
        Err(OverBudget { needed_bytes: bytes, others_bytes, limit_bytes: self.limit_bytes })
    }
}

impl Reservation {
    /// Accounts for memory that is already in use, so the bytes count even when this fails.
    pub fn grow_to(&mut self, bytes: u64) -> Result<(), OverBudget> {
        if bytes <= self.bytes.max(self.budget.uncounted_bytes) {
            return Ok(());
        }
        let others_bytes = self.budget.used_bytes.fetch_add(bytes - self.bytes, Ordering::Relaxed) - self.bytes;
        self.bytes = bytes;
        self.budget.check_beside(bytes, others_bytes)
    }

    /// Gives back all but `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        if bytes < self.bytes {
            self.budget.used_bytes.fetch_sub(self.bytes - bytes, Ordering::Relaxed);
            self.bytes = bytes;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_request_fits_alone_and_small_ones_always_fit() {
        let budget = MemoryBudget::new(300, 10);
        let mut alone = budget.reserve(400).unwrap();
        let refusal = OverBudget { needed_bytes: 11, others_bytes: 400, limit_bytes: 300 };
        assert_eq!(budget.reserve(11).unwrap_err(), refusal);
        let _small = budget.reserve(10).unwrap();

        alone.shrink_to(200);
        budget.check(100).unwrap();
        budget.check(101).unwrap_err();
        drop(alone);
        assert_eq!(budget.used_bytes(), 0);
    }

    #[test]
    fn growth_counts_even_when_it_is_refused() {
        let budget = MemoryBudget::new(300, 10);
        let _other = budget.reserve(200).unwrap();
        let mut body = budget.empty_reservation();
        body.grow_to(10).unwrap();
        assert_eq!(budget.used_bytes(), 200);
        body.grow_to(100).unwrap();
        assert_eq!(body.grow_to(150).unwrap_err().others_bytes, 200);
        assert_eq!(budget.used_bytes(), 350);
        drop(body);
        assert_eq!(budget.used_bytes(), 200);
    }
}
