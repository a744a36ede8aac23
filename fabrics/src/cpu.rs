//! The `cpu` fabric: SIMD kernels on a pool of threads.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use joulemux_kernels::Matrix;
use joulemux_kernels::cpu::{self, Isa, PackedF32, PackedI8};
use joulemux_kernels::decode::{KvRows, Plan, Row, Slot};
use joulemux_util::thread::thread_name;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::cpu_time::{ThreadClock, total_ns};
use crate::fabric::kernel_digest;
use crate::reference::host_kernel;
use crate::{Decoder, Fabric, FabricError, FabricInfo, FabricUsage, Kernel, Options, Silicon, Unavailable};

struct Cpu {
    info: FabricInfo,
    isa: Isa,
    isas: Vec<Isa>,
    pools: Rc<ThreadPools>,
    clocks: Vec<ThreadClock>,
}

/// All the threads, half of them, and one. Work that memory limits is as quick on fewer, and cheaper.
struct ThreadPools {
    by_size: Vec<ThreadPool>,
    current: Cell<usize>,
}

impl ThreadPools {
    fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.by_size[self.current.get()].install(work)
    }
}

pub(crate) fn open(options: &Options) -> Result<Box<dyn Fabric>, Unavailable> {
    let isas = options.isa.map_or_else(Isa::available, |isa| vec![isa]);
    let max_threads =
        options.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    let mut sizes = vec![max_threads, max_threads.div_ceil(2), 1];
    sizes.dedup();
    let by_size = sizes.into_iter().map(start_pool).collect::<Result<Vec<_>, _>>()?;
    let others = by_size.iter().filter(|pool| pool.current_thread_index().is_none());
    let mut clocks: Vec<_> = others.flat_map(|pool| pool.broadcast(|_| ThreadClock::current())).collect();
    clocks.push(ThreadClock::current());
    let info = FabricInfo {
        device: options.cpu_name.clone(),
        driver: String::new(),
        kernel_digest: String::new(),
        silicon: Silicon::Host,
    };
    let mut cpu =
        Cpu { info, isa: isas[0], isas, pools: Rc::new(ThreadPools { by_size, current: Cell::new(0) }), clocks };
    cpu.select_variant(0);
    Ok(Box::new(cpu))
}

fn start_pool(threads: usize) -> Result<ThreadPool, Unavailable> {
    // Waking another thread would cost a tiny job many times its work, so the pool of one is the
    // fabric's own thread, unless that is already in a pool.
    if threads == 1
        && let Ok(pool) = ThreadPoolBuilder::new().num_threads(1).use_current_thread().build()
    {
        return Ok(pool);
    }
    let builder =
        ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| thread_name(&format!("cpu-{index}")));
    let pool = builder.build().map_err(|error| Unavailable {
        reason: format!("cannot start {threads} threads: {error}"),
        fix: "ask for fewer with --threads".into(),
    })?;
    #[cfg(target_os = "linux")]
    pool.broadcast(|context| pin_to_own_core(context.index(), threads));
    Ok(pool)
}

/// Linux may wake two of a pool's threads on one core and leave them there for seconds, at half the
/// speed. A pool with a thread for every core that it may use gives each thread its own.
#[cfg(target_os = "linux")]
fn pin_to_own_core(index: usize, threads: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    // If a call fails, the thread just stays free to move.
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    if cores.len() == threads {
        let mut own = CpuSet::new();
        own.set(cores[index]);
        let _ = sched_setaffinity(None, &own);
    }
}

impl Cpu {
    fn kernel<I: Sync, O: Send>(&self, run: impl Fn(&[I], &mut [O]) + Sync + 'static) -> Box<dyn Kernel<I, O>> {
        let pools = Rc::clone(&self.pools);
        host_kernel(move |rows, out| pools.install(|| run(rows, out)))
    }
}

impl Fabric for Cpu {
    fn info(&self) -> &FabricInfo {
        &self.info
    }

    fn usage(&self) -> FabricUsage {
        FabricUsage { host_cpu_ns: total_ns(&self.clocks), ..FabricUsage::default() }
    }

    fn variants(&self) -> usize {
        self.isas.len()
    }

    /// On a busy machine, timing would choose a slower instruction set, and that choice is stored.
    fn variants_need_timing(&self) -> bool {
        false
    }

    fn select_variant(&mut self, variant: usize) {
        let isa = self.isas[variant];
        let threads = self.thread_counts()[0];
        self.isa = isa;
        self.info.driver = format!("{isa}, {threads} {}", if threads == 1 { "thread" } else { "threads" });
        self.info.kernel_digest = kernel_digest([joulemux_kernels::SOURCE_DIGEST, &isa.to_string()]);
    }

    fn thread_counts(&self) -> Vec<u32> {
        self.pools.by_size.iter().map(|pool| pool.current_num_threads() as u32).collect()
    }

    fn use_threads(&self, count: u32) {
        let sizes = &self.pools.by_size;
        self.pools.current.set(sizes.iter().position(|pool| pool.current_num_threads() == count as usize).unwrap_or(0));
    }

    fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
        let isa = self.isa;
        let packed = self.pools.install(|| PackedI8::new(isa, b));
        Ok(self.kernel(move |a, out| packed.gemm(a, out)))
    }

    fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        let isa = self.isa;
        let packed = self.pools.install(|| PackedF32::new(isa, b));
        Ok(self.kernel(move |a, out| packed.gemm(a, out)))
    }

    fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        let isa = self.isa;
        Ok(self.kernel(move |x, out| cpu::softmax(isa, x, cols, out)))
    }

    fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError> {
        let isa = self.isa;
        let decoder = self.pools.install(|| cpu::Decoder::new(isa, Arc::clone(plan)))?;
        Ok(Box::new(CpuDecoder { decoder, pools: Rc::clone(&self.pools) }))
    }
}

struct CpuDecoder {
    decoder: cpu::Decoder,
    pools: Rc<ThreadPools>,
}

impl Decoder for CpuDecoder {
    fn step(&mut self, rows: &[Row], out: &mut [i32]) -> Result<(), FabricError> {
        let decoder = &mut self.decoder;
        self.pools.install(|| decoder.step(rows, out));
        Ok(())
    }

    fn read_kv(&mut self, slot: Slot, positions: Range<u32>) -> Result<KvRows, FabricError> {
        Ok(self.decoder.read_kv(slot, positions))
    }

    fn write_kv(&mut self, slot: Slot, rows: &KvRows) -> Result<(), FabricError> {
        self.decoder.write_kv(slot, rows);
        Ok(())
    }

    fn release(&mut self, slot: Slot) {
        self.decoder.release(slot);
    }
}
