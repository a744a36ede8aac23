//! Tensors as callers send and receive them: JSON, base64, `.npy` files and stored references.

mod element;
mod json;
pub mod npy;
mod operands;
mod output;
mod reference;

pub use element::check_tensor_size;
pub use json::TensorJson;
pub use operands::{Operand, TensorInputs, TensorOperands, TensorTask};
pub use output::{OutputForm, OutputValues, TensorInfo, TensorOutput};
pub use reference::TensorRef;
