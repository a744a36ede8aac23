//! Kernels and models: each is the buffers that it keeps on the device, and a source of jobs.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};
use joulemux_kernels::Matrix;
use joulemux_kernels::decode::{KvRows, Plan, Row, Slot};
use joulemux_kernels::wgsl::{self, Buffer, Cache, Gemm, GemmElement, ShaderJob, Target};

use super::device::{Buffers, Device};
use crate::{Decoder, FabricError, Kernel};

/// The resident buffers that a series of jobs shares. Dropping it frees them.
pub(super) struct ResidentBuffers {
    resident: Buffers,
    device: Rc<Device>,
}

impl ResidentBuffers {
    pub(super) fn new(device: &Rc<Device>) -> Self {
        Self { resident: Buffers::new(), device: Rc::clone(device) }
    }

    pub(super) fn run(&mut self, job: &ShaderJob<'_>, out: &mut [u8]) -> Result<(), FabricError> {
        self.device.run(job, &mut self.resident, out)
    }

    fn target(&self) -> Target {
        self.device.target
    }
}

pub(super) struct GemmKernel<T> {
    buffers: ResidentBuffers,
    gemm: Gemm<T>,
}

impl<T: GemmElement> GemmKernel<T> {
    pub(super) fn load(mut buffers: ResidentBuffers, b: Matrix<'_, T>) -> Result<Self, FabricError> {
        let gemm = Gemm::new(buffers.target(), b.rows(), b.cols());
        for job in gemm.upload_jobs(b) {
            buffers.run(&job, &mut [])?;
        }
        Ok(Self { buffers, gemm })
    }
}

impl<T: GemmElement, Output: Pod> Kernel<T, Output> for GemmKernel<T> {
    fn run(&mut self, rows: &[T], out: &mut [Output]) -> Result<(), FabricError> {
        for job in self.gemm.jobs(rows) {
            self.buffers.run(&job, cast_slice_mut(out))?;
        }
        Ok(())
    }
}

pub(super) struct SoftmaxKernel {
    buffers: ResidentBuffers,
    cols: usize,
}

impl SoftmaxKernel {
    pub(super) fn new(buffers: ResidentBuffers, cols: usize) -> Self {
        Self { buffers, cols }
    }
}

impl Kernel<f32, f32> for SoftmaxKernel {
    fn run(&mut self, rows: &[f32], out: &mut [f32]) -> Result<(), FabricError> {
        for job in wgsl::softmax_jobs(self.buffers.target(), rows, self.cols) {
            self.buffers.run(&job, cast_slice_mut(out))?;
        }
        Ok(())
    }
}

pub(super) struct WebgpuDecoder {
    buffers: ResidentBuffers,
    plan: Arc<Plan>,
    cache: Cache,
}

impl WebgpuDecoder {
    pub(super) fn load(mut buffers: ResidentBuffers, plan: &Arc<Plan>) -> Result<Self, FabricError> {
        buffers.device.memory.free_idle();
        buffers.device.memory.check_room(plan.weight_bytes())?;
        for job in wgsl::upload_jobs(buffers.target(), plan) {
            buffers.run(&job?, &mut [])?;
        }
        Ok(Self { cache: Cache::new(buffers.target(), plan), plan: Arc::clone(plan), buffers })
    }
}

impl Decoder for WebgpuDecoder {
    fn step(&mut self, rows: &[Row], out: &mut [i32]) -> Result<(), FabricError> {
        self.buffers.run(&wgsl::step_job(self.buffers.target(), &self.plan, rows), cast_slice_mut(out))
    }

    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError> {
        let mut rows = KvRows::zeroed(self.plan.shape(), positions.clone());
        for piece in self.cache.pieces(slot, positions) {
            let mut bytes = vec![0; self.cache.size_bytes(&piece)];
            self.buffers.run(&self.cache.read_job(&piece), &mut bytes)?;
            self.cache.unpack(&piece, &bytes, &mut rows);
        }
        Ok(rows)
    }

    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError> {
        for piece in self.cache.pieces(slot, rows.positions.clone()) {
            self.buffers.run(&self.cache.write_job(&piece, rows), &mut [])?;
        }
        Ok(())
    }

    fn release(&mut self, slot: Slot) {
        self.buffers.resident.retain(|name, _| !matches!(*name, Buffer::Cache { slot: owner, .. } if owner == slot.0));
    }
}
