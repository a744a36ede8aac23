//! A job as a row of `jobs.db`, with the checksums that show damage.

use rusqlite::types::Type;
use rusqlite::{Connection, Params, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{PAGE_BYTES, Record, StoredEnding};
use crate::JobError;
use crate::data_folder::{Checksum, checksum};
use crate::desk::record::{Ending, Head, Order};
use crate::desk::{IdempotencyKey, JobStatus};

pub(super) const RECORD_COLUMNS: &str = "created_us, id, caller, op, key, fingerprint, ended_us, status";
pub(super) const ENDING_COLUMNS: &str = "status, answer, form, error_code, error_detail, ending_checksum";

pub(super) fn execute(connection: &Connection, statement: &str, values: impl Params) -> rusqlite::Result<()> {
    connection.prepare_cached(statement)?.execute(values).map(drop)
}

/// Adds a job's row, or replaces what it says of the job's ending.
pub(super) fn put(
    connection: &Connection,
    head: &Head,
    status: JobStatus,
    ending: Option<&Ending>,
    ended_us: Option<i64>,
) -> rusqlite::Result<()> {
    let (answer, form, error) = match ending {
        Some(Ending::Answered { json, form, .. }) => (Some(&**json), form.map(word), None),
        Some(Ending::Failed(error)) => (None, None, Some(error)),
        Some(Ending::Receipted(_)) | None => (None, None, None),
    };
    let (error_code, error_detail) = error.map(|error| (error.code, &*error.detail)).unzip();
    let padding = (answer.or(error_detail).is_some() && head.has_transcript()).then_some(PAGE_BYTES);
    execute(
        connection,
        "INSERT INTO jobs (created_us, id, caller, op, key, fingerprint,
                           ended_us, status, padding, answer, form, error_code, error_detail, ending_checksum)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, zeroblob(?9), ?10, ?11, ?12, ?13, ?14)
         ON CONFLICT (created_us) DO UPDATE SET ended_us = ?7, status = ?8, padding = zeroblob(?9),
                           answer = ?10, form = ?11, error_code = ?12, error_detail = ?13, ending_checksum = ?14",
        params![
            head.created_us,
            head.id,
            head.caller,
            head.op,
            head.key.map(|key| key.name),
            head.key.map(|key| key.fingerprint),
            ended_us,
            word(status),
            padding,
            answer,
            form,
            error_code,
            error_detail,
            job_checksum(head, &[answer, form.as_deref(), error_code, error_detail]),
        ],
    )
}

pub(super) fn put_order(connection: &Connection, head: &Head, order: &Order) -> rusqlite::Result<()> {
    let json = serde_json::to_string(order).expect("an order is plain data");
    let update = "UPDATE jobs SET queue_order = ?2, order_checksum = ?3 WHERE created_us = ?1";
    execute(connection, update, params![head.created_us, json, job_checksum(head, &[Some(&json)])])
}

pub(super) fn record(row: &Row<'_>) -> rusqlite::Result<Record> {
    let key = Option::zip(row.get(4)?, row.get(5)?).map(|(name, fingerprint)| IdempotencyKey { name, fingerprint });
    let head = Head { created_us: row.get(0)?, id: row.get(1)?, caller: row.get(2)?, op: row.get(3)?, key };
    Ok(Record { head, ended_us: row.get(6)?, status: from_word(row.get(7)?)? })
}

/// Reads [`ENDING_COLUMNS`]. It fails only if they are damaged.
pub(super) fn ending(row: &Row<'_>, head: &Head) -> rusqlite::Result<StoredEnding> {
    let status = from_word(row.get(0)?)?;
    let values: [Option<String>; 4] = [row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?];
    let stored_checksum = row.get(5)?;
    check(stored_checksum, head, &values.each_ref().map(Option::as_deref))?;
    let ending = match values {
        [Some(json), form, ..] => Ending::Answered { status, json, form: form.map(from_word).transpose()? },
        [_, _, Some(code), detail] => Ending::Failed(JobError::restore(&code, detail.unwrap_or_default())),
        _ => Ending::Receipted(status),
    };
    Ok(StoredEnding { ending, is_checked: stored_checksum.is_some() })
}

/// Reads `queue_order` and `order_checksum`. It fails only if they are damaged.
pub(super) fn order(row: &Row<'_>, head: &Head) -> rusqlite::Result<Option<Order>> {
    let json: Option<String> = row.get("queue_order")?;
    check(row.get("order_checksum")?, head, &[json.as_deref()])?;
    json.map(|json| serde_json::from_str(&json)).transpose().map_err(unreadable)
}

fn check(stored: Option<Checksum>, head: &Head, values: &[Option<&str>]) -> rusqlite::Result<()> {
    if stored.is_some_and(|stored| stored != job_checksum(head, values)) {
        return Err(unreadable("it does not match its checksum"));
    }
    Ok(())
}

fn job_checksum(Head { created_us, id, caller, op, key }: &Head, values: &[Option<&str>]) -> Checksum {
    let created_us = created_us.to_le_bytes();
    let (key_name, fingerprint) = key.as_ref().map(|key| (&key.name[..], &key.fingerprint[..])).unzip();
    let texts = [id, caller, op].map(|text| Some(&**text)).into_iter().chain(values.iter().copied());
    checksum(
        [Some(&created_us[..]), key_name, fingerprint].into_iter().chain(texts.map(|text| text.map(str::as_bytes))),
    )
}

/// An enum is stored as the API spells it.
pub(super) fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().expect("a variant without fields is a string").into()
}

fn from_word<T: DeserializeOwned>(word: String) -> rusqlite::Result<T> {
    serde_json::from_value(word.into()).map_err(unreadable)
}

fn unreadable(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Text, cause.into())
}
