//! A reader-writer lock on the real machine, so that some tests can have it alone.

use std::sync::{Condvar, Mutex};
use std::thread::{self, ThreadId};

struct State {
    holders: Vec<ThreadId>,
    /// The tests that have the machine alone, or wait for that.
    exclusive_requests: usize,
}

static STATE: Mutex<State> = Mutex::new(State { holders: Vec::new(), exclusive_requests: 0 });
static CHANGED: Condvar = Condvar::new();

pub(crate) struct MachineLock {
    holder: ThreadId,
    is_exclusive: bool,
}

impl MachineLock {
    pub(crate) fn shared() -> Self {
        let holder = thread::current().id();
        // A test that holds the lock may take it again, or it would wait for itself.
        let must_wait = |state: &mut State| state.exclusive_requests > 0 && !state.holders.contains(&holder);
        let mut state = CHANGED.wait_while(STATE.lock().unwrap(), must_wait).unwrap();
        state.holders.push(holder);
        Self { holder, is_exclusive: false }
    }

    pub(crate) fn exclusive() -> Self {
        let holder = thread::current().id();
        let mut state = STATE.lock().unwrap();
        state.exclusive_requests += 1;
        let mut state = CHANGED.wait_while(state, |state| !state.holders.is_empty()).unwrap();
        state.holders.push(holder);
        Self { holder, is_exclusive: true }
    }
}

impl Drop for MachineLock {
    fn drop(&mut self) {
        let mut state = STATE.lock().unwrap();
        let index = state.holders.iter().position(|&holder| holder == self.holder).unwrap();
        state.holders.swap_remove(index);
        if self.is_exclusive {
            state.exclusive_requests -= 1;
        }
        CHANGED.notify_all();
    }
}
