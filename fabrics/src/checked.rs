//! A fabric whose int8 products are checked on the host before anyone sees them.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use joulemux_kernels::Matrix;
use joulemux_kernels::decode::Plan;
use joulemux_util::spawn_named_scoped;

use crate::cpu_time::ThreadClock;
use crate::fabric::CaseOutcome;
use crate::freivalds::ProductCheck;
use crate::{Decoder, Fabric, FabricError, FabricInfo, FabricUsage, Kernel};

/// One core cannot read a large product as fast as a GPU makes it, so each thread takes at least this much.
const MIN_BYTES_PER_THREAD: usize = 4 << 20;
const MAX_THREADS: usize = 8;

/// Gives [`FabricError::WrongResult`] in place of a wrong int8 product. The check is part of the kernel's run, and so
/// of every time and energy that is measured, predicted or charged.
pub struct Checked {
    fabric: Box<dyn Fabric>,
    /// Of the threads that have helped with checks.
    helpers_cpu_ns: Rc<Cell<u64>>,
}

impl Checked {
    /// Checks the int8 products of `fabric`.
    pub fn new(fabric: Box<dyn Fabric>) -> Self {
        Self { fabric, helpers_cpu_ns: Rc::default() }
    }
}

impl Fabric for Checked {
    fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
        let kernel = self.fabric.gemm_i8(b)?;
        let mut secret = vec![0; b.cols()];
        getrandom::fill(bytemuck::cast_slice_mut(&mut secret))
            .map_err(|error| FabricError::Driver(format!("no random numbers to check it with: {error}")))?;
        let check = ProductCheck::new(b, &secret);
        Ok(Box::new(CheckedGemm { kernel, check, depth: b.rows(), helpers_cpu_ns: Rc::clone(&self.helpers_cpu_ns) }))
    }

    fn info(&self) -> &FabricInfo {
        self.fabric.info()
    }

    fn usage(&self) -> FabricUsage {
        let usage = self.fabric.usage();
        FabricUsage { host_cpu_ns: usage.host_cpu_ns + self.helpers_cpu_ns.get(), ..usage }
    }

    fn variants(&self) -> usize {
        self.fabric.variants()
    }

    fn variants_need_timing(&self) -> bool {
        self.fabric.variants_need_timing()
    }

    fn select_variant(&mut self, variant: usize) {
        self.fabric.select_variant(variant);
    }

    fn thread_counts(&self) -> Vec<u32> {
        self.fabric.thread_counts()
    }

    fn use_threads(&self, count: u32) {
        self.fabric.use_threads(count);
    }

    fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        self.fabric.gemm_f32(b)
    }

    fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        self.fabric.softmax(cols)
    }

    fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError> {
        self.fabric.decoder(plan)
    }

    fn own_cases(&self) -> Result<Vec<CaseOutcome>, FabricError> {
        self.fabric.own_cases()
    }
}

/// The check lives as long as the packed weight, so a weight that is kept is read only once.
struct CheckedGemm {
    kernel: Box<dyn Kernel<i8, i32>>,
    check: ProductCheck,
    depth: usize,
    helpers_cpu_ns: Rc<Cell<u64>>,
}

impl CheckedGemm {
    fn is_right(&self, a: &[i8], product: &[i32]) -> bool {
        let threads = match (size_of_val(a) + size_of_val(product)) / MIN_BYTES_PER_THREAD {
            0 | 1 => return self.check.passes(a, product),
            wanted => wanted.min(MAX_THREADS).min(thread::available_parallelism().map_or(1, usize::from)),
        };
        let rows = a.len() / self.depth;
        let cols = product.len() / rows;
        let rows_per_thread = rows.div_ceil(threads);
        let parts = a.chunks(rows_per_thread * self.depth).zip(product.chunks(rows_per_thread * cols));
        let check = &self.check;
        thread::scope(|scope| {
            let mut is_right = true;
            let mut helpers = Vec::new();
            for (a, product) in parts {
                let help = move || (check.passes(a, product), ThreadClock::current().elapsed_ns());
                match spawn_named_scoped(scope, "check", help) {
                    Ok(helper) => helpers.push(helper),
                    Err(_) => is_right &= check.passes(a, product),
                }
            }
            for helper in helpers {
                let (has_passed, cpu_ns) = helper.join().expect("a check does not panic");
                is_right &= has_passed;
                self.helpers_cpu_ns.update(|total_ns| total_ns + cpu_ns.expect("a thread can read its own clock"));
            }
            is_right
        })
    }
}

impl Kernel<i8, i32> for CheckedGemm {
    fn run(&mut self, rows: &[i8], out: &mut [i32]) -> Result<(), FabricError> {
        self.kernel.run(rows, out)?;
        if !self.is_right(rows, out) {
            return Err(FabricError::WrongResult("an int8 product failed its check".into()));
        }
        Ok(())
    }

    fn time_on_device(&mut self, rows: &[i8], out: &mut [i32], repeats: u32) -> Result<Option<Duration>, FabricError> {
        self.kernel.time_on_device(rows, out, repeats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Multiplies ones by a row of ones, but for one wrong value.
    struct WrongAt(Option<usize>);

    impl Kernel<i8, i32> for WrongAt {
        fn run(&mut self, _rows: &[i8], out: &mut [i32]) -> Result<(), FabricError> {
            out.fill(1);
            if let Some(offset) = self.0 {
                out[offset] ^= i32::MIN;
            }
            Ok(())
        }
    }

    #[test]
    fn a_product_that_threads_share_is_checked_whole_and_their_time_is_counted() {
        let rows = 1025;
        let cols = 2048;
        let helpers_cpu_ns = Rc::<Cell<u64>>::default();
        for wrong_at in [None, Some(0), Some(rows / 2 * cols), Some(rows * cols - 1)] {
            let check = ProductCheck::new(Matrix::new(&vec![1; cols], cols), &vec![4; cols]);
            let kernel = Box::new(WrongAt(wrong_at));
            let mut gemm = CheckedGemm { kernel, check, depth: 1, helpers_cpu_ns: Rc::clone(&helpers_cpu_ns) };
            assert_eq!(gemm.run(&vec![1; rows], &mut vec![0; rows * cols]).is_ok(), wrong_at.is_none());
        }
        assert!(helpers_cpu_ns.get() > 0);
    }
}
