//! The record of a decision, and how an auditor repeats it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::route::decide;
use crate::{Objective, Policy, Prediction, RULE_VERSION, RoutingContext, absolute_id, absolute_name};

/// A fabric that was considered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Candidate {
    /// The fabric's id.
    pub fabric: String,
    /// How it would run the job, if it could.
    #[serde(flatten)]
    pub prediction: Option<Prediction>,
    /// The other ways that it offered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alternatives: Vec<Prediction>,
    /// Why it was ruled out, if it was. With a prediction, the rule itself did that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excluded: Option<String>,
}

impl Candidate {
    /// A fabric that cannot run the job.
    pub fn unusable(fabric: &str, reason: String) -> Self {
        Self { fabric: fabric.into(), prediction: None, alternatives: Vec::new(), excluded: Some(reason) }
    }

    pub(crate) fn ways(&self) -> impl Iterator<Item = &Prediction> {
        self.prediction.iter().chain(&self.alternatives)
    }
}

/// Why the winner won.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// No usable fabric does better on the objective.
    Cheapest,
    /// One does better, but the policy ruled it out, or the gain is too small to move for.
    Constrained,
    /// The job named it.
    Pinned,
    /// It is being tried, to learn what it costs.
    Exploring,
    /// It is the best of those left after a failure.
    Failover,
    /// It is the best once the loading of its model is shared with other jobs.
    Amortized,
}

/// Where a job goes, and all that this depended on besides the job's policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    /// The winner.
    pub fabric: String,
    /// Its thread count.
    pub threads: u32,
    /// What was minimised.
    pub objective: Objective,
    /// Why it won.
    pub reason: Reason,
    /// When exploring, the energy of what would have been chosen otherwise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead_of_uj: Option<u64>,
    /// Where the job stood.
    #[serde(flatten)]
    pub situation: RoutingContext,
    /// Every fabric, in the order that breaks ties.
    pub candidates: Vec<Candidate>,
}

impl Decision {
    /// The winner's prediction. Only a record that [`route`](crate::route) did not make can lack one.
    pub fn prediction(&self) -> Option<&Prediction> {
        self.candidates.iter().find(|candidate| candidate.fabric == self.fabric)?.prediction.as_ref()
    }

    /// The same record as any node would read it, if it was made on `node`.
    #[must_use]
    pub fn made_on(mut self, node: &str) -> Self {
        let absolute = |id: &mut String| *id = absolute_id(node, id);
        absolute(&mut self.fabric);
        self.situation.incumbent.iter_mut().for_each(absolute);
        self.situation.pin = self.situation.pin.map(|pin| absolute_name(node, &pin));
        for Candidate { fabric, prediction, alternatives, .. } in &mut self.candidates {
            absolute(fabric);
            let sequels = prediction.iter_mut().chain(alternatives).flat_map(|way| &mut way.then);
            sequels.for_each(|then| absolute(&mut then.fabric));
        }
        self
    }

    /// Applies the rule again to the recorded candidates, and says what comes out differently. This
    /// shows that the choice follows from the predictions, not that the predictions were true.
    pub fn repeat(&self, policy: &Policy, rule_version: u32) -> Result<(), String> {
        if rule_version != RULE_VERSION {
            return Err(format!(
                "it was made by routing rule {rule_version}, and this build knows rule {RULE_VERSION}"
            ));
        }
        let offered = |candidate: &Candidate| match (&candidate.prediction, &candidate.excluded) {
            (Some(_), _) => Ok((candidate.fabric.clone(), Ok(candidate.ways().cloned().collect()))),
            (None, Some(reason)) => Ok((candidate.fabric.clone(), Err(reason.clone()))),
            (None, None) => {
                Err(format!("{} has neither a whole prediction nor a reason for exclusion", candidate.fabric))
            }
        };
        let offered = self.candidates.iter().map(offered).collect::<Result<_, _>>()?;
        let again = decide(offered, policy, self.situation.clone())
            .map_err(|error| format!("the record has {}, but the rule refuses the job: {error}", self.fabric))?;

        same("the objective", self.objective, again.objective)?;
        same("the fabric", &self.fabric, &again.fabric)?;
        same("the thread count", self.threads, again.threads)?;
        same("the reason", self.reason, again.reason)?;
        same("instead_of_uj", self.instead_of_uj, again.instead_of_uj)?;
        self.candidates.iter().zip(&again.candidates).try_for_each(|(recorded, again)| {
            let standing = |candidate: &Candidate| if candidate.excluded.is_some() { "ruled out" } else { "allowed" };
            same(&recorded.fabric, standing(recorded), standing(again))?;
            same(&format!("the best way on {}", recorded.fabric), &recorded.prediction, &again.prediction)
        })
    }
}

fn same<T: PartialEq + std::fmt::Debug>(what: &str, recorded: T, again: T) -> Result<(), String> {
    if recorded == again {
        Ok(())
    } else {
        Err(format!("{what} is {recorded:?} in the record, but {again:?} by the rule"))
    }
}
