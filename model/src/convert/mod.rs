//! Makes the plan of a checkpoint.

mod cache;
mod cached_weights;
mod checkpoint;
mod heads;
mod layout;
mod matrices;
mod outline;
mod quantize;
mod shard;

use std::collections::BTreeSet;
use std::sync::Arc;

use joulemux_kernels::decode::{Attention, Gate, HeadStage, Layer, Linear, Norm, Plan, Shape, Weights};

use self::cache::ConvertedWeights;
pub(crate) use self::cache::is_converted_file;
pub(crate) use self::checkpoint::ModelCheckpoint;
use self::layout::{LayerTensor, Layout};
use self::matrices::MatrixSpec;
use self::outline::MatrixFacts;
pub(crate) use self::outline::{Outline, OutlineIndex};
use crate::config::ModelConfig;
use crate::digests::LoaderVersion;
use crate::{Error, Folders, Progress};

/// What receipts call the weights of a model that is no GGUF file.
pub(crate) const INT8: &str = "int8";

pub(crate) struct ConvertedModel {
    pub(crate) plan: Plan,
    /// The digest of the checkpoint.
    pub(crate) weights_digest: String,
    pub(crate) weight_format: String,
    pub(crate) conversion: Conversion,
}

/// What makes the same plan again without the checkpoint.
pub(crate) struct Conversion {
    /// Of the converted weights.
    pub(crate) file_name: String,
    pub(crate) outline: Outline,
}

/// The parts of a layer that are too small to be cached.
struct LayerConstants {
    attention_norm: Norm,
    head_stage: HeadStage,
    feed_forward_norm: Norm,
}

pub(crate) fn convert(
    checkpoint: ModelCheckpoint,
    config: &ModelConfig,
    loader: LoaderVersion,
    folders: &Folders,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<ConvertedModel, Error> {
    // The small tensors and all shapes come first, so that a checkpoint is refused before the long work.
    let shape = config.shape;
    let layout = checkpoint.layout;
    let mut constants = Vec::new();
    for layer in 0..shape.layers {
        constants.push(LayerConstants {
            attention_norm: read_norm(&checkpoint, config, &layout.weight(layer, LayerTensor::AttentionNorm))?,
            head_stage: heads::stage(&checkpoint, config, layer)?,
            feed_forward_norm: read_norm(&checkpoint, config, &layout.weight(layer, LayerTensor::FeedForwardNorm))?,
        });
    }
    let final_norm = read_norm(&checkpoint, config, layout.final_norm())?;
    let rope_steps = heads::rope_steps(&checkpoint, config)?;
    let specs = matrices::specs(&checkpoint, config, loader)?;
    if loader == LoaderVersion::Current {
        checkpoint.refuse_unused()?;
    }
    let weight_format = weight_format(layout, &specs);

    let checkpoint = Arc::new(checkpoint);
    let ConvertedWeights { linears, source_sha256, fingerprint, file_name } =
        cache::open(folders, Arc::clone(&checkpoint), specs, progress)?;
    let mut linears = linears.into_iter();
    let mut next = || linears.next().expect("there is one matrix per spec");
    let embedding = next();
    let layer = |LayerConstants { attention_norm, head_stage, feed_forward_norm }| Layer {
        attention_norm,
        qkv: take_qkv(&shape, &mut next),
        attention: Attention { head_stage, rope_steps: rope_steps.clone(), window: shape.context as u32 },
        output: next(),
        output_norm: None,
        feed_forward_norm,
        gate_up: next(),
        down: next(),
        down_norm: None,
    };
    let layers = constants.into_iter().map(layer).collect();
    let weights = Weights { embedding, layers, final_norm, head: linears.next(), gate: Gate::Silu };
    let matrices = MatrixFacts { fingerprint: fingerprint.into(), is_head_tied: weights.head.is_none() };
    let conversion = Conversion { file_name, outline: Outline::of(&checkpoint, matrices)? };
    Ok(ConvertedModel {
        plan: Plan::new(shape, weights)?,
        weights_digest: hex::encode(source_sha256),
        weight_format,
        conversion,
    })
}

/// As many matrices as hold a layer's queries, keys and values.
fn take_qkv(shape: &Shape, mut next: impl FnMut() -> Linear) -> Vec<Linear> {
    let mut parts = Vec::new();
    while parts.iter().map(Linear::outputs).sum::<usize>() < shape.qkv_width() {
        parts.push(next());
    }
    parts
}

fn weight_format(layout: Layout, specs: &[MatrixSpec]) -> String {
    if layout == Layout::Safetensors {
        return INT8.into();
    }
    let names: BTreeSet<String> = specs.iter().flat_map(MatrixSpec::tensor_types).map(ToString::to_string).collect();
    Vec::from_iter(names).join("+")
}

fn read_norm(checkpoint: &ModelCheckpoint, config: &ModelConfig, name: &str) -> Result<Norm, Error> {
    Ok(quantize::norm(&checkpoint.read_vector(name, config.shape.hidden)?, config.norm_epsilon))
}
