//! The file of converted weights, which is named after the content of its checkpoint and the matrices made of it.
//!
//! It holds each matrix's rows and then its scales, the SHA-256 of the checkpoint, and a
//! checksum: the BLAKE3 of all that, with each block of rows replaced by its own BLAKE3. It appears
//! whole or not at all. It is checked when it is opened, and a block again whenever a fabric reads it.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use joulemux_kernels::ARITHMETIC_VERSION;
use joulemux_kernels::decode::{Linear, Scale};
use joulemux_util::fs::parent_dir;
use joulemux_util::thread::thread_name;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::cached_weights::{CacheFiles, CachedWeights, MatrixExtent};
use super::checkpoint::ModelCheckpoint;
use super::matrices::MatrixSpec;
use crate::files::{commit_to_cache, create_in_cache, lock_file};
use crate::{Error, Folders, Progress};

/// Conversion works on this many blocks at a time, so that it needs little memory.
const BLOCKS_PER_BATCH: usize = 64;

pub(super) struct ConvertedWeights {
    pub(super) linears: Vec<Linear>,
    pub(super) source_sha256: [u8; 32],
    pub(super) fingerprint: blake3::Hash,
    pub(super) file_name: String,
}

/// Whether a file in the folder of converted weights is one of them.
pub(crate) fn is_converted_file(name: &str) -> bool {
    name.strip_suffix(".bin").is_some_and(|key| key.len() == 64 && key.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// One matrix for each spec, from the cache or else converted into it.
pub(super) fn open(
    folders: &Folders,
    checkpoint: Arc<ModelCheckpoint>,
    specs: Vec<MatrixSpec>,
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<ConvertedWeights, Error> {
    let folder = &folders.converted;
    let pool = rayon::ThreadPoolBuilder::new().thread_name(|_| thread_name("convert")).build();
    let pool = pool.map_err(|error| Error::file(folder)(io::Error::other(error)))?;
    let fingerprint = match checkpoint.absent_matrices {
        Some(matrices) => matrices.fingerprint.into(),
        None => pool.install(|| checkpoint.fingerprint())?,
    };
    // The specs hold all of the config that conversion uses, so a change to the rest of it converts nothing again.
    let mut key = Sha256::new_with_prefix(ARITHMETIC_VERSION.to_le_bytes()).chain_update(fingerprint.as_bytes());
    for spec in &specs {
        spec.add_to_key(&mut key);
    }
    let key = hex::encode(key.finalize());
    let file_name = format!("{key}.bin");
    let path = folder.join(&file_name);
    let convert = |fault| {
        if checkpoint.absent_matrices.is_some() {
            return Err(Error::file(&path)(fault));
        }
        // Whoever holds the lock is making this very file. Without a lock, the work is merely done twice.
        let _lock = lock_file(&folders.catalog.join("locks").join(&key));
        check(&path, &specs).or_else(|_| {
            write(&path, &checkpoint, fingerprint, &specs, progress)?;
            check(&path, &specs).map_err(Error::file(&path))
        })
    };
    let VerifiedCache { file, matrices, source_sha256 } = pool.install(|| check(&path, &specs).or_else(convert))?;
    let files = Arc::new(CacheFiles::new(file, path, checkpoint));
    let linear = |(spec, (matrix, scales)): (MatrixSpec, _)| Linear {
        inputs: spec.inputs,
        format: spec.format,
        scales,
        source: Arc::new(CachedWeights { files: Arc::clone(&files), spec, matrix }),
    };
    Ok(ConvertedWeights {
        linears: specs.into_iter().zip(matrices).map(linear).collect(),
        source_sha256,
        fingerprint,
        file_name,
    })
}

struct VerifiedCache {
    file: File,
    matrices: Vec<(MatrixExtent, Vec<Scale>)>,
    source_sha256: [u8; 32],
}

fn check(path: &Path, specs: &[MatrixSpec]) -> io::Result<VerifiedCache> {
    let file = File::open(path)?;
    let mut checksum = blake3::Hasher::new();
    let mut matrices = Vec::new();
    let mut start = 0;
    for spec in specs {
        let matrix = MatrixExtent::hash(&file, start, spec)?;
        start += spec.size_bytes();
        let mut scales = vec![Scale { multiplier: 0, shift: 0 }; spec.outputs()];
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
    Ok(VerifiedCache { file, matrices, source_sha256 })
}

fn write(
    path: &Path,
    checkpoint: &ModelCheckpoint,
    fingerprint: blake3::Hash,
    specs: &[MatrixSpec],
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<(), Error> {
    let file = create_in_cache(path).map_err(|error| {
        let fix = format!("{error}; set JOULEMUX_CACHE to a folder that can hold converted models");
        Error::file(parent_dir(path))(io::Error::new(error.kind(), fix))
    })?;
    let mut file = BufWriter::with_capacity(1 << 20, file);
    let mut append = |bytes: &[u8]| file.write_all(bytes).map_err(Error::file(path));
    let (checksum, source_sha256) =
        rayon::join(|| write_matrices(&mut append, checkpoint, specs, progress), || checkpoint.sha256());
    let mut checksum = checksum?;
    let source_sha256 = source_sha256?;
    checkpoint.refuse_change_since(fingerprint)?;
    append(&source_sha256)?;
    append(checksum.update(&source_sha256).finalize().as_bytes())?;
    let file = file.into_inner().map_err(|error| Error::file(path)(error.into_error()))?;
    commit_to_cache(file).map_err(Error::file(path))
}

/// Returns the checksum so far.
fn write_matrices(
    append: &mut impl FnMut(&[u8]) -> Result<(), Error>,
    checkpoint: &ModelCheckpoint,
    specs: &[MatrixSpec],
    progress: &(dyn Fn(Progress<'_>) + Sync),
) -> Result<blake3::Hasher, Error> {
    let mut checksum = blake3::Hasher::new();
    let total_bytes = specs.iter().map(MatrixSpec::size_bytes).sum();
    let mut done_bytes = 0;
    for spec in specs {
        let mut scales = Vec::new();
        for first in (0..spec.blocks()).step_by(BLOCKS_PER_BATCH) {
            let batch = (first..spec.blocks().min(first + BLOCKS_PER_BATCH)).into_par_iter();
            let blocks: Vec<_> = batch.map(|block| spec.convert(checkpoint, block)).collect::<Result<_, _>>()?;
            for (words, block_scales) in blocks {
                append(cast_slice(&words))?;
                checksum.update(blake3::hash(cast_slice(&words)).as_bytes());
                scales.extend(block_scales);
                done_bytes += size_of_val(&words[..]) as u64;
            }
            progress(Progress { task: "converting the weights", done_bytes, total_bytes });
        }
        append(cast_slice(&scales))?;
        checksum.update(cast_slice(&scales));
    }
    Ok(checksum)
}
