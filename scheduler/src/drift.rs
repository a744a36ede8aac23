//! Detects that a whole fabric has changed speed, as when it throttles. Otherwise every cell would have
//! to find that out for itself, and each would misroute a few jobs first.

use serde::{Deserialize, Serialize};

use crate::Operation;
use crate::running_mean::median;

/// It takes this many different cells to agree, with no run between them that disagrees.
const QUORUM: usize = 4;
/// A run within this factor of its cell's mean shows no change.
const MIN_RATIO: f64 = 1.25;

/// An operation, a thread count and a size class.
pub(crate) type CellKey = (Operation, u32, u32);

/// The cells whose latest runs were all slow, or all quick, on one clock, and by what ratio.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DriftDetector(Vec<(CellKey, f64)>);

impl DriftDetector {
    /// Counts a run that took `ratio` times its cell's mean. Returns the whole fabric's slowdown, if that settles it.
    pub(crate) fn observe(&mut self, cell: CellKey, ratio: f64) -> Option<f64> {
        if (1.0 / MIN_RATIO..=MIN_RATIO).contains(&ratio) {
            self.0.clear();
            return None;
        }
        self.0.retain(|&(other, other_ratio)| other != cell && (other_ratio > 1.0) == (ratio > 1.0));
        self.0.push((cell, ratio));
        if self.0.len() < QUORUM {
            return None;
        }
        let mut ratios: Vec<f64> = self.0.drain(..).map(|(_, ratio)| ratio).collect();
        Some(median(&mut ratios))
    }
}
