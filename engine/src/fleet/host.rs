//! The machine that every fabric draws on.

use std::sync::{Arc, Mutex, RwLock};

use joulemux_meter::Domain;
use joulemux_scheduler::{Basis, Method, Power};

use crate::state::State;

pub(crate) struct Host {
    pub(crate) domain: Arc<Domain>,
    pub(crate) cores: u64,
    /// Workers read it for each task or step. Whoever writes it has the machine alone.
    pub(crate) turn: RwLock<()>,
    /// The power of a busy core. All fabrics share it until they have their own, so that none
    /// looks cheap for being unmeasured.
    draw: Mutex<Arc<Power>>,
    key: String,
}

impl Host {
    pub(super) fn new(domain: Arc<Domain>, state: &State, origin: &str) -> Self {
        let (cores, name) = (joulemux_meter::host_cores(), joulemux_meter::host_cpu_name());
        let key = format!("{name} | {}", meter_key(&domain, origin));
        let draw = state.get("host power", &key).unwrap_or_else(|| rated_draw(&domain, Basis::CpuTime, cores));
        Self { domain, cores, turn: RwLock::new(()), draw: Mutex::new(Arc::new(draw)), key }
    }

    pub(crate) fn draw(&self) -> Arc<Power> {
        Arc::clone(&self.draw.lock().unwrap())
    }

    pub(crate) fn set_draw(&self, draw: Power, state: &State) {
        state.put("host power", &self.key, &draw);
        *self.draw.lock().unwrap() = Arc::new(draw);
    }
}

/// A power holds for one meter, and cites an entry of one log.
pub(super) fn meter_key(domain: &Domain, origin: &str) -> String {
    format!("{} {} {} | {origin}", domain.info().domain, domain.info().source, domain.info().scope)
}

pub(super) fn rated_draw(domain: &Domain, basis: Basis, idle_shares: u64) -> Power {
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
