//! Running a checked GEMM or softmax on any fabric.

use bytemuck::Pod;
use joulemux_kernels::{Arithmetic, GemmShape, Matrix, Tensor, TensorPlan, TensorWork, Values};
use joulemux_util::buffers;

use crate::{Fabric, FabricError, Kernel, RunError};

/// Computes the plan's result on `fabric`.
pub fn run_tensor(fabric: &dyn Fabric, plan: &TensorPlan<'_>) -> Result<Tensor, RunError> {
    let mut run = TensorRun::default();
    loop {
        if let Some(tensor) = run.advance(fabric, plan, usize::MAX)? {
            return Ok(tensor);
        }
    }
}

/// A right operand as a fabric holds it.
#[derive(Default)]
pub struct Packed {
    int8: Option<Box<dyn Kernel<i8, i32>>>,
    float: Option<Box<dyn Kernel<f32, f32>>>,
}

/// A plan's partial result. Rows are independent, so they may be computed a few at a time.
#[derive(Default)]
pub struct TensorRun {
    packed: Packed,
    rows_done: usize,
    ints: Vec<i32>,
    floats: Vec<f32>,
}

impl TensorRun {
    /// For a plan with one right operand, which an earlier run on the same fabric has packed.
    pub fn reusing(packed: Packed) -> Self {
        Self { packed, ..Self::default() }
    }

    /// The last right operand that was packed.
    pub fn into_packed(self) -> Packed {
        self.packed
    }

    /// Computes up to `max_rows` more rows of the plan, and returns the result after the last.
    pub fn advance(
        &mut self,
        fabric: &dyn Fabric,
        plan: &TensorPlan<'_>,
        max_rows: usize,
    ) -> Result<Option<Tensor>, RunError> {
        // Both versions define these alike.
        let (Arithmetic::V1 | Arithmetic::V2) = plan.arithmetic();
        let Self { packed, rows_done, ints, floats } = self;
        let values = match plan.work() {
            TensorWork::GemmI8 { a, b, shape } => NextRows { a, shape, rows_done, max_rows }
                .run(&mut packed.int8, ints, |index| fabric.gemm_i8(right_operand(b, shape, index)))?
                .map(Values::Int32),
            TensorWork::GemmF32 { a, b, shape } => NextRows { a, shape, rows_done, max_rows }
                .run(&mut packed.float, floats, |index| fabric.gemm_f32(right_operand(b, shape, index)))?
                .map(Values::Float32),
            TensorWork::Softmax { x, cols } => {
                let shape = GemmShape { batch: 1, m: x.len() / cols, k: cols, n: cols };
                NextRows { a: x, shape, rows_done, max_rows }
                    .run(&mut packed.float, floats, |_| fabric.softmax(cols))?
                    .map(Values::Float32)
            }
        };
        match values {
            Some(values) => Ok(Some(plan.finish(values)?)),
            None => Ok(None),
        }
    }
}

fn right_operand<T: Copy>(b: &[T], GemmShape { k, n, .. }: GemmShape, index: usize) -> Matrix<'_, T> {
    Matrix::new(&b[index * k * n..][..k * n], n)
}

/// The next rows of a run.
struct NextRows<'a, Input> {
    a: &'a [Input],
    shape: GemmShape,
    rows_done: &'a mut usize,
    max_rows: usize,
}

impl<Input> NextRows<'_, Input> {
    fn run<Output: Pod>(
        self,
        kernel: &mut Option<Box<dyn Kernel<Input, Output>>>,
        out: &mut Vec<Output>,
        pack: impl Fn(usize) -> Result<Box<dyn Kernel<Input, Output>>, FabricError>,
    ) -> Result<Option<Vec<Output>>, FabricError> {
        let GemmShape { batch, m, k, n } = self.shape;
        if *self.rows_done == 0 {
            *out = buffers::take(batch * m * n);
        }
        let last = self.rows_done.saturating_add(self.max_rows).min(batch * m);
        while *self.rows_done < last {
            let first = *self.rows_done;
            let index = *self.rows_done / m;
            if index > 0 && first.is_multiple_of(m) {
                *kernel = None;
            }
            let kernel = match kernel {
                Some(kernel) => kernel,
                None => kernel.insert(pack(index)?),
            };
            let end = last.min((index + 1) * m);
            kernel.run(&self.a[first * k..end * k], &mut out[first * n..end * n])?;
            *self.rows_done = end;
        }
        if last < batch * m {
            return Ok(None);
        }
        Ok(Some(std::mem::take(out)))
    }
}
