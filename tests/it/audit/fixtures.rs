//! What earlier versions wrote must still open, verify, audit and replay.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use joulemux_receipts::AuditedEntry;
use joulemux_testing::need;
use serde_json::{Value, json};

use super::{History, exported_entries, files_in, fixture_sets, read_json};
use crate::support::{Machine, need_program, statement};

pub(super) fn copy_of(set: &Path) -> Machine {
    copy_into(Machine::without_drivers(), set)
}

/// Git does not keep the keys' mode, and the recorded jobs are long past their lifetime.
pub(super) fn copy_into(machine: Machine, set: &Path) -> Machine {
    let machine = machine.with("JOULEMUX_JOB_LIFETIME_S", "4000000000").with("JOULEMUX_CACHE", "cache");
    assert!(Command::new("cp").arg("-R").arg(set.join(".")).arg(machine.path("")).status().unwrap().success());
    for key in files_in(&machine.path("data/keys")) {
        fs::set_permissions(key, fs::Permissions::from_mode(0o600)).unwrap();
    }
    machine
}

/// The files in one of a set's folders whose names end so, relative to the set.
pub(super) fn named(machine: &Machine, folder: &str, ending: &str) -> Vec<String> {
    let name = |path: std::path::PathBuf| format!("{folder}/{}", path.file_name().unwrap().display());
    files_in(&machine.path(folder)).into_iter().map(name).filter(|name| name.ends_with(ending)).collect()
}

#[test]
fn every_recorded_entry_verifies_and_every_recorded_log_passes() {
    for machine in fixture_sets().iter().map(|set| copy_of(set)) {
        let mut kinds = BTreeSet::new();
        for file in [named(&machine, "jobs", ".response.json"), named(&machine, "entries", ".json")].concat() {
            let found = machine.json(&format!("verify {file} --trust trust"));
            assert_eq!(found["output_checked"], file.starts_with("jobs") && !file.contains("by-ref"), "{file}");
            kinds.insert(found["kind"].as_str().unwrap().to_owned());
            let (text, _) = machine.expect(0, &format!("verify {file} --trust trust"));
            assert!(
                text.contains(" is valid.") && text.contains("It does not show") && !text.contains("null"),
                "{text}"
            );
        }
        assert!(kinds.len() >= 7, "{kinds:?}");
        let wrong = read_json(&machine.path("jobs/wrong.response.json"))["id"].take();
        let report = machine.json("audit export --trust trust");
        assert!(report["in_doubt"][0]["job_ids"].as_array().unwrap().contains(&wrong), "{report}");
        assert_eq!(report["unknown_entries"], 0);
    }
}

#[test]
fn every_recorded_generation_replays_from_its_transcript() {
    for machine in fixture_sets().iter().map(|set| copy_of(set)) {
        let mut models = BTreeSet::new();
        for response in named(&machine, "jobs", ".response.json") {
            let request = read_json(&machine.path(&response.replace("response", "request")));
            let Some(model) = request["model"].as_str() else { continue };
            machine.expect(0, &format!("replay {response} --trust trust --model {model}"));
            models.insert(model.to_owned());
        }
        assert_eq!(models.len(), 3);
    }
}

#[test]
fn every_recorded_job_replays_from_its_request_but_the_wrong_one() {
    for machine in fixture_sets().iter().map(|set| copy_of(set)) {
        for response in named(&machine, "jobs", ".response.json") {
            let request = response.replace("response", "request");
            let input = if response.contains("stored") { " --input jobs/weight.npy" } else { "" };
            let output = machine.command(&format!("replay {response} {request} --trust trust --json{input}")).output();
            let verdict: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
            // Today such a request may ask for other tokens or settings than it did.
            let has_changed =
                ["quirky", "special-in-message", "negative-seed"].iter().any(|case| response.contains(case));
            let is_right = match verdict["differs"].as_str() {
                None => verdict["replayed"] == true && !response.contains("wrong"),
                Some("output") => response.contains("wrong"),
                Some(what) => what == "input" && has_changed,
            };
            assert!(is_right, "{response}: {verdict}");
        }
    }
}

#[test]
fn cosign_accepts_every_recorded_entry_with_the_key_of_its_time_alone() {
    if !need_program("cosign", "cosign", "version") {
        return;
    }
    for machine in fixture_sets().iter().map(|set| copy_of(set)) {
        let mut keys = files_in(&files_in(&machine.path("trust/keys"))[0]);
        keys.retain(|key| key.extension().is_some_and(|extension| extension == "pem"));
        let mut used = BTreeSet::new();
        for file in [named(&machine, "jobs", ".response.json"), named(&machine, "entries", ".json")].concat() {
            let file = read_json(&machine.path(&file));
            let bundle = file.get("receipt").unwrap_or(&file);
            fs::write(machine.path("bundle.json"), bundle.to_string()).unwrap();
            let statement: Value = serde_json::from_str(&statement(bundle)).unwrap();
            let accepts = |key: &&std::path::PathBuf| {
                let mut cosign = Command::new("cosign");
                cosign.current_dir(machine.path("")).args(["verify-blob-attestation", "--key"]).arg(key);
                cosign
                    .args("--trusted-root trust/trusted_root.json --bundle bundle.json --digestAlg sha256".split(' '));
                cosign.args(["--type", statement["predicateType"].as_str().unwrap()]);
                cosign.args(["--digest", statement["subject"][0]["digest"]["sha256"].as_str().unwrap()]);
                cosign.output().unwrap().status.success()
            };
            let accepted: Vec<_> = keys.iter().filter(accepts).collect();
            assert_eq!(accepted.len(), 1, "{}", statement["predicate"]["id"]);
            used.insert(accepted[0]);
        }
        assert_eq!(used.len(), 2);
    }
}

/// Prints why each `[kind, predicate]` on its input does not fit, or an empty line.
const VALIDATE: &str = r##"
import json, sys, jsonschema
schema = json.load(open(sys.argv[1], encoding="utf-8"))
jsonschema.Draft202012Validator.check_schema(schema)
for kind, predicate in json.load(sys.stdin):
    own = schema if kind == "receipt" else {"$ref": "#/$defs/" + kind, "$defs": schema["$defs"]}
    error = jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(own).iter_errors(predicate))
    print(f"{kind} {error.json_path}: {error.message!a}" if error else "")
"##;

fn schema_errors(predicates: &[Value]) -> Option<Vec<String>> {
    let python = || Command::new("python3");
    let is_installed = python().args(["-c", "import jsonschema"]).output().is_ok_and(|output| output.status.success());
    if !need("jsonschema", is_installed) {
        return None;
    }
    let schema = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/receipt.schema.json");
    let mut child =
        python().args(["-c", VALIDATE, schema]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(json!(predicates).to_string().as_bytes()).unwrap();
    let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(output.lines().count(), predicates.len());
    Some(output.lines().filter(|line| !line.is_empty()).map(String::from).collect())
}

#[track_caller]
pub(super) fn assert_fits_schema(entries: &[AuditedEntry]) {
    let pair = |entry: &AuditedEntry| {
        json!([entry.predicate_type.split(':').nth(2), serde_json::from_str::<Value>(&entry.predicate).unwrap()])
    };
    assert_eq!(schema_errors(&entries.iter().map(pair).collect::<Vec<_>>()).unwrap_or_default(), [""; 0]);
}

#[test]
fn the_schema_fits_every_recorded_entry_and_no_receipt_without_its_evidence() {
    for set in fixture_sets() {
        assert_fits_schema(&exported_entries(&set));
    }
    let history = History::recorded();
    let without = |(job, parent, field): (&str, &str, &str)| {
        let mut predicate = history.0[history.job(job)].predicate.clone();
        predicate.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(field).unwrap();
        json!(["receipt", predicate])
    };
    let lacking = [
        ("estimated", "", "route"),
        ("estimated", "/energy/parts/0", "active_mw"),
        ("calibrated", "/energy/parts/0", "calibration"),
        ("measured", "/energy/parts/0/share/window", "readings"),
        ("greedy", "", "model"),
    ];
    let errors = schema_errors(&lacking.map(without));
    assert!(errors.as_ref().is_none_or(|errors| errors.len() == lacking.len()), "{errors:?}");
}
