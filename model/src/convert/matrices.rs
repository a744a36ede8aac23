//! Which tensors of a checkpoint make each matrix of the plan.

use std::ops::Range;

use joulemux_kernels::decode::Scale;
use joulemux_kernels::tables::{LN_2, LOG2_E, ONE};

use super::checkpoint::ModelCheckpoint;
use super::{heads, quantize};
use crate::Error;
use crate::config::{Family, ModelConfig};
use crate::digests::LoaderVersion;

/// Rows are converted and checked this many at a time. Every group of tensors but a matrix's last is
/// a whole number of blocks tall.
pub(super) const BLOCK_ROWS: usize = 16;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

struct SourceTensor {
    name: String,
    height: usize,
    /// A constant that its scales absorb.
    factor_q60: i128,
}

/// One matrix of the plan: groups of tensors, one group after another. The tensors of a group are
/// equally tall and are interleaved row by row.
pub(super) struct MatrixSpec {
    pub(super) inputs: usize,
    groups: Vec<Vec<SourceTensor>>,
}

impl MatrixSpec {
    /// A matrix that is one tensor as it is.
    fn plain(name: String, outputs: usize, inputs: usize) -> Self {
        Self { inputs, groups: vec![vec![SourceTensor { name, height: outputs, factor_q60: ONE }]] }
    }

    pub(super) fn outputs(&self) -> usize {
        self.groups.iter().flatten().map(|tensor| tensor.height).sum()
    }

    pub(super) fn blocks(&self) -> usize {
        self.outputs().div_ceil(BLOCK_ROWS)
    }

    /// Checks the name, shape and type of each tensor.
    pub(super) fn check(&self, checkpoint: &ModelCheckpoint) -> Result<(), Error> {
        for SourceTensor { name, height, .. } in self.groups.iter().flatten() {
            checkpoint.read(name, &[*height, self.inputs], 0..0)?;
        }
        Ok(())
    }

    /// The int8 values and the scales of one block of rows.
    pub(super) fn convert(&self, checkpoint: &ModelCheckpoint, block: usize) -> Result<(Vec<i8>, Vec<Scale>), Error> {
        let (group, rows) = self.locate(block);
        let inputs = self.inputs;
        let count = rows.len() * group.len();
        let mut values = vec![0; count * inputs];
        let mut scales = vec![Scale { multiplier: 0, shift: 0 }; count];
        for (first_row, SourceTensor { name, height, factor_q60 }) in group.iter().enumerate() {
            let mut weights = checkpoint.read(name, &[*height, inputs], rows.start * inputs..rows.end * inputs)?;
            for (row, weights) in (first_row..).step_by(group.len()).zip(weights.chunks_exact_mut(inputs)) {
                scales[row] = quantize::row(weights, *factor_q60, &mut values[row * inputs..][..inputs]);
            }
        }
        Ok((values, scales))
    }

    /// The group that holds a block, and the block's rows in each of its tensors.
    fn locate(&self, block: usize) -> (&[SourceTensor], Range<usize>) {
        let mut row = block * BLOCK_ROWS;
        for group in &self.groups {
            let tensors = group.len();
            let height = group[0].height;
            if row < tensors * height {
                return (group, row / tensors..height.min((row + BLOCK_ROWS) / tensors));
            }
            row -= tensors * height;
        }
        unreachable!("the matrix has no block {block}")
    }
}

/// The embedding, four matrices per layer, and the head unless it is the embedding.
pub(super) fn specs(
    checkpoint: &ModelCheckpoint,
    config: &ModelConfig,
    loader: LoaderVersion,
) -> Result<Vec<MatrixSpec>, Error> {
    let shape = &config.shape;
    let (embedding, head) = embedding_and_head(checkpoint, config, loader)?;
    // A norm would cancel the factor, so there its gain takes it.
    let query_factor = if config.family == Family::Qwen3 { ONE } else { heads::score_factor(shape.head_dim) };
    let mut specs = vec![MatrixSpec::plain(embedding.into(), shape.vocabulary, shape.hidden)];
    for layer in 0..shape.layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}_proj.weight");
        let tensor = |part, height, factor_q60| SourceTensor { name: name(part), height, factor_q60 };
        let qkv = vec![
            vec![tensor("self_attn.q", shape.query_width(), query_factor)],
            vec![tensor("self_attn.k", shape.kv_width(), ONE)],
            vec![tensor("self_attn.v", shape.kv_width(), ONE)],
        ];
        // Gates are in base 2. The up projection takes that factor out again.
        let gate_up = vec![tensor("mlp.gate", shape.intermediate, LOG2_E), tensor("mlp.up", shape.intermediate, LN_2)];
        specs.extend([
            MatrixSpec { inputs: shape.hidden, groups: qkv },
            MatrixSpec::plain(name("self_attn.o"), shape.hidden, shape.query_width()),
            MatrixSpec { inputs: shape.hidden, groups: vec![gate_up] },
            MatrixSpec::plain(name("mlp.down"), shape.hidden, shape.intermediate),
        ]);
    }
    if let Some(head) = head {
        specs.push(MatrixSpec::plain(head.into(), shape.vocabulary, shape.hidden));
    }
    Ok(specs)
}

/// As in transformers, tied weights may be saved under either name, and two that differ are not tied.
fn embedding_and_head(
    checkpoint: &ModelCheckpoint,
    config: &ModelConfig,
    loader: LoaderVersion,
) -> Result<(&'static str, Option<&'static str>), Error> {
    Ok(if !config.tied_head {
        (EMBEDDING, Some(HEAD))
    } else if !checkpoint.has(HEAD) || loader == LoaderVersion::FirstRelease {
        (EMBEDDING, None)
    } else if !checkpoint.has(EMBEDDING) {
        (HEAD, None)
    } else if checkpoint.is_copy(HEAD, EMBEDDING)? {
        (EMBEDDING, None)
    } else {
        (EMBEDDING, Some(HEAD))
    })
}
