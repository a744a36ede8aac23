//! The life of a fabric's thread: open the device, admit it, probe it, time it, then serve it work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};

use joulemux_fabrics::conform::{self, Probe};
use joulemux_fabrics::{Checked, Fabric, FabricError, FabricKind, Opener, RunError, Unavailable};

use super::member::{is_gpu, meter_of};
use super::worker::{Queue, Station};
use super::{Admission, DEVICE_FIX, Entry, Fault, Fleet, Member, Status, admit};
use crate::calibration;

impl Entry {
    pub(super) fn starting(kind: FabricKind, id: String) -> Self {
        Self {
            id,
            kind,
            status: Status::Starting,
            reason: Some("it is still being tested".into()),
            fix: None,
            member: None,
        }
    }

    fn unavailable(self, Unavailable { reason, fix }: Unavailable) -> Vec<Self> {
        vec![Self { status: Status::Unavailable, reason: Some(reason), fix: Some(fix), ..self }]
    }

    /// The entry after the conformance cases.
    pub(super) fn judged(self, Admission { verdict, passed_over }: Admission) -> Self {
        let refusal = verdict.refusal();
        let status = if refusal.is_some() { Status::Refused } else { Status::Admitted };
        let reason = refusal.or(passed_over);
        let fix = reason.as_ref().map(|_| "update the driver; `joulemux conform` tests the fabric again".into());
        Self { status, reason, fix, ..self }
    }
}

/// Finds the devices of one kind, and gives each a thread.
pub(super) fn kind(fleet: &Arc<Fleet>, kind: FabricKind) {
    let (name, _hold) = (kind.to_string(), fleet.host.domain.hold());
    // Every fabric starts on the host's cores, which would spoil the timing of those before it.
    fleet.entries_when_settled(|entry| match kind {
        FabricKind::Cpu => false,
        FabricKind::Reference => entry.kind == FabricKind::Cpu,
        FabricKind::Cuda | FabricKind::Webgpu => entry.is_host(),
    });
    match guarded(|| fleet.config.devices(kind)) {
        Err(unavailable) => fleet.replace(&name, |entry| entry.unavailable(unavailable)),
        Ok(devices) => {
            fleet.replace(&name, |_| devices.iter().map(|(id, _)| Entry::starting(kind, id.clone())).collect());
            for (id, open) in devices {
                fleet.spawn(&id.clone(), move |fleet| match guarded(|| device(fleet, kind, &id, open)) {
                    Ok(Some((station, member, queue))) => station.serve(&member, queue),
                    Ok(None) => {}
                    Err(unavailable) => fleet.replace(&id, |entry| entry.unavailable(unavailable)),
                });
            }
        }
    }
}

/// Returns what serves the device, unless it is refused.
fn device(
    fleet: &Fleet,
    kind: FabricKind,
    id: &str,
    open: Opener,
) -> Result<Option<(Station, Arc<Member>, Queue)>, Unavailable> {
    let failed = |doing: &str, error: &dyn std::fmt::Display| Unavailable {
        reason: format!("it failed while being {doing}: {error}"),
        fix: DEVICE_FIX.into(),
    };
    let _host_hold = fleet.host.domain.hold();
    let mut fabric = open()?;
    let (meter, _) = meter_of(fleet, fabric.info());
    let _hold = meter.hold();
    let turn = Arc::clone(fleet.start_turns.lock().unwrap().entry(meter.info().domain.clone()).or_default());
    let _turn = turn.lock().unwrap_or_else(PoisonError::into_inner);
    fleet.restore_baseline(&meter);
    let admission = admit(&mut *fabric, Some(&fleet.state), false).map_err(|error| failed("tested", &error))?;
    if is_gpu(kind) {
        fabric = Box::new(Checked::new(fabric));
    }
    let (member, queue) = Member::new(fleet, kind, id, &*fabric);
    fleet.record_admission(&member, &admission.verdict, false);
    let has_passed = admission.verdict.refusal().is_none();
    let mut quarantine = None;
    if has_passed {
        quarantine = probe_and_time(fleet, &member, &*fabric).map_err(|error| failed("probed or timed", &error))?;
    }
    member.note_usage(&*fabric);
    crate::heap::trim();

    fleet.replace(id, |entry| {
        let entry = Entry { member: Some(Arc::clone(&member)), ..entry.judged(admission) };
        vec![quarantine.into_iter().fold(entry, Entry::quarantined)]
    });
    Ok(has_passed.then(|| (Station::new(fabric, fleet.config.resident_weight_bytes), member, queue)))
}

/// Returns why the fabric is quarantined, if it is. A stored verdict cannot tell whether it has turned bad since.
fn probe_and_time(fleet: &Fleet, member: &Member, fabric: &dyn Fabric) -> Result<Option<String>, RunError> {
    let stored = fleet.stored_quarantine(member);
    let probes = if member.kind == FabricKind::Reference || stored.is_some() { &[][..] } else { &Probe::ALL };
    let probed = probes.iter().try_for_each(|&probe| Ok(conform::probe(fabric, probe)?));
    match probed.and_then(|()| calibration::time_at_start(fleet, member, fabric)) {
        Ok(()) => Ok(stored),
        Err(RunError::Fabric(FabricError::WrongResult(reason))) => {
            if stored.is_none() {
                fleet.record_quarantine(member, Fault::new(&reason));
            }
            Ok(stored.or(Some(reason)))
        }
        Err(error) => Err(error),
    }
}

/// A driver binding that panics must not leave jobs waiting for its fabric.
fn guarded<T>(step: impl FnOnce() -> Result<T, Unavailable>) -> Result<T, Unavailable> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        Err(Unavailable { reason: "it panicked while starting".into(), fix: "report the message in the log".into() })
    })
}
