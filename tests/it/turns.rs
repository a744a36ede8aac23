//! Lets some tests have the machine alone.

use std::sync::{Condvar, Mutex};
use std::thread::{self, ThreadId};

struct Turns {
    holders: Vec<ThreadId>,
    /// The tests that have the machine alone, or wait for that.
    loners: usize,
}

static TURNS: Mutex<Turns> = Mutex::new(Turns { holders: Vec::new(), loners: 0 });
static CHANGED: Condvar = Condvar::new();

pub(crate) struct Turn {
    holder: ThreadId,
    is_alone: bool,
}

impl Turn {
    pub(crate) fn shared() -> Self {
        let holder = thread::current().id();
        // A test that already has a turn may have another, or it would wait for itself.
        let must_wait = |turns: &mut Turns| turns.loners > 0 && !turns.holders.contains(&holder);
        CHANGED.wait_while(TURNS.lock().unwrap(), must_wait).unwrap().holders.push(holder);
        Self { holder, is_alone: false }
    }

    pub(crate) fn alone() -> Self {
        let (holder, mut turns) = (thread::current().id(), TURNS.lock().unwrap());
        turns.loners += 1;
        CHANGED.wait_while(turns, |turns| !turns.holders.is_empty()).unwrap().holders.push(holder);
        Self { holder, is_alone: true }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut turns = TURNS.lock().unwrap();
        let index = turns.holders.iter().position(|&holder| holder == self.holder).unwrap();
        turns.holders.swap_remove(index);
        turns.loners -= usize::from(self.is_alone);
        CHANGED.notify_all();
    }
}
