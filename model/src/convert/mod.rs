//! Makes the plan of a checkpoint.

mod cache;
mod cached_weights;
mod checkpoint;
mod heads;
mod matrices;
mod quantize;

use std::path::Path;

use joulemux_kernels::decode::{Attention, Gate, HeadStage, Layer, Norm, Plan, Weights};

use self::cache::ConvertedWeights;
use self::checkpoint::ModelCheckpoint;
use crate::config::ModelConfig;
use crate::digests::LoaderVersion;
use crate::{Error, Progress, shards};

/// The parts of a layer that are too small to be cached.
struct LayerConstants {
    attention_norm: Norm,
    head_stage: HeadStage,
    feed_forward_norm: Norm,
}

/// The plan of the model in `folder`, and the digest of its weights.
pub(crate) fn convert(
    folder: &Path,
    config: &ModelConfig,
    loader: LoaderVersion,
    cache_folder: &Path,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<(Plan, String), Error> {
    let checkpoint = ModelCheckpoint::open(folder)?;
    // The small tensors and all shapes come first, so that a checkpoint is refused before the long work.
    let shape = config.shape;
    let mut constants = Vec::new();
    for layer in 0..shape.layers {
        constants.push(LayerConstants {
            attention_norm: read_norm(&checkpoint, config, &format!("layers.{layer}.input_layernorm"))?,
            head_stage: heads::stage(&checkpoint, config, layer)?,
            feed_forward_norm: read_norm(&checkpoint, config, &format!("layers.{layer}.post_attention_layernorm"))?,
        });
    }
    let final_norm = read_norm(&checkpoint, config, "norm")?;
    let specs = matrices::specs(&checkpoint, config, loader)?;
    for spec in &specs {
        spec.check(&checkpoint)?;
    }
    if loader == LoaderVersion::Current {
        checkpoint.refuse_unused()?;
        shards::refuse_adapter(folder)?;
    }

    let ConvertedWeights { linears, source_sha256 } = cache::open(cache_folder, checkpoint, specs, config, progress)?;
    let mut linears = linears.into_iter();
    let mut next = || linears.next().expect("there is one matrix per spec");
    let embedding = next();
    let layer = |LayerConstants { attention_norm, head_stage, feed_forward_norm }| Layer {
        attention_norm,
        qkv: vec![next()],
        attention: Attention { head_stage, rope_steps: config.rope_steps.clone(), window: shape.context as u32 },
        output: next(),
        output_norm: None,
        feed_forward_norm,
        gate_up: next(),
        down: next(),
        down_norm: None,
    };
    let layers = constants.into_iter().map(layer).collect();
    let weights = Weights { embedding, layers, final_norm, head: linears.next(), gate: Gate::Silu };
    Ok((Plan::new(shape, weights)?, hex::encode(source_sha256)))
}

fn read_norm(checkpoint: &ModelCheckpoint, config: &ModelConfig, name: &str) -> Result<Norm, Error> {
    let width = config.shape.hidden;
    let gain = checkpoint.read(&format!("model.{name}.weight"), &[width], 0..width)?;
    Ok(quantize::norm(&gain, config.norm_epsilon))
}
