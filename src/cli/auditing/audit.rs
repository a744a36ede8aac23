//! `joulemux audit`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish};
use joulemux_audit::{Auditor, Dimension, FindingKind, TotalsQuery, parse_range_end, parse_range_start};
use joulemux_protocol::Timestamp;
use joulemux_receipts::{
    Audit, AuditError, ExportFolder, LogFault, LogFaultKind, LogSource, Trust, WitnessReport, WitnessedCheckpoints,
};
use serde::Serialize;

use super::audit_report::{AuditOutcome, AuditedLog, AuditedLogs, ExtendedCheckpoint};
use super::checkpoints::{CheckpointStore, SavedCheckpoint};
use super::remote::RemoteLog;
use crate::cli::error::UsageError;
use crate::cli::io::{print, print_json};
use crate::cli::settings::Settings;

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// A folder written by `joulemux log export`, or the URL of a service or of such a folder. For a cluster, one for each node
    #[arg(value_name = "DIR_OR_URL", required = true)]
    logs: Vec<PathBuf>,
    /// A folder written by `joulemux keys export`
    #[arg(long, value_name = "DIR")]
    trust: PathBuf,
    /// Also check that the log extends the checkpoint in this file, or in this receipt. May be repeated
    #[arg(long, value_name = "CHECKPOINT")]
    since: Vec<PathBuf>,
    /// Pass a log that is shorter than another node has seen it, as an export of a busy node is. So is a log that was cut
    #[arg(long)]
    allow_behind: bool,
    /// Where each log's last checkpoint is remembered [default: the platform's state folder]
    #[arg(long, env = "JOULEMUX_STATE", value_name = "DIR")]
    state: Option<PathBuf>,
    /// A bearer token with the role `auditor`, for a URL
    #[arg(long, env = "JOULEMUX_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Total only what finished on this day (UTC) or later, or at this RFC 3339 time or later
    #[arg(long, value_name = "DATE", value_parser = parse_range_start)]
    from: Option<Timestamp>,
    /// Total only what finished by the end of this day (UTC), or before this RFC 3339 time
    #[arg(long, value_name = "DATE", value_parser = parse_range_end)]
    to: Option<Timestamp>,
    /// Group the totals by these, and always by method
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "fabric,operation,model,caller")]
    by: Vec<Dimension>,
    /// Add grams of CO2e, at this many grams per kWh of the total energy, idle power included
    #[arg(long, value_name = "G_PER_KWH", value_parser = parse_intensity)]
    grid_intensity: Option<f64>,
    /// Print only the totals, as CSV
    #[arg(long)]
    csv: bool,
}

fn parse_intensity(text: &str) -> Result<f64, &'static str> {
    match text.parse::<f64>() {
        Ok(grams) if grams.is_sign_positive() && grams <= 1e4 => Ok(grams),
        _ => Err("use the grams of CO2e per kWh, from 0 to 10000, such as 350"),
    }
}

/// What `--json` prints. An audit that had to stop has no outcome, and a sound log no error.
#[derive(Serialize)]
struct AuditJson<'a> {
    verified: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(flatten)]
    first_fault: Option<FirstFault>,
    #[serde(flatten)]
    outcome: Option<&'a AuditOutcome>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum FirstFault {
    InLog { fault: String, entry: Option<u64> },
    InContent { fault: FindingKind, entry: u64 },
}

impl<'a> AuditJson<'a> {
    fn new(outcome: &'a Result<AuditOutcome>) -> Self {
        match outcome {
            Ok(outcome) => {
                let first = outcome.content.faults.first();
                Self {
                    verified: first.is_none(),
                    error: first.map(ToString::to_string),
                    first_fault: first.map(|first| FirstFault::InContent { fault: first.fault, entry: first.entry }),
                    outcome: Some(outcome),
                }
            }
            Err(error) => {
                let first_fault = match error.downcast_ref() {
                    Some(AuditError::Fault(LogFault { kind, entry, .. })) => {
                        Some(FirstFault::InLog { fault: kind.to_string().replace(' ', "_"), entry: *entry })
                    }
                    _ => None,
                };
                Self { verified: false, error: Some(format!("{error:#}")), first_fault, outcome: None }
            }
        }
    }
}

pub(super) fn run(settings: &Settings, args: &Args) -> Result<()> {
    if args.csv && settings.json {
        return Err(UsageError("pass either --csv or --json".into()).into());
    }
    if args.from.zip(args.to).is_some_and(|(first, last)| first > last) {
        return Err(UsageError("--from is not before --to, so nothing lies between them".into()).into());
    }
    let outcome = audit(args);
    if settings.json {
        print_json(&AuditJson::new(&outcome))?;
    }
    let outcome = outcome?;
    if args.csv {
        for note in outcome.all_notes() {
            eprintln!("note: {note}");
        }
        print(outcome.to_csv()?)?;
    } else if !settings.json {
        print(outcome.to_text())?;
    }
    match (outcome.content.faults.first(), outcome.content.fault_count) {
        (None, _) => Ok(()),
        (Some(only), 1) => bail!("{only}"),
        (Some(first), count) => bail!("{first} (the first of {count} faults)"),
    }
}

fn audit(args: &Args) -> Result<AuditOutcome> {
    let trust = Trust::load(&args.trust)?;
    let store = CheckpointStore::new(args.state.as_deref())?;

    // Every list comes before any checkpoint, so that no log that is served is older than what is held of it.
    let mut sources = Vec::new();
    let mut witnessed = Vec::new();
    for place in &args.logs {
        let source = open_source(place, args.token.clone(), &store)?;
        witnessed.push(args.name_log_in_error(place, WitnessedCheckpoints::fetch(&*source))?);
        sources.push(source);
    }
    let mut audits = Vec::new();
    for (place, source) in args.logs.iter().zip(&sources) {
        audits.push(args.name_log_in_error(place, Audit::open(&**source, &trust))?);
    }
    let origins = distinct_origins(&audits)?;
    let mut since = Vec::new();
    for file in &args.since {
        since.extend(SavedCheckpoint::read_all(file)?);
    }

    let checker = LogChecker { args, trust: &trust, store, witnessed, origins, since };
    let query =
        TotalsQuery { first: args.from, last: args.to, by: args.by.clone(), grid_intensity: args.grid_intensity };
    let mut auditor = Auditor::new(query)?;
    let mut logs = Vec::new();
    for (place, audit) in args.logs.iter().zip(audits) {
        logs.push(args.name_log_in_error(place, checker.check(audit, &mut auditor))?);
    }
    let others = trust.origins().filter(|origin| !logs.iter().any(|log| log.origin == *origin));
    Ok(AuditOutcome {
        not_audited: others.map(String::from).collect(),
        logs: AuditedLogs::new(logs),
        grid_intensity_g_per_kwh: args.grid_intensity,
        content: auditor.finish()?,
    })
}

impl Args {
    fn has_several_logs(&self) -> bool {
        self.logs.len() > 1
    }

    fn name_log_in_error<T>(&self, place: &Path, result: Result<T, impl Into<anyhow::Error>>) -> Result<T> {
        let result = result.map_err(Into::into);
        if self.has_several_logs() { result.with_context(|| format!("the log at {}", place.display())) } else { result }
    }
}

fn open_source(place: &Path, token: Option<String>, store: &CheckpointStore) -> Result<Box<dyn LogSource>> {
    if let Some(url) = place.to_str()
        && (url.starts_with("http://") || url.starts_with("https://"))
    {
        return Ok(Box::new(RemoteLog::find(url, token)?));
    }
    if !place.join("checkpoint").exists() {
        let log = place.display();
        bail!("{log} has no checkpoint; give a folder written by `joulemux log export DIR`, or an http(s) URL");
    }
    store.check_outside(place)?;
    Ok(Box::new(ExportFolder(place.into())))
}

fn distinct_origins(audits: &[Audit<'_>]) -> Result<Vec<String>, UsageError> {
    let mut origins = Vec::new();
    for audit in audits {
        let origin = audit.origin().to_owned();
        if origins.contains(&origin) {
            return Err(UsageError(format!("the log {origin} is given twice; give each node's once")));
        }
        origins.push(origin);
    }
    Ok(origins)
}

/// All that each log is held against.
struct LogChecker<'a> {
    args: &'a Args,
    trust: &'a Trust,
    store: CheckpointStore,
    /// What each of the logs' nodes has seen of the others.
    witnessed: Vec<WitnessedCheckpoints>,
    /// Of all the logs.
    origins: Vec<String>,
    since: Vec<SavedCheckpoint>,
}

impl LogChecker<'_> {
    fn check(&self, mut audit: Audit<'_>, auditor: &mut Auditor) -> Result<AuditedLog> {
        let extends = self.check_history(&mut audit)?;
        let cosigned = self.check_witnessed(&mut audit)?;
        let cosigned_entries = cosigned.iter().filter(|seen| seen.checked).map(|seen| seen.entries).max();
        if self.args.has_several_logs() {
            auditor.begin_log(audit.origin())?;
        }
        let entries_by_type = check_entries(&mut audit, auditor)?;
        // A log with an entry out of place is never the next audit's measure. One with a false claim is, so
        // that the claim cannot be taken back unseen.
        let remembered_in = self.remember(&audit);
        Ok(AuditedLog {
            origin: audit.origin().into(),
            entries: audit.size(),
            entries_by_type,
            checkpoint: audit.checkpoint().into(),
            extends,
            cosigned,
            not_cosigned: audit.size() - cosigned_entries.unwrap_or(0),
            remembered_in,
        })
    }

    fn check_history(&self, audit: &mut Audit<'_>) -> Result<Vec<ExtendedCheckpoint>> {
        let mut extends = Vec::new();
        for saved in &self.since {
            // A checkpoint of none of the logs is held against each, which says so.
            if saved.origin() != audit.origin() && self.origins.iter().any(|origin| origin == saved.origin()) {
                continue;
            }
            let file = saved.file.display().to_string();
            let entries =
                audit.check_extends(&saved.note).with_context(|| format!("against the checkpoint in {file}"))?;
            extends.push(ExtendedCheckpoint { file, entries });
        }
        if let Some(last) = self.store.load(audit.origin())? {
            let file = last.file.display().to_string();
            let entries = audit.check_extends(&last.note).with_context(|| {
                format!("against the last audit's checkpoint in {file} (another --state DIR starts afresh)")
            })?;
            extends.push(ExtendedCheckpoint { file, entries });
        }
        Ok(extends)
    }

    fn check_witnessed(&self, audit: &mut Audit<'_>) -> Result<Vec<WitnessReport>> {
        let allow_behind = self.args.allow_behind;
        audit.check_witnessed(&self.witnessed, self.trust, allow_behind).map_err(|error| match error {
            AuditError::Fault(LogFault { kind: LogFaultKind::Rollback, .. }) if !allow_behind => {
                anyhow!(error).context("it was cut, or this copy is behind; give its URL, or pass --allow-behind")
            }
            error => error.into(),
        })
    }

    /// Returns the file that holds the checkpoint, if it could be written.
    fn remember(&self, audit: &Audit<'_>) -> Option<String> {
        let file = self.store.path(audit.origin()).display().to_string();
        if let Err(error) = self.store.save(audit.origin(), audit.checkpoint()) {
            eprintln!("warning: cannot remember the checkpoint in {file}: {error}; pass --state DIR");
            return None;
        }
        Some(file)
    }
}

/// Returns how many entries there are of each predicate type.
fn check_entries(audit: &mut Audit<'_>, auditor: &mut Auditor) -> Result<BTreeMap<String, u64>> {
    let progress = ProgressBar::new(audit.size()).with_finish(ProgressFinish::AndClear);
    let mut entries_by_type = BTreeMap::new();
    audit.check_entries(|entry| {
        auditor.add(&entry)?;
        *entries_by_type.entry(entry.predicate_type).or_default() += 1;
        progress.inc(1);
        anyhow::Ok(())
    })?;
    Ok(entries_by_type)
}
