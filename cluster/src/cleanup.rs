//! Removing a job's request, operands and result from the broker once the job has ended.

use crate::context::NodeContext;
use crate::leftovers::Leftover;
use crate::machine::LocalJobs;
use crate::transport::{Bucket, TransportError};

enum Removal {
    Done,
    TooEarly,
}

/// Tries each leftover once, and returns the first error.
pub(crate) fn remove_leftovers(context: &NodeContext, jobs: &dyn LocalJobs) -> Result<(), TransportError> {
    let mut first_error = None;
    context.leftovers.remove_each(|leftover| match remove(context, jobs, leftover) {
        Ok(Removal::Done) => true,
        Ok(Removal::TooEarly) => false,
        Err(error) => {
            first_error.get_or_insert(error);
            false
        }
    });
    first_error.map_or(Ok(()), Err)
}

fn remove(context: &NodeContext, jobs: &dyn LocalJobs, leftover: &Leftover) -> Result<Removal, TransportError> {
    match leftover {
        Leftover::WorkItem(id) => context.network.broker()?.withdraw(id)?,
        Leftover::Result { caller, job_id, has_rivals } => {
            // Until the answer is on this node's disk, a restart would need the row.
            if jobs.has_ended(caller, job_id) == Some(false) {
                return Ok(Removal::TooEarly);
            }
            match context.ownership.read(job_id)? {
                // A job that has had two owners keeps its row until it expires, so that both give the same answer.
                Some(record) if record.was_adopted => {}
                // While the record stands, another node may adopt the job, and must then find its result.
                Some(_) => {
                    context.ownership.release(job_id);
                    return Ok(Removal::TooEarly);
                }
                None if *has_rivals => context.results.replace_with_tombstone(job_id)?,
                None => context.results.remove(job_id)?,
            }
        }
        Leftover::Inputs { job_id } => {
            for object in context.leftovers.unpin_operands(job_id) {
                context.leftovers.add(Leftover::Tensor { object });
            }
            context.network.broker()?.delete_object(Bucket::Requests, job_id)?;
        }
        Leftover::Tensor { object } => context.transfers.remove_unless_pinned(object)?,
    }
    Ok(Removal::Done)
}
