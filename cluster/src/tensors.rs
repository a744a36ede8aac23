//! A caller's stored tensors, as they pass between nodes through the object store.

use super::leftovers::Leftover;
use super::{Bucket, Nodes, Question, Unreachable};
use crate::jobs::random_bytes;
use crate::tensors::{TensorRef, Store};
use crate::{Engine, JobError};

/// The caller goes into the digest, so that neither an answer nor its timing tells one what another has.
pub(super) fn object_name(caller: &str, name: TensorRef) -> String {
    format!("tensor-{}", hex::encode(Store::private_key(caller, name).0))
}

impl Nodes {
    /// Leaves a tensor where any node finds it.
    pub(super) fn share_tensor(&self, engine: &Engine, caller: &str, name: TensorRef) -> Result<(), Unreachable> {
        self.put_tensor(engine, caller, name, &object_name(caller, name))
    }

    pub(super) fn put_tensor(&self, engine: &Engine, caller: &str, name: TensorRef, object: &str) -> Result<(), Unreachable> {
        let _transfer = self.storing.begin(object);
        let file = || engine.store.file(caller, name).map_err(|error| Unreachable(error.detail));
        self.network()?.put_object(Bucket::Tensors, object, &file)
    }

    /// Stores a tensor here, if it is not yet and another node has it. A job's result has had its room kept.
    pub(crate) fn fetch_tensor(
        &self,
        engine: &Engine,
        caller: &str,
        name: TensorRef,
        is_result: bool,
    ) -> Result<(), JobError> {
        let (object, is_here) = (object_name(caller, name), || engine.store.has(caller, name));
        // Another job may fetch it while this one waits.
        let Some(_transfer) = (!is_here()).then(|| self.fetching.begin(&object)).filter(|_| !is_here()) else {
            return Ok(());
        };
        let unreachable = |Unreachable(cause)| {
            JobError::new(ErrorCode::Unavailable, format!("the tensor {name} is not on this node, and {cause}; upload it here"))
        };
        // A shared copy may be removed while it is read, and then a node that has the tensor is asked.
        let file = match self.network().map_err(unreachable)?.get_object(Bucket::Tensors, &object) {
            Ok(Some(file)) => Some(file),
            shared => match self.fetch_from_holder(caller, name).map_err(unreachable)? {
                None => shared.map_err(unreachable)?,
                sent => sent,
            },
        };
        file.map_or(Ok(()), |file| engine.store.import(caller, &file, is_result))
    }

    /// The copy is this transfer's own, so that it can be removed at once. `None` if no node has the tensor.
    fn fetch_from_holder(&self, caller: &str, name: TensorRef) -> Result<Option<Vec<u8>>, Unreachable> {
        let answers = self.ask(None, &Question::HasTensor { caller: caller.into(), name }, Result::is_ok);
        let Some((holder, _)) = answers.into_iter().find(|(_, answer)| answer.is_ok()) else { return Ok(None) };
        let object = random_bytes::<16>().map_err(|error| Unreachable(error.detail))?;
        let object = format!("transfer-{}", hex::encode(object));
        let question = Question::ShareTensor { caller: caller.into(), name, object: object.clone() };
        let file = match self.ask_first(Some(&holder), &question) {
            Some(Ok(_)) => self.network().and_then(|network| network.get_object(Bucket::Tensors, &object)),
            Some(Err(error)) => Err(Unreachable(format!("the node {holder} cannot send it: {error}"))),
            None => Err(Unreachable(format!("the node {holder} did not send it"))),
        };
        self.leftovers.add(Leftover::Tensor(object));
        file
    }

    /// Deletes every other copy of a tensor. Returns `None` if no other node had one.
    pub(crate) fn delete_tensor(&self, caller: &str, name: TensorRef) -> Option<Result<(), JobError>> {
        let answers = self.ask(None, &Question::DeleteTensor { caller: caller.into(), name }, |_| false);
        let object = object_name(caller, name);
        if let Err(cause) = self.network().and_then(|network| network.delete_object(Bucket::Tensors, &object)) {
            let detail = format!("the tensor is not on this node now, but others may have copies, because {cause}");
            return Some(Err(JobError::new(ErrorCode::Unavailable, format!("{detail}; delete it again later"))));
        }
        let held = answers.into_iter().map(|(_, answer)| answer.map(drop));
        held.filter(|answer| !answer.as_ref().is_err_and(|error| error.code == ErrorCode::NotFound)).reduce(Result::and)
    }
}
