//! The crate as its users meet it: real folders, real SQLite and real cosign.

mod cosign;
mod edits;
mod keys;
mod log;
mod verify;

use std::path::PathBuf;

use joulemux_receipts::{Log, Statement, Trust, Verified};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

const OUTPUT: &[u8] = b"the bytes of an output file";

fn statement(id: impl ToString) -> Statement {
    Statement {
        id: id.to_string(),
        kind: "receipt",
        subject_name: "output.npy".into(),
        subject_sha256: Sha256::digest(OUTPUT).into(),
        // Non-ASCII text tells lengths in bytes from lengths in characters.
        predicate: json!({"job": id.to_string(), "energy_uj": 41, "nonce": "µJ <\"\n\u{1f50b}"}),
    }
}

/// A fresh log with its exported keys.
struct Node {
    log: Log,
    trust: Trust,
    root: TempDir,
}

impl Node {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let log = Log::open(&root.path().join("data")).unwrap();
        log.public_keys().export(&root.path().join("trust")).unwrap();
        Self { log, trust: Trust::load(&root.path().join("trust")).unwrap(), root }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    fn append(&self, id: impl ToString) -> String {
        self.log.append(statement(id)).unwrap()
    }

    /// Entries 6 and 7: both have proofs of several hashes.
    fn two_bundles(&self) -> (Value, Value) {
        let mut bundles = (0..8).map(|id| serde_json::from_str(&self.append(id)).unwrap());
        (bundles.nth(6).unwrap(), bundles.next().unwrap())
    }

    fn verified(&self, bundle: &str) -> Verified {
        joulemux_receipts::verify(bundle.as_bytes(), &self.trust).unwrap()
    }

    fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("data/log.db")).unwrap()
    }
}
