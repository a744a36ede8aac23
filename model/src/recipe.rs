//! Which tensors of a checkpoint make each matrix of the plan.

use std::ops::Range;

use joulemux_kernels::decode::Scale;
use joulemux_kernels::tables::{LN_2, LOG2_E, ONE};

use crate::checkpoint::Checkpoint;
use crate::config::{Config, Family};
use crate::model::Reading;
use crate::{Error, heads, quantize};

/// Rows are converted and checked this many at a time. Every group of tensors but a matrix's last is
/// a whole number of blocks tall.
pub(crate) const BLOCK_ROWS: usize = 16;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// A tensor, its row count, and the constant in Q60 that its scales absorb.
type Part = (String, usize, i128);

/// One matrix of the plan: groups of tensors, one group after another. The tensors of a group are
/// equally tall and take turns row by row.
pub(crate) struct Recipe {
    pub(crate) inputs: usize,
    groups: Vec<Vec<Part>>,
}

impl Recipe {
    pub(crate) fn outputs(&self) -> usize {
        self.groups.iter().flatten().map(|(_, rows, _)| rows).sum()
    }

    pub(crate) fn blocks(&self) -> usize {
        self.outputs().div_ceil(BLOCK_ROWS)
    }

    /// Checks the name, shape and type of each tensor.
    pub(crate) fn check(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        for (name, height, _) in self.groups.iter().flatten() {
            checkpoint.read(name, &[*height, self.inputs], 0..0)?;
        }
        Ok(())
    }

    /// The int8 values and the scales of one block of rows.
    pub(crate) fn convert(&self, checkpoint: &Checkpoint, block: usize) -> Result<(Vec<i8>, Vec<Scale>), Error> {
        let (group, rows) = self.locate(block);
        let (inputs, count) = (self.inputs, rows.len() * group.len());
        let mut values = vec![0; count * inputs];
        let mut scales = vec![Scale { multiplier: 0, shift: 0 }; count];
        for (turn, (name, height, factor)) in group.iter().enumerate() {
            let mut weights = checkpoint.read(name, &[*height, inputs], rows.start * inputs..rows.end * inputs)?;
            for (row, weights) in (turn..).step_by(group.len()).zip(weights.chunks_exact_mut(inputs)) {
                scales[row] = quantize::row(weights, *factor, &mut values[row * inputs..][..inputs]);
            }
        }
        Ok((values, scales))
    }

    /// The group that holds a block, and the block's rows in each of its tensors.
    fn locate(&self, block: usize) -> (&[Part], Range<usize>) {
        let mut row = block * BLOCK_ROWS;
        for group in &self.groups {
            let (turns, height) = (group.len(), group[0].1);
            if row < turns * height {
                return (group, row / turns..height.min((row + BLOCK_ROWS) / turns));
            }
            row -= turns * height;
        }
        unreachable!("the matrix has no block {block}")
    }
}

/// The embedding, four matrices per layer, and the head unless it is the embedding.
pub(crate) fn recipes(checkpoint: &Checkpoint, config: &Config, reading: Reading) -> Result<Vec<Recipe>, Error> {
    let shape = &config.shape;
    let plain = |name: String, outputs, inputs| Recipe { inputs, groups: vec![vec![(name, outputs, ONE)]] };
    let (embedding, head) = embedding_and_head(checkpoint, config, reading)?;
    // A norm would cancel the factor, so there its gain takes it.
    let query_factor = if config.family == Family::Qwen3 { ONE } else { heads::score_factor(shape.head_dim) };
    let mut recipes = vec![plain(embedding.into(), shape.vocabulary, shape.hidden)];
    for layer in 0..shape.layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}_proj.weight");
        let qkv = vec![
            vec![(name("self_attn.q"), shape.query_width(), query_factor)],
            vec![(name("self_attn.k"), shape.kv_width(), ONE)],
            vec![(name("self_attn.v"), shape.kv_width(), ONE)],
        ];
        // Gates are in base 2. The up projection takes that factor out again.
        let gate_up = vec![(name("mlp.gate"), shape.intermediate, LOG2_E), (name("mlp.up"), shape.intermediate, LN_2)];
        recipes.extend([
            Recipe { inputs: shape.hidden, groups: qkv },
            plain(name("self_attn.o"), shape.hidden, shape.query_width()),
            Recipe { inputs: shape.hidden, groups: vec![gate_up] },
            plain(name("mlp.down"), shape.hidden, shape.intermediate),
        ]);
    }
    recipes.extend(head.map(|head| plain(head.into(), shape.vocabulary, shape.hidden)));
    Ok(recipes)
}

/// As in transformers, tied weights may be saved under either name, and two that differ are not tied.
fn embedding_and_head(
    checkpoint: &Checkpoint,
    config: &Config,
    reading: Reading,
) -> Result<(&'static str, Option<&'static str>), Error> {
    Ok(if !config.tied_head {
        (EMBEDDING, Some(HEAD))
    } else if !checkpoint.has(HEAD) || reading == Reading::FirstRelease {
        (EMBEDDING, None)
    } else if !checkpoint.has(EMBEDDING) {
        (HEAD, None)
    } else if checkpoint.is_copy(HEAD, EMBEDDING)? {
        (EMBEDDING, None)
    } else {
        (EMBEDDING, Some(HEAD))
    })
}
