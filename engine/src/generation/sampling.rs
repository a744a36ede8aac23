//! The sampling fields of a job, and what stands in for those that it leaves out.

use joulemux_kernels::Sampler;
use joulemux_model::SamplingDefaults;

use crate::JobError;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SamplingOptions {
    pub(crate) temperature: Option<f64>,
    pub(crate) top_k: Option<u32>,
    pub(crate) top_p: Option<f64>,
    pub(crate) seed: u64,
    /// Whether an absent field takes the model's value, or else OpenAI's. Otherwise a job is greedy.
    pub(crate) model_defaults: bool,
}

impl SamplingOptions {
    pub(crate) fn sampler(self, defaults: &SamplingDefaults) -> Result<Sampler, JobError> {
        let Self { temperature, top_k, top_p, seed, .. } = self.filled(defaults);
        Ok(Sampler::new(temperature.unwrap_or(0.0), top_k.unwrap_or(0), top_p.unwrap_or(1.0), seed)?)
    }

    /// The same sampling, with no need of the model's defaults any more.
    pub(crate) fn filled(self, defaults: &SamplingDefaults) -> Self {
        if !self.model_defaults {
            return self;
        }
        Self {
            temperature: self.temperature.or(defaults.temperature).or(Some(1.0)),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            seed: self.seed,
            model_defaults: false,
        }
    }

    /// Names the defaults that the job asks for, and that the sampler lacks.
    pub(super) fn warning(self, defaults: &SamplingDefaults) -> Option<String> {
        let is_due = self.model_defaults && !defaults.unapplied.is_empty();
        is_due.then(|| format!("these defaults of the model are not applied: {}", defaults.unapplied.join(", ")))
    }
}
