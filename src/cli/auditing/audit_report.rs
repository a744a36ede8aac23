//! An audit's faults, books and totals, as text and as CSV.

use anyhow::Result;
use joulemux_engine::{Balance, Doubt, Report, Wasted};
use serde_json::{Value, json};

use crate::cli::report::{self, quantity};

const LABELS: [&str; 6] = ["account", "fabric", "operation", "model", "caller", "method"];
const FIGURES: [&str; 5] = ["entries", "above_idle_uj", "uncertainty_uj", "total_uj", "co2e_g"];
/// How many of the jobs in doubt a note names.
const MAX_NAMED: usize = 3;

fn joules(energy_uj: u64) -> String {
    quantity(&json!(energy_uj), "J")
}

fn in_log(name: &str, log: Option<&str>) -> String {
    report::text(&json!(log.map_or_else(|| name.into(), |log| format!("{name} of {log}"))))
}

pub(super) fn csv(found: &Report) -> Result<String> {
    let (columns, mut writer) = ([&LABELS[..], &FIGURES].concat(), csv::Writer::from_writer(Vec::new()));
    writer.write_record(&columns)?;
    for total in found.totals.iter().map(|total| json!(total)) {
        writer.write_record(columns.iter().map(|column| report::csv_cell(&total[column])))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?.trim_end().into())
}

pub(super) fn text(found: &Report, grid_intensity: Option<f64>) -> String {
    let mut faults: Vec<_> = found.faults.iter().map(|fault| format!("fault: {fault}")).collect();
    let unlisted = found.fault_count - faults.len() as u64;
    faults.extend((unlisted > 0).then(|| format!("and {unlisted} more")));
    let carbon = grid_intensity.map(|grams| {
        format!(
            "CO2e is the energy \"in all\" at {grams} g/kWh. That leaves out the rest of the machine, its cooling and its making."
        )
    });
    let notes: Vec<_> = notes(found).iter().map(|note| format!("note: {note}")).collect();
    let sections =
        [faults.join("\n"), books(&found.books), totals(found), carbon.unwrap_or_default(), notes.join("\n")];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// What is no fault, but limits what the audit shows.
pub(super) fn notes(found: &Report) -> Vec<String> {
    let mut notes = Vec::new();
    for Balance { log, domain, unstated_uj, uncovered_us, .. } in &found.books {
        let domain = in_log(domain, log.as_deref());
        if *unstated_uj > 0 {
            notes.push(format!(
                "{} on {domain} could not be balanced, as no meter statement covers its time. That is expected of \
                 a process's first moments, and of the last seconds of one that still runs or that crashed.",
                joules(*unstated_uj)
            ));
        }
        if *uncovered_us > 0 {
            notes.push(format!("the counter of {domain} did not work for {}.", quantity(&json!(uncovered_us), "s")));
        }
    }
    for Doubt { log, entry, fabric, since, count, job_ids, .. } in &found.in_doubt {
        let fabric = in_log(fabric, log.as_deref());
        let named = job_ids.iter().take(MAX_NAMED).map(|id| format!(" {id}")).collect::<String>();
        let more = if job_ids.len() > MAX_NAMED { " and others, which --json names" } else { "" };
        let note = format!(
            "{fabric} was quarantined at entry {entry}, and was last seen to be right at {since}. \
             Results in doubt ({count}):{named}{more}"
        );
        notes.push(report::text(&json!(note)));
    }
    if let Wasted { without_receipt: count @ 1.., .. } = found.wasted {
        notes.push(format!(
            "lost attempts ({count}) have no receipt here, as when a node is killed. Their wasted energy is unknown, \
             and is in no total."
        ));
    }
    if found.unknown_entries > 0 {
        let count = found.unknown_entries;
        notes.push(format!("the content of entries of unknown types ({count}) was not checked; upgrade joulemux."));
    }
    notes
}

fn books(balances: &[Balance]) -> String {
    if balances.is_empty() {
        return "The log has no meter statement and bills nothing from a counter, so it has no books to balance."
            .into();
    }
    let header = ["domain", "periods", "meter", "measured or apportioned", "calibrated"];
    let row = |books: &Balance| {
        let calibrated = format!("{} ± {}", joules(books.calibrated_uj), joules(books.calibrated_uncertainty_uj));
        let domain = in_log(&books.domain, books.log.as_deref());
        vec![domain, books.periods.to_string(), joules(books.meter_uj), joules(books.counted_uj), calibrated]
    };
    report::table(&[header.map(String::from).into()].into_iter().chain(balances.iter().map(row)).collect::<Vec<_>>())
}

fn totals(found: &Report) -> String {
    if found.totals.is_empty() {
        return "No energy is billed for these dates.".into();
    }
    let totals: Vec<Value> = found.totals.iter().map(|total| json!(total)).collect();
    let labels: Vec<&str> =
        LABELS.into_iter().filter(|label| totals.iter().any(|total| !total[label].is_null())).collect();
    let with_carbon = !totals[0]["co2e_g"].is_null();
    let figures = |amount: &Value| {
        let [above_idle, uncertainty, all] =
            ["above_idle_uj", "uncertainty_uj", "total_uj"].map(|figure| quantity(&amount[figure], "J"));
        let carbon = amount["co2e_g"].as_f64().map(grams);
        [amount["entries"].to_string(), format!("{above_idle} ± {uncertainty}"), all].into_iter().chain(carbon)
    };
    let header = ["entries", "above idle", "in all"].into_iter().chain(with_carbon.then_some("CO2e"));
    let mut rows: Vec<Vec<String>> = vec![labels.iter().copied().chain(header).map(String::from).collect()];
    for total in &totals {
        let cells =
            labels.iter().map(|label| if total[label].is_null() { "-".into() } else { report::text(&total[label]) });
        rows.push(cells.chain(figures(total)).collect());
    }
    rows.push(Vec::new());
    let wasted = (found.wasted.attempts > 0).then(|| ("all wasted", json!(found.wasted_energy)));
    for (account, sums) in [("all jobs", json!(found.job_energy))].into_iter().chain(wasted) {
        for (name, sum) in [("from counters", &sums["from_counters"]), ("estimated", &sums["estimated"])] {
            let mut cells = vec![String::new(); labels.len()];
            (cells[0], cells[labels.len() - 1]) = (account.into(), name.into());
            rows.push(cells.into_iter().chain(figures(sum)).collect());
        }
    }
    report::table(&rows)
}

fn grams(mass_g: f64) -> String {
    match mass_g {
        ..1e-3 => format!("{:.3} µg", mass_g * 1e6),
        ..1.0 => format!("{:.2} mg", mass_g * 1e3),
        _ => format!("{mass_g:.2} g"),
    }
}
