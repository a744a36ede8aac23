//! Checks what the log's entries mean: each on its own, then against each other.
//!
//! `joulemux_receipts` shows that an entry was signed and logged. The signer chose every number in it,
//! so nothing here trusts one: sums saturate, no loop runs for a stated count, and text is made printable.

// One entry.
mod claim;
mod content;
mod power;
mod routing;

// Whole logs.
mod attempts;
mod auditor;
mod books;
mod doubt;
mod finding;
mod scratch;
mod totals;
mod windows;

pub use attempts::Wasted;
pub use auditor::{Auditor, Report};
pub use books::Balance;
pub(crate) use claim::Claim;
pub use claim::EntryKind;
pub use content::{Check, FailedCheck};
pub use doubt::Doubt;
pub use finding::{Finding, FindingKind};
pub use totals::{Dimension, Query, Sums, Total, parse_first_moment, parse_last_moment};

const SECOND_US: u64 = 1_000_000;

/// `value × by ÷ per`, rounded down. It saturates, and takes a `per` of 0 as 1.
fn scale(value: u64, by: u64, per: u64) -> u64 {
    u64::try_from(u128::from(value) * u128::from(by) / u128::from(per.max(1))).unwrap_or(u64::MAX)
}

fn sum(figures: impl IntoIterator<Item = u64>) -> u64 {
    figures.into_iter().fold(0, u64::saturating_add)
}

/// A moment in RFC 3339, or as its number if no calendar holds it.
fn moment(at_us: u64) -> String {
    let timestamp = i64::try_from(at_us).ok().and_then(|at_us| jiff::Timestamp::from_microsecond(at_us).ok());
    timestamp.map_or_else(|| format!("{at_us} µs"), |timestamp| timestamp.to_string())
}

/// A message that quotes an entry, cut short and with nothing in it that could steer a terminal.
fn printable(message: &str) -> String {
    message.chars().take(600).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

/// Returns an error with the formatted text unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use require;
