//! What an audit found, as JSON, as text and as CSV.

use std::collections::BTreeMap;
use std::slice;

use anyhow::Result;
use joulemux_audit::{AuditReport, Balance, EnergySum, GroupKey, SuspectResults, Total};
use joulemux_receipts::WitnessReport;
use serde::Serialize;

use crate::cli::report::{self, csv_text, joules, labelled, printable, seconds, table};

const KEY_COLUMNS: [&str; 6] = ["account", "fabric", "operation", "model", "caller", "method"];
const SUM_COLUMNS: [&str; 5] = ["entries", "above_idle_uj", "uncertainty_uj", "total_uj", "co2e_g"];
/// How many of the jobs in doubt a note names.
const MAX_NAMED_JOBS: usize = 3;

/// What an audit has found in logs whose entries are all signed and in place.
#[derive(Serialize)]
pub(super) struct AuditOutcome {
    #[serde(flatten)]
    pub(super) logs: AuditedLogs,
    /// The other logs of the trust folder.
    pub(super) not_audited: Vec<String>,
    pub(super) grid_intensity_g_per_kwh: Option<f64>,
    #[serde(flatten)]
    pub(super) content: AuditReport,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum AuditedLogs {
    One(Box<AuditedLog>),
    Several { logs: Vec<AuditedLog> },
}

#[derive(Serialize)]
pub(super) struct AuditedLog {
    pub(super) origin: String,
    pub(super) entries: u64,
    pub(super) entries_by_type: BTreeMap<String, u64>,
    pub(super) checkpoint: String,
    pub(super) extends: Vec<ExtendedCheckpoint>,
    pub(super) cosigned: Vec<WitnessReport>,
    /// The last entries, which no other node is known to have seen.
    pub(super) not_cosigned: u64,
    pub(super) remembered_in: Option<String>,
}

/// A checkpoint that the log was shown to extend.
#[derive(Serialize)]
pub(super) struct ExtendedCheckpoint {
    pub(super) file: String,
    pub(super) entries: u64,
}

impl AuditOutcome {
    pub(super) fn to_text(&self) -> String {
        let logs = self.logs.as_slice();
        let subject = if logs.len() == 1 { "The log is" } else { "The logs are" };
        let verdict = match self.content.fault_count {
            0 => "valid.",
            _ => "NOT valid: the entries are signed and in place, but they cannot all be true.",
        };
        let mut sections = vec![format!("{subject} {verdict}")];
        sections.extend(logs.iter().map(AuditedLog::to_text));
        sections.extend(self.cluster_notes());
        sections.push(faults_text(&self.content));
        sections.push(balances_text(&self.content.balances));
        sections.push(totals_text(&self.content));
        if let Some(grams) = self.grid_intensity_g_per_kwh {
            sections.push(format!(
                "CO2e is the energy \"in all\" at {grams} g/kWh. That leaves out the rest of the machine, its \
                 cooling and its making."
            ));
        }
        let notes: Vec<_> = content_notes(&self.content).iter().map(|note| format!("note: {note}")).collect();
        sections.push(notes.join("\n"));
        sections.retain(|section| !section.is_empty());
        sections.join("\n\n")
    }

    /// Only the totals.
    pub(super) fn to_csv(&self) -> Result<String> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(KEY_COLUMNS.iter().chain(&SUM_COLUMNS))?;
        for Total { key, sum } in &self.content.totals.groups {
            let labels = key_cells(key).map(|label| csv_text(&label.unwrap_or_default()));
            writer.serialize((labels, sum.entries, sum.above_idle_uj, sum.uncertainty_uj, sum.total_uj, sum.co2e_g))?;
        }
        Ok(String::from_utf8(writer.into_inner()?)?.trim_end().into())
    }

    /// What is no fault, but limits what the audit shows.
    pub(super) fn all_notes(&self) -> Vec<String> {
        [self.cluster_notes(), content_notes(&self.content)].concat()
    }

    /// What an audit of a cluster has left out.
    fn cluster_notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.not_audited.is_empty() {
            notes.push(format!(
                "The trust folder has other logs: {}. Give them too, or what they cosigned is not checked, and an \
                 attempt whose job ended there may count as a job.",
                self.not_audited.join(", ")
            ));
        }
        for AuditedLog { origin, entries, cosigned, .. } in self.logs.as_slice() {
            if let Some(seen) = cosigned.iter().filter(|seen| !seen.checked).map(|seen| seen.entries).max() {
                notes.push(format!(
                    "{origin} has had {seen} entries, and this copy has {entries}. Audit the rest another time."
                ));
            }
        }
        notes
    }
}

impl AuditedLogs {
    pub(super) fn new(mut logs: Vec<AuditedLog>) -> Self {
        if logs.len() == 1 { Self::One(Box::new(logs.remove(0))) } else { Self::Several { logs } }
    }

    fn as_slice(&self) -> &[AuditedLog] {
        match self {
            Self::One(log) => slice::from_ref(log),
            Self::Several { logs } => logs,
        }
    }
}

impl AuditedLog {
    fn to_text(&self) -> String {
        let mut rows = vec![("log", self.origin.clone()), ("entries", self.entries.to_string())];
        for (predicate_type, count) in &self.entries_by_type {
            rows.push(("", format!("{count} {}", printable(predicate_type))));
        }
        for ExtendedCheckpoint { file, entries } in &self.extends {
            rows.push(("extends", format!("the checkpoint of size {entries} in {file}")));
        }
        let cosigned: Vec<_> = self.cosigned.iter().filter(|seen| seen.checked).collect();
        if self.extends.is_empty() && cosigned.is_empty() {
            rows.push(("extends", "no earlier checkpoint was at hand, so a rollback or a fork would not show".into()));
        }
        for WitnessReport { witness, entries, .. } in &cosigned {
            rows.push(("cosigned", format!("at size {entries} by {witness}")));
        }
        if !cosigned.is_empty() && self.not_cosigned > 0 {
            rows.push(("", format!("the last {} entries by nobody", self.not_cosigned)));
        }
        if let Some(file) = &self.remembered_in {
            rows.push(("remembered", format!("in {file}")));
        }
        table(&labelled(rows))
    }
}

fn faults_text(content: &AuditReport) -> String {
    let mut lines: Vec<_> = content.faults.iter().map(|fault| format!("fault: {fault}")).collect();
    let unlisted = content.fault_count - lines.len() as u64;
    if unlisted > 0 {
        lines.push(format!("and {unlisted} more"));
    }
    lines.join("\n")
}

fn content_notes(content: &AuditReport) -> Vec<String> {
    let mut notes = Vec::new();
    for balance in &content.balances {
        let domain = name_in_log(&balance.domain, balance.log.as_deref());
        if balance.unstated_uj > 0 {
            notes.push(format!(
                "{} on {domain} could not be balanced, as no meter statement covers its time. That is expected of \
                 a process's first moments, and of the last seconds of one that still runs or that crashed.",
                joules(balance.unstated_uj)
            ));
        }
        if balance.uncovered_us > 0 {
            notes.push(format!("the counter of {domain} did not work for {}.", seconds(balance.uncovered_us)));
        }
    }
    for SuspectResults { log, entry, fabric, since, count, job_ids } in &content.in_doubt {
        let fabric = name_in_log(fabric, log.as_deref());
        let named: String = job_ids.iter().take(MAX_NAMED_JOBS).map(|id| format!(" {}", printable(id))).collect();
        let more = if job_ids.len() > MAX_NAMED_JOBS { " and others, which --json names" } else { "" };
        notes.push(format!(
            "{fabric} was quarantined at entry {entry}, and was last seen to be right at {since}. \
             Results in doubt ({count}):{named}{more}"
        ));
    }
    if content.wasted.without_receipt > 0 {
        notes.push(format!(
            "lost attempts ({}) have no receipt here, as when a node is killed. Their wasted energy is unknown, \
             and is in no total.",
            content.wasted.without_receipt
        ));
    }
    if content.unknown_entries > 0 {
        let count = content.unknown_entries;
        notes.push(format!("the content of entries of unknown types ({count}) was not checked; upgrade joulemux."));
    }
    notes
}

fn name_in_log(name: &str, log: Option<&str>) -> String {
    match log {
        Some(log) => printable(&format!("{name} of {log}")),
        None => printable(name),
    }
}

fn balances_text(balances: &[Balance]) -> String {
    if balances.is_empty() {
        return "The log has no meter statement and bills nothing from a counter, so it has no books to balance."
            .into();
    }
    let header = ["domain", "periods", "meter", "measured or apportioned", "calibrated"];
    let mut rows = vec![header.map(String::from).into()];
    for balance in balances {
        rows.push(vec![
            name_in_log(&balance.domain, balance.log.as_deref()),
            balance.periods.to_string(),
            joules(balance.meter_uj),
            joules(balance.counted_uj),
            format!("{} ± {}", joules(balance.calibrated_uj), joules(balance.calibrated_uncertainty_uj)),
        ]);
    }
    table(&rows)
}

fn totals_text(content: &AuditReport) -> String {
    let totals = &content.totals;
    let Some(first) = totals.groups.first() else { return "No energy is billed for these dates.".into() };
    let keys: Vec<_> = totals.groups.iter().map(|total| key_cells(&total.key)).collect();
    let columns: Vec<_> =
        (0..KEY_COLUMNS.len()).filter(|&column| keys.iter().any(|key| key[column].is_some())).collect();

    let mut header: Vec<_> = columns.iter().map(|&column| KEY_COLUMNS[column]).collect();
    header.extend(["entries", "above idle", "in all"]);
    if first.sum.co2e_g.is_some() {
        header.push("CO2e");
    }
    let mut rows = vec![header.into_iter().map(String::from).collect()];
    for (key, total) in keys.iter().zip(&totals.groups) {
        let labels = columns.iter().map(|&column| printable(key[column].as_deref().unwrap_or("-")));
        rows.push(labels.chain(sum_cells(&total.sum)).collect());
    }
    rows.push(Vec::new());

    let mut categories = vec![("all jobs", &totals.job_energy)];
    if content.wasted.with_receipt > 0 {
        categories.push(("all wasted", &totals.wasted_energy));
    }
    for (category, energy) in categories {
        for (source, sum) in [("from counters", &energy.from_counters), ("estimated", &energy.estimated)] {
            // The first column is always the account, and the last the method.
            let mut cells = vec![String::from(category)];
            cells.resize(columns.len() - 1, String::new());
            cells.push(source.into());
            cells.extend(sum_cells(sum));
            rows.push(cells);
        }
    }
    table(&rows)
}

/// In the order of [`KEY_COLUMNS`].
fn key_cells(key: &GroupKey) -> [Option<String>; 6] {
    let GroupKey { category, fabric, operation, model, caller, method } = key.clone();
    [Some(report::name(category)), fabric, operation, model, caller, Some(report::name(method))]
}

fn sum_cells(sum: &EnergySum) -> Vec<String> {
    let above_idle = format!("{} ± {}", joules(sum.above_idle_uj), joules(sum.uncertainty_uj));
    let mut cells = vec![sum.entries.to_string(), above_idle, joules(sum.total_uj)];
    if let Some(mass_g) = sum.co2e_g {
        cells.push(grams(mass_g));
    }
    cells
}

fn grams(mass_g: f64) -> String {
    match mass_g {
        ..1e-3 => format!("{:.3} µg", mass_g * 1e6),
        ..1.0 => format!("{:.2} mg", mass_g * 1e3),
        _ => format!("{mass_g:.2} g"),
    }
}
