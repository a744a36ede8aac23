//! Finding the devices of each kind.

use std::fmt;
use std::num::NonZeroUsize;

use joulemux_kernels::cpu::Isa;
use serde::{Deserialize, Serialize};

use crate::{Fabric, Unavailable, cpu, reference};

/// A kind of fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The scalar definition.
    Reference,
    /// The host's cores, with SIMD and threads.
    Cpu,
    /// An NVIDIA GPU, through its driver.
    Cuda,
    /// A Vulkan adapter, through wgpu.
    Webgpu,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::Reference, Self::Cpu, Self::Cuda, Self::Webgpu];

    /// The id of this kind's device number `index`.
    pub fn fabric_id(self, index: usize) -> String {
        match self {
            Self::Reference | Self::Cpu => self.to_string(),
            Self::Cuda | Self::Webgpu => format!("{self}:{index}"),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reference => "reference",
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Webgpu => "webgpu",
        })
    }
}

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
pub fn discover(kind: Kind, options: &Options) -> Result<Vec<Opener>, Unavailable> {
    let options = options.clone();
    match kind {
        Kind::Reference => Ok(vec![Box::new(move || Ok(reference::open(&options)))]),
        Kind::Cpu => Ok(vec![Box::new(move || cpu::open(&options))]),
        #[cfg(feature = "cuda")]
        Kind::Cuda => crate::cuda::discover(),
        #[cfg(feature = "webgpu")]
        Kind::Webgpu => crate::webgpu::discover(),
        #[cfg(not(all(feature = "cuda", feature = "webgpu")))]
        _ => Err(Unavailable {
            reason: format!("this build has no {kind} support"),
            fix: format!("build with the `{kind}` feature"),
        }),
    }
}
