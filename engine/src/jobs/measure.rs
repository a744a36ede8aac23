//! `measure`: repeats a job alone until a counter resolves it, and takes one run's share.

use std::sync::Arc;
use std::time::Duration;

use joulemux_scheduler::Method;

use super::dispatch::Dispatch;
use crate::calibration::{Lease, Protocol, Purpose, Workload};
use crate::fleet::Member;
use crate::{Energy, JobError};

/// Other processes may disturb a window, so there is a second and a third.
const MOST_TRIALS: usize = 3;

pub(super) fn measure(
    dispatch: &mut Dispatch<'_>,
    (member, workload): (Arc<Member>, Workload),
) -> Result<Energy, JobError> {
    let own = dispatch.settle().expect("a finished job has run on a fabric");
    let reason = |member: &Member| member.meter.info().reason.clone().unwrap_or_default();
    if own.method == Method::Measured {
        return Ok(own);
    }
    if !member.meter.has_counter() {
        dispatch.warnings.push(format!(
            "{} has no energy counter, so nothing was measured: {}",
            member.id,
            reason(&member)
        ));
        return Ok(own);
    }
    let route = dispatch.route.as_ref().filter(|route| route.fabric == member.id);
    let threads = route.map_or(member.thread_counts[0], |route| route.threads);
    let (lease, duration, purpose) = (Lease::Exclusive, Duration::ZERO, Purpose::Job);
    let repeated =
        dispatch.fleet.repeat(&member, &workload, Protocol { lease, threads, trials: MOST_TRIALS, duration, purpose });
    let trials = match repeated {
        Ok(measurement) => measurement.map(|measurement| measurement.trials).unwrap_or_default(),
        Err(error) => {
            dispatch.fleet.note_failure(&member, &error);
            dispatch
                .warnings
                .push(format!("{} failed while the job was repeated, so nothing was measured: {error}", member.id));
            return Ok(own);
        }
    };
    let best =
        trials.into_iter().min_by_key(|trial| (trial.faults.len(), trial.energy.method, trial.energy.uncertainty_uj));
    let Some(trial) = best else { return Err(JobError::new("unavailable", "the service is stopping")) };
    if trial.energy.method != Method::Measured {
        let cause = match trial.faults.first() {
            Some(fault) => fault.to_string(),
            None if trial.energy.method == Method::Apportioned => "other work drew on the same counter".into(),
            None => {
                format!("the host has no counter: {}", member.host.domain.info().reason.as_deref().unwrap_or_default())
            }
        };
        dispatch.warnings.push(format!("not every part of the energy is measured: {cause}"));
    }
    Ok(trial.energy)
}
