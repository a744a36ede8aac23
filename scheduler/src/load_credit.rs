//! When to load a model onto a fabric that no single job would pay to load it onto.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::energy::capped_sum;
use crate::{Decision, Objective, Prediction, Reason, split_node};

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
        if decision.objective != Objective::Energy || decision.reason == Reason::Exploring {
            return;
        }
        let Some(winner) = decision.prediction() else { return };
        for candidate in &decision.candidates {
            let fabric = &candidate.fabric;
            if candidate.excluded.is_some() || split_node(fabric).0.is_some() {
                continue;
            }
            let wholly_here = candidate
                .predictions()
                .filter(|prediction| prediction.then.as_ref().is_none_or(|then| then.fabric == *fabric));
            if let Some(best) = wholly_here.min_by_key(|prediction| once_loaded_uj(prediction))
                && best.load_uj > 0
                && *fabric != decision.fabric
            {
                let credit_uj = self.0.entry(fabric.clone()).or_default();
                *credit_uj = capped_sum(*credit_uj, once_loaded_uj(winner).saturating_sub(once_loaded_uj(best)));
            } else {
                self.0.remove(fabric);
            }
        }
    }
}

fn once_loaded_uj(prediction: &Prediction) -> u64 {
    prediction.energy_uj.saturating_sub(prediction.load_uj)
}
