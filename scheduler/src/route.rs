//! The routing rule.

use serde::{Deserialize, Serialize};

use crate::Method;

/// Names the rule below in receipts. A change of any decision is a new version.
pub const RULE_VERSION: u32 = 1;

/// The definition can be pinned, but is never chosen.
const REFERENCE: &str = "reference";
/// `max_slowdown` allows this much on top, so that it never decides between quick jobs.
const SLOWDOWN_GRACE_US: u128 = 50_000;
/// A generation moves only for this much gain, or it would flap between close fabrics.
const MOVE_MARGIN_PERCENT: u128 = 10;

/// What the router minimises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Policy {
    /// What to minimise.
    pub objective: Objective,
    /// Only this fabric, or only fabrics of this kind.
    pub pin: Option<String>,
    /// None of these fabrics or kinds.
    pub exclude: Vec<String>,
    /// Only fabrics expected to finish in this time.
    pub deadline_ms: Option<u32>,
    /// Only fabrics expected to take at most this share of the fastest one's time. 0 is no cap.
    pub max_slowdown_percent: u32,
    /// The fabric that a generation is running on.
    pub incumbent: Option<String>,
    /// Whether a fabric has just failed this job.
    pub after_failure: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            objective: Objective::Energy,
            pin: None,
            exclude: Vec::new(),
            deadline_ms: None,
            max_slowdown_percent: 1000,
            incumbent: None,
            after_failure: false,
        }
    }
}

/// What a job is expected to cost on one fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Prediction {
    /// Above idle, host and device together, with whatever has to be moved there first.
    pub energy_uj: u64,
    /// The uncertainty of the power behind `energy_uj`.
    pub uncertainty_uj: u64,
    /// Where that power comes from.
    pub method: Method,
    /// Time on the fabric.
    pub duration_us: u64,
    /// Work that is ahead of the job there.
    pub queue_us: u64,
}

impl Prediction {
    fn finish_us(&self) -> u128 {
        u128::from(self.duration_us) + u128::from(self.queue_us)
    }

    fn score(&self, objective: Objective) -> u128 {
        match objective {
            Objective::Energy => self.energy_uj.into(),
            Objective::Latency => self.finish_us(),
            Objective::Edp => self.finish_us().saturating_mul(self.energy_uj.into()),
        }
    }
}

/// A fabric that was considered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Candidate {
    /// The fabric's id.
    pub fabric: String,
    /// Its cost, if it could run the job.
    #[serde(flatten)]
    pub prediction: Option<Prediction>,
    /// Why it was ruled out, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub excluded: Option<String>,
}

impl Candidate {
    /// A fabric that can run the job.
    pub fn priced(fabric: &str, prediction: Prediction) -> Self {
        Self { fabric: fabric.into(), prediction: Some(prediction), excluded: None }
    }

    /// A fabric that cannot.
    pub fn unusable(fabric: &str, reason: String) -> Self {
        Self { fabric: fabric.into(), prediction: None, excluded: Some(reason) }
    }

    fn in_the_running(&self) -> Option<Prediction> {
        self.prediction.filter(|_| self.excluded.is_none())
    }
}

/// Why the winner won.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// No usable fabric does better on the objective.
    Cheapest,
    /// One does better, but the policy ruled it out.
    Constrained,
    /// The job named it.
    Pinned,
    /// It is the best of those left after a failure.
    Failover,
}

/// Where a job goes, and what was considered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Decision {
    /// The winner.
    pub fabric: String,
    /// What was minimised.
    pub objective: Objective,
    /// Why it won.
    pub reason: Reason,
    /// Every fabric, in the order that breaks ties.
    pub candidates: Vec<Candidate>,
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

/// Whether `name`, a fabric's id or a kind, stands for the fabric `id`.
pub fn names(name: &str, id: &str) -> bool {
    name == id || name == kind_of(id)
}

fn kind_of(id: &str) -> &str {
    id.split_once(':').map_or(id, |(kind, _)| kind)
}

/// Picks the candidate that does best on the objective among those that the policy allows.
pub fn route(mut candidates: Vec<Candidate>, policy: &Policy) -> Result<Decision, RouteError> {
    rule_out(&mut candidates, |id, _| match &policy.pin {
        Some(pin) => (!names(pin, id)).then(|| format!("the job is pinned to {pin}")),
        None => (id == REFERENCE).then(|| "the reference runs only when pinned".into()),
    });
    let unconstrained = best(&candidates, |_, prediction| prediction.score(policy.objective));
    rule_out(&mut candidates, |id, _| {
        policy.exclude.iter().any(|name| names(name, id)).then(|| "the job excludes it".into())
    });

    let (quickest, quickest_us) =
        best(&candidates, |_, prediction| prediction.finish_us()).ok_or_else(|| unavailable(&candidates, policy))?;
    if let Some(deadline_ms) = policy.deadline_ms {
        let deadline_us = u128::from(deadline_ms) * 1000;
        if quickest_us > deadline_us {
            let fabric = candidates[quickest].fabric.clone();
            return Err(RouteError::Deadline { deadline_ms, fabric, expected_ms: quickest_us.div_ceil(1000) });
        }
        rule_out(&mut candidates, |_, prediction| {
            (prediction.finish_us() > deadline_us).then(|| "it would miss deadline_ms".into())
        });
    }
    if policy.max_slowdown_percent != 0 {
        let limit_us = quickest_us * u128::from(policy.max_slowdown_percent.max(100)) / 100 + SLOWDOWN_GRACE_US;
        rule_out(&mut candidates, |_, prediction| {
            (prediction.finish_us() > limit_us).then(|| "it is slower than max_slowdown allows".into())
        });
    }

    let with_margin = |id: &str, prediction: Prediction| {
        let stays = policy.incumbent.as_deref() == Some(id);
        prediction.score(policy.objective).saturating_mul(if stays { 100 - MOVE_MARGIN_PERCENT } else { 100 })
    };
    let (winner, _) = best(&candidates, with_margin).expect("the quickest fabric is never ruled out");
    let reason = match unconstrained {
        _ if policy.after_failure => Reason::Failover,
        _ if policy.pin.is_some() => Reason::Pinned,
        Some((index, _)) if index != winner => Reason::Constrained,
        _ => Reason::Cheapest,
    };
    Ok(Decision { fabric: candidates[winner].fabric.clone(), objective: policy.objective, reason, candidates })
}

fn rule_out(candidates: &mut [Candidate], reason: impl Fn(&str, Prediction) -> Option<String>) {
    for candidate in candidates {
        if let Some(prediction) = candidate.in_the_running() {
            candidate.excluded = reason(&candidate.fabric, prediction);
        }
    }
}

/// The index and score of the first candidate in the running with the least score.
fn best(candidates: &[Candidate], score: impl Fn(&str, Prediction) -> u128) -> Option<(usize, u128)> {
    let scored =
        |(index, candidate): (usize, &Candidate)| Some((index, score(&candidate.fabric, candidate.in_the_running()?)));
    candidates.iter().enumerate().filter_map(scored).min_by_key(|&(_, score)| score)
}

fn unavailable(candidates: &[Candidate], policy: &Policy) -> RouteError {
    let reasons = |wanted: &dyn Fn(&str) -> bool| {
        let describe = |candidate: &Candidate| Some(format!("{}: {}", candidate.fabric, candidate.excluded.as_ref()?));
        candidates
            .iter()
            .filter(|candidate| wanted(&candidate.fabric))
            .filter_map(describe)
            .collect::<Vec<_>>()
            .join("; ")
    };
    RouteError::Unavailable(match &policy.pin {
        None => format!("no fabric can run the job ({})", reasons(&|id| id != REFERENCE)),
        // A kind without devices is listed under the kind's own name, with the reason.
        Some(pin) => match reasons(&|id| names(pin, id) || id == kind_of(pin)) {
            none if none.is_empty() => {
                let ids: Vec<&str> = candidates.iter().map(|candidate| &*candidate.fabric).collect();
                format!("there is no fabric `{pin}`; the fabrics are {}", ids.join(", "))
            }
            reasons => format!("the pinned fabric `{pin}` cannot run the job ({reasons})"),
        },
    })
}
