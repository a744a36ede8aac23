//! Holds a log against the checkpoints that other nodes have kept of it.

use serde::Serialize;

use super::{AuditError, LogSource, source};
use crate::Trust;
use crate::checkpoint::LogKey;
use crate::cosignature;
use crate::peers::{WITNESSED, WitnessedCheckpoints};

/// Forty checkpoints for each of a thousand nodes.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The largest checkpoint of a log that one witness is known to have cosigned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WitnessReport {
    /// The name of the witness's own log.
    pub witness: String,
    /// The checkpoint's size.
    pub entries: u64,
    /// False if it is newer than the audited copy of the log, which therefore could not be held against it.
    pub checked: bool,
}

impl WitnessedCheckpoints {
    /// Fetch it before the audit is opened, so that the log cannot be older than what it lists.
    pub fn fetch(source: &dyn LogSource) -> Result<Self, AuditError> {
        let Some(file) = source::open(source, WITNESSED)? else { return Ok(Self::default()) };
        serde_json::from_slice(&source::read(file, WITNESSED, MAX_FILE_BYTES)?)
            .map_err(|cause| source::unreadable(WITNESSED, cause))
    }
}

/// The name of a trusted log, other than `audited`, whose key has cosigned `note`.
pub(super) fn cosigner<'a>(note: &str, audited: &LogKey, trust: &'a Trust) -> Option<&'a str> {
    let mut others = trust.logs().map(|log| &log.key).filter(|other| *other != audited);
    others.find(|other| cosignature::find(other, note).is_some()).map(LogKey::origin)
}

/// Keeps each witness's largest checked checkpoint, and its largest unchecked one.
pub(super) fn keep_largest(reports: &mut Vec<WitnessReport>) {
    reports.sort_by_key(|report| (report.witness.clone(), report.checked, std::cmp::Reverse(report.entries)));
    reports.dedup_by(|a, b| a.witness == b.witness && a.checked == b.checked);
}
