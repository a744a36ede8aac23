//! Running a checked GEMM or softmax on any fabric.

use joulemux_kernels::{GemmShape, Matrix, Tensor, TensorPlan, TensorWork, Values};

use crate::{Fabric, FabricError, Kernel, RunError};

/// Computes the plan's result on `fabric`.
pub fn run_tensor(fabric: &dyn Fabric, plan: &TensorPlan<'_>) -> Result<Tensor, RunError> {
    let values = match plan.work() {
        TensorWork::GemmI8 { a, b, shape } => Values::Int32(gemm(a, b, shape, |b| fabric.gemm_i8(b))?),
        TensorWork::GemmF32 { a, b, shape } => Values::Float32(gemm(a, b, shape, |b| fabric.gemm_f32(b))?),
        TensorWork::Softmax { x, cols } => {
            let mut out = vec![0.0; x.len()];
            fabric.softmax(cols)?.run(x, &mut out)?;
            Values::Float32(out)
        }
    };
    Ok(plan.finish(values)?)
}

fn gemm<Input, Output: Clone + Default>(
    a: &[Input],
    b: &[Input],
    GemmShape { batch, m, k, n }: GemmShape,
    pack: impl Fn(Matrix<'_, Input>) -> Result<Box<dyn Kernel<Input, Output>>, FabricError>,
) -> Result<Vec<Output>, FabricError> {
    let mut out = vec![Output::default(); batch * m * n];
    for ((a, b), out) in a.chunks_exact(m * k).zip(b.chunks_exact(k * n)).zip(out.chunks_exact_mut(m * n)) {
        pack(Matrix::new(b, n))?.run(a, out)?;
    }
    Ok(out)
}
