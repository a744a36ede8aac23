//! Energy counters, and the rated watts that stand in where there is none.
//!
//! A meter belongs to a power [`Domain`]: the host's CPU packages and memory, or one GPU board. This crate knows
//! nothing about what runs there. A counter that misbehaves gives a [`MeterError`] and never a number, because a
//! missing reading taken as zero would make the broken device look the cheapest.
//!
//! ```no_run
//! # fn main() -> Result<(), joulemux_meter::MeterError> {
//! let host = joulemux_meter::Meters::discover("/sys".as_ref()).host();
//! if host.has_counter() {
//!     let window = host.start_window()?;
//!     std::thread::sleep(host.shortest_window());
//!     println!("measured {} µJ", window.finish()?.energy_uj);
//! } else {
//!     println!("estimated {} mW per busy core: {}", host.rating().active_mw, host.rating().basis);
//! }
//! # Ok(())
//! # }
//! ```

mod cpu_time;
mod domain;
mod error;
mod identity;
mod meters;
mod nvml;
mod rapl;
mod rating;
mod sensor;
mod tally;
mod window;

pub use domain::{Domain, MeterInfo, Source};
pub use error::MeterError;
pub use identity::{GpuIdentity, host_cores, host_cpu_name};
pub use meters::Meters;
pub use rating::Rating;
pub use window::{Reading, Window};
