//! The cost model and the routing rule of joulemux.
//!
//! Each fabric's [`Costs`] learn from its runs. A [`CostModel`] turns them into a [`Quote`] for a job,
//! and [`route`] picks among the fabrics' [`Offer`]s. An [`ExplorationBudget`] pays for trying the others.
//!
//! This crate has no clock, thread, random source or I/O. The rule and [`Power::charge`] use only
//! integers, so that an auditor can repeat a decision or a charge from its receipt.
//!
//! ```
//! use joulemux_scheduler::*;
//!
//! let (domain, basis, method) = ("host".to_owned(), Basis::CpuTime, Method::Estimated);
//! let host = Power { domain, basis, method, active_mw: 3000, idle_mw: 700, uncertainty_percent: 100, calibration: None };
//! let card = Power { domain: "gpu".into(), basis: Basis::BusyTime, active_mw: 200_000, ..host.clone() };
//! let work = Work { operation: Operation::Softmax, size: 4096 };
//!
//! let offer = |fabric, device, time| {
//!     let mut costs = Costs::default();
//!     costs.observe(work, 1, time);
//!     let quote = CostModel { costs: &costs, host: &host, device, threads: &[1] }.quote(&[Item::times(work, 1)]);
//!     Offer::priced(fabric, quote.unwrap(), 0)
//! };
//! let offers = vec![
//!     offer("cpu", None, Time { busy_ns: 9000, cpu_ns: 9000 }),
//!     offer("cuda:0", Some(&card), Time { busy_ns: 5000, cpu_ns: 2000 }),
//! ];
//! let decision = route(offers, &Policy::default(), RoutingContext::default())?;
//! assert_eq!((&*decision.fabric, decision.prediction().unwrap().energy_uj), ("cpu", 27));
//! assert_eq!(decision.repeat(&Policy::default(), RULE_VERSION), Ok(()));
//! # Ok::<(), RouteError>(())
//! ```

mod allowance;
mod costs;
mod curve;
mod decision;
mod energy;
mod explore;
mod names;
mod offer;
mod pace;
mod policy;
mod prediction;
mod price;
mod rent;
mod route;
mod running;
mod transfer;
mod work;

pub use allowance::{ExplorationBudget, Grant};
pub use costs::{Cell, Costs};
pub use decision::{Candidate, Decision, Reason};
pub use energy::{Basis, Charge, Method, Power};
pub use names::{absolute_id, absolute_name, names, split_node};
pub use offer::{Later, Offer};
pub use policy::{Chance, Objective, Policy, RoutingContext};
pub use prediction::{Onward, Prediction};
pub use price::{CostModel, Item, Quote};
pub use rent::LoadCredit;
pub use route::{RULE_VERSION, RouteError, route};
pub use running::Observed;
pub use transfer::Link;
pub use work::{Operation, Time, Work};
