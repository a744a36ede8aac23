//! A job as a row of `jobs.db`, with the checksums that show damage.

use joulemux_protocol::{JobError, JobStatus};
use joulemux_storage::{Checksum, checksum};
use rusqlite::types::Type;
use rusqlite::{Connection, Params, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::key::IdempotencyKey;
use crate::record::{Ending, JobMetadata, QueueEntry};

pub(super) const PAGE_BYTES: i32 = 4096;
pub(super) const JOB_COLUMNS: &str = "created_us, id, caller, op, key, fingerprint, ended_us, status";
pub(super) const ENDING_COLUMNS: &str = "status, answer, form, error_code, error_detail, ending_checksum";
pub(super) const QUEUE_COLUMNS: &str = "queue_order, order_checksum";

/// A job's row, without its answer.
pub(crate) struct JobRow {
    pub(crate) metadata: JobMetadata,
    pub(crate) ended_us: Option<i64>,
    pub(crate) status: JobStatus,
}

pub(crate) struct StoredEnding {
    pub(crate) ending: Ending,
    /// A row from before there were checksums has none.
    pub(crate) has_checksum: bool,
}

/// [`ENDING_COLUMNS`] as they are stored. An answer is written and parsed without the database's lock.
pub(super) struct EndingColumns {
    status: JobStatus,
    answer: Option<String>,
    form: Option<String>,
    error_code: Option<String>,
    error_detail: Option<String>,
    checksum: Option<Checksum>,
}

impl JobRow {
    /// Reads [`JOB_COLUMNS`].
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let key = Option::zip(row.get(4)?, row.get(5)?).map(|(name, fingerprint)| IdempotencyKey { name, fingerprint });
        let op = from_word(row.get(3)?)?;
        let metadata = JobMetadata { created_us: row.get(0)?, id: row.get(1)?, caller: row.get(2)?, op, key };
        Ok(Self { metadata, ended_us: row.get(6)?, status: from_word(row.get(7)?)? })
    }
}

impl EndingColumns {
    /// Of a job that has a status, and neither an answer nor an error.
    pub(super) fn of_status(metadata: &JobMetadata, status: JobStatus) -> Self {
        let checksum = Some(job_checksum(metadata, &[None; 4]));
        Self { status, answer: None, form: None, error_code: None, error_detail: None, checksum }
    }

    pub(super) fn of_ending(metadata: &JobMetadata, ending: &Ending) -> Self {
        let mut columns = Self::of_status(metadata, ending.status());
        match ending {
            Ending::Answered { response, requested_form } => {
                columns.answer = Some(serde_json::to_string(response).expect("a response is plain data"));
                columns.form = requested_form.map(to_word);
            }
            Ending::Failed(error) => {
                columns.error_code = Some(to_word(error.code));
                columns.error_detail = Some(error.detail.clone());
            }
            Ending::ReceiptOnly(_) => {}
        }
        columns.checksum = Some(job_checksum(metadata, &columns.checked_values()));
        columns
    }

    /// It fails only if they are damaged.
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            status: from_word(row.get(0)?)?,
            answer: row.get(1)?,
            form: row.get(2)?,
            error_code: row.get(3)?,
            error_detail: row.get(4)?,
            checksum: row.get(5)?,
        })
    }

    /// It fails only if they are damaged.
    pub(super) fn parse(self, metadata: &JobMetadata) -> rusqlite::Result<StoredEnding> {
        check(self.checksum, metadata, &self.checked_values())?;
        let ending = if let Some(answer) = &self.answer {
            let response = serde_json::from_str(answer).map_err(unreadable)?;
            Ending::Answered { response, requested_form: self.form.map(from_word).transpose()? }
        } else if let Some(code) = self.error_code {
            Ending::Failed(JobError::new(from_word(code)?, self.error_detail.unwrap_or_default()))
        } else {
            Ending::ReceiptOnly(self.status)
        };
        Ok(StoredEnding { ending, has_checksum: self.checksum.is_some() })
    }

    /// Adds a job's row, or replaces what it says of the job's ending.
    pub(super) fn write(
        &self,
        connection: &Connection,
        metadata: &JobMetadata,
        ended_us: Option<i64>,
    ) -> rusqlite::Result<()> {
        let may_hold_prompt = metadata.has_transcript() && (self.answer.is_some() || self.error_detail.is_some());
        execute(
            connection,
            "INSERT INTO jobs (created_us, id, caller, op, key, fingerprint,
                               ended_us, status, padding, answer, form, error_code, error_detail, ending_checksum)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, zeroblob(?9), ?10, ?11, ?12, ?13, ?14)
             ON CONFLICT (created_us) DO UPDATE SET ended_us = ?7, status = ?8, padding = zeroblob(?9),
                               answer = ?10, form = ?11, error_code = ?12, error_detail = ?13, ending_checksum = ?14",
            params![
                metadata.created_us,
                metadata.id,
                metadata.caller,
                to_word(metadata.op),
                metadata.key.map(|key| key.name),
                metadata.key.map(|key| key.fingerprint),
                ended_us,
                to_word(self.status),
                may_hold_prompt.then_some(PAGE_BYTES),
                self.answer,
                self.form,
                self.error_code,
                self.error_detail,
                self.checksum,
            ],
        )
    }

    fn checked_values(&self) -> [Option<&str>; 4] {
        [&self.answer, &self.form, &self.error_code, &self.error_detail].map(Option::as_deref)
    }
}

pub(super) fn write_queue_entry(
    connection: &Connection,
    metadata: &JobMetadata,
    entry: &QueueEntry,
) -> rusqlite::Result<()> {
    let json = serde_json::to_string(entry).expect("a queue entry is plain data");
    let update = "UPDATE jobs SET queue_order = ?2, order_checksum = ?3 WHERE created_us = ?1";
    execute(connection, update, params![metadata.created_us, json, job_checksum(metadata, &[Some(&json)])])
}

/// Reads [`QUEUE_COLUMNS`]. It fails only if they are damaged.
pub(super) fn read_queue_entry(row: &Row<'_>, metadata: &JobMetadata) -> rusqlite::Result<Option<QueueEntry>> {
    let json: Option<String> = row.get("queue_order")?;
    check(row.get("order_checksum")?, metadata, &[json.as_deref()])?;
    json.map(|json| serde_json::from_str(&json)).transpose().map_err(unreadable)
}

pub(super) fn execute(connection: &Connection, statement: &str, values: impl Params) -> rusqlite::Result<()> {
    connection.prepare_cached(statement)?.execute(values)?;
    Ok(())
}

/// An enum is stored as the API spells it.
pub(super) fn to_word(value: impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(Value::String(word)) => word,
        _ => unreachable!("a variant without fields is a string"),
    }
}

fn from_word<T: DeserializeOwned>(word: String) -> rusqlite::Result<T> {
    serde_json::from_value(Value::String(word)).map_err(unreadable)
}

fn check(stored: Option<Checksum>, metadata: &JobMetadata, values: &[Option<&str>]) -> rusqlite::Result<()> {
    if stored.is_some_and(|stored| stored != job_checksum(metadata, values)) {
        return Err(unreadable("it does not match its checksum"));
    }
    Ok(())
}

/// It covers the columns that say which job this is, so that no damage gives one job's answer to another.
fn job_checksum(metadata: &JobMetadata, values: &[Option<&str>]) -> Checksum {
    let created_us = metadata.created_us.to_le_bytes();
    let op = to_word(metadata.op);
    let identity = [
        Some(&created_us[..]),
        metadata.key.as_ref().map(|key| &key.name[..]),
        metadata.key.as_ref().map(|key| &key.fingerprint[..]),
        Some(metadata.id.as_bytes()),
        Some(metadata.caller.as_bytes()),
        Some(op.as_bytes()),
    ];
    checksum(identity.into_iter().chain(values.iter().map(|value| value.map(str::as_bytes))))
}

fn unreadable(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Text, cause.into())
}
