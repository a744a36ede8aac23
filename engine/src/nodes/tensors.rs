//! A caller's stored tensors, as they pass between nodes through the object store.

use super::{Nodes, Question, Unreachable};
use crate::tensors::{Ref, Store};
use crate::{Engine, JobError};

/// The caller goes into the digest, so that neither an answer nor its timing tells one what another has.
pub(super) fn object_name(caller: &str, name: Ref) -> String {
    format!("tensor-{}", hex::encode(Store::private_key(caller, name).0))
}

impl Nodes {
    pub(super) fn share_tensor(&self, engine: &Engine, caller: &str, name: Ref) -> Result<(), Unreachable> {
        let file = || engine.store.file(caller, name).map_err(|error| Unreachable(error.detail));
        self.put_object(&object_name(caller, name), &file)
    }

    pub(super) fn put_object(
        &self,
        name: &str,
        contents: &dyn Fn() -> Result<Vec<u8>, Unreachable>,
    ) -> Result<(), Unreachable> {
        let _transfer = self.storing.begin(name);
        self.network()?.put_object(name, contents)
    }

    /// Stores a tensor here, if it is not yet and another node has it. A job's result has had its room kept.
    pub(crate) fn fetch_tensor(
        &self,
        engine: &Engine,
        caller: &str,
        name: Ref,
        is_result: bool,
    ) -> Result<(), JobError> {
        let (object, is_here) = (object_name(caller, name), || engine.store.has(caller, name));
        // Another job may fetch it while this one waits.
        let Some(_transfer) = (!is_here()).then(|| self.fetching.begin(&object)).filter(|_| !is_here()) else {
            return Ok(());
        };
        let unreachable = |Unreachable(cause)| {
            JobError::new("unavailable", format!("the tensor {name} is not on this node, and {cause}; upload it here"))
        };
        let get = || self.network()?.get_object(&object);
        let mut file = get().map_err(unreachable)?;
        if file.is_none() {
            // The holders are asked in turn, since two that stored one object at once would spoil a read of it.
            let holders = self.ask(None, &Question::HasTensor { caller: caller.into(), name }, |_| false);
            let share = Question::ShareTensor { caller: caller.into(), name };
            let mut holders = holders.into_iter().filter(|(_, answer)| answer.is_ok());
            if holders.any(|(node, _)| self.ask_first(Some(&node), &share).is_some_and(|shared| shared.is_ok())) {
                file = get().map_err(unreachable)?;
            }
        }
        file.map_or(Ok(()), |file| engine.store.import(caller, &file, is_result))
    }

    /// Deletes every other copy of a tensor. Returns `None` if no other node had one.
    pub(crate) fn delete_tensor(&self, caller: &str, name: Ref) -> Option<Result<(), JobError>> {
        let answers = self.ask(None, &Question::DeleteTensor { caller: caller.into(), name }, |_| false);
        if let Err(error) = self.network().and_then(|network| network.delete_object(&object_name(caller, name))) {
            tracing::warn!(%error, "the copies of a deleted tensor on other nodes stay until they expire");
        }
        let held = answers.into_iter().map(|(_, answer)| answer.map(drop));
        held.filter(|answer| !answer.as_ref().is_err_and(|error| error.code == "not_found")).reduce(Result::and)
    }
}
