//! Bounds the memory that large bodies hold together.

use joulemux_protocol::ErrorCode;
use joulemux_util::{MemoryBudget, OverBudget};

use super::problem::Problem;

/// A body this small is never refused for want of memory: the limit on connections bounds their sum.
const UNCOUNTED_BYTES: u64 = 64 << 10;

pub(super) fn body_budget(limit_bytes: u64) -> MemoryBudget {
    MemoryBudget::new(limit_bytes, UNCOUNTED_BYTES)
}

pub(super) fn no_room(refusal: OverBudget) -> Problem {
    let cause = format!("bodies in transit may hold {} MiB together", refusal.limit_bytes >> 20);
    Problem::new(ErrorCode::Overloaded, format!("{cause}, and there is no room for this one; try again shortly"))
}
