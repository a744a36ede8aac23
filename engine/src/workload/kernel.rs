//! A kernel alone as repeatable work, the way other libraries are timed: its output buffer is reused.

use std::sync::Arc;
use std::time::Duration;

use joulemux_fabrics::{Fabric, FabricError, Kernel, RunError};
use joulemux_kernels::{Matrix, TensorPlan, TensorWork, Values};
use joulemux_protocol::TensorRef;
use joulemux_util::buffers;

use super::Repeat;
use crate::work::Weight;

const MAX_DEVICE_RUNS: u128 = 100_000;

type SharedPlan = Arc<TensorPlan<'static>>;
type Pack<Input, Output> = fn(&dyn Fabric, &[Input], usize) -> Result<Box<dyn Kernel<Input, Output>>, FabricError>;

pub(super) fn runs<'a>(fabric: &'a dyn Fabric, plan: &SharedPlan, weight: Weight) -> Box<dyn Repeat + 'a> {
    match plan.work() {
        TensorWork::GemmI8 { shape, .. } => {
            let pack: Pack<i8, i32> = |fabric, b, n| fabric.gemm_i8(Matrix::new(b, n));
            Box::new(KernelRuns::new(fabric, plan, weight, shape.n, pack, Values::Int32))
        }
        TensorWork::GemmF32 { shape, .. } => {
            let pack: Pack<f32, f32> = |fabric, b, n| fabric.gemm_f32(Matrix::new(b, n));
            Box::new(KernelRuns::new(fabric, plan, weight, shape.n, pack, Values::Float32))
        }
        TensorWork::Softmax { cols, .. } => {
            let pack: Pack<f32, f32> = |fabric, _, cols| fabric.softmax(cols);
            Box::new(KernelRuns::new(fabric, plan, weight, cols, pack, Values::Float32))
        }
    }
}

struct KernelRuns<'a, Input, Output> {
    fabric: &'a dyn Fabric,
    plan: SharedPlan,
    weight: Weight,
    cols: usize,
    pack: Pack<Input, Output>,
    values: fn(Vec<Output>) -> Values,
    kernel: Option<Box<dyn Kernel<Input, Output>>>,
    out: Vec<Output>,
}

/// The plan's first operand and its last.
fn operands<Input: bytemuck::Pod>(plan: &SharedPlan) -> [&[Input]; 2] {
    let operands = plan.operands();
    [0, operands.len() - 1].map(|index| bytemuck::cast_slice(operands[index].1.bytes()))
}

impl<'a, Input: bytemuck::Pod, Output: bytemuck::Pod + Default> KernelRuns<'a, Input, Output> {
    fn new(
        fabric: &'a dyn Fabric,
        plan: &SharedPlan,
        weight: Weight,
        cols: usize,
        pack: Pack<Input, Output>,
        values: fn(Vec<Output>) -> Values,
    ) -> Self {
        let mut out = buffers::take(plan.output_len());
        // It may hold another fabric's result, which would hide values that this one leaves unwritten.
        out.fill(Output::default());
        Self { fabric, plan: Arc::clone(plan), weight, cols, pack, values, kernel: None, out }
    }

    fn digest_of(&self, out: Vec<Output>) -> Result<TensorRef, RunError> {
        Ok(TensorRef::of(&self.plan.finish((self.values)(out))?))
    }
}

impl<Input: bytemuck::Pod, Output: bytemuck::Pod + Default> Repeat for KernelRuns<'_, Input, Output> {
    fn run(&mut self) -> Result<(), RunError> {
        let [rows, weight] = operands(&self.plan);
        let kernel = match self.kernel.take().filter(|_| self.weight == Weight::Packed) {
            Some(kept) => kept,
            None => (self.pack)(self.fabric, weight, self.cols)?,
        };
        Ok(self.kernel.insert(kernel).run(rows, &mut self.out)?)
    }

    fn digest(&mut self) -> Result<Option<String>, RunError> {
        Ok(Some(self.digest_of(self.out.clone())?.to_string()))
    }

    /// One run shows how many fill `duration`.
    fn device_ns(&mut self, duration: Duration) -> Result<Option<u64>, RunError> {
        let [rows, _] = operands(&self.plan);
        let mut out = vec![Output::default(); self.out.len()];
        let Some(kernel) = &mut self.kernel else { return Ok(None) };
        let Some(once) = kernel.time_on_device(rows, &mut out, 1)? else { return Ok(None) };
        let repeats = (duration.as_nanos() / once.as_nanos().max(1)).clamp(3, MAX_DEVICE_RUNS) as u32;
        let total = kernel.time_on_device(rows, &mut out, repeats)?;
        if self.digest_of(out)? != self.digest_of(self.out.clone())? {
            return Err(FabricError::Driver("the runs on resident data gave another result".into()).into());
        }
        Ok(total.map(|total| (total / repeats).as_nanos() as u64))
    }
}
