//! Entries that another version signed.

use std::collections::BTreeSet;

use joulemux_audit::{Auditor, Difference, LogEntry, ReplayError, ReplayFiles, TotalsQuery, replay, verify};
use joulemux_protocol::EntryKind;
use joulemux_receipts::{Audit, AuditError, AuditedEntry, ExportFolder, Log, LogStatement, Trust};
use serde_json::{Value, json};

use crate::repository_path;

fn recorded_entries() -> Vec<AuditedEntry> {
    let folder = repository_path("tests/fixtures/8c39b92");
    let export = ExportFolder(folder.join("export"));
    let trust = Trust::load(&folder.join("trust")).unwrap();
    let mut entries = Vec::new();
    let mut audit = Audit::open(&export, &trust).unwrap();
    let checked = audit.check_entries(|entry| {
        entries.push(entry);
        Ok::<_, AuditError>(())
    });
    checked.unwrap();
    entries
}

fn read(kind: EntryKind, predicate: &str) -> LogEntry {
    LogEntry::read(kind, &mut serde_json::Deserializer::from_str(predicate)).unwrap()
}

fn statement_like(recorded: &AuditedEntry, predicate: Value) -> LogStatement {
    LogStatement {
        id: predicate["id"].as_str().unwrap().into(),
        kind: EntryKind::of(&recorded.predicate_type).unwrap().name(),
        subject_name: recorded.subject_name.clone(),
        subject_sha256: recorded.subject_sha256,
        predicate,
    }
}

#[test]
fn every_recorded_entry_is_written_again_byte_for_byte() {
    let mut kinds = BTreeSet::new();
    for recorded in recorded_entries() {
        let kind = EntryKind::of(&recorded.predicate_type).unwrap();
        let written = serde_json::to_value(read(kind, &recorded.predicate)).unwrap();
        assert_eq!(written, serde_json::from_str::<Value>(&recorded.predicate).unwrap());
        assert_eq!(statement_like(&recorded, written).digest().unwrap(), recorded.digest, "{}", recorded.predicate);
        kinds.insert(kind.name());
    }
    assert_eq!(kinds.len(), EntryKind::ALL.len() - 1, "only a cluster logs a settlement");
}

/// The recorded log is of one machine, so these have the fields that 8c39b92 wrote in a cluster.
#[test]
fn the_entries_of_a_cluster_are_written_again_unchanged() {
    let entries = recorded_entries();
    let recorded_with = |kind: EntryKind, fields: Value| {
        let recorded = entries.iter().find(|entry| EntryKind::of(&entry.predicate_type) == Some(kind)).unwrap();
        let mut predicate: Value = serde_json::from_str(&recorded.predicate).unwrap();
        predicate.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        (kind, predicate)
    };
    let attempts = ["chosen", "lost", "declined", "spent", "beaten"]
        .map(|ending| json!({"node": "b", "attempt": 1, "sent_by": "a", "fabric": "b/cpu", "ending": ending}));
    let settlement = json!({
        "id": "7.settlement", "job_id": "7", "caller": "ada", "node": "a", "attempts": attempts,
        "software": "joulemux 0.1.0", "finished_at": "2026-01-31T12:00:00.000001Z",
    });
    let claimed = format!("sha256:{}", "0".repeat(64));
    for (kind, predicate) in [
        (EntryKind::Settlement, settlement),
        recorded_with(EntryKind::Receipt, json!({"node": "b", "attempt": 2, "sent_by": "a"})),
        recorded_with(EntryKind::CrossCheck, json!({"node": "b", "sent_by": "a", "caller": "ada", "claimed": claimed})),
        recorded_with(EntryKind::Meter, json!({"node": "b", "baseline": null})),
    ] {
        assert_eq!(serde_json::to_value(read(kind, &predicate.to_string())).unwrap(), predicate);
    }
}

/// A recorded product's receipt, with these fields in place of its own.
fn edited_receipt(fields: Value) -> AuditedEntry {
    let recorded = recorded_entries().into_iter().find(|entry| entry.subject_name == "output.npy").unwrap();
    let mut predicate: Value = serde_json::from_str(&recorded.predicate).unwrap();
    predicate.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    AuditedEntry { predicate: predicate.to_string(), ..recorded }
}

fn sign(entry: &AuditedEntry) -> (String, Trust) {
    let data_dir = tempfile::tempdir().unwrap();
    let log = Log::open(data_dir.path()).unwrap();
    let bundle =
        log.append(statement_like(entry, serde_json::from_str(&entry.predicate).unwrap())).unwrap().to_string();
    (bundle, log.public_keys().trust())
}

#[test]
fn a_record_of_another_shape_is_laid_to_a_later_version_if_it_names_one() {
    for (fields, message) in [
        (json!({"routing_rule_version": 999, "policy": "thrifty"}), "route check failed: it was routed by rule 999"),
        (json!({"arithmetic_version": 999, "op": "conv"}), "content check failed: it was computed in arithmetic 999"),
        (json!({"route": {"fabric": 7}}), "route check failed: route.fabric: invalid type"),
        (json!({"op": "conv"}), "content check failed: op: unknown variant"),
    ] {
        let entry = edited_receipt(fields);
        let (bundle, trust) = sign(&entry);
        let error = verify(bundle.as_bytes(), &trust, None).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");

        let mut auditor = Auditor::new(TotalsQuery::default()).unwrap();
        auditor.add(&entry).unwrap();
        assert_eq!(auditor.finish().unwrap().faults[0].detail, error);
    }
}

#[test]
fn a_replay_names_an_unknown_arithmetic_whatever_the_rest_of_the_receipt() {
    let (bundle, trust) = sign(&edited_receipt(json!({"arithmetic_version": 999, "op": "conv"})));
    let files = ReplayFiles { response: bundle.as_bytes(), ..ReplayFiles::default() };
    let error = replay(files, &trust, || unreachable!("there is nothing to compute"), &|_| {}).unwrap_err();
    assert!(matches!(error, ReplayError::Differs(Difference::ArithmeticVersion, _)), "{error}");
    assert!(error.to_string().contains("the receipt has 999"), "{error}");
}
