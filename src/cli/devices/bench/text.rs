//! The findings as a table, in words, and as CSV.

use anyhow::Result;
use joulemux_engine::{Method, Status};
use serde_json::json;

use super::findings::{Crossover, Findings, Row};
use crate::cli::report;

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

pub(super) fn seconds(ns: u64) -> String {
    report::quantity(&ns.div_ceil(1000).into(), "s")
}

pub(super) fn joules(uj: u64) -> String {
    report::quantity(&uj.into(), "J")
}

fn method(method: Method) -> String {
    report::text(&json!(method))
}

/// A row's cells under [`HEADER`].
pub(super) fn cells(row: &Row) -> Vec<String> {
    let (result, energy) = (&row.result, &row.result.energy);
    let percent = |part_uj: u64| (100.0 * part_uj as f64 / row.energy_uj()).ceil();
    let spread_uj = energy.trials_uj.iter().map(|trial_uj| trial_uj.abs_diff(energy.above_idle_uj)).max();
    let on_device = result.device_ns.map_or(String::new(), |ns| format!(" ({} resident)", seconds(ns)));
    let card = (energy.device_method != energy.method).then(|| format!(" (device {})", method(energy.device_method)));
    vec![
        row.operation.into(),
        report::text(&json!(row.size)),
        format!("{}{}", result.fabric, if row.cheapest && row.digests_agree.is_some() { " *" } else { "" }),
        seconds(result.median_ns) + &on_device,
        format!("{} to {}", seconds(result.min_ns), seconds(result.max_ns)),
        format!("{:.*} {}", if row.throughput < 0.1 { 4 } else { 2 }, row.throughput, row.throughput_unit),
        format!("{} ±{}%", joules(energy.above_idle_uj), percent(energy.uncertainty_uj)),
        match (energy.trials_uj.len(), spread_uj) {
            (count @ 2.., Some(spread_uj)) => format!("{count} within {}%", percent(spread_uj)),
            (count, _) => count.to_string(),
        },
        method(energy.method) + &card.unwrap_or_default(),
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
    for fabric in &findings.fabrics {
        let missing = match &fabric.meter {
            Some(meter) if fabric.status == Status::Admitted => {
                meter.reason.as_ref().map(|reason| ("'s meter", reason, &meter.fix))
            }
            _ => fabric.reason.as_ref().map(|reason| (" did not run", reason, &fabric.fix)),
        };
        notes.extend(missing.map(|(what, reason, fix)| {
            format!("{}{what}: {reason}. Fix: {}.", fabric.id, fix.as_deref().unwrap_or("none"))
        }));
    }
    let skipped = findings.skipped.iter();
    notes.extend(
        skipped.map(|case| format!("{} skipped {} {}: {}.", case.fabric, case.operation, case.size, case.reason)),
    );
    for Row { operation, size, result, .. } in &findings.results {
        notes
            .extend(result.warnings.iter().map(|warning| format!("{}, {operation} {size}: {warning}.", result.fabric)));
    }
    notes
}

pub(super) fn table(findings: &Findings) -> String {
    let rows: Vec<_> =
        [HEADER.map(String::from).into()].into_iter().chain(findings.results.iter().map(cells)).collect();
    format!("{}\n\n{}", report::table(&rows), notes(findings).join("\n"))
}

pub(super) fn csv(findings: &Findings) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, row) in findings.results.iter().enumerate() {
        let (result, energy) = (&row.result, &row.result.energy);
        let columns = [
            ("operation", json!(row.operation)),
            ("size", json!(row.size)),
            ("fabric", json!(result.fabric)),
            ("device", json!(result.device)),
            ("runs", json!(result.runs)),
            ("median_ns", json!(result.median_ns)),
            ("min_ns", json!(result.min_ns)),
            ("max_ns", json!(result.max_ns)),
            ("device_ns", json!(result.device_ns)),
            ("throughput", json!(row.throughput)),
            ("throughput_unit", json!(row.throughput_unit)),
            ("method", json!(energy.method)),
            ("device_method", json!(energy.device_method)),
            ("above_idle_uj", json!(energy.above_idle_uj)),
            ("total_uj", json!(energy.total_uj)),
            ("uncertainty_uj", json!(energy.uncertainty_uj)),
            ("least_trial_uj", json!(energy.trials_uj.iter().min())),
            ("greatest_trial_uj", json!(energy.trials_uj.iter().max())),
            ("energy_per_token_uj", json!(row.energy_per_token_uj)),
            ("cheapest", json!(row.cheapest)),
            ("digests_agree", json!(row.digests_agree)),
            ("digest", json!(result.digest)),
        ];
        if index == 0 {
            writer.write_record(columns.iter().map(|(name, _)| name))?;
        }
        writer.write_record(columns.iter().map(|(_, value)| report::csv_cell(value)))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
