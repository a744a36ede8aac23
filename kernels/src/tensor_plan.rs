//! The checks that a GEMM or a softmax passes before any fabric sees it.

use std::borrow::Cow;

use crate::{Arithmetic, Dtype, Refusal, Tensor, Values};

/// One more term of -128 × -128 would not fit an `i32`.
pub const MAX_GEMM_I8_DEPTH: usize = 131_071;
/// Keeps the 64-bit sum of a softmax row from overflowing.
pub const MAX_SOFTMAX_COLS: usize = 1 << 19;
/// The largest operand or result, so that kernels can index with 32 bits.
pub const MAX_TENSOR_BYTES: usize = 1 << 30;

/// Kernels pad the right operand to this many columns, so a thin one takes far more than its own size.
const PACKED_COLS: usize = 16;

/// `batch` products of `[m, k] × [k, n]`, each with a right operand of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the usual letters")]
pub struct GemmShape {
    pub batch: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

impl GemmShape {
    /// The product of operands with these shapes, if they have one.
    pub fn of(a: &[usize], b: &[usize]) -> Result<Self, Refusal> {
        Tensor::element_count(a)?;
        Tensor::element_count(b)?;
        Ok(gemm_shape(a, b)?.0)
    }
}

/// What a [`TensorPlan`] computes.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the operands carry the names they have in a job")]
pub enum TensorWork<'a> {
    GemmI8 { a: &'a [i8], b: &'a [i8], shape: GemmShape },
    GemmF32 { a: &'a [f32], b: &'a [f32], shape: GemmShape },
    Softmax { x: &'a [f32], cols: usize },
}

/// A GEMM or a softmax whose operands, borrowed or owned, have been checked.
#[derive(Clone, Debug)]
pub struct TensorPlan<'a> {
    arithmetic: Arithmetic,
    operands: Operands<'a>,
    output_shape: Vec<usize>,
}

#[derive(Clone, Debug)]
enum Operands<'a> {
    Gemm(Cow<'a, Tensor>, Cow<'a, Tensor>, GemmShape),
    Softmax(Cow<'a, Tensor>, usize),
}

impl<'a> TensorPlan<'a> {
    /// `[M, K] × [K, N]`, or `[B, M, K]` times `[K, N]` or `[B, K, N]`.
    pub fn gemm(a: impl Into<Cow<'a, Tensor>>, b: impl Into<Cow<'a, Tensor>>) -> Result<Self, Refusal> {
        let a = a.into();
        let b = b.into();
        let (shape, output_shape) = gemm_shape(a.shape(), b.shape())?;
        check_size("a", a.bytes().len(), a.shape())?;
        check_size("b", b.bytes().len(), b.shape())?;
        let value_bytes = if b.dtype() == Dtype::Int8 { 1 } else { 4 };
        let packed_bytes = shape.k * shape.n.next_multiple_of(PACKED_COLS) * value_bytes;
        check_size("b, with its columns padded to a multiple of 16,", packed_bytes, b.shape())?;
        check_size("the result", (shape.batch * shape.m).saturating_mul(shape.n * 4), &output_shape)?;
        match (a.dtype(), b.dtype()) {
            (Dtype::Int8, Dtype::Int8) if shape.k > MAX_GEMM_I8_DEPTH => {
                return Err(Refusal::AccumulatorBound(format!(
                    "K is {}, but an int8 sum is only sure to fit int32 up to K = {MAX_GEMM_I8_DEPTH}; split K",
                    shape.k
                )));
            }
            (Dtype::Int8, Dtype::Int8) => {}
            (Dtype::Float32, Dtype::Float32) => {
                for (name, operand) in [("a", &a), ("b", &b)] {
                    if !operand.is_finite() {
                        check_floats(name, operand, f32::is_finite, "a GEMM takes finite values only")?;
                    }
                }
            }
            (a, b) => {
                return Err(Refusal::UnsupportedDtype(format!(
                    "a is {a} and b is {b}; make both int8 or both float32"
                )));
            }
        }
        Ok(Self { arithmetic: Arithmetic::CURRENT, operands: Operands::Gemm(a, b, shape), output_shape })
    }

    /// Softmax over the last axis.
    pub fn softmax(x: impl Into<Cow<'a, Tensor>>) -> Result<Self, Refusal> {
        let x = x.into();
        if x.dtype() != Dtype::Float32 {
            return Err(Refusal::UnsupportedDtype(format!("x is {}; softmax takes float32", x.dtype())));
        }
        let Some(&cols) = x.shape().last() else {
            return Err(Refusal::ShapeMismatch("x has shape []; softmax needs at least one axis".into()));
        };
        if cols > MAX_SOFTMAX_COLS {
            let detail = format!("x has rows of {cols} values; a softmax row holds at most {MAX_SOFTMAX_COLS}");
            return Err(Refusal::AccumulatorBound(detail));
        }
        check_size("x", x.bytes().len(), x.shape())?;
        if !x.is_finite() {
            check_floats("x", &x, |value| value < f32::INFINITY, "softmax takes finite values, and -inf as a mask")?;
        }
        Ok(Self {
            arithmetic: Arithmetic::CURRENT,
            output_shape: x.shape().to_vec(),
            operands: Operands::Softmax(x, cols),
        })
    }

    /// The same plan in another version of the arithmetic, such as the one that a receipt names.
    pub fn with_arithmetic(self, arithmetic: Arithmetic) -> Self {
        Self { arithmetic, ..self }
    }

    /// The arithmetic that defines the result. It is the current one unless another was asked for.
    pub fn arithmetic(&self) -> Arithmetic {
        self.arithmetic
    }

    /// The operation and its operands' values.
    pub fn work(&self) -> TensorWork<'_> {
        use bytemuck::cast_slice;
        match self.operands {
            Operands::Gemm(ref a, ref b, shape) if a.dtype() == Dtype::Int8 => {
                TensorWork::GemmI8 { a: cast_slice(a.bytes()), b: cast_slice(b.bytes()), shape }
            }
            Operands::Gemm(ref a, ref b, shape) => {
                TensorWork::GemmF32 { a: cast_slice(a.bytes()), b: cast_slice(b.bytes()), shape }
            }
            Operands::Softmax(ref x, cols) => TensorWork::Softmax { x: cast_slice(x.bytes()), cols },
        }
    }

    /// The operands, by the names that they have in a job.
    pub fn operands(&self) -> Vec<(&'static str, &Tensor)> {
        match &self.operands {
            Operands::Gemm(a, b, _) => vec![("a", a), ("b", b)],
            Operands::Softmax(x, _) => vec![("x", x)],
        }
    }

    /// How many values the result has.
    pub fn output_len(&self) -> usize {
        self.output_shape.iter().product()
    }

    /// Turns what a fabric computed into the result. An overflow is refused here, because the bits
    /// of a NaN differ between devices.
    pub fn finish(&self, values: Values) -> Result<Tensor, Refusal> {
        let output = Tensor::new(self.output_shape.clone(), values)?;
        if let Operands::Gemm(..) = self.operands
            && let Some((offset, _)) = find_float(&output, f32::is_finite)
        {
            let index = output.index_of(offset);
            let detail = format!("the result overflows float32 at index {index:?}; scale the operands down");
            return Err(Refusal::NonFinite(detail));
        }
        Ok(output)
    }
}

fn gemm_shape(a: &[usize], b: &[usize]) -> Result<(GemmShape, Vec<usize>), Refusal> {
    match (a, b) {
        (&[m, k], &[depth, n]) if k == depth => Ok((GemmShape { batch: 1, m, k, n }, vec![m, n])),
        // A batch that shares its right operand is one tall product.
        (&[batch, m, k], &[depth, n]) if k == depth => {
            Ok((GemmShape { batch: 1, m: batch * m, k, n }, vec![batch, m, n]))
        }
        (&[batch, m, k], &[b_batch, depth, n]) if k == depth && batch == b_batch => {
            Ok((GemmShape { batch, m, k, n }, vec![batch, m, n]))
        }
        _ => Err(Refusal::ShapeMismatch(format!(
            "a has shape {a:?} and b has shape {b:?}; use [M, K] × [K, N], or [B, M, K] times [K, N] or [B, K, N]"
        ))),
    }
}

fn check_size(name: &str, size_bytes: usize, shape: &[usize]) -> Result<(), Refusal> {
    if size_bytes > MAX_TENSOR_BYTES {
        return Err(Refusal::TooLarge(format!(
            "{name} has shape {shape:?}, which takes {size_bytes} bytes; the limit is {MAX_TENSOR_BYTES}, so split the job"
        )));
    }
    Ok(())
}

fn check_floats(name: &str, tensor: &Tensor, allowed: impl Fn(f32) -> bool, rule: &str) -> Result<(), Refusal> {
    match find_float(tensor, allowed) {
        Some((offset, value)) => {
            let element = format!("{name}{:?}", tensor.index_of(offset));
            Err(Refusal::NonFiniteInput { element, fault: format!("is {value}; {rule}") })
        }
        None => Ok(()),
    }
}

/// The first float that is not allowed, with its offset.
fn find_float(tensor: &Tensor, allowed: impl Fn(f32) -> bool) -> Option<(usize, f32)> {
    let Values::Float32(values) = tensor.values() else { return None };
    // A scan with no early exit is vectorised, and nearly every tensor passes it.
    if values.iter().fold(true, |all, &value| all & allowed(value)) {
        return None;
    }
    values.iter().copied().enumerate().find(|&(_, value)| !allowed(value))
}
