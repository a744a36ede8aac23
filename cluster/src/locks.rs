//! Locks that may be held across calls to the broker, which a mutex may not.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::{Clock, Monitor};

const RECHECK_PERIOD: Duration = Duration::from_secs(60);

/// One lock for each name, of which only a few may be held at once.
pub(crate) struct NamedLocks {
    held: Monitor<BTreeSet<String>>,
    max_held: usize,
}

/// Unlocks its name when it is dropped.
pub(crate) struct NamedLockGuard<'a> {
    locks: &'a NamedLocks,
    name: &'a str,
}

impl NamedLocks {
    pub(crate) fn new(clock: &Arc<dyn Clock>, max_held: usize) -> Self {
        Self { held: Monitor::new(clock, BTreeSet::new()), max_held }
    }

    pub(crate) fn lock<'a>(&'a self, name: &'a str) -> NamedLockGuard<'a> {
        while !self.held.wait_until(RECHECK_PERIOD, |held| held.len() < self.max_held && held.insert(name.into())) {}
        NamedLockGuard { locks: self, name }
    }
}

impl Drop for NamedLockGuard<'_> {
    fn drop(&mut self) {
        self.locks.held.update(|held| held.remove(self.name));
    }
}
