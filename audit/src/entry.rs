//! An entry of the log, in the type that wrote it.

use joulemux_protocol::{
    AdmissionEntry, CalibrationEntry, CrossCheckEntry, EntryKind, MeterEntry, QuarantineEntry, Receipt, SettlementEntry,
};
use joulemux_receipts::KeyRotation;
use serde::{Deserialize, Deserializer, Serialize};

/// The predicate of any kind of entry. It serializes as the predicate alone.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[expect(missing_docs, reason = "named as in `EntryKind`")]
pub enum LogEntry {
    Receipt(Box<Receipt>),
    CrossCheck(Box<CrossCheckEntry>),
    Calibration(Box<CalibrationEntry>),
    Meter(Box<MeterEntry>),
    Admission(Box<AdmissionEntry>),
    Quarantine(Box<QuarantineEntry>),
    KeyRotation(Box<KeyRotation>),
    Settlement(Box<SettlementEntry>),
}

impl LogEntry {
    /// Reads a predicate of this kind. Unknown fields are ignored, since later versions add some.
    pub fn read<'de, D: Deserializer<'de>>(kind: EntryKind, predicate: D) -> Result<Self, D::Error> {
        match kind {
            EntryKind::Receipt => Box::deserialize(predicate).map(Self::Receipt),
            EntryKind::CrossCheck => Box::deserialize(predicate).map(Self::CrossCheck),
            EntryKind::Calibration => Box::deserialize(predicate).map(Self::Calibration),
            EntryKind::Meter => Box::deserialize(predicate).map(Self::Meter),
            EntryKind::Admission => Box::deserialize(predicate).map(Self::Admission),
            EntryKind::Quarantine => Box::deserialize(predicate).map(Self::Quarantine),
            EntryKind::KeyRotation => Box::deserialize(predicate).map(Self::KeyRotation),
            EntryKind::Settlement => Box::deserialize(predicate).map(Self::Settlement),
        }
    }
}

/// What can be read of any receipt, even one whose later rule or arithmetic keeps another record.
#[derive(Deserialize)]
pub(crate) struct ReceiptVersions {
    pub(crate) software: String,
    pub(crate) arithmetic_version: u32,
    pub(crate) routing_rule_version: u32,
}
