//! The record of a decision, and how an auditor repeats it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa::openapi::schema::AnyOfBuilder;
use utoipa::openapi::{Object, Ref};

use super::rule::{PricedFabric, RULES, Rule};
use crate::{Objective, Policy, Prediction, RoutingContext, absolute_id, absolute_name};

/// A fabric that the router considered, with its best prediction if it could run the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Candidate {
    /// The fabric's id.
    pub fabric: String,
    /// How it would run the job, if it could.
    #[serde(flatten)]
    #[schema(schema_with = prediction_or_exclusion)]
    pub prediction: Option<Prediction>,
    /// Its other predictions: at other thread counts, or with the decode steps elsewhere.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alternatives: Vec<Prediction>,
    /// Why it was ruled out, if it was. If it has a prediction, the job's policy ruled it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excluded: Option<String>,
}

/// The derived schema would take a candidate without a prediction to be null.
fn prediction_or_exclusion() -> AnyOfBuilder {
    AnyOfBuilder::new().item(Ref::from_schema_name(Prediction::name())).item(Object::builder().required("excluded"))
}

impl Candidate {
    /// A fabric that cannot run the job.
    pub fn unusable(fabric: &str, reason: String) -> Self {
        Self { fabric: fabric.into(), prediction: None, alternatives: Vec::new(), excluded: Some(reason) }
    }

    pub(crate) fn predictions(&self) -> impl Iterator<Item = &Prediction> {
        self.prediction.iter().chain(&self.alternatives)
    }

    /// What the rule was given.
    fn as_priced(&self) -> Result<PricedFabric, String> {
        let predictions = match (&self.prediction, &self.excluded) {
            (Some(_), _) => Ok(self.predictions().cloned().collect()),
            (None, Some(reason)) => Err(reason.clone()),
            (None, None) => {
                return Err(format!("{} has neither a whole prediction nor a reason for exclusion", self.fabric));
            }
        };
        Ok(PricedFabric { id: self.fabric.clone(), predictions })
    }

    fn status(&self) -> &'static str {
        if self.excluded.is_some() { "ruled out" } else { "allowed" }
    }
}

/// Why the router chose a fabric.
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
    /// The chosen fabric's id.
    pub fabric: String,
    /// The host threads that it was given.
    pub threads: u32,
    /// What was minimised.
    pub objective: Objective,
    /// Why it was chosen.
    pub reason: Reason,
    /// When exploring, the energy of what would have been chosen otherwise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead_of_uj: Option<u64>,
    /// The job's state when it was decided.
    #[serde(flatten)]
    pub context: RoutingContext,
    /// Every fabric, in the order that breaks ties.
    #[schema(min_items = 1)]
    pub candidates: Vec<Candidate>,
}

impl Decision {
    /// The chosen fabric's prediction. Only a record that [`route`](crate::route) did not make can lack one.
    pub fn prediction(&self) -> Option<&Prediction> {
        self.candidates.iter().find(|candidate| candidate.fabric == self.fabric)?.prediction.as_ref()
    }

    /// The same record as any node would read it, if it was made on `node`.
    #[must_use]
    pub fn made_on(mut self, node: &str) -> Self {
        self.fabric = absolute_id(node, &self.fabric);
        self.context.incumbent = self.context.incumbent.map(|id| absolute_id(node, &id));
        self.context.pin = self.context.pin.map(|pin| absolute_name(node, &pin));
        for candidate in &mut self.candidates {
            candidate.fabric = absolute_id(node, &candidate.fabric);
            for prediction in candidate.prediction.iter_mut().chain(&mut candidate.alternatives) {
                if let Some(then) = &mut prediction.then {
                    then.fabric = absolute_id(node, &then.fabric);
                }
            }
        }
        self
    }

    /// Applies that version of the rule again to the recorded candidates, and says what comes out differently.
    /// This shows that the choice follows from the predictions, not that the predictions were true.
    pub fn repeat(&self, policy: &Policy, rule_version: u32) -> Result<(), String> {
        self.repeat_with(RULES, policy, rule_version)
    }

    /// The same as [`repeat`](Self::repeat), with `rules` in place of the released ones.
    pub fn repeat_with(&self, rules: &[Rule], policy: &Policy, rule_version: u32) -> Result<(), String> {
        let Some(rule) = rules.iter().find(|rule| rule.version == rule_version) else {
            let known: Vec<String> = rules.iter().map(|rule| format!("rule {}", rule.version)).collect();
            return Err(format!(
                "it was made by routing rule {rule_version}, and this build knows {}",
                known.join(", ")
            ));
        };
        let fabrics = self.candidates.iter().map(Candidate::as_priced).collect::<Result<_, _>>()?;
        let again = (rule.decide)(fabrics, policy, self.context.clone())
            .map_err(|error| format!("the record has {}, but the rule refuses the job: {error}", self.fabric))?;

        check_same("the objective", self.objective, again.objective)?;
        check_same("the fabric", &self.fabric, &again.fabric)?;
        check_same("the thread count", self.threads, again.threads)?;
        check_same("the reason", self.reason, again.reason)?;
        check_same("instead_of_uj", self.instead_of_uj, again.instead_of_uj)?;
        for (recorded, again) in self.candidates.iter().zip(&again.candidates) {
            check_same(&recorded.fabric, recorded.status(), again.status())?;
            check_same(&format!("the best way on {}", recorded.fabric), &recorded.prediction, &again.prediction)?;
        }
        Ok(())
    }
}

fn check_same<T: PartialEq + std::fmt::Debug>(what: &str, recorded: T, again: T) -> Result<(), String> {
    if recorded == again {
        Ok(())
    } else {
        Err(format!("{what} is {recorded:?} in the record, but {again:?} by the rule"))
    }
}
