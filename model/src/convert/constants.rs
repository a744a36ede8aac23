//! The parts of a plan that are too small to be cached: norms, biases, RoPE's steps and windows.

use joulemux_kernels::decode::{Attention, Layer, Linear, LongRope, Norm, Shape};
use joulemux_kernels::tables::ONE;

use super::layout::LayerTensor;
use super::source::Source;
use super::{heads, quantize};
use crate::Error;
use crate::config::ModelConfig;

/// All of a layer but its matrices.
pub(super) struct LayerConstants {
    attention_norm: Norm,
    attention: Attention,
    output_norm: Option<Norm>,
    feed_forward_norm: Norm,
    down_norm: Option<Norm>,
}

impl LayerConstants {
    pub(super) fn read(source: &Source<'_>, layer: usize) -> Result<Self, Error> {
        let config = source.config;
        let norm = |tensor| Ok::<_, Error>(quantize::norm(&source.gain(layer, tensor)?, config.norm_epsilon));
        let norm_after = |tensor| config.family.has_output_norms.then(|| norm(tensor)).transpose();
        let rope_steps = source.rope_steps(layer, false)?;
        let short_context = config.layers[layer].rope.short_context;
        let long_rope = LongRope { steps: source.rope_steps(layer, true)?, short_context };
        let is_ever_long = (short_context as usize) < config.shape.context && long_rope.steps != rope_steps;
        Ok(Self {
            attention_norm: norm(LayerTensor::AttentionNorm)?,
            attention: Attention {
                head_stage: heads::stage(source, layer)?,
                rope_steps,
                long_rope: is_ever_long.then_some(long_rope),
                window: config.layers[layer].window as u32,
            },
            output_norm: norm_after(LayerTensor::OutputNorm)?,
            feed_forward_norm: norm(LayerTensor::FeedForwardNorm)?,
            down_norm: norm_after(LayerTensor::DownNorm)?,
        })
    }

    /// `next` gives the layer's matrices in the order of their specs.
    pub(super) fn into_layer(self, shape: &Shape, mut next: impl FnMut() -> Linear) -> Layer {
        let Self { attention_norm, attention, output_norm, feed_forward_norm, down_norm } = self;
        let mut qkv = Vec::new();
        while qkv.iter().map(Linear::outputs).sum::<usize>() < shape.qkv_width() {
            qkv.push(next());
        }
        let [output, gate_up, down] = [next(), next(), next()];
        Layer { attention_norm, qkv, attention, output, output_norm, feed_forward_norm, gate_up, down, down_norm }
    }
}

/// What the scales of the embedding and of the head absorb, in Q60. They may be one matrix, so the head has it too.
pub(super) fn embedding_factor(config: &ModelConfig) -> i128 {
    if config.family.scales_embedding { ((config.shape.hidden as i128) << 100).isqrt() << 10 } else { ONE }
}

/// Its gain takes the [`embedding_factor`] out of the logits again.
pub(super) fn final_norm(source: &Source<'_>) -> Result<Norm, Error> {
    let factor_q60 = embedding_factor(source.config);
    let divide = |gain: i64| ((i128::from(gain) << 60) / factor_q60) as i64;
    let gain: Vec<i64> = source.final_gain()?.into_iter().map(divide).collect();
    Ok(quantize::norm(&gain, source.config.norm_epsilon))
}
