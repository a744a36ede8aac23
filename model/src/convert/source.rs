//! A checkpoint's weights as every family would have them: one tensor for each role, gains as they multiply, and the
//! channels of a head in the plan's order.

use std::ops::Range;

use super::checkpoint::ModelCheckpoint;
use super::layout::{LayerTensor, Layout, Prefixes, TensorNames};
use crate::Error;
use crate::config::ModelConfig;
use crate::digests::LoaderVersion;
use crate::tensor::TensorType;

/// What each pair of channels is slowed by in a GGUF file: Llama 3's factors, and LongRoPE's two sets.
const ROPE_FACTORS: &str = "rope_freqs.weight";
const LONG_ROPE_FACTORS: [&str; 2] = ["rope_factors_short.weight", "rope_factors_long.weight"];

/// The rows of a tensor that have one role.
#[derive(Clone)]
pub(super) struct SourceMatrix {
    pub(super) name: String,
    pub(super) tensor_type: TensorType,
    /// Of the whole tensor.
    pub(super) stored_shape: [usize; 2],
    pub(super) rows: Range<usize>,
    /// Where each channel of a head is stored, if that is elsewhere.
    pub(super) stored_channels: Option<Vec<usize>>,
}

impl SourceMatrix {
    /// Where the tensor has these of its rows, as runs of neighbours.
    pub(super) fn stored_rows(&self, rows: Range<usize>) -> Vec<Range<usize>> {
        let first = self.rows.start;
        let run = first + rows.start..first + rows.end;
        let Some(channels) = &self.stored_channels else {
            return vec![run];
        };
        rows.map(|row| first + stored_index(channels, row)).map(|row| row..row + 1).collect()
    }

    /// One run of [`Self::stored_rows`], in Q32.
    pub(super) fn read(&self, checkpoint: &ModelCheckpoint, run: Range<usize>) -> Result<Vec<i64>, Error> {
        let inputs = self.stored_shape[1];
        checkpoint.read(&self.name, &self.stored_shape, run.start * inputs..run.end * inputs)
    }
}

fn stored_index(stored_channels: &[usize], index: usize) -> usize {
    let channel = index % stored_channels.len();
    index - channel + stored_channels[channel]
}

pub(super) struct Source<'a> {
    pub(super) checkpoint: &'a ModelCheckpoint,
    pub(super) config: &'a ModelConfig,
    names: TensorNames,
    stored_channels: Option<Vec<usize>>,
}

impl<'a> Source<'a> {
    pub(super) fn new(checkpoint: &'a ModelCheckpoint, config: &'a ModelConfig) -> Self {
        let mut names = TensorNames { layout: checkpoint.layout, family: config.family, prefixes: Prefixes::TEXT };
        if config.is_multimodal {
            checkpoint.pass_over(&Prefixes::OF_IMAGES);
            let choices = Prefixes::MULTIMODAL.map(|prefixes| TensorNames { prefixes, ..names });
            names = choices.into_iter().find(|names| checkpoint.has(&names.final_norm())).unwrap_or(choices[0]);
        }
        Self { checkpoint, config, names, stored_channels: stored_channels(checkpoint.layout, config) }
    }

    /// The embedding, and the head unless it is the same. As in transformers, tied safetensors may be saved under
    /// either name, and two that differ are not tied.
    pub(super) fn embedding_and_head(
        &self,
        loader: LoaderVersion,
    ) -> Result<(SourceMatrix, Option<SourceMatrix>), Error> {
        let Self { checkpoint, config, names, .. } = self;
        let embedding = names.embedding();
        let head = names.head();
        let (embedding, head) = if !config.tied_head {
            (embedding, Some(head))
        } else if !checkpoint.has(&head) || loader == LoaderVersion::FirstRelease {
            (embedding, None)
        } else if !checkpoint.has(&embedding) && checkpoint.layout == Layout::Safetensors {
            (head, None)
        } else if checkpoint.is_copy(&head, &embedding)? {
            (embedding, None)
        } else {
            (embedding, Some(head))
        };
        let find = |name| self.find(name, [config.shape.vocabulary, config.shape.hidden]);
        Ok((find(embedding)?, head.map(find).transpose()?))
    }

    /// One of a layer's seven matrices, with its name, shape and type checked.
    pub(super) fn matrix(&self, layer: usize, tensor: LayerTensor) -> Result<SourceMatrix, Error> {
        let shape = &self.config.shape;
        // The last two are where it starts in a fused tensor, and the height of that.
        let (inputs, height, first, fused_height) = match tensor {
            LayerTensor::Query => (shape.hidden, shape.query_width(), 0, shape.qkv_width()),
            LayerTensor::Key => (shape.hidden, shape.kv_width(), shape.query_width(), shape.qkv_width()),
            LayerTensor::Value => {
                (shape.hidden, shape.kv_width(), shape.query_width() + shape.kv_width(), shape.qkv_width())
            }
            LayerTensor::Output => (shape.query_width(), shape.hidden, 0, shape.hidden),
            LayerTensor::Gate => (shape.hidden, shape.intermediate, 0, 2 * shape.intermediate),
            LayerTensor::Up => (shape.hidden, shape.intermediate, shape.intermediate, 2 * shape.intermediate),
            LayerTensor::Down => (shape.intermediate, shape.hidden, 0, shape.hidden),
            _ => unreachable!("a norm is no matrix"),
        };
        let (first, stored_height) =
            if self.config.family.fuses_projections { (first, fused_height) } else { (0, height) };
        let whole = self.find(self.names.weight(layer, tensor), [stored_height, inputs])?;
        Ok(SourceMatrix { rows: first..first + height, stored_channels: self.channels_of(tensor).cloned(), ..whole })
    }

    /// Of one of a layer's norms, in Q32.
    pub(super) fn gain(&self, layer: usize, norm: LayerTensor) -> Result<Vec<i64>, Error> {
        let shape = &self.config.shape;
        let width =
            if matches!(norm, LayerTensor::QueryNorm | LayerTensor::KeyNorm) { shape.head_dim } else { shape.hidden };
        Ok(self.in_plan_order(norm, self.read_gain(&self.names.weight(layer, norm), width)?))
    }

    pub(super) fn final_gain(&self) -> Result<Vec<i64>, Error> {
        self.read_gain(&self.names.final_norm(), self.config.shape.hidden)
    }

    /// Of the queries, the keys or the values, in Q32.
    pub(super) fn biases(&self, layer: usize, tensor: LayerTensor) -> Result<Vec<i64>, Error> {
        let shape = &self.config.shape;
        let width = if tensor == LayerTensor::Query { shape.query_width() } else { shape.kv_width() };
        Ok(self.in_plan_order(tensor, self.checkpoint.read_vector(&self.names.bias(layer, tensor), width)?))
    }

    /// One for each pair of a head: the config's steps, over the checkpoint's own factors if it has them.
    pub(super) fn rope_steps(&self, layer: usize, long_rope: bool) -> Result<Vec<u32>, Error> {
        let rope = &self.config.layers[layer].rope;
        let mut steps = if long_rope { rope.long_steps.clone() } else { rope.steps.clone() };
        let names = if self.config.has_long_rope_tensors { LONG_ROPE_FACTORS } else { [ROPE_FACTORS; 2] };
        if self.checkpoint.layout == Layout::Gguf && names.iter().any(|name| self.checkpoint.has(name)) {
            let name = names[usize::from(long_rope)];
            let factors_q32 = self.checkpoint.read_vector(name, steps.len())?;
            // A step is at most a sixth of a turn, so twice that still fits.
            if factors_q32.iter().any(|&factor_q32| factor_q32 < 1 << 31) {
                return Err(Error::Unsupported(format!("the tensor {name} holds a factor below 0.5")));
            }
            for (step, factor_q32) in steps.iter_mut().zip(factors_q32) {
                *step = (((i64::from(*step) << 32) + factor_q32 / 2) / factor_q32) as u32;
            }
        }
        steps.resize(self.config.shape.head_dim / 2, 0);
        Ok(steps)
    }

    fn find(&self, name: String, stored_shape: [usize; 2]) -> Result<SourceMatrix, Error> {
        let tensor_type = self.checkpoint.check(&name, &stored_shape)?.clone();
        Ok(SourceMatrix { name, tensor_type, stored_shape, rows: 0..stored_shape[0], stored_channels: None })
    }

    fn read_gain(&self, name: &str, width: usize) -> Result<Vec<i64>, Error> {
        let is_offset = self.config.family.offsets_gains && self.checkpoint.layout == Layout::Safetensors;
        let offset_q32 = i64::from(is_offset) << 32;
        Ok(self.checkpoint.read_vector(name, width)?.into_iter().map(|stored| stored + offset_q32).collect())
    }

    /// Only what RoPE turns is reordered.
    fn channels_of(&self, tensor: LayerTensor) -> Option<&Vec<usize>> {
        use LayerTensor::{Key, KeyNorm, Query, QueryNorm};
        self.stored_channels.as_ref().filter(|_| matches!(tensor, Query | Key | QueryNorm | KeyNorm))
    }

    fn in_plan_order(&self, tensor: LayerTensor, stored: Vec<i64>) -> Vec<i64> {
        let Some(channels) = self.channels_of(tensor) else { return stored };
        (0..stored.len()).map(|index| stored[stored_index(channels, index)]).collect()
    }
}

/// Where the file has each channel of a query or key head, unless that is the plan's own order. In a plan, the two
/// channels of a pair are half a head apart, and the pairs that turn come first. The order changes no score.
fn stored_channels(layout: Layout, config: &ModelConfig) -> Option<Vec<usize>> {
    let head_dim = config.shape.head_dim;
    let turned_pairs = config.layers[0].rope.steps.len();
    let pairs_neighbours = layout == Layout::Gguf && config.family.gguf_pairs_neighbours;
    let stored = |channel: usize| {
        let pair = channel % (head_dim / 2);
        let half = channel / (head_dim / 2);
        if pairs_neighbours || pair >= turned_pairs { 2 * pair + half } else { pair + half * turned_pairs }
    };
    (pairs_neighbours || 2 * turned_pairs < head_dim).then(|| (0..head_dim).map(stored).collect())
}
