//! Whether an entry has all that its other checks need. Leaving a field out must not be a way around one.

use joulemux_protocol::{AttemptEnding, JobOutcome, Op, Receipt, SettlementEntry, TensorRef};

use super::{CheckResult, find_fabric};
use crate::untrusted::require;

pub(super) fn check_receipt(receipt: &Receipt, subject_sha256: [u8; 32]) -> CheckResult {
    let Receipt { status, op, fabric, route, energy, timing, output, steps, .. } = receipt;
    let has_succeeded = *status == JobOutcome::Succeeded;
    let has_result = has_succeeded || receipt.error.is_none();
    let present = [fabric.is_some(), route.is_some(), energy.is_some(), timing.is_some()];
    require!(
        present == [true; 4] || (!has_result && present == [false; 4]),
        "a job that ran has a fabric, a route, energy and timing, but this one lacks some"
    );
    if has_result {
        require!(output.is_some() != steps.is_some(), "a job with a result has either an output tensor or steps");
        require!(steps.is_some() == (*op == Op::Decode), "a decode has steps, and no other job does");
    }
    if has_succeeded {
        require!(receipt.error.is_none(), "it succeeded, but has an error");
        let has_step = steps.as_ref().is_none_or(|runs| runs.iter().any(|run| run.count > 0));
        require!(has_step, "it succeeded without a step");
    }
    if let Some(output) = output {
        let subject = TensorRef(subject_sha256);
        require!(output.digest == subject, "its output is {}, but its subject is {subject}", output.digest);
    }
    if has_succeeded
        && let Some(fabric) = fabric
        && let Some(energy) = energy
    {
        let domain = &find_fabric(&receipt.fabrics, fabric)?.meter.domain;
        let is_billed = energy.parts.iter().any(|part| part.fabric == *fabric && part.domain() == domain);
        require!(is_billed, "it ran on {fabric}, but no part of its energy is that fabric's on {domain}");
    }
    let when = if energy.is_none() { " before it used any energy" } else { "" };
    Ok(format!("a {op} job, {status}{when}"))
}

pub(super) fn check_settlement(settlement: &SettlementEntry) -> CheckResult {
    let count = settlement.attempts.len();
    let chosen: Vec<_> = settlement.attempts.iter().filter(|attempt| attempt.ending == AttemptEnding::Chosen).collect();
    match chosen[..] {
        [] => Ok(format!("no attempt gave a result, out of {count}")),
        [only] => Ok(format!("attempt {} on {} gave the result, out of {count}", only.attempt, only.node)),
        _ => Err("it gives a job more than one result".into()),
    }
}
