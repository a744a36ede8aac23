//! Which tensors of a checkpoint make each matrix of the plan, and their conversion, a block of rows at a time.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use joulemux_kernels::decode::{Scale, WeightFormat};
use joulemux_kernels::tables::{LN_2, LOG2_E, ONE};
use sha2::{Digest, Sha256};

use super::checkpoint::ModelCheckpoint;
use super::layout::LayerTensor;
use super::source::{Source, SourceMatrix};
use super::{constants, heads, quantize};
use crate::Error;
use crate::config::Heads;
use crate::digests::LoaderVersion;
use crate::tensor::TensorType;

/// Rows are converted and checked this many at a time. Every group of tensors but a matrix's last is
/// a whole number of blocks tall.
pub(super) const BLOCK_ROWS: usize = 16;

#[derive(Clone)]
struct SourceTensor {
    matrix: SourceMatrix,
    /// Constants that the scales of its rows absorb, in turn.
    factors_q60: Vec<i128>,
}

impl SourceTensor {
    fn new(matrix: SourceMatrix, factor_q60: i128) -> Self {
        Self { matrix, factors_q60: vec![factor_q60] }
    }

    fn height(&self) -> usize {
        self.matrix.rows.len()
    }

    fn format(&self) -> WeightFormat {
        match self.matrix.tensor_type {
            TensorType::Blocks(block_type) => block_type.format(),
            _ => WeightFormat::Int8,
        }
    }
}

/// One matrix of the plan: groups of tensors, one group after another. The tensors of a group are
/// equally tall and are interleaved row by row.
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

    /// A matrix that is one tensor.
    fn single(matrix: SourceMatrix, factor_q60: i128) -> Self {
        Self::new(matrix.stored_shape[1], vec![vec![SourceTensor::new(matrix, factor_q60)]])
    }

    pub(super) fn outputs(&self) -> usize {
        self.groups.iter().flatten().map(SourceTensor::height).sum()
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

    /// What is computed with: `int8` if it is converted, and otherwise the types of its tensors.
    pub(super) fn format_names(&self) -> Vec<String> {
        if self.format == WeightFormat::Int8 {
            return vec![super::INT8.into()];
        }
        self.groups.iter().flatten().map(|tensor| tensor.matrix.tensor_type.to_string()).collect()
    }

    /// Adds all that decides its converted rows, beside the checkpoint's content. A change here has every model
    /// converted again, and strands those whose originals are gone.
    pub(super) fn add_to_key(&self, key: &mut Sha256) {
        let mut add = |numbers: &[i128]| {
            key.update((numbers.len() as u64).to_le_bytes());
            key.update(cast_slice(numbers));
        };
        add(&Vec::from_iter(self.groups.iter().map(|group| group.len() as i128)));
        for SourceTensor { matrix, factors_q60 } in self.groups.iter().flatten() {
            add(&Vec::from_iter(matrix.name.bytes().map(i128::from)));
            add(&[matrix.rows.start as i128, matrix.rows.end as i128]);
            add(&Vec::from_iter(matrix.stored_channels.iter().flatten().map(|&channel| channel as i128)));
            add(factors_q60);
        }
    }

    /// The words and the scales of one block of rows.
    pub(super) fn convert(&self, checkpoint: &ModelCheckpoint, block: usize) -> Result<(Vec<u32>, Vec<Scale>), Error> {
        let (group, rows) = self.locate(block);
        let count = rows.len() * group.len();
        let mut words = vec![0; count * self.row_words()];
        let mut scales = vec![Scale { multiplier: 0, shift: 0 }; count];
        for (first_row, tensor) in group.iter().enumerate() {
            let places = words.chunks_exact_mut(self.row_words()).zip(&mut scales);
            let factors_q60 = rows.clone().map(|row| tensor.factors_q60[row % tensor.factors_q60.len()]);
            let mut places = places.skip(first_row).step_by(group.len()).zip(factors_q60);
            for stored_rows in tensor.matrix.stored_rows(rows.clone()) {
                self.convert_rows(checkpoint, &tensor.matrix, stored_rows, &mut places)?;
            }
        }
        Ok((words, scales))
    }

    /// Takes one of `places` for each row, with the factor that its scale absorbs.
    fn convert_rows<'a>(
        &self,
        checkpoint: &ModelCheckpoint,
        tensor: &SourceMatrix,
        rows: Range<usize>,
        places: impl Iterator<Item = ((&'a mut [u32], &'a mut Scale), i128)>,
    ) -> Result<(), Error> {
        let Self { inputs, format, .. } = *self;
        match tensor.tensor_type {
            TensorType::Blocks(block_type) if format != WeightFormat::Int8 => {
                let groups =
                    checkpoint.read_groups(&tensor.name, block_type, rows.start * inputs..rows.end * inputs)?;
                for (row, ((words, scale), factor_q60)) in (0..rows.len()).zip(places) {
                    let weights = row * inputs..(row + 1) * inputs;
                    *scale = quantize::grouped_row(format, &groups, weights, factor_q60, words);
                }
            }
            _ => {
                let mut weights = tensor.read(checkpoint, rows)?;
                for (weights, ((words, scale), factor_q60)) in weights.chunks_exact_mut(inputs).zip(places) {
                    *scale = quantize::row(weights, factor_q60, cast_slice_mut(words));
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
            let height = group[0].height();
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
pub(super) fn specs(source: &Source<'_>, loader: LoaderVersion) -> Result<Vec<MatrixSpec>, Error> {
    let shape = &source.config.shape;
    let (embedding, head) = source.embedding_and_head(loader)?;
    let embedding_factor_q60 = constants::embedding_factor(source.config);
    let mut specs = vec![MatrixSpec::single(embedding, embedding_factor_q60)];
    for layer in 0..shape.layers {
        specs.extend(projection_to_heads(source, layer)?);
        specs.push(MatrixSpec::single(source.matrix(layer, LayerTensor::Output)?, ONE));
        // Gates are in base 2. The up projection takes that factor out again.
        let gate = SourceTensor::new(source.matrix(layer, LayerTensor::Gate)?, LOG2_E);
        let up = SourceTensor::new(source.matrix(layer, LayerTensor::Up)?, LN_2);
        specs.push(MatrixSpec::new(shape.hidden, vec![vec![gate, up]]));
        specs.push(MatrixSpec::single(source.matrix(layer, LayerTensor::Down)?, ONE));
    }
    specs.extend(head.map(|head| MatrixSpec::single(head, embedding_factor_q60)));
    Ok(specs)
}

/// Queries, keys and values, cut wherever their format changes.
fn projection_to_heads(source: &Source<'_>, layer: usize) -> Result<Vec<MatrixSpec>, Error> {
    let config = source.config;
    // A norm would cancel the factors, so there its gain takes them.
    let factors_q60 = if config.family.heads == Heads::Norms { vec![ONE] } else { heads::query_factors(config, layer) };
    let tensors = [
        SourceTensor { matrix: source.matrix(layer, LayerTensor::Query)?, factors_q60 },
        SourceTensor::new(source.matrix(layer, LayerTensor::Key)?, ONE),
        SourceTensor::new(source.matrix(layer, LayerTensor::Value)?, ONE),
    ];
    let stack = |run: &[SourceTensor]| MatrixSpec::new(config.shape.hidden, run.chunks(1).map(Vec::from).collect());
    Ok(tensors.chunk_by(|a, b| a.format() == b.format()).map(stack).collect())
}
