//! Finding the devices of each kind.

use std::num::NonZeroUsize;

use joulemux_kernels::FabricKind;
use joulemux_kernels::cpu::Isa;

use crate::{Fabric, Unavailable, cpu, reference};

/// How to set up the host's fabrics.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The name of the host's processor.
    pub cpu_name: String,
    /// Threads of the `cpu` fabric. The default is one per core that the process may use.
    pub threads: Option<NonZeroUsize>,
    /// The instruction set of the `cpu` fabric. The default is the best one here.
    pub isa: Option<Isa>,
}

/// Opens one device, on the thread that will use it.
pub type Opener = Box<dyn FnOnce() -> Result<Box<dyn Fabric>, Unavailable> + Send>;

/// The devices of one kind: at least one, or the reason why there is none.
pub fn discover(kind: FabricKind, options: &Options) -> Result<Vec<Opener>, Unavailable> {
    let options = options.clone();
    match kind {
        FabricKind::Reference => Ok(vec![Box::new(move || Ok(reference::open(&options)))]),
        FabricKind::Cpu => Ok(vec![Box::new(move || cpu::open(&options))]),
        #[cfg(feature = "cuda")]
        FabricKind::Cuda => crate::cuda::discover(),
        #[cfg(feature = "webgpu")]
        FabricKind::Webgpu => crate::webgpu::discover(),
        #[cfg(not(all(feature = "cuda", feature = "webgpu")))]
        _ => Err(Unavailable {
            reason: format!("this build has no {kind} support"),
            fix: format!("build with the `{kind}` feature"),
        }),
    }
}
