//! The cost model and the routing rule of joulemux.
//!
//! Everything here is a pure function of integers, so that an auditor can repeat a charge or a
//! decision from its receipt. This crate has no clock, thread or I/O.
//!
//! ```
//! use joulemux_scheduler::{Candidate, Method, Policy, Prediction, route};
//!
//! let offer = |fabric: &str, energy_uj| {
//!     let method = Method::Estimated;
//!     Candidate::priced(fabric, Prediction { energy_uj, uncertainty_uj: 9, method, duration_us: 5, queue_us: 0 })
//! };
//! let decision = route(vec![offer("cpu", 41), offer("cuda:0", 900)], &Policy::default())?;
//! assert_eq!(decision.fabric, "cpu");
//! # Ok::<(), joulemux_scheduler::RouteError>(())
//! ```

mod costs;
mod energy;
mod route;

pub use costs::{Costs, Operation, Point, Time, Work};
pub use energy::{Basis, Bill, Draw, Energy, Method, Part};
pub use route::{Candidate, Decision, Objective, Policy, Prediction, RULE_VERSION, Reason, RouteError, names, route};
