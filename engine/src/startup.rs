//! How a fabric comes into service: it is opened, admitted, probed and timed, and then its thread serves it work.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};

use joulemux_fabrics::conform::{self, Probe};
use joulemux_fabrics::{Checked, Fabric, FabricError, FabricKind, Opener, RunError, Unavailable};
use joulemux_kernels::Arithmetic;
use joulemux_protocol::{AdmissionEntry, AdmissionStatus, ErrorCode, FabricStatus, JobError};

use crate::activity::BackgroundThreads;
use crate::admission::{Admission, ConformanceVerdict, StoredVerdicts, admit};
use crate::device::{Command, DEVICE_FIX, Device, DeviceStatus, Worker, fabric_key, is_gpu};
use crate::health::{self, WrongResult};
use crate::machine::Machine;
use crate::{calibration, heap};

/// By meter. Fabrics that share a device take turns to start, or each would spoil the other's timing.
type StartLocks = Mutex<BTreeMap<String, Arc<Mutex<()>>>>;

/// Returns at once. The fabrics come up on their own threads.
pub(crate) fn start_fabrics(machine: &Arc<Machine>, threads: &Arc<BackgroundThreads>) {
    let locks = Arc::new(StartLocks::default());
    for entry in machine.devices.statuses() {
        let machine = Arc::clone(machine);
        let locks = Arc::clone(&locks);
        let own_threads = Arc::clone(threads);
        threads.spawn(&entry.id, move || start_kind(&machine, &own_threads, &locks, entry.kind));
    }
}

/// Finds the devices of one kind, and gives each a thread.
fn start_kind(machine: &Arc<Machine>, threads: &BackgroundThreads, locks: &Arc<StartLocks>, kind: FabricKind) {
    let _not_idle = machine.host.domain.hold();
    // Every fabric starts on the host's cores, which would spoil the timing of those before it.
    machine.devices.wait_for(|entry| match kind {
        FabricKind::Cpu => false,
        FabricKind::Reference => entry.kind == FabricKind::Cpu,
        FabricKind::Cuda | FabricKind::Webgpu => entry.is_host(),
    });
    let found = match catch_driver_panic(|| machine.config.devices(kind)) {
        Ok(found) => found,
        Err(cause) => return machine.devices.update(&kind.to_string(), |entry| entry.set_unavailable(cause)),
    };
    machine.devices.expand(kind, found.iter().map(|(id, _)| id.clone()));
    for (id, open) in found {
        let machine = Arc::clone(machine);
        let locks = Arc::clone(locks);
        threads.spawn(&id.clone(), move || {
            match catch_driver_panic(|| start_device(&machine, &locks, kind, &id, open)) {
                Ok(Some((worker, commands))) => worker.serve(commands),
                Ok(None) => {}
                Err(cause) => machine.devices.update(&id, |entry| entry.set_unavailable(cause)),
            }
        });
    }
}

/// Returns what serves the device, unless it is refused.
fn start_device(
    machine: &Machine,
    locks: &StartLocks,
    kind: FabricKind,
    id: &str,
    open: Opener,
) -> Result<Option<(Worker, Receiver<Command>)>, Unavailable> {
    let _host_not_idle = machine.host.domain.hold();
    let mut fabric = open()?;
    let meter = machine.host.meters_of(fabric.info()).domain;
    let _not_idle = meter.hold();
    let lock = Arc::clone(locks.lock().unwrap().entry(meter.info().domain.clone()).or_default());
    let _alone = lock.lock().unwrap_or_else(PoisonError::into_inner);
    if meter.baseline().is_none()
        && let Some(baseline) = machine.state.get("baseline", &machine.host.meter_key(&meter))
    {
        meter.set_baseline(baseline);
    }

    let admission = admit(&mut *fabric, Some(&machine.state), StoredVerdicts::Believed);
    let admission = admission.map_err(|error| failed_while("tested", &error))?;
    if is_gpu(kind) {
        fabric = Box::new(Checked::new(fabric));
    }
    let (device, commands) = Device::new(id, kind, &*fabric, &machine.host, &machine.state);
    record_admission(machine, &device, &admission.verdict, Occasion::Start);
    let has_passed = admission.verdict.refusal().is_none();
    let mut quarantine = None;
    if has_passed {
        quarantine =
            probe_and_time(machine, &device, &*fabric).map_err(|error| failed_while("probed or timed", &error))?;
    }
    device.note_compilations(&*fabric);
    heap::trim();

    machine.devices.update(id, |entry| {
        entry.device = Some(Arc::clone(&device));
        set_admission(entry, admission);
        if let Some(reason) = quarantine {
            entry.set_quarantined(reason);
        }
    });
    Ok(has_passed.then(|| (Worker::new(device, fabric, machine.config.resident_weight_bytes), commands)))
}

/// Returns why the fabric is quarantined, if it is. A stored verdict cannot tell whether it has turned bad since.
fn probe_and_time(machine: &Machine, device: &Device, fabric: &dyn Fabric) -> Result<Option<String>, RunError> {
    let stored = health::stored_quarantine(&machine.state, device);
    let probes = if device.kind == FabricKind::Reference || stored.is_some() { &[][..] } else { &Probe::ALL };
    let probed = probes.iter().try_for_each(|&probe| Ok(conform::probe(fabric, probe)?));
    match probed.and_then(|()| calibration::time_at_start(machine, device, fabric)) {
        Ok(()) => Ok(stored),
        Err(RunError::Fabric(FabricError::WrongResult(_))) if stored.is_some() => Ok(stored),
        Err(RunError::Fabric(FabricError::WrongResult(reason))) => {
            health::record_quarantine(&machine.state, &machine.journal, device, WrongResult::new(&reason));
            Ok(Some(reason))
        }
        Err(error) => Err(error),
    }
}

/// Runs the conformance cases on a quarantined fabric, and gives it work again if it passes.
pub(crate) fn readmit(machine: &Machine, id: &str) -> Result<(), JobError> {
    let statuses = machine.devices.wait_for_all();
    let Some(entry) = statuses.iter().find(|entry| entry.id == id) else {
        let ids: Vec<&str> = statuses.iter().map(|entry| &*entry.id).collect();
        return Err(JobError::new(ErrorCode::NotFound, format!("there is no fabric {id:?}, only {}", ids.join(", "))));
    };
    let device = match (&entry.device, entry.status) {
        (Some(device), FabricStatus::Quarantined) => device,
        (_, FabricStatus::Admitted) => return Ok(()),
        _ => {
            let reason = entry.reason.as_deref().unwrap_or_default();
            let fix = entry.fix.as_deref().unwrap_or_default();
            return Err(JobError::new(ErrorCode::Conflict, format!("{id} is not quarantined, but {reason}; {fix}")));
        }
    };
    let _busy = machine.activity.begin();
    let _not_idle = device.meter.hold();
    let verdict = device.call(|worker| {
        worker.clear();
        worker.fabric.use_threads(worker.device.all_threads());
        Ok(ConformanceVerdict::run(&*worker.fabric)?)
    });
    let stays = |cause: String| JobError::new(ErrorCode::FabricUnavailable, format!("{id} stays quarantined: {cause}"));
    let verdict = verdict.map_err(|error| stays(error.to_string()))?;
    record_admission(machine, device, &verdict, Occasion::Readmission);
    if let Some(refusal) = verdict.refusal() {
        return Err(stays(refusal));
    }
    device.trust.reset();
    device.mark_unsaved();
    health::end_stored_quarantine(&machine.state, device);
    machine.devices.update(id, |entry| set_admission(entry, Admission { verdict, passed_over: None }));
    Ok(())
}

fn set_admission(entry: &mut DeviceStatus, Admission { verdict, passed_over }: Admission) {
    let refusal = verdict.refusal();
    entry.status = if refusal.is_some() { FabricStatus::Refused } else { FabricStatus::Admitted };
    entry.reason = refusal.or(passed_over);
    entry.fix = entry.reason.as_ref().map(|_| "update the driver; `joulemux conform` tests the fabric again".into());
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    Start,
    Readmission,
}

/// Logs a verdict, unless it is that of a start and the log already has it.
fn record_admission(machine: &Machine, device: &Device, verdict: &ConformanceVerdict, occasion: Occasion) {
    let key = format!("{} | {}", fabric_key(&device.info), machine.journal.origin());
    let refusal = verdict.refusal();
    // It is stored in a list, so that a null is told from no value.
    if occasion == Occasion::Start && machine.state.get("logged verdict", &key) == Some([refusal.clone()]) {
        return;
    }
    let logged = machine.journal.record(&device.id, |header| AdmissionEntry {
        header,
        fabric: device.id.clone(),
        fabrics: vec![device.identity()],
        status: if refusal.is_some() { AdmissionStatus::Refused } else { AdmissionStatus::Admitted },
        reason: refusal.clone(),
        readmission: occasion == Occasion::Readmission,
        cases: verdict.cases,
        corpus_digest: conform::corpus_digest(),
        arithmetic_version: Arithmetic::CURRENT.version(),
    });
    if logged.is_ok() {
        machine.state.put("logged verdict", &key, &[refusal]);
    }
}

fn failed_while(doing: &str, error: &dyn Display) -> Unavailable {
    Unavailable { reason: format!("it failed while being {doing}: {error}"), fix: DEVICE_FIX.into() }
}

/// A driver binding that panics must not leave jobs waiting for its fabric.
fn catch_driver_panic<T>(step: impl FnOnce() -> Result<T, Unavailable>) -> Result<T, Unavailable> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| {
        Err(Unavailable { reason: "it panicked while starting".into(), fix: "report the message in the log".into() })
    })
}
