//! Reads everything in a GGUF file that comes before its tensors' bytes.
//!
//! `gguf-rs-lib` reads each value, checks each tensor's entry, and believes no length until the bytes have come. Its reader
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

/// Llama 3's vocabulary takes a sixth of this.
const MAX_HEADER_BYTES: u64 = 48 << 20;
/// In all lists. Gemma's vocabulary takes half. An item may take 32 times as much memory as it does of the file.
const MAX_LIST_ITEMS: u64 = 3 << 19;
/// Of keys, and of tensors.
const MAX_ENTRIES: u64 = 1 << 14;
const MAX_NAME_BYTES: u64 = 256;
const MAX_DIMENSIONS: u32 = 4;
/// The magic number, the version, and the counts of tensors and of keys.
const START_BYTES: u64 = 24;
const USUAL_ALIGNMENT: usize = 32;
/// Types that llama.cpp has dropped, and that files on the hub still have.
const REMOVED_TYPES: [(u32, &str); 3] = [(31, "Q4_0_4_4"), (32, "Q4_0_4_8"), (33, "Q4_0_8_8")];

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
        let entries = (0..tensor_count).map(|_| reader.read_checked_entry()).collect::<Result<Vec<_>, _>>()?;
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
        Err(unreadable_type(name, &tensor.tensor_type.to_string()))
    }
}

fn unreadable_type(tensor_name: &str, type_name: &str) -> Error {
    let readable: Vec<String> = TensorType::readable().map(|known| known.to_string()).collect();
    Error::Unsupported(format!(
        "the tensor {} is {type_name}, and only these types are supported: {}; \
         use another file of the model, such as Q4_K_M",
        tensor_name.escape_debug(),
        readable.join(", ")
    ))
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
        let mut items_left = MAX_LIST_ITEMS;
        for _ in 0..count {
            let (key, value) = self.read_value(&mut items_left).map_err(|error| self.failed(error))?;
            if values.insert(key.clone(), value).is_some() {
                return Err(damaged(self.path, format!("it has the key {key} twice")));
            }
        }
        Ok(values)
    }

    fn read_value(&mut self, items_left: &mut u64) -> Result<(String, MetadataValue), GGUFError> {
        let key = self.read_name()?;
        let value_type = GGUFValueType::from_u32(u32::from_le_bytes(self.read_array()?))?;
        if value_type != GGUFValueType::Array {
            return Ok((key, MetadataValue::read_from(self, value_type)?));
        }
        // A list is refused by its start, before any item takes memory.
        let item_type = self.read_array()?;
        let item_count = self.read_array()?;
        let is_nested = GGUFValueType::from_u32(u32::from_le_bytes(item_type))? == GGUFValueType::Array;
        match items_left.checked_sub(u64::from_le_bytes(item_count)) {
            Some(left) if !is_nested => *items_left = left,
            _ => return Err(GGUFError::Format(format!("its list {key} is nested, or too long"))),
        }
        let mut list = item_type.chain(&item_count[..]).chain(self);
        Ok((key, MetadataValue::read_from(&mut list, value_type)?))
    }

    fn read_checked_entry(&mut self) -> Result<TensorInfo, Error> {
        let entry = self.read_entry().map_err(|error| self.failed(error))?;
        if GGUFTensorType::from_u32(entry.tensor_type).is_err() {
            let removed = REMOVED_TYPES.iter().find(|(id, _)| *id == entry.tensor_type);
            let type_name = removed.map_or(format!("of type {}", entry.tensor_type), |(_, name)| (*name).into());
            return Err(unreadable_type(&entry.name, &type_name));
        }
        entry.validate().map_err(|error| self.failed(error))?;
        Ok(entry)
    }

    /// The library's own reader would call a type that it does not know damage, and name no tensor.
    fn read_entry(&mut self) -> Result<TensorInfo, GGUFError> {
        let name = self.read_name()?;
        let n_dimensions = u32::from_le_bytes(self.read_array()?);
        if n_dimensions > MAX_DIMENSIONS {
            return Err(GGUFError::Format(format!("the tensor {name} claims {n_dimensions} dimensions")));
        }
        let dimensions =
            (0..n_dimensions).map(|_| self.read_array().map(u64::from_le_bytes)).collect::<Result<_, _>>()?;
        let tensor_type = u32::from_le_bytes(self.read_array()?);
        let offset = u64::from_le_bytes(self.read_array()?);
        Ok(TensorInfo { name, n_dimensions, dimensions, tensor_type, offset })
    }

    /// Of a key or a tensor.
    fn read_name(&mut self) -> Result<String, GGUFError> {
        let size_bytes = u64::from_le_bytes(self.read_array()?);
        if size_bytes > MAX_NAME_BYTES {
            return Err(GGUFError::Format(format!("it claims a name of {size_bytes} bytes")));
        }
        let mut name = vec![0; size_bytes as usize];
        self.read_exact(&mut name)?;
        String::from_utf8(name).map_err(|_| GGUFError::Format("one of its names is not UTF-8".into()))
    }

    fn read_array<const BYTES: usize>(&mut self) -> io::Result<[u8; BYTES]> {
        let mut bytes = [0; BYTES];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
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
        _ => Err(Error::malformed(
            path,
            "not a GGUF file; a safetensors model is named by its folder, and one of Ollama's by its blob",
        )),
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
