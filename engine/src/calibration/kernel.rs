//! A kernel alone as repeatable work, the way other libraries are timed: its output buffer is reused.

use std::sync::Arc;
use std::time::Duration;

use joulemux_fabrics::{Fabric, FabricError, Kernel, RunError};
use joulemux_kernels::{Matrix, TensorPlan, TensorWork, Values};

use super::workload::{Prepared, Repeat, Workload};
use crate::fleet::work::tensor_work;
use crate::tensors::TensorRef;

const MAX_DEVICE_RUNS: u128 = 100_000;

type Plan = Arc<TensorPlan<'static>>;
type Pack<Input, Output> = fn(&dyn Fabric, &[Input], usize) -> Result<Box<dyn Kernel<Input, Output>>, FabricError>;

impl Workload {
    pub(crate) fn kernel(plan: TensorPlan<'static>, repack: bool) -> Self {
        let plan = Arc::new(plan);
        Self::new(tensor_work(plan.work(), !repack), move |fabric, _| match plan.work() {
            TensorWork::GemmI8 { shape, .. } => Runs::prepare(
                fabric,
                &plan,
                repack,
                shape.n,
                |fabric, b, n| fabric.gemm_i8(Matrix::new(b, n)),
                Values::Int32,
            ),
            TensorWork::GemmF32 { shape, .. } => Runs::prepare(
                fabric,
                &plan,
                repack,
                shape.n,
                |fabric, b, n| fabric.gemm_f32(Matrix::new(b, n)),
                Values::Float32,
            ),
            TensorWork::Softmax { cols, .. } => {
                Runs::prepare(fabric, &plan, repack, cols, |fabric, _, cols| fabric.softmax(cols), Values::Float32)
            }
        })
    }
}

struct Runs<'a, Input, Output> {
    fabric: &'a dyn Fabric,
    plan: Plan,
    repack: bool,
    cols: usize,
    pack: Pack<Input, Output>,
    values: fn(Vec<Output>) -> Values,
    kernel: Option<Box<dyn Kernel<Input, Output>>>,
    out: Vec<Output>,
}

/// The plan's first operand and its last.
fn operands<Input: bytemuck::Pod>(plan: &Plan) -> [&[Input]; 2] {
    let operands = plan.operands();
    [0, operands.len() - 1].map(|index| bytemuck::cast_slice(operands[index].1.bytes()))
}

impl<'a, Input: bytemuck::Pod, Output: Clone + Default + 'static> Runs<'a, Input, Output> {
    fn prepare(
        fabric: &'a dyn Fabric,
        plan: &Plan,
        repack: bool,
        cols: usize,
        pack: Pack<Input, Output>,
        values: fn(Vec<Output>) -> Values,
    ) -> Prepared<'a> {
        let out = vec![Output::default(); plan.output_len()];
        Ok(Box::new(Self { fabric, plan: Arc::clone(plan), repack, cols, pack, values, kernel: None, out }))
    }

    fn digest_of(&self, out: Vec<Output>) -> Result<TensorRef, RunError> {
        Ok(TensorRef::of(&self.plan.finish((self.values)(out))?))
    }
}

impl<Input: bytemuck::Pod, Output: Clone + Default + 'static> Repeat for Runs<'_, Input, Output> {
    fn run(&mut self) -> Result<(), RunError> {
        let [rows, weight] = operands(&self.plan);
        let kept = self.kernel.take().filter(|_| !self.repack);
        let kernel = self.kernel.insert(kept.map_or_else(|| (self.pack)(self.fabric, weight, self.cols), Ok)?);
        Ok(kernel.run(rows, &mut self.out)?)
    }

    fn digest(&mut self) -> Result<Option<String>, RunError> {
        Ok(Some(self.digest_of(self.out.clone())?.to_string()))
    }

    /// One run shows how many fill `duration`.
    fn device_ns(&mut self, duration: Duration) -> Result<Option<u64>, RunError> {
        let ([rows, _], mut out) = (operands(&self.plan), vec![Output::default(); self.out.len()]);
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
