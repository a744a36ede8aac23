//! Lets each object move once at a time, and only a few at once, since each is held whole in memory.

use std::collections::HashSet;
use std::sync::{Condvar, Mutex};

const MAX_AT_ONCE: usize = 4;

#[derive(Default)]
pub(super) struct Transfers {
    names: Mutex<HashSet<String>>,
    ended: Condvar,
}

/// Ends when it is dropped.
pub(super) struct Transfer<'a>(&'a Transfers, &'a str);

impl Transfers {
    pub(super) fn begin<'a>(&'a self, name: &'a str) -> Transfer<'a> {
        let must_wait = |names: &mut HashSet<String>| names.len() >= MAX_AT_ONCE || names.contains(name);
        self.ended.wait_while(self.names.lock().unwrap(), must_wait).unwrap().insert(name.into());
        Transfer(self, name)
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        self.0.names.lock().unwrap().remove(self.1);
        self.0.ended.notify_all();
    }
}
