//! Whether each figure of energy follows from its evidence.

use joulemux_meter::{MeterSource, Share};
use joulemux_protocol::{
    CalibrationEntry, CalibrationTrial, Energy, EnergyEvidence, EnergyPart, FabricIdentity, counter_charge,
    counter_method,
};
use joulemux_scheduler::{Basis, Charge, Method};
use joulemux_util::scale;

use super::{CheckResult, SECOND_US, find_fabric, window_length_us};
use crate::untrusted::{require, saturating_sum};

/// A graphics card's counter moves every 100 ms, and a window holds 20 ticks.
const MIN_CARD_WINDOW_US: u64 = 2 * SECOND_US;

pub(super) fn check_parts(energy: &Energy, fabrics: &[FabricIdentity]) -> CheckResult {
    for (index, part) in energy.parts.iter().enumerate() {
        check_part(part).map_err(|detail| format!("part {index}: {detail}"))?;
    }
    check_sum(energy)?;
    let mut sources = Vec::new();
    for part in &energy.parts {
        if let EnergyEvidence::Counter { share, domain, .. } = &part.evidence {
            check_counter(share, domain, find_fabric(fabrics, &part.fabric)?)?;
        }
        let source = match part.method() {
            Method::Calibrated => "a cited calibration",
            Method::Estimated => "rated watts",
            _ => "counter readings",
        };
        if !sources.contains(&source) {
            sources.push(source);
        }
    }
    Ok(format!("follows from {}", sources.join(" and ")))
}

fn check_part(part: &EnergyPart) -> Result<(), String> {
    match &part.evidence {
        EnergyEvidence::Counter { method, idle_mw, repeats, share, .. } => {
            share.check()?;
            require!(*method == counter_method(share), "its method is not its share's");
            require!(*idle_mw == share.window.idle_mw, "its idle_mw is not its window's");
            require!(*repeats > 0, "repeats is 0");
            check_charge(part.charge, counter_charge(share, *repeats), "its readings")
        }
        EnergyEvidence::Power(power) => {
            let has_citation = power.calibration.is_some();
            match power.method {
                Method::Calibrated => require!(has_citation, "it is called calibrated, but cites no entry"),
                Method::Estimated => require!(!has_citation, "it is called estimated, but cites an entry"),
                _ => return Err("it is called a counter's reading, but has no readings".into()),
            }
            require!(power.uncertainty_percent > 0, "uncertainty_percent is 0, which no power allows");
            check_charge(part.charge, power.charge(part.time_ns), "its time and power")
        }
    }
}

fn check_sum(energy: &Energy) -> Result<(), String> {
    let Energy { method, above_idle_uj, total_uj, uncertainty_uj, ref parts } = *energy;
    let weakest = parts.iter().map(EnergyPart::method).max().ok_or("it has no part")?;
    require!(method == weakest, "its method is not that of its weakest part");
    let sum = parts.iter().map(|part| part.charge).sum();
    check_charge(Charge { above_idle_uj, total_uj, uncertainty_uj }, sum, "its parts")
}

fn check_charge(stated: Charge, computed: Charge, evidence: &str) -> Result<(), String> {
    for (name, stated_uj, computed_uj) in [
        ("above_idle_uj", stated.above_idle_uj, computed.above_idle_uj),
        ("total_uj", stated.total_uj, computed.total_uj),
        ("uncertainty_uj", stated.uncertainty_uj, computed.uncertainty_uj),
    ] {
        require!(stated_uj == computed_uj, "{name} is {stated_uj}, but {evidence} give {computed_uj}");
    }
    Ok(())
}

/// `Share::check` has the rule for every counter, and this the rule for the device's own.
fn check_counter(share: &Share, domain: &str, fabric: &FabricIdentity) -> Result<(), String> {
    let FabricIdentity { meter, id, .. } = fabric;
    if meter.domain != domain || meter.source == MeterSource::Rapl {
        return Ok(());
    }
    require!(meter.source != MeterSource::Estimate, "it has readings of {domain}, but says that {id} has no counter");
    let length_us = window_length_us(share);
    require!(
        length_us >= MIN_CARD_WINDOW_US,
        "the window on {domain} is {length_us} µs long, and 20 ticks of that counter take {MIN_CARD_WINDOW_US}"
    );
    Ok(())
}

pub(super) fn check_calibration(calibration: &CalibrationEntry) -> CheckResult {
    let CalibrationEntry { fabrics: [fabric], power, trials, .. } = calibration;
    let domain = &power.domain;
    require!(power.method == Method::Calibrated, "its power is not labelled calibrated");
    require!(*domain == fabric.meter.domain, "its power is for {domain}, which is not its fabric's domain");
    require!(!trials.is_empty(), "it has no trial");
    for (index, trial) in trials.iter().enumerate() {
        check_trial(trial, power.basis, fabric).map_err(|detail| format!("trial {index}: {detail}"))?;
    }

    let above_idle_uj = saturating_sum(trials.iter().map(|trial| trial.above_idle_uj));
    let time_ns = saturating_sum(trials.iter().map(|trial| trial.time_ns));
    let active_mw = scale(above_idle_uj, 1_000_000, time_ns).max(1);
    require!(power.active_mw == active_mw, "active_mw is {}, but its trials give {active_mw}", power.active_mw);

    let domain_idle_mw = trials.iter().map(|trial| trial.share.window.idle_mw).max().unwrap_or(0);
    let idle_mw = match power.basis {
        Basis::CpuTime => domain_idle_mw / fabric.host_cores.max(1),
        Basis::BusyTime => domain_idle_mw,
    };
    require!(power.idle_mw <= idle_mw, "idle_mw is {}, but its trials give at most {idle_mw}", power.idle_mw);
    Ok(format!("its power follows from the counter readings of its trials ({})", trials.len()))
}

fn check_trial(trial: &CalibrationTrial, basis: Basis, fabric: &FabricIdentity) -> Result<(), String> {
    trial.share.check()?;
    check_counter(&trial.share, &fabric.meter.domain, fabric)?;
    let own_uj = trial.above_idle_uj;
    let seen_uj = trial.share.above_idle_uj;
    // Only on the host's counter does a GPU's trial hold energy that is not the GPU's.
    let is_shared = basis == Basis::BusyTime && fabric.meter.source == MeterSource::Rapl;
    require!(
        own_uj == seen_uj || (is_shared && own_uj < seen_uj),
        "above_idle_uj is {own_uj}, but its readings give {seen_uj}"
    );
    Ok(())
}
