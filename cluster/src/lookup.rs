//! Finding a job that is on another node, so that a caller may turn to any.

use joulemux_protocol::{ErrorCode, JobError, JobState};

use crate::context::NodeContext;
use crate::message::{Question, Reply};
use crate::transport::{Recipient, TransportError};

/// Asks the other nodes about a job that this one has `not_found`. For a poll or a cancellation, the broker comes last.
pub(crate) fn ask_elsewhere(
    context: &NodeContext,
    question: Question,
    not_found: &JobError,
) -> Result<Reply, JobError> {
    let polled_job = match &question {
        Question::Job { caller, id } | Question::Cancel { caller, id } => Some((caller.clone(), id.clone())),
        _ => None,
    };
    if let Some(reply) = context.network.ask_first(Recipient::All, question) {
        return reply;
    }
    if let Some((caller, id)) = polled_job
        && let Ok(Some(state)) = find_on_broker(context, &caller, &id)
    {
        return Ok(Reply::Job(state));
    }
    Err(JobError::new(ErrorCode::NotFound, format!("{not_found}; a node that is away may have it")))
}

/// What the broker has of a job that no node answers for, as when its owner has just gone.
pub(crate) fn find_on_broker(
    context: &NodeContext,
    caller: &str,
    id: &str,
) -> Result<Option<JobState>, TransportError> {
    // Nothing else can be a row's key.
    if !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(None);
    }
    if let Some(outcome) = context.results.read(id)?
        && outcome.caller == caller
        && let Ok(response) = outcome.result
    {
        return Ok(Some(JobState::Response(Box::new(response))));
    }
    let record = context.ownership.read(id)?.filter(|record| record.caller == caller && !record.has_ended);
    Ok(record.map(|record| JobState::Summary(record.summary)))
}
