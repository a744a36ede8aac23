//! Takes a fabric out of service when it is lost or gives a wrong result. A quarantine lasts until an operator has
//! the fabric tested again.

use joulemux_fabrics::{FabricError, FabricInfo, RunError, Unavailable};
use joulemux_protocol::{FabricStatus, QuarantineEntry, Timestamp};

use crate::device::{Command, DEVICE_FIX, Device};
use crate::journal::Journal;
use crate::machine::Machine;
use crate::state::StateStore;

/// How a fabric was seen to be wrong.
pub(crate) struct WrongResult<'a> {
    pub(crate) reason: String,
    /// The job that showed it, if one did.
    pub(crate) job_id: Option<&'a str>,
    /// Whether that job was answered with the fabric's result.
    pub(crate) was_answered: bool,
}

impl<'a> WrongResult<'a> {
    /// One that a test showed.
    pub(crate) fn new(reason: &str) -> Self {
        Self { reason: reason.into(), job_id: None, was_answered: false }
    }

    pub(crate) fn against_reference(job_id: &'a str) -> Self {
        let reason = format!("its result for the job {job_id} differed from the reference's");
        Self { reason, job_id: Some(job_id), was_answered: false }
    }
}

/// Gives a fabric no more work if the error is a wrong result, or the loss of its device.
pub(crate) fn note_failure(machine: &Machine, device: &Device, error: &RunError) {
    match error {
        RunError::Fabric(FabricError::WrongResult(reason)) => quarantine(machine, device, WrongResult::new(reason)),
        RunError::Fabric(FabricError::Lost(_)) => {
            tracing::warn!(fabric = device.id, "{error}");
            let cause = Unavailable { reason: error.to_string(), fix: DEVICE_FIX.into() };
            machine.devices.update(&device.id, |entry| entry.set_unavailable(cause));
            device.send(Command::Clear);
        }
        _ => {}
    }
}

pub(crate) fn quarantine(machine: &Machine, device: &Device, fault: WrongResult<'_>) {
    device.trust.note_quarantine();
    let is_news = machine.devices.update(&device.id, |entry| {
        let is_news = entry.status != FabricStatus::Quarantined;
        if is_news {
            entry.set_quarantined(fault.reason.clone());
        }
        is_news
    });
    if is_news {
        device.send(Command::Clear);
        record_quarantine(&machine.state, &machine.journal, device, fault);
    }
}

/// Stores a quarantine, and logs which receipts can no longer be trusted.
pub(crate) fn record_quarantine(state: &StateStore, journal: &Journal, device: &Device, fault: WrongResult<'_>) {
    tracing::error!(fabric = device.id, "quarantined: {}", fault.reason);
    state.put("quarantine", &quarantine_key(device), &fault.reason);
    let unchecked = device.trust.unchecked();
    let mut in_doubt: Vec<String> = unchecked.jobs.into_iter().map(|(id, _)| id).collect();
    if !fault.was_answered {
        in_doubt.retain(|id| Some(id.as_str()) != fault.job_id);
    }
    // The quarantine holds even if the log cannot take the entry, which has been reported.
    _ = journal.record(&device.id, |header| QuarantineEntry {
        header,
        fabric: device.id.clone(),
        fabrics: vec![device.identity()],
        job_id: fault.job_id.map(String::from),
        reason: fault.reason,
        in_doubt_since: Timestamp::from_us(unchecked.since_us),
        in_doubt,
    });
}

/// The reason for a quarantine from before this start.
pub(crate) fn stored_quarantine(state: &StateStore, device: &Device) -> Option<String> {
    state.get("quarantine", &quarantine_key(device))
}

pub(crate) fn end_stored_quarantine(state: &StateStore, device: &Device) {
    state.put("quarantine", &quarantine_key(device), &None::<String>);
}

/// A quarantine outlasts a change of driver or of joulemux, since the fault may be the device's.
fn quarantine_key(device: &Device) -> String {
    let FabricInfo { device: name, silicon, .. } = &device.info;
    format!("{} | {name} | {silicon:?}", device.kind)
}
