//! The file of converted weights, which is named after the content of its checkpoint.
//!
//! It holds each matrix's int8 rows and then its scales, the SHA-256 of the checkpoint, and a
//! checksum: the BLAKE3 of all that, with each block of rows replaced by its own BLAKE3. It appears
//! whole or not at all. It is checked when it is opened, and a block again whenever a fabric reads it.

mod values;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_kernels::decode::{Linear, Scale};
use rayon::prelude::*;

use self::values::{Files, Matrix, MatrixValues};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::draft::{Draft, folder_of};
use crate::model::sha256_hex;
use crate::recipe::Recipe;
use crate::{Error, Progress};

/// Conversion works on this many blocks at a time, so that it needs little memory.
const BLOCKS_PER_BATCH: usize = 64;

pub(crate) struct Converted {
    pub(crate) linears: Vec<Linear>,
    pub(crate) source_sha256: [u8; 32],
}

/// One matrix for each recipe, from the cache or else converted into it.
pub(crate) fn open(
    folder: &Path,
    checkpoint: Checkpoint,
    recipes: Vec<Recipe>,
    config: &Config,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<Converted, Error> {
    let pool = rayon::ThreadPoolBuilder::new().thread_name(|_| "jmx-convert".into()).build();
    let pool = pool.map_err(|error| Error::file(folder)(io::Error::other(error)))?;
    let fingerprint = pool.install(|| checkpoint.fingerprint())?;
    let key = format!("{ARITHMETIC_VERSION} {} {} {fingerprint}", config.digest, recipes.len());
    let path = folder.join(format!("{}.bin", sha256_hex(key.as_bytes())));
    // Missing or damaged, it is only a cache.
    let Checked { file, matrices, source_sha256 } = pool.install(|| {
        check(&path, &recipes).or_else(|_| {
            write(&path, &checkpoint, fingerprint, &recipes, progress)?;
            check(&path, &recipes).map_err(Error::file(&path))
        })
    })?;
    let files = Arc::new(Files::new(file, path, checkpoint));
    let linear = |(recipe, (matrix, scales)): (Recipe, _)| {
        let inputs = recipe.inputs;
        Linear { inputs, scales, source: Arc::new(MatrixValues { files: Arc::clone(&files), recipe, matrix }) }
    };
    Ok(Converted { linears: recipes.into_iter().zip(matrices).map(linear).collect(), source_sha256 })
}

struct Checked {
    file: File,
    matrices: Vec<(Matrix, Vec<Scale>)>,
    source_sha256: [u8; 32],
}

fn check(path: &Path, recipes: &[Recipe]) -> io::Result<Checked> {
    let file = File::open(path)?;
    let mut checksum = blake3::Hasher::new();
    let mut matrices = Vec::new();
    let mut start = 0;
    for recipe in recipes {
        let matrix = Matrix::hash(&file, start, recipe)?;
        start += (recipe.outputs() * recipe.inputs) as u64;
        let mut scales = vec![Scale { multiplier: 0, shift: 0 }; recipe.outputs()];
        file.read_exact_at(cast_slice_mut(&mut scales), start)?;
        start += size_of_val(&scales[..]) as u64;
        checksum.update(matrix.block_hashes.as_flattened()).update(cast_slice(&scales));
        matrices.push((matrix, scales));
    }
    let mut trailer = [[0; 32]; 2];
    file.read_exact_at(trailer.as_flattened_mut(), start)?;
    let [source_sha256, expected] = trailer;
    if checksum.update(&source_sha256).finalize() != expected {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the checksum does not match"));
    }
    Ok(Checked { file, matrices, source_sha256 })
}

fn write(
    path: &Path,
    checkpoint: &Checkpoint,
    fingerprint: blake3::Hash,
    recipes: &[Recipe],
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<(), Error> {
    let draft = Draft::of(path).map_err(|error| {
        let fix = format!("{error}; set JOULEMUX_CACHE to a folder that can hold converted models");
        Error::file(folder_of(path))(io::Error::new(error.kind(), fix))
    })?;
    let mut file = BufWriter::with_capacity(1 << 20, draft);
    let mut append = |bytes: &[u8]| file.write_all(bytes).map_err(Error::file(path));
    let (checksum, source_sha256) =
        rayon::join(|| write_matrices(&mut append, checkpoint, recipes, progress), || checkpoint.sha256());
    let (mut checksum, source_sha256) = (checksum?, source_sha256?);
    checkpoint.refuse_change_since(fingerprint)?;
    append(&source_sha256)?;
    append(checksum.update(&source_sha256).finalize().as_bytes())?;
    let publish = || file.into_inner().map_err(io::IntoInnerError::into_error)?.publish();
    publish().map_err(Error::file(path))
}

/// Returns the checksum so far.
fn write_matrices(
    append: &mut impl FnMut(&[u8]) -> Result<(), Error>,
    checkpoint: &Checkpoint,
    recipes: &[Recipe],
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<blake3::Hasher, Error> {
    let mut checksum = blake3::Hasher::new();
    let total_bytes = recipes.iter().map(|recipe| (recipe.outputs() * recipe.inputs) as u64).sum();
    let mut done_bytes = 0;
    for recipe in recipes {
        let mut scales = Vec::new();
        for first in (0..recipe.blocks()).step_by(BLOCKS_PER_BATCH) {
            let batch = (first..recipe.blocks().min(first + BLOCKS_PER_BATCH)).into_par_iter();
            let blocks: Vec<_> = batch.map(|block| recipe.convert(checkpoint, block)).collect::<Result<_, _>>()?;
            for (values, block_scales) in blocks {
                append(cast_slice(&values))?;
                checksum.update(blake3::hash(cast_slice(&values)).as_bytes());
                scales.extend(block_scales);
                done_bytes += values.len() as u64;
            }
            progress(Progress { task: "converting the weights", done_bytes, total_bytes });
        }
        append(cast_slice(&scales))?;
        checksum.update(cast_slice(&scales));
    }
    Ok(checksum)
}
