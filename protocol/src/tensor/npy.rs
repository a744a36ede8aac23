//! Reads any ordinary `.npy` file, and writes the canonical one whose digest names a tensor.

use std::borrow::Cow;

use joulemux_kernels::{Dtype, MAX_TENSOR_BYTES, Tensor};
use py_literal::Value;

use super::element::{Element, unsupported};
use crate::{ErrorCode, JobError};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit on what it parses.
const MAX_HEADER_BYTES: usize = 10_000;
/// Without its padding. A plain header takes a tenth of this.
const MAX_DICT_BYTES: usize = 1024;
/// Enough for the header of a canonical file with the most axes that a tensor has.
pub const MAX_CANONICAL_HEADER_BYTES: u64 = 256;

/// An array as it was saved, but little-endian and row-major.
pub(super) struct Array<'a> {
    pub(super) element: Element,
    pub(super) shape: Vec<usize>,
    pub(super) bytes: Cow<'a, [u8]>,
}

struct NpyLayout {
    element: Element,
    shape: Vec<usize>,
    is_fortran_order: bool,
    is_big_endian: bool,
}

/// The tensor in any ordinary file, converted to a type that kernels take.
pub fn read(file: &[u8], warnings: &mut Vec<String>) -> Result<Tensor, JobError> {
    let Array { element, shape, bytes } = parse(file)?;
    element.decode(shape, &bytes, warnings)
}

/// Refuses a file whose tensor would be over the limit, from its header alone.
pub fn check_size(file: &[u8], limit_bytes: u64) -> Result<(), JobError> {
    let (NpyLayout { element, shape, .. }, _) = read_layout(file)?;
    element.check_size(&shape, limit_bytes)
}

/// The canonical file of a tensor.
pub fn write(tensor: &Tensor) -> Vec<u8> {
    [&canonical_header(tensor), tensor.bytes()].concat()
}

pub(super) fn parse(file: &[u8]) -> Result<Array<'_>, JobError> {
    let (NpyLayout { element, shape, is_fortran_order, is_big_endian }, data) = read_layout(file)?;
    element.check_length(&shape, data.len())?;
    let mut bytes =
        if is_fortran_order { Cow::Owned(to_row_major(data, &shape, element.size_bytes)) } else { data.into() };
    if is_big_endian {
        bytes.to_mut().chunks_exact_mut(element.size_bytes).for_each(<[u8]>::reverse);
    }
    Ok(Array { element, shape, bytes })
}

/// The dtype and shape of a stored tensor, from the start of its file, if they fit the file's size.
pub fn read_canonical_header(start: &[u8], file_bytes: u64) -> Option<(Dtype, Vec<usize>)> {
    let (NpyLayout { element, shape, .. }, data) = read_layout(start).ok()?;
    let header_bytes = start.len() - data.len();
    element.check_length(&shape, (file_bytes as usize).checked_sub(header_bytes)?).ok()?;
    let dtype = [Dtype::Int8, Dtype::Int32, Dtype::Float32].into_iter().find(|dtype| dtype.to_string() == element.name);
    Some((dtype?, shape))
}

/// Also returns what follows the header.
fn read_layout(file: &[u8]) -> Result<(NpyLayout, &[u8]), JobError> {
    let (header, data) = split(file)?;
    let field = |name: &str| {
        let found = header.iter().find(|(key, _)| key.as_string().is_some_and(|key| key == name));
        found.map(|(_, value)| value).ok_or_else(|| malformed(&format!("its header has no {name}")))
    };
    let descr = field("descr")?.as_string().ok_or_else(|| unsupported("a record type"))?;
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let element = Element::with_code(code).ok_or_else(|| match code.chars().next() {
        Some('O') => unsupported("object, which is a pickle"),
        Some('b') => unsupported("bool"),
        Some('c') => unsupported("complex"),
        _ => unsupported(descr),
    })?;
    let size = |value: &Value| usize::try_from(value.as_integer()?).ok();
    let shape = field("shape")?.as_tuple().and_then(|sizes| sizes.iter().map(size).collect::<Option<Vec<_>>>());
    let shape = shape.ok_or_else(|| malformed("its shape is not a tuple of sizes"))?;
    let is_fortran_order =
        field("fortran_order")?.as_boolean().ok_or_else(|| malformed("its fortran_order is not a bool"))?;
    element.check_size(&shape, MAX_TENSOR_BYTES as u64)?;
    Tensor::element_count(&shape)?;
    Ok((NpyLayout { element, shape, is_fortran_order, is_big_endian: descr.starts_with('>') }, data))
}

type Header = Vec<(Value, Value)>;

fn split(file: &[u8]) -> Result<(Header, &[u8]), JobError> {
    let (header_bytes, rest) = match file.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (usize::from(u16::from_le_bytes([*a, *b])), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
        Some(_) => return Err(malformed("it is cut short, or of a version other than 1 to 3")),
        None if file.starts_with(b"PK") => return Err(malformed("it is an .npz archive")),
        None => return Err(malformed("it does not start with \\x93NUMPY")),
    };
    let (header, data) = rest.split_at_checked(header_bytes).ok_or_else(|| malformed("its header is cut short"))?;
    let header = String::from_utf8_lossy(header);
    if header.contains("'descr': [") {
        return Err(unsupported("a record type"));
    }
    // The parser backtracks, so each nested bracket multiplies its time. A plain header has a dict and a shape.
    let dict = header.trim();
    let is_flat = dict.matches('{').count() == 1 && dict.matches(['(', '[']).count() <= 1;
    let is_plain = header.len() <= MAX_HEADER_BYTES && dict.len() <= MAX_DICT_BYTES && is_flat;
    match is_plain.then(|| without_long_suffixes(dict).parse()) {
        Some(Ok(Value::Dict(header))) => Ok((header, data)),
        _ => Err(malformed("its header is not a plain Python dict")),
    }
}

/// Python 2 wrote a size such as `2L`, and NumPy still reads it.
fn without_long_suffixes(dict: &str) -> String {
    let is_suffix = |at: usize, letter| letter == 'L' && dict[..at].ends_with(|last: char| last.is_ascii_digit());
    dict.char_indices().filter(|&(at, letter)| !is_suffix(at, letter)).map(|(_, letter)| letter).collect()
}

fn malformed(cause: &str) -> JobError {
    JobError::new(ErrorCode::Malformed, format!("not a .npy file: {cause}; write one with numpy.save"))
}

fn to_row_major(data: &[u8], shape: &[usize], size_bytes: usize) -> Vec<u8> {
    let mut row_major = Vec::with_capacity(data.len());
    for mut offset in 0..data.len() / size_bytes {
        // Reading the index's digits in the other order gives the column-major offset.
        let mut source = 0;
        for &size in shape.iter().rev() {
            source = source * size + offset % size;
            offset /= size;
        }
        row_major.extend_from_slice(&data[source * size_bytes..][..size_bytes]);
    }
    row_major
}

/// What `numpy.save` writes before the data.
pub fn canonical_header(tensor: &Tensor) -> Vec<u8> {
    let descr = match tensor.dtype() {
        Dtype::Int8 => "|i1",
        Dtype::Int32 => "<i4",
        Dtype::Float32 => "<f4",
    };
    let sizes: Vec<String> = tensor.shape().iter().map(usize::to_string).collect();
    let comma = if sizes.len() == 1 { "," } else { "" };
    let dict = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({}{comma}), }}", sizes.join(", "));
    // NumPy leaves room for the first size to grow to 21 digits, and always pads with at least a space.
    let spare = sizes.first().map_or(0, |first| 21 - first.len());
    let length = (10 + dict.len() + spare + 2).next_multiple_of(64) - 10;
    [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), format!("{dict:0$}\n", length - 1).as_bytes()].concat()
}
