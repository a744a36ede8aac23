//! Whether a job's decisions follow from their records, and the job went where they sent it.

use std::collections::BTreeMap;

use joulemux_protocol::{Op, Receipt, Reroute, StepRun};
use joulemux_scheduler::{Decision, Policy, RULE_VERSION};

use super::CheckResult;
use crate::untrusted::require;

pub(super) fn check_rule_is_known(version: u32) -> Result<(), String> {
    require!(
        version <= RULE_VERSION,
        "it was routed by rule {version}, and this version of joulemux knows none after rule {RULE_VERSION}; \
         upgrade joulemux to check it"
    );
    Ok(())
}

/// After a failure, `route` is the decision that led to the result.
pub(super) fn check_receipt(receipt: &Receipt, route: &Decision) -> CheckResult {
    let version = receipt.routing_rule_version;
    check_rule_is_known(version)?;
    require!(route.context.incumbent.is_none(), "its first decision has an incumbent");
    check_decision(receipt, route)?;
    let reroutes = receipt.reroutes.as_deref().unwrap_or_default();
    for Reroute { step, decision } in reroutes {
        check_decision(receipt, decision).map_err(|detail| format!("at step {step}: {detail}"))?;
    }

    let fabric = receipt.fabric.as_deref().unwrap_or_default();
    match &receipt.steps {
        None => require!(fabric == route.fabric, "it ran on {fabric}, but its route chose {}", route.fabric),
        Some(runs) => {
            check_ran_most_steps(runs, fabric)?;
            match schedule(receipt) {
                [] => check_moves(runs, route, reroutes)?,
                schedule => check_schedule(runs, schedule, &receipt.policy)?,
            }
        }
    }
    let candidates = route.candidates.len();
    let moves = match reroutes.len() {
        0 => String::new(),
        count => format!(", and each later move ({count})"),
    };
    Ok(format!("rule {version} picks {} again from the recorded candidates ({candidates}){moves}", route.fabric))
}

fn schedule(receipt: &Receipt) -> &[String] {
    receipt.fabric_schedule.as_deref().unwrap_or_default()
}

fn check_decision(receipt: &Receipt, decision: &Decision) -> Result<(), String> {
    let is_redo = receipt.cross_check.as_ref().is_some_and(|verdict| !verdict.agreed);
    if let Some(pin) = &decision.context.pin {
        let starts_schedule = schedule(receipt).first().is_some_and(|first| receipt.policy.names(first, pin));
        // A failed generation's receipt has no schedule.
        let is_scheduled = receipt.op == Op::Decode && (starts_schedule || receipt.error.is_some());
        require!(is_redo || is_scheduled, "its route is pinned to {pin}, but the job is not");
    }
    let has_failed = !receipt.failures.is_empty() || is_redo;
    require!(has_failed || !decision.context.after_failure, "it is called a failover, but no fabric failed");
    decision.repeat(&receipt.policy, receipt.routing_rule_version)
}

fn check_ran_most_steps(runs: &[StepRun], fabric: &str) -> Result<(), String> {
    let mut steps = BTreeMap::<&str, u64>::new();
    for run in runs {
        *steps.entry(&run.fabric).or_default() += u64::from(run.count);
    }
    require!(steps.get(fabric) == steps.values().max(), "its fabric is {fabric}, but another ran more steps");
    Ok(())
}

/// Each run is on the fabric that the last decision before it chose.
fn check_moves(runs: &[StepRun], route: &Decision, reroutes: &[Reroute]) -> Result<(), String> {
    let mut chosen = &route.fabric;
    let mut later = reroutes.iter().peekable();
    let mut step = 0;
    for StepRun { fabric, count } in runs {
        while let Some(reroute) = later.next_if(|reroute| u64::from(reroute.step) <= step) {
            chosen = &reroute.decision.fabric;
        }
        require!(fabric == chosen, "step {step} ran on {fabric}, but its route chose {chosen}");
        step += u64::from(*count);
    }
    Ok(())
}

fn check_schedule(runs: &[StepRun], schedule: &[String], policy: &Policy) -> Result<(), String> {
    let mut first_step = 0;
    for StepRun { fabric, count } in runs {
        let end_step = first_step + u64::from(*count);
        // The schedule repeats, so one round of it decides.
        for step in (first_step..end_step).take(schedule.len()) {
            let wanted = &schedule[(step % schedule.len() as u64) as usize];
            require!(policy.names(wanted, fabric), "step {step} ran on {fabric}, but fabric_schedule has {wanted}");
        }
        first_step = end_step;
    }
    Ok(())
}
