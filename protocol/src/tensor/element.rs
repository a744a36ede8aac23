//! The element types that callers may send, and their conversion to those that kernels take.

use joulemux_kernels::{MAX_TENSOR_BYTES, Refusal, Tensor, Values};

use crate::{ErrorCode, JobError};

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

    /// Refuses a shape that would be over the limit even in the narrowest type that this one can become.
    pub(super) fn check_size(self, shape: &[usize], limit_bytes: u64) -> Result<(), JobError> {
        let value_bytes: u64 = if self.is_float() || self.name == "int32" { 4 } else { 1 };
        check_tensor_size(
            shape,
            shape.iter().fold(value_bytes, |bytes, &size| bytes.saturating_mul(size as u64)),
            limit_bytes,
        )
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
        fn each<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u8; N]> + Clone {
            bytes.as_chunks().0.iter().copied()
        }
        fn copied<T: bytemuck::Pod>(bytes: &[u8]) -> Vec<T> {
            let mut values = joulemux_util::buffers::take_for_operand(bytes.len() / size_of::<T>());
            bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
            values
        }
        self.check_length(&shape, bytes.len())?;
        match self.code {
            "i1" => Ok(Tensor::new(shape, Values::Int8(copied(bytes)))?),
            "i4" => Ok(Tensor::new(shape, Values::Int32(copied(bytes)))?),
            "f4" => Ok(Tensor::new(shape, Values::Float32(copied(bytes)))?),
            "i2" => self.convert(shape, each(bytes).map(i16::from_le_bytes).map(f64::from), warnings),
            "u1" => self.convert(shape, each(bytes).map(u8::from_le_bytes).map(f64::from), warnings),
            "u2" => self.convert(shape, each(bytes).map(u16::from_le_bytes).map(f64::from), warnings),
            "u4" => self.convert(shape, each(bytes).map(u32::from_le_bytes).map(f64::from), warnings),
            // An integer that float64 rounds is far too large to be accepted anyway.
            "i8" => self.convert(shape, each(bytes).map(|value| i64::from_le_bytes(value) as f64), warnings),
            "u8" => self.convert(shape, each(bytes).map(|value| u64::from_le_bytes(value) as f64), warnings),
            "f2" => self.convert(shape, each(bytes).map(half::f16::from_le_bytes).map(f64::from), warnings),
            _ => self.convert(shape, each(bytes).map(f64::from_le_bytes), warnings),
        }
    }

    /// A tensor from numbers that claim to be of this type. Floats become float32. int32 stays as it
    /// is, being what a GEMM gives; other integers take the narrowest of int8 and int32 that fits.
    pub(super) fn convert(
        self,
        shape: Vec<usize>,
        numbers: impl Iterator<Item = f64> + Clone,
        warnings: &mut Vec<String>,
    ) -> Result<Tensor, JobError> {
        if self.is_float() {
            if self.size_bytes == 8 {
                warnings.push("float64 was rounded to float32".into());
            }
            let round =
                |number| if self.size_bytes == 2 { half::f16::from_f64(number).to_f32() } else { number as f32 };
            let rounded: Vec<f32> = numbers.clone().map(round).collect();
            if numbers.zip(&rounded).any(|(number, rounded)| number.is_finite() && rounded.is_infinite()) {
                warnings.push("values that are too large to hold became infinite".into());
            }
            return Ok(Tensor::new(shape, Values::Float32(rounded))?);
        }
        let narrow = Tensor::new(shape, Values::Int8(numbers.clone().map(|number| number as i8).collect()))?;
        let span = (1u128 << (8 * self.size_bytes)) as f64;
        let range = if self.code.starts_with('u') { 0.0..span } else { -span / 2.0..span / 2.0 };
        let mut is_narrow = self.name != "int32";
        for (offset, number) in numbers.clone().enumerate() {
            let at = || format!("the value at {:?} is {number}", narrow.index_of(offset));
            if number.fract() != 0.0 || !range.contains(&number) {
                let detail = format!("{}, which {} cannot hold; fix it, or the dtype", at(), self.name);
                return Err(JobError::invalid(detail));
            }
            if f64::from(number as i32) != number {
                return Err(too_wide(&at()));
            }
            is_narrow &= f64::from(number as i8) == number;
        }
        if is_narrow {
            return Ok(narrow);
        }
        check_tensor_size(narrow.shape(), narrow.bytes().len() as u64 * 4, MAX_TENSOR_BYTES as u64)?;
        Ok(Tensor::new(narrow.shape().into(), Values::Int32(numbers.map(|number| number as i32).collect()))?)
    }
}

/// Refuses a tensor beyond the limit. No setting raises that beyond what the kernels take.
pub fn check_tensor_size(shape: &[usize], size_bytes: u64, limit_bytes: u64) -> Result<(), JobError> {
    let limit_bytes = limit_bytes.min(MAX_TENSOR_BYTES as u64);
    if size_bytes > limit_bytes {
        let cause = format!("shape {shape:?} takes at least {size_bytes} bytes");
        return Err(JobError::new(
            ErrorCode::TooLarge,
            format!("{cause}; the limit is {limit_bytes} (--max-tensor-mib), so split the job"),
        ));
    }
    Ok(())
}

pub(super) fn unsupported(name: &str) -> JobError {
    JobError::new(
        ErrorCode::UnsupportedDtype,
        format!("the dtype is {name}; use an integer type, float16, float32 or float64"),
    )
}

/// An int32 tensor as int8, if every value fits.
pub(super) fn narrow_to_int8(tensor: &Tensor) -> Result<Tensor, JobError> {
    let values: &[i32] = bytemuck::cast_slice(tensor.bytes());
    if let Some(offset) = values.iter().position(|&value| i8::try_from(value).is_err()) {
        return Err(too_wide(&format!("the value at {:?} is {}", tensor.index_of(offset), values[offset])));
    }
    Ok(Tensor::new(tensor.shape().into(), Values::Int8(values.iter().map(|&value| value as i8).collect()))?)
}

fn too_wide(value: &str) -> JobError {
    JobError::new(ErrorCode::UnsupportedDtype, format!("{value}, but an integer GEMM takes -128 to 127; use float32"))
}
