//! The desk's part in a cluster: what it does for other nodes, and what it asks of them.

use serde::Deserialize;

use super::answers::{Answer, Found, JobFilter, read};
use super::record::Head;
use super::run::still_running;
use super::{Desk, IdempotencyKey, JobStatus, JobSummary, Shared};
use crate::nodes::{KeyClaim, Nodes, Question, Traced};
use crate::tensors::{Hold, Lease};
use crate::{JobError, Request};

#[derive(Deserialize)]
struct Fields {
    status: JobStatus,
}

impl Desk {
    /// The operands and the memory of a job that another node owns. It is on no roster here.
    pub(crate) fn make_room(&self, request: &mut Request) -> Result<(Lease, Hold), JobError> {
        let (needs, store) = (self.shared.needs(request)?, &self.engine().store);
        Ok((store.lease(&request.caller, &needs)?, store.hold_memory(needs.memory_bytes())?))
    }

    /// `None` if this desk has no such job. One that cannot be looked up counts as unfinished.
    pub(crate) fn has_ended(&self, caller: &str, id: &str) -> Option<bool> {
        match self.shared.find_id(caller, id) {
            Err(error) if error.code == ErrorCode::NotFound => None,
            found => Some(matches!(found, Ok(Found::Ended(_)))),
        }
    }

    /// Gives a waiting job its turn now, so that it finds that it is another node's.
    pub(crate) fn hurry(&self, caller: &str, id: &str) {
        if let Some(job) = self.shared.roster.find(caller, |head| head.id == id) {
            self.shared.roster.hurry(&job.head);
            self.shared.start_queued();
        }
    }

    pub(crate) fn queued_request(&self, id: &str) -> Result<Vec<u8>, JobError> {
        self.shared.queued_request(id)
    }

    /// What a request with a key that this node has would get here. The broker has the key as `claimed_by` that job.
    pub(crate) fn repeat_for_peer(
        &self,
        caller: &str,
        key: IdempotencyKey,
        is_async: bool,
        claimed_by: Option<&str>,
    ) -> Result<Vec<u8>, JobError> {
        let desk = &self.shared;
        // Any other unfinished job is still asking for the key itself.
        let has_key = |found: &Found| match found {
            Found::Unfinished(job) => job.is_accepted || claimed_by == Some(&job.head.id),
            Found::Ended(_) => true,
        };
        let found = desk.find_repeat(caller, key)?.filter(has_key);
        match found.ok_or_else(|| JobError::new(ErrorCode::NotFound, "no job here has this key"))? {
            Found::Unfinished(job) if !(is_async && job.is_accepted) => Err(still_running(&job.head.id)),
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
        head: &Head,
        key: Option<IdempotencyKey>,
        is_async: bool,
    ) -> Result<Option<Vec<u8>>, JobError> {
        let Some((nodes, key)) = self.nodes().zip(key) else { return Ok(None) };
        // The first job's node may be gone, and no other may have adopted it yet.
        let trace = |first: &KeyClaim| {
            let Some(traced) = nodes.trace(&head.caller, first.job.id())? else { return Ok(None) };
            let is_repeat = key.check_repeats(Some(first.key));
            let summary = || Ok(serde_json::to_vec(&first.job).expect("a summary is plain data"));
            Ok(match read::<Fields>(&traced).map(|fields| fields.status) {
                Ok(JobStatus::Succeeded) if !is_async => Some(Traced::Succeeded(is_repeat.and(Ok(traced)))),
                Ok(JobStatus::Succeeded) => Some(Traced::Succeeded(is_repeat.and(summary()))),
                _ if is_async => Some(Traced::Unfinished(is_repeat.and(summary()))),
                // Its node's stopping may have cut it short.
                Ok(JobStatus::Cancelled | JobStatus::Failed) => None,
                _ => Some(Traced::Unfinished(is_repeat.and(Err(still_running(first.job.id()))))),
            })
        };
        nodes.claim_key(&head.caller, key, head.summary(JobStatus::Queued, None), is_async, trace)
    }

    /// The jobs of the other nodes that pass the filter.
    pub(super) fn jobs_elsewhere(&self, filter: &JobFilter) -> Result<Vec<(i64, JobSummary)>, JobError> {
        let ask = |nodes: &Nodes| nodes.ask(None, &Question::Jobs(filter.clone()), |_| false);
        let lists = self.nodes().map(ask).into_iter().flatten().map(|(_, answer)| read::<Vec<_>>(&answer?));
        Ok(lists.collect::<Result<Vec<_>, _>>()?.concat())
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
            Question::Job { caller, id } | Question::Cancel { caller, id } => nodes.trace(caller, id).ok()?.map(Ok),
            _ => None,
        };
        match nodes.ask_first(None, &question).or_else(trace) {
            Some(answer) => read(answer?),
            None => Err(JobError::new(ErrorCode::NotFound, format!("{error}; a node that is away may have it"))),
        }
    }
}

impl Answer {
    /// A job's response or status, as another node wrote it.
    pub(super) fn relayed(mut json: Vec<u8>, memory: Hold) -> Result<Self, JobError> {
        let Fields { status } = read(&json)?;
        json.truncate(json.trim_ascii_end().len());
        let answer = Self::new(json, memory);
        Ok(if matches!(status, JobStatus::Queued | JobStatus::Running) { answer.unfinished() } else { answer })
    }
}
