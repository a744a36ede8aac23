//! `joulemux verify`.

use std::path::PathBuf;

use anyhow::Result;
use joulemux_audit::{LogEntry, PassedCheck, Verification, VerificationError, verify};
use joulemux_protocol::{EntryHeader, EntryKind, Receipt};
use joulemux_receipts::{Trust, VerifiedEntry};
use serde::Serialize;
use serde_json::Value;

use crate::cli::io::{print, print_json, read};
use crate::cli::report::{self, joules, labelled, name, printable, table};
use crate::cli::settings::Settings;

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

/// What `--json` prints.
#[derive(Serialize)]
#[serde(untagged)]
enum VerifyJson<'a> {
    Valid {
        verified: bool,
        kind: EntryKind,
        checks: Vec<PassedCheck>,
        output_checked: bool,
        key_id: &'a str,
        origin: &'a str,
        log_index: u64,
        /// As it was signed, with any fields that this version does not know.
        predicate: &'a Value,
        limits: String,
    },
    Invalid {
        verified: bool,
        error: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        check: Option<&'static str>,
    },
}

impl<'a> VerifyJson<'a> {
    fn new(outcome: &'a Result<Verification, VerificationError>) -> Self {
        match outcome {
            Ok(verified) => Self::Valid {
                verified: true,
                kind: verified.kind,
                checks: all_checks(verified),
                output_checked: verified.output_checked,
                key_id: &verified.signed.key_id,
                origin: &verified.signed.origin,
                log_index: verified.signed.log_index,
                predicate: &verified.signed.predicate,
                limits: LIMITS.replace('\n', " "),
            },
            Err(error) => {
                let check = match error {
                    VerificationError::Content(failed) => Some(failed.name),
                    VerificationError::Bundle(_) => None,
                };
                Self::Invalid { verified: false, error: error.to_string(), check }
            }
        }
    }
}

pub(super) fn run(settings: &Settings, args: &Args) -> Result<()> {
    let trust = Trust::load(&args.trust)?;
    let output = args.output.as_deref().map(read).transpose()?;
    let outcome = verify(&read(&args.file)?, &trust, output.as_deref());
    if settings.json {
        print_json(&VerifyJson::new(&outcome))?;
    }
    let verified = outcome?;
    if !settings.json {
        print(describe(&verified))?;
    }
    Ok(())
}

/// Every check that was passed, in order.
fn all_checks(verified: &Verification) -> Vec<PassedCheck> {
    let VerifiedEntry { key_id, origin, log_index, tree_size, .. } = &verified.signed;
    let mut checks = vec![
        PassedCheck { name: "signature", detail: format!("by the trusted key {key_id}") },
        PassedCheck { name: "log", detail: format!("entry {log_index} of {tree_size} in {origin}") },
    ];
    checks.extend_from_slice(&verified.checks);
    if verified.output_checked {
        checks.push(PassedCheck { name: "output", detail: "matches the receipt".into() });
    }
    checks
}

fn describe(verified: &Verification) -> String {
    let mut checks = Vec::new();
    for PassedCheck { name, detail } in all_checks(verified) {
        checks.push(vec!["ok".into(), name.into(), detail]);
    }
    if let LogEntry::Receipt(receipt) = &verified.entry
        && receipt.error.is_none()
        && !verified.output_checked
    {
        checks.push(vec!["--".into(), "output".into(), "not checked; pass --output FILE".into()]);
    }
    let headline = match verified.kind {
        EntryKind::Receipt => "The receipt is valid.".into(),
        kind => format!("The entry is valid. It is {}.", kind.description()),
    };
    format!("{headline}\n\n{}\n\n{}\n\n{LIMITS}", table(&entry_rows(&verified.entry)), table(&checks))
}

fn entry_rows(entry: &LogEntry) -> Vec<Vec<String>> {
    match entry {
        LogEntry::Receipt(receipt) => receipt_rows(receipt),
        LogEntry::CrossCheck(check) => header_rows(
            &check.header,
            [
                ("fabric", Some(check.fabric.clone())),
                ("job", Some(check.job_id.clone())),
                ("status", Some(name(check.status))),
                ("energy", Some(joules(check.energy.total_uj))),
                ("method", Some(name(check.energy.method))),
            ],
        ),
        LogEntry::Calibration(calibration) => header_rows(
            &calibration.header,
            [("fabric", Some(calibration.fabric.clone())), ("operation", Some(name(calibration.operation)))],
        ),
        LogEntry::Meter(meter) => header_rows(
            &meter.header,
            [("domain", Some(meter.statement.domain.clone())), ("energy", Some(joules(meter.statement.energy_uj)))],
        ),
        LogEntry::Admission(admission) => header_rows(
            &admission.header,
            [
                ("fabric", Some(admission.fabric.clone())),
                ("status", Some(name(admission.status))),
                ("reason", admission.reason.clone()),
            ],
        ),
        LogEntry::Quarantine(quarantine) => header_rows(
            &quarantine.header,
            [
                ("fabric", Some(quarantine.fabric.clone())),
                ("job", quarantine.job_id.clone()),
                ("reason", Some(quarantine.reason.clone())),
            ],
        ),
        LogEntry::Settlement(settlement) => header_rows(&settlement.header, [("job", Some(settlement.job_id.clone()))]),
        LogEntry::KeyRotation(rotation) => present_rows([
            ("entry", Some(rotation.id.clone())),
            ("old key", Some(rotation.old_key.key_id().into())),
            ("new key", Some(rotation.new_key.key_id().into())),
            ("made", Some(rotation.rotated_at.clone())),
        ]),
    }
}

fn receipt_rows(receipt: &Receipt) -> Vec<Vec<String>> {
    let mut rows = match receipt {
        Receipt {
            id, fabric: Some(fabric), route: Some(route), energy: Some(energy), timing: Some(timing), ..
        } => report::job_rows(id, fabric, route, energy, *timing),
        Receipt { id, .. } => labelled([("job", printable(id))]),
    };
    let after_id = present_rows([
        ("node", receipt.node.clone()),
        ("attempt", receipt.attempt.map(|number| number.to_string())),
        ("caller", Some(receipt.caller.clone())),
        ("nonce", receipt.nonce.clone()),
        ("model", receipt.model.as_ref().map(|model| model.name.clone())),
        ("error", receipt.error.map(|error| error.code.to_string())),
    ]);
    rows.splice(1..1, after_id);
    rows
}

/// A label, and its value if the entry has one.
type OptionalRow = (&'static str, Option<String>);

/// An entry's own rows, between those of its header.
fn header_rows(header: &EntryHeader, own: impl IntoIterator<Item = OptionalRow>) -> Vec<Vec<String>> {
    let mut rows = vec![("entry", Some(header.id.clone())), ("node", header.node.clone())];
    rows.extend(own);
    rows.push(("made", Some(header.finished_at.to_string())));
    present_rows(rows)
}

fn present_rows(rows: impl IntoIterator<Item = OptionalRow>) -> Vec<Vec<String>> {
    labelled(rows.into_iter().filter_map(|(label, value)| Some((label, printable(&value?)))))
}
