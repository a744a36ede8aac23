//! The checks that need only the entry itself.

use joulemux_meter::{MeterSource, Share};
use joulemux_scheduler::{Basis, Method};
use serde::Serialize;

use super::claim::{Calibration, Claim, Device, Meter, Receipt, Settlement};
use super::{SECOND_US, moment, power, printable, require, routing, scale, sum};
use crate::Energy;
use crate::energy::Evidence;

/// Times are rounded, and a CPU clock may move in steps of 10 ms.
const CLOCK_SLACK_US: u64 = 20_000;
/// A graphics card's counter moves every 100 ms, and a window holds 20 ticks.
const SHORTEST_CARD_WINDOW_US: u64 = 2 * SECOND_US;

/// A check that an entry passed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Check {
    /// Such as `energy`.
    pub name: &'static str,
    /// What was found.
    pub detail: String,
}

/// The first check that an entry did not pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the {name} check failed: {detail}")]
pub struct FailedCheck {
    /// Such as `energy`.
    pub name: &'static str,
    /// What is wrong.
    pub detail: String,
}

impl FailedCheck {
    pub(crate) fn new(name: &'static str, detail: &str) -> Self {
        Self { name, detail: printable(detail) }
    }
}

/// What a check found, or what is wrong.
pub(super) type Outcome = Result<String, String>;

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn add(&mut self, name: &'static str, outcome: Outcome) -> Result<(), FailedCheck> {
        let detail = outcome.map_err(|detail| FailedCheck::new(name, &detail))?;
        self.0.push(Check { name, detail: printable(&detail) });
        Ok(())
    }

    fn add_energy(&mut self, energy: &Energy, devices: &[Device]) -> Result<(), FailedCheck> {
        self.add("energy", check_energy(energy, devices))?;
        self.add("watts", power::check_parts(energy, devices))
    }
}

impl Claim {
    pub(crate) fn check(&self, subject_sha256: &[u8; 32]) -> Result<Vec<Check>, FailedCheck> {
        let mut checks = Checks::default();
        match self {
            Self::Receipt(receipt) => {
                checks.add("content", check_completeness(receipt, subject_sha256))?;
                if let Some(energy) = &receipt.energy {
                    checks.add_energy(energy, &receipt.fabrics)?;
                }
                checks.add("times", check_job_times(receipt))?;
                if let Some(route) = &receipt.route {
                    checks.add("route", routing::check(receipt, route))?;
                }
            }
            Self::CrossCheck(entry) => {
                checks.add_energy(&entry.energy, &entry.fabrics)?;
                let times = check_span(entry.started_us, entry.finished_us, Some(&entry.energy), &entry.fabrics);
                checks.add("times", times)?;
            }
            Self::Calibration(entry) => {
                checks.add("energy", check_trials(entry))?;
                checks.add("watts", power::check_calibration(entry))?;
                checks.add("times", check_trial_times(entry))?;
            }
            Self::Meter(entry) => {
                checks
                    .add("watts", power::check_meter(entry, entry.statement.energy_uj, entry.statement.covered_us))?;
                checks.add("times", check_meter_times(entry))?;
            }
            Self::Quarantine(entry) => checks.add("times", check_span(entry.since_us, entry.finished_us, None, &[]))?,
            Self::Settlement(entry) => checks.add("content", check_settlement(entry))?,
            Self::Admission(_) | Self::KeyRotation => {}
        }
        Ok(checks.0)
    }
}

/// Leaving a field out must not be a way around its check.
fn check_completeness(receipt: &Receipt, subject_sha256: &[u8; 32]) -> Outcome {
    let Receipt { status, op, fabric, energy, .. } = receipt;
    let present = [fabric.is_some(), receipt.route.is_some(), energy.is_some(), receipt.timing.is_some()];
    let has_result = status == "succeeded" || receipt.error.is_none();
    require!(
        present == [true; 4] || (!has_result && present == [false; 4]),
        "a job that ran has a fabric, a route, energy and timing, but this one lacks some"
    );
    require!(
        !has_result || receipt.output.is_some() != receipt.steps.is_some(),
        "a job with a result has either an output tensor or steps"
    );
    require!(!has_result || receipt.steps.is_some() == (op == "decode"), "a decode has steps, and no other job does");
    if status == "succeeded" {
        require!(receipt.error.is_none(), "it succeeded, but has an error");
        let has_step = receipt.steps.as_ref().is_none_or(|runs| runs.iter().any(|run| run.count > 0));
        require!(has_step, "it succeeded without a step");
    }
    if let Some(output) = &receipt.output {
        let subject = format!("sha256:{}", hex::encode(subject_sha256));
        require!(output.digest == subject, "its output is {}, but its subject is {subject}", output.digest);
    }
    if let ("succeeded", Some(fabric), Some(energy)) = (&**status, fabric, energy) {
        let domain = &device(&receipt.fabrics, fabric)?.meter.domain;
        let is_billed = energy.parts.iter().any(|part| part.fabric == *fabric && part.domain() == domain);
        require!(is_billed, "it ran on {fabric}, but no part of its energy is that fabric's on {domain}");
    }
    Ok(format!("a {op} job, {status}{}", if energy.is_none() { " before it used any energy" } else { "" }))
}

fn check_settlement(Settlement { attempts, .. }: &Settlement) -> Outcome {
    let mut chosen = attempts.iter().filter(|made| made.ending == "chosen");
    let (winner, count) = (chosen.next(), attempts.len());
    require!(chosen.next().is_none(), "it gives a job more than one result");
    Ok(match winner {
        Some(won) => format!("attempt {} on {} gave the result, out of {count}", won.attempt, won.node),
        None => format!("no attempt gave a result, out of {count}"),
    })
}

pub(super) fn device<'a>(devices: &'a [Device], id: &str) -> Result<&'a Device, String> {
    devices.iter().find(|device| device.id == id).ok_or_else(|| format!("{id} is not among its fabrics"))
}

fn check_energy(energy: &Energy, devices: &[Device]) -> Outcome {
    energy.check()?;
    let mut bases = Vec::new();
    for part in &energy.parts {
        if let Evidence::Counter { share, domain, .. } = &part.evidence {
            check_counter(share, domain, device(devices, &part.fabric)?)?;
        }
        let basis = match part.method() {
            Method::Calibrated => "a cited calibration",
            Method::Estimated => "rated watts",
            _ => "counter readings",
        };
        if !bases.contains(&basis) {
            bases.push(basis);
        }
    }
    Ok(format!("follows from {}", bases.join(" and ")))
}

/// `Share::check` has the rule for every counter, and this the rule for the device's own.
fn check_counter(share: &Share, domain: &str, Device { meter, id, .. }: &Device) -> Result<(), String> {
    if meter.domain != domain || meter.source == MeterSource::Rapl {
        return Ok(());
    }
    require!(meter.source != MeterSource::Estimate, "it has readings of {domain}, but says that {id} has no counter");
    let length_us = length_us(share);
    require!(
        length_us >= SHORTEST_CARD_WINDOW_US,
        "the window on {domain} is {length_us} µs long, and 20 ticks of that counter take {SHORTEST_CARD_WINDOW_US}"
    );
    Ok(())
}

pub(super) fn length_us(share: &Share) -> u64 {
    share.window.end_us.saturating_sub(share.window.start_us)
}

/// The time on a clock of this basis must fit in the time that passed.
fn check_fits(time_ns: u64, basis: Basis, device: &Device, passed_us: u64) -> Result<(), String> {
    let (lanes, what) = match basis {
        Basis::CpuTime => (device.host_cores, "CPU time"),
        Basis::BusyTime => (1, "busy time"),
    };
    let (time_us, id) = (time_ns / 1000, &device.id);
    let most_us = passed_us.saturating_add(CLOCK_SLACK_US).saturating_mul(lanes);
    require!(time_us <= most_us, "{id} is billed {time_us} µs of {what}, but had at most {most_us}");
    Ok(())
}

fn check_span(started_us: u64, finished_us: u64, energy: Option<&Energy>, devices: &[Device]) -> Outcome {
    let (started, finished) = (moment(started_us), moment(finished_us));
    require!(started_us <= finished_us, "it ends at {finished}, before its start at {started}");
    for part in energy.iter().flat_map(|energy| &energy.parts) {
        let (device, basis) = (device(devices, &part.fabric)?, part.basis());
        check_fits(part.time_ns, basis, device, finished_us - started_us)?;
        if let Evidence::Counter { share, repeats, .. } = &part.evidence {
            let (end_us, domain) = (share.window.end_us, part.domain());
            require!(
                (started_us..=finished_us.saturating_add(CLOCK_SLACK_US)).contains(&end_us),
                "its window on {domain} ends at {}, but it ran from {started} to {finished}",
                moment(end_us)
            );
            // One run's time was rounded up.
            check_fits(part.time_ns.saturating_sub(1).saturating_mul(*repeats), basis, device, length_us(share))?;
        }
    }
    Ok(format!("all within {started} to {finished}"))
}

fn check_job_times(receipt: &Receipt) -> Outcome {
    let found = check_span(receipt.started_us, receipt.finished_us, receipt.energy.as_ref(), &receipt.fabrics)?;
    let (Some(timing), Some(energy)) = (&receipt.timing, &receipt.energy) else { return Ok(found) };
    let (lasted_us, run_us) = (receipt.finished_us - receipt.started_us, timing.run_us);
    for (name, time_us) in [("run_us", run_us), ("queue_us", timing.queue_us)] {
        require!(time_us <= lasted_us + CLOCK_SLACK_US, "{name} is {time_us}, but the job lasted {lasted_us} µs");
    }
    require!(timing.prefill_us <= Some(run_us), "prefill_us is more than run_us");
    // A coarse clock can miss a short run, but not a long one.
    let is_free = receipt.status == "succeeded" && energy.parts.iter().all(|part| part.time_ns == 0);
    require!(!is_free || run_us < SECOND_US, "it ran for {run_us} µs, but is billed no time at all");
    Ok(found)
}

fn check_trials(Calibration { fabrics: (device,), draw, trials, .. }: &Calibration) -> Outcome {
    require!(draw.method == Method::Calibrated, "its power is not labelled calibrated");
    require!(draw.domain == device.meter.domain, "its power is for {}, which is not its fabric's domain", draw.domain);
    require!(!trials.is_empty(), "it has no trial");
    for (index, trial) in trials.iter().enumerate() {
        let in_trial = |detail| format!("trial {index}: {detail}");
        trial.share.check().and_then(|()| check_counter(&trial.share, &draw.domain, device)).map_err(in_trial)?;
        // Only on the host's counter does a GPU's trial hold energy that is not the GPU's.
        let (own_uj, seen_uj) = (trial.above_idle_uj, trial.share.above_idle_uj);
        let is_shared = draw.basis == Basis::BusyTime && device.meter.source == MeterSource::Rapl;
        require!(
            own_uj == seen_uj || (is_shared && own_uj < seen_uj),
            "trial {index}: above_idle_uj is {own_uj}, but its readings give {seen_uj}"
        );
    }
    let above_idle_uj = sum(trials.iter().map(|trial| trial.above_idle_uj));
    let active_mw = scale(above_idle_uj, 1_000_000, sum(trials.iter().map(|trial| trial.time_ns))).max(1);
    require!(draw.active_mw == active_mw, "active_mw is {}, but its trials give {active_mw}", draw.active_mw);
    let seen_idle_mw = trials.iter().map(|trial| trial.share.window.idle_mw).max().unwrap_or(0);
    let idle_mw = seen_idle_mw / if draw.basis == Basis::CpuTime { device.host_cores.max(1) } else { 1 };
    require!(draw.idle_mw <= idle_mw, "idle_mw is {}, but its trials give at most {idle_mw}", draw.idle_mw);
    Ok(format!("its power follows from the counter readings of its trials ({})", trials.len()))
}

fn check_trial_times(Calibration { fabrics: (device,), draw, trials, finished_us, .. }: &Calibration) -> Outcome {
    for (index, trial) in trials.iter().enumerate() {
        let has_ended = trial.share.window.end_us <= finished_us.saturating_add(CLOCK_SLACK_US);
        require!(has_ended, "trial {index} ends after the entry was made");
        check_fits(trial.time_ns, draw.basis, device, length_us(&trial.share))?;
    }
    Ok(format!("each trial fits its window, and ended by {}", moment(*finished_us)))
}

fn check_meter_times(Meter { statement, finished_us, .. }: &Meter) -> Outcome {
    let (since_us, at_us) = (statement.since_us, statement.at_us);
    require!(
        sum([since_us, statement.covered_us, statement.uncovered_us]) == at_us,
        "covered_us and uncovered_us do not add up to the time from since_us to at_us"
    );
    require!(at_us <= finished_us.saturating_add(CLOCK_SLACK_US), "its reading is later than the entry itself");
    check_span(since_us, at_us, None, &[])
}
