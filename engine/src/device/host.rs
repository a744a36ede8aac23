//! The machine that every fabric draws on, and its meters.

use std::path::Path;
use std::sync::{Arc, Mutex, RwLock};

use joulemux_fabrics::{FabricInfo, Silicon};
use joulemux_meter::{Domain, GpuIdentity, Meters};
use joulemux_scheduler::{Basis, Method, Power};

use crate::state::StateStore;

pub(crate) struct Host {
    pub(crate) domain: Arc<Domain>,
    pub(crate) cores: u64,
    /// Workers read it for each task or step. Whoever writes it has the machine alone.
    pub(crate) exclusive: RwLock<()>,
    /// The power of a busy core. All fabrics share it until they have their own, so that none
    /// looks cheap for being unmeasured.
    power: Mutex<Arc<Power>>,
    meters: Meters,
    /// The name of the log that calibrations are cited in.
    origin: String,
}

/// How a fabric's energy is known.
pub(crate) struct DeviceMeters {
    /// The domain that counts its work.
    pub(crate) domain: Arc<Domain>,
    /// For a GPU, its power until a counter has measured it.
    pub(crate) rated_power: Option<Power>,
}

impl Host {
    pub(crate) fn new(sysfs: &Path, state: &StateStore, origin: &str) -> Self {
        let meters = Meters::discover(sysfs);
        let domain = meters.host();
        let cores = joulemux_meter::host_cores();
        let power = Mutex::new(Arc::new(rated_power(&domain, Basis::CpuTime, cores)));
        let host = Self { domain, cores, exclusive: RwLock::new(()), power, meters, origin: origin.into() };
        if let Some(stored) = state.get("host power", &host.power_key()) {
            *host.power.lock().unwrap() = Arc::new(stored);
        }
        host
    }

    pub(crate) fn power(&self) -> Arc<Power> {
        Arc::clone(&self.power.lock().unwrap())
    }

    pub(crate) fn set_power(&self, power: Power, state: &StateStore) {
        state.put("host power", &self.power_key(), &power);
        *self.power.lock().unwrap() = Arc::new(power);
    }

    fn power_key(&self) -> String {
        format!("{} | {}", joulemux_meter::host_cpu_name(), self.meter_key(&self.domain))
    }

    /// A power holds for one meter, and cites an entry of one log.
    pub(crate) fn meter_key(&self, domain: &Domain) -> String {
        let meter = domain.info();
        format!("{} {} {} | {}", meter.domain, meter.source, meter.scope, self.origin)
    }

    pub(crate) fn meters_of(&self, info: &FabricInfo) -> DeviceMeters {
        let Silicon::Gpu { integrated, uuid, pci_address } = info.silicon.clone() else {
            return DeviceMeters { domain: Arc::clone(&self.domain), rated_power: None };
        };
        let card = self.meters.gpu(&GpuIdentity { name: info.device.clone(), uuid, pci_address, integrated });
        let rated = rated_power(&card, Basis::BusyTime, 1);
        // An integrated GPU is inside the package's counter.
        let domain = if integrated && self.domain.has_counter() { Arc::clone(&self.domain) } else { card };
        DeviceMeters { rated_power: Some(Power { domain: domain.info().domain.clone(), ..rated }), domain }
    }
}

fn rated_power(domain: &Domain, basis: Basis, idle_shares: u64) -> Power {
    let rating = domain.rating();
    Power {
        domain: domain.info().domain.clone(),
        basis,
        method: Method::Estimated,
        active_mw: rating.active_mw,
        idle_mw: rating.idle_mw / idle_shares,
        uncertainty_percent: rating.uncertainty_percent,
        calibration: None,
    }
}
