//! The `reference` fabric: the scalar definition, on one thread.

use std::ops::Range;
use std::sync::Arc;

use joulemux_kernels::decode::{KvRows, Plan, Row, Slot};
use joulemux_kernels::{Arithmetic, Matrix, reference};

use crate::cpu_time::{ThreadClock, total_ns};
use crate::fabric::kernel_digest;
use crate::{Decoder, Fabric, FabricError, FabricInfo, FabricUsage, Kernel, Options, Silicon};

struct Reference {
    info: FabricInfo,
    clock: ThreadClock,
}

/// Opens the reference, which every machine has.
pub fn open(options: &Options) -> Box<dyn Fabric> {
    let info = FabricInfo {
        device: options.cpu_name.clone(),
        driver: "scalar".into(),
        kernel_digest: kernel_digest([joulemux_kernels::SOURCE_DIGEST]),
        silicon: Silicon::Host,
    };
    Box::new(Reference { info, clock: ThreadClock::current() })
}

impl Fabric for Reference {
    fn info(&self) -> &FabricInfo {
        &self.info
    }

    fn usage(&self) -> FabricUsage {
        FabricUsage { host_cpu_ns: total_ns(&[self.clock]), ..FabricUsage::default() }
    }

    fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
        let values = b.values().to_vec();
        let cols = b.cols();
        Ok(host_kernel(move |a, out| reference::gemm_i8(a, Matrix::new(&values, cols), out)))
    }

    fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        let values = b.values().to_vec();
        let cols = b.cols();
        Ok(host_kernel(move |a, out| reference::gemm_f32(a, Matrix::new(&values, cols), out)))
    }

    fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        Ok(host_kernel(move |x, out| reference::softmax(x, cols, out)))
    }

    fn decodes_in(&self, _: Arithmetic) -> bool {
        true
    }

    fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError> {
        Ok(Box::new(reference::Decoder::new(Arc::clone(plan))?))
    }
}

/// A kernel on the host, where nothing can fail.
pub(crate) fn host_kernel<I, O>(run: impl FnMut(&[I], &mut [O]) + 'static) -> Box<dyn Kernel<I, O>> {
    struct HostKernel<F>(F);
    impl<I, O, F: FnMut(&[I], &mut [O])> Kernel<I, O> for HostKernel<F> {
        fn run(&mut self, rows: &[I], out: &mut [O]) -> Result<(), FabricError> {
            self.0(rows, out);
            Ok(())
        }
    }
    Box::new(HostKernel(run))
}

impl Decoder for reference::Decoder {
    fn step(&mut self, rows: &[Row], out: &mut [i32]) -> Result<(), FabricError> {
        out.copy_from_slice(&Self::step(self, rows));
        Ok(())
    }

    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError> {
        Ok(Self::read_kv(self, slot, positions))
    }

    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError> {
        Self::write_kv(self, slot, rows);
        Ok(())
    }

    fn release(&mut self, slot: Slot) {
        Self::release(self, slot);
    }
}
