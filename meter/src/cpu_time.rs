//! How much CPU time other processes use, since the host's counter includes their energy.

use std::io;

use crate::MeterError;
use crate::sensor::Load;

const STAT_FILE: &str = "/proc/stat";

/// The machine's time moves in steps of about 10 ms per core, so this is no finer.
pub(crate) fn load() -> Result<Load, MeterError> {
    read().map_err(|error| MeterError::Unreadable { counter: STAT_FILE.to_owned(), cause: error.to_string() })
}

#[cfg(target_os = "linux")]
fn read() -> io::Result<Load> {
    let mut first_line = String::new();
    io::BufRead::read_line(&mut io::BufReader::new(std::fs::File::open(STAT_FILE)?), &mut first_line)?;
    let ticks = busy_ticks(&first_line).ok_or(io::ErrorKind::InvalidData)?;
    // SAFETY: `sysconf` takes no pointers and has no preconditions.
    let ticks_per_second = unsafe { libc::sysconf(libc::_SC_CLK_TCK) };
    let mut own = libc::timespec::default();
    // SAFETY: `own` is a live `timespec`, which the call only writes to.
    if ticks_per_second <= 0 || unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut own) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Load {
        everyone_ns: ticks.saturating_mul(1_000_000_000 / ticks_per_second as u64),
        own_ns: own.tv_sec as u64 * 1_000_000_000 + own.tv_nsec as u64,
        shared_ns: 0,
    })
}

#[cfg(not(target_os = "linux"))]
fn read() -> io::Result<Load> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Guests are already part of `user`, and stolen time is spent outside this machine.
#[cfg(any(target_os = "linux", test))]
fn busy_ticks(stat: &str) -> Option<u64> {
    let fields = stat.lines().next()?.strip_prefix("cpu ")?.split_whitespace();
    let fields: Vec<u64> = fields.map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let [user, nice, system, _idle, _iowait, irq, softirq, ..] = fields[..] else { return None };
    Some(user + nice + system + irq + softirq)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_waiting_and_stolen_time_are_not_busy() {
        assert_eq!(busy_ticks("cpu  1 2 4 8 16 32 64 128 256 512\ncpu0 1 1 1 1 1 1 1\n"), Some(103));
        assert_eq!(busy_ticks("cpu  1 2 4\n"), None);
    }
}
