//! Runs the conformance cases afresh, whatever verdict is stored.

use joulemux_fabrics::conform::CaseOutcome;
use joulemux_fabrics::{FabricKind, Opener, Unavailable};
use joulemux_protocol::FabricStatus;
use serde::Serialize;

use crate::Config;
use crate::admission::{Admission, StoredVerdicts, admit};
use crate::state::StateStore;

/// What the cases showed of one fabric.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ConformanceReport {
    /// The fabric's id, or the name of a kind without devices.
    pub id: String,
    /// The device and its driver, if it could be opened.
    pub device: Option<String>,
    /// A device that fails in the middle of the cases counts as refused.
    pub status: FabricStatus,
    /// Why it is not admitted, or why not with its preferred kernels.
    pub reason: Option<String>,
    /// How many cases ran.
    pub cases: usize,
    /// The cases that differed. Only a `required` one refuses a fabric.
    pub differences: Vec<CaseOutcome>,
}

/// Tests each configured fabric in turn. If the data folder has been used before, the verdicts
/// replace the stored ones from its next start.
pub fn check_conformance(config: &Config) -> impl Iterator<Item = ConformanceReport> {
    let has_state = StateStore::path(&config.data_dir).exists();
    let state = if has_state { StateStore::open(&config.data_dir).ok() } else { None };
    let kinds = FabricKind::ALL.into_iter().filter(|&kind| config.wants(kind));
    let devices = kinds.flat_map(|kind| match config.devices(kind) {
        Ok(devices) => devices,
        Err(unavailable) => vec![(kind.to_string(), Box::new(|| Err(unavailable)) as Opener)],
    });
    devices.map(move |(id, open)| check(id, open, state.as_ref()))
}

fn check(id: String, open: Opener, state: Option<&StateStore>) -> ConformanceReport {
    let status = FabricStatus::Unavailable;
    let mut report = ConformanceReport { id, device: None, status, reason: None, cases: 0, differences: Vec::new() };
    let mut fabric = match open() {
        Ok(fabric) => fabric,
        Err(Unavailable { reason, fix }) => {
            return ConformanceReport { reason: Some(format!("{reason}; {fix}")), ..report };
        }
    };
    match admit(&mut *fabric, state, StoredVerdicts::Replaced) {
        Ok(Admission { verdict, passed_over }) => {
            let refusal = verdict.refusal();
            report.status = if refusal.is_some() { FabricStatus::Refused } else { FabricStatus::Admitted };
            report.reason = refusal.or(passed_over);
            report.cases = verdict.cases;
            report.differences = verdict.differences;
        }
        Err(error) => {
            report.status = FabricStatus::Refused;
            report.reason = Some(error.to_string());
        }
    }
    report.device = Some(format!("{} ({})", fabric.info().device, fabric.info().driver));
    report
}
