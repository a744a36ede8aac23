//! The second half of calibration: the power that explains what a counter saw in some trials.

use std::collections::BTreeSet;

use joulemux_fabrics::FabricKind;
use joulemux_meter::Share;
use joulemux_protocol::{CalibrationEntry, CalibrationTrial, EnergyEvidence, EnergyUse};
use joulemux_scheduler::{Basis, Method, Operation, Power, Work};
use joulemux_util::scale;

use super::{Measurement, Trial, timing};
use crate::device::Device;
use crate::machine::Machine;

/// The operations with a power of their own. Loads and moves borrow one.
pub(super) const POWERED_OPERATIONS: [Operation; 5] =
    [Operation::GemmI8, Operation::Decode, Operation::GemmF32, Operation::Softmax, Operation::Prefill];
/// A live job is not the calibrated kernel in a warm loop. This is a judgement, not a measurement.
const LIVE_JOB_PERCENT: u64 = 10;

/// What the fabric's own meter saw of one trial.
struct TrialReading<'a> {
    trial: &'a Trial,
    share: &'a Share,
    /// On the basis of the fabric's power.
    time_ns: u64,
    above_idle_uj: u64,
}

impl TrialReading<'_> {
    fn logged(&self) -> CalibrationTrial {
        let Self { trial, share, time_ns, above_idle_uj } = *self;
        CalibrationTrial { runs: trial.runs, time_ns, above_idle_uj, share: share.clone() }
    }
}

/// Whether a counter has measured the fabric's power for every operation that it may be asked for.
pub(crate) fn is_power_measured(machine: &Machine, device: &Device) -> bool {
    if device.kind == FabricKind::Reference {
        return device.host.power().calibration.is_some();
    }
    let measured: BTreeSet<Operation> = device.read_costs(|learned| {
        learned.costs.cells().filter(|cell| cell.draw.is_some()).map(|cell| cell.operation).collect()
    });
    timing::operations(machine)
        .all(|operation| measured.contains(&operation) || !POWERED_OPERATIONS.contains(&operation))
}

/// Makes a measurement the fabric's time for this work and, if it has trials on a counter, its power.
pub(crate) fn adopt(
    machine: &Machine,
    device: &Device,
    work: Work,
    threads: u32,
    found: &Measurement,
) -> Result<(), String> {
    device.update_costs(|learned| learned.costs.calibrate(work, threads, &found.lone_times));
    if found.trials.is_empty() || !device.meter.has_counter() {
        return Ok(());
    }
    learn_power(machine, device, work, threads, &found.trials)
}

/// Logs the calibration that the trials make, and only then lets jobs be charged by it.
fn learn_power(machine: &Machine, device: &Device, work: Work, threads: u32, trials: &[Trial]) -> Result<(), String> {
    let readings: Vec<TrialReading<'_>> = trials.iter().filter_map(|trial| reading(device, trial)).collect();
    if readings.len() < trials.len().min(2) {
        let fault = trials.iter().flat_map(|trial| &trial.faults).last();
        return Err(fault.map_or("the counter saw no more power than at idle".into(), ToString::to_string));
    }
    let mut power = explaining_power(device, &readings);
    let citation = machine.journal.record(&device.id, |header| CalibrationEntry {
        header,
        fabric: device.id.clone(),
        fabrics: [device.identity()],
        operation: work.operation,
        size: work.size,
        threads,
        power: power.clone(),
        trials: readings.iter().map(TrialReading::logged).collect(),
    });
    power.calibration = Some(citation.map_err(|error| error.detail)?);
    for trial in trials {
        machine.totals.add_energy(EnergyUse::Calibration, &trial.energy, trial.runs);
    }

    let host = machine.host.power();
    let is_better = host.method != Method::Calibrated || power.uncertainty_percent <= host.uncertainty_percent.max(30);
    if device.rated_power.is_none() && is_better && (device.kind == FabricKind::Cpu || host.calibration.is_none()) {
        machine.host.set_power(power.clone(), &machine.state);
    }
    device.update_costs(|learned| learned.costs.set_draw(work, threads, power));
    device.save(&machine.state);
    Ok(())
}

fn reading<'a>(device: &Device, trial: &'a Trial) -> Option<TrialReading<'a>> {
    let part = trial.energy.parts.iter().find(|part| part.domain() == device.meter.info().domain)?;
    let EnergyEvidence::Counter { share, .. } = &part.evidence else { return None };
    let (time_ns, host_uj) = match device.rated_power {
        None => (trial.time.cpu_ns, 0),
        // The counter of an integrated GPU also saw the cores that drove it.
        Some(_) if device.shares_host_meter() => {
            (trial.time.busy_ns, device.host.power().charge(trial.time.cpu_ns).above_idle_uj)
        }
        Some(_) => (trial.time.busy_ns, 0),
    };
    let above_idle_uj = share.above_idle_uj.checked_sub(host_uj).filter(|&energy_uj| energy_uj > 0)?;
    Some(TrialReading { trial, share, time_ns, above_idle_uj })
}

fn explaining_power(device: &Device, readings: &[TrialReading<'_>]) -> Power {
    let sum = |figure: fn(&TrialReading<'_>) -> u64| readings.iter().map(figure).sum::<u64>();
    let above_idle_uj = sum(|reading| reading.above_idle_uj);
    let active_mw = scale(above_idle_uj, 1_000_000, sum(|reading| reading.time_ns)).max(1);
    let trial_mw = readings.iter().map(|reading| scale(reading.above_idle_uj, 1_000_000, reading.time_ns));
    let spread_percent =
        scale(trial_mw.map(|power_mw| power_mw.abs_diff(active_mw)).max().unwrap_or(0), 100, active_mw);
    let counter_percent = scale(sum(|reading| reading.share.uncertainty_uj), 100, above_idle_uj);
    let domain_idle_mw = readings[0].share.window.idle_mw;
    let (basis, idle_mw) = match device.rated_power {
        None => (Basis::CpuTime, domain_idle_mw / device.host.cores),
        // An integrated GPU has no idle power of its own.
        Some(_) if device.shares_host_meter() => (Basis::BusyTime, 0),
        Some(_) => (Basis::BusyTime, domain_idle_mw),
    };
    Power {
        domain: device.meter.info().domain.clone(),
        basis,
        method: Method::Calibrated,
        active_mw,
        idle_mw,
        uncertainty_percent: u32::try_from(counter_percent + spread_percent + LIVE_JOB_PERCENT).unwrap_or(u32::MAX),
        calibration: None,
    }
}
