//! Reads the tensors of one or more safetensors files as Q32 integers, a few rows at a time.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use joulemux_kernels::fixed::round_shift;
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

use crate::{Error, shards};

const MAX_HEADER_BYTES: u64 = 100 << 20;
/// Weights are below 2^14, so that a rotated Q32 row stays far inside 64 bits.
const MAX_EXPONENT: i32 = 13;

pub(crate) struct Checkpoint {
    folder: PathBuf,
    /// Sorted by name.
    shards: Vec<Shard>,
    shard_of_tensor: HashMap<String, usize>,
}

impl Checkpoint {
    pub(crate) fn open(folder: &Path) -> Result<Self, Error> {
        let shards = shards::files(folder)?.into_iter().map(|name| Shard::open(folder, name));
        let (shards, mut shard_of_tensor) = (shards.collect::<Result<Vec<_>, _>>()?, HashMap::new());
        for (index, shard) in shards.iter().enumerate() {
            for tensor in shard.metadata.offset_keys() {
                // So the shards alone decide the answers, and the digest need not cover their index.
                if let Some(other) = shard_of_tensor.insert(tensor.clone(), index) {
                    let detail = format!("the tensor {tensor} is also in {}", shards[other].name);
                    return Err(Error::malformed(&shard.path, detail));
                }
            }
        }
        Ok(Self { folder: folder.into(), shards, shard_of_tensor })
    }

    /// Changes when a file is replaced or written to, without reading it.
    pub(crate) fn identity(&self) -> Result<String, Error> {
        self.shards.iter().map(Shard::identity).collect()
    }

    /// The SHA-256 of the one file, or of what `sha256sum` prints for the shards.
    pub(crate) fn sha256(&self) -> Result<[u8; 32], Error> {
        if let [shard] = &self.shards[..] {
            return shard.sha256();
        }
        let lines =
            self.shards.par_iter().map(|shard| Ok(format!("{}  {}\n", hex::encode(shard.sha256()?), shard.name)));
        Ok(Sha256::digest(lines.collect::<Result<String, Error>>()?).into())
    }

    /// A range of the values of a tensor, which must have this shape.
    pub(crate) fn read(&self, name: &str, shape: &[usize], values: Range<usize>) -> Result<Vec<i64>, Error> {
        let missing = || Error::malformed(&self.folder, format!("the tensor {name} is missing"));
        self.shards[*self.shard_of_tensor.get(name).ok_or_else(missing)?].read(name, shape, values)
    }
}

struct Shard {
    name: String,
    path: PathBuf,
    file: File,
    metadata: Metadata,
    data_start: u64,
}

impl Shard {
    fn open(folder: &Path, name: String) -> Result<Self, Error> {
        let path = &folder.join(&name);
        let file = File::open(path).map_err(Error::file(path))?;
        let file_bytes = file.metadata().map_err(Error::file(path))?.len();
        let damaged = |detail: String| Error::malformed(path, format!("not a whole safetensors file: {detail}"));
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
        Ok(Self { name, path: path.into(), file, metadata, data_start })
    }

    fn identity(&self) -> Result<String, Error> {
        let describe = || {
            let metadata = self.file.metadata()?;
            Ok(format!("{:?} {} {:?}", self.path.canonicalize()?, metadata.len(), metadata.modified()?))
        };
        describe().map_err(Error::file(&self.path))
    }

    fn sha256(&self) -> Result<[u8; 32], Error> {
        let (mut digest, mut buffer, mut offset) = (Sha256::new(), vec![0; 1 << 20], 0);
        loop {
            match self.file.read_at(&mut buffer, offset).map_err(Error::file(&self.path))? {
                0 => return Ok(digest.finalize().into()),
                read => {
                    digest.update(&buffer[..read]);
                    offset += read as u64;
                }
            }
        }
    }

    fn read(&self, name: &str, shape: &[usize], values: Range<usize>) -> Result<Vec<i64>, Error> {
        let fault = |detail: String| Error::malformed(&self.path, format!("the tensor {name} {detail}"));
        let info = self.metadata.info(name).expect("the shard lists the tensor");
        if info.shape != shape {
            return Err(fault(format!("has shape {:?}, but config.json implies {shape:?}", info.shape)));
        }
        let value_bytes = info.dtype.bitsize() / 8;
        let mut bytes = vec![0; values.len() * value_bytes];
        let offset = self.data_start + (info.data_offsets.0 + values.start * value_bytes) as u64;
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
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn any_f32_is_rounded_to_q32_or_refused(bits: u32) {
            prop_assert_eq!(to_q32([bits].into_iter(), 8, 23), expected(f32::from_bits(bits).into()));
        }
    }
}
