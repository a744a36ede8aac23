//! When to load a model onto a fabric that no single job would pay to load it onto.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::energy::capped_sum;
use crate::{Candidate, Decision, Objective, Prediction, Reason, split_node};

/// What one model's jobs would have saved on each fabric, had its weights been there.
///
/// That much of the load is no longer held against the next job, so the weights move once going
/// without has cost as much as loading them. As in the ski-rental problem, this spends at most one
/// load more than knowing the future would.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadCredit(BTreeMap<String, u64>);

impl LoadCredit {
    /// What has been forgone on `fabric`.
    pub fn paid_uj(&self, fabric: &str) -> u64 {
        self.0.get(fabric).copied().unwrap_or(0)
    }

    /// Counts a generation's first decision.
    pub fn note(&mut self, decision: &Decision) {
        let counts = decision.objective == Objective::Energy && decision.reason != Reason::Exploring;
        let Some(winner) = decision.prediction().filter(|_| counts) else { return };
        let once_loaded_uj = |way: &Prediction| way.energy_uj.saturating_sub(way.load_uj);
        let is_open_here =
            |candidate: &&Candidate| candidate.excluded.is_none() && split_node(&candidate.fabric).0.is_none();
        for candidate in decision.candidates.iter().filter(is_open_here) {
            let here =
                candidate.ways().filter(|way| way.then.as_ref().is_none_or(|then| then.fabric == candidate.fabric));
            match here.min_by_key(|way| once_loaded_uj(way)) {
                Some(way) if way.load_uj > 0 && candidate.fabric != decision.fabric => {
                    let paid_uj = self.0.entry(candidate.fabric.clone()).or_default();
                    *paid_uj = capped_sum(*paid_uj, once_loaded_uj(winner).saturating_sub(once_loaded_uj(way)));
                }
                _ => _ = self.0.remove(&candidate.fabric),
            }
        }
    }
}
