//! Whether the times that an entry bills fit in the time that passed.

use joulemux_protocol::{
    CalibrationEntry, CrossCheckEntry, Energy, EnergyEvidence, FabricIdentity, JobOutcome, MeterEntry, Receipt,
    Timestamp, Timing,
};
use joulemux_scheduler::Basis;

use super::{CheckResult, SECOND_US, find_fabric, window_length_us};
use crate::untrusted::{require, saturating_sum};

/// Times are rounded, and a CPU clock may move in steps of 10 ms.
const CLOCK_SLACK_US: u64 = 20_000;

pub(super) fn check_order(started: Timestamp, finished: Timestamp) -> CheckResult {
    require!(started <= finished, "it ends at {finished}, before its start at {started}");
    Ok(format!("all within {started} to {finished}"))
}

pub(super) fn check_receipt(receipt: &Receipt) -> CheckResult {
    let Receipt { started_at, finished_at, .. } = *receipt;
    let found = check_order(started_at, finished_at)?;
    let Some(energy) = &receipt.energy else { return Ok(found) };
    check_parts(energy, &receipt.fabrics, started_at, finished_at)?;

    let Some(Timing { queue_us, run_us, prefill_us }) = receipt.timing else { return Ok(found) };
    let lasted_us = finished_at.as_us() - started_at.as_us();
    for (name, time_us) in [("run_us", run_us), ("queue_us", queue_us)] {
        require!(time_us <= lasted_us + CLOCK_SLACK_US, "{name} is {time_us}, but the job lasted {lasted_us} µs");
    }
    require!(prefill_us.unwrap_or(0) <= run_us, "prefill_us is more than run_us");
    // A coarse clock can miss a short run, but not a long one.
    let is_free = receipt.status == JobOutcome::Succeeded && energy.parts.iter().all(|part| part.time_ns == 0);
    require!(!is_free || run_us < SECOND_US, "it ran for {run_us} µs, but is billed no time at all");
    Ok(found)
}

pub(super) fn check_cross_check(cross_check: &CrossCheckEntry) -> CheckResult {
    let CrossCheckEntry { header, started_at, energy, fabrics, .. } = cross_check;
    let found = check_order(*started_at, header.finished_at)?;
    check_parts(energy, fabrics, *started_at, header.finished_at)?;
    Ok(found)
}

pub(super) fn check_calibration(calibration: &CalibrationEntry) -> CheckResult {
    let CalibrationEntry { header, fabrics: [fabric], power, trials, .. } = calibration;
    for (index, trial) in trials.iter().enumerate() {
        require!(
            trial.share.window.end_us <= latest_us(header.finished_at),
            "trial {index} ends after the entry was made"
        );
        check_fits(trial.time_ns, power.basis, fabric, window_length_us(&trial.share))?;
    }
    Ok(format!("each trial fits its window, and ended by {}", header.finished_at))
}

pub(super) fn check_meter(meter: &MeterEntry) -> CheckResult {
    let MeterEntry { header, statement, .. } = meter;
    require!(
        saturating_sum([statement.since_us, statement.covered_us, statement.uncovered_us]) == statement.at_us,
        "covered_us and uncovered_us do not add up to the time from since_us to at_us"
    );
    require!(statement.at_us <= latest_us(header.finished_at), "its reading is later than the entry itself");
    check_order(Timestamp::from_us(statement.since_us), Timestamp::from_us(statement.at_us))
}

/// `started` is known to be no later than `finished`.
fn check_parts(
    energy: &Energy,
    fabrics: &[FabricIdentity],
    started: Timestamp,
    finished: Timestamp,
) -> Result<(), String> {
    for part in &energy.parts {
        let fabric = find_fabric(fabrics, &part.fabric)?;
        check_fits(part.time_ns, part.basis(), fabric, finished.as_us() - started.as_us())?;
        if let EnergyEvidence::Counter { share, repeats, domain, basis, .. } = &part.evidence {
            require!(
                (started.as_us()..=latest_us(finished)).contains(&share.window.end_us),
                "its window on {domain} ends at {}, but it ran from {started} to {finished}",
                Timestamp::from_us(share.window.end_us)
            );
            // One run's time was rounded up.
            let all_runs_ns = part.time_ns.saturating_sub(1).saturating_mul(*repeats);
            check_fits(all_runs_ns, *basis, fabric, window_length_us(share))?;
        }
    }
    Ok(())
}

/// The time on a clock of this basis must fit in the time that passed.
fn check_fits(time_ns: u64, basis: Basis, fabric: &FabricIdentity, passed_us: u64) -> Result<(), String> {
    let (parallelism, clock) = match basis {
        Basis::CpuTime => (fabric.host_cores, "CPU time"),
        Basis::BusyTime => (1, "busy time"),
    };
    let time_us = time_ns / 1000;
    let max_us = passed_us.saturating_add(CLOCK_SLACK_US).saturating_mul(parallelism);
    require!(time_us <= max_us, "{} is billed {time_us} µs of {clock}, but had at most {max_us}", fabric.id);
    Ok(())
}

/// The latest time that a reading in an entry made at `finished` can have.
fn latest_us(finished: Timestamp) -> u64 {
    finished.as_us().saturating_add(CLOCK_SLACK_US)
}
