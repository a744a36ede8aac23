//! What a front end asks without knowing whether there is a cluster.

use std::collections::BTreeMap;

use joulemux_generation::Vocabulary;
use joulemux_protocol::{FabricReport, JobError, JobPage, JobState, JobStatus, JobSummary, Membership, TranscriptText};
use joulemux_receipts::PublicKeys;
use serde::{Deserialize, Serialize};

use crate::answer::Answer;

/// The questions whose answer may be on another machine. `JobService` answers them for its own.
/// Another caller's job or tensor is not found.
pub trait JobApi: Send + Sync {
    /// A job's response once it has one, and until then its status.
    fn job(&self, caller: &str, id: &str) -> Result<Answer<JobState>, JobError>;

    /// The jobs that pass the filter, in any order.
    fn list_jobs(&self, filter: &JobFilter) -> Result<Vec<ListedJob>, JobError>;

    /// Stops a job, and returns it as [`JobApi::job`] would. One that has ended stays as it is.
    fn cancel(&self, caller: &str, id: &str) -> Result<Answer<JobState>, JobError>;

    /// The subject of a generation's receipt.
    fn transcript(&self, caller: &str, id: &str) -> Result<TranscriptText, JobError>;

    /// Deletes a stored tensor, unless an unfinished job needs it.
    fn delete_tensor(&self, caller: &str, reference: &str) -> Result<(), JobError>;

    /// The keys that receipts are verified with.
    fn public_keys(&self) -> PublicKeys;

    /// Every fabric, and every kind that this machine has none of.
    fn fabrics(&self) -> Vec<FabricReport>;

    /// The names that jobs may give as their `model`.
    fn model_names(&self) -> Vec<String>;

    /// The most tokens of a prompt and its answer together. Fails if the model cannot run now.
    fn model_context(&self, model: &str) -> Result<usize, JobError>;

    /// Fails if this machine does not serve the model, or has not loaded it yet.
    fn vocabulary(&self, model: &str) -> Result<Vocabulary, JobError>;

    /// `None` if there is no cluster.
    fn membership(&self) -> Option<Membership>;

    /// Up to `limit` of the caller's jobs, from a page's `next_cursor` on.
    fn jobs(
        &self,
        caller: &str,
        status: Option<JobStatus>,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<JobPage, JobError> {
        let before_us = cursor.map_or(Ok(i64::MAX), parse_cursor)?;
        // One more than fits shows whether there is a next page.
        let filter = JobFilter { caller: caller.into(), status, before_us, count: limit + 1 };
        Ok(page(self.list_jobs(&filter)?, limit))
    }
}

/// The newest `count` of a caller's jobs from before a time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobFilter {
    pub(crate) caller: String,
    pub(crate) status: Option<JobStatus>,
    pub(crate) before_us: i64,
    pub(crate) count: usize,
}

/// A job with its place in lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedJob {
    pub(crate) created_us: i64,
    pub(crate) summary: JobSummary,
}

fn parse_cursor(text: &str) -> Result<i64, JobError> {
    let fault = |_| JobError::invalid(format!("it is {text:?}; use the `next_cursor` of a page")).in_field("cursor");
    text.parse().map_err(fault)
}

fn page(jobs: Vec<ListedJob>, limit: usize) -> JobPage {
    let by_age: BTreeMap<_, _> =
        jobs.into_iter().map(|job| ((job.created_us, job.summary.id.clone()), job.summary)).collect();
    let mut page = JobPage { jobs: Vec::new(), next_cursor: None };
    let mut oldest_us = i64::MAX;
    for ((created_us, _), summary) in by_age.into_iter().rev() {
        // Two machines may have made a job in the same microsecond, and a cursor cannot part those.
        if page.jobs.len() >= limit && created_us < oldest_us {
            page.next_cursor = Some(oldest_us.to_string());
            break;
        }
        oldest_us = created_us;
        page.jobs.push(summary);
    }
    page
}
