//! Why a window has no reading.

use std::time::Duration;

/// Why a window has no reading. Except after [`NoCounter`](Self::NoCounter), a later window may succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MeterError {
    /// The domain has only an estimate.
    #[error("{domain} has no energy counter: {reason}")]
    NoCounter {
        /// The domain's id.
        domain: String,
        /// Why it has none.
        reason: String,
    },
    /// The owner's spans reach less far than [`Domain::shortest_window`](crate::Domain::shortest_window).
    #[error("a window of {actual:.1?} is too short for this counter; it must last at least {shortest:?}")]
    TooShort {
        /// How far they reach.
        actual: Duration,
        /// How far they must reach.
        shortest: Duration,
    },
    /// A read failed: the counter vanished, access was withdrawn or the device was lost.
    #[error("cannot read {counter}: {cause}")]
    Unreadable {
        /// The file or NVML query.
        counter: String,
        /// What the system said.
        cause: String,
    },
    /// The counter went down, and a wrap does not explain it.
    #[error("{counter} was reset during the window; measure again")]
    Reset {
        /// The file or NVML query.
        counter: String,
    },
    /// The counter stood still for longer than a working one does.
    #[error("{counter} stood still for {duration:.1?}; measure again once it moves")]
    Frozen {
        /// The file or NVML query.
        counter: String,
        /// How long it had stood still when that was noticed.
        duration: Duration,
    },
    /// A value was outside what the hardware can produce.
    #[error("{counter} gave an impossible reading: {what}")]
    Absurd {
        /// The file or NVML query.
        counter: String,
        /// The value, with its unit.
        what: String,
    },
    /// Readings were so far apart that a wrap or a change of power could have been missed.
    #[error("{counter} had no fresh reading for {duration:.1?}, so energy may be missing; measure under less load")]
    Gap {
        /// The file or NVML query.
        counter: String,
        /// The longest time between readings.
        duration: Duration,
    },
    /// The owner has recorded nothing, or has been forgotten.
    #[error("no work was recorded on this domain")]
    NoSpans,
    /// The work began before the counter's first tick, or more than a day ago.
    #[error("the work began before the counter's oldest reading; measure again")]
    Unrecorded,
    /// The domain has not yet been idle for a whole window.
    #[error("the idle power is not known yet; leave the machine without jobs for a few seconds")]
    NoBaseline,
    /// The counter does not show the work apart from idle power and other load.
    #[error("the counter cannot tell this work from idle power and other load; measure when the machine is quiet")]
    Unresolved,
    /// The caller gave up waiting.
    #[error("the wait for an idle window was interrupted")]
    Interrupted,
    /// The [`Meters`](crate::Meters) have been dropped.
    #[error("the counters are no longer being read")]
    Stopped,
}
