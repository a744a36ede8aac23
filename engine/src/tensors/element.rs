//! The element types that callers may send, and their conversion to those that kernels take.

use joulemux_kernels::{Refusal, Tensor, Values};

use crate::JobError;

/// A NumPy element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Element {
    pub(super) name: &'static str,
    /// As in a `.npy` header, without the byte order.
    pub(super) code: &'static str,
    pub(super) size_bytes: usize,
}

const ELEMENTS: [Element; 11] = {
    const fn element(name: &'static str, code: &'static str) -> Element {
        Element { name, code, size_bytes: (code.as_bytes()[1] - b'0') as usize }
    }
    [
        element("int8", "i1"),
        element("int16", "i2"),
        element("int32", "i4"),
        element("int64", "i8"),
        element("uint8", "u1"),
        element("uint16", "u2"),
        element("uint32", "u4"),
        element("uint64", "u8"),
        element("float16", "f2"),
        element("float32", "f4"),
        element("float64", "f8"),
    ]
};

impl Element {
    pub(super) fn named(name: &str) -> Result<Self, JobError> {
        ELEMENTS.into_iter().find(|element| element.name == name).ok_or_else(|| unsupported(name))
    }

    pub(super) fn with_code(code: &str) -> Option<Self> {
        ELEMENTS.into_iter().find(|element| element.code == code)
    }

    fn is_float(self) -> bool {
        self.code.starts_with('f')
    }

    /// Refuses data of another length than the shape needs, before anything is allocated for it.
    pub(super) fn check_length(self, shape: &[usize], given_bytes: usize) -> Result<(), Refusal> {
        let needed_bytes = Tensor::element_count(shape)?.saturating_mul(self.size_bytes);
        if needed_bytes != given_bytes {
            let detail =
                format!("{} of shape {shape:?} needs {needed_bytes} bytes, but {given_bytes} were given", self.name);
            return Err(Refusal::ShapeMismatch(detail));
        }
        Ok(())
    }

    /// A tensor from little-endian row-major bytes.
    pub(super) fn decode(
        self,
        shape: Vec<usize>,
        bytes: &[u8],
        warnings: &mut Vec<String>,
    ) -> Result<Tensor, JobError> {
        fn each<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().map(|&value| read(value)).collect()
        }
        self.check_length(&shape, bytes.len())?;
        // An integer that float64 rounds is far too large to be accepted anyway.
        let numbers = match self.code {
            "i1" => return Ok(Tensor::new(shape, Values::Int8(bytemuck::pod_collect_to_vec(bytes)))?),
            "i4" => return Ok(Tensor::new(shape, Values::Int32(bytemuck::pod_collect_to_vec(bytes)))?),
            "f4" => return Ok(Tensor::new(shape, Values::Float32(bytemuck::pod_collect_to_vec(bytes)))?),
            "i2" => each(bytes, |value| i16::from_le_bytes(value).into()),
            "i8" => each(bytes, |value| i64::from_le_bytes(value) as f64),
            "u1" => each(bytes, |[value]| value.into()),
            "u2" => each(bytes, |value| u16::from_le_bytes(value).into()),
            "u4" => each(bytes, |value| u32::from_le_bytes(value).into()),
            "u8" => each(bytes, |value| u64::from_le_bytes(value) as f64),
            "f2" => each(bytes, |value| half::f16::from_le_bytes(value).to_f64()),
            _ => each(bytes, f64::from_le_bytes),
        };
        self.convert(shape, &numbers, warnings)
    }

    /// A tensor from numbers that claim to be of this type. Floats become float32. int32 stays as it
    /// is, being what a GEMM gives; other integers take the narrowest of int8 and int32 that fits.
    pub(super) fn convert(
        self,
        shape: Vec<usize>,
        numbers: &[f64],
        warnings: &mut Vec<String>,
    ) -> Result<Tensor, JobError> {
        if self.is_float() {
            if self.size_bytes == 8 {
                warnings.push("float64 was rounded to float32".into());
            }
            let round =
                |&number: &f64| if self.size_bytes == 2 { half::f16::from_f64(number).to_f32() } else { number as f32 };
            let rounded: Vec<f32> = numbers.iter().map(round).collect();
            if numbers.iter().zip(&rounded).any(|(number, rounded)| number.is_finite() && rounded.is_infinite()) {
                warnings.push("values that are too large to hold became infinite".into());
            }
            return Ok(Tensor::new(shape, Values::Float32(rounded))?);
        }
        let integers = Tensor::new(shape, Values::Int32(numbers.iter().map(|&number| number as i32).collect()))?;
        let span = (1u128 << (8 * self.size_bytes)) as f64;
        let range = if self.code.starts_with('u') { 0.0..span } else { -span / 2.0..span / 2.0 };
        for (offset, &number) in numbers.iter().enumerate() {
            let at = || format!("the value at {:?} is {number}", integers.index_of(offset));
            if number.fract() != 0.0 || !range.contains(&number) {
                return Err(JobError::invalid(format!(
                    "{}, which {} cannot hold; fix it, or the dtype",
                    at(),
                    self.name
                )));
            }
            if f64::from(number as i32) != number {
                return Err(too_wide(&at()));
            }
        }
        Ok(if self.name == "int32" { integers } else { as_int8(&integers).unwrap_or(integers) })
    }
}

pub(super) fn unsupported(name: &str) -> JobError {
    JobError::new("unsupported_dtype", format!("the dtype is {name}; use an integer type, float16, float32 or float64"))
}

/// A GEMM's operand: int32 is narrowed if every value fits, and the rest is left as it is.
pub(crate) fn narrow_to_int8(tensor: Tensor) -> Result<Tensor, JobError> {
    if matches!(tensor.values(), Values::Int32(_)) { as_int8(&tensor) } else { Ok(tensor) }
}

fn as_int8(tensor: &Tensor) -> Result<Tensor, JobError> {
    let values: &[i32] = bytemuck::cast_slice(tensor.bytes());
    if let Some(offset) = values.iter().position(|&value| i8::try_from(value).is_err()) {
        return Err(too_wide(&format!("the value at {:?} is {}", tensor.index_of(offset), values[offset])));
    }
    Ok(Tensor::new(tensor.shape().into(), Values::Int8(values.iter().map(|&value| value as i8).collect()))?)
}

fn too_wide(value: &str) -> JobError {
    JobError::new("unsupported_dtype", format!("{value}, but an integer GEMM takes -128 to 127; use float32"))
}
