//! The settings of the host's fabrics.

use std::num::NonZeroUsize;

use joulemux_kernels::cpu::Isa;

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
