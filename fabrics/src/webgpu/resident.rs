//! Kernels and models: each is the buffers that it keeps on the device, and a source of jobs.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};
use joulemux_kernels::Matrix;
use joulemux_kernels::decode::{KvRows, Plan, Row, Slot};
use joulemux_kernels::wgsl::{self, Buffer, Cache, Gemm, Job, Operand, Target};

use super::device::{Buffers, Device};
use crate::{Decoder, FabricError, Kernel};

/// The resident buffers that a series of jobs shares. Dropping it frees them.
pub(super) struct Session {
    resident: Buffers,
    device: Rc<Device>,
}

impl Session {
    pub(super) fn new(device: &Rc<Device>) -> Self {
        Self { resident: Buffers::new(), device: Rc::clone(device) }
    }

    pub(super) fn run(&mut self, job: &Job<'_>, out: &mut [u8]) -> Result<(), FabricError> {
        self.device.run(job, &mut self.resident, out)
    }

    fn target(&self) -> Target {
        self.device.target
    }
}

pub(super) struct GemmKernel<T> {
    session: Session,
    gemm: Gemm<T>,
}

impl<T: Operand> GemmKernel<T> {
    pub(super) fn load(mut session: Session, b: Matrix<'_, T>) -> Result<Self, FabricError> {
        let gemm = Gemm::new(session.target(), b.rows(), b.cols());
        gemm.upload_jobs(b).try_for_each(|job| session.run(&job, &mut []))?;
        Ok(Self { session, gemm })
    }
}

impl<T: Operand, Output: Pod> Kernel<T, Output> for GemmKernel<T> {
    fn run(&mut self, rows: &[T], out: &mut [Output]) -> Result<(), FabricError> {
        self.gemm.jobs(rows).try_for_each(|job| self.session.run(&job, cast_slice_mut(out)))
    }
}

pub(super) struct SoftmaxKernel {
    session: Session,
    cols: usize,
}

impl SoftmaxKernel {
    pub(super) fn new(session: Session, cols: usize) -> Self {
        Self { session, cols }
    }
}

impl Kernel<f32, f32> for SoftmaxKernel {
    fn run(&mut self, rows: &[f32], out: &mut [f32]) -> Result<(), FabricError> {
        let mut jobs = wgsl::softmax_jobs(self.session.target(), rows, self.cols);
        jobs.try_for_each(|job| self.session.run(&job, cast_slice_mut(out)))
    }
}

pub(super) struct Model {
    session: Session,
    plan: Arc<Plan>,
    cache: Cache,
}

impl Model {
    pub(super) fn load(mut session: Session, plan: &Arc<Plan>) -> Result<Self, FabricError> {
        session.device.memory.free_idle();
        session.device.memory.check_room(plan.weight_bytes())?;
        wgsl::upload_jobs(session.target(), plan).try_for_each(|job| session.run(&job?, &mut []))?;
        Ok(Self { cache: Cache::new(session.target(), *plan.shape()), plan: Arc::clone(plan), session })
    }
}

impl Decoder for Model {
    fn step(&mut self, rows: &[Row], logits: &mut [i32]) -> Result<(), FabricError> {
        self.session.run(&wgsl::step_job(self.session.target(), &self.plan, rows), cast_slice_mut(logits))
    }

    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError> {
        let mut rows = KvRows::zeroed(self.plan.shape(), positions.clone());
        for piece in self.cache.pieces(slot, positions) {
            let mut bytes = vec![0; self.cache.size_bytes(&piece)];
            self.session.run(&self.cache.read_job(&piece), &mut bytes)?;
            self.cache.unpack(&piece, &bytes, &mut rows);
        }
        Ok(rows)
    }

    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError> {
        let mut pieces = self.cache.pieces(slot, rows.positions.clone());
        pieces.try_for_each(|piece| self.session.run(&self.cache.write_job(&piece, rows), &mut []))
    }

    fn release(&mut self, slot: Slot) {
        self.session.resident.retain(|name, _| !matches!(*name, Buffer::Cache { slot: owner, .. } if owner == slot.0));
    }
}
