//! The one clock, and the arithmetic between time, power and energy.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use joulemux_util::scale;

pub(crate) const MILLISECOND_US: u64 = 1_000;
pub(crate) const SECOND_US: u64 = 1_000_000;

/// Microseconds since 1970. The system's clock is read once, so this never goes back or jumps when that one is set.
pub fn now_us() -> u64 {
    static ANCHOR: LazyLock<(Instant, Duration)> =
        LazyLock::new(|| (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()));
    let (instant, since_1970) = *ANCHOR;
    (since_1970 + instant.elapsed()).as_micros() as u64
}

pub(crate) fn energy_uj(power_mw: u64, duration_us: u64) -> u64 {
    scale(power_mw, duration_us, 1_000)
}

pub(crate) fn power_mw(energy_uj: u64, duration_us: u64) -> u64 {
    scale(energy_uj, 1_000, duration_us)
}
