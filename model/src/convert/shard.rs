//! One open file of a checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use sha2::{Digest, Sha256};

use crate::Error;
use crate::files::refuse_lfs_pointer;
use crate::gguf::{Header, Part};
use crate::tensor::{FileTensor, TensorType};

const MAX_HEADER_BYTES: u64 = 100 << 20;
/// Whole files and tensors are read in chunks of this size.
pub(super) const CHUNK_BYTES: u64 = 1 << 20;

pub(super) struct Shard {
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) file_bytes: u64,
    pub(super) tensors: BTreeMap<String, FileTensor>,
    bytes: ShardBytes,
}

pub(super) enum ShardBytes {
    File(File),
    /// Parts of a file that has been deleted, by their offsets.
    Kept(BTreeMap<u64, Vec<u8>>),
}

impl ShardBytes {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let parts = match self {
            Self::File(file) => return file.read_exact_at(buffer, offset),
            Self::Kept(parts) => parts,
        };
        let part = parts.range(..=offset).next_back();
        let kept = part.and_then(|(start, part)| part.get((offset - start) as usize..)?.get(..buffer.len()));
        buffer.copy_from_slice(kept.ok_or(io::ErrorKind::NotFound)?);
        Ok(())
    }
}

impl Shard {
    pub(super) fn open_safetensors(folder: &Path, name: String) -> Result<Self, Error> {
        let path = &folder.join(&name);
        let file = File::open(path).map_err(Error::file(path))?;
        let file_bytes = file.metadata().map_err(Error::file(path))?.len();
        Self::from_safetensors(name, path, file_bytes, ShardBytes::File(file))
    }

    pub(super) fn from_safetensors(
        name: String,
        path: &Path,
        file_bytes: u64,
        file: ShardBytes,
    ) -> Result<Self, Error> {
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
        let locate = |info: &TensorInfo| FileTensor {
            tensor_type: TensorType::named(&info.dtype.to_string()),
            shape: info.shape.clone(),
            span: data_start + info.data_offsets.0 as u64..data_start + info.data_offsets.1 as u64,
        };
        let tensors = metadata.tensors().into_iter().map(|(name, info)| (name, locate(info))).collect();
        Ok(Self { name, path: path.into(), file_bytes, tensors, bytes: file })
    }

    pub(super) fn from_gguf(Part { path, file, file_bytes, header }: Part) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        Self { name, path, file_bytes, tensors: header.tensors, bytes: ShardBytes::File(file) }
    }

    pub(super) fn from_kept_gguf(
        name: String,
        path: PathBuf,
        file_bytes: u64,
        kept: BTreeMap<u64, Vec<u8>>,
    ) -> Result<Self, Error> {
        let header = Header::read(&path, kept.get(&0).map_or(&[][..], Vec::as_slice))?;
        Ok(Self { name, path, file_bytes, tensors: header.tensors, bytes: ShardBytes::Kept(kept) })
    }

    pub(super) fn read(&self, start: u64, size_bytes: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; size_bytes];
        self.bytes.read_exact_at(&mut bytes, start).map_err(Error::file(&self.path))?;
        Ok(bytes)
    }

    pub(super) fn chunk(&self, span: Range<u64>, index: u64) -> Result<Vec<u8>, Error> {
        let start = span.start + index * CHUNK_BYTES;
        self.read(start, CHUNK_BYTES.min(span.end - start) as usize)
    }

    pub(super) fn sha256(&self) -> Result<[u8; 32], Error> {
        let mut digest = Sha256::new();
        for chunk in 0..self.file_bytes.div_ceil(CHUNK_BYTES) {
            digest.update(self.chunk(0..self.file_bytes, chunk)?);
        }
        let digest = digest.finalize();
        // Hugging Face's cache and Ollama's name a large file after its SHA-256, which shows damage since its download.
        let blob = self.path.canonicalize().map_err(Error::file(&self.path))?;
        let name = blob.file_name().unwrap_or_default().to_string_lossy();
        let named = hex::decode(name.trim_start_matches("sha256-")).ok();
        let is_blob = blob.parent().is_some_and(|folder| folder.ends_with("blobs"));
        if is_blob && named.is_some_and(|named| named.len() == digest.len() && named[..] != digest[..]) {
            return Err(Error::malformed(
                &blob,
                "it has been damaged since it was downloaded; delete it, and try again",
            ));
        }
        Ok(digest.into())
    }
}
