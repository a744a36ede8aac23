//! Tensors as callers send and receive them: JSON, base64, `.npy` files and stored references.

mod element;
mod json;
mod npy;
mod operands;
mod store;

pub(crate) use json::{OutputForm, TensorJson, TensorOutput};
pub use json::{npy_to_operand, output_to_npy};
pub(crate) use npy::Ref;
pub(crate) use operands::{CheckedTask, Operands, TensorTask};
pub(crate) use store::Store;
pub use store::StoredTensor;

use crate::{Engine, JobError};

impl Engine {
    /// Converts and stores a `.npy` file.
    pub fn upload_tensor(&self, file: &[u8]) -> Result<StoredTensor, JobError> {
        let _busy = self.fleet.activity();
        self.store.upload(file)
    }

    /// The canonical `.npy` file of a stored tensor.
    pub fn tensor(&self, reference: &str) -> Result<Vec<u8>, JobError> {
        let _busy = self.fleet.activity();
        self.store.file(reference.parse().map_err(|error| JobError { code: "not_found", ..error })?)
    }
}
