//! `measure`: repeats a job alone until a counter resolves it, and takes one run's share.

use std::sync::Arc;
use std::time::Duration;

use joulemux_protocol::{Energy, EnergyUse};
use joulemux_scheduler::{Method, Policy};

use super::execution::Execution;
use crate::calibration::{self, Isolation, Trial, TrialPlan, TrialPurpose};
use crate::device::Device;
use crate::health;
use crate::workload::Workload;

/// Other processes may disturb a window, so there is a second and a third.
const MAX_TRIALS: usize = 3;

pub(super) struct MeasuredEnergy {
    pub(super) energy: Energy,
    /// Why not all of it is `measured`.
    pub(super) warning: Option<String>,
}

/// The job's energy, with one repeat's in place of what it spent on `device`.
pub(super) fn measure(
    execution: &mut Execution<'_>,
    policy: &Policy,
    (device, workload): (Arc<Device>, Workload),
) -> MeasuredEnergy {
    let own = execution.settle().expect("a finished job has run on a fabric");
    match best_trial(execution, policy, &device, &workload) {
        Ok(trial) => {
            let warning = (trial.energy.method != Method::Measured).then(|| why_not_measured(&trial, &device));
            let mut parts = trial.energy.parts;
            parts.extend(own.parts.into_iter().filter(|part| part.fabric != device.id));
            MeasuredEnergy { energy: Energy::of(parts).expect("a trial has a part"), warning }
        }
        Err(cause) => MeasuredEnergy { energy: own, warning: Some(format!("the job was not measured: {cause}")) },
    }
}

fn best_trial(
    execution: &Execution<'_>,
    policy: &Policy,
    device: &Device,
    workload: &Workload,
) -> Result<Trial, String> {
    if !device.meter.has_counter() {
        let reason = device.meter.info().reason.as_deref().unwrap_or_default();
        return Err(format!("{} has no energy counter: {reason}", device.id));
    }
    let machine = execution.machine;
    let route = execution.route.as_ref().filter(|route| policy.names(&route.fabric, &device.id));
    let plan = TrialPlan {
        isolation: Isolation::Exclusive,
        threads: route.map_or(device.all_threads(), |route| route.threads),
        trials: MAX_TRIALS,
        duration: Duration::ZERO,
        purpose: TrialPurpose::Job,
    };
    let trials = match calibration::repeat(&machine.activity, device, workload, plan) {
        Ok(measurement) => measurement.unwrap_or_default().trials,
        Err(error) => {
            health::note_failure(machine, device, &error);
            return Err(format!("{} failed while repeating it: {error}", device.id));
        }
    };
    for trial in &trials {
        machine.totals.add_energy(EnergyUse::Calibration, &trial.energy, trial.runs);
    }
    let rank = |trial: &Trial| (trial.faults.len(), trial.energy.method, trial.energy.uncertainty_uj);
    trials.into_iter().min_by_key(rank).ok_or_else(|| "the service is stopping".into())
}

fn why_not_measured(trial: &Trial, device: &Device) -> String {
    let host = &device.host.domain;
    let cause = match (trial.faults.first(), &host.info().reason) {
        (Some(fault), _) => fault.to_string(),
        (None, Some(reason)) if !host.has_counter() => format!("the host has no counter: {reason}"),
        (None, _) => "other work drew on the same counter".into(),
    };
    format!("not every part of the energy is measured: {cause}")
}
