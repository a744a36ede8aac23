//! A model in plain float32, to hold the integers against. It takes a whole text through one layer at a time, and reads
//! each matrix in pieces as it goes, so it holds the text's activations and hardly any weights.

use std::f64::consts::TAU;
use std::ops::Range;

use joulemux_kernels::Matrix;
use joulemux_kernels::cpu::{self, Isa, PackedF32};
use joulemux_kernels::decode::Gate;
use rayon::prelude::*;

use super::checkpoint::ModelCheckpoint;
use super::layout::LayerTensor;
use super::source::{Source, SourceMatrix};
use crate::config::{Heads, ModelConfig};
use crate::digests::LoaderVersion;
use crate::{Error, Progress};

/// How many rows of a matrix each thread holds at a time.
const ROWS_PER_PIECE: usize = 96;

/// A model's own weights, as floats. Those of a quantised file are what its codes and scales stand for.
pub struct FloatModel {
    checkpoint: ModelCheckpoint,
    config: ModelConfig,
}

impl FloatModel {
    pub(crate) fn new(checkpoint: ModelCheckpoint, config: ModelConfig) -> Self {
        Self { checkpoint, config }
    }

    /// What the head reads at each position of a text: one row of the hidden size for each token.
    pub fn final_states(&self, tokens: &[u32], progress: &(dyn Fn(Progress<'_>) + Sync)) -> Result<Vec<f32>, Error> {
        let shape = &self.config.shape;
        if !(1..=shape.context).contains(&tokens.len()) || tokens.iter().any(|&id| id as usize >= shape.vocabulary) {
            return Err(Error::Text("the text does not fit the model's context and vocabulary".into()));
        }
        let pass = self.pass();
        let mut residual = pass.embed(tokens)?;
        let total_bytes = shape.layer_weights() * size_of::<f32>() as u64;
        for layer in 0..shape.layers {
            pass.add_attention(layer, &mut residual)?;
            pass.add_feed_forward(layer, &mut residual)?;
            let done_bytes = total_bytes * (layer as u64 + 1) / shape.layers as u64;
            progress(Progress { task: "computing in float32", done_bytes, total_bytes });
        }
        Ok(pass.norm(&residual, &pass.source.final_gain()?))
    }

    /// The logits of one or more rows of [`Self::final_states`].
    pub fn logits(&self, states: &[f32]) -> Result<Vec<f32>, Error> {
        let pass = self.pass();
        let (embedding, head) = pass.source.embedding_and_head(LoaderVersion::Current)?;
        pass.multiply(&head.unwrap_or(embedding), states)
    }

    fn pass(&self) -> Pass<'_> {
        Pass { source: Source::new(&self.checkpoint, &self.config), config: &self.config, isa: Isa::available()[0] }
    }
}

/// All activations have a row for each token.
struct Pass<'a> {
    source: Source<'a>,
    config: &'a ModelConfig,
    isa: Isa,
}

impl Pass<'_> {
    fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>, Error> {
        let (embedding, _) = self.source.embedding_and_head(LoaderVersion::Current)?;
        let scale = if self.config.family.scales_embedding { (self.config.shape.hidden as f32).sqrt() } else { 1.0 };
        let mut residual = Vec::new();
        for row in tokens.iter().map(|&token| token as usize) {
            residual.extend(self.read_rows(&embedding, row..row + 1)?.into_iter().map(|value| value * scale));
        }
        Ok(residual)
    }

    fn add_attention(&self, layer: usize, residual: &mut [f32]) -> Result<(), Error> {
        let input = self.norm(residual, &self.source.gain(layer, LayerTensor::AttentionNorm)?);
        let mut queries = self.project_to_heads(layer, LayerTensor::Query, &input)?;
        let mut keys = self.project_to_heads(layer, LayerTensor::Key, &input)?;
        let values = self.project_to_heads(layer, LayerTensor::Value, &input)?;
        if self.config.family.heads == Heads::Norms {
            queries = self.norm(&queries, &self.source.gain(layer, LayerTensor::QueryNorm)?);
            keys = self.norm(&keys, &self.source.gain(layer, LayerTensor::KeyNorm)?);
        }
        self.turn(layer, &mut queries, self.config.shape.query_width())?;
        self.turn(layer, &mut keys, self.config.shape.kv_width())?;
        let output = self.linear(layer, LayerTensor::Output, &self.attend(layer, &queries, &keys, &values))?;
        self.add_output(layer, LayerTensor::OutputNorm, output, residual)
    }

    fn add_feed_forward(&self, layer: usize, residual: &mut [f32]) -> Result<(), Error> {
        let input = self.norm(residual, &self.source.gain(layer, LayerTensor::FeedForwardNorm)?);
        let gates = self.linear(layer, LayerTensor::Gate, &input)?;
        let mut gated = self.linear(layer, LayerTensor::Up, &input)?;
        for (up, gate) in gated.iter_mut().zip(gates) {
            *up *= match self.config.family.gate {
                Gate::Silu => gate / (1.0 + (-gate).exp()),
                Gate::Gelu => gate / 2.0 * (1.0 + (0.797_884_6 * (gate + 0.044_715 * gate.powi(3))).tanh()),
            };
        }
        self.add_output(layer, LayerTensor::DownNorm, self.linear(layer, LayerTensor::Down, &gated)?, residual)
    }

    fn add_output(
        &self,
        layer: usize,
        norm: LayerTensor,
        mut output: Vec<f32>,
        residual: &mut [f32],
    ) -> Result<(), Error> {
        if self.config.family.has_output_norms {
            output = self.norm(&output, &self.source.gain(layer, norm)?);
        }
        for (sum, addend) in residual.iter_mut().zip(output) {
            *sum += addend;
        }
        Ok(())
    }

    fn project_to_heads(&self, layer: usize, tensor: LayerTensor, input: &[f32]) -> Result<Vec<f32>, Error> {
        let mut heads = self.linear(layer, tensor, input)?;
        if self.config.family.heads == Heads::Biases {
            for (value, &bias_q32) in heads.iter_mut().zip(self.source.biases(layer, tensor)?.iter().cycle()) {
                *value += from_q32(bias_q32);
            }
        }
        Ok(heads)
    }

    /// RoPE, on rows of `width` channels.
    fn turn(&self, layer: usize, heads: &mut [f32], width: usize) -> Result<(), Error> {
        let head_dim = self.config.shape.head_dim;
        let rope = &self.config.layers[layer].rope;
        let amplitude = rope.amplitude_q60 as f64 / 2f64.powi(60);
        let steps = self.source.rope_steps(layer, heads.len() / width > rope.short_context as usize)?;
        for (position, row) in (0u32..).zip(heads.chunks_exact_mut(width)) {
            for (pair, &step) in steps[..rope.steps.len()].iter().enumerate() {
                let (sin, cos) = (f64::from(position.wrapping_mul(step)) * TAU / 2f64.powi(32)).sin_cos();
                let [sin, cos] = [sin, cos].map(|value| (value * amplitude) as f32);
                for head in row.chunks_exact_mut(head_dim) {
                    let [a, b] = [head[pair], head[pair + head_dim / 2]];
                    head[pair] = a * cos - b * sin;
                    head[pair + head_dim / 2] = b * cos + a * sin;
                }
            }
        }
        Ok(())
    }

    fn attend(&self, layer: usize, queries: &[f32], keys: &[f32], values: &[f32]) -> Vec<f32> {
        let shape = &self.config.shape;
        let head_dim = shape.head_dim;
        let tokens = queries.len() / shape.query_width();
        let window = self.config.layers[layer].window;
        let scale = (self.config.score_divisor as f32).sqrt().recip();
        let one_head = |all: &[f32], index: usize| -> Vec<f32> {
            all.chunks_exact(head_dim).skip(index).step_by(all.len() / tokens / head_dim).flatten().copied().collect()
        };
        let mut mixed = vec![0.0; queries.len()];
        for head in 0..shape.heads {
            let kv_head = head / (shape.heads / shape.kv_heads);
            let mut scores =
                self.product(&one_head(queries, head), &transpose(&one_head(keys, kv_head), head_dim), tokens);
            for (position, row) in scores.chunks_exact_mut(tokens).enumerate() {
                for (other, score) in row.iter_mut().enumerate() {
                    let is_visible = other <= position && position - other < window;
                    *score = if is_visible { *score * scale } else { f32::NEG_INFINITY };
                }
            }
            let mut weights = vec![0.0; scores.len()];
            cpu::softmax(self.isa, &scores, tokens, &mut weights);
            let means = self.product(&weights, &one_head(values, kv_head), head_dim);
            for (row, mean) in mixed.chunks_exact_mut(shape.query_width()).zip(means.chunks_exact(head_dim)) {
                row[head * head_dim..][..head_dim].copy_from_slice(mean);
            }
        }
        mixed
    }

    /// RMSNorm of each run of values that is as long as the gain.
    fn norm(&self, values: &[f32], gain_q32: &[i64]) -> Vec<f32> {
        let epsilon = (self.config.norm_epsilon as f64 / 2f64.powi(48) / self.config.shape.hidden as f64) as f32;
        let mut normed = Vec::with_capacity(values.len());
        for run in values.chunks_exact(gain_q32.len()) {
            let root = (run.iter().map(|value| value * value).sum::<f32>() / run.len() as f32 + epsilon).sqrt();
            normed.extend(run.iter().zip(gain_q32).map(|(value, &gain_q32)| value / root * from_q32(gain_q32)));
        }
        normed
    }

    fn linear(&self, layer: usize, tensor: LayerTensor, input: &[f32]) -> Result<Vec<f32>, Error> {
        self.multiply(&self.source.matrix(layer, tensor)?, input)
    }

    /// The input is packed as the right operand, so that the matrix can pass through in pieces.
    fn multiply(&self, matrix: &SourceMatrix, input: &[f32]) -> Result<Vec<f32>, Error> {
        let inputs = matrix.stored_shape[1];
        let tokens = input.len() / inputs;
        let packed = PackedF32::new(self.isa, Matrix::new(&transpose(input, inputs), tokens));
        let mut by_output = vec![0.0; matrix.rows.len() * tokens];
        by_output.par_chunks_mut(ROWS_PER_PIECE * tokens).enumerate().try_for_each(|(piece, out)| {
            let first = piece * ROWS_PER_PIECE;
            packed.gemm(&self.read_rows(matrix, first..first + out.len() / tokens)?, out);
            Ok::<_, Error>(())
        })?;
        Ok(transpose(&by_output, tokens))
    }

    /// `a × b`, where `b` has `cols` columns.
    fn product(&self, a: &[f32], b: &[f32], cols: usize) -> Vec<f32> {
        let b = Matrix::new(b, cols);
        let mut out = vec![0.0; a.len() / b.rows() * cols];
        PackedF32::new(self.isa, b).gemm(a, &mut out);
        out
    }

    fn read_rows(&self, matrix: &SourceMatrix, rows: Range<usize>) -> Result<Vec<f32>, Error> {
        let mut weights = Vec::with_capacity(rows.len() * matrix.stored_shape[1]);
        for run in matrix.stored_rows(rows) {
            weights.extend(matrix.read(self.source.checkpoint, run)?.into_iter().map(from_q32));
        }
        Ok(weights)
    }
}

fn from_q32(value: i64) -> f32 {
    value as f32 / (1u64 << 32) as f32
}

fn transpose(values: &[f32], cols: usize) -> Vec<f32> {
    let mut transposed = Vec::with_capacity(values.len());
    for col in 0..cols {
        transposed.extend(values[col..].iter().step_by(cols));
    }
    transposed
}
