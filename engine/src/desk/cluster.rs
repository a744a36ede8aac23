//! The desk's part in a cluster: what it does for other nodes, and what it asks of them.

use serde::Deserialize;

use super::answers::{Answer, Found};
use super::run::still_running;
use super::{Desk, IdempotencyKey, JobStatus, Shared};
use crate::nodes::{Nodes, Question};
use crate::tensors::{Hold, Lease};
use crate::{JobError, Request};

impl Desk {
    /// The operands and the memory of a job that another node owns. It is on no roster here.
    pub(crate) fn make_room(&self, request: &mut Request) -> Result<(Lease, Hold), JobError> {
        let (needs, store) = (self.shared.needs(request)?, &self.engine().store);
        Ok((store.lease(&request.caller, &needs)?, store.hold_memory(needs.memory_bytes())?))
    }

    /// `None` if this desk has no such job. One that cannot be looked up counts as unfinished.
    pub(crate) fn has_ended(&self, caller: &str, id: &str) -> Option<bool> {
        match self.shared.find_id(caller, id) {
            Err(error) if error.code == "not_found" => None,
            found => Some(matches!(found, Ok(Found::Ended(_)))),
        }
    }

    /// What a request with a key that this node has would get here.
    pub(crate) fn repeat_for_peer(
        &self,
        caller: &str,
        key: IdempotencyKey,
        is_async: bool,
    ) -> Result<Vec<u8>, JobError> {
        let desk = &self.shared;
        match desk.find_repeat(caller, key)?.ok_or_else(|| JobError::new("not_found", "no job here has this key"))? {
            Found::Unfinished(job) if !(is_async && job.is_accepted) => Err(still_running(&job.head)),
            found if is_async => Ok(serde_json::to_vec(&desk.summary(&found)).expect("a summary is plain data")),
            found => Ok(desk.kept_answer(found.head(), None)?.as_ref().into()),
        }
    }
}

impl Shared {
    pub(super) fn nodes(&self) -> Option<&Nodes> {
        self.engine.fleet.nodes.as_ref()
    }

    /// The answer of the node that took the key first, if another did.
    pub(super) fn repeat_elsewhere(
        &self,
        caller: &str,
        key: Option<IdempotencyKey>,
        is_async: bool,
    ) -> Result<Option<Vec<u8>>, JobError> {
        self.nodes().zip(key).and_then(|(nodes, key)| nodes.claim_key(caller, key, is_async)).transpose()
    }

    /// `own`, unless that is `not_found` and another node knows better.
    pub(super) fn or_elsewhere<T>(
        &self,
        own: Result<T, JobError>,
        question: Question,
        read: impl FnOnce(Vec<u8>) -> Result<T, JobError>,
    ) -> Result<T, JobError> {
        let (Some(nodes), Err(error @ JobError { code: "not_found", .. })) = (self.nodes(), &own) else { return own };
        let trace = || match &question {
            Question::Job { caller, id } | Question::Cancel { caller, id } => nodes.trace(caller, id).map(Ok),
            _ => None,
        };
        match nodes.ask_first(None, &question).or_else(trace) {
            Some(answer) => read(answer?),
            None => Err(JobError::new("not_found", format!("{error}; a node that is away may have it"))),
        }
    }
}

impl Answer {
    /// A job's response or status, as another node wrote it.
    pub(super) fn relayed(mut json: Vec<u8>, memory: Hold) -> Result<Self, JobError> {
        #[derive(Deserialize)]
        struct Fields {
            status: JobStatus,
        }
        let Fields { status } = super::answers::read(&json)?;
        json.truncate(json.trim_ascii_end().len());
        let answer = Self::new(json, memory);
        Ok(if matches!(status, JobStatus::Queued | JobStatus::Running) { answer.unfinished() } else { answer })
    }
}
