//! The devices that run joulemux kernels, behind one small interface.
//!
//! Inputs are checked once, above every backend, by [`run_tensor`] and [`Sequences`]. A backend
//! reports only what its caller could not foresee, such as a lost device. This crate knows nothing
//! of models or energy.
//!
//! ```
//! use joulemux_fabrics::{FabricKind, Options, discover, run_tensor};
//! use joulemux_kernels::{Tensor, TensorPlan, Values};
//!
//! let cpu = discover(FabricKind::Cpu, &Options::default())?.remove(0)()?;
//! let x = Tensor::new(vec![2], Values::Float32(vec![3.0, 3.0]))?;
//! let y = run_tensor(&*cpu, &TensorPlan::softmax(&x)?)?;
//! assert_eq!(y.bytes(), [0.5f32.to_le_bytes(); 2].concat());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod checked;
pub mod conform;
mod cpu;
mod cpu_time;
#[cfg(feature = "cuda")]
mod cuda;
mod discover;
mod error;
mod fabric;
mod freivalds;
mod options;
mod reference;
mod sequences;
mod tensor;
#[cfg(feature = "webgpu")]
mod webgpu;

pub use checked::Checked;
pub use discover::discover;
pub use error::{FabricError, RunError, Unavailable};
pub use fabric::{Decoder, Fabric, FabricInfo, FabricUsage, Kernel, Opener, Silicon};
pub use joulemux_kernels::FabricKind;
pub use options::Options;
pub use reference::open as open_reference;
pub use sequences::{Sequences, StepOutput};
pub use tensor::{Packed, TensorRun, run_tensor};
