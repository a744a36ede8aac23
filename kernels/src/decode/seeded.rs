//! Models made from a seed, for conformance cases, calibration and benchmarks without a download.

use std::io;
use std::sync::Arc;

use serde::Deserialize;

use super::{HeadStage, Layer, Linear, Norm, Plan, Scale, Shape, WeightSource, Weights};
use crate::Refusal;
use crate::random::random64;
use crate::tables::{ONE, rope_steps};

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

/// A model with random weights, which are made when they are read and take no memory until then.
///
/// With `spread_bits` of 0 the activations have the sizes that a trained model's have. Otherwise
/// each matrix and row is scaled by a random power of two within that many bits (at most 100),
/// which reaches the saturations and clamped shifts that trained models seldom do.
pub fn seeded_plan(shape: Shape, seed: u64, spread_bits: u32, tied_head: bool) -> Result<Plan, Refusal> {
    seeded_plan_with(SeededHeads::Plain, shape, seed, spread_bits, tied_head)
}

/// As [`seeded_plan`], with a stage for its heads.
pub fn seeded_plan_with(
    heads: SeededHeads,
    shape: Shape,
    seed: u64,
    spread_bits: u32,
    tied_head: bool,
) -> Result<Plan, Refusal> {
    shape.check()?;
    let mut generator = WeightGenerator { seed, position: 0, spread_bits };
    let Shape { hidden, intermediate, vocabulary, .. } = shape;
    let embedding = generator.linear(vocabulary, hidden);
    let layers = (0..shape.layers)
        .map(|_| Layer {
            attention_norm: generator.norm(hidden),
            qkv: generator.linear(shape.qkv_width(), hidden),
            head_stage: match heads {
                SeededHeads::Plain => HeadStage::Plain,
                SeededHeads::Biases => HeadStage::Biases(generator.biases(shape.qkv_width())),
                SeededHeads::Norms => {
                    HeadStage::Norms { query: generator.norm(shape.head_dim), key: generator.norm(shape.head_dim) }
                }
            },
            output: generator.linear(hidden, shape.query_width()),
            feed_forward_norm: generator.norm(hidden),
            gate_up: generator.linear(2 * intermediate, hidden),
            down: generator.linear(hidden, intermediate),
        })
        .collect();
    let final_norm = generator.norm(hidden);
    let head = if tied_head { None } else { Some(generator.linear(vocabulary, hidden)) };
    let rope_steps = rope_steps(10_000 * ONE, shape.head_dim, None);
    Plan::new(shape, Weights { embedding, layers, final_norm, head, rope_steps })
}

struct WeightGenerator {
    seed: u64,
    position: u64,
    spread_bits: u32,
}

impl WeightGenerator {
    fn next(&mut self) -> u64 {
        self.position += 1;
        random64(self.seed, self.position)
    }

    fn jitter(&mut self) -> i32 {
        (self.next() % u64::from(2 * self.spread_bits + 1)) as i32 - self.spread_bits as i32
    }

    fn linear(&mut self, outputs: usize, inputs: usize) -> Linear {
        // This shift takes inputs of unit variance to outputs of about unit variance.
        let shift = 40 + inputs.ilog2() as i32 / 2 + self.jitter();
        let scales = (0..outputs)
            .map(|_| Scale { multiplier: (self.next() >> 34) as i32 | (1 << 30), shift: shift + self.jitter() / 2 })
            .collect();
        Linear { inputs, scales, source: Arc::new(SeededValues { seed: self.next() }) }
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

struct SeededValues {
    seed: u64,
}

impl WeightSource for SeededValues {
    fn read(&self, offset: usize, values: &mut [i8]) -> io::Result<()> {
        // Rows are multiples of 64 values, and only whole rows are read.
        for (word, position) in values.as_chunks_mut::<8>().0.iter_mut().zip(offset as u64 / 8..) {
            *word = bytemuck::cast(random64(self.seed, position).to_le_bytes());
        }
        for value in values.iter_mut() {
            *value = (*value).max(-127);
        }
        Ok(())
    }
}
