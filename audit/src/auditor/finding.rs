//! What is wrong with a log whose entries are all signed and in place.

use std::fmt;

use serde::Serialize;

use crate::untrusted::printable;

/// A report lists this many. It counts the rest.
const MAX_LISTED: usize = 100;

/// A signed entry that cannot be true.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{fault} at entry {entry}{}: {detail}", log.as_ref().map(|log| format!(" of {log}")).unwrap_or_default())]
pub struct Finding {
    /// The log that it is about, if several were audited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// What kind of fault it is.
    pub fault: FindingKind,
    /// The entry at which it shows.
    pub entry: u64,
    /// What was found.
    pub detail: String,
}

/// The kinds of [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// The entry fails one of the checks that `verify` makes.
    FalseClaim,
    /// It cites a calibration that is not earlier in the log, or has other figures.
    FalseCitation,
    /// A job, or a counter's energy, is billed twice.
    DoubleBilling,
    /// More is billed than the meter saw, or the meter's statements contradict each other.
    Unbalanced,
}

impl fmt::Display for FindingKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::FalseClaim => "false claim",
            Self::FalseCitation => "false citation",
            Self::DoubleBilling => "double billing",
            Self::Unbalanced => "unbalanced books",
        })
    }
}

#[derive(Default)]
pub(super) struct FindingList {
    pub(super) listed: Vec<Finding>,
    pub(super) count: u64,
    /// The log that is being read, if there are several.
    pub(super) log: Option<String>,
}

impl FindingList {
    pub(super) fn add(&mut self, fault: FindingKind, entry: u64, detail: &str) {
        self.count += 1;
        if self.listed.len() < MAX_LISTED {
            self.listed.push(Finding { log: self.log.clone(), fault, entry, detail: printable(detail) });
        }
    }
}
