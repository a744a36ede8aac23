//! The checks that need only the entry itself. Each has a module of its name.

mod content;
mod energy;
mod route;
mod times;
pub(crate) mod watts;

use joulemux_kernels::Arithmetic;
use joulemux_meter::Share;
use joulemux_protocol::{EntryKind, FabricIdentity};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_path_to_error::{Segment, Track};

use crate::entry::{LogEntry, ReceiptVersions};
use crate::untrusted::printable;

const SECOND_US: u64 = 1_000_000;

/// A check that an entry passed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PassedCheck {
    /// Such as `energy`.
    pub name: &'static str,
    /// What was found.
    pub detail: String,
}

/// The first check that an entry did not pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {name} check failed: {detail}")]
pub struct FailedCheck {
    /// Such as `energy`.
    pub name: &'static str,
    /// What is wrong.
    pub detail: String,
}

impl FailedCheck {
    pub(crate) fn new(name: &'static str, detail: &str) -> Self {
        Self { name, detail: printable(detail) }
    }
}

/// What a check found, or what is wrong.
type CheckResult = Result<String, String>;

/// Makes each check of the entry's kind, in order, and tells `passed` its name and what it found.
pub(crate) fn check_entry(
    entry: &LogEntry,
    subject_sha256: [u8; 32],
    passed: &mut dyn FnMut(&'static str, &str),
) -> Result<(), FailedCheck> {
    let mut record = |name, result: CheckResult| {
        let found = result.map_err(|detail| FailedCheck::new(name, &detail))?;
        passed(name, &found);
        Ok(())
    };
    match entry {
        LogEntry::Receipt(receipt) => {
            record("content", content::check_receipt(receipt, subject_sha256))?;
            if let Some(energy) = &receipt.energy {
                record("energy", energy::check_parts(energy, &receipt.fabrics))?;
                record("watts", watts::check_parts(energy, &receipt.fabrics))?;
            }
            record("times", times::check_receipt(receipt))?;
            if let Some(route) = &receipt.route {
                record("route", route::check_receipt(receipt, route))?;
            }
        }
        LogEntry::CrossCheck(cross_check) => {
            record("energy", energy::check_parts(&cross_check.energy, &cross_check.fabrics))?;
            record("watts", watts::check_parts(&cross_check.energy, &cross_check.fabrics))?;
            record("times", times::check_cross_check(cross_check))?;
        }
        LogEntry::Calibration(calibration) => {
            record("energy", energy::check_calibration(calibration))?;
            record("watts", watts::check_calibration(calibration))?;
            record("times", times::check_calibration(calibration))?;
        }
        LogEntry::Meter(meter) => {
            record("watts", watts::check_meter(meter))?;
            record("times", times::check_meter(meter))?;
        }
        LogEntry::Quarantine(quarantine) => {
            record("times", times::check_order(quarantine.in_doubt_since, quarantine.header.finished_at))?;
        }
        LogEntry::Settlement(settlement) => record("content", content::check_settlement(settlement))?,
        // `joulemux_receipts` checks key rotations.
        LogEntry::Admission(_) | LogEntry::KeyRotation(_) => {}
    }
    Ok(())
}

/// Reads a predicate from its text. Tracking the path to a faulty field is slow, so only a failure does it.
pub(crate) fn parse_entry(kind: EntryKind, predicate: &str) -> Result<LogEntry, FailedCheck> {
    if let Ok(entry) = LogEntry::read(kind, &mut serde_json::Deserializer::from_str(predicate)) {
        return Ok(entry);
    }
    let tree = serde_json::from_str(predicate).map_err(|error| FailedCheck::new("content", &error.to_string()))?;
    read_entry(kind, &tree)
}

/// Reads a predicate, or fails the check that the faulty field belongs to.
pub(crate) fn read_entry(kind: EntryKind, predicate: &Value) -> Result<LogEntry, FailedCheck> {
    let mut track = Track::new();
    let error = match LogEntry::read(kind, serde_path_to_error::Deserializer::new(predicate, &mut track)) {
        Ok(entry) => return Ok(entry),
        Err(error) => serde_path_to_error::Error::new(track.path(), error),
    };
    if kind == EntryKind::Receipt
        && let Ok(versions) = ReceiptVersions::deserialize(predicate)
    {
        check_versions_are_known(&versions)?;
    }
    let name = match error.path().iter().next() {
        Some(Segment::Map { key }) if key == "route" || key == "reroutes" => "route",
        _ => "content",
    };
    Err(FailedCheck::new(name, &error.to_string()))
}

/// A later version may keep another record, which is then no fault of the receipt.
fn check_versions_are_known(versions: &ReceiptVersions) -> Result<(), FailedCheck> {
    route::check_rule_is_known(versions.routing_rule_version).map_err(|detail| FailedCheck::new("route", &detail))?;
    if Arithmetic::from_version(versions.arithmetic_version).is_none() {
        let detail = format!(
            "it was computed in arithmetic {}, and this version of joulemux knows none after arithmetic {}; \
             upgrade joulemux to check it",
            versions.arithmetic_version,
            Arithmetic::CURRENT.version()
        );
        return Err(FailedCheck::new("content", &detail));
    }
    Ok(())
}

fn find_fabric<'a>(fabrics: &'a [FabricIdentity], id: &str) -> Result<&'a FabricIdentity, String> {
    fabrics.iter().find(|fabric| fabric.id == id).ok_or_else(|| format!("{id} is not among its fabrics"))
}

fn window_length_us(share: &Share) -> u64 {
    share.window.end_us.saturating_sub(share.window.start_us)
}
