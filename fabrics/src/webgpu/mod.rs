//! The `webgpu` fabric: a thin wgpu driver for the jobs of [`joulemux_kernels::wgsl`].

mod adapter;
mod device;
mod errors;
mod memory;
mod resident;
#[cfg(test)]
mod tests;
mod threads;

use std::rc::Rc;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use joulemux_kernels::Matrix;
use joulemux_kernels::decode::Plan;
use joulemux_kernels::wgsl::{KernelSet, Semantics};

use self::device::Device;
use self::resident::{GemmKernel, ResidentBuffers, SoftmaxKernel, WebgpuDecoder};
use self::threads::DriverThreads;
use crate::fabric::CaseOutcome;
use crate::{Decoder, Fabric, FabricError, FabricInfo, FabricUsage, Kernel};

pub(crate) use self::adapter::discover;

struct Webgpu {
    info: FabricInfo,
    adapter: wgpu::AdapterInfo,
    /// The variants, in order of preference.
    sets: Vec<KernelSet>,
    device: Rc<Device>,
    threads: DriverThreads,
}

impl Fabric for Webgpu {
    fn info(&self) -> &FabricInfo {
        &self.info
    }

    fn usage(&self) -> FabricUsage {
        FabricUsage {
            compilations: self.device.compilations(),
            device_bytes: self.device.memory.held_bytes(),
            host_cpu_ns: self.threads.cpu_ns(),
        }
    }

    fn variants(&self) -> usize {
        self.sets.len()
    }

    fn select_variant(&mut self, variant: usize) {
        let set = self.sets[variant];
        Rc::get_mut(&mut self.device).expect("no kernel or decoder is alive").use_kernels(set);
        self.info = adapter::describe(&self.adapter, set);
    }

    fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
        Ok(Box::new(GemmKernel::load(ResidentBuffers::new(&self.device), b)?))
    }

    fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        Ok(Box::new(GemmKernel::load(ResidentBuffers::new(&self.device), b)?))
    }

    fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        Ok(Box::new(SoftmaxKernel::new(ResidentBuffers::new(&self.device), cols)))
    }

    fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError> {
        Ok(Box::new(WebgpuDecoder::load(ResidentBuffers::new(&self.device), plan)?))
    }

    fn own_cases(&self) -> Result<Vec<CaseOutcome>, FabricError> {
        let semantics = Semantics::committed();
        let mut results = vec![0; semantics.result_len()];
        ResidentBuffers::new(&self.device).run(&semantics.job(self.device.target), cast_slice_mut(&mut results))?;
        let compared = semantics.compare(&results).into_iter();
        Ok(compared
            .map(|(case, difference)| CaseOutcome { name: case.name.clone(), required: case.required, difference })
            .collect())
    }
}
