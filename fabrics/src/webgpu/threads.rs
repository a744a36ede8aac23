//! The threads that work for a fabric. On a software adapter the driver's do all the computing.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs;
use std::sync::{Mutex, PoisonError};

use joulemux_util::thread::NAME_PREFIX;

use crate::cpu_time::ThreadClock;

/// Each thread's clock and its last reading, which stands once the thread has ended.
pub(super) struct DriverThreads(Vec<(ThreadClock, Cell<u64>)>);

impl DriverThreads {
    /// The calling thread, and the threads that a driver starts during `start`.
    pub(super) fn started_by<T>(start: impl FnOnce() -> T) -> (T, Self) {
        // One driver starts at a time, or the threads of two could not be told apart.
        static STARTING: Mutex<()> = Mutex::new(());
        let _starting = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        let before = thread_ids();
        let started = start();

        let caller = name("thread-self");
        let main = name("self");
        let of_the_driver = |id: &&libc::pid_t| is_driver_thread(&name(&format!("self/task/{id}")), &caller, &main);
        let after = thread_ids();
        let drivers = after.difference(&before).filter(of_the_driver).map(|&id| ThreadClock::of_thread(id));
        (started, Self(drivers.chain([ThreadClock::current()]).map(|clock| (clock, Cell::new(0))).collect()))
    }

    pub(super) fn cpu_ns(&self) -> u64 {
        let read = |(clock, last): &(ThreadClock, Cell<u64>)| {
            last.update(|last| clock.elapsed_ns().unwrap_or(0).max(last));
            last.get()
        };
        self.0.iter().map(read).sum()
    }
}

/// Tells a new thread by its name, which is its parent's until it takes one of its own.
pub(super) fn is_driver_thread(name: &str, caller: &str, main: &str) -> bool {
    name == caller || (name != main && !name.starts_with(NAME_PREFIX))
}

fn thread_ids() -> HashSet<libc::pid_t> {
    let entries = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn name(task: &str) -> String {
    fs::read_to_string(format!("/proc/{task}/comm")).unwrap_or_default()
}
