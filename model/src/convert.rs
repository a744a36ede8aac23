//! Which tensors of a checkpoint make each matrix of the plan.

use std::ops::Range;
use std::path::Path;

use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_kernels::decode::{Layer, Plan, Scale, Weights};
use joulemux_kernels::tables::{LN_2, LOG2_E, ONE};
use rayon::prelude::*;

use crate::cache::{self, Converted, Writer};
use crate::checkpoint::Checkpoint;
use crate::config::{Config, Family};
use crate::model::sha256_hex;
use crate::{Error, Progress, heads, quantize};

/// Conversion works on this many rows at a time, so that it needs little memory.
const ROWS_PER_BATCH: usize = 1024;
const ROWS_PER_TASK: usize = 16;

/// A tensor, its row count, and the constant in Q60 that its scales absorb.
type Part = (String, usize, i128);

/// One matrix of the plan: groups of tensors, one group after another. The tensors of a group are
/// equally tall and take turns row by row.
struct Recipe {
    inputs: usize,
    groups: Vec<Vec<Part>>,
}

impl Recipe {
    fn outputs(&self) -> usize {
        self.groups.iter().flatten().map(|(_, rows, _)| rows).sum()
    }
}

/// The embedding, four matrices per layer, and the head unless it is tied.
fn recipes(config: &Config) -> Vec<Recipe> {
    let shape = &config.shape;
    let plain = |name: String, outputs, inputs| Recipe { inputs, groups: vec![vec![(name, outputs, ONE)]] };
    // A norm would cancel the factor, so there its gain takes it.
    let query_factor = if config.family == Family::Qwen3 { ONE } else { heads::score_factor(shape.head_dim) };
    let mut recipes = vec![plain("model.embed_tokens.weight".into(), shape.vocabulary, shape.hidden)];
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
    recipes.extend((!config.tied_head).then(|| plain("lm_head.weight".into(), shape.vocabulary, shape.hidden)));
    recipes
}

/// The plan of the model in `folder`, and the digest of its weights.
pub(crate) fn convert(
    folder: &Path,
    config: &Config,
    cache_folder: &Path,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<(Plan, String), Error> {
    let checkpoint = Checkpoint::open(folder)?;
    // The small tensors come first, so that a checkpoint which lacks one is refused before the long work.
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

    let Converted { linears, source_sha256 } = matrices(&checkpoint, config, cache_folder, progress)?;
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

/// One matrix for each recipe, from the cache or else converted into it.
fn matrices(
    checkpoint: &Checkpoint,
    config: &Config,
    cache_folder: &Path,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<Converted, Error> {
    let recipes = recipes(config);
    // Reading nothing still checks a tensor's name, shape and type.
    for recipe in &recipes {
        for (name, height, _) in recipe.groups.iter().flatten() {
            checkpoint.read(name, &[*height, recipe.inputs], 0..0)?;
        }
    }
    let sizes: Vec<_> = recipes.iter().map(|recipe| (recipe.outputs(), recipe.inputs)).collect();
    let key = format!("{ARITHMETIC_VERSION} {} {}", config.digest, checkpoint.identity()?);
    let path = cache_folder.join(format!("{}.bin", sha256_hex(key.as_bytes())));
    // Missing or damaged, it is only a cache.
    cache::read(&path, &sizes).or_else(|_| {
        let pool = rayon::ThreadPoolBuilder::new().thread_name(|_| "jmx-convert".into()).build();
        let pool = pool.map_err(|error| Error::file(&path)(std::io::Error::other(error)))?;
        pool.install(|| write_cache(checkpoint, &recipes, &path, progress))?;
        cache::read(&path, &sizes).map_err(Error::file(&path))
    })
}

fn write_cache(
    checkpoint: &Checkpoint,
    recipes: &[Recipe],
    path: &Path,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<(), Error> {
    let write_matrices = || {
        let mut writer = Writer::create(path)?;
        let total_bytes = recipes.iter().map(|recipe| (recipe.outputs() * recipe.inputs) as u64).sum();
        let mut done_bytes = 0;
        for recipe in recipes {
            let mut scales = Vec::new();
            for group in &recipe.groups {
                let height = group[0].1;
                for batch in (0..height).step_by(ROWS_PER_BATCH) {
                    let tasks = (batch..height.min(batch + ROWS_PER_BATCH)).into_par_iter().step_by(ROWS_PER_TASK);
                    let rows = |first| {
                        convert_rows(checkpoint, group, recipe.inputs, first..height.min(first + ROWS_PER_TASK))
                    };
                    for (values, row_scales) in tasks.map(rows).collect::<Result<Vec<_>, _>>()? {
                        writer.write(bytemuck::cast_slice(&values))?;
                        scales.extend(row_scales);
                        done_bytes += values.len() as u64;
                    }
                    progress(Progress { task: "converting the weights", done_bytes, total_bytes });
                }
            }
            writer.write(bytemuck::cast_slice(&scales))?;
        }
        Ok::<_, Error>(writer)
    };
    let (writer, source_sha256) = rayon::join(write_matrices, || checkpoint.sha256());
    writer?.finish(source_sha256?)
}

fn convert_rows(
    checkpoint: &Checkpoint,
    group: &[Part],
    inputs: usize,
    rows: Range<usize>,
) -> Result<(Vec<i8>, Vec<Scale>), Error> {
    let count = rows.len() * group.len();
    let (mut values, mut scales) = (vec![0; count * inputs], vec![Scale { multiplier: 0, shift: 0 }; count]);
    for (turn, (name, height, factor)) in group.iter().enumerate() {
        let mut weights = checkpoint.read(name, &[*height, inputs], rows.start * inputs..rows.end * inputs)?;
        for (row, weights) in (turn..).step_by(group.len()).zip(weights.chunks_exact_mut(inputs)) {
            scales[row] = quantize::row(weights, *factor, &mut values[row * inputs..][..inputs]);
        }
    }
    Ok((values, scales))
}
