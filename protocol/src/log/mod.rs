//! The predicates of the log's entries. A reader ignores the fields that it does not know, since later versions add some.

mod machine;
mod receipt;

pub use machine::*;
pub use receipt::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What an entry's `software` is when this build signs it.
pub const SOFTWARE: &str = concat!("joulemux ", env!("CARGO_PKG_VERSION"));

/// What an entry of the log is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "`description` says what each is")]
pub enum EntryKind {
    Receipt,
    CrossCheck,
    Calibration,
    Meter,
    Admission,
    Quarantine,
    KeyRotation,
    Settlement,
}

impl EntryKind {
    /// Every kind.
    pub const ALL: [Self; 8] = [
        Self::Receipt,
        Self::CrossCheck,
        Self::Calibration,
        Self::Meter,
        Self::Admission,
        Self::Quarantine,
        Self::KeyRotation,
        Self::Settlement,
    ];

    /// The kind that a statement's predicate type names. `None` for a type that this version does not know.
    pub fn of(predicate_type: &str) -> Option<Self> {
        let name = predicate_type.strip_prefix("urn:joulemux:")?.strip_suffix(":v1")?;
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    /// Its name in a predicate type.
    pub fn name(self) -> &'static str {
        match self {
            Self::Receipt => "receipt",
            Self::CrossCheck => "cross_check",
            Self::Calibration => "calibration",
            Self::Meter => "meter",
            Self::Admission => "admission",
            Self::Quarantine => "quarantine",
            Self::KeyRotation => "key_rotation",
            Self::Settlement => "settlement",
        }
    }

    /// What such an entry is, as a noun phrase.
    pub fn description(self) -> &'static str {
        match self {
            Self::Receipt => "a job's receipt",
            Self::CrossCheck => "a cross-check: a job computed again on a second fabric, and billed apart",
            Self::Calibration => "a calibration: a power that a counter measured, which receipts cite",
            Self::Meter => "a meter statement: all that one counter has shown to one process",
            Self::Admission => "an admission: a fabric's verdict on the conformance cases",
            Self::Quarantine => "a quarantine: a fabric taken out of service for a wrong result",
            Self::KeyRotation => "a key rotation: the end of one receipt key's range, and the start of the next",
            Self::Settlement => "a settlement: which of a job's attempts gave its result",
        }
    }
}

/// The predicate of one kind of entry.
pub trait Predicate: Serialize {
    /// Which kind.
    const KIND: EntryKind;
}

impl Predicate for Receipt {
    const KIND: EntryKind = EntryKind::Receipt;
}

impl Predicate for CrossCheckEntry {
    const KIND: EntryKind = EntryKind::CrossCheck;
}

impl Predicate for CalibrationEntry {
    const KIND: EntryKind = EntryKind::Calibration;
}

impl Predicate for MeterEntry {
    const KIND: EntryKind = EntryKind::Meter;
}

impl Predicate for AdmissionEntry {
    const KIND: EntryKind = EntryKind::Admission;
}

impl Predicate for QuarantineEntry {
    const KIND: EntryKind = EntryKind::Quarantine;
}

impl Predicate for SettlementEntry {
    const KIND: EntryKind = EntryKind::Settlement;
}
