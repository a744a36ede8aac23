//! Which tensors of a checkpoint make each matrix of the plan, and their conversion, a block of rows at a time.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use joulemux_kernels::decode::{Scale, WeightFormat};
use joulemux_kernels::tables::{LN_2, LOG2_E, ONE};

use super::checkpoint::ModelCheckpoint;
use super::layout::{LayerTensor, Layout};
use super::{heads, quantize};
use crate::Error;
use crate::config::{Family, ModelConfig};
use crate::digests::LoaderVersion;
use crate::tensor::TensorType;

/// Rows are converted and checked this many at a time. Every group of tensors but a matrix's last is
/// a whole number of blocks tall.
pub(super) const BLOCK_ROWS: usize = 16;

#[derive(Clone, Debug)]
struct SourceTensor {
    name: String,
    height: usize,
    tensor_type: TensorType,
    /// A constant that its scales absorb.
    factor_q60: i128,
    /// The head size, if RoPE turns neighbouring channels together. In a plan they are half a head apart.
    paired_head_dim: Option<usize>,
}

impl SourceTensor {
    /// Checks its name, shape and type.
    fn find(checkpoint: &ModelCheckpoint, name: String, shape: [usize; 2]) -> Result<Self, Error> {
        let tensor_type = checkpoint.check(&name, &shape)?.clone();
        Ok(Self { name, height: shape[0], tensor_type, factor_q60: ONE, paired_head_dim: None })
    }

    fn format(&self) -> WeightFormat {
        match self.tensor_type {
            TensorType::Blocks(block_type) => block_type.format(),
            _ => WeightFormat::Int8,
        }
    }

    /// Where the file has these rows, as runs of neighbours.
    fn stored_rows(&self, rows: Range<usize>) -> Vec<Range<usize>> {
        let Some(head_dim) = self.paired_head_dim else { return vec![rows] };
        let stored = |row: usize| {
            let channel = row % head_dim;
            row - channel + 2 * (channel % (head_dim / 2)) + channel / (head_dim / 2)
        };
        rows.map(stored).map(|row| row..row + 1).collect()
    }
}

/// One matrix of the plan: groups of tensors, one group after another. The tensors of a group are
/// equally tall and are interleaved row by row.
#[derive(Debug)]
pub(super) struct MatrixSpec {
    pub(super) inputs: usize,
    pub(super) format: WeightFormat,
    groups: Vec<Vec<SourceTensor>>,
}

impl MatrixSpec {
    /// Tensors that share no format are converted from their exact values, as floats are.
    fn new(inputs: usize, groups: Vec<Vec<SourceTensor>>) -> Self {
        let first = groups[0][0].format();
        let is_shared = groups.iter().flatten().all(|tensor| tensor.format() == first);
        Self { inputs, format: if is_shared { first } else { WeightFormat::Int8 }, groups }
    }

    /// A matrix that is one tensor as it is.
    fn plain(checkpoint: &ModelCheckpoint, name: String, shape: [usize; 2]) -> Result<Self, Error> {
        Ok(Self::new(shape[1], vec![vec![SourceTensor::find(checkpoint, name, shape)?]]))
    }

    pub(super) fn outputs(&self) -> usize {
        self.groups.iter().flatten().map(|tensor| tensor.height).sum()
    }

    pub(super) fn blocks(&self) -> usize {
        self.outputs().div_ceil(BLOCK_ROWS)
    }

    pub(super) fn row_words(&self) -> usize {
        self.format.row_words(self.inputs)
    }

    pub(super) fn size_bytes(&self) -> u64 {
        (self.outputs() * self.row_words() * size_of::<u32>()) as u64
    }

    pub(super) fn tensor_types(&self) -> impl Iterator<Item = &TensorType> {
        self.groups.iter().flatten().map(|tensor| &tensor.tensor_type)
    }

    /// The words and the scales of one block of rows.
    pub(super) fn convert(&self, checkpoint: &ModelCheckpoint, block: usize) -> Result<(Vec<u32>, Vec<Scale>), Error> {
        let (group, rows) = self.locate(block);
        let count = rows.len() * group.len();
        let mut words = vec![0; count * self.row_words()];
        let mut scales = vec![Scale { multiplier: 0, shift: 0 }; count];
        for (first_row, tensor) in group.iter().enumerate() {
            let places = words.chunks_exact_mut(self.row_words()).zip(&mut scales);
            let mut places = places.skip(first_row).step_by(group.len());
            for stored_rows in tensor.stored_rows(rows.clone()) {
                self.convert_rows(checkpoint, tensor, stored_rows, &mut places)?;
            }
        }
        Ok((words, scales))
    }

    /// Takes one of `places` for each row.
    fn convert_rows<'a>(
        &self,
        checkpoint: &ModelCheckpoint,
        tensor: &SourceTensor,
        rows: Range<usize>,
        places: impl Iterator<Item = (&'a mut [u32], &'a mut Scale)>,
    ) -> Result<(), Error> {
        let Self { inputs, format, .. } = *self;
        let values = rows.start * inputs..rows.end * inputs;
        match tensor.tensor_type {
            TensorType::Blocks(block_type) if format != WeightFormat::Int8 => {
                let groups = checkpoint.read_groups(&tensor.name, block_type, values)?;
                for (row, (words, scale)) in (0..rows.len()).zip(places) {
                    let weights = row * inputs..(row + 1) * inputs;
                    *scale = quantize::grouped_row(format, &groups, weights, tensor.factor_q60, words);
                }
            }
            _ => {
                let mut weights = checkpoint.read(&tensor.name, &[tensor.height, inputs], values)?;
                for (weights, (words, scale)) in weights.chunks_exact_mut(inputs).zip(places) {
                    *scale = quantize::row(weights, tensor.factor_q60, cast_slice_mut(words));
                }
            }
        }
        Ok(())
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

/// The embedding; for each layer, one to three matrices that project to heads and three more; and the head unless it is
/// the embedding.
pub(super) fn specs(
    checkpoint: &ModelCheckpoint,
    config: &ModelConfig,
    loader: LoaderVersion,
) -> Result<Vec<MatrixSpec>, Error> {
    let shape = &config.shape;
    let (embedding, head) = embedding_and_head(checkpoint, config, loader)?;
    let mut specs = vec![MatrixSpec::plain(checkpoint, embedding.into(), [shape.vocabulary, shape.hidden])?];
    for layer in 0..shape.layers {
        let name = |tensor| checkpoint.layout.weight(layer, tensor);
        let feed_forward = |tensor, factor_q60| {
            let tensor = SourceTensor::find(checkpoint, name(tensor), [shape.intermediate, shape.hidden])?;
            Ok::<_, Error>(SourceTensor { factor_q60, ..tensor })
        };
        specs.extend(projection_to_heads(checkpoint, config, layer)?);
        specs.push(MatrixSpec::plain(checkpoint, name(LayerTensor::Output), [shape.hidden, shape.query_width()])?);
        // Gates are in base 2. The up projection takes that factor out again.
        let gate_up = vec![feed_forward(LayerTensor::Gate, LOG2_E)?, feed_forward(LayerTensor::Up, LN_2)?];
        specs.push(MatrixSpec::new(shape.hidden, vec![gate_up]));
        specs.push(MatrixSpec::plain(checkpoint, name(LayerTensor::Down), [shape.hidden, shape.intermediate])?);
    }
    if let Some(head) = head {
        specs.push(MatrixSpec::plain(checkpoint, head.into(), [shape.vocabulary, shape.hidden])?);
    }
    Ok(specs)
}

/// Queries, keys and values, cut wherever their format changes.
fn projection_to_heads(
    checkpoint: &ModelCheckpoint,
    config: &ModelConfig,
    layer: usize,
) -> Result<Vec<MatrixSpec>, Error> {
    let shape = &config.shape;
    let find = |tensor, height| {
        SourceTensor::find(checkpoint, checkpoint.layout.weight(layer, tensor), [height, shape.hidden])
    };
    // A norm would cancel the factor, so there its gain takes it.
    let factor_q60 = if config.family == Family::Qwen3 { ONE } else { heads::score_factor(shape.head_dim) };
    let paired_head_dim =
        (checkpoint.layout == Layout::Gguf && config.family == Family::Llama).then_some(shape.head_dim);
    let tensors = [
        SourceTensor { factor_q60, paired_head_dim, ..find(LayerTensor::Query, shape.query_width())? },
        SourceTensor { paired_head_dim, ..find(LayerTensor::Key, shape.kv_width())? },
        find(LayerTensor::Value, shape.kv_width())?,
    ];
    let stack = |run: &[SourceTensor]| MatrixSpec::new(shape.hidden, run.chunks(1).map(Vec::from).collect());
    Ok(tensors.chunk_by(|a, b| a.format() == b.format()).map(stack).collect())
}

/// As in transformers, tied safetensors may be saved under either name, and two that differ are not tied.
fn embedding_and_head(
    checkpoint: &ModelCheckpoint,
    config: &ModelConfig,
    loader: LoaderVersion,
) -> Result<(&'static str, Option<&'static str>), Error> {
    let embedding = checkpoint.layout.embedding();
    let head = checkpoint.layout.head();
    Ok(if !config.tied_head {
        (embedding, Some(head))
    } else if !checkpoint.has(head) || loader == LoaderVersion::FirstRelease {
        (embedding, None)
    } else if !checkpoint.has(embedding) && checkpoint.layout == Layout::Safetensors {
        (head, None)
    } else if checkpoint.is_copy(head, embedding)? {
        (embedding, None)
    } else {
        (embedding, Some(head))
    })
}
