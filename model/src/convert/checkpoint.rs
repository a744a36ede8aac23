//! Reads the tensors of one or more safetensors or GGUF files as integers, a few rows at a time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::layout::Layout;
use super::outline::MatrixFacts;
use super::shard::{CHUNK_BYTES, Shard};
use crate::gguf::Part;
use crate::tensor::{BlockType, FileTensor, Groups, TensorType};
use crate::{Error, shards};

/// How many unused tensors a refusal names.
const MAX_NAMED_TENSORS: usize = 8;

pub(crate) struct ModelCheckpoint {
    pub(super) layout: Layout,
    /// The folder, or the first GGUF file.
    path: PathBuf,
    /// Sorted by name.
    pub(super) shards: Vec<Shard>,
    tensors: BTreeMap<String, TensorUse>,
    /// If it was made from an outline.
    pub(super) absent_matrices: Option<MatrixFacts>,
}

struct TensorUse {
    shard: usize,
    is_used: AtomicBool,
}

impl ModelCheckpoint {
    pub(crate) fn open_safetensors(folder: &Path) -> Result<Self, Error> {
        let shards = shards::files(folder)?.into_iter().map(|name| Shard::open_safetensors(folder, name));
        Self::new(Layout::Safetensors, folder, shards.collect::<Result<_, _>>()?)
    }

    /// `path` is that of the first part.
    pub(crate) fn from_gguf(path: &Path, parts: Vec<Part>) -> Result<Self, Error> {
        let mut shards: Vec<Shard> = parts.into_iter().map(Shard::from_gguf).collect();
        // A single file's name is in no digest, so all its copies may share their converted weights.
        if let [shard] = &mut shards[..] {
            shard.name.clear();
        }
        Self::new(Layout::Gguf, path, shards)
    }

    pub(super) fn new(layout: Layout, path: &Path, shards: Vec<Shard>) -> Result<Self, Error> {
        let mut tensors = BTreeMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for name in shard.tensors.keys() {
                // So the shards alone decide the answers, and the digest need not cover their index.
                if let Some(other) = tensors.insert(name.clone(), TensorUse { shard: index, is_used: false.into() }) {
                    let detail = format!("the tensor {name} is also in {}", shards[other.shard].name);
                    return Err(Error::malformed(&shard.path, detail));
                }
            }
        }
        Ok(Self { layout, path: path.into(), shards, tensors, absent_matrices: None })
    }

    /// A hash of all names and bytes, which is quick enough to take at every load. Sizes and times would
    /// not show a file that was damaged, or replaced by a tool that keeps them.
    pub(super) fn fingerprint(&self) -> Result<blake3::Hash, Error> {
        let mut fingerprint = blake3::Hasher::new();
        for shard in &self.shards {
            let hash = |chunk| Ok(blake3::hash(&shard.chunk(0..shard.file_bytes, chunk)?).into());
            let chunks = (0..shard.file_bytes.div_ceil(CHUNK_BYTES)).into_par_iter();
            let hashes: Vec<[u8; 32]> = chunks.map(hash).collect::<Result<_, Error>>()?;
            fingerprint.update(format!("{} {}\n", shard.name, shard.file_bytes).as_bytes());
            fingerprint.update(hashes.as_flattened());
        }
        Ok(fingerprint.finalize())
    }

    pub(super) fn refuse_change_since(&self, fingerprint: blake3::Hash) -> Result<(), Error> {
        if self.fingerprint()? != fingerprint {
            return Err(Error::malformed(&self.path, "the weights changed while they were converted; try again"));
        }
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The tensors whose names start with one of these count as used.
    pub(super) fn pass_over(&self, prefixes: &[&str]) {
        for (name, tensor) in &self.tensors {
            if prefixes.iter().any(|prefix| name.starts_with(prefix)) {
                tensor.is_used.store(true, Ordering::Relaxed);
            }
        }
    }

    /// Whether two tensors have the same type, shape and bytes. Both then count as used.
    pub(super) fn is_copy(&self, name: &str, other_name: &str) -> Result<bool, Error> {
        let (shard, FileTensor { tensor_type, shape, span }) = self.find(name)?;
        let (other_shard, other) = self.find(other_name)?;
        if *tensor_type != other.tensor_type || *shape != other.shape {
            return Ok(false);
        }
        if let Some(matrices) = self.absent_matrices {
            return Ok(matrices.is_head_tied);
        }
        for chunk in 0..(span.end - span.start).div_ceil(CHUNK_BYTES) {
            if shard.chunk(span.clone(), chunk)? != other_shard.chunk(other.span.clone(), chunk)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A tensor that nothing has read belongs to a step that the plan lacks, so the answers would be wrong.
    pub(super) fn refuse_unused(&self) -> Result<(), Error> {
        // Older checkpoints saved RoPE's frequencies, which follow from the config.
        let is_unused = |(name, tensor): &(&String, &TensorUse)| {
            !tensor.is_used.load(Ordering::Relaxed) && !name.ends_with(".inv_freq")
        };
        let unused: Vec<&str> = self.tensors.iter().filter(is_unused).map(|(name, _)| &**name).collect();
        if unused.is_empty() {
            return Ok(());
        }
        let (named, others) = unused.split_at(unused.len().min(MAX_NAMED_TENSORS));
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        Err(Error::Unsupported(format!(
            "the model has tensors that its {} has no use for, so it would give wrong answers: {}{others}",
            self.layout.settings(),
            named.join(", ").escape_debug()
        )))
    }

    /// The SHA-256 of the one file, or of what `sha256sum` prints for the shards.
    pub(super) fn sha256(&self) -> Result<[u8; 32], Error> {
        if let [shard] = &self.shards[..] {
            return shard.sha256();
        }
        let lines =
            self.shards.par_iter().map(|shard| Ok(format!("{}  {}\n", hex::encode(shard.sha256()?), shard.name)));
        Ok(Sha256::digest(lines.collect::<Result<String, Error>>()?).into())
    }

    /// The type of a tensor, which must be one that can be read and must have this shape.
    pub(super) fn check(&self, name: &str, shape: &[usize]) -> Result<&TensorType, Error> {
        let (shard, tensor) = self.find(name)?;
        if tensor.shape != shape {
            let detail = format!("has shape {:?}, but {} implies {shape:?}", tensor.shape, self.layout.settings());
            return Err(fault(shard, name, &detail));
        }
        match &tensor.tensor_type {
            TensorType::Other(other) => {
                Err(Error::Unsupported(format!("the tensor {name} is {other}; use BF16, F16 or F32")))
            }
            readable => Ok(readable),
        }
    }

    /// A range of the values of a tensor of this shape, in Q32.
    pub(super) fn read(&self, name: &str, shape: &[usize], values: Range<usize>) -> Result<Vec<i64>, Error> {
        let float_type = match *self.check(name, shape)? {
            TensorType::Float(float_type) => float_type,
            TensorType::Blocks(block_type) => return Ok(self.read_groups(name, block_type, values)?.weights_q32()),
            TensorType::Other(_) => unreachable!("the check refuses it"),
        };
        let (shard, tensor) = self.find(name)?;
        let start = tensor.span.start + (values.start * float_type.value_bytes()) as u64;
        let decoded = float_type.decode_q32(&shard.read(start, values.len() * float_type.value_bytes())?);
        decoded.ok_or_else(|| fault(shard, name, "holds a value that is not finite, or not below 16384"))
    }

    /// All of a tensor with one dimension, in Q32.
    pub(super) fn read_vector(&self, name: &str, width: usize) -> Result<Vec<i64>, Error> {
        self.read(name, &[width], 0..width)
    }

    /// Whole rows of a tensor that [`Self::check`] has found to be of this type.
    pub(super) fn read_groups(&self, name: &str, block_type: BlockType, values: Range<usize>) -> Result<Groups, Error> {
        let (shard, tensor) = self.find(name)?;
        let size_bytes = |weights: usize| weights / block_type.block_len() * block_type.block_bytes();
        let bytes = shard.read(tensor.span.start + size_bytes(values.start) as u64, size_bytes(values.len()))?;
        let detail = "holds a scale that is not finite, or that allows weights of 8192 or more";
        block_type.decode(&bytes).ok_or_else(|| fault(shard, name, detail))
    }

    /// Notes that the tensor is used.
    fn find(&self, name: &str) -> Result<(&Shard, &FileTensor), Error> {
        let missing = || Error::malformed(&self.path, format!("the tensor {name} is missing"));
        let tensor = self.tensors.get(name).ok_or_else(missing)?;
        tensor.is_used.store(true, Ordering::Relaxed);
        let shard = &self.shards[tensor.shard];
        Ok((shard, &shard.tensors[name]))
    }
}

fn fault(shard: &Shard, name: &str, detail: &str) -> Error {
    Error::malformed(&shard.path, format!("the tensor {name} {detail}"))
}
