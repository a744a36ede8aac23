//! How an audit fails.

use std::fmt;

use crate::error::printable;

/// Why an audit did not pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its variant and fields")]
pub enum AuditError {
    /// The log is not what its keys vouch for.
    #[error(transparent)]
    Fault(LogFault),

    /// The audit could not go on, which says nothing about the log.
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: String, cause: String },

    #[error("the earlier checkpoint is not one of the log {origin}: {cause}")]
    BadEarlier { origin: String, cause: String },

    #[error("cannot keep the entries' digests in a temporary file: {cause}. Set TMPDIR to a folder with room")]
    Scratch { cause: String },
}

/// Something wrong with a log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind}{}: {detail}", entry.map(|index| format!(" at entry {index}")).unwrap_or_default())]
pub struct LogFault {
    /// What kind of fault it is.
    pub kind: LogFaultKind,
    /// The first entry that is wrong, if the fault is in one.
    pub entry: Option<u64>,
    /// What was found, in printable ASCII.
    pub detail: String,
}

/// The kinds of [`LogFault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogFaultKind {
    /// A file or an entry is not what was signed and logged.
    Edited,
    /// A file or an entry that the checkpoint covers is missing.
    Dropped,
    /// An entry is in another's place.
    Reordered,
    /// One statement is there twice.
    Duplicated,
    /// The log is shorter than it was.
    Rollback,
    /// The log key has signed two histories.
    Fork,
    /// A receipt key signed an entry before it came into use, or after it was retired.
    KeyOutOfRange,
    /// The log, or the key of an entry, is not among the trusted ones.
    Untrusted,
    /// An entry was logged with a bad signature or statement.
    Invalid,
}

impl LogFaultKind {
    pub(super) fn in_log(self, detail: impl fmt::Display) -> AuditError {
        AuditError::Fault(LogFault { kind: self, entry: None, detail: printable(detail) })
    }

    pub(super) fn at(self, index: u64, detail: impl fmt::Display) -> AuditError {
        AuditError::Fault(LogFault { kind: self, entry: Some(index), detail: printable(detail) })
    }
}

impl fmt::Display for LogFaultKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Edited => "edited",
            Self::Dropped => "dropped",
            Self::Reordered => "reordered",
            Self::Duplicated => "duplicated",
            Self::Rollback => "rollback",
            Self::Fork => "fork",
            Self::KeyOutOfRange => "key out of range",
            Self::Untrusted => "untrusted",
            Self::Invalid => "invalid",
        })
    }
}
