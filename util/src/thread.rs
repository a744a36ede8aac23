//! Named threads. A software GPU driver is billed for the threads that appear while it starts,
//! and only their names tell ours from its own. So every thread is started or named here.

use std::io;
use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};

/// The name of every thread that joulemux starts begins with this.
pub const NAME_PREFIX: &str = "jmx-";

/// The full name for a thread that a pool starts. Linux keeps its first 15 bytes.
pub fn thread_name(name: &str) -> String {
    format!("{NAME_PREFIX}{name}")
}

/// Starts a thread called `jmx-<name>`.
pub fn spawn_named<T: Send + 'static>(
    name: &str,
    run: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    Builder::new().name(thread_name(name)).spawn(run)
}

/// Starts a thread called `jmx-<name>` in `scope`.
pub fn spawn_named_scoped<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    run: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    Builder::new().name(thread_name(name)).spawn_scoped(scope, run)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn own_name() -> String {
        thread::current().name().unwrap().to_owned()
    }

    #[test]
    fn threads_carry_the_prefix() {
        assert_eq!(spawn_named("meter", own_name).unwrap().join().unwrap(), "jmx-meter");
        let scoped = thread::scope(|scope| spawn_named_scoped(scope, "check", own_name).unwrap().join().unwrap());
        assert_eq!(scoped, "jmx-check");
    }
}
