//! What a caller gets when it asks about its jobs.

use std::collections::BTreeMap;

use joulemux_receipts::PublicKeys;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::ledger::{Record, StoredEnding};
use super::record::{Ending, Head};
use super::roster::Sighting;
use super::{Desk, JobStatus, JobSummary, Shared, damaged};
use crate::nodes::Question;
use crate::tensors::{Hold, Outgoing, OutputForm, TensorRef, TensorOutput};
use crate::verification::unchecked_predicate;
use crate::{JobError, VerificationError, verify_receipt};

/// The fields of a response that its receipt repeats.
const RECEIPTED_FIELDS: [&str; 11] =
    ["id", "status", "node", "attempt", "sent_by", "fabric", "route", "energy", "timing", "cross_check", "output"];
/// No string can hold this, since its quotes would be escaped.
const RECEIPT_FIELD: &str = ",\"receipt\":";

/// A job as the API's JSON.
#[derive(Debug)]
pub struct Answer {
    json: Outgoing,
    is_repeat: bool,
    is_final: bool,
}

impl Answer {
    /// Whether an earlier request with the same key made this answer.
    pub fn is_repeat(&self) -> bool {
        self.is_repeat
    }

    /// Whether the job has ended.
    pub fn is_final(&self) -> bool {
        self.is_final
    }

    pub(super) fn of(value: &impl Serialize, memory: Hold) -> Self {
        Self::new(serde_json::to_vec(value).expect("an answer is plain data"), memory)
    }

    pub(super) fn new(mut json: Vec<u8>, memory: Hold) -> Self {
        json.push(b'\n');
        Self { json: Outgoing::new(json, memory), is_repeat: false, is_final: true }
    }

    pub(super) fn unfinished(self) -> Self {
        Self { is_final: false, ..self }
    }

    pub(super) fn repeated(self) -> Self {
        Self { is_repeat: true, ..self }
    }
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        self.json.as_ref()
    }
}

/// Some of a caller's jobs, the newest first.
#[derive(Debug, Serialize)]
pub struct JobPage {
    jobs: Vec<JobSummary>,
    next_cursor: Option<String>,
}

/// The newest `count` of a caller's jobs from before a time.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobFilter {
    caller: String,
    status: Option<JobStatus>,
    before_us: i64,
    count: usize,
}

pub(super) enum Found {
    Unfinished(Sighting),
    Ended(Record),
}

impl Found {
    pub(super) fn head(&self) -> &Head {
        match self {
            Self::Unfinished(job) => &job.head,
            Self::Ended(record) => &record.head,
        }
    }
}

impl Desk {
    /// A job's response once it has one, and until then its status. Another caller's job is not found.
    pub fn job(&self, caller: &str, id: &str) -> Result<Answer, JobError> {
        let question = Question::Job { caller: caller.into(), id: id.into() };
        self.shared.or_elsewhere(self.own_job(caller, id), question, |json| Answer::relayed(json, Hold::default()))
    }

    pub(crate) fn own_job(&self, caller: &str, id: &str) -> Result<Answer, JobError> {
        let desk = &self.shared;
        let found = desk.find_id(caller, id)?;
        let Found::Ended(Record { head, .. }) = &found else {
            return Ok(Answer::of(&desk.summary(&found), Hold::default()).unfinished());
        };
        match desk.ending(head)? {
            Ending::Answered { json, form, .. } => desk.complete(head, &json, form, None),
            Ending::Receipted(_) => {
                let bundle = desk.engine.receipt(id, Some(caller))?.ok_or_else(|| desk.not_found(id))?;
                let fields = receipted_fields(&bundle)?.to_string();
                Ok(with_receipt(fields.as_bytes()[..fields.len() - 1].into(), Some(bundle), Hold::default()))
            }
            Ending::Failed(error) => {
                let mut fields = json!(desk.summary(&found));
                fields["error"] = json!({"code": error.code, "detail": error.detail});
                let (fields, bundle) = (fields.to_string(), desk.engine.log().bundle(id)?);
                Ok(with_receipt(fields.as_bytes()[..fields.len() - 1].into(), bundle, Hold::default()))
            }
        }
    }

    /// Up to `limit` of the caller's jobs, from a page's `next_cursor` on.
    pub fn jobs(
        &self,
        caller: &str,
        status: Option<JobStatus>,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<JobPage, JobError> {
        let not_a_cursor = |text| JobError::invalid(format!("cursor: it is {text:?}; use the `next_cursor` of a page"));
        let before_us = cursor.map_or(Ok(i64::MAX), |text| text.parse().map_err(|_| not_a_cursor(text)))?;
        let filter = JobFilter { caller: caller.into(), status, before_us, count: limit + 1 };
        let jobs = self.shared.jobs_elsewhere(&filter)?.into_iter().chain(self.own_jobs(&filter)?);
        let by_age: BTreeMap<_, _> = jobs.map(|(created_us, job)| ((created_us, job.id.clone()), job)).collect();

        // Two nodes may have made a job in the same microsecond, and a cursor cannot part those.
        let oldest_us = by_age.keys().rev().take(limit).next_back().map_or(i64::MAX, |&(created_us, _)| created_us);
        let has_more = by_age.keys().next().is_some_and(|&(created_us, _)| created_us < oldest_us);
        let page = by_age.into_iter().rev().take_while(|&((created_us, _), _)| created_us >= oldest_us);
        Ok(JobPage { jobs: page.map(|(_, job)| job).collect(), next_cursor: has_more.then(|| oldest_us.to_string()) })
    }

    /// Each with its `created_us`.
    pub(crate) fn own_jobs(&self, filter: &JobFilter) -> Result<Vec<(i64, JobSummary)>, JobError> {
        let &JobFilter { ref caller, status, before_us, count } = filter;
        // In this order, a job that ends meanwhile is seen twice and never missed.
        let unfinished = self.shared.roster.list(caller).into_iter();
        let ended = self.shared.ledger.list(caller, status, before_us, count)?;
        let is_wanted =
            |job: &Sighting| job.head.created_us < before_us && status.is_none_or(|only| only == job.status);
        let found = unfinished.filter(is_wanted).map(Found::Unfinished).chain(ended.into_iter().map(Found::Ended));
        let by_age: BTreeMap<_, _> =
            found.map(|found| (found.head().created_us, self.shared.summary(&found))).collect();
        Ok(by_age.into_iter().rev().take(count).collect())
    }

    /// The bytes that a generation's receipt has as its subject.
    pub fn transcript(&self, caller: &str, id: &str) -> Result<String, JobError> {
        let question = Question::Transcript { caller: caller.into(), id: id.into() };
        let text = |bytes| String::from_utf8(bytes).map_err(unreadable);
        self.shared.or_elsewhere(self.own_transcript(caller, id), question, text)
    }

    pub(crate) fn own_transcript(&self, caller: &str, id: &str) -> Result<String, JobError> {
        #[derive(Deserialize)]
        struct Fields {
            transcript: String,
        }
        let none = |cause: &str| JobError::new(ErrorCode::NotFound, format!("the job {id} has no transcript: {cause}"));
        match self.shared.find_id(caller, id)? {
            found if !found.head().has_transcript() => Err(none(&format!("it is a {}", found.head().op))),
            Found::Unfinished(_) => {
                Err(JobError::new(ErrorCode::Conflict, format!("the job {id} has not ended; poll it first")))
            }
            Found::Ended(record) => match self.shared.ending(&record.head)? {
                Ending::Answered { json, .. } => Ok(read::<Fields>(json.as_bytes())?.transcript),
                Ending::Failed(_) => Err(none("it ended without a result")),
                Ending::Receipted(_) => {
                    Err(none("only its receipt is kept, as it was sent with store: false or the disk was nearly full"))
                }
            },
        }
    }
}

impl Shared {
    /// The roster is asked first, because a job enters the ledger before it leaves the roster.
    pub(super) fn find(
        &self,
        unfinished: Option<Sighting>,
        look_up: impl FnOnce() -> Result<Option<Record>, JobError>,
    ) -> Result<Option<Found>, JobError> {
        if let Some(job) = unfinished {
            return Ok(Some(Found::Unfinished(job)));
        }
        Ok(match look_up()? {
            // It waits for the next start.
            Some(Record { head, ended_us: None, .. }) if !self.has_receipt(&head.id)? => {
                Some(Found::Unfinished(Sighting { head: head.into(), status: JobStatus::Queued, is_accepted: true }))
            }
            record => record.map(Found::Ended),
        })
    }

    pub(super) fn find_id(&self, caller: &str, id: &str) -> Result<Found, JobError> {
        let found = self.find(self.roster.find(caller, |head| head.id == id), || self.ledger.find(caller, id))?;
        found.ok_or_else(|| self.not_found(id))
    }

    pub(super) fn summary(&self, found: &Found) -> JobSummary {
        match found {
            Found::Unfinished(job) => job.head.summary(job.status, None),
            Found::Ended(job) => job.head.summary(job.status, job.ended_us.map(|us| us + self.lifetime_us())),
        }
    }

    /// What a kept job's request is answered with, the first time and every time. The first time, the
    /// job hands on the memory that it `held`, so that it cannot be refused after it has run.
    pub(super) fn kept_answer(&self, head: &Head, held: Option<Hold>) -> Result<Answer, JobError> {
        match self.ending(head)? {
            Ending::Answered { json, form, .. } => self.complete(head, &json, form, held),
            Ending::Failed(error) => Err(error),
            Ending::Receipted(_) => {
                let cause = format!("the job {} has run with store: false, so only its receipt is kept", head.id);
                Err(JobError::new(ErrorCode::Conflict, format!("{cause}: GET /v1/jobs/{}", head.id)))
            }
        }
    }

    fn ending(&self, head: &Head) -> Result<Ending, JobError> {
        let StoredEnding { ending, is_checked } = self.ledger.ending(head)?.ok_or_else(|| self.not_found(&head.id))?;
        if let (Ending::Answered { json, .. }, false) = (&ending, is_checked) {
            self.check_against_receipt(head, json)?;
        }
        Ok(ending)
    }

    /// For an answer without a checksum.
    fn check_against_receipt(&self, head: &Head, fields: &str) -> Result<(), JobError> {
        let trust = PublicKeys::load(self.engine.store.data_dir())?.trust();
        match verify_receipt(self.complete(head, fields, None, None)?.as_ref(), &trust, None) {
            Ok(_) => Ok(()),
            // That a signed claim is implausible says nothing of the disk.
            Err(VerificationError::Content(check)) if !["response", "output"].contains(&check.name) => Ok(()),
            Err(_) => Err(damaged("answer", &head.id)),
        }
    }

    /// Puts the receipt, and a result that was stored, into a JSON object. The rest keeps its bytes.
    fn complete(
        &self,
        head: &Head,
        fields: &str,
        form: Option<OutputForm>,
        held: Option<Hold>,
    ) -> Result<Answer, JobError> {
        let (mut json, mut memory) = (Vec::new(), Hold::default());
        let mut rest = fields.strip_suffix('}').ok_or_else(|| unreadable("it is cut short"))?;
        if let Some(form) = form {
            let (stored, digest) = stored_output(fields)?;
            match TensorOutput::load(&self.engine.store, &head.caller, digest, form, held) {
                Ok((output, hold)) => {
                    let (before, after) = rest.split_once(stored).expect("the output was read from this text");
                    json.extend_from_slice(before.as_bytes());
                    serde_json::to_writer(&mut json, &output).expect("a tensor is plain data");
                    (rest, memory) = (after, hold);
                }
                // The caller deleted the result, and still gets the rest.
                Err(error) if error.code == ErrorCode::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        json.extend_from_slice(rest.as_bytes());
        if rest.contains(RECEIPT_FIELD) {
            return Ok(with_receipt(json, None, memory));
        }
        // Every answer has a receipt, so only damage to the log can hide it.
        let bundle = self.engine.log().bundle(&head.id)?.ok_or_else(|| damaged("receipt", &head.id))?;
        Ok(with_receipt(json, Some(bundle), memory))
    }

    fn not_found(&self, id: &str) -> JobError {
        let lifetime_s = self.engine.store.limits.job_lifetime_s;
        let hint = format!(
            "a job is kept for {lifetime_s} s after its end if --max-answers-mib allows, and its receipt for ever"
        );
        JobError::new(ErrorCode::NotFound, format!("you have no job {id:?}; {hint}"))
    }
}

/// Ends a JSON object that lacks its closing brace.
fn with_receipt(mut json: Vec<u8>, bundle: Option<String>, memory: Hold) -> Answer {
    if let Some(bundle) = bundle {
        json.extend_from_slice(format!("{RECEIPT_FIELD}{bundle}").as_bytes());
    }
    json.push(b'}');
    Answer::new(json, memory)
}

fn receipted_fields(bundle: &str) -> Result<Value, JobError> {
    let mut predicate = unchecked_predicate(bundle).ok_or_else(|| unreadable("its receipt has no statement"))?;
    let fields = RECEIPTED_FIELDS.map(|name| (name.to_owned(), predicate[name].take()));
    Ok(fields.into_iter().filter(|(_, value)| !value.is_null()).collect())
}

/// The text of an answer's `output`, and the tensor that it names.
fn stored_output(fields: &str) -> Result<(&str, TensorRef), JobError> {
    #[derive(Deserialize)]
    struct Fields<'a> {
        #[serde(borrow)]
        output: &'a RawValue,
    }
    #[derive(Deserialize)]
    struct Output {
        digest: TensorRef,
    }
    let output = read::<Fields<'_>>(fields.as_bytes())?.output.get();
    Ok((output, read::<Output>(output.as_bytes())?.digest))
}

pub(super) fn read<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, JobError> {
    serde_json::from_slice(json).map_err(unreadable)
}

fn unreadable(cause: impl std::fmt::Display) -> JobError {
    JobError::new(ErrorCode::Internal, format!("a stored answer cannot be read: {cause}"))
}
