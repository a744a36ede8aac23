//! `joulemux audit`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish};
use joulemux_engine::{Auditor, Dimension, Query, Report, parse_first_moment, parse_last_moment};
use joulemux_receipts::{Audit, AuditError, Cosigned, Fault, FaultKind, Folder, Source, Trust, Witnessed};
use serde::Serialize;
use serde_json::{Value, json};

use super::audit_report;
use super::memory::Memory;
use super::remote::Remote;
use crate::cli::settings::Settings;
use crate::cli::{UsageError, print, read, report};

const NOTE_IN_BUNDLE: &str = "/verificationMaterial/tlogEntries/0/inclusionProof/checkpoint/envelope";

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
    #[arg(long, value_name = "DATE", value_parser = parse_first_moment)]
    from: Option<u64>,
    /// Total only what finished by the end of this day (UTC), or before this RFC 3339 time
    #[arg(long, value_name = "DATE", value_parser = parse_last_moment)]
    to: Option<u64>,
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
    let intensity = text.parse::<f64>().ok().filter(|grams| grams.is_sign_positive() && *grams <= 1e4);
    intensity.ok_or("use the grams of CO2e per kWh, from 0 to 10000, such as 350")
}

/// What an audit has found in logs whose entries are all signed and in place.
#[derive(Serialize)]
struct Findings {
    verified: bool,
    #[serde(flatten)]
    logs: Logs,
    /// The other logs of the trust folder.
    not_audited: Vec<String>,
    grid_intensity_g_per_kwh: Option<f64>,
    #[serde(flatten)]
    content: Report,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Logs {
    One(Box<WholeLog>),
    Several { logs: Vec<WholeLog> },
}

#[derive(Serialize)]
struct WholeLog {
    origin: String,
    entries: u64,
    entries_by_type: BTreeMap<String, u64>,
    checkpoint: String,
    extends: Vec<Earlier>,
    cosigned: Vec<Cosigned>,
    /// The last entries, which no other node is known to have seen.
    not_cosigned: u64,
    remembered_in: Option<String>,
}

/// A checkpoint that the log was shown to extend.
#[derive(Serialize)]
struct Earlier {
    file: String,
    entries: u64,
}

pub(super) fn run(settings: &Settings, args: &Args) -> Result<()> {
    if args.csv && settings.json {
        return Err(UsageError("pass either --csv or --json".into()).into());
    }
    if args.from.zip(args.to).is_some_and(|(first_us, last_us)| first_us > last_us) {
        return Err(UsageError("--from is not before --to, so nothing lies between them".into()).into());
    }
    let outcome = audit(args);
    if settings.json
        && let Err(error) = &outcome
    {
        let mut failure = json!({"verified": false, "error": format!("{error:#}")});
        if let Some(AuditError::Fault(fault)) = error.downcast_ref() {
            (failure["fault"], failure["entry"]) =
                (json!(fault.kind.to_string().replace(' ', "_")), json!(fault.entry));
        }
        print(failure)?;
    }
    let findings = outcome?;
    let (content, first_fault) = (&findings.content, findings.content.faults.first());
    if settings.json {
        let mut all = json!(findings);
        if let Some(first) = first_fault {
            (all["error"], all["fault"], all["entry"]) =
                (json!(first.to_string()), json!(first.fault), json!(first.entry));
        }
        print(all)?;
    } else if args.csv {
        caveats(&findings).into_iter().chain(audit_report::notes(content)).for_each(|note| eprintln!("note: {note}"));
        print(audit_report::csv(content)?)?;
    } else {
        print(format!("{}\n\n{}", describe(&findings), audit_report::text(content, args.grid_intensity)))?;
    }
    match (first_fault, content.fault_count) {
        (None, _) => Ok(()),
        (Some(only), 1) => bail!("{only}"),
        (Some(first), count) => bail!("{first} (the first of {count} faults)"),
    }
}

fn audit(args: &Args) -> Result<Findings> {
    let (trust, memory) = (Trust::load(&args.trust)?, Memory::in_folder(args.state.as_deref())?);
    let has_several = args.logs.len() > 1;
    let blame = |place: &Path, error: anyhow::Error| {
        if has_several { error.context(format!("the log at {}", place.display())) } else { error }
    };
    // Every list comes before any checkpoint, so that no log that is served is older than what is held of it.
    let (mut sources, mut witnessed) = (Vec::new(), Vec::new());
    for place in &args.logs {
        let source = source(place, args.token.clone(), &memory)?;
        witnessed.push(Witnessed::fetch(&*source).map_err(|error| blame(place, error.into()))?);
        sources.push(source);
    }
    let opened = args.logs.iter().zip(&sources).map(|(place, source)| (place, Audit::open(&**source, &trust)));
    let audits = opened.map(|(place, audit)| audit.map_err(|error| blame(place, error.into())));
    let audits = audits.collect::<Result<Vec<_>>>()?;
    let origins: Vec<String> = audits.iter().map(|audit| audit.origin().into()).collect();
    if let Some((_, twice)) = origins.iter().enumerate().find(|(index, origin)| origins[..*index].contains(origin)) {
        return Err(UsageError(format!("the log {twice} is given twice; give each node's once")).into());
    }
    let mut since = Vec::new();
    for path in &args.since {
        since.extend(read_checkpoints(path)?.into_iter().map(|note| (path, note)));
    }

    let query =
        Query { first_us: args.from, last_us: args.to, by: args.by.clone(), grid_intensity: args.grid_intensity };
    let (mut auditor, mut logs) = (Auditor::new(query)?, Vec::new());
    for (mut audit, place) in audits.into_iter().zip(&args.logs) {
        // A checkpoint of none of the logs is held against each, which says so.
        let is_of_another =
            |note: &str| origins.iter().any(|origin| origin != audit.origin() && note.lines().next() == Some(origin));
        let since: Vec<_> = since.iter().filter(|(_, note)| !is_of_another(note)).collect();
        let mut check = || {
            let extends = check_history(&mut audit, &since, &memory)?;
            let cosigned =
                audit.check_witnessed(&witnessed, &trust, args.allow_behind).map_err(|error| match error {
                    AuditError::Fault(Fault { kind: FaultKind::Rollback, .. }) if !args.allow_behind => anyhow!(error)
                        .context("it was cut, or this copy is behind; give its URL, or pass --allow-behind"),
                    error => error.into(),
                })?;
            let seen = cosigned.iter().filter(|line| line.checked).map(|line| line.entries).max();
            let not_cosigned = audit.size() - seen.unwrap_or(0);
            if has_several {
                auditor.begin_log(audit.origin())?;
            }
            Ok(WholeLog { extends, cosigned, not_cosigned, ..check_entries(&mut audit, &mut auditor, &memory)? })
        };
        logs.push(check().map_err(|error| blame(place, error))?);
    }
    let content = auditor.finish()?;
    Ok(Findings {
        verified: content.fault_count == 0,
        logs: if has_several { Logs::Several { logs } } else { Logs::One(Box::new(logs.remove(0))) },
        not_audited: trust
            .origins()
            .filter(|origin| !origins.iter().any(|own| own == origin))
            .map(String::from)
            .collect(),
        grid_intensity_g_per_kwh: args.grid_intensity,
        content,
    })
}

fn check_entries(audit: &mut Audit<'_>, auditor: &mut Auditor, memory: &Memory) -> Result<WholeLog> {
    let (progress, mut entries_by_type) =
        (ProgressBar::new(audit.size()).with_finish(ProgressFinish::AndClear), BTreeMap::new());
    audit.check_entries(|entry| {
        auditor.add(&entry)?;
        *entries_by_type.entry(entry.predicate_type).or_default() += 1;
        progress.inc(1);
        anyhow::Ok(())
    })?;
    drop(progress);

    // A log with an entry out of place is never the next audit's measure. One with a false claim is, so
    // that the claim cannot be taken back unseen.
    let (origin, checkpoint) = (audit.origin().to_owned(), audit.checkpoint().to_owned());
    let path = memory.path(&origin).display().to_string();
    let kept = memory.keep(&origin, &checkpoint);
    if let Err(error) = &kept {
        eprintln!("warning: cannot remember the checkpoint in {path}: {error}; pass --state DIR");
    }
    let (entries, remembered_in) = (audit.size(), kept.is_ok().then_some(path));
    Ok(WholeLog {
        origin,
        entries,
        entries_by_type,
        checkpoint,
        extends: Vec::new(),
        cosigned: Vec::new(),
        not_cosigned: entries,
        remembered_in,
    })
}

fn source(place: &Path, token: Option<String>, memory: &Memory) -> Result<Box<dyn Source>> {
    if let Some(url) = place.to_str().filter(|log| log.starts_with("http://") || log.starts_with("https://")) {
        return Ok(Box::new(Remote::find(url, token)?));
    }
    if !place.join("checkpoint").exists() {
        let log = place.display();
        bail!("{log} has no checkpoint; give a folder written by `joulemux log export DIR`, or an http(s) URL");
    }
    memory.check_outside(place)?;
    Ok(Box::new(Folder(place.into())))
}

fn check_history(audit: &mut Audit<'_>, since: &[&(&PathBuf, String)], memory: &Memory) -> Result<Vec<Earlier>> {
    let mut extends = Vec::new();
    for (path, note) in since {
        let file = path.display().to_string();
        let entries = audit.check_extends(note).with_context(|| format!("against the checkpoint in {file}"))?;
        extends.push(Earlier { file, entries });
    }
    if let Some(note) = memory.recall(audit.origin())? {
        let file = memory.path(audit.origin()).display().to_string();
        let context = || format!("against the last audit's checkpoint in {file} (another --state DIR starts afresh)");
        extends.push(Earlier { entries: audit.check_extends(&note).with_context(context)?, file });
    }
    Ok(extends)
}

/// A checkpoint file, or the checkpoints in a bundle, a job response or an audit's JSON.
fn read_checkpoints(path: &Path) -> Result<Vec<String>> {
    let bytes = read(path)?;
    let Ok(json) = serde_json::from_slice::<Value>(&bytes) else {
        return Ok(vec![String::from_utf8_lossy(&bytes).into_owned()]);
    };
    let note = |json: &Value| {
        let note = json.get("receipt").unwrap_or(json).pointer(NOTE_IN_BUNDLE).or(json.get("checkpoint"));
        note?.as_str().map(String::from)
    };
    let logs =
        json["logs"].as_array().filter(|logs| !logs.is_empty()).map_or(std::slice::from_ref(&json), Vec::as_slice);
    let notes = logs.iter().map(note).collect::<Option<_>>();
    notes.with_context(|| format!("{} is neither a checkpoint nor a receipt", path.display()))
}

impl Logs {
    fn all(&self) -> &[WholeLog] {
        match self {
            Self::One(log) => std::slice::from_ref(log),
            Self::Several { logs } => logs,
        }
    }
}

/// What an audit of a cluster has left out.
fn caveats(Findings { logs, not_audited, .. }: &Findings) -> Vec<String> {
    let others = (!not_audited.is_empty()).then(|| {
        format!(
            "The trust folder has other logs: {}. Give them too, or what they cosigned is not checked, and an \
             attempt whose job ended there may count as a job.",
            not_audited.join(", ")
        )
    });
    let behind = logs.all().iter().filter_map(|WholeLog { origin, entries, cosigned, .. }| {
        let seen = cosigned.iter().filter(|line| !line.checked).map(|line| line.entries).max()?;
        Some(format!("{origin} has had {seen} entries, and this copy has {entries}. Audit the rest another time."))
    });
    others.into_iter().chain(behind).collect()
}

fn describe(findings: &Findings) -> String {
    let logs = findings.logs.all();
    let subject = if logs.len() == 1 { "The log is" } else { "The logs are" };
    let headline = match findings.verified {
        true => format!("{subject} valid."),
        false => format!("{subject} NOT valid: the entries are signed and in place, but they cannot all be true."),
    };
    [headline]
        .into_iter()
        .chain(logs.iter().map(describe_log))
        .chain(caveats(findings))
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn describe_log(log: &WholeLog) -> String {
    let mut rows = vec![("log", log.origin.clone()), ("entries", log.entries.to_string())];
    rows.extend(
        log.entries_by_type.iter().map(|(name, count)| ("", format!("{count} {}", report::text(&json!(name))))),
    );
    let earlier =
        |Earlier { file, entries }: &Earlier| ("extends", format!("the checkpoint of size {entries} in {file}"));
    rows.extend(log.extends.iter().map(earlier));
    let cosigned: Vec<_> = log.cosigned.iter().filter(|line| line.checked).collect();
    if log.extends.is_empty() && cosigned.is_empty() {
        rows.push(("extends", "no earlier checkpoint was at hand, so a rollback or a fork would not show".into()));
    }
    rows.extend(cosigned.iter().map(|line| ("cosigned", format!("at size {} by {}", line.entries, line.witness))));
    if !cosigned.is_empty() && log.not_cosigned > 0 {
        rows.push(("", format!("the last {} entries by nobody", log.not_cosigned)));
    }
    rows.extend(log.remembered_in.iter().map(|file| ("remembered", format!("in {file}"))));
    report::table(&rows.into_iter().map(|(label, value)| vec![label.into(), value]).collect::<Vec<_>>())
}
