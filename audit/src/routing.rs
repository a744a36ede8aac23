//! Whether a job's decisions follow from their records, and the job went where they sent it.

use std::collections::BTreeMap;

use joulemux_scheduler::{Decision, Policy, RULE_VERSION};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::claim::{Receipt, Run, parse};
use super::content::Outcome;
use super::require;

#[derive(Deserialize)]
struct Reroute {
    step: u64,
    #[serde(flatten)]
    decision: Decision,
}

pub(super) fn check(receipt: &Receipt, route: &RawValue) -> Outcome {
    let version = receipt.routing_rule_version;
    require!(
        version <= RULE_VERSION,
        "it was routed by rule {version}, and this version of joulemux knows none after rule {RULE_VERSION}; \
         upgrade joulemux to check it"
    );
    let first: Decision = parse(route.get())?;
    require!(first.situation.incumbent.is_none(), "its first decision has an incumbent");
    repeat(receipt, &first)?;
    let mut reroutes = Vec::new();
    for reroute in &receipt.reroutes {
        let Reroute { step, decision } = parse(reroute.get())?;
        repeat(receipt, &decision).map_err(|detail| format!("at step {step}: {detail}"))?;
        reroutes.push((step, decision.fabric));
    }

    // After a failure, `route` is the decision that led to the result.
    let fabric = receipt.fabric.as_deref().unwrap_or_default();
    match &receipt.steps {
        None => require!(fabric == first.fabric, "it ran on {fabric}, but its route chose {}", first.fabric),
        Some(runs) => {
            check_busiest(runs, fabric)?;
            match &receipt.fabric_schedule[..] {
                [] => check_moves(runs, &first.fabric, &reroutes)?,
                schedule => check_schedule(runs, schedule, &receipt.policy)?,
            }
        }
    }
    let (count, moves) = (first.candidates.len(), reroutes.len());
    let moves = if moves > 0 { format!(", and each later move ({moves})") } else { String::new() };
    Ok(format!("rule {version} picks {} again from the recorded candidates ({count}){moves}", first.fabric))
}

fn repeat(receipt: &Receipt, decision: &Decision) -> Result<(), String> {
    let is_redo = receipt.cross_check.as_ref().is_some_and(|check| !check.agreed);
    if let Some(pin) = &decision.situation.pin {
        // A failed generation's receipt has no schedule.
        let is_scheduled = receipt.op == "decode"
            && (receipt.error.is_some()
                || receipt.fabric_schedule.first().is_some_and(|first| receipt.policy.names(first, pin)));
        require!(is_redo || is_scheduled, "its route is pinned to {pin}, but the job is not");
    }
    let has_failed = !receipt.failures.is_empty() || is_redo;
    require!(has_failed || !decision.situation.after_failure, "it is called a failover, but no fabric failed");
    decision.repeat(&receipt.policy, receipt.routing_rule_version)
}

fn check_busiest(runs: &[Run], fabric: &str) -> Result<(), String> {
    let mut steps = BTreeMap::<&str, u64>::new();
    runs.iter().for_each(|run| *steps.entry(&run.fabric).or_default() += u64::from(run.count));
    require!(steps.get(fabric) == steps.values().max(), "its fabric is {fabric}, but another ran more steps");
    Ok(())
}

/// Each run of steps, with the number of its first step.
fn numbered(runs: &[Run]) -> impl Iterator<Item = (u64, &Run)> {
    runs.iter().scan(0, |next, run| Some((std::mem::replace(next, *next + u64::from(run.count)), run)))
}

/// Each run is on the fabric that the last decision before it chose.
fn check_moves(runs: &[Run], first: &str, reroutes: &[(u64, String)]) -> Result<(), String> {
    let (mut chosen, mut later) = (first, reroutes.iter().peekable());
    for (step, Run { fabric, .. }) in numbered(runs) {
        while let Some((_, next)) = later.next_if(|(at, _)| *at <= step) {
            chosen = next;
        }
        require!(fabric == chosen, "step {step} ran on {fabric}, but its route chose {chosen}");
    }
    Ok(())
}

fn check_schedule(runs: &[Run], schedule: &[String], policy: &Policy) -> Result<(), String> {
    for (first, Run { fabric, count }) in numbered(runs) {
        // The schedule repeats, so one round of it decides.
        for step in (first..first + u64::from(*count)).take(schedule.len()) {
            let wanted = &schedule[(step % schedule.len() as u64) as usize];
            require!(policy.names(wanted, fabric), "step {step} ran on {fabric}, but fabric_schedule has {wanted}");
        }
    }
    Ok(())
}
