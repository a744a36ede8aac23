//! What one way to run a job is expected to cost.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Method;
use crate::energy::capped_sum;

/// What a job is expected to cost on one fabric at one thread count.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Prediction {
    /// Energy above idle, host and device together, with whatever has to be moved there first.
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
    /// How many timed runs its largest part rests on. It is 0 if that time is fitted, or in doubt.
    pub samples: u32,
    /// The half-width of a 90% interval around `duration_us`, as a percentage of it.
    pub time_error_percent: u32,
    /// Whether the power was measured, but not on this fabric at this thread count.
    #[serde(default, skip_serializing_if = "is_default")]
    pub borrowed_power: bool,
    /// The part of `energy_uj` that loads a model.
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_uj: u64,
    /// The part of `load_uj` that is not held against this job, because earlier jobs would have saved that much here.
    #[serde(default, skip_serializing_if = "is_default")]
    pub credit_uj: u64,
    /// Where a generation would go on after its prefill, if not as it began.
    #[serde(default, skip_serializing_if = "is_default")]
    pub then: Option<Onward>,
}

/// Where a generation's decode steps are expected to run. The decision after the prefill settles it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Onward {
    /// The fabric's id.
    pub fabric: String,
    /// The host threads that it would be given.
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
}
