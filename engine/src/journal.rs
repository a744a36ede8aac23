//! Writes typed entries to the signed log.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use joulemux_meter::now_us;
use joulemux_protocol::{EntryHeader, EntryKind, JobError, Predicate, SOFTWARE, Timestamp};
use joulemux_receipts::{Bundle, Log, LogStatement};
use sha2::{Digest, Sha256};

use crate::{log_error, random_bytes};

pub(crate) struct Journal {
    pub(crate) log: Log,
    machine_name: Option<String>,
    /// Whether something has been recorded since the meters were last stated.
    has_new_records: AtomicBool,
}

impl Journal {
    pub(crate) fn new(log: Log, machine_name: Option<String>) -> Self {
        Self { log, machine_name, has_new_records: AtomicBool::new(false) }
    }

    /// The name of the log.
    pub(crate) fn origin(&self) -> &str {
        self.log.public_keys().origin()
    }

    /// Signs and logs an entry, and returns its bundle once it is durable.
    pub(crate) fn append(
        &self,
        id: &str,
        subject_name: &str,
        subject_sha256: [u8; 32],
        predicate: &impl Predicate,
    ) -> Result<Bundle, JobError> {
        self.log.append(statement(id, subject_name, subject_sha256, predicate)).map_err(log_error)
    }

    /// Logs an entry about a fabric, a domain or a job under a new id, and returns the digest that cites it.
    pub(crate) fn record<P: Predicate>(
        &self,
        subject: &str,
        entry: impl FnOnce(EntryHeader) -> P,
    ) -> Result<String, JobError> {
        let kind = P::KIND.name();
        let id = format!("{kind}-{}", hex::encode(random_bytes::<16>()?));
        let header = EntryHeader {
            id: id.clone(),
            software: SOFTWARE.into(),
            node: self.machine_name.clone(),
            finished_at: Timestamp::from_us(now_us()),
        };
        let statement = statement(&id, subject, Sha256::digest(subject).into(), &entry(header));
        let digest = statement.digest().map_err(log_error)?;
        if let Err(error) = self.log.append(statement) {
            tracing::warn!("cannot log the {kind} of {subject}: {error}");
            return Err(log_error(error));
        }
        if P::KIND != EntryKind::Meter {
            self.has_new_records.store(true, SeqCst);
        }
        Ok(format!("sha256:{}", hex::encode(digest)))
    }

    /// Whether anything but a meter's totals has been recorded since the last call.
    pub(crate) fn take_has_new_records(&self) -> bool {
        self.has_new_records.swap(false, SeqCst)
    }
}

fn statement<P: Predicate>(id: &str, subject_name: &str, subject_sha256: [u8; 32], predicate: &P) -> LogStatement {
    LogStatement {
        id: id.into(),
        kind: P::KIND.name(),
        subject_name: subject_name.into(),
        subject_sha256,
        // A `Value` has its fields in the sorted order that is signed.
        predicate: serde_json::to_value(predicate).expect("a predicate is plain data"),
    }
}
