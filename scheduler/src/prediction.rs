//! One way to run a job, and how ways are compared.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::energy::capped_sum;
use crate::{Method, Objective};

/// Fewer threads, or a move in mid-generation, must gain this much. Less could be noise, and the
/// choice would flap.
pub(crate) const MARGIN_PERCENT: u128 = 10;

/// What a job is expected to cost on one fabric at one thread count.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Prediction {
    /// Above idle, host and device together, with whatever has to be moved there first.
    pub energy_uj: u64,
    /// The half-width of a 90% interval around `energy_uj`, from the errors of both time and power.
    pub uncertainty_uj: u64,
    /// Where the power comes from.
    pub method: Method,
    /// Time on the fabric.
    pub duration_us: u64,
    /// Work that is ahead of the job there.
    pub queue_us: u64,
    /// The host threads that do the work, or drive the GPU.
    pub threads: u32,
    /// The runs that vouch for the time of its largest part: none if that is fitted, or in doubt.
    pub samples: u32,
    /// The half-width of a 90% interval around the time.
    pub time_error_percent: u32,
    /// Whether the power was measured, but not on this fabric at this thread count.
    #[serde(default, skip_serializing_if = "is_default")]
    pub borrowed_power: bool,
    /// The part of `energy_uj` that loads a model.
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_uj: u64,
    /// The part of `load_uj` that is not held against this job. See [`LoadCredit`](crate::LoadCredit).
    #[serde(default, skip_serializing_if = "is_default")]
    pub credit_uj: u64,
    /// Where a generation would go on after its prefill, if not as it began.
    #[serde(default, skip_serializing_if = "is_default")]
    pub then: Option<Onward>,
}

/// Where a generation's decode steps are expected to run. The decision after the prefill settles it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[expect(missing_docs, reason = "described above")]
pub struct Onward {
    pub fabric: String,
    pub threads: u32,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Prediction {
    /// One thread, no queue, no samples and no error.
    pub fn new(energy_uj: u64, duration_us: u64, method: Method) -> Self {
        Self {
            energy_uj,
            uncertainty_uj: 0,
            method,
            duration_us,
            queue_us: 0,
            threads: 1,
            samples: 0,
            time_error_percent: 0,
            borrowed_power: false,
            load_uj: 0,
            credit_uj: 0,
            then: None,
        }
    }

    /// This work and then `other`, under this one's thread count.
    pub(crate) fn plus(self, other: &Self) -> Self {
        let error_uj = |part: &Self| part.energy_uj as f64 * f64::from(part.time_error_percent);
        let energy_uj = capped_sum(self.energy_uj, other.energy_uj);
        Self {
            energy_uj,
            uncertainty_uj: capped_sum(self.uncertainty_uj, other.uncertainty_uj),
            method: self.method.max(other.method),
            duration_us: capped_sum(self.duration_us, other.duration_us),
            queue_us: self.queue_us.max(other.queue_us),
            samples: if other.energy_uj > self.energy_uj { other.samples } else { self.samples },
            time_error_percent: ((error_uj(&self) + error_uj(other)) / energy_uj.max(1) as f64 + 0.5) as u32,
            borrowed_power: self.borrowed_power || other.borrowed_power,
            load_uj: capped_sum(self.load_uj, other.load_uj),
            credit_uj: capped_sum(self.credit_uj, other.credit_uj),
            ..self
        }
    }

    pub(crate) fn finish_us(&self) -> u128 {
        u128::from(self.duration_us) + u128::from(self.queue_us)
    }

    /// What the objective makes of this job alone.
    pub(crate) fn own_score(&self, objective: Objective) -> u128 {
        self.score_of(self.energy_uj, objective)
    }

    /// What the router minimises.
    pub(crate) fn score(&self, objective: Objective) -> u128 {
        self.score_of(self.energy_uj.saturating_sub(self.credit_uj.min(self.load_uj)), objective)
    }

    fn score_of(&self, energy_uj: u64, objective: Objective) -> u128 {
        match objective {
            Objective::Energy => energy_uj.into(),
            Objective::Latency => self.finish_us(),
            Objective::Edp => self.finish_us().saturating_mul(energy_uj.into()),
        }
    }

    pub(crate) fn clearly_beats(&self, other: &Self, objective: Objective) -> bool {
        let (own, others) = (self.score(objective), other.score(objective));
        own < others && own.saturating_mul(100) <= others.saturating_mul(100 - MARGIN_PERCENT)
    }

    fn can_prove_a_saving(&self) -> bool {
        self.method != Method::Estimated && !self.borrowed_power
    }
}

/// The index of the best of one fabric's ways that are `allowed`. The most threads win, unless fewer
/// are clearly better, and either no slower or shown to be better by a counter.
pub(crate) fn best_way(
    ways: &[Prediction],
    objective: Objective,
    allowed: impl Fn(&Prediction) -> bool,
) -> Option<usize> {
    if let [only] = ways {
        return allowed(only).then_some(0);
    }
    let allowed = || ways.iter().enumerate().filter(|(_, way)| allowed(way));
    let (index, usual) = allowed().min_by_key(|(_, way)| (u32::MAX - way.threads, way.score(objective)))?;
    let is_proven = |way: &Prediction| {
        way.duration_us <= usual.duration_us || (way.can_prove_a_saving() && usual.can_prove_a_saving())
    };
    let better = allowed().filter(|(_, way)| way.clearly_beats(usual, objective) && is_proven(way));
    Some(better.min_by_key(|(_, way)| way.score(objective)).map_or(index, |(index, _)| index))
}
