//! Reads everything in a GGUF file that comes before its tensors' bytes.
//!
//! `gguf-rs-lib` reads each value and each tensor's entry, and believes no length until the bytes have come. Its reader
//! of whole files would refuse what llama.cpp accepts: version 2, and keys with a hyphen or a capital.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{GGUFTensorType, GGUFValueType, MetadataValue, TensorInfo};
use sha2::{Digest, Sha256};

use super::Metadata;
use crate::Error;
use crate::files::refuse_lfs_pointer;
use crate::tensor::{FileTensor, TensorType};

/// Llama 3's vocabulary takes a sixth of each of these.
const MAX_HEADER_BYTES: u64 = 48 << 20;
const MAX_LIST_ITEMS: usize = 3 << 20;
/// Of keys, and of tensors.
const MAX_ENTRIES: u64 = 1 << 14;
/// The magic number, the version, and the counts of tensors and of keys.
const START_BYTES: u64 = 24;
const USUAL_ALIGNMENT: usize = 32;

pub(crate) struct Header {
    pub(crate) metadata: Metadata,
    pub(crate) tensors: BTreeMap<String, FileTensor>,
    /// The SHA-256 of the bytes that were read.
    pub(crate) digest: String,
}

impl Header {
    /// `source` may be a download, of which this reads only the start. Errors name `path`.
    pub(crate) fn read(path: &Path, source: impl Read) -> Result<Self, Error> {
        let mut reader = HeaderReader { path, source: source.take(MAX_HEADER_BYTES), digest: Sha256::new() };
        let [tensor_count, key_count] = reader.read_counts()?;
        let metadata = Metadata::new(path, reader.read_values(key_count)?);
        let entries = (0..tensor_count).map(|_| TensorInfo::read_from(&mut reader)).collect::<Result<Vec<_>, _>>();
        let entries = entries.map_err(|error| reader.failed(error))?;
        let alignment = metadata.count("general.alignment")?.unwrap_or(USUAL_ALIGNMENT) as u64;
        if !alignment.is_power_of_two() {
            return Err(damaged(path, format!("its alignment of {alignment} is no power of two")));
        }
        let data_start = reader.skip_padding(alignment)?;
        let tensors = locate_all(entries, data_start, alignment).map_err(|detail| damaged(path, detail))?;
        Ok(Self { metadata, tensors, digest: hex::encode(reader.digest.finalize()) })
    }

    pub(crate) fn refuse_unreadable_types(&self) -> Result<(), Error> {
        let is_unreadable = |(_, tensor): &(_, &FileTensor)| matches!(tensor.tensor_type, TensorType::Other(_));
        let Some((name, tensor)) = self.tensors.iter().find(is_unreadable) else { return Ok(()) };
        let readable: Vec<String> = TensorType::readable().map(|known| known.to_string()).collect();
        Err(Error::Unsupported(format!(
            "the tensor {} is {}, and only these types are supported: {}; \
             use another file of the model, such as Q4_K_M",
            name.escape_debug(),
            tensor.tensor_type,
            readable.join(", ")
        )))
    }
}

/// Hashes what it reads, and ends at [`MAX_HEADER_BYTES`].
struct HeaderReader<'a, R> {
    path: &'a Path,
    source: io::Take<R>,
    digest: Sha256,
}

impl<R: Read> Read for HeaderReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read_bytes = self.source.read(buffer)?;
        self.digest.update(&buffer[..read_bytes]);
        Ok(read_bytes)
    }
}

impl<R: Read> HeaderReader<'_, R> {
    /// Of tensors, and of keys.
    fn read_counts(&mut self) -> Result<[u64; 2], Error> {
        let mut start = Vec::new();
        self.by_ref().take(START_BYTES).read_to_end(&mut start).map_err(Error::file(self.path))?;
        check_version(self.path, &start)?;
        let &[_, tensors, keys] = start.as_chunks().0 else { return Err(self.failed(GGUFError::UnexpectedEof)) };
        let [tensors, keys] = [tensors, keys].map(u64::from_le_bytes);
        if tensors.max(keys) > MAX_ENTRIES {
            return Err(damaged(self.path, format!("it claims {tensors} tensors and {keys} keys")));
        }
        Ok([tensors, keys])
    }

    fn read_values(&mut self, count: u64) -> Result<BTreeMap<String, MetadataValue>, Error> {
        let mut values = BTreeMap::new();
        let mut list_items = 0;
        for _ in 0..count {
            let (key, value) = self.read_value().map_err(|error| self.failed(error))?;
            // An item may take 32 times as much memory as it does of the file.
            if let MetadataValue::Array(list) = &value {
                list_items += list.len();
                if list_items > MAX_LIST_ITEMS || list.element_type == GGUFValueType::Array {
                    return Err(damaged(self.path, format!("its list {key} is nested, or too long")));
                }
            }
            if values.insert(key.clone(), value).is_some() {
                return Err(damaged(self.path, format!("it has the key {key} twice")));
            }
        }
        Ok(values)
    }

    fn read_value(&mut self) -> Result<(String, MetadataValue), GGUFError> {
        let key = MetadataValue::read_from(self, GGUFValueType::String)?;
        let mut type_id = [0; 4];
        self.read_exact(&mut type_id)?;
        let value = MetadataValue::read_from(self, GGUFValueType::from_u32(u32::from_le_bytes(type_id))?)?;
        Ok((key.as_str().unwrap_or_default().into(), value))
    }

    /// Returns where the tensors' bytes start.
    fn skip_padding(&mut self, alignment: u64) -> Result<u64, Error> {
        let position = MAX_HEADER_BYTES - self.source.limit();
        let data_start = position.next_multiple_of(alignment);
        let mut padding = self.by_ref().take(data_start - position);
        let skipped_bytes = io::copy(&mut padding, &mut io::sink()).map_err(Error::file(self.path))?;
        if position + skipped_bytes < data_start {
            return Err(self.failed(GGUFError::UnexpectedEof));
        }
        Ok(data_start)
    }

    fn failed(&self, error: GGUFError) -> Error {
        use GGUFError::{Format, InvalidMetadata, InvalidTensorData, Io, UnexpectedEof};
        let detail = match error {
            Io(error) if error.kind() != ErrorKind::UnexpectedEof => return Error::file(self.path)(error),
            _ if self.source.limit() == 0 => format!("its header is longer than {MAX_HEADER_BYTES} bytes"),
            Io(_) | UnexpectedEof => "it ends inside its header".into(),
            Format(detail) | InvalidMetadata(detail) | InvalidTensorData(detail) => detail,
            other => other.to_string(),
        };
        damaged(self.path, detail)
    }
}

fn check_version(path: &Path, start: &[u8]) -> Result<(), Error> {
    refuse_lfs_pointer(path, start)?;
    let unsupported = |what: &str| Err(Error::Unsupported(format!("{} is {what}", path.display())));
    match start.as_chunks().0 {
        // All that version 3 adds is that a file may be big-endian.
        [[b'G', b'G', b'U', b'F'], version, ..] => match u32::from_le_bytes(*version) {
            2 | 3 => Ok(()),
            version if (2..=3).contains(&version.swap_bytes()) => unsupported("big-endian; use a little-endian file"),
            version => unsupported(&format!("in version {version} of GGUF, and only 2 and 3 are supported")),
        },
        [magic, ..] if [b"lmgg", b"fmgg", b"tjgg"].contains(&magic) => {
            unsupported("in GGML's format, which came before GGUF; use a newer file")
        }
        _ => Err(Error::malformed(path, "not a GGUF file; a safetensors model is named by its folder")),
    }
}

/// `detail` may quote the file's own names.
fn damaged(path: &Path, detail: String) -> Error {
    Error::malformed(path, format!("not a sound GGUF file: {}", detail.replace(char::is_control, "?")))
}

fn locate_all(
    mut entries: Vec<TensorInfo>,
    data_start: u64,
    alignment: u64,
) -> Result<BTreeMap<String, FileTensor>, String> {
    entries.sort_by_key(|entry| entry.offset);
    let mut tensors = BTreeMap::new();
    let mut free_from = data_start;
    for entry in entries {
        let fault = |detail: &str| format!("the tensor {} {detail}", entry.name);
        let tensor = locate(&entry, data_start).ok_or_else(|| fault("has a size or an offset that overflows"))?;
        if !entry.offset.is_multiple_of(alignment) {
            return Err(fault("is not aligned"));
        }
        if tensor.span.start < free_from {
            return Err(fault("overlaps another"));
        }
        free_from = tensor.span.end;
        if tensors.insert(entry.name.clone(), tensor).is_some() {
            return Err(fault("is listed twice"));
        }
    }
    Ok(tensors)
}

/// The entry's reader has checked that its type is known, and that its rows are whole blocks.
fn locate(entry: &TensorInfo, data_start: u64) -> Option<FileTensor> {
    let tensor_type = GGUFTensorType::from_u32(entry.tensor_type).ok()?;
    let size_bytes = tensor_type.checked_calculate_size(entry.checked_element_count()?)?;
    let start = data_start.checked_add(entry.offset)?;
    Some(FileTensor {
        tensor_type: TensorType::named(tensor_type.name()),
        shape: entry.dimensions.iter().rev().map(|&size| size as usize).collect(),
        span: start..start.checked_add(size_bytes)?,
    })
}
