//! The findings as a table, in words, and as CSV.

use anyhow::Result;
use joulemux_protocol::{FabricReport, FabricStatus, Method};
use serde::Serialize;

use super::findings::{BenchRow, Crossover, Findings, Skipped};
use crate::cli::report::{self, csv_text, joules, name};

pub(super) const HEADER: [&str; 11] = [
    "OPERATION",
    "SIZE",
    "FABRIC",
    "TIME",
    "RANGE",
    "THROUGHPUT",
    "ENERGY",
    "TRIALS",
    "METHOD",
    "PER TOKEN",
    "DIGESTS",
];

fn seconds(time_ns: u64) -> String {
    report::seconds(time_ns.div_ceil(1000))
}

/// A row's cells under [`HEADER`].
pub(super) fn cells(row: &BenchRow) -> Vec<String> {
    let result = &row.result;
    let energy = &result.energy;
    let percent = |part_uj: u64| (100.0 * part_uj as f64 / row.energy_uj()).ceil();
    let spread_uj = energy.trials_uj.iter().map(|trial_uj| trial_uj.abs_diff(energy.above_idle_uj)).max();
    let on_device = result.device_ns.map_or(String::new(), |ns| format!(" ({} resident)", seconds(ns)));
    let mut method = name(energy.method);
    if energy.device_method != energy.method {
        method += &format!(" (device {})", name(energy.device_method));
    }
    vec![
        row.operation.into(),
        report::printable(&row.size),
        format!("{}{}", result.fabric, if row.cheapest && row.digests_agree.is_some() { " *" } else { "" }),
        seconds(result.median_ns) + &on_device,
        format!("{} to {}", seconds(result.min_ns), seconds(result.max_ns)),
        format!("{:.*} {}", if row.throughput < 0.1 { 4 } else { 2 }, row.throughput, row.throughput_unit),
        format!("{} ±{}%", joules(energy.above_idle_uj), percent(energy.uncertainty_uj)),
        match (energy.trials_uj.len(), spread_uj) {
            (count @ 2.., Some(spread_uj)) => format!("{count} within {}%", percent(spread_uj)),
            (count, _) => count.to_string(),
        },
        method,
        row.energy_per_token_uj.map_or("-".into(), joules),
        row.digests_agree.map_or("alone", |agree| if agree { "agree" } else { "DIFFER" }).into(),
    ]
}

fn describe(
    Crossover { operation, from, to, between: [smaller, larger], about, unit, is_certain }: &Crossover,
) -> String {
    let about = about.map_or(String::new(), |scale| format!(", at about {scale:.0} {unit}"));
    let doubt = if *is_certain { "" } else { " The figures are too unsure to prove it." };
    format!("{operation}: the cheapest changes from {from} to {to} between {smaller} and {larger}{about}.{doubt}")
}

/// What a reader should know beside the table.
pub(super) fn notes(findings: &Findings) -> Vec<String> {
    let is_compared = findings.results.iter().any(|row| row.digests_agree.is_some());
    let mut notes = vec![format!(
        "Energy is one run's, above idle, for host and device together.{}",
        if is_compared { " * marks the cheapest fabric." } else { "" }
    )];
    notes.extend(findings.crossovers.iter().map(describe));
    let has_sizes =
        findings.results.windows(2).any(|pair| pair[0].operation == pair[1].operation && pair[0].size != pair[1].size);
    if is_compared && has_sizes && findings.crossovers.is_empty() {
        notes.push("The cheapest fabric does not change with size.".into());
    }
    if findings.results.iter().any(|row| row.result.energy.method == Method::Estimated) {
        notes.push("An estimate is time at rated watts, and cannot prove a saving.".into());
    }
    notes.extend(findings.fabrics.iter().filter_map(describe_missing));
    for Skipped { fabric, operation, size, reason, .. } in &findings.skipped {
        notes.push(format!("{fabric} skipped {operation} {size}: {reason}."));
    }
    for BenchRow { operation, size, result, .. } in &findings.results {
        for warning in &result.warnings {
            notes.push(format!("{}, {operation} {size}: {warning}.", result.fabric));
        }
    }
    notes
}

/// Why a fabric did not run, or has no good meter.
fn describe_missing(fabric: &FabricReport) -> Option<String> {
    let (what, reason, fix) = match &fabric.meter {
        Some(meter) if fabric.status == FabricStatus::Admitted => ("'s meter", &meter.reason, &meter.fix),
        _ => (" did not run", &fabric.reason, &fabric.fix),
    };
    Some(format!("{}{what}: {}. Fix: {}.", fabric.id, reason.as_ref()?, fix.as_deref().unwrap_or("none")))
}

pub(super) fn table(findings: &Findings) -> String {
    let mut rows = vec![HEADER.map(String::from).into()];
    rows.extend(findings.results.iter().map(cells));
    format!("{}\n\n{}", report::table(&rows), notes(findings).join("\n"))
}

/// A line of the CSV file. The names of its fields are the header.
#[derive(Serialize)]
struct CsvRow<'a> {
    operation: &'a str,
    size: String,
    fabric: String,
    device: String,
    runs: u64,
    median_ns: u64,
    min_ns: u64,
    max_ns: u64,
    device_ns: Option<u64>,
    throughput: f64,
    throughput_unit: &'a str,
    method: Method,
    device_method: Method,
    above_idle_uj: u64,
    total_uj: u64,
    uncertainty_uj: u64,
    least_trial_uj: Option<&'a u64>,
    greatest_trial_uj: Option<&'a u64>,
    energy_per_token_uj: Option<u64>,
    cheapest: bool,
    digests_agree: Option<bool>,
    digest: String,
}

pub(super) fn csv(findings: &Findings) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in &findings.results {
        let result = &row.result;
        let energy = &result.energy;
        writer.serialize(CsvRow {
            operation: row.operation,
            size: csv_text(&row.size),
            fabric: csv_text(&result.fabric),
            device: csv_text(&result.device),
            runs: result.runs,
            median_ns: result.median_ns,
            min_ns: result.min_ns,
            max_ns: result.max_ns,
            device_ns: result.device_ns,
            throughput: row.throughput,
            throughput_unit: row.throughput_unit,
            method: energy.method,
            device_method: energy.device_method,
            above_idle_uj: energy.above_idle_uj,
            total_uj: energy.total_uj,
            uncertainty_uj: energy.uncertainty_uj,
            least_trial_uj: energy.trials_uj.iter().min(),
            greatest_trial_uj: energy.trials_uj.iter().max(),
            energy_per_token_uj: row.energy_per_token_uj,
            cheapest: row.cheapest,
            digests_agree: row.digests_agree,
            digest: csv_text(&result.digest),
        })?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
