//! The RoPE settings, in the spellings of transformers 4 and 5.

use std::ops::RangeInclusive;

use joulemux_kernels::rope::{self, Blend, Scaling};
use joulemux_kernels::tables::{LN_2, ONE, log2};
use serde_json::value::RawValue;

use super::decimal::scaled;
use super::family::{Family, RopeUse};
use super::settings::Settings;
use crate::Error;
use crate::digests::LoaderVersion;

pub(super) const ONE_Q32: i128 = 1 << 32;
pub(super) const THETA_RANGE: RangeInclusive<i128> = ONE..=ONE << 40;
/// In Q32.
pub(super) const FACTOR_RANGE: RangeInclusive<i128> = ONE_Q32..=ONE_Q32 << 30;
/// The queries absorb its square, and a bias that has done so must still fit its integer.
pub(super) const AMPLITUDE_RANGE: RangeInclusive<i128> = ONE / 2..=2 * ONE;
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

/// The RoPE of one layer.
#[derive(Clone)]
pub(crate) struct Rope {
    /// See [`rope::steps`]. One for each pair that turns.
    pub(crate) steps: Vec<u32>,
    /// Those of a sequence that is longer than `short_context`. They differ only in LongRoPE.
    pub(crate) long_steps: Vec<u32>,
    pub(crate) short_context: u32,
    /// What the sines and cosines are multiplied by.
    pub(crate) amplitude_q60: i128,
}

impl Rope {
    pub(super) fn new(theta_q60: i128, channels: usize, scaling: Option<&Scaling>) -> Self {
        Self::with_steps(rope::steps(theta_q60, channels, scaling))
    }

    /// That of a layer without RoPE.
    pub(super) fn still(channels: usize) -> Self {
        Self::with_steps(vec![0; channels / 2])
    }

    fn with_steps(steps: Vec<u32>) -> Self {
        Self { long_steps: steps.clone(), steps, short_context: u32::MAX, amplitude_q60: ONE }
    }
}

/// `1 + mscale * ln(factor) / 10`, in Q60.
pub(super) fn yarn_amplitude(factor_q32: i128, mscale_q32: i128) -> i128 {
    let ln_factor_q60 = (log2(factor_q32 << 28) * LN_2) >> 60;
    ONE + ((mscale_q32 * ln_factor_q60) >> 32) / 10
}

/// The RoPE of the layers that see everything, and of those that slide.
pub(super) fn read(
    settings: &Settings<'_>,
    family: &Family,
    head_dim: usize,
    loader: LoaderVersion,
) -> Result<[Rope; 2], Error> {
    let is_current = loader == LoaderVersion::Current;
    let scaling = settings.object("rope_scaling")?;
    let parameters = settings.object("rope_parameters")?;
    if family.rope == RopeUse::ByLayerType {
        if parameters.keys().any(|key| !LAYER_TYPES.contains(&key)) {
            return Err(settings.unsupported("rope_parameters", "a set of parameters for each type of layer"));
        }
        let [full, sliding] = LAYER_TYPES.map(|kind| parameters.object(kind));
        // Transformers fills this in first, so that it hides the older spelling `type` in `rope_scaling`.
        let unscaled = if parameters.is_set(LAYER_TYPES[0]) { "{}" } else { r#"{"rope_type": "default"}"# };
        let full = full?.with_defaults(unscaled).overridden_by(scaling);
        let read = |own, theta_name| RopeSettings { own, top: settings, family, theta_name }.read(head_dim);
        return Ok([read(full, "rope_theta")?, read(sliding?, "rope_local_base_freq")?]);
    }
    let has_scaling = if is_current { scaling.keys().next().is_some() } else { settings.is_set("rope_scaling") };
    let (key, own) = if has_scaling { ("rope_scaling", scaling) } else { ("rope_parameters", parameters) };
    if is_current && own.keys().any(|name| own.value(name).is_object()) {
        return Err(settings.unsupported(key, "one set of parameters for all layers"));
    }
    let top = if is_current { settings.clone() } else { settings.clone().without(ORIGINAL_CONTEXT) };
    let rope = RopeSettings { own, top: &top, family, theta_name: "rope_theta" }.read(head_dim)?;
    Ok([rope.clone(), rope])
}

/// One set of RoPE parameters, and the model's settings, which fill its gaps.
struct RopeSettings<'a> {
    own: Settings<'a>,
    top: &'a Settings<'a>,
    family: &'a Family,
    /// What the model's settings call this set's theta.
    theta_name: &'static str,
}

impl RopeSettings<'_> {
    fn read(&self, head_dim: usize) -> Result<Rope, Error> {
        let channels = self.turned_channels(head_dim)?;
        let theta_q60 = match self.own.scaled("rope_theta", ONE, THETA_RANGE)? {
            Some(theta_q60) => theta_q60,
            None => self.top.scaled(self.theta_name, ONE, THETA_RANGE)?.unwrap_or(10_000 * ONE),
        };
        let type_name = if self.own.is_set("rope_type") { "rope_type" } else { "type" };
        let rope_type: Option<String> = self.own.get(type_name)?;
        let scaled_by = |scaling| Rope::new(theta_q60, channels, Some(&scaling));
        match (rope_type.as_deref(), self.family.rope) {
            (None | Some("default"), _) => Ok(Rope::new(theta_q60, channels, None)),
            (Some("longrope"), _) | (Some("su" | "yarn"), RopeUse::PartOfHead) => self.long_rope(theta_q60, channels),
            (Some(_), RopeUse::PartOfHead) => Err(self.own.unsupported(type_name, "default or longrope")),
            (Some("linear"), _) => {
                let factor_q32 = self.own.require_scaled("factor", ONE_Q32, FACTOR_RANGE)?;
                Ok(scaled_by(Scaling::Factors(vec![factor_q32 as u64; channels / 2])))
            }
            (Some("llama3"), _) => self.llama3().map(scaled_by),
            (Some("yarn"), _) => self.yarn(theta_q60, channels),
            (Some(_), _) => Err(self.own.unsupported(type_name, "default, linear, llama3, yarn or longrope")),
        }
    }

    fn turned_channels(&self, head_dim: usize) -> Result<usize, Error> {
        const SHARE: &str = "partial_rotary_factor";
        let settings = self.own.or(self.top, SHARE);
        if self.family.rope != RopeUse::PartOfHead {
            settings.scaled(SHARE, ONE, ONE..=ONE)?;
            return Ok(head_dim);
        }
        let channels = settings.scaled(SHARE, head_dim as i128, 2..=head_dim as i128)?;
        match channels.map_or(head_dim, |channels| channels as usize) {
            channels if channels.is_multiple_of(2) => Ok(channels),
            _ => Err(settings.unsupported(SHARE, "a share that is a whole number of pairs")),
        }
    }

    fn original_context(&self) -> Result<i128, Error> {
        // Transformers takes this one setting from the top level first, if all layers share their parameters.
        let is_shared = self.family.rope != RopeUse::ByLayerType;
        let settings = if is_shared { self.top.or(&self.own, ORIGINAL_CONTEXT) } else { &self.own };
        match settings.scaled(ORIGINAL_CONTEXT, 1, 1..=1 << 30)? {
            Some(context) => Ok(context),
            None => self.top.require_scaled("max_position_embeddings", 1, 1..=1 << 30),
        }
    }

    /// Without one, it is how far the context has been stretched.
    fn factor_q32(&self) -> Result<i128, Error> {
        if let Some(factor_q32) = self.own.scaled("factor", ONE_Q32, FACTOR_RANGE)? {
            return Ok(factor_q32);
        }
        let context_q32 = self.top.require_scaled("max_position_embeddings", ONE_Q32, FACTOR_RANGE)?;
        Ok(context_q32 / self.original_context()?)
    }

    fn llama3(&self) -> Result<Scaling, Error> {
        let at_least = |name: &str, least: i128| self.own.require_scaled(name, ONE_Q32, least..=ONE_Q32 << 30);
        let slow_turns_q32 = at_least("low_freq_factor", 0)?;
        Ok(Scaling::Llama3(Blend {
            factor_q32: at_least("factor", ONE_Q32)? as u64,
            slow_turns_q32: slow_turns_q32 as u64,
            fast_turns_q32: at_least("high_freq_factor", slow_turns_q32 + 1)? as u64,
            original_context: self.original_context()? as u32,
        }))
    }

    fn yarn(&self, theta_q60: i128, channels: usize) -> Result<Rope, Error> {
        // As in transformers, 0 is the same as not set.
        let optional = |name: &str, most: i128| {
            Ok::<_, Error>(self.own.scaled(name, ONE_Q32, 0..=most * ONE_Q32)?.filter(|&value| value > 0))
        };
        let factor_q32 = self.factor_q32()?;
        let slow_turns_q32 = optional("beta_slow", 1 << 30)?.unwrap_or(ONE_Q32);
        let fast_turns_q32 = optional("beta_fast", 1 << 30)?.unwrap_or(32 * ONE_Q32);
        if factor_q32 < ONE_Q32 {
            return Err(self.own.unsupported("factor", "1 or more"));
        }
        if fast_turns_q32 <= slow_turns_q32 {
            return Err(self.own.unsupported("beta_fast", "one above beta_slow"));
        }
        let blend = Blend {
            factor_q32: factor_q32 as u64,
            slow_turns_q32: slow_turns_q32 as u64,
            fast_turns_q32: fast_turns_q32 as u64,
            original_context: self.original_context()? as u32,
        };
        // Transformers does not look for this in the parameters of a type of layer.
        let truncates = self.family.rope == RopeUse::ByLayerType || self.own.get("truncate")?.unwrap_or(true);
        let usual_q60 = match (optional("mscale", 16)?, optional("mscale_all_dim", 16)?) {
            (Some(above), Some(below)) => (yarn_amplitude(factor_q32, above) << 60) / yarn_amplitude(factor_q32, below),
            _ => yarn_amplitude(factor_q32, ONE_Q32),
        };
        let rope = Rope::new(theta_q60, channels, Some(&Scaling::Yarn { blend, truncates }));
        Ok(Rope { amplitude_q60: self.amplitude_q60(usual_q60)?, ..rope })
    }

    fn long_rope(&self, theta_q60: i128, channels: usize) -> Result<Rope, Error> {
        let steps = |name| {
            let factors = Scaling::Factors(self.pair_factors_q32(name, channels)?);
            Ok::<_, Error>(rope::steps(theta_q60, channels, Some(&factors)))
        };
        let original_context = self.original_context()?;
        let log2_factor = log2(self.factor_q32()?.max(ONE_Q32) << 28);
        let square_q60 = ONE + (log2_factor << 60) / log2(original_context.max(2) * ONE);
        Ok(Rope {
            steps: steps("short_factor")?,
            long_steps: steps("long_factor")?,
            short_context: original_context as u32,
            amplitude_q60: self.amplitude_q60((square_q60 << 60).isqrt())?,
        })
    }

    fn pair_factors_q32(&self, name: &str, channels: usize) -> Result<Vec<u64>, Error> {
        let factors: Vec<&RawValue> = self.own.require(name)?;
        if factors.len() != channels / 2 {
            return Err(self.own.unsupported(name, &format!("a list of {} factors", channels / 2)));
        }
        let factor_q32 = |factor| scaled(&self.own.name(name), factor, ONE_Q32, ONE_Q32 / 2..=ONE_Q32 << 30);
        factors.into_iter().map(|factor| Ok(factor_q32(factor)? as u64)).collect()
    }

    fn amplitude_q60(&self, usual_q60: i128) -> Result<i128, Error> {
        match self.own.scaled("attention_factor", ONE, AMPLITUDE_RANGE)? {
            Some(amplitude_q60) => Ok(amplitude_q60),
            None if AMPLITUDE_RANGE.contains(&usual_q60) => Ok(usual_q60),
            None => Err(self.own.unsupported("factor", "one whose attention factor is from 0.5 to 2")),
        }
    }
}
