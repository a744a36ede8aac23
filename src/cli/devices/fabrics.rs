//! `joulemux fabrics`, `conform` and `calibrate`.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use joulemux_engine::{ConformanceReport, check_conformance};
use joulemux_protocol::{FabricKind, FabricReport, FabricStatus, MeterSource};
use serde::Serialize;

use crate::cli::backend::Backend;
use crate::cli::io::{print, print_json};
use crate::cli::report;
use crate::cli::settings::Settings;

const CALIBRATION_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// What `--json` prints.
#[derive(Serialize)]
struct FabricsJson<'a, T> {
    fabrics: &'a [T],
}

pub(super) fn list(settings: &Settings) -> Result<()> {
    show(settings, &Backend::reach(&settings.engine)?.all_fabrics()?)
}

fn show(settings: &Settings, fabrics: &[FabricReport]) -> Result<()> {
    if settings.json { print_json(&FabricsJson { fabrics }) } else { print(describe(fabrics)) }
}

/// A table of the fabrics, then the reason and the fix for each fabric or counter that is missing.
pub(in crate::cli) fn describe(fabrics: &[FabricReport]) -> String {
    let mut rows = vec![["FABRIC", "STATUS", "METER", "DEVICE"].map(String::from).into()];
    let mut notes = String::new();
    let mut own_meters = BTreeMap::new();
    for fabric in fabrics {
        let status = report::name(fabric.status);
        if let Some(reason) = &fabric.reason {
            notes += &note(&format!("{} is {status}", fabric.id), reason, fabric.fix.as_deref());
        }
        if let (Some(meter), None) = (&fabric.meter, &fabric.node) {
            own_meters.insert(&meter.domain, (meter, &fabric.id));
        }
        let meter = fabric.meter.as_ref().map_or("-".into(), |meter| meter.source.to_string());
        let device = match (&fabric.device, &fabric.driver) {
            (Some(device), Some(driver)) => format!("{device} ({driver})"),
            _ => "-".into(),
        };
        rows.push(vec![fabric.id.clone(), status, meter, device]);
    }
    for (meter, fabric_id) in own_meters.into_values() {
        let Some(reason) = &meter.reason else { continue };
        let owner = if meter.domain == "host" { "the host" } else { fabric_id };
        let is_estimated = meter.source == MeterSource::Estimate;
        let state = if is_estimated { "is estimated, not measured" } else { "has a coarse meter" };
        notes += &note(&format!("The energy of {owner} {state}"), reason, meter.fix.as_deref());
    }
    report::table(&rows) + &notes
}

fn note(subject: &str, reason: &str, fix: Option<&str>) -> String {
    format!("\n\n{subject}: {reason}\n  fix: {}", fix.unwrap_or("none"))
}

pub(super) fn conform(settings: &Settings) -> Result<()> {
    let mut reports = Vec::new();
    for report in check_conformance(&settings.engine) {
        if !settings.json {
            print(describe_conformance(&report))?;
        }
        reports.push(report);
    }
    if settings.json {
        print_json(&FabricsJson { fabrics: &reports })?;
    }
    let has_failed = |report: &&ConformanceReport| match report.status {
        FabricStatus::Refused => true,
        // A fabric that is not here fails the check only if it was asked for.
        FabricStatus::Unavailable => settings.engine.fabric.is_some(),
        _ => false,
    };
    let failed: Vec<&str> = reports.iter().filter(has_failed).map(|report| &*report.id).collect();
    ensure!(failed.is_empty(), "{} did not pass", failed.join(" and "));
    Ok(())
}

fn describe_conformance(report: &ConformanceReport) -> String {
    let ConformanceReport { id, cases, .. } = report;
    let device = report.device.as_deref().unwrap_or("");
    let reason = report.reason.as_deref().unwrap_or("");
    let mut text = match report.status {
        FabricStatus::Admitted if report.reason.is_none() => format!("{id:10} passed   {cases} cases on {device}"),
        FabricStatus::Admitted => format!("{id:10} passed   {cases} cases on {device}; {reason}"),
        FabricStatus::Refused => format!("{id:10} FAILED   on {device}: {reason}"),
        _ => format!("{id:10} skipped  {reason}"),
    };
    for outcome in &report.differences {
        let verdict = if outcome.required { "differs" } else { "differs, but no kernel relies on it" };
        text += &format!("\n  {} {verdict}: {}", outcome.name, outcome.difference.as_deref().unwrap_or(""));
    }
    text
}

pub(super) fn readmit(settings: &Settings, id: &str) -> Result<()> {
    let backend = Backend::reach(&settings.engine)?;
    backend.readmit(id)?;
    show(settings, &backend.fabrics()?)
}

pub(super) fn calibrate(mut settings: Settings) -> Result<()> {
    // Decode steps are calibrated only for an engine that has a model. Which one does not matter.
    settings.engine.models = vec!["synthetic:tiny".into()];
    settings.engine.calibrate_when_idle = true;
    let backend = Backend::reach(&settings.engine)?;
    backend.start_calibration()?;
    eprintln!("calibrating; this takes a minute or two for each fabric with a counter, and waits while jobs run");
    while backend.fabrics()?.iter().any(|fabric| fabric.calibrating) {
        thread::sleep(CALIBRATION_POLL_INTERVAL);
    }
    let faults = backend.fabric_list()?.calibration_faults;
    let fabrics = backend.fabrics()?;
    show(&settings, &fabrics)?;
    let is_usable =
        |fabric: &FabricReport| fabric.status == FabricStatus::Admitted && fabric.kind != FabricKind::Reference;
    ensure!(fabrics.iter().any(is_usable), "there is no admitted fabric to calibrate");
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
