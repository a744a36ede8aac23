//! The kinds of fabric that have kernels.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A kind of fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum FabricKind {
    /// The scalar definition.
    Reference,
    /// The host's cores, with SIMD and threads.
    Cpu,
    /// An NVIDIA GPU, through its driver.
    Cuda,
    /// A Vulkan adapter, through wgpu.
    Webgpu,
}

impl FabricKind {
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

impl fmt::Display for FabricKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reference => "reference",
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Webgpu => "webgpu",
        })
    }
}
