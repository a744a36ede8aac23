//! Tables, quantities, and a job's route and energy in words.

use std::fmt;

use joulemux_protocol::{Decision, Energy, Method, Timing};
use serde::Serialize;

/// A cell may hold a stranger's text of any length.
const MAX_PADDING: usize = 200;

/// Rows of cells as aligned columns.
pub(super) fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        // A row's last cell pushes no other aside.
        let followed = rows.iter().filter(|row| column + 1 < row.len());
        followed.map(|row| row[column].chars().count()).max().unwrap_or(0).min(MAX_PADDING)
    };
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns).map(width).collect();
    let mut lines = Vec::new();
    for row in rows {
        let cells: Vec<String> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        lines.push(cells.join("  ").trim_end().to_owned());
    }
    lines.join("\n")
}

/// Rows of a label and its value.
pub(super) fn labelled<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> Vec<Vec<String>> {
    rows.into_iter().map(|(label, value)| vec![label.into(), value]).collect()
}

/// The text with nothing in it that could steer a terminal.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The name that a variant without fields has in JSON.
pub(super) fn name(variant: impl Serialize) -> String {
    fmt::from_fn(|formatter| variant.serialize(formatter)).to_string()
}

/// A text for a CSV file. A spreadsheet would run one that opens like a formula, so that gets an apostrophe.
pub(super) fn csv_text(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    if is_formula { format!("'{text}") } else { text.into() }
}

/// A count of millionths of `unit`, to three or four digits.
pub(super) fn quantity(millionths: u64, unit: &str) -> String {
    match millionths {
        ..1000 => format!("{millionths} µ{unit}"),
        1000..1_000_000 => format!("{:.2} m{unit}", millionths as f64 / 1e3),
        _ => format!("{:.2} {unit}", millionths as f64 / 1e6),
    }
}

pub(super) fn joules(energy_uj: u64) -> String {
    quantity(energy_uj, "J")
}

pub(super) fn seconds(time_us: u64) -> String {
    quantity(time_us, "s")
}

/// Labelled rows for the fields that a response and a receipt share.
pub(super) fn job_rows(id: &str, fabric: &str, route: &Decision, energy: &Energy, timing: Timing) -> Vec<Vec<String>> {
    let above_idle = format!("{} ± {}", joules(energy.above_idle_uj), joules(energy.uncertainty_uj));
    let note = if energy.method == Method::Estimated { " from rated watts, not from a counter" } else { "" };
    let mut rows = vec![
        ("job", printable(id)),
        ("fabric", format!("{} ({}, by {})", printable(fabric), name(route.reason), name(route.objective))),
        ("energy", format!("{above_idle} above idle, {} in all", joules(energy.total_uj))),
        ("method", format!("{}{note}", name(energy.method))),
        ("time", format!("{} running, {} queued", seconds(timing.run_us), seconds(timing.queue_us))),
    ];
    for (index, candidate) in route.candidates.iter().enumerate() {
        let mut remarks = Vec::new();
        if let Some(prediction) = &candidate.prediction {
            let cost = format!("{} in {}", joules(prediction.energy_uj), seconds(prediction.duration_us));
            remarks.push(format!("{cost} predicted ({})", name(prediction.method)));
        }
        if let Some(reason) = &candidate.excluded {
            remarks.push(format!("ruled out: {}", printable(reason)));
        }
        let label = if index == 0 { "considered" } else { "" };
        rows.push((label, format!("{:10} {}", printable(&candidate.fabric), remarks.join("; "))));
    }
    labelled(rows)
}
