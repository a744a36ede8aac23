//! Runs the conformance cases afresh, whatever verdict is stored.

use joulemux_fabrics::conform::Outcome;
use joulemux_fabrics::{FabricKind, Opener, Unavailable};
use serde::Serialize;

use crate::fleet::{Admission, admit};
use crate::state::State;
use crate::{Config, Status};

/// What the cases showed of one fabric.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ConformanceReport {
    /// The fabric's id, or the name of a kind without devices.
    pub id: String,
    /// The device and its driver, if it could be opened.
    pub device: Option<String>,
    /// A device that fails in the middle of the cases counts as refused.
    pub status: Status,
    /// Why it is not admitted, or why not with its preferred kernels.
    pub reason: Option<String>,
    /// How many cases ran.
    pub cases: usize,
    /// The cases that differed. Only a `required` one refuses a fabric.
    pub differences: Vec<Outcome>,
}

/// Tests each configured fabric in turn. If the data folder has been used before, the verdicts
/// replace the stored ones from its next start.
pub fn check_conformance(config: &Config) -> impl Iterator<Item = ConformanceReport> {
    let state = State::path(&config.data_dir).exists().then(|| State::open(&config.data_dir).ok()).flatten();
    let devices =
        FabricKind::ALL.into_iter().filter(|&kind| config.wants(kind)).flat_map(|kind| match config.devices(kind) {
            Ok(devices) => devices,
            Err(unavailable) => vec![(kind.to_string(), Box::new(|| Err(unavailable)) as Opener)],
        });
    devices.map(move |(id, open)| check(id, open, state.as_ref()))
}

fn absent(id: String, Unavailable { reason, fix }: Unavailable) -> ConformanceReport {
    let reason = Some(format!("{reason}; {fix}"));
    ConformanceReport { id, device: None, status: Status::Unavailable, reason, cases: 0, differences: Vec::new() }
}

fn check(id: String, open: Opener, state: Option<&State>) -> ConformanceReport {
    let mut fabric = match open() {
        Ok(fabric) => fabric,
        Err(unavailable) => return absent(id, unavailable),
    };
    let (refusal, passed_over, cases, differences) = match admit(&mut *fabric, state, true) {
        Ok(Admission { verdict, passed_over }) => (verdict.refusal(), passed_over, verdict.cases, verdict.differences),
        Err(error) => (Some(error.to_string()), None, 0, Vec::new()),
    };
    let device = Some(format!("{} ({})", fabric.info().device, fabric.info().driver));
    let status = if refusal.is_some() { Status::Refused } else { Status::Admitted };
    let reason = refusal.or(passed_over);
    ConformanceReport { id, device, status, reason, cases, differences }
}
