//! Tensors as callers send and receive them: JSON, base64, `.npy` files and stored references.

mod cache;
mod element;
mod json;
mod memory;
mod needs;
mod npy;
mod operands;
mod output;
mod shelf;
mod store;

pub(crate) use json::TensorJson;
pub use json::{npy_to_operand, output_to_npy};
pub(crate) use memory::Hold;
pub use memory::Outgoing;
pub(crate) use needs::Needs;
pub(crate) use npy::TensorRef;
pub(crate) use operands::{CheckedTask, Operands, TensorTask};
pub(crate) use output::{OutputForm, TensorOutput};
pub(crate) use shelf::Lease;
pub use shelf::{StoredTensor, TensorPage};
pub(crate) use store::Store;
pub use store::Upload;

use crate::{Engine, JobError};

impl Engine {
    /// Converts a `.npy` file, and stores it for `caller` alone.
    pub fn upload_tensor(&self, caller: &str, file: &[u8]) -> Result<Upload, JobError> {
        let _busy = self.fleet.activity();
        self.store.upload(caller, file)
    }

    /// The canonical `.npy` file of a stored tensor.
    pub fn tensor(&self, caller: &str, reference: &str) -> Result<Outgoing, JobError> {
        let _busy = self.fleet.activity();
        let name = stored_name(reference)?;
        self.fleet.nodes.iter().try_for_each(|nodes| nodes.fetch_tensor(self, caller, name, false))?;
        self.store.download(caller, name)
    }

    /// Up to `limit` of the caller's tensors, in the order of their refs, from a page's `next_cursor` on.
    pub fn tensors(&self, caller: &str, cursor: Option<&str>, limit: usize) -> Result<TensorPage, JobError> {
        let after = cursor.map(str::parse::<TensorRef>).transpose().map_err(|error| error.in_field("cursor"))?;
        Ok(self.store.list(caller, after, limit))
    }

    /// Deletes a stored tensor on every node, unless an unfinished job needs it.
    pub fn delete_tensor(&self, caller: &str, reference: &str) -> Result<(), JobError> {
        let name = stored_name(reference)?;
        let own = self.store.delete(caller, name);
        let is_absent = own.as_ref().is_err_and(|error| error.code == ErrorCode::NotFound);
        let nodes = self.fleet.nodes.as_ref().filter(|_| own.is_ok() || is_absent);
        nodes.and_then(|nodes| nodes.delete_tensor(caller, name)).unwrap_or(own)
    }
}

fn stored_name(reference: &str) -> Result<TensorRef, JobError> {
    reference.parse().map_err(|error: JobError| JobError::new(ErrorCode::NotFound, error.detail))
}
