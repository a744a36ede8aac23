//! From the fabrics' offers to a decision, and back from its record.
//!
//! How offers become predictions may change freely, because a record holds the predictions. How predictions become a
//! decision is a [`Rule`], which is frozen once it is released.

mod decision;
mod offer;
mod rule;
mod rule_v2;

use current::Constraints;
pub(crate) use current::max_extra_uj;
pub use decision::{Candidate, Decision, Reason};
pub use offer::{Later, Offer};
pub use rule::{PricedFabric, RULE_VERSION, RULES, RouteError, Rule};
use rule_v2 as current;

use crate::{Policy, RoutingContext};

/// A record lists at most this many fabrics of other nodes, so that a receipt does not grow with the cluster.
const MAX_REMOTE_CANDIDATES: usize = 16;

/// Picks the fabric and thread count that do best on the objective, among those that the policy
/// allows. Ties go to the earlier offer.
pub fn route(offers: Vec<Offer>, policy: &Policy, context: RoutingContext) -> Result<Decision, RouteError> {
    let constraints = Constraints { policy, context: &context };
    let mut fabrics = offer::price_fabrics(offers, constraints);
    drop_least_relevant(&mut fabrics, constraints);
    (current::RULE.decide)(fabrics, policy, context)
}

/// Leaves out the fabrics of other nodes that bear least on the decision, which stays the same.
fn drop_least_relevant(fabrics: &mut Vec<PricedFabric>, constraints: Constraints<'_>) {
    if fabrics.len() <= MAX_REMOTE_CANDIDATES {
        return;
    }
    let mut dropped: Vec<usize> =
        current::rank_remote(fabrics, constraints).into_iter().skip(MAX_REMOTE_CANDIDATES).collect();
    dropped.sort_unstable();
    for index in dropped.into_iter().rev() {
        fabrics.remove(index);
    }
}
