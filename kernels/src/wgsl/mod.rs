//! Integer-only WGSL kernels, and the pure functions that turn work into lists of their launches.
//!
//! Everything that a device is asked to do is a [`ShaderJob`]: plain data that names buffers, writes,
//! launches and reads, within WebGPU's default limits. A driver needs to know nothing else, whether
//! it is wgpu or a browser.
//!
//! ```
//! use joulemux_kernels::wgsl::{KernelSet, Target, softmax_jobs};
//!
//! let x = [0.0; 6];
//! let jobs: Vec<_> = softmax_jobs(Target::new(KernelSet::Workgroup), &x, 3).collect();
//! assert_eq!((jobs.len(), jobs[0].launches.len()), (1, 4));
//! ```

mod attention;
mod cache;
mod gemm;
mod job;
mod model;
mod product;
mod semantics;
mod shader;
mod softmax;
mod step;
#[cfg(test)]
mod tests;

pub use cache::{Cache, CachePiece};
pub use gemm::{Gemm, GemmElement};
pub use job::{Buffer, Launch, Read, ShaderJob, Target, Write};
pub use model::upload_jobs;
pub use semantics::{SEMANTICS_TEXT, Semantics, SemanticsCase};
pub use shader::{KernelSet, Shader};
pub use softmax::softmax_jobs;
pub use step::step_job;
