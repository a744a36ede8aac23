//! Makes the plan of a checkpoint.

mod cache;
mod cached_weights;
mod checkpoint;
mod constants;
mod float_pass;
mod heads;
mod layout;
mod matrices;
mod outline;
mod quantize;
mod shard;
mod source;

use std::collections::BTreeSet;
use std::sync::Arc;

use joulemux_kernels::decode::{Plan, Weights};

use self::cache::ConvertedWeights;
pub(crate) use self::cache::is_converted_file;
pub(crate) use self::checkpoint::ModelCheckpoint;
use self::constants::LayerConstants;
pub use self::float_pass::FloatModel;
use self::matrices::MatrixSpec;
use self::outline::MatrixFacts;
pub(crate) use self::outline::{Outline, OutlineIndex};
use self::source::Source;
use crate::config::ModelConfig;
use crate::digests::LoaderVersion;
use crate::{Error, Folders, Progress};

/// What receipts call weights that have been converted to it.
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

pub(crate) fn convert(
    checkpoint: ModelCheckpoint,
    config: &ModelConfig,
    loader: LoaderVersion,
    folders: &Folders,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<ConvertedModel, Error> {
    // The small tensors and all shapes come first, so that a checkpoint is refused before the long work.
    let shape = config.shape;
    let source = Source::new(&checkpoint, config);
    let constants = (0..shape.layers).map(|layer| LayerConstants::read(&source, layer));
    let constants: Vec<LayerConstants> = constants.collect::<Result<_, _>>()?;
    let final_norm = constants::final_norm(&source)?;
    let specs = matrices::specs(&source, loader)?;
    if loader == LoaderVersion::Current {
        checkpoint.refuse_unused()?;
    }
    let weight_format = weight_format(&specs);

    let checkpoint = Arc::new(checkpoint);
    let ConvertedWeights { linears, source_sha256, fingerprint, file_name } =
        cache::open(folders, Arc::clone(&checkpoint), specs, progress)?;
    let mut linears = linears.into_iter();
    let mut next = || linears.next().expect("there is one matrix per spec");
    let embedding = next();
    let layers = constants.into_iter().map(|layer| layer.into_layer(&shape, &mut next)).collect();
    let weights = Weights { embedding, layers, final_norm, head: linears.next(), gate: config.family.gate };
    let matrices = MatrixFacts { fingerprint: fingerprint.into(), is_head_tied: weights.head.is_none() };
    let conversion = Conversion { file_name, outline: Outline::of(&checkpoint, matrices)? };
    Ok(ConvertedModel {
        plan: Plan::new(shape, weights)?,
        weights_digest: hex::encode(source_sha256),
        weight_format,
        conversion,
    })
}

fn weight_format(specs: &[MatrixSpec]) -> String {
    let names: BTreeSet<String> = specs.iter().flat_map(MatrixSpec::format_names).collect();
    Vec::from_iter(names).join("+")
}
