//! Converted weights. The int8 values stay in their source until a fabric packs its own copy.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::HeadStage;

/// Supplies the int8 values of one matrix, row-major.
pub trait WeightSource: Send + Sync {
    /// Fills `values`, starting `offset` values into the matrix.
    fn read(&self, offset: usize, values: &mut [i8]) -> io::Result<()>;
}

/// A row stands for its int8 values times `multiplier / 2^shift`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Scale {
    /// Not negative.
    pub multiplier: i32,
    /// In `-256..=256`.
    pub shift: i32,
}

/// A matrix of rotated int8 rows, one per output.
#[derive(Clone)]
pub struct Linear {
    /// The length of a row.
    pub inputs: usize,
    /// One per row.
    pub scales: Vec<Scale>,
    /// The rows' values; see [`Linear::read_rows`].
    pub source: Arc<dyn WeightSource>,
}

impl Linear {
    /// The number of rows.
    pub fn outputs(&self) -> usize {
        self.scales.len()
    }

    /// Whole rows, row-major. No value is -128, which the accumulator bound relies on.
    pub fn read_rows(&self, rows: Range<usize>) -> io::Result<Vec<i8>> {
        assert!(rows.end <= self.outputs());
        let mut values = vec![0; rows.len() * self.inputs];
        self.source.read(rows.start * self.inputs, &mut values)?;
        if values.contains(&i8::MIN) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a converted weight is -128"));
        }
        Ok(values)
    }
}

/// The constants of one RMSNorm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Norm {
    /// The gain times the square root of the width, at most 2^23 in magnitude.
    pub gain: Vec<i32>,
    /// The output stands for its integers times `2^exponent`. In `-256..=256`.
    pub exponent: i32,
    /// Epsilon times the width, in Q48. From 2^32 to 2^52.
    pub epsilon: u64,
}

impl Norm {
    pub(super) fn fits(&self, width: usize) -> bool {
        self.gain.len() == width
            && self.gain.iter().all(|gain| gain.unsigned_abs() <= 1 << 23)
            && self.exponent.unsigned_abs() <= 256
            && (1 << 32..=1 << 52).contains(&self.epsilon)
    }
}

/// The weights of one transformer block.
#[derive(Clone)]
pub struct Layer {
    /// Before attention.
    pub attention_norm: Norm,
    /// Query rows, then key rows, then value rows. The query scales include `log2(e) / sqrt(head_dim)`,
    /// unless a norm follows.
    pub qkv: Linear,
    /// Between that projection and RoPE.
    pub head_stage: HeadStage,
    /// Attention's output projection.
    pub output: Linear,
    /// Before the feed-forward block.
    pub feed_forward_norm: Norm,
    /// Row 2i is gate i, scaled by `log2(e)`. Row 2i + 1 is up i, scaled by `ln 2`.
    pub gate_up: Linear,
    /// The feed-forward block's output projection.
    pub down: Linear,
}

/// The weights of a whole model.
#[derive(Clone)]
pub struct Weights {
    /// One row per token id.
    pub embedding: Linear,
    /// The blocks, in order.
    pub layers: Vec<Layer>,
    /// Before the head.
    pub final_norm: Norm,
    /// `None` when the head is tied to the embedding.
    pub head: Option<Linear>,
    /// See [`crate::tables::rope_steps`].
    pub rope_steps: Vec<u32>,
}
