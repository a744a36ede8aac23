//! Tensors as callers send and receive them: JSON, base64, `.npy` files and stored references.

mod element;
mod json;
mod npy;
mod store;

pub(crate) use element::narrow_to_int8;
pub(crate) use json::{OutputForm, TensorJson, TensorOutput};
pub use json::{npy_to_operand, output_to_npy};
pub(crate) use npy::Ref;
pub(crate) use store::Store;
pub use store::StoredTensor;
