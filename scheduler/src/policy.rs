//! What a decision depends on, besides the candidates.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::names::{absolute_name, matches_on};
use crate::prediction::is_default;

/// What the router minimises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Objective {
    /// Energy above idle.
    #[default]
    Energy,
    /// Queue time plus run time.
    Latency,
    /// The product of the two.
    Edp,
}

/// What a job asks of the router.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Policy {
    /// What to minimise.
    pub objective: Objective,
    /// Only this fabric, or only fabrics of this kind.
    #[schema(required)]
    pub pin: Option<String>,
    /// None of these fabrics or kinds.
    pub exclude: Vec<String>,
    /// Only fabrics expected to finish in this time.
    #[schema(required)]
    pub deadline_ms: Option<u32>,
    /// Only fabrics expected to take at most this percentage of the fastest one's time. 0 is no cap.
    pub max_slowdown_percent: u32,
    /// In a cluster, the node on which names and ids without a slash are read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<String>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            objective: Objective::Energy,
            pin: None,
            exclude: Vec::new(),
            deadline_ms: None,
            max_slowdown_percent: 1000,
            node: None,
        }
    }
}

impl Policy {
    /// Whether `name` stands for the fabric `id`.
    pub fn names(&self, name: &str, id: &str) -> bool {
        matches_on(self.node.as_deref(), name, id)
    }

    /// The same policy, with names that mean the same on `node`.
    #[must_use]
    pub fn read_on(&self, node: &str) -> Self {
        let absolute = |name: &String| absolute_name(self.node.as_deref().unwrap_or(node), name);
        let pin = self.pin.as_ref().map(absolute);
        let exclude = self.exclude.iter().map(absolute).collect();
        Self { pin, exclude, node: Some(node.into()), ..*self }
    }
}

/// What differs between the decisions of one job. Each decision records its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct RoutingContext {
    /// Takes the place of the policy's pin, as for one step of a schedule.
    #[serde(skip_serializing_if = "is_default")]
    pub pin: Option<String>,
    /// The fabric that a generation is running on.
    #[serde(skip_serializing_if = "is_default")]
    pub incumbent: Option<String>,
    /// Whether a fabric has just failed this job.
    #[serde(skip_serializing_if = "is_default")]
    pub after_failure: bool,
    /// How much of the deadline is gone.
    #[serde(skip_serializing_if = "is_default")]
    pub elapsed_us: u64,
    /// What decides whether the job tries a fabric other than the best. Without it, it never does.
    #[serde(skip_serializing_if = "is_default")]
    pub chance: Option<Chance>,
}

/// What decides whether a job tries a fabric other than the best, to learn what that costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Chance {
    /// A uniformly random 32-bit number. The low ones explore.
    pub draw: u32,
    /// The most that exploring may add to the job's energy.
    pub allowance_uj: u64,
}
