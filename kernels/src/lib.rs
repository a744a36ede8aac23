//! The arithmetic of joulemux, defined to the bit, and its kernels for each fabric.
//!
//! Work is data. A [`TensorPlan`] or a [`decode::Plan`] is checked once, when it is made, so every
//! fabric refuses the same inputs in the same way. [`reference`] is the definition of each result;
//! every other kernel must give its bytes. This crate opens no driver and no file.
//!
//! ```
//! use joulemux_kernels::{Matrix, reference};
//!
//! let mut product = [0; 4];
//! reference::gemm_i8(&[1, 2, 3, 4], Matrix::new(&[5, 6, 7, 8], 2), &mut product);
//! assert_eq!(product, [19, 22, 43, 50]);
//! ```

mod arithmetic;
pub mod conformance;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod decode;
mod fabric_kind;
pub mod fixed;
mod logprobs;
pub mod random;
pub mod reference;
mod refusal;
pub mod rope;
mod sampler;
mod saturation;
pub mod tables;
mod tensor;
mod tensor_plan;
#[cfg(feature = "wgsl")]
pub mod wgsl;

pub use arithmetic::Arithmetic;
pub use fabric_kind::FabricKind;
pub use logprobs::Logprob;
pub use refusal::Refusal;
pub use sampler::Sampler;
pub use tensor::{Dtype, Matrix, Tensor, Values};
pub use tensor_plan::{GemmShape, MAX_GEMM_I8_DEPTH, MAX_SOFTMAX_COLS, MAX_TENSOR_BYTES, TensorPlan, TensorWork};

/// The number of [`Arithmetic::CURRENT`].
pub const ARITHMETIC_VERSION: u32 = Arithmetic::CURRENT.version();

/// Identifies the source of the kernels that run on the host, and the compiler that built them.
pub const SOURCE_DIGEST: &str = env!("JOULEMUX_SOURCE_DIGEST");
