//! Requests and callers' stored tensors, as they pass between nodes through the broker's object stores.

use std::sync::Arc;

use joulemux_protocol::{ErrorCode, JobError, TensorRef};

use crate::leftovers::{Leftover, Leftovers};
use crate::locks::NamedLocks;
use crate::machine::{LocalMachine, TensorRole};
use crate::message::Question;
use crate::network::{Network, NodeReply};
use crate::transport::{Bucket, LazyContents, Recipient, TransportError};

/// In each direction. An object is held whole in memory while it moves.
const MAX_TRANSFERS: usize = 4;

/// The caller goes into the digest, so that neither an answer nor its timing tells one what another has.
pub(crate) fn tensor_object(caller: &str, name: TensorRef) -> String {
    format!("tensor-{}", hex::encode(name.private_to(caller).0))
}

pub(crate) struct TensorTransfers {
    network: Arc<Network>,
    machine: Arc<dyn LocalMachine>,
    leftovers: Arc<Leftovers>,
    /// A second writer of an object would remove the chunks of the first.
    uploads: NamedLocks,
    downloads: NamedLocks,
}

impl TensorTransfers {
    pub(crate) fn new(network: &Arc<Network>, machine: &Arc<dyn LocalMachine>, leftovers: &Arc<Leftovers>) -> Self {
        Self {
            network: Arc::clone(network),
            machine: Arc::clone(machine),
            leftovers: Arc::clone(leftovers),
            uploads: NamedLocks::new(&network.clock, MAX_TRANSFERS),
            downloads: NamedLocks::new(&network.clock, MAX_TRANSFERS),
        }
    }

    /// Leaves a queued job's request where any node finds it.
    pub(crate) fn share_request(&self, job_id: &str, json: LazyContents<'_>) -> Result<(), TransportError> {
        let _upload = self.uploads.lock(job_id);
        self.network.broker()?.put_object(Bucket::Requests, job_id, json)
    }

    /// Leaves a tensor where any node finds it.
    pub(crate) fn share_tensor(&self, caller: &str, name: TensorRef) -> Result<(), TransportError> {
        self.upload_tensor(caller, name, &tensor_object(caller, name))
    }

    pub(crate) fn upload_tensor(&self, caller: &str, name: TensorRef, object: &str) -> Result<(), TransportError> {
        let _upload = self.uploads.lock(object);
        let file = || self.machine.read_tensor(caller, name).map_err(|error| TransportError(error.detail));
        self.network.broker()?.put_object(Bucket::Tensors, object, &file)
    }

    /// Removes a tensor from the broker, unless a queued job needs it there.
    pub(crate) fn remove_unless_pinned(&self, object: &str) -> Result<(), TransportError> {
        // A job that begins to need it meanwhile waits for this, and then sends it again.
        let _upload = self.uploads.lock(object);
        if self.leftovers.is_pinned(object) {
            return Ok(());
        }
        self.network.broker()?.delete_object(Bucket::Tensors, object)
    }

    /// Stores a tensor here, if it is not yet and another node has it.
    pub(crate) fn fetch_tensor(&self, caller: &str, name: TensorRef, role: TensorRole) -> Result<(), JobError> {
        if self.machine.has_tensor(caller, name) {
            return Ok(());
        }
        let object = tensor_object(caller, name);
        let _download = self.downloads.lock(&object);
        // Another job may have fetched it while this one waited.
        if self.machine.has_tensor(caller, name) {
            return Ok(());
        }
        match self.download(caller, name, &object) {
            Ok(Some(file)) => self.machine.import_tensor(caller, &file, role),
            Ok(None) => Ok(()),
            Err(cause) => {
                let detail = format!("the tensor {name} is not on this node, and {cause}; upload it here");
                Err(JobError::new(ErrorCode::Unavailable, detail))
            }
        }
    }

    fn download(&self, caller: &str, name: TensorRef, object: &str) -> Result<Option<Vec<u8>>, TransportError> {
        let shared = self.network.broker()?.get_object(Bucket::Tensors, object);
        if let Ok(Some(_)) = shared {
            return shared;
        }
        // A shared copy may be removed while it is read, so a node that has the tensor is asked after an error too.
        match self.download_from_holder(caller, name)? {
            Some(file) => Ok(Some(file)),
            None => shared,
        }
    }

    /// The copy is this transfer's own, so that it can be removed at once. `None` if no node has the tensor.
    fn download_from_holder(&self, caller: &str, name: TensorRef) -> Result<Option<Vec<u8>>, TransportError> {
        let question = Question::HasTensor { caller: caller.into(), name };
        let last_reply = self.network.ask_until(Recipient::All, question, |reply| reply.result.is_ok()).pop();
        let Some(NodeReply { node: holder, result: Ok(_) }) = last_reply else { return Ok(None) };
        let object = format!("transfer-{}", self.network.unique_id());
        let question = Question::ShareTensor { caller: caller.into(), name, object: object.clone() };
        let file = match self.network.ask_first(Recipient::Node(&holder), question) {
            Some(Ok(_)) => self.network.broker().and_then(|broker| broker.get_object(Bucket::Tensors, &object)),
            Some(Err(error)) => Err(TransportError(format!("the node {holder} cannot send it: {error}"))),
            None => Err(TransportError(format!("the node {holder} did not send it"))),
        };
        self.leftovers.add(Leftover::Tensor { object });
        file
    }

    /// Deletes every other copy of a tensor. Returns whether another node had one.
    pub(crate) fn delete_remote_copies(&self, caller: &str, name: TensorRef) -> Result<bool, JobError> {
        let replies = self.network.ask_all(Question::DeleteTensor { caller: caller.into(), name });
        let object = tensor_object(caller, name);
        if let Err(cause) = self.network.broker().and_then(|broker| broker.delete_object(Bucket::Tensors, &object)) {
            let detail = format!("the tensor is not on this node now, but others may have copies, because {cause}");
            return Err(JobError::new(ErrorCode::Unavailable, format!("{detail}; delete it again later")));
        }
        let mut was_found = false;
        for reply in replies.into_iter().filter(NodeReply::is_found) {
            reply.result?;
            was_found = true;
        }
        Ok(was_found)
    }
}
