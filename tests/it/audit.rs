//! What `verify` and `audit` make of the entries' content: honest ones, and lies that are correctly signed.

mod balance;
mod fixtures;
mod forged;
mod honest;
mod served;
mod totals;
mod upgrade;

use std::fs;
use std::path::{Path, PathBuf};

use joulemux_audit::{AuditReport, Auditor, TotalsQuery};
use joulemux_kernels::random::random64;
use joulemux_protocol::EntryKind;
use joulemux_receipts::{Audit, AuditError, AuditedEntry, ExportFolder, Log, LogStatement, Trust};
use serde_json::Value;

use crate::support::Machine;

/// Each set that `tests/fixtures/make.py` has recorded, the oldest first.
fn fixture_sets() -> Vec<PathBuf> {
    let mut sets = files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"));
    sets.retain(|set| set.join("data").exists());
    assert!(!sets.is_empty());
    sets
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    paths.sort();
    paths
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The entries of a folder that holds `export` and `trust`.
fn exported_entries(folder: &Path) -> Vec<AuditedEntry> {
    let export = ExportFolder(folder.join("export"));
    let trust = Trust::load(&folder.join("trust")).unwrap();
    let mut entries = Vec::new();
    let keep = |entry| {
        entries.push(entry);
        Ok::<_, AuditError>(())
    };
    Audit::open(&export, &trust).unwrap().check_entries(keep).unwrap();
    entries
}

#[track_caller]
pub(crate) fn assert_export_fits_schema(folder: &Path) {
    fixtures::assert_fits_schema(&exported_entries(folder));
}

/// A real log, to be edited and signed again.
#[derive(Clone)]
struct History(Vec<LogStatement>);

impl History {
    fn recorded() -> Self {
        let mut statements = Vec::new();
        for entry in exported_entries(&fixture_sets()[0]) {
            let AuditedEntry { predicate_type, subject_name, subject_sha256, predicate, .. } = entry;
            let kind = EntryKind::of(&predicate_type).unwrap();
            // It names the recorded keys, and the log is signed again with others.
            if kind == EntryKind::KeyRotation {
                continue;
            }
            let predicate: Value = serde_json::from_str(&predicate).unwrap();
            let id = predicate["id"].as_str().unwrap().into();
            statements.push(LogStatement { id, kind: kind.name(), subject_name, subject_sha256, predicate });
        }
        Self(statements)
    }

    /// The place of one of the recorded jobs.
    fn job(&self, name: &str) -> usize {
        let response = read_json(&fixture_sets()[0].join(format!("jobs/{name}.response.json")));
        self.0.iter().position(|entry| response["id"] == entry.id).unwrap()
    }

    fn first(&self, kind: &str) -> usize {
        self.0.iter().position(|entry| entry.kind == kind).unwrap()
    }

    /// Appends an entry again under another id, and returns its predicate.
    fn repeat(&mut self, index: usize) -> &mut Value {
        let mut copy = LogStatement { id: format!("copy-{}", self.0.len()), ..self.0[index].clone() };
        copy.predicate["id"] = copy.id.clone().into();
        self.0.push(copy);
        &mut self.0.last_mut().unwrap().predicate
    }

    /// Signs it with new keys, and leaves `trust`, `export` and each entry's bundle as `N.json`.
    fn sign(&self) -> Machine {
        let machine = Machine::without_drivers();
        let log = Log::open(&machine.path("data")).unwrap();
        for (index, statement) in self.0.iter().enumerate() {
            fs::write(machine.path(&format!("{index}.json")), log.append(statement.clone()).unwrap().to_string())
                .unwrap();
        }
        log.public_keys().export(&machine.path("trust")).unwrap();
        log.reader().export(&machine.path("export")).unwrap();
        machine
    }

    /// Audits it without signatures, which is far quicker, and allows what our own log would refuse to sign.
    fn audit(&self) -> AuditReport {
        let mut auditor = Auditor::new(TotalsQuery::default()).unwrap();
        for (index, statement) in (0..).zip(&self.0) {
            let entry = AuditedEntry {
                index,
                digest: if statement.kind == "calibration" { statement.digest().unwrap_or_default() } else { [0; 32] },
                key_id: String::new(),
                predicate_type: format!("urn:joulemux:{}:v1", statement.kind),
                subject_name: statement.subject_name.clone(),
                subject_sha256: statement.subject_sha256,
                predicate: statement.predicate.to_string(),
            };
            auditor.add(&entry).unwrap();
        }
        auditor.finish().unwrap()
    }

    /// The first fault that the binary finds in the signed log.
    #[track_caller]
    fn signed_fault(&self) -> (String, usize) {
        let (stdout, stderr) = self.sign().expect(1, "audit export --trust trust --json");
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert!(report["verified"] == false && stderr.contains(report["error"].as_str().unwrap()), "{stderr}");
        (report["fault"].as_str().unwrap().into(), report["entry"].as_u64().unwrap() as usize)
    }
}

/// Draws numbers that are the same on every run.
struct Draws {
    seed: u64,
    count: u64,
}

impl Draws {
    fn new(seed: u64) -> Self {
        Self { seed, count: 0 }
    }

    fn below(&mut self, end: u64) -> u64 {
        let drawn = random64(self.seed, self.count);
        self.count += 1;
        drawn % end
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len() as u64) as usize]
    }
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// Gives a job of one part another power and time, and every figure that follows from them.
fn charge(receipt: &mut Value, active_mw: u64, time_ns: u64) {
    let part = &mut receipt["energy"]["parts"][0];
    part["active_mw"] = active_mw.into();
    part["time_ns"] = time_ns.into();
    let at = |power_mw: u64| (power_mw * time_ns).div_ceil(1_000_000).max(1);
    let figures = [
        ("above_idle_uj", at(active_mw)),
        ("total_uj", at(active_mw + number(&part["idle_mw"]))),
        ("uncertainty_uj", (at(active_mw) * number(&part["uncertainty_percent"])).div_ceil(100)),
    ];
    for (name, energy_uj) in figures {
        receipt["energy"]["parts"][0][name] = energy_uj.into();
        receipt["energy"][name] = energy_uj.into();
    }
}

/// Moves a job to the first hour of 1970.
fn schedule(receipt: &mut Value, started_s: u64, finished_s: u64) {
    let time = |at_s: u64| format!("1970-01-01T00:{:02}:{:02}Z", at_s / 60, at_s % 60);
    receipt["started_at"] = time(started_s).into();
    receipt["finished_at"] = time(finished_s).into();
    receipt["timing"] = serde_json::json!({"queue_us": 1, "run_us": 1});
}
