//! Reads everything in a GGUF file that comes before its tensors' bytes.
//!
//! `gguf-rs-lib` parses it within a budget of memory, and refuses counts that lie and tensors that overlap or repeat.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::reader::{GGUFStreamReader, StreamReaderConfig};
use gguf_rs_lib::tensor::TensorInfo;
use sha2::{Digest, Sha256};

use super::Metadata;
use crate::Error;
use crate::files::refuse_lfs_pointer;
use crate::tensor::{StoredTensor, TensorType};

/// The largest vocabularies take about a third of each of these.
const MAX_METADATA_BYTES: usize = 48 << 20;
const MAX_DECODED_METADATA_BYTES: usize = 128 << 20;
const MAX_TENSORS: usize = 1 << 14;
/// The magic number, the version, and the counts of tensors and of keys.
const START_BYTES: u64 = 24;

pub(crate) struct Header {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
    /// The SHA-256 of the bytes that were read.
    pub(crate) digest: String,
}

struct HashingReader<R> {
    source: R,
    digest: Sha256,
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read_bytes = self.source.read(buffer)?;
        self.digest.update(&buffer[..read_bytes]);
        Ok(read_bytes)
    }
}

impl Header {
    /// `source` may be a download, of which this reads only the start. Errors name `path`.
    pub(crate) fn read(path: &Path, source: impl Read) -> Result<Self, Error> {
        let mut source = HashingReader { source, digest: Sha256::new() };
        let mut start = Vec::new();
        source.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(Error::file(path))?;
        check_version(path, &start)?;
        // The parser knows only version 3, whose one addition to 2 is that a file may be big-endian.
        start[4] = 3;
        let limits = StreamReaderConfig {
            max_metadata_size: MAX_METADATA_BYTES,
            max_decoded_metadata_size: MAX_DECODED_METADATA_BYTES,
            max_tensor_count: MAX_TENSORS,
            ..StreamReaderConfig::default()
        };
        let parsed = GGUFStreamReader::with_config(start.chain(&mut source), limits);
        let parsed = parsed.map_err(|error| damaged(path, error))?;
        let mut tensors = BTreeMap::new();
        for info in parsed.tensor_infos() {
            tensors.insert(info.name().into(), locate(path, info, parsed.position())?);
        }
        let metadata = Metadata::new(path, parsed.metadata().clone());
        Ok(Self { metadata, tensors, digest: hex::encode(source.digest.finalize()) })
    }

    pub(crate) fn refuse_unreadable_types(&self) -> Result<(), Error> {
        let is_unreadable = |(_, tensor): &(_, &StoredTensor)| matches!(tensor.tensor_type, TensorType::Other(_));
        let Some((name, tensor)) = self.tensors.iter().find(is_unreadable) else { return Ok(()) };
        let readable: Vec<String> = TensorType::readable().map(|known| known.to_string()).collect();
        Err(Error::Unsupported(format!(
            "the tensor {} is {}, and only these types are supported: {}; use another file of the model, such as Q4_K_M",
            name.escape_debug(),
            tensor.tensor_type,
            readable.join(", ")
        )))
    }
}

fn check_version(path: &Path, start: &[u8]) -> Result<(), Error> {
    refuse_lfs_pointer(path, start)?;
    let unsupported = |what: &str| Error::Unsupported(format!("{} is {what}; use a newer file", path.display()));
    match start.as_chunks().0 {
        [[b'G', b'G', b'U', b'F'], version, ..] => match u32::from_le_bytes(*version) {
            2 | 3 => Ok(()),
            version if (2..=3).contains(&version.swap_bytes()) => {
                Err(Error::Unsupported(format!("{} is big-endian; use a little-endian file", path.display())))
            }
            1 => Err(unsupported("in version 1 of GGUF, and only 2 and 3 are supported")),
            version => Err(Error::Unsupported(format!(
                "{} is in version {version} of GGUF, and only 2 and 3 are supported",
                path.display()
            ))),
        },
        [magic, ..] if [b"lmgg", b"fmgg", b"tjgg"].contains(&magic) => {
            Err(unsupported("in GGML's format, which came before GGUF"))
        }
        _ => Err(Error::malformed(path, "not a GGUF file; a safetensors model is named by its folder")),
    }
}

fn damaged(path: &Path, error: GGUFError) -> Error {
    let detail = match error {
        GGUFError::Io(error) if error.kind() != ErrorKind::UnexpectedEof => return Error::file(path)(error),
        GGUFError::Io(_) | GGUFError::UnexpectedEof => "it ends inside its header".into(),
        GGUFError::InvalidMetadata(detail) | GGUFError::InvalidTensorData(detail) | GGUFError::Format(detail) => detail,
        other => other.to_string(),
    };
    // The parser quotes the file's own names.
    Error::malformed(path, format!("not a sound GGUF file: {}", detail.replace(char::is_control, "?")))
}

/// `data_start` is where the file's tensors begin.
fn locate(path: &Path, info: &TensorInfo, data_start: u64) -> Result<StoredTensor, Error> {
    let fault = |detail: &str| Error::malformed(path, format!("the tensor {} {detail}", info.name().escape_debug()));
    let size_bytes = info.checked_expected_data_size().map_err(|error| damaged(path, error))?;
    let start = data_start.checked_add(info.data_offset());
    let span = start.and_then(|start| Some(start..start.checked_add(size_bytes)?));
    let shape: Vec<usize> = info.shape().dims().iter().rev().map(|&size| size as usize).collect();
    let tensor_type = TensorType::named(info.tensor_type().name());
    if let (TensorType::Blocks(block_type), Some(row_len)) = (&tensor_type, shape.last())
        && !row_len.is_multiple_of(block_type.block_len())
    {
        return Err(fault(&format!("has rows of {row_len}, which are not whole blocks of {tensor_type}")));
    }
    Ok(StoredTensor { tensor_type, shape, span: span.ok_or_else(|| fault("lies beyond the end of any file"))? })
}
