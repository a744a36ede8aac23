//! The table of released routing rules.
//!
//! A receipt names the rule that routed its job, and an auditor repeats the decision under that rule. So a released
//! rule never changes. To decide anything differently, copy the newest rule's module, add the copy to [`RULES`], and
//! point `current` in mod.rs at it.

use super::decision::Decision;
use super::{current, rule_v2};
use crate::{Policy, Prediction, RoutingContext};

/// The version of the rule that [`route`](crate::route) applies.
pub const RULE_VERSION: u32 = current::RULE.version;

/// Every released rule, oldest first.
pub const RULES: &[Rule] = &[rule_v2::RULE];

/// One version of the routing rule.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// The number that receipts give.
    pub version: u32,
    /// Picks one of the fabrics, and one of its predictions.
    pub decide: fn(Vec<PricedFabric>, &Policy, RoutingContext) -> Result<Decision, RouteError>,
}

/// A fabric as a rule sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PricedFabric {
    /// The fabric's id.
    pub id: String,
    /// At least one: a prediction for each way in which it could run the job. Otherwise, why it cannot.
    pub predictions: Result<Vec<Prediction>, String>,
}

/// No fabric may run the job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RouteError {
    /// None is both usable and allowed.
    #[error("{0}")]
    Unavailable(String),
    /// Some are, but none in time.
    #[error(
        "deadline_ms is {deadline_ms}, but the quickest fabric, {fabric}, is expected to take {expected_ms} ms; allow more time"
    )]
    #[expect(missing_docs, reason = "the message describes them")]
    Deadline { deadline_ms: u32, fabric: String, expected_ms: u128 },
}
