//! The crate as its users meet it: real folders, real SQLite and real cosign.

mod audit;
mod cosign;
mod edits;
mod forger;
mod keys;
mod list;
mod log;
mod rotation;
mod schemas;
mod tiles;
mod verify;
mod witness;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use joulemux_receipts::{Audit, AuditError, AuditedEntry, ExportFolder, Log, LogStatement, Trust, VerifiedEntry};
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

const OUTPUT: &[u8] = b"the bytes of an output file";

fn statement(id: impl ToString) -> LogStatement {
    LogStatement {
        id: id.to_string(),
        kind: "receipt",
        subject_name: "output.npy".into(),
        subject_sha256: Sha256::digest(OUTPUT).into(),
        // Non-ASCII text tells lengths in bytes from lengths in characters.
        predicate: json!({"id": id.to_string(), "energy_uj": 41, "nonce": "µJ <\"\n\u{1f50b}"}),
    }
}

fn seeded(cases: u32) -> TestRunner {
    TestRunner::new(joulemux_testing::proptest_config(cases))
}

/// RFC 6962's definition, sharing no code with the crate.
fn naive_root(leaves: &[Vec<u8>]) -> Vec<u8> {
    let preimage = match leaves {
        [leaf] => [vec![0], leaf.clone()].concat(),
        _ => {
            let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
            [vec![1], naive_root(left), naive_root(right)].concat()
        }
    };
    Sha256::digest(preimage).to_vec()
}

/// Every file under `dir`, as a sorted list of relative paths.
fn files_in(dir: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            files.extend(files_in(&entry.path()).iter().map(|rest| format!("{name}/{rest}")));
        } else {
            files.push(name);
        }
    }
    files.sort();
    files
}

/// A fresh log with its exported keys.
struct TestLog {
    log: Log,
    trust: Trust,
    root: TempDir,
}

impl TestLog {
    fn new() -> Self {
        Self::open(TempDir::new().unwrap())
    }

    fn open(root: TempDir) -> Self {
        let log = Log::open(&root.path().join("data")).unwrap();
        log.public_keys().export(&root.path().join("trust")).unwrap();
        Self { log, trust: Trust::load(&root.path().join("trust")).unwrap(), root }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    fn append(&self, id: impl ToString) -> String {
        self.log.append(statement(id)).unwrap().to_string()
    }

    fn append_in_order(&self, ids: impl Iterator<Item = usize>) {
        for id in ids {
            self.append(id);
        }
    }

    /// Many threads share commits, so the ids land in any order.
    fn append_all(&self, ids: Range<usize>) {
        thread::scope(|scope| {
            for thread in 0..32 {
                let own = ids.clone().skip(thread).step_by(32);
                scope.spawn(|| self.append_in_order(own));
            }
        });
    }

    /// A second node with the same keys and history, as from a backup.
    fn cloned(&self) -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir_all(root.path().join("data/keys")).unwrap();
        for name in files_in(&self.path("data/keys")) {
            fs::copy(self.path("data/keys").join(&name), root.path().join("data/keys").join(&name)).unwrap();
        }
        self.database().execute("VACUUM INTO ?", [root.path().join("data/log.db").to_str()]).unwrap();
        Self::open(root)
    }

    /// Rotates, and trusts the new export.
    fn rotate(&mut self) {
        self.log.rotate().unwrap().export(&self.path("trust")).unwrap();
        self.trust = Trust::load(&self.path("trust")).unwrap();
    }

    fn export(&self) -> ExportFolder {
        self.log.reader().export(&self.path("export")).unwrap();
        ExportFolder(self.path("export"))
    }

    fn audit(&self, export: &ExportFolder) -> Result<Vec<AuditedEntry>, AuditError> {
        let mut entries = Vec::new();
        Audit::open(export, &self.trust)?.check_entries(|entry| {
            entries.push(entry);
            Ok::<_, AuditError>(())
        })?;
        Ok(entries)
    }

    /// Entries 6 and 7: both have proofs of several hashes.
    fn two_bundles(&self) -> (Value, Value) {
        let mut bundles = (0..8).map(|id| serde_json::from_str(&self.append(id)).unwrap());
        (bundles.nth(6).unwrap(), bundles.next().unwrap())
    }

    fn verified(&self, bundle: &str) -> VerifiedEntry {
        joulemux_receipts::verify(bundle.as_bytes(), &self.trust).unwrap()
    }

    fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("data/log.db")).unwrap()
    }
}
