//! The life of a fabric's thread: open the device, admit it, time it, then serve it work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use joulemux_fabrics::{Kind, Opener, Unavailable};

use super::worker::{Queue, Station};
use super::{Entry, Fleet, Member, Status, admit, timing};

impl Entry {
    pub(super) fn starting(kind: Kind, id: String) -> Self {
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
}

/// Finds the devices of one kind, and gives each a thread.
pub(super) fn kind(fleet: &Arc<Fleet>, kind: Kind) {
    let name = kind.to_string();
    // Every fabric starts on the host's cores, which would spoil the timing of those before it.
    fleet.entries_when_settled(|entry| match kind {
        Kind::Cpu => false,
        Kind::Reference => entry.kind == Kind::Cpu,
        Kind::Cuda | Kind::Webgpu => entry.is_host(),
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
    kind: Kind,
    id: &str,
    open: Opener,
) -> Result<Option<(Station, Arc<Member>, Queue)>, Unavailable> {
    let failed = |doing: &str, error: &dyn std::fmt::Display| Unavailable {
        reason: format!("it failed while being {doing}: {error}"),
        fix: "check the device and its driver, then restart joulemux".into(),
    };
    let mut fabric = open()?;
    let admission = admit(&mut *fabric, Some(&fleet.state), false).map_err(|error| failed("tested", &error))?;
    let (member, queue) = Member::new(fleet, kind, id, fabric.info().clone());
    let refusal = admission.verdict.refusal();
    if refusal.is_none() {
        timing::calibrate(fleet, &member, &*fabric).map_err(|error| failed("timed", &error))?;
    }
    member.note_usage(&*fabric);

    let status = if refusal.is_some() { Status::Refused } else { Status::Admitted };
    let reason = refusal.or(admission.passed_over);
    let fix = reason.as_ref().map(|_| "update the driver; `joulemux conform` tests the fabric again".into());
    fleet.replace(id, |entry| vec![Entry { status, reason, fix, member: Some(Arc::clone(&member)), ..entry }]);
    Ok((status == Status::Admitted).then(|| (Station::new(fabric), member, queue)))
}

/// A driver binding that panics must not leave jobs waiting for its fabric.
fn guarded<T>(step: impl FnOnce() -> Result<T, Unavailable>) -> Result<T, Unavailable> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        Err(Unavailable { reason: "it panicked while starting".into(), fix: "report the message in the log".into() })
    })
}
