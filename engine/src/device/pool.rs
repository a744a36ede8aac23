//! Which fabrics there are, and which of them are given work.

use std::sync::{Arc, Condvar, Mutex};

use joulemux_fabrics::{FabricKind, Unavailable};
use joulemux_protocol::FabricStatus;

use super::Device;

pub(crate) const DEVICE_FIX: &str = "check the device and its driver, then restart joulemux";

/// A fabric, or the absence of one.
#[derive(Clone)]
pub(crate) struct DeviceStatus {
    pub(crate) id: String,
    pub(crate) kind: FabricKind,
    pub(crate) status: FabricStatus,
    pub(crate) reason: Option<String>,
    pub(crate) fix: Option<String>,
    /// Present once it is open.
    pub(crate) device: Option<Arc<Device>>,
}

impl DeviceStatus {
    pub(crate) fn starting(kind: FabricKind, id: String) -> Self {
        let reason = Some("it is still being tested".into());
        Self { id, kind, status: FabricStatus::Starting, reason, fix: None, device: None }
    }

    pub(crate) fn set_unavailable(&mut self, Unavailable { reason, fix }: Unavailable) {
        self.status = FabricStatus::Unavailable;
        self.reason = Some(reason);
        self.fix = Some(fix);
    }

    pub(crate) fn set_quarantined(&mut self, reason: String) {
        self.status = FabricStatus::Quarantined;
        self.reason = Some(reason);
        self.fix = Some(format!("check the device, then run `joulemux fabrics readmit {}`", self.id));
    }

    pub(crate) fn admitted(&self) -> Option<&Arc<Device>> {
        self.device.as_ref().filter(|_| self.status == FabricStatus::Admitted)
    }

    /// The cpu and the reference start within a second or two, so jobs wait for them.
    pub(crate) fn is_host(&self) -> bool {
        matches!(self.kind, FabricKind::Cpu | FabricKind::Reference)
    }
}

pub(crate) struct DevicePool {
    statuses: Mutex<Vec<DeviceStatus>>,
    changed: Condvar,
}

impl DevicePool {
    /// Each kind stands for its devices until they have been found.
    pub(crate) fn new(kinds: impl Iterator<Item = FabricKind>) -> Self {
        let statuses = kinds.map(|kind| DeviceStatus::starting(kind, kind.to_string())).collect();
        Self { statuses: Mutex::new(statuses), changed: Condvar::new() }
    }

    pub(crate) fn statuses(&self) -> Vec<DeviceStatus> {
        self.statuses.lock().unwrap().clone()
    }

    /// Every status, once none of the `awaited` ones is still starting.
    pub(crate) fn wait_for(&self, awaited: impl Fn(&DeviceStatus) -> bool) -> Vec<DeviceStatus> {
        let is_starting = |statuses: &mut Vec<DeviceStatus>| {
            statuses.iter().any(|entry| entry.status == FabricStatus::Starting && awaited(entry))
        };
        self.changed.wait_while(self.statuses.lock().unwrap(), is_starting).unwrap().clone()
    }

    pub(crate) fn wait_for_all(&self) -> Vec<DeviceStatus> {
        self.wait_for(|_| true)
    }

    pub(crate) fn admitted(&self) -> Vec<Arc<Device>> {
        self.statuses.lock().unwrap().iter().filter_map(DeviceStatus::admitted).cloned().collect()
    }

    /// The devices that have been opened, whatever has become of them.
    pub(crate) fn opened(&self) -> Vec<Arc<Device>> {
        self.statuses.lock().unwrap().iter().filter_map(|entry| entry.device.clone()).collect()
    }

    /// Puts a kind's devices in its place.
    pub(crate) fn expand(&self, kind: FabricKind, ids: impl Iterator<Item = String>) {
        let mut statuses = self.statuses.lock().unwrap();
        let index = statuses.iter().position(|entry| entry.kind == kind).expect("a kind is expanded once");
        statuses.splice(index..=index, ids.map(|id| DeviceStatus::starting(kind, id)));
        self.changed.notify_all();
    }

    pub(crate) fn update<T>(&self, id: &str, change: impl FnOnce(&mut DeviceStatus) -> T) -> T {
        let mut statuses = self.statuses.lock().unwrap();
        let changed = change(statuses.iter_mut().find(|entry| entry.id == id).expect("a device stays in the pool"));
        self.changed.notify_all();
        changed
    }
}
