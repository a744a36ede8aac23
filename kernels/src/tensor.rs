//! Dense row-major tensors whose shape is known to match their data.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use joulemux_util::buffers;
use serde::{Deserialize, Serialize};

use crate::Refusal;

const MAX_RANK: usize = 8;

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// Signed 8-bit integers.
    Int8,
    /// Signed 32-bit integers.
    Int32,
    /// IEEE 754 binary32.
    Float32,
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Int32 => "int32",
            Self::Float32 => "float32",
        })
    }
}

/// The elements of a tensor. There is no `PartialEq`: compare [`Tensor::bytes`].
#[derive(Clone, Debug)]
pub enum Values {
    /// See [`Dtype::Int8`].
    Int8(Vec<i8>),
    /// See [`Dtype::Int32`].
    Int32(Vec<i32>),
    /// See [`Dtype::Float32`].
    Float32(Vec<f32>),
}

/// A tensor with at least one element. Its clones share its values.
#[derive(Clone, Debug)]
pub struct Tensor {
    shape: Vec<usize>,
    shared: Arc<SharedValues>,
}

/// Bit for bit, so -0 is not 0.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype() == other.dtype() && self.shape == other.shape && self.bytes() == other.bytes()
    }
}

#[derive(Debug)]
struct SharedValues {
    values: Values,
    /// Remembered, so that a weight that many jobs use is scanned once.
    is_finite: OnceLock<bool>,
}

impl Drop for SharedValues {
    fn drop(&mut self) {
        match &mut self.values {
            Values::Int8(_) => {}
            Values::Int32(values) => buffers::give_back(std::mem::take(values)),
            Values::Float32(values) => buffers::give_back(std::mem::take(values)),
        }
    }
}

impl Tensor {
    /// Refuses a shape that does not describe exactly these values.
    pub fn new(shape: Vec<usize>, values: Values) -> Result<Self, Refusal> {
        let given = match &values {
            Values::Int8(values) => values.len(),
            Values::Int32(values) => values.len(),
            Values::Float32(values) => values.len(),
        };
        let needed = Self::element_count(&shape)?;
        if needed != given {
            let detail = format!("shape {shape:?} needs {needed} values, but {given} were given");
            return Err(Refusal::ShapeMismatch(detail));
        }
        Ok(Self { shape, shared: Arc::new(SharedValues { values, is_finite: OnceLock::new() }) })
    }

    /// How many values a tensor of this shape holds, if there can be one.
    pub fn element_count(shape: &[usize]) -> Result<usize, Refusal> {
        let refuse = |detail| Err(Refusal::ShapeMismatch(detail));
        if shape.len() > MAX_RANK {
            return refuse(format!("the shape has {} axes; use at most {MAX_RANK}", shape.len()));
        }
        match shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size)) {
            Some(0) => refuse(format!("shape {shape:?} has a zero dimension; each must be at least 1")),
            Some(count) => Ok(count),
            None => refuse(format!("shape {shape:?} has more values than can be addressed")),
        }
    }

    /// Whether one is a clone of the other.
    pub fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, row-major.
    pub fn values(&self) -> &Values {
        &self.shared.values
    }

    /// Whether no element is a NaN or an infinity.
    pub(crate) fn is_finite(&self) -> bool {
        *self.shared.is_finite.get_or_init(|| match self.values() {
            // A scan with no early exit is vectorised.
            Values::Float32(values) => values.iter().fold(true, |all, value| all & value.is_finite()),
            Values::Int8(_) | Values::Int32(_) => true,
        })
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        match self.values() {
            Values::Int8(_) => Dtype::Int8,
            Values::Int32(_) => Dtype::Int32,
            Values::Float32(_) => Dtype::Float32,
        }
    }

    /// The elements as little-endian bytes: what "the same bits" refers to.
    pub fn bytes(&self) -> &[u8] {
        const { assert!(cfg!(target_endian = "little")) };
        match self.values() {
            Values::Int8(values) => bytemuck::cast_slice(values),
            Values::Int32(values) => bytemuck::cast_slice(values),
            Values::Float32(values) => bytemuck::cast_slice(values),
        }
    }

    /// The index along each axis of the element at `offset`.
    pub fn index_of(&self, mut offset: usize) -> Vec<usize> {
        let mut index = self.shape.clone();
        for axis in index.iter_mut().rev() {
            let size = *axis;
            *axis = offset % size;
            offset /= size;
        }
        index
    }
}

impl From<Tensor> for Cow<'_, Tensor> {
    fn from(tensor: Tensor) -> Self {
        Cow::Owned(tensor)
    }
}

impl<'a> From<&'a Tensor> for Cow<'a, Tensor> {
    fn from(tensor: &'a Tensor) -> Self {
        Cow::Borrowed(tensor)
    }
}

/// A borrowed row-major matrix with at least one element.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, T> {
    values: &'a [T],
    cols: usize,
}

impl<'a, T> Matrix<'a, T> {
    /// # Panics
    /// Unless `values` is one or more whole rows.
    pub fn new(values: &'a [T], cols: usize) -> Self {
        assert!(!values.is_empty() && values.len().is_multiple_of(cols), "not whole rows of {cols}");
        Self { values, cols }
    }

    /// The elements, row-major.
    pub fn values(&self) -> &'a [T] {
        self.values
    }

    /// K, for the right operand of a GEMM.
    pub fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    /// N, for the right operand of a GEMM.
    pub fn cols(&self) -> usize {
        self.cols
    }
}
