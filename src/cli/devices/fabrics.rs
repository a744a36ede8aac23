//! `joulemux fabrics`, `conform` and `calibrate`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use joulemux_engine::{ConformanceReport, FabricKind, FabricReport, Status, check_conformance};
use serde_json::{Value, json};

use crate::cli::backend::Backend;
use crate::cli::settings::Settings;
use crate::cli::{print, report};

pub(super) fn list(settings: Settings) -> Result<()> {
    show(&Backend::reach(&settings.engine)?.all_fabrics()?, settings.json)
}

fn show(fabrics: &[FabricReport], json: bool) -> Result<()> {
    if json { print(json!({"fabrics": fabrics})) } else { print(describe(fabrics)) }
}

/// A table of the fabrics, then the reason and the fix for each fabric or counter that is missing.
pub(crate) fn describe(fabrics: &[FabricReport]) -> String {
    let mut rows = vec![["FABRIC", "STATUS", "METER", "DEVICE"].map(String::from).into()];
    let (mut notes, mut meters) = (Vec::new(), BTreeMap::new());
    let note = |subject: String, reason: &Option<String>, fix: &Option<String>| {
        Some(format!("\n\n{subject}: {}\n  fix: {}", reason.as_ref()?, fix.as_deref().unwrap_or("none")))
    };
    for fabric in fabrics {
        let status = report::text(&json!(fabric.status));
        let meter = fabric.meter.as_ref().map(|meter| meter.source.to_string());
        let device =
            fabric.device.as_ref().zip(fabric.driver.as_ref()).map(|(device, driver)| format!("{device} ({driver})"));
        notes.extend(note(format!("{} is {status}", fabric.id), &fabric.reason, &fabric.fix));
        meters.extend(
            fabric.meter.as_ref().filter(|_| fabric.node.is_none()).map(|meter| (&meter.domain, (meter, fabric))),
        );
        rows.push(vec![fabric.id.clone(), status, meter.unwrap_or("-".into()), device.unwrap_or("-".into())]);
    }
    for (domain, (meter, fabric)) in meters {
        let owner = if domain == "host" { "the host" } else { &fabric.id };
        let state =
            if meter.source.to_string() == "estimate" { "is estimated, not measured" } else { "has a coarse meter" };
        notes.extend(note(format!("The energy of {owner} {state}"), &meter.reason, &meter.fix));
    }
    report::table(&rows) + &notes.concat()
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
        print(json!({"fabrics": reports}))?;
    }
    // A fabric that is not here fails the check only if it was asked for.
    let failed =
        |status| status == Status::Refused || (status == Status::Unavailable && settings.engine.fabric.is_some());
    let failed: Vec<&str> = reports.iter().filter(|report| failed(report.status)).map(|report| &*report.id).collect();
    ensure!(failed.is_empty(), "{} did not pass", failed.join(" and "));
    Ok(())
}

fn describe_conformance(report: &ConformanceReport) -> String {
    let (device, reason) = (report.device.as_deref().unwrap_or(""), report.reason.as_deref().unwrap_or(""));
    let mut text = match report.status {
        Status::Admitted if report.reason.is_some() => {
            format!("{:10} passed   {} cases on {device}; {reason}", report.id, report.cases)
        }
        Status::Admitted => format!("{:10} passed   {} cases on {device}", report.id, report.cases),
        Status::Refused => format!("{:10} FAILED   on {device}: {reason}", report.id),
        _ => format!("{:10} skipped  {reason}", report.id),
    };
    for outcome in &report.differences {
        let weight = if outcome.required { "differs" } else { "differs, but no kernel relies on it" };
        text += &format!("\n  {} {weight}: {}", outcome.name, outcome.difference.as_deref().unwrap_or(""));
    }
    text
}

pub(super) fn readmit(settings: Settings, id: &str) -> Result<()> {
    let backend = Backend::reach(&settings.engine)?;
    match &backend {
        Backend::Local(engine) => engine.readmit(id)?,
        Backend::Service(service) => drop(service.post(&format!("/v1/fabrics/{id}/readmit"), "")?),
    }
    show(&backend.fabrics()?, settings.json)
}

pub(super) fn calibrate(mut settings: Settings) -> Result<()> {
    // Decode steps are calibrated only for an engine that has a model. Which one does not matter.
    settings.engine.models = vec!["synthetic:tiny".into()];
    settings.engine.calibrate_when_idle = true;
    let backend = Backend::reach(&settings.engine)?;
    match &backend {
        Backend::Local(engine) => engine.calibrate(),
        Backend::Service(service) => drop(service.post("/v1/calibrate", "")?),
    }
    eprintln!("calibrating; this takes a minute or two for each fabric with a counter, and waits while jobs run");
    while backend.fabrics()?.iter().any(|fabric| fabric.calibrating) {
        std::thread::sleep(Duration::from_millis(500));
    }
    let faults: Vec<String> = match &backend {
        Backend::Local(engine) => engine.calibration_faults(),
        Backend::Service(service) => serde_json::from_value(
            serde_json::from_str::<Value>(&service.get("/v1/fabrics")?)?["calibration_faults"].take(),
        )?,
    };
    let fabrics = backend.fabrics()?;
    show(&fabrics, settings.json)?;
    let is_usable = |fabric: &FabricReport| fabric.status == Status::Admitted && fabric.kind != FabricKind::Reference;
    ensure!(fabrics.iter().any(is_usable), "there is no admitted fabric to calibrate");
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
