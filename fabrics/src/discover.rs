//! Finding the devices of each kind.

use joulemux_kernels::FabricKind;

use crate::{Opener, Options, Unavailable, cpu, reference};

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
