//! Converted weights. Their rows stay in their source until a fabric packs its own copy.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{HeadStage, SPARE_POSITIONS, WeightFormat};
use crate::tables::{Table, tables};

/// Supplies the rows of one matrix, one after another, in its [`WeightFormat`].
pub trait WeightSource: Send + Sync {
    /// Fills `words` with whole rows, starting `offset` words into the matrix.
    fn read(&self, offset: usize, words: &mut [u32]) -> io::Result<()>;
}

/// A row stands for its integer weights times `multiplier / 2^shift`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Scale {
    /// Not negative. In a grouped format it is 1.
    pub multiplier: i32,
    /// In `-256..=256`.
    pub shift: i32,
}

/// A matrix with a row for each output.
#[derive(Clone)]
pub struct Linear {
    /// The length of a row.
    pub inputs: usize,
    /// How the rows are stored.
    pub format: WeightFormat,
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

    /// The size of one row.
    pub fn row_words(&self) -> usize {
        self.format.row_words(self.inputs)
    }

    /// The size of all rows.
    pub fn size_bytes(&self) -> u64 {
        self.outputs() as u64 * (self.row_words() * size_of::<u32>()) as u64
    }

    /// Whole rows, which keep to the bounds that the accumulators rely on.
    pub fn read_rows(&self, rows: Range<usize>) -> io::Result<Vec<u32>> {
        assert!(rows.end <= self.outputs());
        let row_words = self.row_words();
        let mut words = vec![0; rows.len() * row_words];
        self.source.read(rows.start * row_words, &mut words)?;
        if !words.chunks_exact(row_words).all(|row| self.format.is_in_range(row, self.inputs)) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a converted weight is out of range"));
        }
        Ok(words)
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
    /// With a larger exponent, the output of a head's norm would need a shift to the left.
    pub(super) const MAX_HEAD_EXPONENT: i32 = 7;
    /// Likewise for a norm after a block.
    pub(super) const MAX_OUTPUT_EXPONENT: i32 = -1;

    pub(super) fn fits(&self, width: usize) -> bool {
        self.gain.len() == width
            && self.gain.iter().all(|gain| gain.unsigned_abs() <= 1 << 23)
            && self.exponent.unsigned_abs() <= 256
            && (1 << 32..=1 << 52).contains(&self.epsilon)
    }
}

/// What a layer does between its projection to heads and its output projection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attention {
    /// Before RoPE.
    pub head_stage: HeadStage,
    /// See [`crate::rope::steps`]. Steps of 0 leave the heads unturned.
    pub rope_steps: Vec<u32>,
    /// What takes their place in a long sequence, if anything.
    pub long_rope: Option<LongRope>,
    /// How many positions a row sees, its own included. A layer without a window has the context here.
    pub window: u32,
}

/// LongRoPE's second set of steps. A sequence that outgrows `short_context` takes them at all its positions, so it is
/// computed again from the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LongRope {
    /// As [`Attention::rope_steps`].
    pub steps: Vec<u32>,
    /// The same in every layer.
    pub short_context: u32,
}

impl Attention {
    /// Those of a row with this [`super::Row::long_rope`].
    pub fn steps(&self, long_rope: bool) -> &[u32] {
        self.long_rope.as_ref().filter(|_| long_rope).map_or(&self.rope_steps, |long| &long.steps)
    }

    /// How many of a sequence's last positions a fabric must keep. It may forget the others.
    pub fn kept_positions(&self) -> usize {
        self.window as usize + SPARE_POSITIONS as usize
    }

    /// The positions that a row sees.
    pub fn visible(&self, position: u32) -> Range<usize> {
        (position + 1).saturating_sub(self.window) as usize..position as usize + 1
    }
}

/// The function of the feed-forward block's gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    /// `x` times its sigmoid.
    #[default]
    Silu,
    /// GELU's approximation by tanh.
    Gelu,
}

impl Gate {
    /// For [`crate::tables::gate_share`].
    pub fn table(self) -> &'static Table {
        match self {
            Self::Silu => &tables().sigmoid,
            Self::Gelu => &tables().gelu,
        }
    }
}

/// The weights of one transformer block.
#[derive(Clone)]
pub struct Layer {
    /// Before attention.
    pub attention_norm: Norm,
    /// Query rows, then key rows, then value rows, cut between heads wherever their format changes. The query rows
    /// include `log2(e) / sqrt(head_dim)`, unless a norm follows.
    pub qkv: Vec<Linear>,
    /// Between that projection and the next.
    pub attention: Attention,
    /// Attention's output projection.
    pub output: Linear,
    /// Between that projection and the residual stream.
    pub output_norm: Option<Norm>,
    /// Before the feed-forward block.
    pub feed_forward_norm: Norm,
    /// Row 2i is gate i, scaled by `log2(e)`. Row 2i + 1 is up i, scaled by `ln 2`.
    pub gate_up: Linear,
    /// The feed-forward block's output projection.
    pub down: Linear,
    /// Between that projection and the residual stream.
    pub down_norm: Option<Norm>,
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
    /// Of every layer.
    pub gate: Gate,
}
