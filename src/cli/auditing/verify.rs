//! `joulemux verify`.

use std::path::PathBuf;

use anyhow::Result;
use joulemux_engine::{Check, CheckedReceipt, EntryKind, VerificationError, verify_receipt};
use joulemux_receipts::Trust;
use serde_json::{Value, json};

use crate::cli::settings::Settings;
use crate::cli::{print, read, report};

const LIMITS: &str = "\
This shows that the holder of the key made and logged a claim that is consistent and possible. It does not show that
the readings, the predictions, the clock or the device are as claimed, or that every job was logged. `joulemux replay`
checks a job's output; `joulemux audit` checks cited calibrations and quarantines, and the joules against the meters.";

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// A receipt or another entry's bundle, or a job response that holds one
    file: PathBuf,
    /// A folder written by `joulemux keys export`
    #[arg(long, value_name = "DIR")]
    trust: PathBuf,
    /// Also check that this .npy file or transcript is the job's output
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(super) fn run(settings: &Settings, args: &Args) -> Result<()> {
    let (trust, output) = (Trust::load(&args.trust)?, args.output.as_deref().map(read).transpose()?);
    let checked = verify_receipt(&read(&args.file)?, &trust, output.as_deref());
    if settings.json
        && let Err(error) = &checked
    {
        let mut failure = json!({"verified": false, "error": error.to_string()});
        if let VerificationError::Content(failed) = error {
            failure["check"] = failed.name.into();
        }
        print(failure)?;
    }
    let checked = checked?;
    let (checks, CheckedReceipt { receipt, kind, output_checked, .. }) = (checks(&checked), checked);
    if settings.json {
        return print(json!({
            "verified": true,
            "kind": kind,
            "checks": checks,
            "output_checked": output_checked,
            "key_id": receipt.key_id,
            "origin": receipt.origin,
            "log_index": receipt.log_index,
            "predicate": receipt.predicate,
            "limits": LIMITS.replace('\n', " "),
        }));
    }
    let mut rows: Vec<_> = checks.into_iter().map(|check| vec!["ok".into(), check.name.into(), check.detail]).collect();
    let (headline, claims) = if kind == EntryKind::Receipt {
        if !output_checked && receipt.predicate.get("error").is_none() {
            rows.push(vec!["--".into(), "output".into(), "not checked; pass --output FILE".into()]);
        }
        ("The receipt is valid.".into(), job_rows(&receipt.predicate))
    } else {
        (format!("The entry is valid. It is {}.", kind.description()), entry_rows(&receipt.predicate))
    };
    print(format!("{headline}\n\n{}\n\n{}\n\n{LIMITS}", report::table(&claims), report::table(&rows)))
}

/// Every check that was passed, in order.
fn checks(CheckedReceipt { receipt, checks, output_checked, .. }: &CheckedReceipt) -> Vec<Check> {
    let place = format!("entry {} of {} in {}", receipt.log_index, receipt.tree_size, receipt.origin);
    let proofs = [("signature", format!("by the trusted key {}", receipt.key_id)), ("log", place)];
    let output = output_checked.then(|| ("output", "matches the receipt".into()));
    let check = |(name, detail)| Check { name, detail };
    proofs.into_iter().map(check).chain(checks.iter().cloned()).chain(output.map(check)).collect()
}

/// A row for each of these fields that the predicate has.
fn rows(predicate: &Value, fields: &[(&str, &str)]) -> Vec<Vec<String>> {
    let row = |(label, pointer): &(&str, &str)| {
        let value = predicate.pointer(pointer).filter(|value| !value.is_null())?;
        Some(vec![
            label.to_string(),
            if pointer.ends_with("_uj") { report::quantity(value, "J") } else { report::text(value) },
        ])
    };
    fields.iter().filter_map(row).collect()
}

fn job_rows(predicate: &Value) -> Vec<Vec<String>> {
    let mut all =
        if predicate.get("route").is_some() { report::job_rows(predicate) } else { rows(predicate, &[("job", "/id")]) };
    let more = [
        ("node", "/node"),
        ("attempt", "/attempt"),
        ("caller", "/caller"),
        ("nonce", "/nonce"),
        ("model", "/model/name"),
        ("error", "/error/code"),
    ];
    all.splice(1..1, rows(predicate, &more));
    all
}

fn entry_rows(predicate: &Value) -> Vec<Vec<String>> {
    let fields = [
        ("entry", "/id"),
        ("node", "/node"),
        ("fabric", "/fabric"),
        ("domain", "/domain"),
        ("job", "/job_id"),
        ("operation", "/operation"),
        ("status", "/status"),
        ("reason", "/reason"),
        ("energy", "/energy_uj"),
        ("energy", "/energy/total_uj"),
        ("method", "/energy/method"),
        ("old key", "/old_key/id"),
        ("new key", "/new_key/id"),
        ("made", "/finished_at"),
        ("made", "/rotated_at"),
    ];
    rows(predicate, &fields)
}
