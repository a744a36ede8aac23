//! `measure`: repeats a job alone until a counter resolves it, and takes one run's share.

use std::sync::Arc;
use std::time::Duration;

use joulemux_scheduler::Method;

use super::dispatch::Dispatch;
use crate::Energy;
use crate::calibration::{Lease, Protocol, Purpose, Workload};
use crate::fleet::Member;
use crate::statistics::CALIBRATION;

/// Other processes may disturb a window, so there is a second and a third.
const MAX_TRIALS: usize = 3;

/// The job's energy, with one repeat's in place of what it spent on `member`.
pub(super) fn measure(dispatch: &mut Dispatch<'_>, (member, workload): (Arc<Member>, Workload)) -> Energy {
    let own = dispatch.settle().expect("a finished job has run on a fabric");
    match repeat(dispatch, &member, &workload) {
        Ok(Energy { mut parts, .. }) => {
            parts.extend(own.parts.into_iter().filter(|part| part.fabric != member.id));
            Energy::of(parts).expect("a trial has a part")
        }
        Err(cause) => {
            dispatch.warnings.push(format!("the job was not measured: {cause}"));
            own
        }
    }
}

fn repeat(dispatch: &mut Dispatch<'_>, member: &Arc<Member>, workload: &Workload) -> Result<Energy, String> {
    if !member.meter.has_counter() {
        let reason = member.meter.info().reason.as_deref().unwrap_or_default();
        return Err(format!("{} has no energy counter: {reason}", member.id));
    }
    let route = dispatch.route.as_ref().filter(|route| dispatch.policy.names(&route.fabric, &member.id));
    let threads = route.map_or(member.thread_counts[0], |route| route.threads);
    let (fleet, lease, duration, purpose) = (dispatch.fleet, Lease::Exclusive, Duration::ZERO, Purpose::Job);
    let repeated = fleet.repeat(member, workload, Protocol { lease, threads, trials: MAX_TRIALS, duration, purpose });
    let repeated = repeated.inspect_err(|error| fleet.note_failure(member, error));
    let measurement = repeated.map_err(|error| format!("{} failed while repeating it: {error}", member.id))?;
    let trials = measurement.map(|measurement| measurement.trials).unwrap_or_default();
    trials.iter().for_each(|trial| fleet.tally.add_energy(CALIBRATION, &trial.energy, trial.runs));
    let best =
        trials.into_iter().min_by_key(|trial| (trial.faults.len(), trial.energy.method, trial.energy.uncertainty_uj));
    let trial = best.ok_or("the service is stopping")?;
    if trial.energy.method != Method::Measured {
        let cause = match (trial.faults.first(), &member.host.domain.info().reason) {
            (Some(fault), _) => fault.to_string(),
            (None, Some(reason)) if !member.host.domain.has_counter() => format!("the host has no counter: {reason}"),
            (None, _) => "other work drew on the same counter".into(),
        };
        dispatch.warnings.push(format!("not every part of the energy is measured: {cause}"));
    }
    Ok(trial.energy)
}
