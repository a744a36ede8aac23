//! Models made from a seed, for conformance cases, calibration and benchmarks without a download.

use std::io;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use serde::Deserialize;

use super::{
    Attention, Gate, HeadStage, Layer, Linear, LongRope, Norm, Plan, Planes, Scale, Shape, WeightFormat, WeightSource,
    Weights,
};
use crate::Refusal;
use crate::random::random64;
use crate::rope;
use crate::tables::ONE;

/// Which [`HeadStage`] the layers of a seeded model have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each is named after its stage")]
pub enum SeededHeads {
    #[default]
    Plain,
    Biases,
    Norms,
}

/// What the layers of a seeded model have. The default is Llama's, in int8.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SeededLayers {
    /// What happens to the heads before RoPE.
    pub heads: SeededHeads,
    /// The matrices take these in turn. With several, queries, keys and values are a matrix each.
    pub formats: Vec<WeightFormat>,
    /// The feed-forward block's function.
    pub gate: Gate,
    /// Whether each block has a norm after it.
    pub output_norms: bool,
    /// Gives every other layer, from the first, this window and a RoPE of its own.
    pub window: Option<u32>,
    /// Gives every layer a [`LongRope`] beyond this many positions.
    pub short_context: Option<u32>,
}

/// A model with random weights, which are made when they are read and take no memory until then.
///
/// With `spread_bits` of 0 the activations have the sizes that a trained model's have. Otherwise
/// each matrix and row is scaled by a random power of two within that many bits (at most 100),
/// which reaches the saturations and clamped shifts that trained models seldom do.
pub fn seeded_plan(shape: Shape, seed: u64, spread_bits: u32, tied_head: bool) -> Result<Plan, Refusal> {
    seeded_plan_with(&SeededLayers::default(), shape, seed, spread_bits, tied_head)
}

/// As [`seeded_plan`], with other layers.
pub fn seeded_plan_with(
    kind: &SeededLayers,
    shape: Shape,
    seed: u64,
    spread_bits: u32,
    tied_head: bool,
) -> Result<Plan, Refusal> {
    shape.check()?;
    let mut generator = WeightGenerator { kind, seed, position: 0, matrices: 0, spread_bits };
    let embedding = generator.linear(shape.vocabulary, shape.hidden);
    let layers = (0..shape.layers).map(|index| generator.layer(&shape, index)).collect();
    let final_norm = generator.norm(shape.hidden);
    let head = if tied_head { None } else { Some(generator.linear(shape.vocabulary, shape.hidden)) };
    Plan::new(shape, Weights { embedding, layers, final_norm, head, gate: kind.gate })
}

/// Receipts name synthetic models by their seed, so the order of the default layers' draws must stay as it is.
struct WeightGenerator<'a> {
    kind: &'a SeededLayers,
    seed: u64,
    position: u64,
    matrices: usize,
    spread_bits: u32,
}

impl WeightGenerator<'_> {
    fn layer(&mut self, shape: &Shape, index: usize) -> Layer {
        let Shape { hidden, intermediate, .. } = *shape;
        let qkv_parts = match self.kind.formats.len() {
            0 | 1 => vec![shape.qkv_width()],
            _ => vec![shape.query_width(), shape.kv_width(), shape.kv_width()],
        };
        Layer {
            attention_norm: self.norm(hidden),
            qkv: qkv_parts.into_iter().map(|outputs| self.linear(outputs, hidden)).collect(),
            attention: self.attention(shape, index),
            output: self.linear(hidden, shape.query_width()),
            output_norm: self.output_norm(hidden),
            feed_forward_norm: self.norm(hidden),
            gate_up: self.linear(2 * intermediate, hidden),
            down: self.linear(hidden, intermediate),
            down_norm: self.output_norm(hidden),
        }
    }

    fn attention(&mut self, shape: &Shape, layer: usize) -> Attention {
        let kind = self.kind;
        let mut head_norm = || self.bounded_norm(shape.head_dim, Norm::MAX_HEAD_EXPONENT);
        let head_stage = match kind.heads {
            SeededHeads::Plain => HeadStage::Plain,
            SeededHeads::Norms => HeadStage::Norms { query: head_norm(), key: head_norm() },
            SeededHeads::Biases => HeadStage::Biases(self.biases(shape.qkv_width())),
        };
        let (theta, window) = match kind.window {
            Some(window) if layer.is_multiple_of(2) => (100, window),
            _ => (10_000, shape.context as u32),
        };
        let steps = |theta: i128| rope::steps(theta * ONE, shape.head_dim, None);
        let long_rope = kind.short_context.map(|short_context| LongRope { steps: steps(30 * theta), short_context });
        Attention { head_stage, rope_steps: steps(theta), long_rope, window }
    }

    fn output_norm(&mut self, width: usize) -> Option<Norm> {
        self.kind.output_norms.then(|| self.bounded_norm(width, Norm::MAX_OUTPUT_EXPONENT))
    }

    fn bounded_norm(&mut self, width: usize, max_exponent: i32) -> Norm {
        let norm = self.norm(width);
        Norm { exponent: norm.exponent.min(max_exponent), ..norm }
    }

    fn next(&mut self) -> u64 {
        self.position += 1;
        random64(self.seed, self.position)
    }

    fn jitter(&mut self) -> i32 {
        (self.next() % u64::from(2 * self.spread_bits + 1)) as i32 - self.spread_bits as i32
    }

    fn linear(&mut self, outputs: usize, inputs: usize) -> Linear {
        let formats = &self.kind.formats;
        let format = formats.get(self.matrices % formats.len().max(1)).copied().unwrap_or_default();
        self.matrices += 1;
        // These shifts take inputs of unit variance to outputs of about unit variance.
        let weight_bits = match format {
            WeightFormat::Int8 => 40,
            WeightFormat::Q4 | WeightFormat::Q4Offset | WeightFormat::Q5Offset => 16,
            _ => 17,
        };
        let shift = weight_bits + inputs.ilog2() as i32 / 2 + self.jitter();
        let mut scale = || {
            let multiplier = (self.next() >> 34) as i32 | (1 << 30);
            Scale {
                multiplier: if format == WeightFormat::Int8 { multiplier } else { 1 },
                shift: shift + self.jitter() / 2,
            }
        };
        let scales = (0..outputs).map(|_| scale()).collect();
        Linear { inputs, format, scales, source: Arc::new(SeededRows { seed: self.next(), format, inputs }) }
    }

    fn biases(&mut self, count: usize) -> Vec<i32> {
        (0..count).map(|_| self.next() as i32 >> (15 + self.jitter()).clamp(0, 31)).collect()
    }

    fn norm(&mut self, width: usize) -> Norm {
        Norm {
            gain: (0..width).map(|_| (self.next() >> 42) as i32 | (1 << 22)).collect(),
            exponent: width.ilog2() as i32 / 2 - 23 + self.jitter() / 2,
            epsilon: ((width as u64) << 48) / 100_000,
        }
    }
}

struct SeededRows {
    seed: u64,
    format: WeightFormat,
    inputs: usize,
}

impl WeightSource for SeededRows {
    fn read(&self, offset: usize, words: &mut [u32]) -> io::Result<()> {
        for (pair, position) in words.as_chunks_mut::<2>().0.iter_mut().zip(offset as u64 / 2..) {
            *pair = bytemuck::cast(random64(self.seed, position));
        }
        if self.format == WeightFormat::Int8 {
            for value in cast_slice_mut::<_, i8>(words) {
                *value = (*value).max(-127);
            }
            return Ok(());
        }
        for row in words.chunks_exact_mut(self.format.row_words(self.inputs)) {
            let Planes { low, high, .. } = self.format.planes(row, self.inputs);
            let code_words = low.len() + high.len();
            for scale_or_offset in cast_slice_mut::<_, i16>(&mut row[code_words..]) {
                *scale_or_offset >>= 15 - self.format.scale_bits();
            }
        }
        Ok(())
    }
}
