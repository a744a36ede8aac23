//! Gives a fabric the rows of a converted matrix, exactly as they were when the model was loaded.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Once};

use bytemuck::{cast_slice, cast_slice_mut};
use joulemux_kernels::decode::WeightSource;
use rayon::prelude::*;

use super::checkpoint::ModelCheckpoint;
use super::matrices::{BLOCK_ROWS, MatrixSpec};

const WORD_BYTES: usize = size_of::<u32>();

/// Reading, not mapping, keeps the file out of the memory of a process that packs its own copy.
pub(super) struct CacheFiles {
    converted: File,
    path: PathBuf,
    /// Kept open to convert a damaged block again.
    checkpoint: Arc<ModelCheckpoint>,
    warning: Once,
}

impl CacheFiles {
    pub(super) fn new(converted: File, path: PathBuf, checkpoint: Arc<ModelCheckpoint>) -> Self {
        Self { converted, path, checkpoint, warning: Once::new() }
    }
}

/// Where a matrix lies in the file, and what it held.
pub(super) struct MatrixExtent {
    start: u64,
    pub(super) block_hashes: Vec<[u8; 32]>,
}

impl MatrixExtent {
    pub(super) fn hash(file: &File, start: u64, spec: &MatrixSpec) -> io::Result<Self> {
        let hash = |block| {
            let span = span(spec, block);
            let mut bytes = vec![0; span.len() * WORD_BYTES];
            file.read_exact_at(&mut bytes, start + (span.start * WORD_BYTES) as u64)?;
            Ok(blake3::hash(&bytes).into())
        };
        Ok(Self { start, block_hashes: (0..spec.blocks()).into_par_iter().map(hash).collect::<io::Result<_>>()? })
    }
}

/// The offsets of a block's words in its matrix.
fn span(spec: &MatrixSpec, block: usize) -> Range<usize> {
    block * BLOCK_ROWS * spec.row_words()..spec.outputs().min((block + 1) * BLOCK_ROWS) * spec.row_words()
}

pub(super) struct CachedWeights {
    pub(super) files: Arc<CacheFiles>,
    pub(super) spec: MatrixSpec,
    pub(super) matrix: MatrixExtent,
}

impl WeightSource for CachedWeights {
    fn read(&self, mut offset: usize, mut words: &mut [u32]) -> io::Result<()> {
        while !words.is_empty() {
            let block = offset / (BLOCK_ROWS * self.spec.row_words());
            let span = span(&self.spec, block);
            let (wanted, rest) = words.split_at_mut(words.len().min(span.end - offset));
            if wanted.len() == span.len() {
                self.read_block(block, wanted)?;
            } else {
                let mut whole = vec![0; span.len()];
                self.read_block(block, &mut whole)?;
                wanted.copy_from_slice(&whole[offset - span.start..][..wanted.len()]);
            }
            offset = span.end;
            words = rest;
        }
        Ok(())
    }
}

impl CachedWeights {
    /// A repair takes no lock and no thread, since fabrics read from the threads of their own pools.
    fn read_block(&self, block: usize, words: &mut [u32]) -> io::Result<()> {
        let CacheFiles { converted, path, checkpoint, warning } = &*self.files;
        let position = self.matrix.start + (span(&self.spec, block).start * WORD_BYTES) as u64;
        let is_intact = |words: &[u32]| blake3::hash(cast_slice(words)) == self.matrix.block_hashes[block];
        if converted.read_exact_at(cast_slice_mut(words), position).is_ok() && is_intact(words) {
            return Ok(());
        }
        let again = self.spec.convert(checkpoint, block).ok().filter(|(again, _)| is_intact(again));
        let Some((again, _)) = again else {
            let detail = "is damaged, and the model's own files have changed too; load the model again";
            return Err(io::Error::new(io::ErrorKind::InvalidData, format!("{} {detail}", path.display())));
        };
        words.copy_from_slice(&again);
        // A file that cannot be repaired only costs this conversion at each read.
        let repaired =
            File::options().write(true).open(path).and_then(|file| file.write_all_at(cast_slice(words), position));
        warning.call_once(|| {
            let path = path.display();
            tracing::warn!(%path, mended = repaired.is_ok(), "converted weights were damaged, and were converted again");
        });
        Ok(())
    }
}
