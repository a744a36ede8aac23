//! Detects that a whole fabric has changed pace, as when it throttles. Otherwise every cell would have
//! to find that out for itself, and each would misroute a few jobs first.

use serde::{Deserialize, Serialize};

use crate::Operation;
use crate::running::median;

/// It takes this many different cells to agree, with no run between them that disagrees.
const QUORUM: usize = 4;
/// A run within this factor of its cell's mean is a vote for no change.
const MIN_RATIO: f64 = 1.25;

/// An operation, a thread count and a size class.
pub(crate) type CellKey = (Operation, u32, u32);

/// The cells whose latest runs were all slow, or all quick, on one clock, and by what ratio.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pace(Vec<(CellKey, f64)>);

impl Pace {
    /// Counts a run that took `ratio` times its cell's mean. Returns the fabric's new pace, if that settles it.
    pub(crate) fn vote(&mut self, cell: CellKey, ratio: f64) -> Option<f64> {
        let is_usual = (1.0 / MIN_RATIO..=MIN_RATIO).contains(&ratio);
        self.0.retain(|&(other, other_ratio)| !is_usual && other != cell && (other_ratio > 1.0) == (ratio > 1.0));
        self.0.extend((!is_usual).then_some((cell, ratio)));
        (self.0.len() >= QUORUM).then(|| median(&mut self.0.drain(..).map(|(_, ratio)| ratio).collect::<Vec<_>>()))
    }
}
