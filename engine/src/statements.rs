//! Logs each meter's totals now and then, and saves what has been learned.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use joulemux_protocol::MeterEntry;

use crate::machine::Machine;

/// How often the meters are stated while there is work.
const BUSY_PERIOD: Duration = Duration::from_secs(10);
const IDLE_PERIOD: Duration = Duration::from_secs(3600);

/// Returns when the engine stops.
pub(crate) fn flush_periodically(machine: &Machine) {
    let mut flushed_at: Option<Instant> = None;
    // The idle epoch then, if the machine was idle.
    let mut flushed_epoch = None;
    loop {
        sample_totals(machine);
        std::thread::park_timeout(BUSY_PERIOD);
        if machine.activity.is_stopping() {
            return;
        }
        let epoch = machine.activity.idle_epoch();
        let has_worked = machine.journal.take_has_new_records() || epoch.is_none() || epoch != flushed_epoch;
        if has_worked || flushed_at.is_none_or(|at| at.elapsed() >= IDLE_PERIOD) {
            flushed_at = Some(Instant::now());
            flushed_epoch = epoch;
            flush(machine);
        }
    }
}

fn sample_totals(machine: &Machine) {
    let devices = machine.devices.admitted();
    let domains = devices.iter().flat_map(|device| device.domains());
    let powers_mw = domains.filter_map(|domain| Some((domain.info().domain.clone(), domain.recent_mw()?)));
    machine.totals.sample(powers_mw.collect());
}

/// Logs each counter's total, and stores what has been learned.
pub(crate) fn flush(machine: &Machine) {
    let devices = machine.devices.opened();
    for device in &devices {
        device.save(&machine.state);
    }
    let budget = machine.budget.lock().unwrap().clone();
    machine.state.put("allowance", "", &budget);

    let domains = devices.iter().flat_map(|device| device.domains());
    let by_name: BTreeMap<_, _> = domains.map(|domain| (&domain.info().domain, domain)).collect();
    for (name, domain) in by_name {
        let baseline = domain.baseline();
        if let Some(baseline) = &baseline {
            machine.state.put("baseline", &machine.host.meter_key(domain), baseline);
        }
        let Some(statement) = domain.statement() else { continue };
        let scope = domain.info().scope.clone();
        let max_power_mw = domain.most_mw();
        // A failure has been reported, and the next statement's total covers this period too.
        _ = machine.journal.record(name, |header| MeterEntry { header, statement, scope, baseline, max_power_mw });
    }
}
