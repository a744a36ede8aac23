//! What users are told about the fabrics.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use joulemux_protocol::{CostReport, FabricReport};
use joulemux_scheduler::{Charge, Method, Work};

use crate::calibration::{self, CalibrationQueue};
use crate::device::{Device, DeviceStatus};
use crate::machine::Machine;
use crate::{FabricDescriptor, FabricQueue};

pub(crate) fn fabric_report(entry: &DeviceStatus, machine: &Machine, calibration: &CalibrationQueue) -> FabricReport {
    let device = entry.device.as_deref();
    let models: BTreeSet<String> =
        device.into_iter().flat_map(Device::models).map(|model| model.name.clone()).collect();
    FabricReport {
        id: entry.id.clone(),
        node: None,
        kind: entry.kind,
        device: device.map(|device| device.info.device.clone()),
        driver: device.map(|device| device.info.driver.clone()),
        status: entry.status,
        reason: entry.reason.clone(),
        fix: entry.fix.clone(),
        meter: device.map(|device| device.meter.info().clone()),
        power_mw: device.and_then(|device| device.meter.recent_mw()),
        power_measured: entry.admitted().is_some_and(|device| calibration::is_power_measured(machine, device)),
        calibrating: calibration.includes(&entry.id),
        models: Vec::from_iter(models),
        resident_weights: device.map_or(0, |device| device.resident.weights.lock().unwrap().len()),
        compilations: device.map(|device| device.resident.compilations.load(Relaxed)),
    }
}

pub(crate) fn fabric_descriptor(device: &Device, report: FabricReport) -> FabricDescriptor {
    let mut weights = device.resident.weights.lock().unwrap().clone();
    weights.sort_unstable();
    FabricDescriptor {
        report,
        threads: device.thread_counts.clone(),
        device: device.rated_power.clone(),
        costs: device.read_costs(|learned| learned.costs.clone()),
        weights,
    }
}

pub(crate) fn fabric_queue(device: &Device) -> FabricQueue {
    FabricQueue {
        queue_us: device.queue_us(),
        long_queue_us: device.long_queue_us(),
        power_mw: device.meter.recent_mw(),
    }
}

pub(crate) fn cost_reports(device: &Device) -> Vec<CostReport> {
    device.with_cost_model(|model| {
        let reports = model.costs.cells().map(|cell| {
            let work = Work { operation: cell.operation, size: cell.size };
            let powers: Vec<_> = model.draws(work, cell.threads).collect();
            let charge: Charge = powers.iter().map(|power| power.charge(power.time_ns(cell.time))).sum();
            CostReport {
                fabric: device.id.clone(),
                operation: cell.operation,
                size: cell.size,
                threads: cell.threads,
                duration_ns: cell.time.busy_ns,
                spread_percent: cell.spread_percent,
                samples: cell.samples,
                energy_uj: charge.above_idle_uj,
                uncertainty_uj: charge.uncertainty_uj,
                method: powers.iter().map(|power| power.method).max().unwrap_or(Method::Estimated),
            }
        });
        reports.collect()
    })
}
