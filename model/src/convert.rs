//! Makes the plan of a checkpoint.

use std::path::Path;

use joulemux_kernels::decode::{Layer, Plan, Weights};

use crate::cache::{self, Converted};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::model::Reading;
use crate::recipe::recipes;
use crate::{Error, Progress, heads, quantize, shards};

/// The plan of the model in `folder`, and the digest of its weights.
pub(crate) fn convert(
    folder: &Path,
    config: &Config,
    reading: Reading,
    cache_folder: &Path,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<(Plan, String), Error> {
    let checkpoint = Checkpoint::open(folder)?;
    // The small tensors and all shapes come first, so that a checkpoint is refused before the long work.
    let shape = config.shape;
    let norm = |name: &str| {
        let gain = checkpoint.read(&format!("model.{name}.weight"), &[shape.hidden], 0..shape.hidden)?;
        Ok::<_, Error>(quantize::norm(&gain, config.norm_epsilon))
    };
    let constants = |layer| {
        let norm = |name| norm(&format!("layers.{layer}.{name}_layernorm"));
        Ok((norm("input")?, heads::stage(&checkpoint, config, layer)?, norm("post_attention")?))
    };
    let constants = (0..shape.layers).map(constants).collect::<Result<Vec<_>, Error>>()?;
    let final_norm = norm("norm")?;
    let recipes = recipes(&checkpoint, config, reading)?;
    recipes.iter().try_for_each(|recipe| recipe.check(&checkpoint))?;
    if reading == Reading::Current {
        checkpoint.refuse_unused()?;
        shards::refuse_adapter(folder)?;
    }

    let Converted { linears, source_sha256 } = cache::open(cache_folder, checkpoint, recipes, config, progress)?;
    let mut linears = linears.into_iter();
    let mut next = || linears.next().expect("there is one matrix per recipe");
    let embedding = next();
    let layer = |(attention_norm, head_stage, feed_forward_norm)| Layer {
        attention_norm,
        qkv: next(),
        head_stage,
        output: next(),
        feed_forward_norm,
        gate_up: next(),
        down: next(),
    };
    let layers = constants.into_iter().map(layer).collect();
    let weights =
        Weights { embedding, layers, final_norm, head: linears.next(), rope_steps: config.rope_steps.clone() };
    Ok((Plan::new(shape, weights)?, hex::encode(source_sha256)))
}
