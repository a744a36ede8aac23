//! Energy counters, and the rated watts that stand in where there is none.
//!
//! A meter belongs to a power [`Domain`]: the host's CPU packages and memory, or one GPU board. This crate knows
//! nothing about what runs there. A counter that misbehaves gives a [`MeterError`] and never a number, because a
//! missing reading taken as zero would make the broken device look the cheapest.
//!
//! Workers say what they did as [`Span`]s, one thread samples the counters, and a pure core divides each window so
//! that shares, idle and unexplained energy add up to the counter's change.
//!
//! ```no_run
//! use joulemux_meter::{Meters, Span, now_us};
//!
//! # fn main() -> Result<(), joulemux_meter::MeterError> {
//! # fn work_for_a_second() -> u64 { 0 }
//! let meters = Meters::discover("/sys".as_ref());
//! let host = meters.host();
//! host.wait_for_baseline(|| false)?;
//!
//! let busy = host.begin();
//! let start_us = now_us();
//! let cpu_ns = work_for_a_second();
//! let expected_uj = cpu_ns * host.rating().active_mw / 1_000_000;
//! let owner = 1;
//! host.record(Span {
//!     owner,
//!     start_us,
//!     end_us: now_us(),
//!     cpu_ns,
//!     expected_uj,
//!     expected_uncertainty_uj: expected_uj,
//!     calibrated: false,
//! });
//! drop(busy);
//!
//! let share = host.settle(owner)?;
//! println!("{} ± {} µJ above idle", share.above_idle_uj, share.uncertainty_uj);
//! # Ok(())
//! # }
//! ```

// The hardware.
mod cpu_time;
mod hwmon;
mod identity;
mod info;
mod nvml;
mod rapl;
mod rating;
mod sensor;

// The pure core, from samples to shares.
mod attribute;
mod background_load;
mod baseline;
mod counter_tracker;
mod history;
mod other_processes;
mod poller;
mod share;
mod span;
mod statement;
mod timeline;

// The clock, the thread and the interface.
mod clock;
mod domain;
mod error;
mod meters;
mod sampler;
mod sensor_state;

#[cfg(test)]
mod simulation;

pub use baseline::{Baseline, IdleWindow};
pub use clock::now_us;
pub use domain::Domain;
pub use error::MeterError;
pub use identity::{GpuIdentity, host_cores, host_cpu_name, host_memory_bytes};
pub use info::{MeterInfo, MeterSource};
pub use meters::Meters;
pub use rating::Rating;
pub use sensor_state::{ActivityGuard, BusyGuard};
pub use share::{Attribution, Division, Readings, Share};
pub use span::Span;
pub use statement::{CounterValue, MeterStatement};
