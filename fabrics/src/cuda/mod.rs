//! The `cuda` fabric: a thin driver that runs what [`joulemux_kernels::cuda`] decides to launch.
//!
//! Each device has one stream, so memory that goes back to the pool can be handed out again at
//! once: whatever uses it next is queued behind whatever used it last.

mod code;
mod context;
mod decoder;
mod driver;
mod pool;
mod row_kernel;
mod timer;
mod transfer;

use std::rc::Rc;
use std::sync::Arc;

use joulemux_kernels::Matrix;
use joulemux_kernels::cuda::{LAUNCH_SOURCES, MIN_COMPUTE_CAPABILITY, RowMap, modules};
use joulemux_kernels::decode::Plan;

use self::code::Code;
use self::context::Context;
use self::decoder::CudaDecoder;
use self::driver::Card;
use self::pool::Pool;
use self::row_kernel::RowKernel;
use self::transfer::Transfers;
use crate::cpu_time::{ThreadClock, total_ns};
use crate::fabric::kernel_digest;
use crate::{Decoder, Fabric, FabricError, FabricInfo, FabricUsage, Kernel, Opener, Unavailable};

pub(crate) fn discover() -> Result<Vec<Opener>, Unavailable> {
    let driver = driver::start()?;
    let opener = |ordinal| {
        let version = driver.version.clone();
        Box::new(move || open(ordinal, version)) as Opener
    };
    Ok((0..driver.device_count).map(opener).collect())
}

fn open(ordinal: i32, driver_version: String) -> Result<Box<dyn Fabric>, Unavailable> {
    let card = Card::describe(ordinal).map_err(cannot_open)?;
    if card.compute_capability < MIN_COMPUTE_CAPABILITY {
        let [has, needs] =
            [card.compute_capability, MIN_COMPUTE_CAPABILITY].map(|(major, minor)| format!("{major}.{minor}"));
        return Err(Unavailable {
            reason: format!("{} has compute capability {has}, but the kernels need {needs} or newer", card.name),
            fix: "use a newer GPU, or this one through the webgpu fabric".into(),
        });
    }
    let device = Device::open(&card).map_err(cannot_open)?;
    let ptx = modules(card.compute_capability).map(|module| module.ptx());
    let info = FabricInfo {
        device: card.name,
        driver: driver_version,
        kernel_digest: kernel_digest(ptx.into_iter().chain(LAUNCH_SOURCES).chain([joulemux_kernels::SOURCE_DIGEST])),
        silicon: card.silicon,
    };
    Ok(Box::new(Cuda { info, device: Rc::new(device), clock: ThreadClock::current() }))
}

fn cannot_open(error: FabricError) -> Unavailable {
    let fix = match error {
        FabricError::OutOfMemory(_) => "free some of the GPU's memory; `nvidia-smi` lists what holds it",
        _ => "check with `nvidia-smi` that the GPU is healthy and not reserved by another process",
    };
    Unavailable { reason: format!("cannot open the CUDA device: {error}"), fix: fix.into() }
}

/// An open device. Kernels and decoders share it, and may outlive their fabric.
struct Device {
    context: Rc<Context>,
    code: Code,
    pool: Rc<Pool>,
    transfers: Transfers,
}

impl Device {
    fn open(card: &Card) -> Result<Self, FabricError> {
        let context = Rc::new(Context::open(card.device)?);
        Ok(Self {
            code: Code::load(&context, &modules(card.compute_capability))?,
            pool: Rc::new(Pool::new(&context)),
            transfers: Transfers::new(&context)?,
            context,
        })
    }
}

struct Cuda {
    info: FabricInfo,
    device: Rc<Device>,
    clock: ThreadClock,
}

impl Fabric for Cuda {
    fn info(&self) -> &FabricInfo {
        &self.info
    }

    fn usage(&self) -> FabricUsage {
        FabricUsage {
            compilations: self.device.code.module_loads(),
            device_bytes: self.device.pool.held_bytes(),
            host_cpu_ns: total_ns(&[self.clock]),
        }
    }

    fn gemm_i8(&self, b: Matrix<'_, i8>) -> Result<Box<dyn Kernel<i8, i32>>, FabricError> {
        let map = RowMap::GemmI8 { k: b.rows(), n: b.cols() };
        Ok(Box::new(RowKernel::new(&self.device, map, bytemuck::cast_slice(b.values()))?))
    }

    fn gemm_f32(&self, b: Matrix<'_, f32>) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        let map = RowMap::GemmF32 { k: b.rows(), n: b.cols() };
        Ok(Box::new(RowKernel::new(&self.device, map, bytemuck::cast_slice(b.values()))?))
    }

    fn softmax(&self, cols: usize) -> Result<Box<dyn Kernel<f32, f32>>, FabricError> {
        Ok(Box::new(RowKernel::new(&self.device, RowMap::Softmax { cols }, &[])?))
    }

    fn decoder(&self, plan: &Arc<Plan>) -> Result<Box<dyn Decoder>, FabricError> {
        Ok(Box::new(CudaDecoder::new(&self.device, plan)?))
    }
}
