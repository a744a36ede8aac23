//! The life of a fabric's thread: open the device, admit it, time it, then serve it work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use joulemux_fabrics::{Kind, Opener, Unavailable};

use super::worker::{Queue, Station};
use super::{Entry, Fleet, Member, Status, Verdict, timing};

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
    // Drivers compile on the host's cores, which would spoil the timing of the cpu fabric.
    if matches!(kind, Kind::Cuda | Kind::Webgpu) {
        fleet.entries_when_settled(Entry::is_host);
    }
    match guarded(|| fleet.config.devices(kind)) {
        Err(unavailable) => fleet.replace(&name, |entry| entry.unavailable(unavailable)),
        Ok(devices) => {
            fleet.replace(&name, |_| devices.iter().map(|(id, _)| Entry::starting(kind, id.clone())).collect());
            for (id, open) in devices {
                fleet.spawn(&id.clone(), move |fleet| match guarded(|| device(fleet, kind, &id, open)) {
                    Ok(Some((station, queue))) => station.serve(queue),
                    Ok(None) => {}
                    Err(unavailable) => fleet.replace(&id, |entry| entry.unavailable(unavailable)),
                });
            }
        }
    }
}

/// Returns what serves the device, unless it is refused.
fn device(fleet: &Fleet, kind: Kind, id: &str, open: Opener) -> Result<Option<(Station, Queue)>, Unavailable> {
    let fabric = open()?;
    let (member, queue) = Member::new(fleet, kind, id, fabric.info().clone());
    let failed = |doing: &str, error: &dyn std::fmt::Display| Unavailable {
        reason: format!("it failed while being {doing}: {error}"),
        fix: "check the device and its driver, then restart joulemux".into(),
    };
    let verdict = Verdict::stored_or_earned(&*fabric, &fleet.state).map_err(|error| failed("tested", &error))?;
    let refusal = verdict.refusal();
    let station = Station::new(fabric);
    if refusal.is_none() {
        timing::calibrate(fleet, &member, &station).map_err(|error| failed("timed", &error))?;
    }
    member.note_usage(&station);

    let status = if refusal.is_some() { Status::Refused } else { Status::Admitted };
    let fix = refusal.as_ref().map(|_| "update the driver; `joulemux conform` tests the fabric again".into());
    fleet.replace(id, |entry| vec![Entry { status, reason: refusal, fix, member: Some(member), ..entry }]);
    Ok((status == Status::Admitted).then_some((station, queue)))
}

/// A driver binding that panics must not leave jobs waiting for its fabric.
fn guarded<T>(step: impl FnOnce() -> Result<T, Unavailable>) -> Result<T, Unavailable> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        Err(Unavailable { reason: "it panicked while starting".into(), fix: "report the message in the log".into() })
    })
}
