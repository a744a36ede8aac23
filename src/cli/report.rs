//! A job's route and energy in words, from its response or from its receipt.

use serde_json::Value;

/// A cell may hold a stranger's text of any length.
const MAX_PADDING: usize = 200;

/// Rows of cells as aligned columns.
pub(super) fn table(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().filter(|row| column + 1 < row.len()).map(|row| row[column].chars().count()).max();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}", width(column).unwrap_or(0).min(MAX_PADDING)));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A JSON string without its quotes, and with nothing in it that could steer a terminal.
pub(super) fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from).replace(char::is_control, " ")
}

/// A value for a CSV file. A spreadsheet would run a text that opens like a formula, so such a text gets an apostrophe.
pub(super) fn csv_cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text)
            if text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// A count of millionths of `unit`, to three or four digits.
pub(super) fn quantity(millionths: &Value, unit: &str) -> String {
    match millionths.as_u64() {
        None => "unknown".into(),
        Some(count @ ..1000) => format!("{count} µ{unit}"),
        Some(count @ ..1_000_000) => format!("{:.2} m{unit}", count as f64 / 1e3),
        Some(count) => format!("{:.2} {unit}", count as f64 / 1e6),
    }
}

/// Labelled rows for the fields that a response and a receipt share.
pub(super) fn job_rows(job: &Value) -> Vec<Vec<String>> {
    let (route, energy, timing) = (&job["route"], &job["energy"], &job["timing"]);
    let joules = |field: &str| quantity(&energy[field], "J");
    let note = if energy["method"] == "estimated" { " from rated watts, not from a counter" } else { "" };
    let mut rows = vec![
        ("job", text(&job["id"])),
        ("fabric", format!("{} ({}, by {})", text(&job["fabric"]), text(&route["reason"]), text(&route["objective"]))),
        (
            "energy",
            format!(
                "{} ± {} above idle, {} in all",
                joules("above_idle_uj"),
                joules("uncertainty_uj"),
                joules("total_uj")
            ),
        ),
        ("method", format!("{}{note}", text(&energy["method"]))),
        (
            "time",
            format!("{} running, {} queued", quantity(&timing["run_us"], "s"), quantity(&timing["queue_us"], "s")),
        ),
    ];
    for (index, candidate) in route["candidates"].as_array().into_iter().flatten().enumerate() {
        let (energy, duration) = (quantity(&candidate["energy_uj"], "J"), quantity(&candidate["duration_us"], "s"));
        let predicted =
            candidate.get("method").map(|method| format!("{energy} in {duration} predicted ({})", text(method)));
        let excluded = candidate.get("excluded").map(|reason| format!("ruled out: {}", text(reason)));
        let verdict = predicted.into_iter().chain(excluded).collect::<Vec<_>>().join("; ");
        rows.push((if index == 0 { "considered" } else { "" }, format!("{:10} {verdict}", text(&candidate["fabric"]))));
    }
    rows.into_iter().map(|(label, value)| vec![label.into(), value]).collect()
}
