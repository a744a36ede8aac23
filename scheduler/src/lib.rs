//! The cost model and the routing rule of joulemux.
//!
//! Each fabric's [`Costs`] learn from its runs. A [`CostModel`] turns them into a [`Quote`] for a job,
//! and [`route`] picks among the fabrics' [`Offer`]s. An [`ExplorationBudget`] pays for trying the others.
//!
//! This crate has no clock, thread, random source or I/O. The rule and [`Power::charge`] use only
//! integers, so that an auditor can repeat a decision or a charge from its receipt. Every released rule stays
//! in [`RULES`] for that.
//!
//! ```
//! use joulemux_scheduler::*;
//!
//! let host = Power {
//!     domain: "host".into(),
//!     basis: Basis::CpuTime,
//!     method: Method::Estimated,
//!     active_mw: 3000,
//!     idle_mw: 700,
//!     uncertainty_percent: 100,
//!     calibration: None,
//! };
//! let gpu = Power { domain: "gpu".into(), basis: Basis::BusyTime, active_mw: 200_000, ..host.clone() };
//! let work = Work { operation: Operation::Softmax, size: 4096 };
//!
//! let offer = |fabric, device, time| {
//!     let mut costs = Costs::default();
//!     costs.observe(work, 1, time);
//!     let model = CostModel { costs: &costs, host: &host, device, threads: &[1] };
//!     let quote = model.quote(&[Item::times(work, 1)]);
//!     Offer::priced(fabric, quote.unwrap(), 0)
//! };
//! let offers = vec![
//!     offer("cpu", None, Time { busy_ns: 9000, cpu_ns: 9000 }),
//!     offer("cuda:0", Some(&gpu), Time { busy_ns: 5000, cpu_ns: 2000 }),
//! ];
//! let decision = route(offers, &Policy::default(), RoutingContext::default())?;
//! assert_eq!(decision.fabric, "cpu");
//! assert_eq!(decision.prediction().unwrap().energy_uj, 27);
//! assert_eq!(decision.repeat(&Policy::default(), RULE_VERSION), Ok(()));
//! # Ok::<(), RouteError>(())
//! ```

// What work costs.
mod cost_model;
mod costs;
mod curve;
mod drift;
mod energy;
mod network;
mod prediction;
mod running_mean;
mod work;

// Where it goes.
mod budget;
mod load_credit;
mod names;
mod policy;
mod routing;

pub use budget::{ExplorationBudget, Grant};
pub use cost_model::{CostModel, Item, Quote};
pub use costs::{Cell, Costs};
pub use energy::{Basis, Charge, Method, Power};
pub use load_credit::LoadCredit;
pub use names::{absolute_id, absolute_name, names, split_node};
pub use network::Link;
pub use policy::{Chance, Objective, Policy, RoutingContext};
pub use prediction::{Onward, Prediction};
pub use routing::{
    Candidate, Decision, Later, Offer, PricedFabric, RULE_VERSION, RULES, Reason, RouteError, Rule, route,
};
pub use running_mean::Observed;
pub use work::{Operation, Time, Work};
