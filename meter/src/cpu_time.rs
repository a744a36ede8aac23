//! How much CPU time other processes use, since the host's counter includes their energy.

use std::io;

use crate::MeterError;
use crate::sensor::LoadCounters;

const STAT_FILE: &str = "/proc/stat";

/// The machine's time moves in steps of about 10 ms per core, so this is no finer.
pub(crate) fn load() -> Result<LoadCounters, MeterError> {
    read().map_err(|error| MeterError::Unreadable { counter: STAT_FILE.to_owned(), cause: error.to_string() })
}

#[cfg(target_os = "linux")]
fn read() -> io::Result<LoadCounters> {
    use std::fs::File;
    use std::io::{BufRead, BufReader};

    use rustix::time::{ClockId, clock_gettime};

    let mut first_line = String::new();
    BufReader::new(File::open(STAT_FILE)?).read_line(&mut first_line)?;
    let ticks = busy_ticks(&first_line).ok_or(io::ErrorKind::InvalidData)?;
    let own = clock_gettime(ClockId::ProcessCPUTime);
    Ok(LoadCounters {
        everyone_ns: ticks.saturating_mul(1_000_000_000 / rustix::param::clock_ticks_per_second().max(1)),
        own_ns: own.tv_sec as u64 * 1_000_000_000 + own.tv_nsec as u64,
        shared_ns: 0,
    })
}

#[cfg(not(target_os = "linux"))]
fn read() -> io::Result<LoadCounters> {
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
