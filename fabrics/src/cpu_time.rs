//! CPU-time clocks of threads. The host's energy is charged by them.

/// The CPU-time clock of one thread of this process, which any thread may read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ThreadClock(libc::clockid_t);

impl ThreadClock {
    /// The clock of the calling thread.
    #[cfg(target_os = "linux")]
    pub(crate) fn current() -> Self {
        Self::of_thread(rustix::thread::gettid().as_raw_nonzero().get())
    }

    /// The clock of the thread with this kernel id, encoded as `pthread_getcpuclockid` does.
    #[cfg(target_os = "linux")]
    pub(crate) fn of_thread(thread_id: libc::pid_t) -> Self {
        Self((!thread_id << 3) | 6)
    }

    /// The thread's CPU time, or `None` once it has ended.
    pub(crate) fn elapsed_ns(self) -> Option<u64> {
        // rustix cannot name the clock of another thread.
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid for writing, and an unknown clock is only an error.
        let status = unsafe { libc::clock_gettime(self.0, &mut time) };
        if status != 0 {
            return None;
        }
        Some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }
}

/// The CPU time of threads that live as long as their fabric.
pub(crate) fn total_ns(clocks: &[ThreadClock]) -> u64 {
    clocks.iter().filter_map(|clock| clock.elapsed_ns()).sum()
}
