//! Reads the tensors of one or more safetensors files as Q32 integers, a few rows at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use joulemux_kernels::fixed::round_shift;
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use sha2::{Digest, Sha256};

use crate::files::refuse_lfs_pointer;
use crate::{Error, shards};

const MAX_HEADER_BYTES: u64 = 100 << 20;
/// Whole files and tensors are read in chunks of this size.
const CHUNK_BYTES: u64 = 1 << 20;
/// How many unused tensors a refusal names.
const MAX_NAMED_TENSORS: usize = 8;
/// Weights are below 2^14, so that a rotated Q32 row stays far inside 64 bits.
const MAX_EXPONENT: i32 = 13;

pub(super) struct ModelCheckpoint {
    folder: PathBuf,
    /// Sorted by name.
    shards: Vec<Shard>,
    tensors: BTreeMap<String, TensorUse>,
}

struct TensorUse {
    shard: usize,
    is_used: AtomicBool,
}

impl ModelCheckpoint {
    pub(super) fn open(folder: &Path) -> Result<Self, Error> {
        let shards = shards::files(folder)?.into_iter().map(|name| Shard::open(folder, name));
        let shards = shards.collect::<Result<Vec<_>, _>>()?;
        let mut tensors = BTreeMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for name in shard.metadata.offset_keys() {
                // So the shards alone decide the answers, and the digest need not cover their index.
                if let Some(other) = tensors.insert(name.clone(), TensorUse { shard: index, is_used: false.into() }) {
                    let detail = format!("the tensor {name} is also in {}", shards[other.shard].name);
                    return Err(Error::malformed(&shard.path, detail));
                }
            }
        }
        Ok(Self { folder: folder.into(), shards, tensors })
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
            return Err(Error::malformed(&self.folder, "the weights changed while they were converted; try again"));
        }
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether two tensors have the same type, shape and bytes. Both then count as used.
    pub(super) fn is_copy(&self, name: &str, other_name: &str) -> Result<bool, Error> {
        let shard = self.shard_of(name)?;
        let other_shard = self.shard_of(other_name)?;
        let (info, span) = shard.locate(name);
        let (other_info, other_span) = other_shard.locate(other_name);
        if info.dtype != other_info.dtype || info.shape != other_info.shape {
            return Ok(false);
        }
        for chunk in 0..(span.end - span.start).div_ceil(CHUNK_BYTES) {
            if shard.chunk(span.clone(), chunk)? != other_shard.chunk(other_span.clone(), chunk)? {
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
            "the model has tensors that its config.json has no use for, so it would give wrong answers: {}{others}",
            named.join(", ")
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

    /// A range of the values of a tensor, which must have this shape.
    pub(super) fn read(&self, name: &str, shape: &[usize], values: Range<usize>) -> Result<Vec<i64>, Error> {
        self.shard_of(name)?.read(name, shape, values)
    }

    /// Notes that the tensor is used.
    fn shard_of(&self, name: &str) -> Result<&Shard, Error> {
        let missing = || Error::malformed(&self.folder, format!("the tensor {name} is missing"));
        let tensor = self.tensors.get(name).ok_or_else(missing)?;
        tensor.is_used.store(true, Ordering::Relaxed);
        Ok(&self.shards[tensor.shard])
    }
}

struct Shard {
    name: String,
    path: PathBuf,
    file: File,
    metadata: Metadata,
    data_start: u64,
    file_bytes: u64,
}

impl Shard {
    fn open(folder: &Path, name: String) -> Result<Self, Error> {
        let path = &folder.join(&name);
        let file = File::open(path).map_err(Error::file(path))?;
        let file_bytes = file.metadata().map_err(Error::file(path))?.len();
        let damaged = |detail: String| Error::malformed(path, format!("not a whole safetensors file: {detail}"));
        let mut first_bytes = vec![0; file_bytes.min(64) as usize];
        file.read_exact_at(&mut first_bytes, 0).map_err(Error::file(path))?;
        refuse_lfs_pointer(path, &first_bytes)?;
        let mut length = [0; 8];
        file.read_exact_at(&mut length, 0).map_err(|error| damaged(error.to_string()))?;
        let header_bytes = u64::from_le_bytes(length);
        if header_bytes > MAX_HEADER_BYTES.min(file_bytes - 8) {
            return Err(damaged(format!("its header claims {header_bytes} bytes")));
        }
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8).map_err(Error::file(path))?;
        let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| damaged(error.to_string()))?;
        let data_start = 8 + header_bytes;
        if metadata.data_len() as u64 != file_bytes - data_start {
            let held = file_bytes - data_start;
            return Err(damaged(format!("it holds {held} bytes of tensors, not {}", metadata.data_len())));
        }
        Ok(Self { name, path: path.into(), file, metadata, data_start, file_bytes })
    }

    /// What the header says of a tensor, and where its bytes lie in the file.
    fn locate(&self, name: &str) -> (&TensorInfo, Range<u64>) {
        let info = self.metadata.info(name).expect("the shard lists the tensor");
        (info, self.data_start + info.data_offsets.0 as u64..self.data_start + info.data_offsets.1 as u64)
    }

    fn chunk(&self, span: Range<u64>, index: u64) -> Result<Vec<u8>, Error> {
        let start = span.start + index * CHUNK_BYTES;
        let mut bytes = vec![0; CHUNK_BYTES.min(span.end - start) as usize];
        self.file.read_exact_at(&mut bytes, start).map_err(Error::file(&self.path))?;
        Ok(bytes)
    }

    fn sha256(&self) -> Result<[u8; 32], Error> {
        let mut digest = Sha256::new();
        for chunk in 0..self.file_bytes.div_ceil(CHUNK_BYTES) {
            digest.update(self.chunk(0..self.file_bytes, chunk)?);
        }
        let digest = digest.finalize();
        // The Hugging Face cache names a large file after its SHA-256, which shows damage since its download.
        let blob = self.path.canonicalize().map_err(Error::file(&self.path))?;
        let named = blob.file_name().and_then(|name| hex::decode(name.as_encoded_bytes()).ok());
        let is_blob = blob.parent().is_some_and(|folder| folder.ends_with("blobs"));
        if is_blob && named.is_some_and(|named| named.len() == digest.len() && named[..] != digest[..]) {
            return Err(Error::malformed(
                &blob,
                "it has been damaged since it was downloaded; delete it, and try again",
            ));
        }
        Ok(digest.into())
    }

    fn read(&self, name: &str, shape: &[usize], values: Range<usize>) -> Result<Vec<i64>, Error> {
        let fault = |detail: String| Error::malformed(&self.path, format!("the tensor {name} {detail}"));
        let (info, span) = self.locate(name);
        if info.shape != shape {
            return Err(fault(format!("has shape {:?}, but config.json implies {shape:?}", info.shape)));
        }
        let value_bytes = info.dtype.bitsize() / 8;
        let mut bytes = vec![0; values.len() * value_bytes];
        let offset = span.start + (values.start * value_bytes) as u64;
        self.file.read_exact_at(&mut bytes, offset).map_err(Error::file(&self.path))?;
        let halves = || bytes.as_chunks().0.iter().map(|&half| u32::from(u16::from_le_bytes(half)));
        let converted = match info.dtype {
            Dtype::BF16 => to_q32(halves(), 8, 7),
            Dtype::F16 => to_q32(halves(), 5, 10),
            Dtype::F32 => to_q32(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)), 8, 23),
            other => return Err(Error::Unsupported(format!("the tensor {name} is {other}; use BF16, F16 or F32"))),
        };
        converted.ok_or_else(|| fault("holds a value that is not finite, or not below 16384".into()))
    }
}

/// Decodes floats from their bit patterns, unless one is out of range.
#[inline(always)]
fn to_q32(patterns: impl Iterator<Item = u32>, exponent_bits: u32, mantissa_bits: u32) -> Option<Vec<i64>> {
    let mut largest_exponent = i32::MIN;
    let decode = |bits: u32| {
        let biased = (bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
        let mantissa = (bits & ((1 << mantissa_bits) - 1)) | (biased.min(1) << mantissa_bits);
        let exponent = biased.max(1) as i32 - ((1 << (exponent_bits - 1)) - 1);
        largest_exponent = largest_exponent.max(exponent);
        let magnitude = round_shift(i64::from(mantissa) << (46 - mantissa_bits), 14 - exponent);
        if bits >> (exponent_bits + mantissa_bits) == 0 { magnitude } else { -magnitude }
    };
    let values = patterns.map(decode).collect();
    (largest_exponent <= MAX_EXPONENT).then_some(values)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A float64 holds each of these values, and its product with 2^32, exactly.
    fn expected(value: f64) -> Option<Vec<i64>> {
        (value.abs() < 16_384.0).then(|| vec![(value * 2f64.powi(32)).round() as i64])
    }

    #[test]
    fn every_16_bit_pattern_is_rounded_to_q32_or_refused() {
        for bits in 0..1u32 << 16 {
            assert_eq!(to_q32([bits].into_iter(), 8, 7), expected(f32::from_bits(bits << 16).into()), "bf16 {bits:#x}");
            // Moved into a float32, the bits of an f16 stand for its value over 2^112.
            let f16 = f64::from(f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13)) * 2f64.powi(112);
            assert_eq!(to_q32([bits].into_iter(), 5, 10), expected(f16), "f16 {bits:#x}");
        }
    }

    proptest! {
        #![proptest_config(joulemux_testing::proptest_config(1024))]

        #[test]
        fn any_f32_is_rounded_to_q32_or_refused(bits: u32) {
            prop_assert_eq!(to_q32([bits].into_iter(), 8, 23), expected(f32::from_bits(bits).into()));
        }
    }
}
